//! Chat templates: a conversation to text, exactly as transformers renders it, and the assistant's part of it.
//!
//! ```text
//! source ─► translate (marks) ─► the engine, in python's environment ─► marks ─► infer (turn)
//! ```

mod inference;
mod markers;
mod probe;
mod source;
mod translate;
mod turn;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};

use self::inference::Inference;
use self::markers::{Marked, Marks};
use self::probe::Needs;
use self::source::Source;
use self::translate::translate;
use super::clock::TemplateTime;
use super::python::environment;
use crate::read::MAX_ROW_BYTES;
use crate::rows::example::Chat;

const PLAIN: &str = "chat template";
const MARKED: &str = "chat template, with the assistant marked";
const UNCERTAIN: &str = "--assistant_only_loss cannot tell for certain which tokens are the assistant's. Put \
    {% generation %} and {% endgeneration %} around them in a copy of the template, and pass it as --chat_template_path";

/// A compiled template.
pub(crate) struct Template {
    compiled: Compiled,
    spans: Spans,
}

/// How the assistant's text is found.
enum Spans {
    NotWanted,
    /// The template says, with `{% generation %}`.
    Declared,
    Inferred(Inference),
}

pub(crate) struct Rendered {
    pub text: String,
    /// The byte ranges that are the assistant's, in order, if they were asked for. A message has one, unless the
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
        let mut jinja = environment(time)?;
        markers::install(&mut jinja);
        for (name, token) in special_tokens {
            jinja.add_global(name.clone(), token.clone());
        }
        let mut compiled =
            Compiled { jinja, eos: special_tokens.get("eos_token").cloned(), needs: Needs::default() };
        let source = Source::new(text).map_err(explain)?;
        compiled.load(&source, Marks::Generation)?;
        compiled.find_needs()?;
        let spans = match (find_assistant, source.has_generation_blocks) {
            (false, _) => Spans::NotWanted,
            (true, true) => Spans::Declared,
            (true, false) => Spans::Inferred(Inference::new(&mut compiled, text).context(UNCERTAIN)?),
        };
        Ok(Self { compiled, spans })
    }

    /// The same template, with any edits that assistant-only loss made to it, not looking for the assistant.
    pub(crate) fn without_spans(&self) -> Self {
        Self { compiled: self.compiled.clone(), spans: Spans::NotWanted }
    }

    /// The whole conversation.
    pub(crate) fn render(&self, chat: &Chat) -> Result<Rendered> {
        let plain = || self.compiled.plain(chat, chat.messages.len(), false);
        match &self.spans {
            Spans::NotWanted => Ok(Rendered { text: plain()?, assistant: None }),
            Spans::Declared => {
                let Marked { text, spans, .. } = self.compiled.marked(chat, chat.messages.len(), false)?;
                Ok(Rendered { text, assistant: Some(spans) })
            }
            // If the template itself fails on the row, that is the better message.
            Spans::Inferred(inference) => inference
                .render(&self.compiled, chat)
                .map_err(|error| plain().err().unwrap_or_else(|| error.context(UNCERTAIN))),
        }
    }

    /// The first `messages` of the conversation, and then the cue for the assistant.
    pub(crate) fn render_prompt(&self, chat: &Chat, messages: usize) -> Result<String> {
        self.compiled.plain(chat, messages, true)
    }

    /// What follows the text of a last assistant turn.
    pub(crate) fn turn_ending(&self) -> Option<String> {
        let chat = self.compiled.probe(2);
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

/// A template as it is, and with marks.
#[derive(Clone)]
struct Compiled {
    jinja: Environment<'static>,
    eos: Option<String>,
    needs: Needs,
}

impl Compiled {
    fn load(&mut self, source: &Source, marks: Marks) -> Result<()> {
        [(PLAIN, Marks::None), (MARKED, marks)]
            .into_iter()
            .try_for_each(|(name, marks)| self.jinja.add_template_owned(name, translate(source, marks)?))
            .map_err(explain)
    }

    fn plain(&self, chat: &Chat, messages: usize, add_generation_prompt: bool) -> Result<String> {
        self.run(PLAIN, variables(chat, messages, add_generation_prompt))
    }

    fn marked(&self, chat: &Chat, messages: usize, add_generation_prompt: bool) -> Result<Marked> {
        Marked::parse(&self.run(MARKED, variables(chat, messages, add_generation_prompt))?)
    }

    fn run(&self, name: &str, variables: Value) -> Result<String> {
        let text = self.jinja.get_template(name)?.render(variables).map_err(explain)?;
        ensure!(
            text.len() <= 2 * MAX_ROW_BYTES,
            "the chat template writes more than twice the limit for a row"
        );
        Ok(text)
    }
}

fn variables(chat: &Chat, messages: usize, add_generation_prompt: bool) -> Value {
    let standard = [
        ("messages", Value::from(Serde(&chat.messages[..messages]))),
        // Llama's templates describe tools for an empty list too.
        ("tools", Value::from(Serde(Some(&chat.tools).filter(|tools| !tools.is_empty())))),
        ("documents", Value::from(())),
        ("add_generation_prompt", Value::from(add_generation_prompt)),
    ];
    let arguments = chat.arguments.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
    Value::from_pairs(standard.into_iter().chain(arguments))
}

fn explain(error: minijinja::Error) -> anyhow::Error {
    let line = error.line().map(|line| format!(" at its line {line}")).unwrap_or_default();
    match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => {
            anyhow!("the chat template was stopped{line}: it runs too long for one row")
        }
        (ErrorKind::InvalidOperation, Some(detail)) => {
            anyhow!("the chat template fails{line}: {detail:.500}")
        }
        (kind, detail) => {
            anyhow!("the chat template fails{line}: {kind}: {:.500}", detail.unwrap_or("no detail"))
        }
    }
}
