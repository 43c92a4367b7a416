//! A row's fields as one of the kinds of example, checked.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::fields::{Field, Fields, Schema};

pub(crate) type Message = Map<String, Value>;

pub(crate) enum Example {
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    /// `prompt_messages` is the number of messages that came as a prompt, if the row had one.
    Chat {
        chat: Chat,
        prompt_messages: Option<usize>,
    },
    Ready(Ready),
}

#[derive(Default)]
pub(crate) struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Map<String, Value>>,
    /// Further variables for the template.
    pub arguments: Map<String, Value>,
}

/// A row that the user has tokenised.
pub(crate) struct Ready {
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
    /// `fields` must make an example. When they make several, the order of choice is TRL's.
    pub(crate) fn new(fields: Fields, schema: &Schema) -> Result<Self> {
        let mut row = Reader { fields, schema };
        let has = |field| row.fields.has(field);
        let has_prompt = has(Field::Prompt) && has(Field::Completion);
        let chat_field = [Field::Messages, Field::Conversations].into_iter().find(|&field| has(field));
        if has(Field::InputIds) {
            return row.ready(has_prompt).map(Self::Ready);
        }
        if has(Field::Text) && schema.prefers_text() {
            return row.required(Field::Text, text).map(Self::Text);
        }
        if has_prompt {
            return row.completion();
        }
        match chat_field {
            Some(field) => {
                let messages = row.required(field, messages)?;
                Ok(Self::Chat { chat: row.chat(messages)?, prompt_messages: None })
            }
            None => row.required(Field::Text, text).map(Self::Text),
        }
    }
}

/// Takes values out of a row, and names the field in any complaint.
struct Reader<'a> {
    fields: Fields,
    schema: &'a Schema,
}

impl Reader<'_> {
    fn optional<T>(&mut self, field: Field, convert: impl FnOnce(Value) -> Result<T>) -> Result<Option<T>> {
        self.fields
            .take(field)
            .map(convert)
            .transpose()
            .with_context(|| format!("field `{}`", self.schema.name(field)))
    }

    fn required<T>(&mut self, field: Field, convert: impl FnOnce(Value) -> Result<T>) -> Result<T> {
        self.optional(field, convert)?
            .with_context(|| format!("field `{}` is missing", self.schema.name(field)))
    }

    fn completion(mut self) -> Result<Example> {
        let prompt = self.required(Field::Prompt, Ok)?;
        if !prompt.is_array() {
            let prompt = text(prompt).context("field `prompt`")?;
            return Ok(Example::Completion { prompt, completion: self.required(Field::Completion, text)? });
        }
        let mut turns = messages(prompt).context("field `prompt`")?;
        let prompt_messages = Some(turns.len());
        turns.extend(self.required(Field::Completion, messages)?);
        Ok(Example::Chat { chat: self.chat(turns)?, prompt_messages })
    }

    fn chat(&mut self, messages: Vec<Message>) -> Result<Chat> {
        let tools =
            self.optional(Field::Tools, |tools| if tools == "" { Ok(Vec::new()) } else { typed(tools) })?;
        let arguments = self.optional(Field::TemplateArguments, |arguments| {
            let arguments: Map<String, Value> = typed(arguments)?;
            if let Some(name) = NOT_VARIABLES.iter().find(|&&name| arguments.contains_key(name)) {
                bail!("`{name}` cannot be set for a row; remove it");
            }
            Ok(arguments)
        })?;
        Ok(Chat { messages, tools: tools.unwrap_or_default(), arguments: arguments.unwrap_or_default() })
    }

    fn ready(mut self, has_prompt: bool) -> Result<Ready> {
        let input_ids: Vec<u32> = self.required(Field::InputIds, typed)?;
        let per_token = |value| {
            let entries: Vec<Value> = typed(value)?;
            ensure!(
                entries.len() == input_ids.len(),
                "{} entries for {} ids",
                entries.len(),
                input_ids.len()
            );
            let integer = |entry: &Value| entry.as_i64().or(entry.as_bool().map(i64::from));
            entries
                .iter()
                .map(|entry| integer(entry).ok_or_else(|| unexpected(entry, "an integer")))
                .collect()
        };
        let mask = |value| per_token(value).map(|bits: Vec<i64>| bits.iter().map(|&bit| bit != 0).collect());
        Ok(Ready {
            labels: self.optional(Field::Labels, per_token)?,
            completion_mask: self.optional(Field::CompletionMask, mask)?,
            assistant_masks: self.optional(Field::AssistantMasks, mask)?,
            is_padded: self.optional(Field::AttentionMask, per_token)?.is_some_and(|mask| mask.contains(&0)),
            seq_lengths: self.optional(Field::SeqLengths, |lengths| {
                let lengths: Vec<u32> = typed(lengths)?;
                let total: usize = lengths.iter().map(|&length| length as usize).sum();
                ensure!(
                    total == input_ids.len(),
                    "the lengths add up to {total}, for {} ids",
                    input_ids.len()
                );
                Ok(lengths)
            })?,
            has_prompt,
            input_ids,
        })
    }
}

fn text(value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        other => Err(unexpected(&other, "text")),
    }
}

/// A list or an object, which a table's cell holds as JSON text.
fn structured(value: Value) -> Result<Value> {
    match value {
        Value::String(text) => {
            serde_json::from_str(&text).context("found text that is not a list or object in JSON")
        }
        other => Ok(other),
    }
}

fn typed<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_json::from_value(structured(value)?).map_err(|error| anyhow!("{:.200}", error.to_string()))
}

fn messages(value: Value) -> Result<Vec<Message>> {
    match structured(value)? {
        Value::Array(turns) if turns.is_empty() => bail!("the list of messages is empty; remove the row"),
        Value::Array(turns) => (turns.into_iter().zip(1..))
            .map(|(turn, number)| message(turn).with_context(|| format!("message {number}")))
            .collect(),
        other => Err(unexpected(&other, "a list of messages")),
    }
}

/// A message as transformers hands it to a template.
fn message(value: Value) -> Result<Message> {
    let Value::Object(mut message) = value else {
        return Err(unexpected(&value, r#"{"role": ..., "content": ...}"#));
    };
    message.retain(|_, value| !value.is_null());
    if let Some(speaker) = message.shift_remove("from") {
        let role = match speaker.as_str() {
            Some("human") => "user".into(),
            Some("gpt") => "assistant".into(),
            _ => speaker,
        };
        message.insert("role".into(), role);
    }
    if let Some(content) = message.shift_remove("value") {
        message.insert("content".into(), content);
    }
    ensure!(message.get("role").is_some_and(Value::is_string), "`role` is missing, or is not text");
    // Templates know a turn's reasoning under several names.
    let reasoning =
        ["reasoning_content", "thinking", "reasoning"].iter().find_map(|&name| message.get(name)).cloned();
    match message.get("content") {
        Some(Value::String(_) | Value::Array(_) | Value::Object(_)) => {}
        Some(other) => return Err(unexpected(other, "text").context("`content`")),
        None => ensure!(reasoning.is_some() || message.contains_key("tool_calls"), "`content` is missing"),
    }
    if let Some(reasoning) = reasoning {
        message.entry("thinking").or_insert_with(|| reasoning.clone());
        message.insert("reasoning_content".into(), reasoning);
    }
    Ok(message)
}

fn unexpected(value: &Value, expected: &str) -> anyhow::Error {
    let found = match value {
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "an object".into(),
        Value::String(_) => "text".into(),
        scalar => scalar.to_string(),
    };
    anyhow!("expected {expected}, found {found}")
}
