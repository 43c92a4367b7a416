//! The cache, and the fingerprint that a resumed run checks.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use crate::{Case, assert_warns};

fn extensions(case: &Case) -> Vec<String> {
    let paths = fs::read_dir(case.path("cache/data")).unwrap().map(|entry| entry.unwrap().path());
    let mut found: Vec<String> =
        paths.map(|path| path.extension().unwrap().to_str().unwrap().to_owned()).collect();
    found.sort();
    found
}

#[test]
fn a_second_start_reuses_the_file_and_another_length_the_tokens() {
    let case = Case::new();
    let rows = [json!({"text": "<s>one two"})];
    let first = case.prepare(&case.rows(&rows, json!({})));
    let inode = first.path.metadata().unwrap().ino();
    assert_eq!(case.prepare(&case.rows(&rows, json!({"dataset_num_proc": 1}))), first);
    assert_eq!(first.path.metadata().unwrap().ino(), inode);
    assert_ne!(case.prepare(&case.rows(&rows, json!({"max_length": 4}))).fingerprint, first.fingerprint);
    assert_eq!(extensions(&case), ["rows", "rows", "tokens"]);
}

#[test]
fn an_edit_that_keeps_size_and_time_is_seen() {
    let case = Case::new();
    let options = case.rows(&[json!({"text": "one"})], json!({}));
    let modified = case.path("rows.jsonl").metadata().unwrap().modified().unwrap();
    assert_eq!(case.texts(&case.prepare(&options)), ["one"]);
    case.rows(&[json!({"text": "two"})], json!({}));
    File::options().write(true).open(case.path("rows.jsonl")).unwrap().set_modified(modified).unwrap();
    assert_eq!(case.texts(&case.prepare(&options)), ["two"]);
}

#[test]
fn the_fingerprint_follows_tokens_labels_and_order_alone() {
    let case = Case::new();
    let of = |rows: &[Value], options| case.prepare(&case.rows(rows, options)).fingerprint;
    let rows = ["ab", "cd", "ef"].map(|text| json!({"text": text}));
    let plain = of(&rows, json!({}));
    let elsewhere = json!({"dataset_name": case.write("moved.txt", "ab\ncd\nef"), "max_length": 99});
    assert_eq!(case.prepare(&elsewhere).fingerprint, plain);
    assert_ne!(of(&rows, json!({"shuffle_dataset": true})), plain);
    assert_ne!(
        of(&[json!({"prompt": "a", "completion": "b"}), rows[1].clone(), rows[2].clone()], json!({})),
        plain
    );
}

#[test]
fn jobs_that_start_together_agree_and_keep_the_order_across_batches() {
    let case = Case::new();
    let texts: Vec<String> = (0..6000).map(|number| number.to_string()).collect();
    let options = json!({"dataset_name": case.write("many.txt", texts.join("\n")), "dataset_num_proc": 2});
    let [a, b] = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| case.prepare(&options))).map(|job| job.join().unwrap())
    });
    assert_eq!(a, b);
    assert_eq!(case.texts(&a), texts);
    assert_eq!(extensions(&case), ["rows", "tokens"]);
}

#[test]
fn a_damaged_file_is_made_again_and_a_failure_leaves_none() {
    let case = Case::new();
    case.refuses(&case.rows(&[json!({"text": "one"}), json!({})], json!({})), "line 2");
    assert_eq!(extensions(&case), [""; 0]);
    let options = case.rows(&[json!({"text": "one"})], json!({}));
    let first = case.prepare(&options);
    File::options().write(true).open(&first.path).unwrap().set_len(40).unwrap();
    assert_eq!(case.texts(&case.prepare(&options)), ["one"]);
}

#[test]
fn a_flipped_bit_anywhere_in_a_file_of_either_pass_is_found() {
    let case = Case::new();
    let options = case.rows(&[json!({"text": "one"}), json!({"text": "two"})], json!({}));
    let first = case.prepare(&options);
    for entry in Vec::from_iter(fs::read_dir(case.path("cache/data")).unwrap()) {
        let path = entry.unwrap().path();
        let intact = fs::read(&path).unwrap();
        // Every field of the rows, the index and the tail is at least four bytes long.
        for at in (0..intact.len()).step_by(4) {
            // The tokens are read only when the rows are missing.
            fs::remove_file(&first.path).unwrap();
            let mut damaged = intact.clone();
            damaged[at] ^= 1;
            fs::write(&path, damaged).unwrap();
            let again = case.prepare(&options);
            assert_warns(&again, &format!("{} is damaged", path.display()));
            assert_eq!(again.fingerprint, first.fingerprint);
            assert!(fs::read(&path).unwrap() == intact, "byte {at}");
        }
    }
}

#[test]
fn the_fingerprint_is_the_one_that_released_checkpoints_record() {
    let case = Case::new();
    let rows = [json!({"input_ids": [5, 6, 7]}), json!({"input_ids": [8, 9], "labels": [-100, 4]})];
    let prepared = case.prepare(&case.rows(&rows, json!({"shuffle_dataset": true})));
    assert_eq!(prepared.fingerprint, "b569fdc5f901208538250b7e6cf04a52");
}

/// XXH3 takes other paths above 240 bytes, above its 256-byte buffer and above its 1,024-byte block.
#[test]
fn the_fingerprint_of_long_data_is_the_one_that_released_checkpoints_record() {
    let case = Case::new();
    let fingerprint = |lengths: &[usize]| {
        let row = |&length: &usize| json!({"input_ids": Vec::from_iter((0..length).map(|at| at * 7 % 256))});
        let prepared = case.prepare(&case.rows(&Vec::from_iter(lengths.iter().map(row)), json!({})));
        let dataset = prepared.open().unwrap();
        assert_eq!(dataset.fingerprint_of_first(lengths.len()), prepared.fingerprint);
        prepared.fingerprint
    };
    // The rows take 248, 1,024, 1,028, 2,048 and 28,036 bytes.
    let lengths: [&[usize]; 5] = [&[55], &[243], &[244], &[243, 243], &Vec::from_iter((2..700).step_by(35))];
    assert_eq!(
        lengths.map(fingerprint),
        [
            "c93196465cbd33272c4ea1f1a2bc9d42",
            "c7b901194918646a345904025c02eee1",
            "16ac19198ba9f7b4cdf48f45addf3b28",
            "21ce83ecea3447e1efb65642fd9da8d9",
            "f47ac247433fefd2c9180b984cd4c969"
        ]
    );
}

#[test]
fn an_unwritable_folder_has_a_remedy() {
    let case = Case::new();
    let options = case.rows(&[json!({"text": "one"})], json!({"cache_dir": case.write("a-file", "")}));
    case.refuses(&options, "set SHARDTUNE_CACHE to a writable folder");
}
