//! A template in MiniJinja, compiled twice: as it is written, and with markers.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};

use super::markers::{self, Marked, Markers};
use super::probe::{ProbeForm, TURNS};
use super::source::TemplateSource;
use super::translate::translate;
use crate::MAX_ROW_BYTES;
use crate::chat::clock::TemplateTime;
use crate::chat::message::Chat;
use crate::chat::python::environment;

const PLAIN: &str = "chat template";

const MARKED: &str = "chat template, with the assistant marked";

#[derive(Clone)]
pub(super) struct Compiled {
    jinja: Environment<'static>,
    pub eos: Option<String>,
    pub probe: ProbeForm,
}

impl Compiled {
    /// Makes the environment. It holds no template until [`Self::load`] is called.
    pub(super) fn new(special_tokens: &BTreeMap<String, String>, time: Option<TemplateTime>) -> Result<Self> {
        let mut jinja = environment(time)?;
        markers::install(&mut jinja);
        for (name, token) in special_tokens {
            jinja.add_global(name.clone(), token.clone());
        }
        Ok(Self { jinja, eos: special_tokens.get("eos_token").cloned(), probe: ProbeForm::default() })
    }
    pub(super) fn load(&mut self, source: &TemplateSource, markers: Markers) -> Result<()> {
        [(PLAIN, Markers::None), (MARKED, markers)]
            .into_iter()
            .try_for_each(|(name, markers)| self.jinja.add_template_owned(name, translate(source, markers)?))
            .map_err(explain)
    }

    pub(super) fn plain(&self, chat: &Chat, messages: usize, add_generation_prompt: bool) -> Result<String> {
        self.run(PLAIN, variables(chat, messages, add_generation_prompt))
    }

    pub(super) fn marked(&self, chat: &Chat, messages: usize, add_generation_prompt: bool) -> Result<Marked> {
        Marked::parse(&self.run(MARKED, variables(chat, messages, add_generation_prompt))?)
    }

    /// Finds the simplest form of probe whose reply the template renders. A template that runs out of fuel is
    /// refused here, so that later probes do not each spend the whole budget.
    pub(super) fn find_probe_form(&mut self) -> Result<()> {
        for (typed_parts, tools) in [(false, false), (true, false), (false, true), (true, true)] {
            self.probe = ProbeForm { typed_parts, tools };
            match self.jinja.get_template(PLAIN)?.render(variables(&self.probe.chat(2), 2, false)) {
                Ok(text) if text.contains(TURNS[1]) => return Ok(()),
                Err(error) if error.kind() == ErrorKind::OutOfFuel => return Err(explain(error)),
                _ => {}
            }
        }
        self.probe = ProbeForm::default();
        Ok(())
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

pub(super) fn explain(error: minijinja::Error) -> anyhow::Error {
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
