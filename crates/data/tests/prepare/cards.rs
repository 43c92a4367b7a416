//! Cards: configurations, their files, and their settings.

use serde_json::{Value, json};
use shardtune_data::Split;

use crate::Case;

impl Case {
    /// A folder with one file, and a card whose only configuration has `settings`.
    fn with_settings(&self, settings: &str, name: &str, content: impl AsRef<[u8]>) -> Value {
        self.write(&format!("set/{name}"), content);
        let config = format!("{{config_name: a, data_files: {name}, {settings}}}");
        self.write("set/README.md", format!("---\nconfigs: [{config}]\n---"));
        json!({"dataset_name": self.path("set")})
    }
}

#[test]
fn a_card_declares_configurations_and_splits() {
    let case = Case::new();
    let mut options = case.folder("set", "en/a.jsonl en/b.jsonl en/c.jsonl 2023/train.jsonl train.jsonl");
    case.write("outside.jsonl", "{\"text\": \"secret\"}");
    let card = "---\nlicense: mit\nconfigs:\n- config_name: en\n  data_files:\n  - split: train\n    path: [en/b*, en/a.jsonl]\n  \
        - split: test\n    path: '**/c.*'\n- config_name: 2023\n  data_dir: '2023'\n\
        - config_name: escape\n  data_files: ../outside.jsonl\n---\n# A data set\n";
    case.write("set/README.md", card.replace('\n', "\r\n"));
    case.refuses(&options, "choose a configuration with --dataset_config: en, 2023, escape");
    options["dataset_config"] = "en".into();
    assert_eq!(case.names(&options, Split::Train), "en/b.jsonl en/a.jsonl");
    assert_eq!(case.names(&options, Split::Eval), "en/c.jsonl");
    options["dataset_config"] = "2023".into();
    assert_eq!(case.names(&options, Split::Train), "2023/train.jsonl");
    options["dataset_config"] = "escape".into();
    case.refuses(&options, "no data file matches `../outside.jsonl`");
    options["dataset_config"] = "fr".into();
    case.refuses(&options, "no configuration `fr`");
}

#[test]
fn every_form_of_card_gives_its_files() {
    let case = Case::new();
    let options =
        case.folder("set", "n/a.jsonl n/b.jsonl n/stats.json n/__old/c.jsonl .kept/d.jsonl e.jsonl.001");
    for (yaml, rows) in [
        ("configs: [{config_name: n, data_dir: n}]", "n/a.jsonl n/b.jsonl"),
        (
            "configs: [{config_name: n, data_dir: ./n/, data_files: ['b*', 'z*', ../n/a.jsonl]}]",
            "n/b.jsonl n/a.jsonl",
        ),
        ("configs: [{config_name: x, data_files: 'n/**'}]\ntags: [a]\ntags: [b]", "n/a.jsonl n/b.jsonl"),
        (
            "configs: [{config_name: x, data_files: ['**/__old/*', '.kept/*']}]",
            "n/__old/c.jsonl .kept/d.jsonl",
        ),
        ("configs: [{config_name: x, data_files: 'e.jsonl.*', version: 1.0.0, colour: red}]", "e.jsonl.001"),
        (
            "configs: [{config_name: x, default: no}, {config_name: y, default: yes, data_files: n/b*}]",
            "n/b.jsonl",
        ),
        (
            "configs: [{config_name: x}, {config_name: y, data_files: n/a*}]\ndataset_info: {config_name: y}",
            "n/a.jsonl",
        ),
        ("f: &f [{split: train, path: n/b*}]\n\"configs\": [{config_name: x, data_files: *f}]", "n/b.jsonl"),
    ] {
        case.write("set/README.md", format!("---\n{yaml}\n---\nconfigs: prose"));
        assert_eq!(case.names(&options, Split::Train), rows, "{yaml}");
    }
    for (yaml, message) in [
        ("[{config_name: default}, {config_name: y, default: true}]", "choose a configuration"),
        ("[{config_name: x, data_files: 'z*'}]", "no data file matches `z*`"),
        ("[{config_name: x, data_files: [n/a.jsonl, n/z.jsonl]}]", "no data file matches `n/z.jsonl`"),
        ("[{config_name: x, data_files: [{split: train}]}]", "needs a `split` and a `path`"),
        ("[{data_files: n/a*}]", "no `config_name`"),
    ] {
        case.write("set/README.md", format!("---\nconfigs: {yaml}\n---\n"));
        case.refuses(&options, message);
    }
    case.write("set/README.md", "---\nconfigs: [{config_name: x, data_files: n/b*}]\n---\n");
    case.write("set/.huggingface.yaml", "configs: [{config_name: x, data_files: n/a*}]");
    assert_eq!(case.names(&options, Split::Train), "n/a.jsonl");
}

