//! Tokenizes a prompt for generation in the same way as training does.

use anyhow::{Result, ensure};
use hub::Tokenizer;

use crate::chat::message::{Chat, new_message};
use crate::options::DataOptions;

use crate::tokenize::Labeler;
use crate::tokenize::TokenizeConfig;

#[derive(Clone, Debug)]
pub struct Prompt {
    pub text: String,
    /// The system message.
    pub system: Option<String>,
    /// Whether to leave out the model's chat template. `None` does as training did.
    pub raw: Option<bool>,
}

impl Prompt {
    /// Returns at least one token. All are below `vocab_size`.
    pub fn tokens(
        &self,
        tokenizer: &Tokenizer,
        vocab_size: usize,
        was_trained_raw: bool,
    ) -> Result<Vec<u32>> {
        let config = TokenizeConfig::new(&DataOptions::default(), tokenizer, vocab_size)?;
        let labeler = Labeler::new(&config, tokenizer.inner())?;
        let has_template = tokenizer.chat_template().is_some();
        ensure!(
            has_template || self.system.is_none(),
            "--system needs a chat template; put its text in --prompt"
        );
        ensure!(
            has_template || self.raw != Some(false),
            "--chat needs a chat template, and this model has none"
        );
        let tokens = if !has_template || self.raw.unwrap_or(was_trained_raw && self.system.is_none()) {
            labeler.text_prompt_ids(&self.text)?
        } else {
            labeler.chat_prompt_ids(self.chat())?
        };
        ensure!(!tokens.is_empty(), "the prompt has no tokens; give --prompt some text");
        labeler.ensure_in_vocabulary(&tokens)?;
        Ok(tokens)
    }

    fn chat(&self) -> Chat {
        let turns = [("system", self.system.as_deref()), ("user", Some(self.text.as_str()))];
        let message = |(role, content): (&str, Option<&str>)| Some(new_message(role, content?));
        Chat { messages: turns.into_iter().filter_map(message).collect(), ..Chat::default() }
    }
}
