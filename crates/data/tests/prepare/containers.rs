//! Arrow, `save_to_disk` folders, archives, and the rarer kinds of compression.

use std::io::{Cursor, Write};
use std::sync::Arc;

use arrow_array::types::Int8Type;
use arrow_array::{
    ArrayRef, Date32Array, DictionaryArray, LargeStringArray, ListArray, RecordBatch, StringArray,
    StringViewArray, StructArray,
};
use arrow_ipc::writer::{FileWriter, StreamWriter};
use arrow_schema::{DataType, Field};
use serde_json::json;
use shardtune_data::Split;
use zip::write::{SimpleFileOptions, ZipWriter};

use crate::{Case, LIMITS};

/// Each row is a batch of its own, after a column that cannot be decoded.
fn arrow(name: &str, column: ArrayRef, is_stream: bool) -> Vec<u8> {
    let days: ArrayRef = Arc::new(Date32Array::from(vec![1; column.len()]));
    let rows = RecordBatch::try_from_iter([("day", days), (name, column)]).unwrap();
    let batches = (0..rows.num_rows()).map(|row| rows.slice(row, 1));
    if is_stream {
        let mut writer = StreamWriter::try_new(Vec::new(), &rows.schema()).unwrap();
        batches.for_each(|batch| writer.write(&batch).unwrap());
        writer.into_inner().unwrap()
    } else {
        let mut writer = FileWriter::try_new(Vec::new(), &rows.schema()).unwrap();
        batches.for_each(|batch| writer.write(&batch).unwrap());
        writer.into_inner().unwrap()
    }
}

fn texts(texts: &[&str]) -> Vec<u8> {
    arrow("text", Arc::new(StringArray::from(texts.to_vec())), true)
}

