//! Conversations with known texts, which show what a template does with each message.

use serde_json::{Map, json};

use crate::chat::message::{Chat, Message, new_message};

/// The texts of a probe chat, in which the user speaks first.
pub(super) const TURNS: [&str; 4] = ["First question", "First reply", "Second question", "Second reply"];
pub(super) const SYSTEM_TEXT: &str = "Standing instruction";
pub(super) const RESULT: &str = "ProbedToolResult";

/// The form that probe chats must have for a template to render them.
#[derive(Clone, Copy, Default)]
pub(super) struct ProbeForm {
    pub typed_parts: bool,
    pub tools: bool,
}

impl ProbeForm {
    /// The first `turns` of [`TURNS`].
    pub(super) fn chat(&self, turns: usize) -> Chat {
        let roles = ["user", "assistant"].into_iter().cycle();
        let messages = roles.zip(&TURNS[..turns]).map(|(role, text)| self.message(role, text)).collect();
        let tool = || {
            let parameters = json!({"type": "object", "properties": {}, "required": []});
            let function = json!({"name": "wait", "description": "Waits", "parameters": parameters});
            Map::from_iter([("type".into(), "function".into()), ("function".into(), function)])
        };
        Chat { messages, tools: self.tools.then(tool).into_iter().collect(), ..Chat::default() }
    }

    pub(super) fn message(&self, role: &str, text: &str) -> Message {
        let content = if self.typed_parts { json!([{"type": "text", "text": text}]) } else { text.into() };
        new_message(role, content)
    }
}
