//! Adds tokens to a tokenizer, with the ids that transformers would give them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use ring::digest;
use tokenizers::AddedToken;

use super::Tokenizer;
use crate::repo::hash::hex;

impl Tokenizer {
    /// One more than the largest id: the rows that an embedding needs.
    pub fn id_count(&self) -> usize {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().keys().max();
        self.inner.get_vocab_size(false).max(added.map_or(0, |&id| id as usize + 1))
    }

    /// In the order of their ids.
    pub fn added_tokens(&self) -> impl Iterator<Item = (u32, AddedToken)> + use<> {
        BTreeMap::from_iter(self.inner.get_added_tokens_decoder()).into_iter()
    }

    /// Adds the added tokens of `other` that this one lacks, under the next free ids.
    pub fn borrow_tokens(&mut self, other: &Self) -> Result<()> {
        let tokens = other.added_tokens().map(|(_, token)| token);
        self.add(tokens.filter(|token| self.inner.token_to_id(&token.content).is_none()).collect())
    }

    /// Takes over the added tokens, the EOS and the chat templates of a tokenizer that was saved from this one with an
    /// adapter. Fails unless each token gets the id that it has there.
    pub fn adopt(&mut self, grown: &Self) -> Result<()> {
        let own = self.inner.get_added_vocabulary().get_vocab();
        let lacking =
            Vec::from_iter(grown.added_tokens().filter(|(_, token)| !own.contains_key(&token.content)));
        self.add(lacking.iter().map(|(_, token)| token.clone()).collect())?;
        if let Some(eos) = grown.eos().filter(|&eos| Some(eos) != self.eos()) {
            self.roles.insert("eos_token".into(), eos.clone());
            self.companions.keep_only_vocabularies();
        }
        if !grown.chat_templates.is_empty() && grown.chat_templates != self.chat_templates {
            self.chat_templates = grown.chat_templates.clone();
            self.companions.keep_only_vocabularies();
        }
        for (id, AddedToken { content, .. }) in lacking {
            ensure!(
                self.inner.token_to_id(&content) == Some(id),
                "its token {content:?} has the id {id}, which does not follow from the model's tokenizer"
            );
            if grown.additional_special_tokens.contains(&content) {
                self.additional_special_tokens.push(content);
            }
        }
        Ok(())
    }

    /// Adds special tokens. A text that is already a token keeps its id, and is no longer split.
    pub fn add_special_tokens(&mut self, texts: &[String]) -> Result<()> {
        let texts = Vec::from_iter(texts.iter().filter(|text| !text.is_empty()));
        for &text in &texts {
            if !self.additional_special_tokens.contains(text) {
                self.additional_special_tokens.push(text.clone());
            }
        }
        let vocabulary = self.inner.get_added_vocabulary();
        let new = texts.into_iter().filter(|text| !vocabulary.is_special_token(text));
        self.add(new.map(|text| AddedToken::from(text.as_str(), true)).collect())
    }

    /// Adds `<extra_id_0>` and so on, as TRL does, until the ids in use are a multiple of `multiple`.
    pub fn pad_to_multiple_of(&mut self, multiple: usize) -> Result<()> {
        let missing = self.id_count().next_multiple_of(multiple) - self.id_count();
        let fillers = (0..).map(|number| format!("<extra_id_{number}>"));
        let unused = fillers.filter(|text| self.inner.token_to_id(text).is_none());
        self.add(unused.take(missing).map(|text| AddedToken::from(text, false)).collect())
    }

    fn add(&mut self, tokens: Vec<AddedToken>) -> Result<()> {
        if tokens.is_empty() {
            return Ok(());
        }
        let change = serde_json::to_vec(&(&self.fingerprint, &tokens))?;
        self.fingerprint = hex(digest::digest(&digest::SHA256, &change));
        self.companions.keep_only_vocabularies();
        self.inner.add_tokens(tokens).map_err(anyhow::Error::from_boxed)?;
        Ok(())
    }
}