#[test]
fn arrow_gives_texts_and_chats() {
    let case = Case::new();
    let columns: [ArrayRef; 4] = [
        Arc::new(StringArray::from(vec!["é", "b"])),
        Arc::new(LargeStringArray::from(vec!["é", "b"])),
        Arc::new(StringViewArray::from(vec!["é", "b"])),
        Arc::new(DictionaryArray::<Int8Type>::from_iter(["é", "b"])),
    ];
    for column in columns {
        for is_stream in [true, false] {
            assert_eq!(case.read("a.arrow", arrow("text", column.clone(), is_stream)), ["é", "b"]);
        }
    }
    let with_gap = arrow("text", Arc::new(StringArray::from(vec![Some("a"), None])), true);
    case.refuses(&json!({"dataset_name": case.write("b.arrow", with_gap)}), "row 2: `text` is empty");
    let dates = arrow("text", Arc::new(Date32Array::from(vec![1])), true);
    case.refuses(
        &json!({"dataset_name": case.write("b.arrow", dates)}),
        "row 1: field `text`: the type Date32",
    );

    let member = |name: &str, extension: &str, values: [Option<&str>; 2]| {
        let metadata =
            std::collections::HashMap::from([("ARROW:extension:name".to_owned(), extension.to_owned())]);
        let field = Field::new(name, DataType::Utf8, true).with_metadata(metadata);
        (Arc::new(field), Arc::new(StringArray::from(values.to_vec())) as ArrayRef)
    };
    let turns: ArrayRef = Arc::new(StructArray::from(vec![
        member("role", "", [Some("user"), Some("assistant")]),
        member("content", "", [Some("q"), Some("a")]),
        member("extra", "arrow.json", [None, Some(r#"{"b":1,"a":2}"#)]),
    ]));
    let offsets = StringArray::from(vec!["01"]).offsets().clone();
    let chats =
        ListArray::new(Arc::new(Field::new("item", turns.data_type().clone(), true)), offsets, turns, None);
    let options = json!({
        "dataset_name": case.write("c.arrow", arrow("messages", Arc::new(chats), true)),
        "chat_template_path": case.write("t.jinja", "<s>{{ messages | tojson }}"),
    });
    let expected = r#"[{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "extra": {"b": 1, "a": 2}}]"#;
    assert_eq!(case.shown(&options), [format!("<s>⟦{expected}⟧")]);
}

#[test]
fn damage_to_an_arrow_file_gives_rows_or_an_error_that_names_it() {
    let case = Case::new();
    let whole = texts(&["one"]);
    let mut refused = 0;
    for position in (0..whole.len()).step_by(3) {
        let mut damaged = whole.clone();
        damaged[position] ^= 0x56;
        let options = json!({"dataset_name": case.write("a.arrow", damaged)});
        if let Err(error) = case.try_prepare(&options, Split::Train, LIMITS) {
            assert!(error.contains("a.arrow"), "{error}");
            refused += 1;
        }
    }
    assert!(refused > whole.len() / 30);
    let truncated = case.write("a.arrow", &whole[..whole.len() - 20]);
    case.refuses(&json!({"dataset_name": truncated}), "damaged or truncated");
}

#[test]
fn a_saved_folder_is_read_in_its_recorded_order() {
    let case = Case::new();
    for (split, shards) in [("train", &["b.arrow", "a.arrow"][..]), ("held", &["c.arrow"])] {
        let files = Vec::from_iter(shards.iter().map(|name| json!({"filename": name})));
        case.write(
            &format!("saved/{split}/state.json"),
            json!({"_data_files": files, "_split": split}).to_string(),
        );
        case.write(&format!("saved/{split}/dataset_info.json"), "{}");
        for name in shards.iter().chain(&["cache-0123456789abcdef.arrow"]) {
            case.write(&format!("saved/{split}/{name}"), texts(&[name]));
        }
    }
    case.write("saved/dataset_dict.json", r#"{"splits": ["train", "held"]}"#);
    let both = json!({"dataset_name": case.path("saved"), "dataset_test_split": "held"});
    assert_eq!(case.names(&both, Split::Train), "b.arrow a.arrow");
    assert_eq!(case.names(&both, Split::Eval), "c.arrow");
    assert_eq!(case.names(&json!({"dataset_name": case.path("saved/held")}), Split::Train), "c.arrow");
    std::fs::remove_file(case.path("saved/train/a.arrow")).unwrap();
    case.refuses(&both, "train/a.arrow is missing");
}

#[test]
fn concatenated_streams_are_read_whole_and_truncated_ones_are_refused() {
    let case = Case::new();
    let mut bzip2 = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    bzip2.write_all(b"a\n").unwrap();
    let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
    lz4.write_all(b"a\n").unwrap();
    // The same two bytes, from liblzma.
    let xz = b"\xfd\x37\x7a\x58\x5a\0\0\x01\x69\x22\xde\x36\x02\0\x21\x01\x16\0\0\0\x74\x2f\xe5\xa3\x01\0\
        \x01\x61\x0a\0\0\0\x07\xa1\xea\xdd\0\x01\x16\x02\xd0\x61\x10\xd2\x90\x42\x99\x0d\x01\0\0\0\0\x01\x59\x5a";
    for (name, stream) in [
        ("a.txt.bz2", bzip2.finish().unwrap()),
        ("a.txt.lz4", lz4.finish().unwrap()),
        ("a.txt.xz", xz.to_vec()),
    ] {
        assert_eq!(case.read(name, stream.repeat(2)), ["a", "a"], "{name}");
        case.refuses(&json!({"dataset_name": case.write(name, &stream[..stream.len() - 4])}), name);
    }
}

fn zip(names: &str) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for name in names.split(' ') {
        archive.start_file(name, SimpleFileOptions::default()).unwrap();
        write!(archive, "{}", if name.contains("bad") { json!(1) } else { json!({"text": name}) }).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn a_zip_archive_gives_its_data_files() {
    let case = Case::new();
    case.write("set/rows.zip", zip("a/c.jsonl z.jsonl b.jsonl LICENSE.txt __MACOSX/._b.jsonl"));
    let prepared = case.prepare(&json!({"dataset_name": case.path("set")}));
    assert_eq!(case.texts(&prepared), ["b.jsonl", "z.jsonl", "a/c.jsonl"]);
    assert!(prepared.notes[1].contains("2 files (rows.zip/LICENSE.txt, "), "{:?}", prepared.notes);
    for (names, message) in [
        ("a.jsonl bad.jsonl", "a.zip/bad.jsonl: line 1"),
        ("train.jsonl test.jsonl", "named for several splits (test, train)"),
        ("a.jsonl b.csv", "differ in format"),
        ("a.parquet", "not read inside an archive"),
        ("a.png", "it holds images"),
    ] {
        case.refuses(&json!({"dataset_name": case.write("a.zip", zip(names))}), message);
    }
}

#[test]
fn webdataset_and_xml_give_their_texts() {
    let case = Case::new();
    let options = |files: &[(&str, &str)]| {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, content) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, name, content.as_bytes()).unwrap();
        }
        json!({"dataset_name": case.write("a.tar", archive.into_inner().unwrap()), "dataset_text_field": "txt"})
    };
    let rows = options(&[("a/2.txt", "two\nlines"), ("a/2.json", "{}"), ("a/1.txt", "one")]);
    assert_eq!(case.texts(&case.prepare(&rows)), ["two\nlines", "one"]);
    case.refuses(&options(&[("1.txt", "a cat"), ("1.jpg", "\0")]), "only text can be trained on");
    case.refuses(&options(&[("train.jsonl", "{}")]), "if it holds whole data files, unpack it");
    assert_eq!(case.read("a.xml", "<a>\n\n</a>\n"), ["<a>\n\n</a>\n"]);
}

#[test]
fn an_archive_hides_no_other_split() {
    let case = Case::new();
    case.write("set/a.zip", zip("train.jsonl"));
    case.write("set/b.zip", zip("test.jsonl"));
    case.refuses(
        &json!({"dataset_name": case.path("set")}),
        "b.zip: its files are named for the split `test`",
    );
    for (folder, members, message) in
        [("unpacked", "a.jsonl", "also lies unpacked"), ("mixed", "prompts.txt", "differs in format")]
    {
        case.write(&format!("{folder}/more.zip"), zip(members));
        let mut options = case.folder(folder, "a.jsonl");
        case.refuses(&options, message);
        options["data_files"] = json!(["more.zip"]);
        case.prepare(&options);
    }
    let unplaced = case.write("c.zip", zip("train.jsonl heldout.jsonl"));
    case.refuses(&json!({"dataset_name": unplaced}), "leaves in no split: heldout.jsonl");

    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(1);
    archive.append_data(&mut header, "train.txt", &b"a"[..]).unwrap();
    let whole_files = case.write("d.tar", archive.into_inner().unwrap());
    case.refuses(
        &json!({"dataset_name": whole_files, "dataset_text_field": "txt"}),
        "if it holds whole data files",
    );
}

#[test]
fn stale_shards_and_streams_truncated_between_batches_are_not_taken_for_data() {
    let case = Case::new();
    case.write("set/train/data-0-of-1.arrow", texts(&["new"]));
    case.write("set/train/data-0-of-2.arrow", texts(&["old"]));
    case.write("set/train/dataset_info.json", "{}");
    case.write("set/train/state.json", r#"{"_data_files": [{"filename": "data-0-of-1.arrow"}]}"#);
    assert_eq!(case.names(&json!({"dataset_name": case.path("set")}), Split::Train), "new");

    let first_batch = texts(&["a"]).len() - 8;
    let truncated = case.write("truncated.arrow", &texts(&["a", "b"])[..first_batch]);
    case.refuses(&json!({"dataset_name": truncated}), "truncated");
}
