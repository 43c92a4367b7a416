//! `prepare` as its callers use it, on files in a scratch folder and a tokenizer with a token for each byte.

mod cache;
mod cards;
mod chats;
mod containers;
mod files;
mod forms;
mod jinja;
mod layouts;
mod packing;
mod preference_order;
mod preference_rows;
mod prompts;
mod rows;
mod shapes;
mod sources;
mod streams;

use std::fs;
use std::path::PathBuf;

use hub::{ModelFiles, Need, Tokenizer};
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use shardtune_data::{DataOptions, ModelLimits, Prepared, Preview, Split, prepare};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

const TEMPLATE: &str = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>\n{% endfor %}\
    {% if add_generation_prompt %}<turn>assistant:{% endif %}";
const SPECIAL: [&str; 4] = ["<s>", "</s>", "<turn>", "<end>"];
const LIMITS: ModelLimits = ModelLimits { vocab_size: 260, max_positions: None };

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() }
}

struct Case {
    folder: TempDir,
    tokenizer: Tokenizer,
}

impl Case {
    /// The tokenizer adds `<s>` to a text, and its EOS is `</s>`.
    fn new() -> Self {
        Self::with_config(json!({"chat_template": TEMPLATE}))
    }

    fn with_config(mut config: Value) -> Self {
        let folder = TempDir::new().unwrap();
        let mut alphabet: Vec<char> = ByteLevel::alphabet().into_iter().collect();
        alphabet.sort_unstable();
        let words = alphabet.iter().map(char::to_string).chain(SPECIAL.map(String::from));
        let vocab: serde_json::Map<_, _> = words.zip(0..).map(|(word, id)| (word, Value::from(id))).collect();
        for (key, value) in [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "</s>")] {
            config[key] = value.into();
        }
        config["add_bos_token"] = true.into();
        config["additional_special_tokens"] = json!(SPECIAL[2..]);
        let model = folder.path().join("model");
        fs::create_dir(&model).unwrap();
        fs::write(model.join("config.json"), r#"{"model_type": "gpt2"}"#).unwrap();
        fs::write(model.join("vocab.json"), json!(vocab).to_string()).unwrap();
        fs::write(model.join("merges.txt"), "#version: 0.2\n").unwrap();
        fs::write(model.join("tokenizer_config.json"), config.to_string()).unwrap();
        let files = ModelFiles::find(model.to_str().unwrap(), None, Need::Metadata).unwrap();
        Self { folder, tokenizer: Tokenizer::load(&files).unwrap() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file, and returns its path.
    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self.path(name).to_str().unwrap().to_owned()
    }

    /// Writes `rows` as JSON Lines, and returns `options` with that file named.
    fn rows(&self, rows: &[Value], mut options: Value) -> Value {
        let lines: Vec<String> = rows.iter().map(|row| format!("{row}\n")).collect();
        options["dataset_name"] = self.write("rows.jsonl", lines.concat()).into();
        options
    }

    fn try_prepare(&self, options: &Value, split: Split, limits: ModelLimits) -> Result<Prepared, String> {
        let mut options: DataOptions = serde_json::from_value(options.clone()).unwrap();
        options.cache_dir.get_or_insert(self.path("cache"));
        prepare(&options, split, &self.tokenizer, limits, |_| Vec::new())
            .map_err(|error| format!("{error:#}"))
    }

    #[track_caller]
    fn prepare(&self, options: &Value) -> Prepared {
        self.try_prepare(options, Split::Train, LIMITS).unwrap()
    }

    #[track_caller]
    fn refuses(&self, options: &Value, message: &str) {
        let error = self.try_prepare(options, Split::Train, LIMITS).unwrap_err();
        assert!(error.contains(message), "no {message:?} in: {error}");
    }

    #[track_caller]
    fn refuses_evaluation(&self, options: &Value, message: &str) {
        let error = self.try_prepare(options, Split::Eval, LIMITS).unwrap_err();
        assert!(error.contains(message), "no {message:?} in: {error}");
    }

    /// A folder in which each file has one row: its own name.
    fn folder(&self, folder: &str, names: &str) -> Value {
        for name in names.split_whitespace() {
            let content =
                if name.ends_with(".txt") { name.to_owned() } else { json!({"text": name}).to_string() };
            self.write(&format!("{folder}/{name}"), content);
        }
        json!({"dataset_name": self.path(folder)})
    }

    #[track_caller]
    fn names(&self, options: &Value, split: Split) -> String {
        self.texts(&self.try_prepare(options, split, LIMITS).unwrap()).join(" ")
    }

    /// Each row's text, with the trained part in ⟦brackets⟧ and `|` between documents.
    fn show(&self, prepared: &Prepared) -> Vec<String> {
        let piece = |piece: &shardtune_data::TextSpan| match piece.trained {
            true => format!("⟦{}⟧", piece.text),
            false => piece.text.clone(),
        };
        let rows = Preview::new(prepared, &self.tokenizer, usize::MAX).unwrap().rows;
        let documents =
            rows.iter().map(|row| row.documents.iter().map(|part| part.pieces.iter().map(piece).collect()));
        documents.map(|row| row.collect::<Vec<String>>().join("|")).collect()
    }

    #[track_caller]
    fn shown(&self, options: &Value) -> Vec<String> {
        self.show(&self.prepare(options))
    }

    /// The texts of plain text rows, without the tokens around them.
    fn texts(&self, prepared: &Prepared) -> Vec<String> {
        let bare = |row: &String| row.strip_prefix("<s>⟦").unwrap().strip_suffix("</s>⟧").unwrap().to_owned();
        self.show(prepared).iter().map(bare).collect()
    }
}

#[track_caller]
fn assert_warns(prepared: &Prepared, message: &str) {
    let warnings = &prepared.warnings;
    assert!(warnings.iter().any(|warning| warning.contains(message)), "no {message:?} in: {warnings:?}");
}
