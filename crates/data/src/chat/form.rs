//! Converts a chat to the form that a template can render. If the template takes both forms, the row keeps its
//! own.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::message::{self, Chat, Message, REASONING, calls_mut, is_tool_result, role, text_part, texts};
use super::tools::{function_mut, standardize_parameters, unwrapped, wrapped};
use crate::json::{parse_if_text, python_json};

/// The conversions that one template needs. In each field, `None` leaves the row unchanged.
#[derive(Clone, Default)]
pub(super) struct Form {
    /// The form of `content`, indexed by [`Role`].
    pub content: [Option<Content>; 4],
    /// Whether content that is neither text nor parts becomes JSON text, indexed by [`Role`].
    pub data_as_text: [bool; 4],
    pub developer_as_system: bool,
    pub reasoning: Option<Reasoning>,
    /// Whether reasoning between `<think>` tags is taken out of the content, for a template that would print them.
    pub extracts_reasoning: bool,
    /// Whether the template puts `<tool_response>` tags around a result, which Hermes's rows have already.
    pub tags_results: bool,
    pub tools: Option<Wrapping>,
    /// Whether the template picks a tool's parameters out of it, rather than printing it whole.
    pub reads_parameters: bool,
    pub calls: Option<Wrapping>,
    pub arguments: Option<Arguments>,
    /// The content of a message that has calls and no text.
    pub no_text: Option<NoText>,
    /// Whether calls and results get ids of nine letters and digits, which Mistral's templates insist on.
    pub numbers_calls: bool,
    /// Whether any form of a call was seen in the rendering.
    pub writes_calls: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Role {
    User,
    Assistant,
    System,
    Tool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Content {
    Text,
    Parts,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reasoning {
    Field,
    /// A part of type `thinking`, as Mistral has it.
    Part,
    /// The reasoning stands between `<think>` tags, at the start of the content.
    Inline,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wrapping {
    Wrapped,
    Bare,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arguments {
    Object,
    Text,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum NoText {
    Empty,
    Absent,
    Null,
}

impl Role {
    fn of(message: &Message) -> Self {
        match role(message) {
            "assistant" => Self::Assistant,
            _ if message::is_system(message) => Self::System,
            _ if is_tool_result(message) => Self::Tool,
            _ => Self::User,
        }
    }
}

impl Wrapping {
    fn apply(self, item: &mut Map<String, Value>) {
        let convert = if self == Self::Wrapped { wrapped } else { unwrapped };
        *item = convert(std::mem::take(item));
    }
}

impl Form {
    pub(super) fn apply(&self, chat: &mut Chat) -> Result<()> {
        if let Some(wrapping) = self.tools {
            chat.tools.iter_mut().for_each(|tool| wrapping.apply(tool));
        }
        if self.reads_parameters {
            chat.tools.iter_mut().for_each(standardize_parameters);
        }
        if self.numbers_calls {
            number_calls(&mut chat.messages);
        }
        for (message, number) in chat.messages.iter_mut().zip(1..) {
            if self.developer_as_system && role(message) == "developer" {
                message["role"] = "system".into();
            }
            self.remove_tags(message);
            self.rewrite_calls(message).with_context(|| format!("a call in message {number}"))?;
            self.rewrite_content(message);
        }
        Ok(())
    }

    fn remove_tags(&self, message: &mut Message) {
        let Some(text) = message.get("content").and_then(Value::as_str) else { return };
        if self.tags_results && is_tool_result(message) {
            let inside = text
                .trim()
                .strip_prefix("<tool_response>")
                .and_then(|rest| rest.strip_suffix("</tool_response>"));
            if let Some(inside) = inside {
                message["content"] = inside.trim().into();
            }
        } else if self.extracts_reasoning
            && message::is_assistant(message)
            && message::reasoning(message).is_none()
            && let (Some(reasoning), rest) = message::split_reasoning(text)
        {
            let (reasoning, rest) = (reasoning.into(), rest.into());
            message["content"] = rest;
            message::set_reasoning(message, reasoning);
        }
    }

    fn rewrite_calls(&self, message: &mut Message) -> Result<()> {
        for call in calls_mut(message) {
            if let Some(wrapping) = self.calls {
                wrapping.apply(call);
            }
            let arguments = &mut function_mut(call)["arguments"];
            match self.arguments {
                Some(Arguments::Object) => {
                    *arguments = parse_if_text(arguments.take()).context(
                        "its `arguments` are not valid JSON, and the chat template needs them as an object",
                    )?;
                }
                Some(Arguments::Text) if !arguments.is_string() => *arguments = python_json(arguments).into(),
                _ => {}
            }
        }
        if message.contains_key("tool_calls") && message.get("content").is_none_or(|content| content == "") {
            match self.no_text {
                Some(NoText::Empty) => message.insert("content".into(), "".into()),
                Some(NoText::Null) => message.insert("content".into(), Value::Null),
                Some(NoText::Absent) => message.shift_remove("content"),
                None => None,
            };
        }
        Ok(())
    }

    fn rewrite_content(&self, message: &mut Message) {
        let role_index = Role::of(message) as usize;
        let moved = self.reasoning.filter(|&place| place != Reasoning::Field);
        let reasoning = moved.and_then(|_| message::reasoning(message)).map(str::to_owned);
        if reasoning.is_some() {
            message.retain(|name, value| !REASONING.contains(&name.as_str()) && !value.is_null());
            message.entry("content").or_insert("".into());
        }
        let Some(content) = message.get_mut("content").filter(|content| !content.is_null()) else { return };
        if !content.is_string() && texts(content).is_none() && self.data_as_text[role_index] {
            *content = python_json(content).into();
        }
        let mut wanted = self.content[role_index];
        if let (Some(reasoning), Some(texts)) = (reasoning, texts(content)) {
            let text = texts.concat();
            if moved == Some(Reasoning::Part) {
                *content = json!([{"type": "thinking", "thinking": reasoning}, text_part(text)]);
                wanted = None;
            } else {
                *content = format!("<think>\n{}\n</think>\n\n{text}", reasoning.trim()).into();
            }
        }
        match wanted {
            Some(Content::Parts) if content.is_string() => *content = json!([text_part(content.take())]),
            // Templates that take parts put nothing between them either.
            Some(Content::Text) if content.is_array() => {
                if let Some(texts) = texts(content) {
                    *content = texts.concat().into();
                }
            }
            _ => {}
        }
    }
}

/// Gives each call an id of nine characters unless it has one, and gives each result the id of its call.
fn number_calls(messages: &mut [Message]) {
    let is_short = |id: &&Value| id.as_str().is_some_and(|id| id.len() == 9);
    // The old and the new id of each call that has no result yet.
    let mut open: VecDeque<(Option<Value>, Value)> = VecDeque::new();
    let mut count = 0;
    for message in messages {
        if is_tool_result(message) {
            let index = open.iter().position(|(old, _)| old.as_ref() == message.get("tool_call_id"));
            if let Some((_, id)) = open.remove(index.unwrap_or(0)) {
                message.insert("tool_call_id".into(), id);
            }
            continue;
        }
        open.clear();
        for call in calls_mut(message) {
            count += 1;
            let id =
                call.get("id").filter(is_short).cloned().unwrap_or_else(|| format!("call{count:05}").into());
            open.push_back((call.insert("id".into(), id.clone()), id));
        }
    }
}
