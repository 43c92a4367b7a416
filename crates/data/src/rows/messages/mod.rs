//! Normalizes messages from the formats of transformers, OpenAI, Anthropic, ShareGPT and LlamaFactory.

mod parts;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use self::parts::Parts;
use crate::chat::message::{
    Message, REASONING, calls, is_tool_result, new_message, role, set_reasoning, split_reasoning,
};
use crate::chat::tools;
use crate::json::{is_blank, parse_if_text, text, unexpected};
use crate::rows::refusals::{MEDIA_REMEDY, is_media};

/// OpenAI's, LlamaFactory's, ms-swift's and Axolotl's names for whether a message is trained.
const WEIGHTS: [&str; 4] = ["weight", "loss_weight", "loss", "train"];

fn is_message(value: &Value) -> bool {
    value["role"].is_string() || value["from"].is_string() && value["value"].is_string()
}

pub(super) fn is_messages(value: &Value) -> bool {
    value.as_array().is_some_and(|items| !items.is_empty() && items.iter().all(is_message))
}

pub(super) fn messages(value: Value) -> Result<Vec<Message>> {
    let turns = match parse_if_text(value)? {
        Value::Array(turns) if turns.is_empty() => bail!("the list of messages is empty; remove the row"),
        Value::Array(turns) => turns,
        other => return Err(unexpected(&other, "a list of messages")),
    };
    let mut messages = Vec::with_capacity(turns.len());
    for (turn, number) in turns.into_iter().zip(1..) {
        push(&mut messages, turn).with_context(|| format!("message {number}"))?;
    }
    Ok(messages)
}

/// The message for a row's `system` field, unless that is blank.
pub(super) fn system_message(content: Value) -> Result<Option<Message>> {
    let mut messages = Vec::new();
    if !is_blank(&content) {
        push(&mut messages, new_message("system", content).into())?;
    }
    Ok(messages.pop())
}

/// Appends a turn. One that holds tools' results as parts becomes several messages.
fn push(messages: &mut Vec<Message>, turn: Value) -> Result<()> {
    let Value::Object(mut message) = turn else {
        return Err(unexpected(&turn, r#"{"role": ..., "content": ...}"#));
    };
    message.retain(|_, value| !value.is_null());
    if let Some((name, _)) = message.iter().find(|(name, value)| is_media(name) && !is_blank(value)) {
        bail!("`{name}` holds media. {MEDIA_REMEDY}");
    }
    if let Some(content) = message.shift_remove("value") {
        message.insert("content".into(), content);
    }
    rename_role(&mut message, messages.last())?;
    read_weight(&mut message)?;

    let mut parts = Parts::default();
    for name in ["tool_calls", "function_call"] {
        if let Some(calls) = message.shift_remove(name) {
            let calls = tools::calls(calls).with_context(|| format!("`{name}`"))?.into_iter();
            parts
                .calls
                .extend(calls.map(|call| if name == "tool_calls" { call } else { tools::wrapped(call) }));
        }
    }
    if let Some(refusal) = message.get("refusal").filter(|_| message.get("content").is_none_or(is_blank)) {
        message.insert("content".into(), refusal.clone());
    }
    let is_tool_result = is_tool_result(&message);
    if let Some(content) = message.get_mut("content") {
        let had_parts = !content.is_string();
        parts.read(content, is_tool_result).context("`content`")?;
        if had_parts && content == "" && !parts.calls.is_empty() {
            message.shift_remove("content");
        }
    }
    let reasoning = read_reasoning(&message, parts.reasoning)?;
    ensure!(
        message.contains_key("content") || reasoning.is_some() || !parts.calls.is_empty(),
        "`content` is missing"
    );
    if let Some(reasoning) = reasoning {
        set_reasoning(&mut message, reasoning.into());
    }
    if parts.calls.is_empty() {
        message.entry("content").or_insert("".into());
    } else {
        message.insert("tool_calls".into(), parts.calls.into());
    }
    let is_only_results = !parts.results.is_empty() && message.get("content").is_some_and(is_blank);
    messages.extend(parts.results);
    messages.extend((!is_only_results).then_some(message));
    Ok(())
}

/// Gives ShareGPT's speakers and OpenAI's older `function` the roles that templates know.
fn rename_role(message: &mut Message, previous: Option<&Message>) -> Result<()> {
    let speaker = message.shift_remove("from");
    let is_sharegpt = speaker.is_some();
    message.extend(speaker.map(|speaker| ("role".to_owned(), speaker)));
    ensure!(message.get("role").is_some_and(Value::is_string), "`role` is missing, or is not text");
    let called: Vec<_> = previous.into_iter().flat_map(calls).collect();
    let renamed = match role(message) {
        "human" => "user",
        "gpt" | "chatgpt" | "model" => "assistant",
        "bard" | "bing" if is_sharegpt => "assistant",
        "function_call" => {
            let written = text(message.shift_remove("content").unwrap_or_default()).context("the call")?;
            let (reasoning, call) = split_reasoning(&written);
            let call = call.trim().trim_start_matches("<tool_call>").trim_end_matches("</tool_call>");
            message.insert("function_call".into(), call.into());
            message.extend(reasoning.map(|reasoning| (REASONING[0].to_owned(), reasoning.into())));
            "assistant"
        }
        "function" => "tool",
        // GLM's own chats have this role too, after a call that is plain text.
        "observation" | "function_response" if is_sharegpt || !called.is_empty() => {
            if let [call] = called[..] {
                message.entry("name").or_insert_with(|| tools::function(call)["name"].clone());
            }
            "tool"
        }
        _ => return Ok(()),
    };
    message.insert("role".into(), renamed.into());
    Ok(())
}

/// Returns a message's reasoning, from its parts or from any of the usual keys. It may be blank.
fn read_reasoning(message: &Message, in_parts: String) -> Result<Option<String>> {
    let mut found = Some(in_parts).filter(|reasoning| !reasoning.is_empty());
    for (name, value) in REASONING.iter().filter_map(|&name| Some((name, message.get(name)?))) {
        let reasoning = match value {
            Value::Bool(_) => continue,
            Value::Array(steps) => {
                steps.iter().cloned().map(text).collect::<Result<Vec<_>>>().map(|steps| steps.join("\n\n"))
            }
            other => text(other.clone()),
        };
        let reasoning = reasoning.with_context(|| format!("`{name}`"))?;
        match found.as_deref().map(str::trim) {
            None | Some("") => found = Some(reasoning),
            Some(earlier) => ensure!(
                [earlier, ""].contains(&reasoning.trim()),
                "`{name}` differs from the message's other reasoning, and a template writes only one; join them"
            ),
        }
    }
    Ok(found)
}

fn read_weight(message: &mut Message) -> Result<()> {
    let Some((name, value)) = WEIGHTS.iter().find_map(|&name| Some((name, message.get(name)?))) else {
        return Ok(());
    };
    let is_trained = match value.as_f64().or(value.as_bool().map(f64::from)) {
        Some(0.0) => false,
        Some(1.0) => true,
        _ => bail!("`{name}` is {:.40}; a message is trained or not, so make it 1 or 0", value.to_string()),
    };
    message.insert("weight".into(), is_trained.into());
    Ok(())
}
