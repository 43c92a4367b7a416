//! Links, split expressions, mixtures, and evaluation data of its own.

use serde_json::json;
use shardtune_data::Split;

use crate::{Case, LIMITS, assert_warns};

#[test]
fn links_may_not_lead_out_of_the_folder() {
    let case = Case::new();
    case.folder("private", "train.txt");
    case.folder("datasets--a/blobs", "0a1b.txt");
    let linked = |folder: &str, link: &str, target: &str| {
        let options = case.folder(folder, "test.txt .kept/own.txt");
        std::os::unix::fs::symlink(target, case.path(&format!("{folder}/{link}"))).unwrap();
        options
    };
    case.refuses(&linked("file", "train.txt", "../private/train.txt"), "outside the data set's folder");
    case.refuses(&linked("folder", "train", "../private"), "not entered: train");
    case.folder("beside", "train.txt");
    assert_warns(&case.prepare(&linked("beside", "images", "../private")), "not entered: images");
    case.folder("edited", "train.txt");
    assert_eq!(case.names(&linked("edited", ".#train.txt", "me@host.1"), Split::Train), "train.txt");
    case.refuses(&linked("broken", "train.txt", "nowhere"), "broken/train.txt");
    case.refuses(&linked("card", "README.md", "../private/train.txt"), "outside the data set's folder");
    assert_eq!(case.names(&linked("within", "train.txt", ".kept/own.txt"), Split::Train), ".kept/own.txt");
    assert_eq!(
        case.names(&linked("hub", "train.txt", "../datasets--a/blobs/0a1b.txt"), Split::Train),
        "0a1b.txt"
    );
    assert_eq!(case.names(&json!({"dataset_name": case.path("file/train.txt")}), Split::Train), "train.txt");
}

#[test]
fn missing_data_is_named() {
    let case = Case::new();
    case.refuses(&json!({}), "give --dataset_name");
    case.refuses(&json!({"dataset_name": "train.jsonl"}), "train.jsonl: there is no such file or folder");
    case.refuses(&case.folder("prose", "a.md LICENSE.txt"), "holds no data file");
    case.refuses(
        &json!({"datasets": [{"path": "json", "data_files": case.path("*.jsonl")}]}),
        "no file matches",
    );
}

#[test]
fn a_split_can_be_sliced_and_added() {
    let case = Case::new();
    case.write("set/train-1.txt", "0\n1\n2\n3\n4");
    case.write("set/train-2.txt", "5\n6\n7\n8\n9");
    case.write("set/test.txt", "t");
    let options = |split| json!({"dataset_name": case.path("set"), "dataset_train_split": split});
    for (split, rows) in
        [("train[3:7]", "3 4 5 6"), ("train[-2:] + test", "8 9 t"), ("train[:25%]+train[9:99]", "0 1 9")]
    {
        assert_eq!(case.names(&options(split), Split::Train), rows);
    }
    case.refuses(&options("train[1]"), "is not a split such as");
}

#[test]
fn a_mixture_takes_each_source_by_its_fraction() {
    let case = Case::new();
    case.write("letters/train.txt", "a\nb\nc\nd\ne");
    case.write("letters/test.txt", "y\nz");
    let digits = case
        .write("digits.data", "{\"text\": \"1\", \"prompt\": \"p\", \"completion\": \"c\"}\n\"2\"\n\"3\"");
    let mut options = json!({"datasets": [
        {"path": case.path("letters")},
        {"path": "json", "data_files": {"train": digits, "test": [digits]}, "columns": ["text"]},
    ]});
    assert_eq!(case.names(&options, Split::Train), "a b c d e 1 2 3");
    options["datasets"][0]["fraction"] = 2.into();
    case.refuses(&options, "give `fraction` to every entry");
    options["datasets"][1]["fraction"] = 1.into();
    assert_eq!(case.names(&options, Split::Train), "a b c d e 1 2");

    options["packing"] = true.into();
    let prepared = case.try_prepare(&options, Split::Eval, LIMITS).unwrap();
    let dataset = prepared.open().unwrap();
    let rows: Vec<_> = (0..dataset.len())
        .map(|row| (dataset.row(row).source(), dataset.row(row).documents().count()))
        .collect();
    assert_eq!((rows, prepared.sources.len()), (vec![(0, 2), (1, 3)], 2));
}

#[test]
fn evaluation_data_may_be_a_file_or_folder_of_its_own() {
    let case = Case::new();
    case.folder("only", "val.jsonl");
    case.folder("several", "train.jsonl dev.jsonl test.jsonl");
    let options = |name: &str, split: &str| {
        let train = case.path("several/train.jsonl");
        json!({"dataset_name": train, "eval_dataset_name": case.path(name), "dataset_test_split": split})
    };
    for (name, split, rows) in [
        ("several/dev.jsonl", "test", "dev.jsonl"),
        ("only", "test", "val.jsonl"),
        ("several", "test", "test.jsonl"),
        ("several", "validation", "dev.jsonl"),
    ] {
        assert_eq!(case.names(&options(name, split), Split::Eval), rows);
        assert_eq!(case.names(&options(name, split), Split::Train), "train.jsonl");
    }
    case.refuses_evaluation(&options("only", "train"), "no split `train`, only: validation");
    case.refuses_evaluation(&options("only/val.jsonl", "validation"), "Leave out --dataset_test_split");
    case.folder("unclear", "train.jsonl dev.jsonl");
    case.refuses_evaluation(&options("unclear", "test"), "no split `test`, only: train, validation");
    case.refuses_evaluation(
        &json!({"dataset_name": case.path("only/val.jsonl")}),
        "give --eval_dataset_name",
    );
    let mut both = options("only", "test");
    both["test_split_size"] = 0.5.into();
    case.refuses(&both, "--eval_dataset_name and --test_split_size each say");
}

#[test]
fn evaluation_data_in_the_training_folder_is_not_trained_on() {
    let case = Case::new();
    let mut options = case.folder("set", "a.jsonl held/b.jsonl");
    for (name, patterns) in [("set/held/b.jsonl", json!(null)), ("set/held", json!(["**/*.jsonl"]))] {
        (options["eval_dataset_name"], options["data_files"]) = (json!(case.path(name)), patterns);
        assert_eq!(case.names(&options, Split::Train), "a.jsonl");
        assert_eq!(case.names(&options, Split::Eval), "held/b.jsonl");
    }
}
