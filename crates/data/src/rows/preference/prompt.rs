//! Finds the prompt that a preference row gives apart from its answers.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::Content;
use crate::chat::message::{Message, is_assistant};
use crate::chat::tools;
use crate::json::{is_blank, parse_if_text};
use crate::rows::example::holds_messages;
use crate::rows::fields::{Field, Fields};
use crate::rows::{alpaca, messages};

pub(super) struct Prompt {
    pub content: Content,
    /// The tools inside OpenAI's `input`.
    pub tools: Vec<Map<String, Value>>,
    pub is_instruction: bool,
}

impl Prompt {
    pub(super) fn new(content: Content) -> Self {
        Self { content, tools: Vec::new(), is_instruction: false }
    }

    /// Returns `None` if the prompt is implicit in the `answers`.
    pub(super) fn read(row: &mut Fields, answers: &[Content]) -> Result<Option<Self>> {
        // A text beside whole chats only quotes one of their messages, as in UltraFeedback.
        let are_whole_chats = answers.iter().all(Content::is_whole_chat);
        if row.has(Field::Prompt) && (!are_whole_chats || holds_messages(row, Field::Prompt)) {
            return Ok(Some(Self::new(row.required(Field::Prompt, Content::new)?)));
        }
        if !row.has(Field::Instruction) && holds_openai_input(row) {
            return row.required(Field::Input, openai_input).map(Some);
        }
        if are_whole_chats {
            return Ok(None);
        }
        if let Some(field) = [Field::Messages, Field::Conversations].into_iter().find(|&field| row.has(field))
        {
            let turns = row.required(field, |chat| without_answer(messages::messages(chat)?, answers))?;
            return Ok(Some(Self::new(Content::Messages(turns))));
        }
        let has_input = row.peek(Field::Input).any(|(_, input)| !input.is_some_and(is_blank));
        if row.has(Field::Instruction) || has_input {
            let turns = Content::Messages(alpaca::prompt(row)?);
            return Ok(Some(Self { is_instruction: true, ..Self::new(turns) }));
        }
        // Answers that lack their prompt would pass for whole texts.
        match [Field::Prompt, Field::Instruction].into_iter().find(|&field| row.has_column(field)) {
            Some(empty) => bail!(row.empty_field_message(empty)),
            None => Ok(None),
        }
    }
}

fn holds_openai_input(row: &Fields) -> bool {
    let mut inputs = row.peek(Field::Input).filter_map(|(_, input)| parse_if_text(input?.clone()).ok());
    inputs.any(|input| input["messages"].is_array() || messages::is_messages(&input))
}

/// Reads `{"messages": ..., "tools": ...}`, or the messages alone.
fn openai_input(input: Value) -> Result<Prompt> {
    let (turns, tools) = match parse_if_text(input)? {
        Value::Object(mut input) => (input.shift_remove("messages"), input.shift_remove("tools")),
        turns => (Some(turns), None),
    };
    let turns = messages::messages(turns.unwrap_or_default())?;
    let tools = tools::tools(tools.unwrap_or_default()).context("`tools`")?;
    Ok(Prompt { tools, ..Prompt::new(Content::Messages(turns)) })
}

/// Removes the copy of an answer with which a chat ends, in data that is meant for `sft` too.
fn without_answer(mut turns: Vec<Message>, answers: &[Content]) -> Result<Vec<Message>> {
    let Some(last) = turns.last().filter(|last| is_assistant(last)) else { return Ok(turns) };
    let copied_messages = |answer: &Content| match answer {
        Content::Text(text) => (last.get("content")? == text).then_some(1),
        Content::Messages(messages) => turns.ends_with(messages).then_some(messages.len()),
    };
    let copied = answers.iter().find_map(copied_messages).context(
        "the chat ends with a reply that is not one of the row's answers; end it with the message that they answer",
    )?;
    turns.truncate(turns.len() - copied);
    ensure!(!turns.is_empty(), "the chat has no message before the answer; add the prompt or remove the row");
    Ok(turns)
}