#[test]
fn a_split_with_fewer_rows_than_the_card_declares_is_refused() {
    let case = Case::new();
    let mut options = case.folder("set", "data/train-00000-of-00002.jsonl");
    assert_eq!(case.prepare(&options).statistics.rows, 1);
    case.write("set/README.md", "---\ndataset_info:\n  splits:\n  - {name: train, num_examples: 2}\n---\n");
    case.refuses(&options, "declares 2 rows in this split, but its files hold 1");
    options["data_files"] = json!(["data/*"]);
    assert_eq!(case.prepare(&options).statistics.rows, 1);
    assert_eq!(case.prepare(&case.folder("set", "data/train-00001-of-00002.jsonl")).statistics.rows, 2);
}

/// The same file under other settings also shows that they are part of the cache's key.
#[test]
fn settings_change_how_files_are_read() {
    let case = Case::new();
    let prose = b"a\r\nb\r\n\r\n\r\nc\n\n\n\nd\n";
    let cases: [(&str, &str, &[u8], &[&str]); 16] = [
        ("chunksize: 5, sample_by: line, nrows: null", "a.txt", prose, &["a", "b", "c", "d"]),
        ("keep_linebreaks: true", "a.txt", prose, &["a\n", "b\n", "c\n", "d\n"]),
        ("sample_by: paragraph", "a.txt", prose, &["a\nb", "\nc", "d\n"]),
        ("sample_by: document", "a.txt", prose, &["a\nb\n\n\nc\n\n\n\nd\n"]),
        ("encoding: latin-1", "a.txt", b"caf\xe9", &["café"]),
        ("encoding: utf_8_sig", "a.txt", b"\xef\xbb\xbfcaf\xc3\xa9", &["café"]),
        (
            "field: data",
            "a.json",
            br#"{"x": [{"text": "z"}], "data": [{"text": "a"}, "b"], "y": 1}"#,
            &["a", "b"],
        ),
        ("delimiter: '~', sep: ','", "a.csv", b"id~text\n1~a,b\n", &["a,b"]),
        ("names: [id, text]", "a.csv", b"1,a\r\n2,b", &["a", "b"]),
        (r"sep: '\t', column_names: [text, id], header: 0", "a.csv", b"q\tn\na\t1\n", &["a"]),
        ("skiprows: 2, header: 1", "a.csv", b"text\n\ntext\n\nid,text\n1,a\n", &["a"]),
        ("quoting: 3", "a.tsv", b"id\ttext\n1\t\"a\n2\t\"b\" c\n", &["\"a", "\"b\" c"]),
        ("quotechar: \"'\"", "a.csv", b"id,text\n1,'a,''b'\n2,\"c\n", &["a,'b", "\"c"]),
        ("skipinitialspace: true", "a.csv", b"id,text\n1,   \"a,b\"\n", &["a,b"]),
        ("usecols: [text]", "a.csv", b"text,prompt,completion\na,p,c\n", &["a"]),
        ("features: [{name: text, dtype: string}]", "a.csv", b"text,prompt,completion\nb,p,c\n", &["b"]),
    ];
    for (settings, name, content, rows) in cases {
        assert_eq!(
            case.texts(&case.prepare(&case.with_settings(settings, name, content))),
            rows,
            "{settings}"
        );
    }
    case.refuses(&case.with_settings("field: rows", "a.json", "{\"data\": []}"), "the member `rows`");
    case.refuses(&case.with_settings("names: [id, text]", "a.csv", "1,a\n2,b,c\n"), "line 2: the row has 3");
    case.refuses(&case.with_settings("skiprows: 9", "a.csv", "text\na\n"), "past the file's end");
}

#[test]
fn a_setting_that_is_not_honoured_is_refused_by_name() {
    let case = Case::new();
    for setting in [
        "filters: [[id, '>', 1]]",
        "sep: '::'",
        "comment: '#'",
        "index_col: 0",
        "nrows: 1",
        "doublequote: false",
        "encoding: ebcdic",
        "sample_by: word",
        "skiprows: [1]",
    ] {
        let name = setting.split(':').next().unwrap();
        case.refuses(&case.with_settings(setting, "a.csv", "text\na\n"), &format!("setting `{name}: "));
    }
}
