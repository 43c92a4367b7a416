//! Prompts for generation, which are read and tokenized as training's rows are.

mod file;
mod tokenize;

pub use file::{read_prompts, read_prompts_from, read_tools};
pub use tokenize::PromptTokenizer;

use serde_json::{Map, Value};

use crate::chat::message::{Chat, Message, calls, is_system, new_message, role, texts};
use crate::chat::tools::function;
use crate::json::python_json;
use crate::rows::PromptKind;

/// gpt-oss writes its reasoning before this. Its template takes only what follows as a reply's content.
const FINAL_CHANNEL: &str = "<|channel|>final<|message|>";

/// The definition of a tool that a model may call.
pub type Tool = Map<String, Value>;

/// A text to continue, or a chat to reply to.
#[derive(Clone, Debug)]
pub struct Prompt {
    /// A text is its last message.
    chat: Chat,
    kind: PromptKind,
    /// Whether it has replies that the model wrote. A template may leave out parts of those.
    has_generated_replies: bool,
    /// Whether to leave out the model's chat template. `None` does as training did.
    pub raw: Option<bool>,
    /// How an error names the prompt, such as by its file and line.
    pub place: Option<String>,
}

impl Prompt {
    /// The user's message or, without a chat template, a text to continue.
    pub fn text(text: &str) -> Self {
        Self::new(Chat { messages: vec![new_message("user", text)], ..Chat::default() }, PromptKind::Text)
    }

    fn new(chat: Chat, kind: PromptKind) -> Self {
        Self { chat, kind, has_generated_replies: false, raw: None, place: None }
    }

    /// Adds a system message and tools, unless the prompt has its own.
    pub fn with_defaults(mut self, system: Option<&str>, tools: &[Tool]) -> Self {
        if !self.chat.messages.first().is_some_and(is_system) {
            self.chat.messages.splice(..0, system.map(|system| new_message("system", system)));
        }
        if self.chat.tools.is_empty() {
            self.chat.tools = tools.to_vec();
        }
        self
    }

    /// Returns the conversation after the model's `reply` and the user's next `message`.
    pub fn followed_by(&self, reply: &str, message: &str) -> Self {
        let reply = reply.rsplit_once(FINAL_CHANNEL).map_or(reply, |(_, reply)| reply);
        let mut next = Self { kind: PromptKind::Chat, has_generated_replies: true, ..self.clone() };
        next.chat.messages.extend([new_message("assistant", reply.trim()), new_message("user", message)]);
        next
    }

    /// Returns the prompt for a person to read: a single message as it is, or each message after its role.
    pub fn shown(&self) -> String {
        match &self.chat.messages[..] {
            [message] if role(message) == "user" => shown_content(message),
            messages => {
                let line = |message| format!("{}: {}", role(message), shown_content(message));
                Vec::from_iter(messages.iter().map(line)).join("\n")
            }
        }
    }
}

/// Returns a message's text, Alpaca's input and any tool calls, on a line each.
fn shown_content(message: &Message) -> String {
    let as_text = |value: &Value| texts(value).map_or_else(|| python_json(value), |texts| texts.concat());
    let mut lines =
        Vec::from_iter(["content", "input"].iter().filter_map(|&key| message.get(key)).map(as_text));
    for call in calls(message).map(function) {
        lines.push(format!("{}({})", as_text(&call["name"]), as_text(&call["arguments"])));
    }
    lines.retain(|line| !line.is_empty());
    lines.join("\n")
}
