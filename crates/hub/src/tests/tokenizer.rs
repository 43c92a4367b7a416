use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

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
    assert_eq!(tokenizer.special_tokens()["pad_token"].id, 1);
}

#[test]
fn the_class_supplies_what_the_files_leave_out() {
    let gpt2 = load(bpe_folder(json!({}), &[]).path()).unwrap();
    assert_eq!(ids(&gpt2, "11<|endoftext|>"), [10, 3]);
    assert_eq!((gpt2.eos().unwrap().id, gpt2.special_tokens().get("pad_token")), (3, None));
    let qwen =
        load(bpe_folder(json!({"tokenizer_class": "Qwen2TokenizerFast", "unk_token": null}), &[]).path())
            .unwrap();
    assert_eq!(ids(&qwen, "11"), [9, 9]);
    let ids = ["pad_token", "bos_token", "unk_token"].map(|role| Some(qwen.special_tokens().get(role)?.id));
    assert_eq!(ids, [Some(3), None, None]);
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
fn a_multimodal_model_takes_its_processors_template() {
    let template = |model: &str, files: &[(&str, &str)]| {
        let dir = bpe_folder(json!({"chat_template": "A"}), &[&[("config.json", model)], files].concat());
        load(dir.path()).map(|tokenizer| tokenizer.chat_template().unwrap().to_owned())
    };
    let (text, multimodal) =
        (r#"{"model_type": "qwen2"}"#, r#"{"model_type": "qwen2_5_vl", "vision_config": {}}"#);
    let files = [
        ("chat_template.jinja", "B"),
        ("chat_template.json", r#"{"chat_template": "C"}"#),
        ("processor_config.json", r#"{"chat_template": "D"}"#),
    ];
    assert_eq!(
        [0, 1, 2, 3].map(|count| template(multimodal, &files[..count]).unwrap()),
        ["A", "B", "C", "D"]
    );
    assert_eq!(template(multimodal, &[files[1], ("processor_config.json", "{}")]).unwrap(), "C");
    assert_eq!(template(text, &files).unwrap(), "B");
    let damaged = [("chat_template.json", r#"{"chat_template": 1}"#)];
    assert_refused(template(multimodal, &damaged), "`chat_template` in chat_template.json");
}

/// The `tokenizer.json` that `config` makes of the small vocabulary.
fn tokenizer_file(config: Value) -> Value {
    serde_json::to_value(load(bpe_folder(config, &[]).path()).unwrap().inner()).unwrap()
}

fn load_as(model_type: &str, config: Value, file: &Value) -> Tokenizer {
    let (model, file) = (json!({"model_type": model_type}).to_string(), file.to_string());
    load(bpe_folder(config, &[("config.json", &model), ("tokenizer.json", &file)]).path()).unwrap()
}

#[test]
fn an_expression_for_words_that_is_known_to_be_wrong_is_corrected() {
    let qwen = json!({"tokenizer_class": "Qwen2Tokenizer"});
    let file = tokenizer_file(qwen.clone());
    let words = |tokenizer: &Tokenizer, text: &str| {
        let mut text = PreTokenizedString::from(text);
        tokenizer.inner().get_pre_tokenizer().unwrap().pre_tokenize(&mut text).unwrap();
        text.get_splits(OffsetReferential::Original, OffsetType::Byte).len()
    };
    let [old, new] = ["qwen3", "qwen3_5"].map(|model_type| load_as(model_type, qwen.clone(), &file));
    assert_eq!((words(&old, "किताब"), words(&new, "किताब")), (3, 1));

    let fix = json!({"tokenizer_class": "TokenizersBackend", "fix_mistral_regex": true});
    let [fixed, other] = ["mistral3", "granite"].map(|model_type| load_as(model_type, fix.clone(), &file));
    let unasked = load_as("mistral3", json!({}), &file);
    assert_eq!([&fixed, &other, &unasked].map(|tokenizer| words(tokenizer, "camelCase")), [2, 1, 1]);
    assert_ne!(fixed.fingerprint(), other.fingerprint());
}

#[test]
fn gemmas_and_gpt_neoxs_classes_have_their_own_defaults() {
    let mut file = tokenizer_file(opt_config());
    for (id, token) in (11..).zip(["<bos>", "<eos>", "<|padding|>"]) {
        file["model"]["vocab"][token] = id.into();
    }
    let roles = |tokenizer: &Tokenizer| {
        ["bos_token", "eos_token", "pad_token"].map(|role| tokenizer.special_tokens()[role].id)
    };
    let [gemma, neox] = ["gemma2", "gpt_neox"].map(|model_type| load_as(model_type, json!({}), &file));
    assert_eq!((roles(&gemma), ids(&gemma, "ab")), ([11, 12, 1], vec![2, 7]));
    assert_eq!((roles(&neox), ids(&neox, "ab")), ([3, 3, 13], vec![7]));
    assert_eq!(gemma.config()["padding_side"], "left");
}

#[test]
fn the_configs_flags_of_a_token_replace_the_files() {
    let config = json!({"added_tokens_decoder": {"2": {"content": "</s>", "special": true, "rstrip": true}}});
    let file = tokenizer_file(opt_config());
    assert_eq!(ids(&load_as("phi3", json!({}), &file), "</s> ab"), [2, 2, 8]);
    assert_eq!(ids(&load_as("phi3", config, &file), "</s> ab"), [2, 2, 7]);
}

#[test]
fn generation_ends_as_the_config_says_unless_it_has_a_file_of_its_own() {
    let ends =
        |files: &[(&str, &str)]| find(folder(files).path(), Need::Metadata).unwrap().generation_eos_ids();
    let nested = ("config.json", r#"{"text_config": {"eos_token_id": 4}}"#);
    assert_eq!(ends(&[nested]), [4]);
    assert_eq!(
        ends(&[("config.json", r#"{"eos_token_id": [1, 2], "text_config": {"eos_token_id": 1}}"#)]),
        [1, 2]
    );
    assert_eq!(ends(&[nested, ("generation_config.json", r#"{"eos_token_id": 5}"#)]), [5]);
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

#[test]
fn a_tokenizer_that_would_fail_later_is_refused_now() {
    let with = |vocab: Value, key: &str, part: Value| {
        let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "a"});
        load(folder(&[("tokenizer.json", json!({"model": model, key: part}).to_string())]).path())
    };
    with(json!({"a": 0}), "decoder", Value::Null).unwrap();
    assert_refused(with(json!({"a": 0, "b": 4_000_000_000_u32}), "decoder", Value::Null), "over the limit");
    let normalizer = json!({"type": "Precompiled", "precompiled_charsmap": "!"});
    assert_refused(with(json!({"a": 0}), "normalizer", normalizer), "damaged");
    let single =
        json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let post_processor =
        json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": {}});
    assert_refused(with(json!({"a": 0}), "post_processor", post_processor), "damaged");
    let ends = [("generation_config.json", r#"{"eos_token_id": 2,}"#)];
    assert_refused(load(bpe_folder(opt_config(), &ends).path()), "generation_config.json is damaged");
}

#[test]
fn a_link_cannot_pass_off_a_private_file_as_a_template() {
    let elsewhere = folder(&[
        ("token", "private"),
        ("chat_template.jinja", "A"),
        ("models--a/blobs/0a1b", "B"),
        ("blobs/2c3d", "private"),
        ("blobs/4e/4e5f", "C"),
        ("blobs/.huggingface-shared-blobs", "1"),
    ]);
    let through = |target: &str| {
        let dir = bpe_folder(opt_config(), &[]);
        std::os::unix::fs::symlink(elsewhere.path().join(target), dir.path().join("chat_template.jinja"))
            .unwrap();
        load(dir.path())
    };
    assert_refused(through("token"), "outside the model's folder");
    assert_eq!(through("chat_template.jinja").unwrap().chat_template(), Some("A"));
    assert_eq!(through("blobs/4e/4e5f").unwrap().chat_template(), Some("C"));
    assert_refused(through("blobs/2c3d"), "outside the model's folder");
    assert_eq!(through("models--a/blobs/0a1b").unwrap().chat_template(), Some("B"));
}

#[test]
fn generated_bytes_that_are_not_utf8_spoil_only_themselves() {
    let vocab = json!({"<0x41>": 0, "<0xC3>": 1, "<0xA9>": 2, "▁b": 3, "<call>": 4});
    let decoders = json!([
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]);
    let file = json!({
        "added_tokens": [], "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
    });
    let config = r#"{"additional_special_tokens": ["<call>"]}"#;
    let files = folder(&[("tokenizer_config.json", config), ("tokenizer.json", &file.to_string())]);
    let tokenizer = load(files.path()).unwrap();
    let text = |tokens: &[u32]| tokenizer.continuation(&[3], tokens).unwrap();
    assert_eq!(text(&[3, 1, 2, 4, 99, 3]), " bé<call> b");
    assert_eq!(text(&[0, 2, 3, 1]), "A\u{fffd} b\u{fffd}");
}
