//! Refuses rows that would teach the wrong thing if a field were ignored: media, preference pairs and bad
//! replies.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::fields::{Field, Fields};
use crate::chat::message::{Message, is_system, is_tool_result, role};
use crate::json::{is_blank, parse_if_text};

pub(crate) const MEDIA_REMEDY: &str = "Only text is trained, and a reply about media that the model never sees would teach it to guess; remove such rows";
const IF_UNRELATED: &str = "If the field means something else, rename it, or choose the `columns` of a `datasets:` entry in a --config file";

/// Whether a part's type or a message's member, such as `image_url` or `input_audio`, is one for media.
pub(crate) fn is_media(name: &str) -> bool {
    let kind = name.trim_start_matches("input_").trim_end_matches("_url").trim_end_matches('s');
    ["image", "video", "audio"].contains(&kind)
}

/// A row that `is_text`, such as an article, may link to its pictures.
pub(super) fn refuse_media(row: &Fields, is_text: bool) -> Result<()> {
    let is_link = |value: &Value| value.as_str().is_some_and(|text| text.starts_with("http"));
    // The bytes of an image cannot be decoded as text.
    let holds_media =
        |value: Option<&Value>| value.is_none_or(|value| is_content(value) && !(is_text && is_link(value)));
    match row.peek(Field::Media).find(|&(_, value)| holds_media(value)) {
        Some((name, _)) => bail!("`{name}` holds media. {MEDIA_REMEDY}. {IF_UNRELATED}"),
        None => Ok(()),
    }
}

/// A number or a boolean is neither media nor a reply, whatever its field is called.
fn is_content(value: &Value) -> bool {
    !(is_blank(value) || as_boolean(value).is_some() || value.is_number())
}

/// Reads a boolean, or a table's cell that spells one.
pub(super) fn as_boolean(value: &Value) -> Option<bool> {
    let spelled =
        |text: &str| [false, true].into_iter().find(|one| text.trim().eq_ignore_ascii_case(&one.to_string()));
    value.as_bool().or_else(|| spelled(value.as_str()?))
}

pub(super) fn preference_pair(name: &str) -> String {
    format!(
        "the row is a preference pair (see `{name}`), which is for preference training: use `shardtune dpo` or \
         `shardtune kto`. To train the chosen replies alone, make the turns with --prompt_template and \
         --completion_template, or name a field that holds a whole chat with --dataset_text_field"
    )
}

pub(super) fn refuse_preference(row: &Fields) -> Result<()> {
    let first = |field| row.peek(field).find(|&(_, value)| value.is_none_or(is_content));
    let Some((name, _)) = first(Field::Chosen).or_else(|| first(Field::Rejected)) else { return Ok(()) };
    // UltraFeedback's rows hold the chosen reply in `messages` too, for SFT.
    let chosen = first(Field::Chosen).and_then(|(_, value)| last_text(value?));
    let trained = [Field::Completion, Field::Messages, Field::Conversations].into_iter().find_map(first);
    let is_chosen_trained = chosen.is_some() && trained.and_then(|(_, value)| last_text(value?)) == chosen;
    ensure!(is_chosen_trained, preference_pair(name));
    Ok(())
}

/// The content of a reply that is text, a message, or the last of a list of messages.
fn last_text(value: &Value) -> Option<Value> {
    let value = parse_if_text(value.clone()).unwrap_or_else(|_| value.clone());
    let last = value.as_array().map_or(Some(&value), |messages| messages.last())?;
    Some(last.get("content").or(last.get("value")).unwrap_or(last).clone())
}

/// A numeric label is ignored, because 0 may be the index of a class.
pub(super) fn refuse_bad_reply(row: &Fields) -> Result<()> {
    match row.peek(Field::Label).find(|&(_, value)| value.and_then(as_boolean) == Some(false)) {
        Some((name, _)) => bail!(
            "`{name}` is false, which marks a bad reply. That is for preference training, and sft would teach the \
             reply; use `shardtune kto`, or remove such rows. {IF_UNRELATED}"
        ),
        None => Ok(()),
    }
}

/// A custom role counts as a reply, since it may be the role that replies.
pub(super) fn has_reply(messages: &[Message]) -> bool {
    let asks = |message: &Message| is_system(message) || is_tool_result(message) || role(message) == "user";
    !messages.iter().all(asks)
}

pub(super) fn refuse_unanswered(messages: &[Message]) -> Result<()> {
    ensure!(
        has_reply(messages),
        "the chat has no reply of the assistant's, so only the question would be trained; add the reply or remove \
         the row. If the reply is in a field of its own, make the turns with --prompt_template and \
         --completion_template"
    );
    Ok(())
}
