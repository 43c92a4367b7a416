//! Finds a preference row's answers, and the label of a single one.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{Content, wrong_kind};
use crate::chat::message::Message;
use crate::json::typed;
use crate::options::RowKind;
use crate::rows::fields::{Field, Fields};
use crate::rows::messages;
use crate::rows::refusals::as_boolean;

pub(super) struct Answers {
    /// One answer, or the chosen and the rejected one.
    pub answers: Vec<Content>,
    /// The messages before the first answer, if that was the end of the row's chat.
    pub earlier_turns: Option<Vec<Message>>,
    pub is_desirable: bool,
}

impl Answers {
    pub(super) fn read(row: &mut Fields, kind: RowKind) -> Result<Self> {
        let is_labelled = kind == RowKind::Unpaired && row.has(Field::Label);
        let has_pair_columns = row.has_column(Field::Chosen) && row.has_column(Field::Rejected);
        let has_whole_pair = row.has(Field::Chosen) && row.has(Field::Rejected);
        let has_own_reply = OWN_REPLY.into_iter().any(|field| row.has(field));
        if has_whole_pair || has_pair_columns && !has_own_reply {
            let chosen = row.required(Field::Chosen, Content::new)?;
            return Ok(Self::pair(chosen, row.required(Field::Rejected, Content::new)?));
        }
        if holds_two_outputs(row) {
            let [chosen, rejected] = row.required(Field::Output, typed::<[String; 2]>)?;
            return Ok(Self::pair(Content::Text(chosen), Content::Text(rejected)));
        }
        // ms-swift's rows have the chosen answer where a supervised row has its reply.
        if row.has(Field::Rejected) && has_own_reply && !row.has_column(Field::Chosen) {
            let rejected = row.required(Field::Rejected, Content::new)?;
            let mut pair = Self::own_reply(row, rejected.is_whole_chat())?;
            pair.answers.push(rejected);
            return Ok(pair);
        }
        if is_labelled && has_own_reply {
            let is_desirable = row.required(Field::Label, label)?;
            return Ok(Self { is_desirable, ..Self::own_reply(row, false)? });
        }
        let needed: &[Field] = match kind {
            _ if has_pair_columns && !is_labelled => &[Field::Chosen, Field::Rejected],
            RowKind::Unpaired if has_own_reply => &[Field::Label],
            RowKind::Unpaired if is_labelled => &OWN_REPLY,
            _ => &[],
        };
        if let Some(&empty) = needed.iter().find(|&&field| row.has_column(field) && !row.has(field)) {
            bail!(row.empty_field_message(empty));
        }
        bail!(wrong_kind::message(kind, |field| row.has(field), &row.listed()))
    }

    fn pair(chosen: Content, rejected: Content) -> Self {
        Self { answers: vec![chosen, rejected], earlier_turns: None, is_desirable: true }
    }

    /// Reads the reply that `sft` would train. Of a chat that is the last message, unless it is wanted `whole`.
    fn own_reply(row: &mut Fields, whole: bool) -> Result<Self> {
        let field = OWN_REPLY.into_iter().find(|&field| row.has(field)).context("the row has no answer")?;
        let (answer, earlier_turns) = match field {
            Field::Messages | Field::Conversations if !whole => {
                let mut turns = row.required(field, messages::messages)?;
                ensure!(
                    turns.len() > 1,
                    "the chat has one message, and needs a prompt and an answer; remove the row"
                );
                let last = turns.split_off(turns.len() - 1);
                (Content::Messages(last), Some(turns))
            }
            _ => (row.required(field, Content::new)?, None),
        };
        Ok(Self { answers: vec![answer], earlier_turns, is_desirable: true })
    }
}

/// The fields that may hold the reply of a row with one answer, in order of precedence.
pub(super) const OWN_REPLY: [Field; 4] =
    [Field::Completion, Field::Messages, Field::Conversations, Field::Output];

/// LlamaFactory's older pairs are a list of two outputs.
fn holds_two_outputs(row: &Fields) -> bool {
    let mut lists = row.peek(Field::Output).filter_map(|(_, output)| output?.as_array());
    lists.any(|outputs| outputs.first().is_some_and(Value::is_string))
}

/// Reads a label, which a table's cell may hold as text.
fn label(value: Value) -> Result<bool> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
    match (as_boolean(&value), number) {
        (Some(is_desirable), _) => Ok(is_desirable),
        (_, Some(0.0)) => Ok(false),
        (_, Some(1.0)) => Ok(true),
        _ => bail!(
            "{:.40} is no label; write true or 1 for a desirable answer, and false or 0 for an undesirable one",
            value.to_string()
        ),
    }
}
