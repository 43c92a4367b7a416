//! `--dataset_streaming`: the first rows, from the first files alone.

use proptest::prelude::*;
use serde_json::{Value, json};
use shardtune_data::Prepared;

use crate::{Case, seeded};

fn streamed(options: &Value, rows: usize) -> Value {
    let mut options = options.clone();
    (options["dataset_streaming"], options["rows_needed"]) = (true.into(), rows.into());
    options
}

/// Shards of these sizes, in which no two rows are alike and every third has no target.
fn shards(case: &Case, sizes: &[usize]) -> Value {
    for (shard, &size) in sizes.iter().enumerate() {
        let row = |row: usize| {
            let ids = [&[shard, row / 200, row % 200][..], &vec![7; row % 5]].concat();
            let labels = vec![if row % 3 == 2 { -100 } else { 9 }; ids.len()];
            format!("{}\n", json!({"input_ids": ids, "labels": labels}))
        };
        case.write(&format!("set/train-{shard}.jsonl"), (0..size).map(row).collect::<String>());
    }
    json!({"dataset_name": case.path("set"), "max_length": 12})
}

#[track_caller]
fn assert_starts(all: &Prepared, first: &Prepared) {
    assert_eq!(all.open().unwrap().fingerprint_of_first(first.statistics.rows), first.fingerprint);
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn a_stream_is_the_start_of_the_whole_data(
        sizes in prop::collection::vec(prop_oneof![0..3usize, Just(1000), 1..900usize], 1..4),
        packing in prop::sample::select(vec![None, None, Some("bfd"), Some("bfd_split"), Some("wrapped")]),
        split in prop::sample::select(vec!["train", "train[40:]", "train[45:700]+train[:50]"]),
        needed in 1..900usize,
    ) {
        let case = Case::new();
        let mut options = shards(&case, &[&[42], &sizes[..], &[500]].concat());
        (options["packing"], options["packing_strategy"]) = (packing.is_some().into(), packing.unwrap_or("bfd").into());
        options["dataset_train_split"] = split.into();
        let [first, more] = [needed, needed + 100].map(|rows| case.prepare(&streamed(&options, rows)));
        let all = case.prepare(&options);
        assert_starts(&all, &more);
        assert_starts(&more, &first);
        assert!(if first.is_partial { first.statistics.rows >= needed } else { first.fingerprint == all.fingerprint });
    }
}

#[test]
fn only_the_files_that_the_run_needs_are_fetched() {
    let case = Case::new();
    let options = shards(&case, &[6, 6, 6]);
    // Fetching a link that leads outside is refused.
    std::os::unix::fs::symlink(case.write("outside.jsonl", ""), case.path("set/train-3.jsonl")).unwrap();
    for (rows, files) in [(1, 1), (4, 1), (5, 2), (8, 2), (12, 3)] {
        let prepared = case.prepare(&streamed(&options, rows));
        assert_eq!((prepared.statistics.rows, prepared.files.len()), (rows, files));
        assert!(
            prepared.notes[1].contains(&format!("ends before them: {} file", 4 - files)),
            "{:?}",
            prepared.notes
        );
    }
    case.refuses(&streamed(&options, 13), "train-3.jsonl is a link");

    let mixture = json!({"datasets": [{"path": case.path("set/train-1.jsonl")}, {"path": case.path("set")}]});
    let prepared = case.prepare(&streamed(&mixture, 5));
    assert_eq!((prepared.files.len(), prepared.open().unwrap().row(4).source()), (2, 1));
}

#[test]
fn what_needs_all_rows_fetches_all_files_and_says_so() {
    let case = Case::new();
    let plain = shards(&case, &[6, 6, 6]);
    for (key, value, cause) in [
        ("dataset_train_split", json!("train[:90%]"), "a slice by percent"),
        ("test_split_size", json!(2), "--test_split_size"),
        ("shuffle_dataset", json!(true), "--shuffle_dataset"),
        ("datasets", json!([{"path": case.path("set"), "fraction": 1}]), "`fraction`"),
        ("rows_needed", Value::Null, "without --max_steps"),
    ] {
        let (mut whole, mut stream) = (plain.clone(), streamed(&plain, 1));
        (whole[key], stream[key]) = (value.clone(), value);
        let prepared = case.prepare(&stream);
        assert_eq!((prepared.files.len(), prepared.is_partial), (3, false));
        assert_eq!(prepared.fingerprint, case.prepare(&whole).fingerprint);
        assert!(prepared.notes.last().unwrap().contains(cause), "{:?}", prepared.notes);
    }
}
