//! Content that is a list of typed parts: text, reasoning, calls and results. Media is refused.

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};

use super::push;
use crate::chat::message::{Message, REASONING, new_message, text_part};
use crate::chat::tools;
use crate::json::{is_blank, python_json, text, unexpected};
use crate::rows::refusals::{MEDIA_REMEDY, is_media};

const TEXT_PARTS: [&str; 4] = ["text", "input_text", "output_text", "refusal"];
const TEXT_MEMBERS: [&str; 5] = ["type", "text", "value", "annotations", "cache_control"];
/// The members with which transformers' processors find a part's media. A placeholder has only its type.
const MEDIA_MEMBERS: [&str; 4] = ["type", "url", "path", "base64"];

/// What a message's typed parts hold besides text.
#[derive(Default)]
pub(super) struct Parts {
    pub reasoning: String,
    pub calls: Vec<Map<String, Value>>,
    pub results: Vec<Message>,
}

impl Parts {
    /// Moves everything but text out of `content`. Plain data stays as it is: any object, or a tool's list of
    /// anything but parts.
    pub(super) fn read(&mut self, content: &mut Value, is_tool_result: bool) -> Result<()> {
        // Search results may have these types too, but they have further members and hold no media.
        let has_only = |part: &Value, members: &[&str]| {
            let is_listed =
                |(name, value): (&String, &Value)| members.contains(&name.as_str()) || is_blank(value);
            part.as_object().is_some_and(|part| part.iter().all(is_listed))
        };
        let is_text = |part: &Value| {
            part["type"].as_str().is_some_and(|kind| TEXT_PARTS.contains(&kind))
                && has_only(part, &TEXT_MEMBERS)
        };
        let holds_media = |part: &Value| {
            let holds = |kind| [kind, "source", "data", "value"].iter().any(|&name| !part[name].is_null());
            part["type"]
                .as_str()
                .is_some_and(|kind| is_media(kind) && (holds(kind) || has_only(part, &MEDIA_MEMBERS)))
        };
        let are_parts =
            |parts: &[Value]| !parts.is_empty() && parts.iter().all(is_text) || parts.iter().any(holds_media);
        let parts = match content {
            Value::String(_) => return Ok(()),
            Value::Array(parts) if !is_tool_result || are_parts(parts) => std::mem::take(parts),
            Value::Object(_) if !is_tool_result && (is_text(content) || holds_media(content)) => {
                vec![content.take()]
            }
            Value::Array(_) | Value::Object(_) => return Ok(()),
            _ if is_tool_result => vec![python_json(content).into()],
            _ => return Err(unexpected(content, "text")),
        };
        let mut texts = Vec::new();
        for (part, number) in parts.into_iter().zip(1..) {
            texts.extend(self.take(part).with_context(|| format!("part {number}"))?.map(text_part));
        }
        *content = if texts.is_empty() { "".into() } else { texts.into() };
        Ok(())
    }

    /// Returns the part's text, or keeps what else it holds.
    fn take(&mut self, part: Value) -> Result<Option<String>> {
        let Value::Object(mut part) = part else { return text(part).map(Some) };
        part.retain(|_, value| !value.is_null());
        let kind = part.shift_remove("type").map(text).transpose()?;
        // Gemini's and Bedrock's parts have no type, and one member that names it.
        let kind = kind.or_else(|| part.keys().next().cloned()).unwrap_or_default();
        let mut payload = || {
            let found = [&kind, "text", "value", "content"].iter().find_map(|&name| part.shift_remove(name));
            found.with_context(|| format!("a part of type `{kind}` needs `text`"))
        };
        match kind.as_str() {
            kind if TEXT_PARTS.contains(&kind) => return text(payload()?).map(Some),
            kind if REASONING.contains(&kind) => self.reasoning += &text(payload()?)?,
            "tool_call" | "tool_use" | "function_call" => {
                let call = payload().unwrap_or_else(|_| part.into());
                self.calls.extend(tools::calls(call)?.into_iter().map(tools::wrapped));
            }
            "tool_result" => {
                let mut result = new_message("tool", payload().unwrap_or_else(|_| "".into()));
                result.extend(part.shift_remove("tool_use_id").map(|id| ("tool_call_id".to_owned(), id)));
                push(&mut self.results, result.into())?;
            }
            kind if is_media(kind) || ["file", "input_file", "document"].contains(&kind) => {
                bail!("its type is `{kind:.40}`. {MEDIA_REMEDY}")
            }
            kind => bail!(
                "its type is `{:.40}`, which is none of text, reasoning, tool_call and tool_result; make it one of those",
                kind.escape_debug().to_string()
            ),
        }
        Ok(None)
    }
}
