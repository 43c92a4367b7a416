//! Gives prompts the tokens that they would have in training.

use anyhow::{Context, Result, ensure};
use hub::Tokenizer;

use super::Prompt;
use crate::chat::message::Chat;
use crate::options::{DataOptions, ModelLimits};
use crate::rows::PromptKind;
use crate::tokenize::{Labeler, TokenizeConfig};

pub struct PromptTokenizer<'a> {
    tokenizer: &'a Tokenizer,
    config: TokenizeConfig,
    max_positions: Option<usize>,
    was_trained_raw: bool,
}

impl<'a> PromptTokenizer<'a> {
    /// `was_trained_raw` says that the model was tuned on prompts that were not put into its chat template.
    pub fn new(tokenizer: &'a Tokenizer, limits: ModelLimits, was_trained_raw: bool) -> Result<Self> {
        let config = TokenizeConfig::new(&DataOptions::default(), tokenizer, limits.vocab_size)?;
        Ok(Self { tokenizer, config, max_positions: limits.max_positions, was_trained_raw })
    }

    /// Returns at least one token for each prompt. All are in the model's vocabulary, and leave it a position to go on.
    pub fn tokenize(&self, prompts: &[Prompt]) -> Result<Vec<Vec<u32>>> {
        let labeler = Labeler::new(&self.config, self.tokenizer.inner())?;
        let tokens = |prompt: &Prompt| match &prompt.place {
            Some(place) => self.tokens(&labeler, prompt).with_context(|| place.clone()),
            None => self.tokens(&labeler, prompt),
        };
        prompts.iter().map(tokens).collect()
    }

    /// Whether the prompt is a text that is continued without the chat template.
    pub fn is_raw(&self, prompt: &Prompt) -> Result<bool> {
        Ok(self.raw_text(&Labeler::new(&self.config, self.tokenizer.inner())?, prompt)?.is_some())
    }

    fn tokens(&self, labeler: &Labeler, prompt: &Prompt) -> Result<Vec<u32>> {
        let tokens = match self.raw_text(labeler, prompt)? {
            Some(text) => labeler.text_prompt_ids(text)?,
            None => labeler.chat_prompt_ids(self.chat(labeler, prompt)?, prompt.has_generated_replies)?,
        };
        ensure!(!tokens.is_empty(), "the prompt has no tokens; give it some text");
        let (length, positions) = (tokens.len(), self.max_positions.unwrap_or(usize::MAX));
        ensure!(
            length < positions,
            "the prompt has {length} tokens and the model only {positions} positions"
        );
        labeler.ensure_in_vocabulary(&tokens)?;
        Ok(tokens)
    }

    /// Returns the prompt's text if it is to be continued without the chat template.
    fn raw_text<'p>(&self, labeler: &Labeler, prompt: &'p Prompt) -> Result<Option<&'p str>> {
        let Chat { messages, tools, arguments } = &prompt.chat;
        let is_text = matches!(prompt.kind, PromptKind::Text | PromptKind::BeforeCompletion);
        let is_alone = messages.len() == 1 && tools.is_empty() && arguments.is_empty();
        let text = messages.last().and_then(|message| message.get("content")?.as_str()).filter(|_| is_text);
        // A training row's prompt may have been written with the template already.
        let is_rendered = prompt.kind == PromptKind::BeforeCompletion
            && self.has_template()
            && text.is_some_and(|text| !labeler.is_raw(text));
        let Some(text) = text.filter(|_| is_alone) else {
            ensure!(
                !is_rendered,
                "the prompt is written in the chat template already; leave out --system and --tools"
            );
            ensure!(
                prompt.raw != Some(true),
                "--raw takes only a text, and this prompt has messages, tools or a template's arguments; leave out --raw"
            );
            return Ok(None);
        };
        let is_raw = prompt.raw.unwrap_or(!self.has_template() || self.was_trained_raw || is_rendered);
        Ok(is_raw.then_some(text))
    }

    fn chat(&self, labeler: &Labeler, prompt: &Prompt) -> Result<Chat> {
        let mut chat = prompt.chat.clone();
        if prompt.kind != PromptKind::Instruction {
            ensure!(self.has_template(), needs_template(prompt));
        } else {
            labeler.place_inputs(&mut chat);
        }
        Ok(chat)
    }

    fn has_template(&self) -> bool {
        !self.config.templates.is_empty()
    }
}

fn needs_template(prompt: &Prompt) -> String {
    let what = match prompt.kind {
        _ if !prompt.chat.tools.is_empty() => "a prompt with tools",
        PromptKind::Chat => "a chat",
        _ if prompt.chat.messages.len() > 1 => "a system message",
        _ if prompt.raw == Some(false) => "--chat",
        _ => "`chat_template_kwargs`",
    };
    format!("{what} needs a chat template, and this model has none; give a plain text to continue")
}
