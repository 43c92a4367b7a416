//! Renders a chat exactly as transformers does, and finds the assistant's spans in the text.
//!
//! ```text
//! source ─► translate (adds markers) ─► compiled ─► markers (parses them) ─► inference
//! ```

mod compiled;
mod inference;
mod markers;
mod probe;
mod source;
mod translate;
mod turn_parts;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};

use self::compiled::{Compiled, explain};
use self::inference::SpanInference;
use self::markers::{Marked, Markers};
use self::source::TemplateSource;

use super::clock::TemplateTime;

use super::message::Chat;

const CANNOT_INFER: &str = "--assistant_only_loss cannot tell for certain which tokens are the assistant's. Put \
    {% generation %} and {% endgeneration %} around them in a copy of the template, and pass it as --chat_template_path";

/// A compiled template.
pub(crate) struct Template {
    compiled: Compiled,
    spans: Spans,
}

/// How the assistant's text is found.
enum Spans {
    NotWanted,
    /// The template marks it with `{% generation %}`.
    Declared,
    Inferred(SpanInference),
}

pub(crate) struct Rendered {
    pub text: String,
    /// The assistant's byte ranges in order, if they were asked for. A message has one range, unless the
    /// template declares more or writes a tool's result in the middle of it.
    pub assistant: Option<Vec<Range<usize>>>,
}

impl Template {
    /// `special_tokens` are the variables `bos_token`, `eos_token` and so on.
    pub(crate) fn new(
        text: &str,
        special_tokens: &BTreeMap<String, String>,
        find_assistant: bool,
        time: Option<TemplateTime>,
    ) -> Result<Self> {
        let mut compiled = Compiled::new(special_tokens, time)?;
        let source = TemplateSource::new(text).map_err(explain)?;
        compiled.load(&source, Markers::Generation)?;
        compiled.find_probe_form()?;
        let spans = match (find_assistant, source.has_generation_blocks) {
            (false, _) => Spans::NotWanted,
            (true, true) => Spans::Declared,
            (true, false) => Spans::Inferred(SpanInference::new(&mut compiled, text).context(CANNOT_INFER)?),
        };
        Ok(Self { compiled, spans })
    }

    /// Returns a copy that does not look for the assistant's spans. It keeps any edits made for assistant-only
    /// loss.
    pub(crate) fn without_spans(&self) -> Self {
        Self { compiled: self.compiled.clone(), spans: Spans::NotWanted }
    }

    /// Renders the whole chat.
    pub(crate) fn render(&self, chat: &Chat) -> Result<Rendered> {
        let plain = || self.compiled.plain(chat, chat.messages.len(), false);
        match &self.spans {
            Spans::NotWanted => Ok(Rendered { text: plain()?, assistant: None }),
            Spans::Declared => {
                let Marked { text, spans, .. } = self.compiled.marked(chat, chat.messages.len(), false)?;
                Ok(Rendered { text, assistant: Some(spans) })
            }
            // If the template itself fails on the row, that error is the more useful one.
            Spans::Inferred(inference) => inference
                .render(&self.compiled, chat)
                .map_err(|error| plain().err().unwrap_or_else(|| error.context(CANNOT_INFER))),
        }
    }

    /// Renders the first `messages` of the chat, followed by the generation prompt.
    pub(crate) fn render_prompt(&self, chat: &Chat, messages: usize) -> Result<String> {
        self.compiled.plain(chat, messages, true)
    }

    /// Returns what the template writes after the text of a final assistant turn.
    pub(crate) fn turn_ending(&self) -> Option<String> {
        let chat = self.compiled.probe.chat(2);
        let text = match &self.spans {
            Spans::Inferred(_) => {
                let Rendered { mut text, assistant } = self.render(&chat).ok()?;
                text.truncate(assistant?.last()?.end);
                text
            }
            _ => self.compiled.plain(&chat, 2, false).ok()?,
        };
        text.rsplit_once(probe::TURNS[1]).map(|(_, ending)| ending.to_owned())
    }
}
