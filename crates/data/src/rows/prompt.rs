//! Finds the prompt of a row for generation. A row for training has an answer too, which is left out.

use anyhow::{Result, bail, ensure};

use super::example::{holds_messages, with_chat_fields};
use super::fields::{Field, Fields};
use super::preference::{Exchange, Preference};
use super::{alpaca, messages, refusals};
use crate::chat::message::{Chat, Message, is_assistant, is_system, new_message};
use crate::json::text;
use crate::options::RowKind;

/// A row needs one of these to have a prompt.
pub(super) const PROMPT_FIELDS: [Field; 6] =
    [Field::Prompt, Field::Messages, Field::Conversations, Field::Instruction, Field::Text, Field::Chosen];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PromptKind {
    /// A user's message, or a text to continue.
    Text,
    /// A text that training takes as it is, and follows with its answer.
    BeforeCompletion,
    Chat,
    /// A chat that was made from columns. A model with no chat template gets it in Alpaca's prompt.
    Instruction,
}

/// Returns a chat of at least one message. A text is a message of the user's.
pub(crate) fn read_prompt(row: &mut Fields) -> Result<(Chat, PromptKind)> {
    if row.has(Field::Chosen) && row.has(Field::Rejected) {
        return Ok(match Preference::new(row, RowKind::Paired)?.exchange {
            Exchange::Text { prompt, .. } => before_completion(prompt),
            Exchange::Chat { prompt, is_instruction: true, .. } => (prompt, PromptKind::Instruction),
            Exchange::Chat { prompt, .. } => (prompt, PromptKind::Chat),
        });
    }
    let has_completion = row.has(Field::Prompt) && row.has(Field::Completion);
    let chat_field = [Field::Messages, Field::Conversations].into_iter().find(|&field| row.has(field));
    let is_text = PROMPT_FIELDS.iter().all(|&field| row.has(field) == (field == Field::Text));
    refusals::refuse_media(row, is_text)?;
    let user = |text| vec![new_message("user", text)];
    let (turns, kind) = match chat_field {
        // As in training, a prompt beside a whole chat only quotes one of its messages.
        Some(field) if !has_completion => {
            (without_reply(row.required(field, messages::messages)?)?, PromptKind::Chat)
        }
        _ if holds_messages(row, Field::Prompt) => {
            let turns = row.required(Field::Prompt, messages::messages)?;
            (if has_completion { turns } else { without_reply(turns)? }, PromptKind::Chat)
        }
        _ if has_completion => return row.required(Field::Prompt, text).map(before_completion),
        _ if row.has(Field::Prompt) => (user(row.required(Field::Prompt, text)?), PromptKind::Text),
        _ if is_text => (user(row.required(Field::Text, text)?), PromptKind::Text),
        _ if row.has_column(Field::Instruction) => (alpaca::prompt(row)?, PromptKind::Instruction),
        _ if row.has(Field::Chosen) => bail!(row.empty_field_message(Field::Rejected)),
        _ => bail!(row.empty_fields_message()),
    };
    Ok((with_chat_fields(row, turns)?.0, kind))
}

/// Training reads no system message or tools beside such a text.
fn before_completion(text: String) -> (Chat, PromptKind) {
    (Chat { messages: vec![new_message("user", text)], ..Chat::default() }, PromptKind::BeforeCompletion)
}

fn without_reply(mut turns: Vec<Message>) -> Result<Vec<Message>> {
    while turns.pop_if(|last| is_assistant(last)).is_some() {}
    ensure!(
        !turns.iter().all(is_system),
        "the chat has no message to reply to; add the user's, or remove the row"
    );
    Ok(turns)
}
