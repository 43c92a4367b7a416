//! Packing and shuffling.

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};
use shardtune_data::Split;

use crate::{Case, LIMITS, seeded};

fn packed(strategy: &str, max_length: usize) -> Value {
    json!({"packing": true, "packing_strategy": strategy, "max_length": max_length})
}

/// Pretokenized rows that read `AAA`, `BB` and so on.
fn letters(lengths: &[usize]) -> Vec<Value> {
    lengths.iter().zip(32..).map(|(&length, id)| json!({"input_ids": vec![id; length]})).collect()
}

#[test]
fn each_strategy_gives_trls_rows() {
    let case = Case::new();
    let shown = |strategy| case.shown(&case.rows(&letters(&[2, 4, 8, 4, 2, 1]), packed(strategy, 6)));
    assert_eq!(shown("bfd"), ["C⟦CCCCC⟧", "B⟦BBB⟧|A⟦A⟧", "D⟦DDD⟧|E⟦E⟧", "F"]);
    assert_eq!(shown("bfd_split"), ["C⟦CCCCC⟧", "B⟦BBB⟧|A⟦A⟧", "D⟦DDD⟧|C⟦C⟧", "E⟦E⟧|F"]);
    assert_eq!(shown("wrapped"), ["A⟦ABBBB⟧", "C⟦CCCCC⟧", "C⟦CDDDD⟧", "E⟦EF⟧"]);
    case.refuses(&case.rows(&letters(&[2]), json!({"packing": true, "max_length": null})), "cannot be None");
}

#[test]
fn rows_are_packed_a_thousand_at_a_time() {
    let case = Case::new();
    let rows = vec![json!({"input_ids": [1, 2]}); 1001];
    for strategy in ["bfd", "wrapped"] {
        let dataset = case.prepare(&case.rows(&rows, packed(strategy, 1500))).open().unwrap();
        assert_eq!(
            (0..dataset.len()).map(|row| dataset.row(row).tokens().len()).collect::<Vec<_>>(),
            [1500, 500, 2]
        );
    }
}

#[test]
fn shuffling_and_holding_out_follow_the_seed() {
    let case = Case::new();
    let rows: Vec<Value> = (0..10).map(|number| json!({"text": number.to_string()})).collect();
    let texts = |options, split| {
        case.texts(&case.try_prepare(&case.rows(&rows, options), split, LIMITS).unwrap()).concat()
    };
    assert_eq!(texts(json!({"shuffle_dataset": true}), Split::Train), "5607324918");
    assert_eq!(texts(json!({"test_split_size": 0.25}), Split::Train), "7324918");
    assert_eq!(
        texts(json!({"test_split_size": 3, "packing": true, "eval_packing": false}), Split::Eval),
        "056"
    );
    case.refuses(&case.rows(&rows, json!({"test_split_size": 10})), "leaves none of the 10 rows");
}

/// No token is lost or doubled but by the truncation of `bfd`, each keeps its label, and none is predicted across documents.
#[test]
fn packing_keeps_every_token_with_its_label() {
    let case = Case::new();
    let masks = prop::collection::vec(prop::collection::vec(any::<bool>(), 1..12), 0..20);
    let strategies = prop::sample::select(vec!["bfd", "bfd_split", "wrapped"]);
    let check = |(mut masks, capacity, strategy, shuffle): (Vec<Vec<bool>>, usize, &str, bool)| {
        masks.insert(0, vec![true; 4]);
        // Each token has an id of its own, so that it can be followed.
        let trained: Vec<bool> = masks.concat();
        let (mut rows, mut expected, mut starts) = (Vec::new(), Vec::new(), vec![0]);
        for mask in &masks {
            let start = starts[starts.len() - 1];
            rows.push(
                json!({"input_ids": Vec::from_iter(start..start + mask.len()), "assistant_masks": mask}),
            );
            expected.extend((start..start + mask.len()).take(if strategy == "bfd" {
                capacity
            } else {
                usize::MAX
            }));
            starts.push(start + mask.len());
        }
        let mut options = packed(strategy, capacity);
        options["shuffle_dataset"] = shuffle.into();
        let prepared = case.prepare(&case.rows(&rows, options));
        let dataset = prepared.open().unwrap();
        let (mut seen, mut targets) = (Vec::new(), 0);
        for row in (0..dataset.len()).map(|index| dataset.row(index)) {
            prop_assert!(row.tokens().len() <= capacity);
            for document in row.documents() {
                for position in document.clone() {
                    let id = row.tokens()[position];
                    let is_inside = position > document.start;
                    prop_assert_eq!(row.label(position), (is_inside && trained[id as usize]).then_some(id));
                    if is_inside && strategy != "wrapped" {
                        prop_assert!(
                            id == row.tokens()[position - 1] + 1 && !starts.contains(&(id as usize))
                        );
                    }
                    seen.push(id as usize);
                }
            }
            prop_assert_eq!(
                row.target_count(),
                (0..row.tokens().len()).filter_map(|at| row.label(at)).count()
            );
            targets += row.target_count() as u64;
        }
        seen.sort_unstable();
        prop_assert_eq!(
            (prepared.statistics.tokens, prepared.statistics.targets),
            (seen.len() as u64, targets)
        );
        prop_assert_eq!(seen, expected);
        Ok(())
    };
    TestRunner::new(seeded(60)).run(&(masks, 2..20usize, strategies, any::<bool>()), check).unwrap();
}
