//! Checks that a chat's rendering holds all of its content.
//!
//! Searching for each text catches a template that truncates or filters it. That misses a dropped text which
//! also occurs elsewhere, such as "ok" or a tool's name. A chat of the same shape, in which every text is
//! unique, is therefore checked too.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::hash::{Hash, Hasher};

use serde_json::{Map, Value, json};

use super::message::{
    self, Chat, Message, calls, calls_mut, is_assistant, is_tool_result, reasoning, role, split_reasoning,
};
use super::python::ascii_escaped;
use super::tools::{function, function_mut, parameters};
use crate::json::python_json;

/// After this many restarts, as when a template sorts its input, the search uses a set of words to stay linear.
const MAX_RESTARTS: usize = 64;
/// Each unique text starts with this, followed by the index of its message.
const UNIQUE: &str = "uniquely";

/// A part of a chat that is not in its rendering. Messages count from 0.
pub(super) enum LostPart {
    Text(usize),
    Result(usize),
    Reasoning(usize),
    Call(usize),
    Arguments(usize),
    Tool(usize),
}

/// Changes that a template is allowed to make, since it makes the same ones at inference.
#[derive(Default)]
pub(super) struct Changes {
    pub trims: bool,
    pub hides_reasoning: bool,
}

impl LostPart {
    /// Names the part as it is in `chat`.
    pub(super) fn describe(&self, chat: &Chat) -> String {
        let of = |index: usize| {
            format!("message {} ({:.20})", index + 1, role(&chat.messages[index]).escape_debug().to_string())
        };
        match *self {
            Self::Text(index) => format!("the text of {}", of(index)),
            Self::Result(index) => format!("the tool's result in {}", of(index)),
            Self::Reasoning(index) => format!("the reasoning of {}", of(index)),
            Self::Call(index) => format!("a tool call of {}", of(index)),
            Self::Arguments(index) => format!("the arguments of a tool call of {}", of(index)),
            Self::Tool(index) => {
                let name = tool_name(&chat.tools[index]).unwrap_or_default().escape_debug().to_string();
                format!("the tool `{name:.60}` or one of its parameters")
            }
        }
    }
}

/// A built-in tool has only a type.
fn tool_name(tool: &Map<String, Value>) -> Option<&str> {
    function(tool).get("name").or(tool.get("type"))?.as_str()
}

/// Looks for each part of `chat` in `rendering`. With `may_hide_reasoning`, only the last reply must keep its
/// reasoning.
pub(super) fn check(chat: &Chat, rendering: &str, may_hide_reasoning: bool) -> Result<Changes, LostPart> {
    let mut search =
        Search { rendering, at: 0, restarts: 0, words: OnceCell::new(), changes: Changes::default() };
    for (index, tool) in chat.tools.iter().enumerate() {
        let is_named = tool_name(tool).is_none_or(|name| search.has_text(name));
        require(is_named && parameters(tool).all(|name| search.has_text(name)), LostPart::Tool(index))?;
    }
    search.at = 0;
    let last_reply = chat.messages.iter().rposition(is_assistant);
    for (index, message) in chat.messages.iter().enumerate() {
        search.message(index, message, may_hide_reasoning && Some(index) < last_reply)?;
    }
    Ok(search.changes)
}

struct Search<'a> {
    rendering: &'a str,
    /// Where the last text was found. Most templates keep the order, so the search goes on from there.
    at: usize,
    /// How often the search had to restart from the beginning.
    restarts: usize,
    words: OnceCell<HashSet<&'a str>>,
    changes: Changes,
}

