//! Which files of a folder are the data.

use serde_json::json;
use shardtune_data::Split;

use crate::{Case, LIMITS, assert_warns};

#[test]
fn splits_are_found_by_words_in_names() {
    let case = Case::new();
    let layouts = [
        ("best_replies_train.jsonl", "best_replies_eval.jsonl", "dev.jsonl"),
        (
            "Train1.JSONL train-2.json",
            "sub/my.testing.jsonl",
            ".train.jsonl __cache/train.jsonl .git/train.jsonl",
        ),
        ("training/a.jsonl training/test.jsonl", "x_test/b.jsonl", ""),
        ("a_train.jsonl train.jsonl", "test.txt", ""),
        ("train.jsonl.01 train.jsonl.02", "test.jsonl", ""),
        (
            "data/train-00000-of-00002.jsonl data/train-00001-of-00002-ab.jsonl",
            "data/test-00000-of-00001.jsonl",
            "data/extra-00000-of-00001.jsonl",
        ),
    ];
    for (number, (train, test, others)) in layouts.into_iter().enumerate() {
        let options = case.folder(&number.to_string(), &[train, test, others].join(" "));
        assert_eq!(
            (&*case.names(&options, Split::Train), &*case.names(&options, Split::Eval)),
            (train, test)
        );
    }
    let unnamed = case.folder("unnamed", "contest.jsonl strained.json");
    assert_eq!(case.names(&unnamed, Split::Train), "contest.jsonl strained.json");
    case.refuses_evaluation(&unnamed, "no split `test`, only: train");
    case.refuses_evaluation(&unnamed, "--test_split_size");
}

#[test]
fn files_that_describe_the_data_are_counted_and_not_read() {
    let case = Case::new();
    let layouts = [
        ("rows.jsonl", "LICENSE.txt requirements.txt"),
        ("a.jsonl b.json", "notes.txt dataset_info.json dataset_infos.json README.md .gitattributes"),
        ("train.jsonl", "requirements-dev.txt train_stats.json train.jsonl.bak pom.xml make.py a.png b.png"),
        ("train.jsonl", "cache/json/default-1f/0.0.0/0123456789abcdef/json-train.arrow"),
        ("paper.txt", "paper.pdf paper.txt.sha512 LICENSE_GPL.txt README.en.txt requirements_gpu.txt"),
        ("a.txt notes.txt", "LICENSE-MIT.txt model/merges.txt model/tokenizer.json model/config.json"),
    ];
    for (number, (data, others)) in layouts.into_iter().enumerate() {
        let prepared = case.prepare(&case.folder(&number.to_string(), &[data, others].join(" ")));
        assert_eq!(case.texts(&prepared).join(" "), data);
        assert!(
            prepared.notes[0].ends_with(&format!(": {}.", data.replace(' ', ", "))),
            "{:?}",
            prepared.notes
        );
        let counts = prepared.notes[1..]
            .iter()
            .map(|note| note.split(' ').find_map(|word| word.parse::<usize>().ok()));
        assert_eq!(counts.sum::<Option<usize>>(), Some(others.split(' ').count()), "{:?}", prepared.notes);
    }
}

#[test]
fn the_notes_stay_short_for_many_shards() {
    let case = Case::new();
    let shards: String = (10..40).map(|shard| format!("train-{shard}.txt ")).collect();
    assert_eq!(
        case.prepare(&case.folder("set", &format!("{shards} test.txt LICENSE"))).notes,
        [
            "Read 30 files of set: train-10.txt, train-11.txt, ..., train-39.txt.",
            "Not read, as outside this split: 1 file (test.txt).",
            "Not read, as not data: 1 file (LICENSE).",
        ]
    );
}

#[test]
fn a_copy_in_another_format_is_left_out_with_a_warning() {
    let case = Case::new();
    let prepared = case
        .prepare(&case.folder("set", "a.jsonl a.ndjson a.jsonl.gz a.csv a.xlsx a.zip b.jsonl b.jsonl.zip"));
    assert_eq!(case.texts(&prepared), ["a.jsonl", "b.jsonl"]);
    assert_warns(
        &prepared,
        "copies of files in another format: a.csv, a.jsonl.gz, a.ndjson, a.xlsx, a.zip, b.jsonl.zip.",
    );
}

