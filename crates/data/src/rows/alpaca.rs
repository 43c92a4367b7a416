//! Alpaca's rows, and Alpaca's prompt for models that have no chat template.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::fields::{Field, Fields};
use super::refusals::preference_pair;
use crate::chat::message::{Chat, Message, new_message};
use crate::json::{is_blank, python_json, typed};

/// The member of a user's message that holds Alpaca's `input`.
const INPUT: &str = "input";

/// Stanford Alpaca's two prompts as a chat template. A system message takes the place of the opening sentences.
const TEMPLATE: &str = "\
{%- if messages[0].role != 'system' -%}
{{- 'Below is an instruction that describes a task' -}}
{{- ', paired with an input that provides further context' if messages | selectattr('input') | list else '' -}}
{{- '. Write a response that appropriately completes the request.' -}}
{%- endif -%}
{%- for message in messages -%}
{%- if message.role == 'system' -%}
{{- message.content -}}
{%- elif message.role == 'user' -%}
{{- '\\n\\n### Instruction:\\n' + message.content -}}
{{- '\\n\\n### Input:\\n' + message.input if message.input else '' -}}
{%- elif message.role == 'assistant' -%}
{{- '\\n\\n### Response:\\n' + message.content + eos_token -}}
{%- endif -%}
{%- endfor -%}
{{- '\\n\\n### Response:\\n' if add_generation_prompt else '' -}}
";

/// Chats are tokenized with no BOS added, so the template writes it for a tokenizer that `adds_bos` to a text.
pub(crate) fn template(adds_bos: bool) -> String {
    format!("{}{TEMPLATE}", if adds_bos { "{{- bos_token -}}\n" } else { "" })
}

pub(crate) fn is_template(text: &str) -> bool {
    [false, true].into_iter().any(|adds_bos| text == template(adds_bos))
}

/// Returns the turns of `history`, followed by the instruction and its output.
pub(crate) fn messages(row: &mut Fields) -> Result<Vec<Message>> {
    // LlamaFactory's older pairs are a list of two outputs.
    ensure!(
        !row.peek(Field::Output).any(|(_, output)| output.is_some_and(Value::is_array)),
        preference_pair("output")
    );
    let mut messages = prompt(row)?;
    let output = cell(row, Field::Output)?;
    ensure!(!output.trim().is_empty(), "`output` is empty; fill it in or remove the row");
    messages.push(new_message("assistant", output));
    Ok(messages)
}

/// Returns the turns of `history`, followed by the instruction.
pub(super) fn prompt(row: &mut Fields) -> Result<Vec<Message>> {
    let pairs =
        |history| if is_blank(&history) { Ok(Vec::new()) } else { typed::<Vec<[String; 2]>>(history) };
    let history = row.optional(Field::History, pairs)?.unwrap_or_default();
    let mut messages = Vec::new();
    for [question, reply] in history {
        messages.extend([new_message("user", question), new_message("assistant", reply)]);
    }

    let empty = row.empty_field_message(Field::Instruction);
    let (mut instruction, mut input) = (cell(row, Field::Instruction)?, cell(row, Field::Input)?);
    if instruction.trim().is_empty() {
        instruction = std::mem::take(&mut input);
    }
    ensure!(!instruction.trim().is_empty(), empty);
    let mut request = new_message("user", instruction);
    request.extend((!input.trim().is_empty()).then(|| (INPUT.to_owned(), input.into())));
    messages.push(request);
    Ok(messages)
}

fn cell(row: &mut Fields, field: Field) -> Result<String> {
    Ok(row.optional(field, |value| Ok(as_written(value)))?.unwrap_or_default())
}

/// Converts a number or an object to the text that a table's cell would hold.
fn as_written(value: Value) -> String {
    match value {
        Value::String(text) => text,
        other => python_json(&other),
    }
}

/// Appends each `input` to its instruction on a new line, as LlamaFactory does. A model's own template does not
/// know `input`.
pub(crate) fn join_inputs(chat: &mut Chat) {
    for message in &mut chat.messages {
        if let Some(Value::String(input)) = message.shift_remove(INPUT)
            && let Some(Value::String(content)) = message.get_mut("content")
        {
            content.push('\n');
            content.push_str(&input);
        }
    }
}
