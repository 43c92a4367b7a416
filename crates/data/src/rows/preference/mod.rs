//! Preference rows: a prompt with a chosen and a rejected answer, or with one answer and a label.
//!
//! `answers` and `prompt` find those among a row's fields. `implicit` takes a prompt out of answers that repeat it.

mod answers;
mod implicit;
mod prompt;
pub(super) mod wrong_kind;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::answers::Answers;
use self::prompt::Prompt;
use super::example::with_chat_fields;
use super::fields::Fields;
use super::{messages, refusals};
use crate::chat::message::{Chat, Message, is_system, new_message, role, weight};
use crate::json::unexpected;
use crate::options::RowKind;

pub(crate) struct Preference {
    pub exchange: Exchange,
    /// The label of a single answer. It is true for a pair.
    pub is_desirable: bool,
}

/// A prompt with one answer, or with the chosen answer and then the rejected one.
pub(crate) enum Exchange {
    Text {
        prompt: String,
        answers: Vec<String>,
    },
    Chat {
        prompt: Chat,
        answers: Vec<Vec<Message>>,
        /// Whether the chat was made from columns. A model with no chat template gets it in Alpaca's prompt.
        is_instruction: bool,
    },
}

/// The value of a field that holds a prompt or an answer.
enum Content {
    Text(String),
    /// There is at least one.
    Messages(Vec<Message>),
}

impl Preference {
    /// Takes the fields that it uses out of `row`.
    pub(super) fn new(row: &mut Fields, kind: RowKind) -> Result<Self> {
        refusals::refuse_media(row, false)?;
        let Answers { answers, earlier_turns, is_desirable } = Answers::read(row, kind)?;
        let prompt = match earlier_turns {
            Some(turns) => Some(Prompt::new(Content::Messages(turns))),
            None => Prompt::read(row, &answers)?,
        };
        let texts: Option<Vec<String>> = answers.iter().map(Content::text).collect();
        let exchange = match (prompt, texts) {
            (Some(Prompt { content: Content::Text(prompt), .. }), Some(answers)) => {
                Exchange::Text { prompt, answers }
            }
            (None, Some(mut answers)) => {
                let prompt = implicit::extract_text(&mut answers)?;
                Exchange::Text { prompt, answers }
            }
            (prompt, _) => chat(row, prompt, answers)?,
        };
        Ok(Self { exchange, is_desirable })
    }
}

fn chat(row: &mut Fields, prompt: Option<Prompt>, answers: Vec<Content>) -> Result<Exchange> {
    let mut answers: Vec<_> = answers.into_iter().map(|answer| answer.into_messages("assistant")).collect();
    let Prompt { content, tools, is_instruction } = match prompt {
        Some(prompt) => prompt,
        None => Prompt::new(Content::Messages(implicit::extract_messages(&mut answers)?)),
    };
    let turns = implicit::remove_repeated(content.into_messages("user"), &mut answers);
    for (index, answer) in answers.iter().enumerate() {
        check_answer(answer).context(answer_name(index, answers.len()))?;
    }
    let (mut prompt, _) = with_chat_fields(row, turns)?;
    if !tools.is_empty() {
        prompt.tools = tools;
    }
    Ok(Exchange::Chat { prompt, answers, is_instruction })
}

fn check_answer(answer: &[Message]) -> Result<()> {
    ensure!(
        refusals::has_reply(answer),
        "it has no message of the assistant's after the prompt; add one or remove the row"
    );
    ensure!(
        answer.iter().all(|message| weight(message) != Some(false)),
        "a message has weight 0, but an answer is scored whole; remove the weight, or move the message to the prompt"
    );
    Ok(())
}

/// How an error names one of a row's `answers`.
pub(crate) fn answer_name(index: usize, answers: usize) -> &'static str {
    match (index, answers) {
        (_, 1) => "the answer",
        (0, _) => "the chosen answer",
        _ => "the rejected answer",
    }
}

impl Content {
    fn new(value: Value) -> Result<Self> {
        match value {
            Value::String(text) => match written_messages(&text) {
                Some(value) => Self::new(value),
                None => Ok(Self::Text(text)),
            },
            Value::Number(number) => Ok(Self::Text(number.to_string())),
            Value::Array(_) => messages::messages(value).map(Self::Messages),
            Value::Object(_) => messages::messages(vec![value].into()).map(Self::Messages),
            other => Err(unexpected(&other, "text or messages")),
        }
    }

    fn text(&self) -> Option<String> {
        match self {
            Self::Text(text) => Some(text.clone()),
            Self::Messages(_) => None,
        }
    }

    /// A text becomes one message of `role`.
    fn into_messages(self, role: &str) -> Vec<Message> {
        match self {
            Self::Text(text) => vec![new_message(role, text)],
            Self::Messages(messages) => messages,
        }
    }

    fn is_whole_chat(&self) -> bool {
        matches!(self, Self::Messages(messages) if opens_chat(messages))
    }
}

/// Whether `messages` begin as a chat does, rather than as a reply does.
fn opens_chat(messages: &[Message]) -> bool {
    messages.first().is_some_and(|first| is_system(first) || role(first) == "user")
}

/// Parses a table's cell that holds a message, or a list of them, in JSON.
fn written_messages(text: &str) -> Option<Value> {
    if !text.trim_start().starts_with(['[', '{']) {
        return None;
    }
    let value: Value = serde_json::from_str(text).ok()?;
    // A text answer may itself be JSON with a `role`, such as a record of a user.
    let is_reply = value["role"] == "assistant" || value["from"].is_string() && value["value"].is_string();
    (is_reply || messages::is_messages(&value)).then_some(value)
}