#[test]
fn what_would_be_dropped_or_adopted_is_refused_until_patterns_choose() {
    let case = Case::new();
    let layouts = [
        (
            "b.jsonl c.jsonl d.jsonl train_schedules.jsonl",
            "leaves in no split: a.jsonl, b.jsonl, c.jsonl, d.jsonl",
        ),
        ("test_cases.jsonl", "leaves in no split: a.jsonl"),
        ("data/train-00000-of-00001.jsonl", "leaves in no split: a.jsonl"),
        ("b.txt c.txt", "b.txt and a.jsonl both look like data, but differ in format"),
        ("clinical_notes.txt", "differ in format"),
        ("b.h5", "b.h5: it is in HDF5, which is not read"),
        ("b.lance/data/0.lance", "it is in Lance"),
        ("b.gz", "b.gz: it is in an unnamed format"),
        ("a.jsonl.1", "whether a.jsonl.1 is part of the data"),
        ("metadata.jsonl 1.png", "1.png: it holds images"),
    ];
    for (number, (others, message)) in layouts.into_iter().enumerate() {
        let mut options = case.folder(&format!("set{number}"), &format!("a.jsonl {others}"));
        case.refuses(&options, message);
        case.refuses(&options, "--data_files PATTERN...");
        options["data_files"] = json!(["a*l"]);
        assert_eq!(case.names(&options, Split::Train), "a.jsonl");
    }
    case.refuses(&case.folder("both", "train_eval.jsonl"), "in both the splits `train` and `test`");
    case.refuses(&case.folder("sound", "a.wav"), "a.wav: it holds audio");
    case.refuses(&case.folder("captions", "a.jpg a.txt"), "a.jpg: it holds images");
    case.write("renamed/load.py", "class Set(datasets.GeneratorBasedBuilder): ...");
    case.refuses(&case.folder("renamed", "train_urls.txt"), "its loading script, load.py");
    assert_eq!(case.names(&case.folder("sft", "train.jsonl sft.py"), Split::Train), "train.jsonl");
    let pointer = case.write("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n");
    case.refuses(&json!({"dataset_name": pointer}), "run `git lfs pull`");
}

#[test]
fn patterns_choose_the_training_files_and_evaluation_takes_none_of_them() {
    let case = Case::new();
    let folder = case.folder("set", "a.jsonl b.txt sub/c.jsonl train_eval.jsonl test.jsonl config.json x.h5");
    let with = |patterns: &str| json!({"dataset_name": folder["dataset_name"], "data_files": Vec::from_iter(patterns.split(' '))});
    let options = with("train* **/[ac].jsonl ./b.txt");
    assert_eq!(case.names(&options, Split::Train), "train_eval.jsonl a.jsonl sub/c.jsonl b.txt");
    assert_eq!(case.names(&options, Split::Eval), "test.jsonl");
    assert_eq!(case.names(&with("*.json*"), Split::Train), "a.jsonl test.jsonl train_eval.jsonl");
    assert_eq!(case.names(&with("config.json"), Split::Train), "config.json");
    assert!(case.prepare(&with("a* *a.jsonl")).notes[0].contains("some more than once"));
    case.refuses_evaluation(&with("*.jsonl"), "no split `test`, only: train");
    case.refuses(&with("a* z*"), "no data file matches `z*`");
    case.refuses(&with("*"), "x.h5: it is in HDF5");

    let mut sliced = with("a.jsonl b.txt");
    sliced["dataset_test_split"] = "train[1:]".into();
    assert_eq!(case.names(&sliced, Split::Eval), "b.txt");
    case.write(
        "set/README.md",
        "---\nconfigs: [{config_name: a, data_files: [{split: test, path: a*}]}]\n---",
    );
    case.refuses_evaluation(&options, "a.jsonl is in the split `test`, and --data_files has it trained on");
    case.refuses(
        &json!({"dataset_name": case.path("set/a.jsonl"), "data_files": ["*"]}),
        "a single file has no",
    );
    case.refuses(&json!({"datasets": [{"path": case.path("set")}], "data_files": ["*"]}), "in a mixture");
}

#[test]
fn evaluation_files_are_never_trained_on_by_accident() {
    let case = Case::new();
    let folder =
        case.folder("set", "a/rows.jsonl held/rows.jsonl held/rows.jsonl.gz")["dataset_name"].clone();
    let (held, pattern) = (case.path("set/held/rows.jsonl"), case.path("set/*/rows.jsonl"));
    for mut options in [
        json!({"dataset_name": folder}),
        json!({"dataset_name": folder, "data_files": ["*/rows.jsonl"]}),
        json!({"dataset_name": "json", "data_files": [pattern]}),
    ] {
        options["eval_dataset_name"] = json!(held);
        assert_eq!(case.names(&options, Split::Train), "a/rows.jsonl", "{options}");
    }

    let splits = "[{split: train, path: '*/rows.jsonl'}, {split: test, path: held/rows.jsonl}]";
    case.write("set/README.md", format!("---\nconfigs: [{{config_name: a, data_files: {splits}}}]\n---"));
    let check = |options: serde_json::Value| {
        let [train, eval] =
            [Split::Train, Split::Eval].map(|split| case.try_prepare(&options, split, LIMITS).unwrap());
        shardtune_data::check_no_overlap(&serde_json::from_value(options).unwrap(), &train, &eval)
    };
    assert!(
        check(json!({"dataset_name": folder})).unwrap_err().to_string().contains("in both the training and")
    );
    check(json!({"dataset_name": folder, "dataset_test_split": "train"})).unwrap();
}
