//! A chat, and accessors for its messages.
//!
//! A message has a `role`, and may have:
//! - `content`: text, a list of `{"type": "text", "text": ...}`, or any other JSON, such as a tool's result;
//! - reasoning, under each of [`REASONING`];
//! - `tool_calls`, which is not empty;
//! - `weight`, as a boolean.
//!
//! Its other members go to the template unchanged.

use serde_json::{Map, Value, json};

pub(crate) type Message = Map<String, Value>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Map<String, Value>>,
    /// Further variables for the template.
    pub arguments: Map<String, Value>,
}

impl Chat {
    /// Returns the indices of the assistant's messages.
    pub(super) fn replies(&self) -> Vec<usize> {
        (0..self.messages.len()).filter(|&index| is_assistant(&self.messages[index])).collect()
    }
}

/// Templates know a turn's reasoning under several names.
pub(crate) const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub(crate) fn new_message(role: &str, content: impl Into<Value>) -> Message {
    Message::from_iter([("role".into(), role.into()), ("content".into(), content.into())])
}

pub(crate) fn role(message: &Message) -> &str {
    message["role"].as_str().unwrap_or_default()
}

pub(crate) fn is_assistant(message: &Message) -> bool {
    role(message) == "assistant"
}

pub(crate) fn is_system(message: &Message) -> bool {
    matches!(role(message), "system" | "developer")
}

pub(crate) fn is_tool_result(message: &Message) -> bool {
    matches!(role(message), "tool" | "ipython")
}

/// Returns whether the message is trained, or `None` if it has no weight.
pub(crate) fn weight(message: &Message) -> Option<bool> {
    message.get("weight")?.as_bool()
}

pub(crate) fn reasoning(message: &Message) -> Option<&str> {
    message.get(REASONING[0])?.as_str().filter(|reasoning| !reasoning.trim().is_empty())
}

pub(crate) fn set_reasoning(message: &mut Message, reasoning: Value) {
    message.extend(REASONING.map(|name| (name.to_owned(), reasoning.clone())));
}

pub(crate) fn calls(message: &Message) -> impl Iterator<Item = &Map<String, Value>> {
    message.get("tool_calls").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_object)
}

pub(crate) fn calls_mut(message: &mut Message) -> impl Iterator<Item = &mut Map<String, Value>> {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
    calls.into_iter().flatten().filter_map(Value::as_object_mut)
}

pub(crate) fn text_part(text: impl Into<Value>) -> Value {
    json!({"type": "text", "text": text.into()})
}

/// The texts of content that is text or a list of text parts.
pub(crate) fn texts(content: &Value) -> Option<Vec<&str>> {
    match content {
        Value::String(text) => Some(vec![text]),
        Value::Array(parts) if !parts.is_empty() => {
            let is_plain =
                |part: &Value| part["type"] == "text" && part.as_object().is_some_and(|part| part.len() == 2);
            parts.iter().map(|part| part["text"].as_str().filter(|_| is_plain(part))).collect()
        }
        _ => None,
    }
}

/// Splits a reply into its reasoning, which stands between `<think>` tags, and the rest.
pub(crate) fn split_reasoning(reply: &str) -> (Option<&str>, &str) {
    match reply.trim_start().strip_prefix("<think>").and_then(|rest| rest.split_once("</think>")) {
        Some((reasoning, rest)) => (Some(reasoning.trim()), rest.trim_start()),
        None => (None, reply),
    }
}
