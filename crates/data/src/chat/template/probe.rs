//! Conversations with known texts, which show what a template does with each message.

use anyhow::Result;
use minijinja::ErrorKind;
use serde_json::{Map, json};

use super::{Compiled, PLAIN, explain, variables};
use crate::rows::example::{Chat, Message};
use crate::rows::say;

/// The user's turn comes first.
pub(super) const TURNS: [&str; 4] = ["First question", "First reply", "Second question", "Second reply"];
pub(super) const INSTRUCTION: &str = "Standing instruction";
pub(super) const RESULT: &str = "ProbedToolResult";

/// What a template needs before it writes a chat.
#[derive(Clone, Copy, Default)]
pub(super) struct Needs {
    typed_parts: bool,
    tools: bool,
}

impl Compiled {
    /// Gives the probes the plainest form whose reply the template writes. One that runs on is refused here,
    /// before every later probe spends a whole budget on it.
    pub(super) fn find_needs(&mut self) -> Result<()> {
        for (typed_parts, tools) in [(false, false), (true, false), (false, true), (true, true)] {
            self.needs = Needs { typed_parts, tools };
            match self.jinja.get_template(PLAIN)?.render(variables(&self.probe(2), 2, false)) {
                Ok(text) if text.contains(TURNS[1]) => return Ok(()),
                Err(error) if error.kind() == ErrorKind::OutOfFuel => return Err(explain(error)),
                _ => {}
            }
        }
        self.needs = Needs::default();
        Ok(())
    }

    pub(super) fn probe(&self, turns: usize) -> Chat {
        let roles = ["user", "assistant"].into_iter().cycle();
        let messages = roles.zip(&TURNS[..turns]).map(|(role, text)| self.message(role, text)).collect();
        let tool = || {
            let parameters = json!({"type": "object", "properties": {}, "required": []});
            let function = json!({"name": "wait", "description": "Waits", "parameters": parameters});
            Map::from_iter([("type".into(), "function".into()), ("function".into(), function)])
        };
        Chat { messages, tools: self.needs.tools.then(tool).into_iter().collect(), ..Chat::default() }
    }

    pub(super) fn message(&self, role: &str, text: &str) -> Message {
        let content =
            if self.needs.typed_parts { json!([{"type": "text", "text": text}]) } else { text.into() };
        say(role, content)
    }
}
