//! A request for a completion, as the tokens that training would have put before the answer.

use anyhow::{Result, ensure};
use hub::Tokenizer;

use crate::convention::Convention;
use crate::example::{Chat, Message};
use crate::label::Labeller;
use crate::options::DataOptions;

#[derive(Clone, Debug)]
pub struct Prompt {
    pub text: String,
    /// The message before the user's.
    pub system: Option<String>,
    /// Leaves out the model's chat template.
    pub raw: bool,
}

impl Prompt {
    /// Not empty, and all below `vocab_size`.
    pub fn tokens(&self, tokenizer: &Tokenizer, vocab_size: usize) -> Result<Vec<u32>> {
        let convention = Convention::new(&DataOptions::default(), tokenizer, vocab_size)?;
        let labeller = Labeller::new(&convention, tokenizer.inner())?;
        let tokens = if self.raw || tokenizer.chat_template().is_none() {
            ensure!(self.system.is_none(), "--system needs a chat template; put its text in --prompt");
            labeller.opening_of_text(&self.text)?
        } else {
            labeller.opening_of_reply(&self.chat())?
        };
        ensure!(!tokens.is_empty(), "the prompt has no tokens; give --prompt some text");
        labeller.ensure_in_vocabulary(&tokens)?;
        Ok(tokens)
    }

    fn chat(&self) -> Chat {
        let turns = [("system", self.system.as_deref()), ("user", Some(self.text.as_str()))];
        let message = |(role, content): (&str, Option<&str>)| {
            Some(Message::from_iter([("role".into(), role.into()), ("content".into(), content?.into())]))
        };
        Chat { messages: turns.into_iter().filter_map(message).collect(), ..Chat::default() }
    }
}
