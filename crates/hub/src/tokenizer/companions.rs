//! Companion files such as `tokenizer.model` and `vocab.json`, which slow tokenizers and llama.cpp's converter
//! read in place of `tokenizer.json`. Every saved folder has those that its source had.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Map, Value, json};
use tokenizers::Model;

use super::{SpecialToken, Tokenizer};
use crate::ModelFiles;
use crate::disk::read_bytes;
use crate::repo::file_names::{ADDED_TOKENS, SPECIAL_TOKENS_MAP, is_mistral_file};

/// The files are kept in memory, since every save needs them and the folder may be gone by then.
#[derive(Clone, Debug)]
pub(super) struct Companions {
    copies: BTreeMap<String, Vec<u8>>,
    has_special_tokens_map: bool,
}

impl Companions {
    pub(super) fn read(files: &ModelFiles) -> Result<Self> {
        let copies = files.copied().iter().map(|(name, path)| Ok((name.clone(), read_bytes(path)?)));
        let has_special_tokens_map = files.metadata().contains_key(SPECIAL_TOKENS_MAP);
        Ok(Self { copies: copies.collect::<Result<_>>()?, has_special_tokens_map })
    }

    /// Drops the files that a change to the tokens would contradict.
    pub(super) fn keep_only_vocabularies(&mut self) {
        self.copies.retain(|name, _| !is_mistral_file(name));
    }
}

impl Tokenizer {
    /// Takes the vocabulary files that `base` has and this tokenizer lacks, if both have one vocabulary. Many adapters
    /// are saved without them.
    pub fn inherit_companions(&mut self, base: &ModelFiles) {
        if base.copied().keys().all(|name| self.companions.copies.contains_key(name)) {
            return;
        }
        // The files of a tokenizer that does not load cannot be shown to agree with this one.
        let Ok(mut theirs) = Self::load(base) else { return };
        if theirs.inner.get_vocab(false) == self.inner.get_vocab(false) {
            theirs.companions.keep_only_vocabularies();
            theirs.companions.copies.append(&mut self.companions.copies);
            self.companions.copies = theirs.companions.copies;
        }
    }

    /// The names of the companions that a save may write.
    pub fn companion_names(&self) -> Vec<&str> {
        self.companions(&self.roles, false).into_keys().collect()
    }

    /// Returns each companion's contents by name, for a tokenizer that is saved with these `roles`.
    pub(crate) fn companions(
        &self,
        roles: &BTreeMap<String, SpecialToken>,
        replaces_template: bool,
    ) -> BTreeMap<&str, Cow<'_, [u8]>> {
        let is_changed =
            replaces_template || self.eos().is_some_and(|eos| roles.get("eos_token") != Some(eos));
        let copies = self.companions.copies.iter().filter(|(name, _)| !(is_changed && is_mistral_file(name)));
        let mut files: BTreeMap<_, _> =
            copies.map(|(name, bytes)| (name.as_str(), Cow::from(bytes))).collect();
        let json_file =
            |object: Map<String, Value>| Cow::from(format!("{:#}\n", Value::from(object)).into_bytes());

        // A vocabulary file lacks the tokens that were added after it was made.
        let added: Map<String, Value> = self
            .added_tokens()
            .filter(|(_, token)| self.inner.get_model().token_to_id(&token.content).is_none())
            .map(|(id, token)| (token.content, id.into()))
            .collect();
        if !files.is_empty() && !added.is_empty() {
            files.insert(ADDED_TOKENS, json_file(added));
        }
        if self.companions.has_special_tokens_map {
            files.insert(SPECIAL_TOKENS_MAP, json_file(self.special_tokens_map(roles)));
        }
        files
    }

    /// The text of each role, and the special tokens that have none.
    pub(crate) fn special_tokens_map(&self, roles: &BTreeMap<String, SpecialToken>) -> Map<String, Value> {
        let mut map: Map<_, _> =
            roles.iter().map(|(role, token)| (role.clone(), json!(token.text))).collect();
        if !self.additional_special_tokens.is_empty() {
            map.insert("additional_special_tokens".into(), json!(self.additional_special_tokens));
        }
        map
    }
}
