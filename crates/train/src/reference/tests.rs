use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

fn row(row: u32) -> (u32, [LogProb; 2]) {
    let whole = -0.1 - f64::from(row);
    (row, [LogProb { whole, tail: 0.0 }, LogProb { whole: 3.0 * whole, tail: whole / 7.0 }])
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn a_cut_write_or_a_flipped_bit_loses_only_its_own_record(cut in 1..RECORD_BYTES, bit in 0..8 * RECORD_BYTES) {
        let folder = tempfile::tempdir().unwrap();
        let cache = CacheFile::new(&folder.path().join("data"), &json!("key"));
        let mut damaged = records([0, 1, 2].map(row));
        damaged[RECORD_BYTES + bit / 8] ^= 1 << (bit % 8);
        cache.append(&damaged[..damaged.len() - cut]).unwrap();
        cache.append(&records([4, 3, 99].map(row))).unwrap();

        let mut table = Table::new(6, vec![vec![5, 0, 1], vec![3, 4], vec![2]]);
        table.add(&cache.read());
        prop_assert_eq!(table.records(), records([0, 3, 4].map(row)));
        prop_assert_eq!(table.lacking(), [vec![5, 1], vec![2]]);
        prop_assert_eq!(table.of(4), row(4).1);
        prop_assert!(CacheFile::new(&folder.path().join("data"), &json!("another key")).read().is_empty());
    }
}

#[test]
fn a_row_keeps_the_values_that_it_got_first() {
    let mut table = Table::new(2, Vec::new());
    table.add(&records([row(0), (0, row(1).1)]));
    assert_eq!(table.of(0), row(0).1);
}
