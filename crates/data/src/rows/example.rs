//! Classifies a row by its fields, and validates it.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};

use super::fields::{Field, Fields};
use super::preference::Preference;
use super::schema::Schema;
use super::{alpaca, messages, refusals};
use crate::chat::message::{Chat, Message, is_assistant, is_system};
use crate::chat::tools;
use crate::json::{text, typed, unexpected};
use crate::options::RowKind;

pub(crate) enum Example {
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    Chat(Chat, TrainOn),
    /// A chat that was made from columns. A model with no chat template gets it in Alpaca's prompt.
    Instruction(Chat, TrainOn),
    Pretokenized(Pretokenized),
    Preference(Preference),
}

/// Which messages the kind of row asks to train. Flags and weights can narrow that further.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TrainOn {
    All,
    /// The messages after this many, which were the prompt.
    After(usize),
    Replies,
}

/// A row that the user has tokenized.
pub(crate) struct Pretokenized {
    pub input_ids: Vec<u32>,
    pub labels: Option<Vec<i64>>,
    pub completion_mask: Option<Vec<bool>>,
    pub assistant_masks: Option<Vec<bool>>,
    pub is_padded: bool,
    pub seq_lengths: Option<Vec<u32>>,
    /// Whether the prompt and the completion are still beside the ids.
    pub has_prompt: bool,
}

/// Arguments of transformers' `apply_chat_template` that are not variables of the template.
const NOT_VARIABLES: [&str; 7] = [
    "chat_template",
    "continue_final_message",
    "max_length",
    "messages",
    "padding",
    "tokenize",
    "truncation",
];

impl Example {
    /// Takes the fields that it uses out of `row`. If they allow several kinds of example, it chooses as TRL
    /// does.
    pub(crate) fn new(row: &mut Fields, schema: &Schema) -> Result<Self> {
        if schema.row_kind != RowKind::Supervised {
            return Preference::new(row, schema.row_kind).map(Self::Preference);
        }
        let has_prompt = row.has(Field::Prompt) && row.has(Field::Completion);
        if row.has(Field::Text) && schema.prefers_text && !row.has(Field::InputIds) {
            return named_field(row);
        }
        let chat_field = [Field::Messages, Field::Conversations].into_iter().find(|&field| row.has(field));
        let is_text =
            schema.templates.is_none() && row.has(Field::Text) && !has_prompt && chat_field.is_none();
        refusals::refuse_media(row, is_text)?;
        refusals::refuse_bad_reply(row)?;
        if let Some(templates) = &schema.templates {
            let turns = templates.render(row)?;
            let (chat, added) = chat(row, turns)?;
            return Ok(Self::Instruction(chat, TrainOn::After(added + 1)));
        }
        refusals::refuse_preference(row)?;
        if row.has(Field::InputIds) {
            return pretokenized(row, has_prompt).map(Self::Pretokenized);
        }
        if is_text {
            return row.required(Field::Text, text).map(Self::Text);
        }
        if has_prompt {
            return completion(row);
        }
        if let Some(field) = chat_field {
            let turns = row.required(field, messages::messages)?;
            return Ok(Self::Chat(chat(row, turns)?.0, TrainOn::All));
        }
        ensure!(row.has_column(Field::Instruction) && row.has(Field::Output), row.empty_fields_message());
        let turns = alpaca::messages(row)?;
        let has_history = turns.len() > 2;
        let (chat, added) = chat(row, turns)?;
        Ok(Self::Instruction(chat, if has_history { TrainOn::Replies } else { TrainOn::After(added + 1) }))
    }
}

/// Reads the field of `--dataset_text_field`, which holds a text or a whole chat.
fn named_field(row: &mut Fields) -> Result<Example> {
    let is_text = !holds_messages(row, Field::Text);
    refusals::refuse_media(row, is_text)?;
    if is_text {
        return row.required(Field::Text, text).map(Example::Text);
    }
    refusals::refuse_bad_reply(row)?;
    let turns = row.required(Field::Text, messages::messages)?;
    ensure!(
        !row.has(Field::Prompt) || !turns.iter().all(is_assistant),
        "the field of --dataset_text_field holds replies without their question, which is in `prompt`; make the \
         turns with --prompt_template and --completion_template"
    );
    Ok(Example::Chat(chat(row, turns)?.0, TrainOn::All))
}