impl Search<'_> {
    fn message(&mut self, index: usize, message: &Message, may_hide_reasoning: bool) -> Result<(), LostPart> {
        let start = self.at;
        let mut thoughts = Vec::from_iter(reasoning(message));
        let lost = if is_tool_result(message) { LostPart::Result(index) } else { LostPart::Text(index) };
        let content = message.get("content").unwrap_or(&Value::Null);
        let has_content = match content {
            Value::Array(parts) if is_assistant(message) || message::texts(content).is_some() => {
                thoughts.extend(parts.iter().filter_map(|part| part["thinking"].as_str()));
                let mut texts = parts.iter().filter_map(|part| part["text"].as_str());
                texts.all(|text| self.has_turn(message, text, &mut thoughts))
            }
            Value::String(text) => self.has_turn(message, text, &mut thoughts),
            data => self.has_data(data, false),
        };
        require(has_content, lost)?;
        let mut end = self.at;
        self.at = start;
        for call in calls(message).map(function) {
            require(self.has_data(&call["name"], false), LostPart::Call(index))?;
            require(self.has_data(&call["arguments"], true), LostPart::Arguments(index))?;
            end = end.max(self.at);
        }
        for thought in thoughts {
            if may_hide_reasoning {
                let turn = self.rendering.get(start..end).unwrap_or_default();
                self.changes.hides_reasoning |= !turn.contains(thought.trim());
            } else {
                self.at = start;
                require(self.has_text(thought), LostPart::Reasoning(index))?;
            }
        }
        self.at = end;
        Ok(())
    }

    /// Reasoning that is written into a reply's text is added to `thoughts`.
    fn has_turn<'m>(&mut self, message: &Message, text: &'m str, thoughts: &mut Vec<&'m str>) -> bool {
        let (thought, text) = if is_assistant(message) { split_reasoning(text) } else { (None, text) };
        thoughts.extend(thought);
        let core = text.trim();
        if !self.find(core) {
            return self.has_words(core);
        }
        if core.len() < text.len() {
            let (before, after) =
                (&text[..text.len() - text.trim_start().len()], &text[text.trim_end().len()..]);
            let is_whole =
                self.rendering[..self.at].strip_suffix(core).is_some_and(|rest| rest.ends_with(before))
                    && self.rendering[self.at..].starts_with(after);
            self.changes.trims |= !is_whole && !core.is_empty();
        }
        true
    }

    /// Whether every text and whole number in `data` is there, and with `keys` the name of every member too.
    fn has_data(&mut self, data: &Value, keys: bool) -> bool {
        match data {
            Value::String(text) => self.has_text(text),
            Value::Number(number) if !number.is_f64() => self.find(&number.to_string()),
            Value::Array(items) => items.iter().all(|item| self.has_data(item, keys)),
            Value::Object(members) => {
                let mut members = members.iter().filter(|(_, value)| !value.is_null());
                members.all(|(key, value)| (!keys || self.has_text(key)) && self.has_data(value, keys))
            }
            // Templates spell these in many ways.
            Value::Number(_) | Value::Bool(_) | Value::Null => true,
        }
    }

    fn has_text(&mut self, text: &str) -> bool {
        // Text that JSON would escape is searched word by word from the start, because a search for all of it
        // would fail.
        let may_be_escaped = text.contains(['"', '\\', '\n']);
        !may_be_escaped && self.find(text.trim()) || self.has_words(text)
    }

    /// Templates escape quotes and respace lines, which leaves the words as they are.
    fn has_words(&mut self, text: &str) -> bool {
        let mut words = words(text);
        // A search that fails is slow, so the spelling that was found last is tried first.
        let mut is_escaped = false;
        words.all(|word| {
            let mut find =
                |is_escaped| if is_escaped { self.find(&ascii_escaped(word)) } else { self.find(word) };
            let spelling = [is_escaped, !is_escaped].into_iter().find(|&spelling| find(spelling));
            is_escaped = spelling == Some(true);
            spelling.is_some()
        })
    }

    fn find(&mut self, text: &str) -> bool {
        if self.restarts > MAX_RESTARTS {
            let known = self.words.get_or_init(|| words(self.rendering).collect());
            if words(text).all(|word| known.contains(word)) {
                return true;
            }
        }
        let ahead = self.rendering[self.at..].find(text).map(|offset| self.at + offset);
        self.restarts += usize::from(ahead.is_none());
        let found = ahead.or_else(|| self.rendering.find(text));
        self.at = found.map_or(self.at, |start| start + text.len());
        found.is_some()
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty())
}

fn require(is_there: bool, lost: LostPart) -> Result<(), LostPart> {
    if is_there { Ok(()) } else { Err(lost) }
}

/// Returns the same chat with a unique word in place of each text and of each tool's or call's name.
pub(super) fn with_unique_texts(chat: &Chat) -> Chat {
    let (mut chat, mut count) = (chat.clone(), 0);
    for (tool, index) in chat.tools.iter_mut().zip(0..) {
        function_mut(tool).entry("name").and_modify(|name| *name = format!("tool{index}name").into());
    }
    for (index, message) in chat.messages.iter_mut().enumerate() {
        let mut unique = || {
            count += 1;
            Value::from(format!("{UNIQUE}{index}text{count}x"))
        };
        if reasoning(message).is_some() {
            message::set_reasoning(message, unique());
        }
        if let Some(content) = message.get_mut("content") {
            replace_texts(content, &mut unique);
        }
        for call in calls_mut(message).map(function_mut) {
            call["name"] = unique();
            let arguments = json!({"argument": unique()});
            call["arguments"] =
                if call["arguments"].is_string() { python_json(&arguments).into() } else { arguments };
        }
    }
    chat
}

/// Returns the indices of the messages whose texts occur in part of a rendering of [`with_unique_texts`].
pub(super) fn messages_in(rendered: &str) -> impl Iterator<Item = usize> {
    rendered.split(UNIQUE).skip(1).filter_map(|rest| rest.split_once("text")?.0.parse().ok())
}

fn replace_texts(content: &mut Value, unique: &mut impl FnMut() -> Value) {
    match content {
        Value::String(text) if !text.trim().is_empty() => *content = unique(),
        Value::Array(items) => items.iter_mut().for_each(|item| replace_texts(item, unique)),
        Value::Object(members) => {
            let members = members.iter_mut().filter(|(name, _)| *name != "type");
            members.for_each(|(_, value)| replace_texts(value, unique));
        }
        _ => {}
    }
}

/// Hashes the structure of a chat without its texts, as far as templates depend on it.
pub(super) fn hash_shape(chat: &Chat, hasher: &mut impl Hasher) {
    (chat.tools.len(), &chat.arguments).hash(hasher);
    for message in &chat.messages {
        (role(message), message.len()).hash(hasher);
        for (name, value) in message {
            let size = match value {
                Value::String(text) => usize::from(!text.trim().is_empty()),
                Value::Array(items) => items.len(),
                _ => 0,
            };
            (name, std::mem::discriminant(value), size).hash(hasher);
        }
    }
}
