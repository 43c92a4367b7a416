//! Added and special tokens, which three generations of transformers keep in four files.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::{SpecialToken, TokenizerClass};
use crate::ModelFiles;
use crate::repo::file_names::{ADDED_TOKENS, SPECIAL_TOKENS_MAP};

/// The list that replaced `special_tokens_map.json` and `added_tokens.json`.
const DECODER: &str = "added_tokens_decoder";

/// The roles that every tokenizer knows. A model may name others, such as `image_token`.
pub(crate) const USUAL_ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// `tokenizer_config.json`, overlaid with `special_tokens_map.json` where that still counts.
pub(super) fn merged_config(files: &ModelFiles) -> Result<Map<String, Value>> {
    let mut config = files.object("tokenizer_config.json")?;
    if !config.contains_key(DECODER) {
        config.extend(files.object(SPECIAL_TOKENS_MAP)?);
    }
    Ok(config)
}

/// Adds the tokens that the files name and `tokenizer` lacks. Returns those that have a role.
pub(super) fn register(
    tokenizer: &mut tokenizers::Tokenizer,
    files: &ModelFiles,
    config: &Map<String, Value>,
    class: TokenizerClass,
) -> Result<BTreeMap<String, SpecialToken>> {
    let mut roles: Vec<(String, AddedToken)> = Vec::new();
    let named = |key: &str| config.get(key).and_then(Value::as_object).into_iter().flatten();
    let own_keys = config.iter().filter(|(key, _)| key.ends_with("_token"));
    for (role, value) in
        named("model_specific_special_tokens").chain(own_keys).chain(named("extra_special_tokens"))
    {
        roles.extend(token(value, true).map(|token| (role.clone(), token.special(true))));
    }
    let extras: Vec<_> = additional(config).collect();

    let is_special =
        |text: &str| roles.iter().map(|(_, token)| token).chain(&extras).any(|t| t.content == text);
    let numbered = numbered_tokens(files, config, is_special)?;
    if config.contains_key(DECODER) {
        // Its flags, such as whether a token takes the spaces after it, replace those of `tokenizer.json`.
        let known = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let changed = numbered.iter().filter(|&(id, token)| known.get(id) != Some(token));
        let changed = Vec::from_iter(changed.map(|(_, token)| token.clone()));
        tokenizer.add_tokens(changed).map_err(anyhow::Error::from_boxed)?;
    } else {
        add_missing(tokenizer, numbered.values())?;
    }
    for (&id, token) in &numbered {
        let text = &token.content;
        ensure!(
            tokenizer.token_to_id(text) == Some(id) || files.metadata().contains_key("tokenizer.json"),
            "the added token `{text}` should have the id {id}, which does not fit the vocabulary"
        );
    }

    for &(role, text) in class.default_roles() {
        if !config.contains_key(role) && tokenizer.token_to_id(text).is_some() {
            roles.push((role.to_owned(), AddedToken::from(text, true)));
        }
    }
    // New tokens get their ids in transformers' order.
    roles.sort_by_key(|(role, _)| USUAL_ROLES.iter().position(|known| known == role).unwrap_or(usize::MAX));
    add_missing(tokenizer, roles.iter().map(|(_, token)| token).chain(&extras))?;
    let with_id = |(role, token): (String, AddedToken)| {
        Some((role, SpecialToken { id: tokenizer.token_to_id(&token.content)?, text: token.content }))
    };
    Ok(roles.into_iter().filter_map(with_id).collect())
}

/// The special tokens that have no role.
pub(super) fn additional(config: &Map<String, Value>) -> impl Iterator<Item = AddedToken> {
    let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| config.get(key)?.as_array());
    lists.into_iter().flatten().flatten().filter_map(|value| token(value, true))
}

/// The added tokens whose ids the files state.
fn numbered_tokens(
    files: &ModelFiles,
    config: &Map<String, Value>,
    is_special: impl Fn(&str) -> bool,
) -> Result<BTreeMap<u32, AddedToken>> {
    if let Some(decoder) = config.get(DECODER) {
        let entry = |(id, value): (&String, &Value)| Some((id.parse().ok()?, token(value, false)?));
        let tokens = decoder.as_object().and_then(|entries| entries.iter().map(entry).collect());
        return tokens
            .with_context(|| format!("`{DECODER}` in tokenizer_config.json does not map ids to tokens"));
    }
    let entry = |(text, id): (&String, &Value)| {
        Some((id.as_u64()?.try_into().ok()?, AddedToken::from(text.as_str(), is_special(text))))
    };
    let tokens: Option<_> = files.object(ADDED_TOKENS)?.iter().map(entry).collect();
    tokens.context("added_tokens.json does not map tokens to ids")
}

/// A token is written as its text, or as an object with `content` and flags.
fn token(value: &Value, special: bool) -> Option<AddedToken> {
    let text = value.as_str().or(value["content"].as_str()).filter(|text| !text.is_empty())?;
    let flag = |key: &str, default: bool| value[key].as_bool().unwrap_or(default);
    let special = flag("special", special);
    Some(
        AddedToken::from(text, special)
            .single_word(flag("single_word", false))
            .lstrip(flag("lstrip", false))
            .rstrip(flag("rstrip", false))
            .normalized(flag("normalized", !special)),
    )
}

fn add_missing<'a>(
    tokenizer: &mut tokenizers::Tokenizer,
    tokens: impl Iterator<Item = &'a AddedToken>,
) -> Result<()> {
    let known = tokenizer.get_added_vocabulary().get_vocab();
    let missing: Vec<_> = tokens.filter(|token| !known.contains_key(&token.content)).cloned().collect();
    tokenizer.add_tokens(missing).map_err(anyhow::Error::from_boxed)?;
    Ok(())
}