/// Whether a field is a list, or a table's cell with a list of messages in JSON.
pub(super) fn holds_messages(row: &Fields, field: Field) -> bool {
    let is_written_out = |text: &str| {
        text.trim_start().starts_with('[')
            && serde_json::from_str(text).is_ok_and(|list| messages::is_messages(&list))
    };
    let mut values = row.peek(field).filter_map(|(_, value)| value);
    values.any(|value| value.is_array() || value.as_str().is_some_and(is_written_out))
}

fn completion(row: &mut Fields) -> Result<Example> {
    if !holds_messages(row, Field::Prompt) {
        let prompt = row.required(Field::Prompt, text)?;
        return Ok(Example::Completion { prompt, completion: row.required(Field::Completion, text)? });
    }
    let mut turns = row.required(Field::Prompt, messages::messages)?;
    let prompt_messages = turns.len();
    turns.extend(row.required(Field::Completion, messages::messages)?);
    refusals::refuse_unanswered(&turns[prompt_messages..])?;
    let (chat, added) = chat(row, turns)?;
    Ok(Example::Chat(chat, TrainOn::After(added + prompt_messages)))
}

fn chat(row: &mut Fields, messages: Vec<Message>) -> Result<(Chat, usize)> {
    refusals::refuse_unanswered(&messages)?;
    with_chat_fields(row, messages)
}

/// Builds a chat from `messages` and the row's other fields. Also returns how many messages were prepended.
pub(super) fn with_chat_fields(row: &mut Fields, mut messages: Vec<Message>) -> Result<(Chat, usize)> {
    let given = messages.len();
    // A chat's own system message takes precedence over the `system` column, as in LlamaFactory.
    if !messages.first().is_some_and(is_system) {
        messages.splice(..0, row.optional(Field::System, messages::system_message)?.flatten());
    }
    let mut tools = row.optional(Field::Tools, tools::tools)?.unwrap_or_default();
    if tools.is_empty() {
        let functions = row.optional(Field::Functions, tools::tools)?.unwrap_or_default();
        tools = functions.into_iter().map(tools::wrapped).collect();
    }
    let arguments = row.optional(Field::TemplateArguments, |arguments| {
        let arguments: Map<String, Value> = typed(arguments)?;
        if let Some(name) = NOT_VARIABLES.iter().find(|&&name| arguments.contains_key(name)) {
            bail!("`{name}` cannot be set for a row; remove it");
        }
        Ok(arguments)
    })?;
    let added = messages.len() - given;
    Ok((Chat { messages, tools, arguments: arguments.unwrap_or_default() }, added))
}

fn pretokenized(row: &mut Fields, has_prompt: bool) -> Result<Pretokenized> {
    let input_ids: Vec<u32> = row.required(Field::InputIds, typed)?;
    let per_token = |value| {
        let entries: Vec<Value> = typed(value)?;
        ensure!(entries.len() == input_ids.len(), "{} entries for {} ids", entries.len(), input_ids.len());
        let integer = |entry: &Value| entry.as_i64().or(entry.as_bool().map(i64::from));
        entries.iter().map(|entry| integer(entry).ok_or_else(|| unexpected(entry, "an integer"))).collect()
    };
    let mask = |value| per_token(value).map(|bits: Vec<i64>| bits.iter().map(|&bit| bit != 0).collect());
    Ok(Pretokenized {
        labels: row.optional(Field::Labels, per_token)?,
        completion_mask: row.optional(Field::CompletionMask, mask)?,
        assistant_masks: row.optional(Field::AssistantMasks, mask)?,
        is_padded: row.optional(Field::AttentionMask, per_token)?.is_some_and(|mask| mask.contains(&0)),
        seq_lengths: row.optional(Field::SeqLengths, |lengths| {
            let lengths: Vec<u32> = typed(lengths)?;
            let total: usize = lengths.iter().map(|&length| length as usize).sum();
            ensure!(total == input_ids.len(), "the lengths add up to {total}, for {} ids", input_ids.len());
            Ok(lengths)
        })?,
        has_prompt,
        input_ids,
    })
}
