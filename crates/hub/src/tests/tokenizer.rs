use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{assert_refused, find, folder};
use crate::{Need, SpecialToken, Tokenizer};

const VOCAB: &str = r#"{"<s>": 0, "<pad>": 1, "</s>": 2, "<|endoftext|>": 3, "a": 4, "b": 5, "Ġ": 6, "ab": 7,
    "Ġab": 8, "1": 9, "11": 10}"#;
const MERGES: &str = "#version: 0.2\na b\nĠ ab\n1 1\n";

/// A folder with `vocab.json`, `merges.txt`, this `tokenizer_config.json`, and more files.
pub(super) fn bpe_folder(config: Value, more: &[(&str, &str)]) -> TempDir {
    let config = config.to_string();
    folder(
        &[&[("vocab.json", VOCAB), ("merges.txt", MERGES), ("tokenizer_config.json", &config)], more]
            .concat(),
    )
}

pub(super) fn opt_config() -> Value {
    let token = |text| json!({"content": text, "__type": "AddedToken", "normalized": true});
    json!({"bos_token": token("</s>"), "eos_token": token("</s>"), "pad_token": token("<pad>"), "add_bos_token": true})
}

pub(super) fn load(dir: &Path) -> Result<Tokenizer> {
    Tokenizer::load(&find(dir, Need::Metadata)?)
}

pub(super) fn ids(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.inner().encode(text, true).unwrap().get_ids().to_vec()
}

#[test]
fn opt_opens_and_closes_a_row_with_the_same_token() {
    let tokenizer = load(bpe_folder(opt_config(), &[]).path()).unwrap();
    assert_eq!(ids(&tokenizer, "ab ab11</s>"), [2, 7, 8, 10, 2]);
    assert_eq!(tokenizer.eos(), Some(&SpecialToken { text: "</s>".into(), id: 2 }));
    assert_eq!(tokenizer.pad().unwrap().id, 1);
}

#[test]
fn the_class_supplies_what_the_files_leave_out() {
    let gpt2 = load(bpe_folder(json!({}), &[]).path()).unwrap();
    assert_eq!(ids(&gpt2, "11<|endoftext|>"), [10, 3]);
    assert_eq!((gpt2.eos().unwrap().id, gpt2.pad()), (3, None));
    let qwen =
        load(bpe_folder(json!({"tokenizer_class": "Qwen2TokenizerFast", "unk_token": null}), &[]).path())
            .unwrap();
    assert_eq!(ids(&qwen, "11"), [9, 9]);
    assert_eq!((qwen.pad().unwrap().id, qwen.bos(), qwen.unk()), (3, None, None));
}

#[test]
fn older_token_files_count_unless_the_config_lists_the_tokens() {
    let older = [
        ("special_tokens_map.json", r#"{"eos_token": "<end>"}"#),
        ("added_tokens.json", r#"{"<end>": 12, "ba": 11}"#),
    ];
    let tokenizer = load(bpe_folder(json!({"eos_token": "</s>"}), &older).path()).unwrap();
    assert_eq!(ids(&tokenizer, "ba<end>"), [11, 12]);
    assert_eq!(tokenizer.eos().unwrap().id, 12);

    let config =
        json!({"eos_token": "</s>", "added_tokens_decoder": {"11": {"content": "bb", "lstrip": true}}});
    let tokenizer = load(bpe_folder(config, &older).path()).unwrap();
    assert_eq!(ids(&tokenizer, "ba bb"), [5, 4, 11]);
    assert_eq!(tokenizer.eos().unwrap().id, 2);
    assert_refused(load(bpe_folder(json!({}), &[("added_tokens.json", r#"{"x": 99}"#)]).path()), "the id 99");
}

#[test]
fn tokenizer_json_decides_the_bos_but_neither_pads_nor_truncates() {
    let mut file = serde_json::to_value(load(bpe_folder(json!({}), &[]).path()).unwrap().inner()).unwrap();
    file["truncation"] = json!({"max_length": 1, "strategy": "LongestFirst", "stride": 0});
    file["padding"] = json!({"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 1, "pad_type_id": 0, "pad_token": "<pad>"});
    let tokenizer = load(bpe_folder(opt_config(), &[("tokenizer.json", &file.to_string())]).path()).unwrap();
    assert_eq!(ids(&tokenizer, "ab ab</s>"), [7, 8, 2]);
}

#[test]
fn files_saved_on_windows_give_the_same_tokenizer() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let (vocab, merges, template) = (windows(VOCAB), windows(MERGES), windows("a\nb"));
    let files = [("vocab.json", &*vocab), ("merges.txt", &merges), ("chat_template.jinja", &template)];
    let tokenizer = load(bpe_folder(opt_config(), &files).path()).unwrap();
    assert_eq!(ids(&tokenizer, "ab ab11"), [2, 7, 8, 10]);
    assert_eq!(tokenizer.chat_template(), Some("a\nb"));
}

#[test]
fn chat_templates_come_from_files_or_else_the_config() {
    let templates = |in_config: Value, files: &[(&str, &str)]| {
        load(bpe_folder(json!({"chat_template": in_config}), files).path()).map(|t| json!(t.chat_templates()))
    };
    assert_eq!(templates(json!("A"), &[]).unwrap(), json!({"default": "A"}));
    assert_eq!(templates(json!([{"name": "rag", "template": "B"}]), &[]).unwrap(), json!({"rag": "B"}));
    let files = [("chat_template.jinja", "C"), ("additional_chat_templates/tool_use.jinja", "D")];
    assert_eq!(templates(json!("A"), &files).unwrap(), json!({"default": "C", "tool_use": "D"}));
    assert_refused(templates(json!([{"name": "../rag", "template": "B"}]), &[]), "cannot be named");
}

#[test]
fn the_fingerprint_follows_the_contents_and_not_the_place() {
    let fingerprint = |config| load(bpe_folder(config, &[]).path()).unwrap().fingerprint().to_owned();
    assert_eq!(fingerprint(opt_config()), fingerprint(opt_config()));
    assert_ne!(fingerprint(opt_config()), fingerprint(json!({})));
}

#[test]
fn missing_and_damaged_files_are_named() {
    assert_refused(load(folder(&[("tokenizer.model", "")]).path()), "neither tokenizer.json nor");
    assert_refused(load(folder(&[("tokenizer.json", "{")]).path()), "tokenizer.json is damaged");
    assert_refused(
        load(folder(&[("tokenizer.json", "version https://git-lfs.github.com")]).path()),
        "git lfs pull",
    );
    assert_refused(load(bpe_folder(json!({}), &[("merges.txt", "a b\nab")]).path()), "line 2");
    assert_refused(load(bpe_folder(json!({}), &[("merges.txt", "b a")]).path()), "does not fit");
    assert_refused(load(bpe_folder(json!({"tokenizer_class": "Other"}), &[]).path()), "tokenizer_class");
}
