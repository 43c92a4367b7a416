//! File formats, as people save them, and files that are broken.

use std::io::Write;
use std::sync::Arc;

use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::json;
use shardtune_data::Split;

use crate::{Case, LIMITS};

const TEXTS: [&str; 3] = ["café, au; lait", "say \"hi\"", "NA"];
const JSON_LINES: &str =
    "{\"text\": \"café, au; lait\"}\n{\"text\": \"say \\\"hi\\\"\"}\n{\"text\": \"NA\"}\n";

impl Case {
    #[track_caller]
    pub(crate) fn read(&self, name: &str, content: impl AsRef<[u8]>) -> Vec<String> {
        self.texts(&self.prepare(&json!({"dataset_name": self.write(name, content)})))
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_text_format_reads_the_same_however_it_was_saved() {
    let case = Case::new();
    let rows = TEXTS.map(|text| json!({"id": [1, "mixed"], "Text": text}));
    let indented = rows.each_ref().map(|row| format!("{row:#}\n")).concat();
    for (name, clean) in [
        ("a.jsonl", JSON_LINES),
        ("nan.ndjson", &JSON_LINES.replace('}', ", \"score\": NaN}")),
        ("lines.json", JSON_LINES),
        ("array.json", &format!("{:#}", json!(rows))),
        ("strings.json", &json!(TEXTS).to_string()),
        ("indented.json", &indented),
        ("a.csv", "id,text\n1,\"café, au; lait\"\n,\nx,\"say \"\"hi\"\"\"\n3.5,NA,,\n"),
        ("semicolons.csv", "sep=;\nText\n\"ID\"; Text \n1;\"café, au; lait\"\n2;say \"hi\"\n3;NA\n"),
        ("one.csv", "My export, 2024\n\ntext\ncafé, au; lait\n\"say \"\"hi\"\"\"\nNA\n"),
        ("spaced.csv", "id, text\n1, \"café, au; lait\"\n2, say \"hi\"\n3, NA\n"),
        ("a.tsv", "text\tid\ncafé, au; lait\t1\nsay \"hi\"\t2\nNA\n"),
        ("a.txt", "café, au; lait\nsay \"hi\"\n  \nNA\n"),
    ] {
        let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let (start, end) = clean.as_bytes().split_at(clean.len() / 2);
        for (name, content) in [
            (name.to_owned(), clean.as_bytes().to_vec()),
            (name.to_uppercase(), clean.trim_end().into()),
            (name.to_owned(), format!("\n{}", clean.replace('\n', "\n\n")).into()),
            (name.to_owned(), clean.replace('\n', "\r").into()),
            (name.to_owned(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
            (name.to_owned(), windows.encode_utf16().flat_map(u16::to_be_bytes).collect()),
            (format!("{name}.GZ"), [gzip(start), gzip(end)].concat()),
            (format!("{name}.zst"), zstd::encode_all(windows.as_bytes(), 1).unwrap()),
        ] {
            assert_eq!(case.read(&name, &content), TEXTS, "{name}: {}", String::from_utf8_lossy(&content));
        }
    }
    assert_eq!(case.read("cell.csv", "text,id\r\n\"two\r\nlines\",1\r\n"), ["two\nlines"]);
}

#[test]
fn a_table_holds_prompts_or_messages_too() {
    let case = Case::new();
    let table = "Prompt,Completion,messages\nq,a,\n,,\"[{\"\"role\"\": \"\"assistant\"\", \"\"content\"\": \"\"hi\"\"}]\"\n";
    let options = json!({"dataset_name": case.write("a.csv", table)});
    assert_eq!(case.shown(&options), ["<s>q⟦a</s>⟧", "<turn>⟦assistant:hi<end>\n⟧"]);
}

#[test]
fn a_broken_file_is_refused_at_its_line() {
    let case = Case::new();
    let deep = format!("{{\"messages\": {}{}}}", "[".repeat(200), "]".repeat(200));
    let utf16_unmarked: Vec<u8> = "one\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let truncated_gzip = gzip(JSON_LINES.as_bytes());
    let cases: [(&str, &[u8], &str); 20] = [
        ("a.jsonl", b"{\"text\": \"a\"}\r\n\r\n{\"text\": \"b\"\r\n", "line 3: invalid JSON at column 12"),
        ("a.jsonl", b"{\"text\": \"a\"}{\"text\": \"b\"}", "line 1: invalid JSON at column 14: trailing"),
        ("a.jsonl", b"{\"text\": \"a\"}\n{\"text\": \"caf\xe9\"}", "line 2: this is not UTF-8"),
        (
            "a.jsonl",
            deep.as_bytes(),
            "line 1: field `messages`: lists and objects are nested deeper than the limit",
        ),
        ("a.json", b"[\n{\"text\": \"a\"},\n{\n\"text\": 1\n}\n]", "line 3: field `text`: expected text"),
        ("a.json", b"[\n{\"text\": \"a\"}\n{\"text\": \"b\"}]", "line 3: invalid JSON"),
        ("a.json", b"[{\"text\": \"a\"}]\n[{\"text\": \"b\"}]", "line 2: invalid JSON at column 1: trailing"),
        ("a.json", b"{\"data\": [{\"text\": \"a\"}]}", "line 1: there is no field `text`"),
        (
            "a.csv",
            b"Title\r\nid,text\r\n1,\"a\r\nb\"\r\n\r\n2,b,c\r\n",
            "line 6: the row has 3 cells, but the header has 2",
        ),
        ("a.csv", b"id,text\n1,a\n2,\"open\n3,c\n", "line 3: a quote is never closed"),
        ("a.tsv", b"text\n\"Well, I\nsay \"so\"\n", "line 2: a cell goes on after its closing quote"),
        ("a.csv", b"id,text\n1,a\n2,\n", "line 3: `text` is empty"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "line 2: field `text`: this is not UTF-8"),
        ("a.csv", b"text,text\na,b\n", "2 fields are named `text`"),
        ("a.csv", b"id;body\n1;a\n", "no header in the first 20 lines: there is no field `text`"),
        ("a.txt", &utf16_unmarked, "line 1: a NUL byte"),
        ("a.jsonl.gz", &truncated_gzip[..truncated_gzip.len() - 12], ""),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "this is not a whole"),
        ("a.xlsx", b"PK", "it is in a spreadsheet format"),
        ("a.data", b"", "its name must end in .jsonl"),
    ];
    for (name, content, message) in cases {
        case.refuses(&json!({"dataset_name": case.write(name, content)}), &format!("{name}: {message}"));
    }
}

#[test]
fn a_row_past_the_limit_is_refused() {
    let case = Case::new();
    let endless = zstd::encode_all(&vec![b'x'; 1 << 20][..], 1).unwrap().repeat(4096);
    for (name, start) in
        [("a.jsonl.zst", "\n{\"text\": \""), ("a.csv.zst", "text\n\""), ("a.json.zst", "[\n\"")]
    {
        let content = [zstd::encode_all(start.as_bytes(), 1).unwrap(), endless.clone()].concat();
        let options = json!({"dataset_name": case.write(name, content)});
        case.refuses(&options, "line 2: the row is larger than the limit of 16 MiB");
    }
}

/// Values with their definition and repetition levels, for each leaf of `schema`.
fn parquet_file(schema: &str, leaves: &[(&[&str], &[i16], &[i16])]) -> Vec<u8> {
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    for &(values, definitions, repetitions) in leaves {
        let mut column = group.next_column().unwrap().unwrap();
        let values: Vec<ByteArray> = values.iter().map(|&value| value.into()).collect();
        column.typed::<ByteArrayType>().write_batch(&values, Some(definitions), Some(repetitions)).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    file.into_inner().unwrap()
}

#[test]
fn parquet_gives_texts_and_chats() {
    let case = Case::new();
    let flat = "message m { optional binary id; optional binary Text (UTF8); }";
    assert_eq!(
        case.read("a.parquet", parquet_file(flat, &[(&[], &[0; 3], &[0; 3]), (&TEXTS, &[1; 3], &[0; 3])])),
        TEXTS
    );
    let with_gap = parquet_file(flat, &[(&[], &[0; 2], &[0; 2]), (&["a"], &[1, 0], &[0; 2])]);
    case.refuses(&json!({"dataset_name": case.write("b.parquet", with_gap)}), "row 2: `Text` is empty");

    let nested = "message m { optional group messages (LIST) { repeated group list { optional group element {
        optional binary role (UTF8); optional binary content (UTF8); optional binary arguments (JSON); } } } }";
    let leaves: [(&[&str], &[i16], &[i16]); 3] = [
        (&["user", "assistant"], &[4, 4], &[0, 1]),
        (&["q", "a"], &[4, 4], &[0, 1]),
        (&[r#"{"b":1,"a":2}"#], &[3, 4], &[0, 1]),
    ];
    let options = json!({
        "dataset_name": case.write("c.parquet", parquet_file(nested, &leaves)),
        "chat_template_path": case.write("t.jinja", "<s>{{ messages | tojson }}"),
    });
    let expected = r#"[{"role": "user", "content": "q"}, {"role": "assistant", "content": "a", "arguments": {"b": 1, "a": 2}}]"#;
    assert_eq!(case.shown(&options), [format!("<s>⟦{expected}⟧")]);
}

#[test]
fn damage_to_any_byte_of_a_parquet_file_gives_rows_or_an_error_that_names_it() {
    let case = Case::new();
    let whole = parquet_file("message m { optional binary text (UTF8); }", &[(&TEXTS, &[1; 3], &[0; 3])]);
    let mut refused = 0;
    for position in 0..whole.len() {
        let mut damaged = whole.clone();
        damaged[position] ^= 0x16;
        let options = json!({"dataset_name": case.write("a.parquet", damaged)});
        if let Err(error) = case.try_prepare(&options, Split::Train, LIMITS) {
            assert!(error.contains("a.parquet"), "{error}");
            refused += 1;
        }
    }
    assert!(refused > whole.len() / 10);
}

#[test]
fn blank_lines_may_come_before_an_array_or_an_indented_row() {
    let case = Case::new();
    for text in ["\n\n    [\n{\"text\": \"a\"}]", "  \n{\n\"text\": \"a\"\n}", "\n{ \t\r\n\"text\": \"a\"\n}"]
    {
        assert_eq!(case.read("a.json", text), ["a"]);
    }
}
