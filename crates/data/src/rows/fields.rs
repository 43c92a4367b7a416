//! The fields of a row that training reads, and one row's values for them.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::Value;

use crate::display::list_names;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) enum Field {
    Text,
    Prompt,
    Completion,
    Messages,
    Conversations,
    System,
    Tools,
    Functions,
    TemplateArguments,
    Instruction,
    Input,
    Output,
    History,
    InputIds,
    Labels,
    CompletionMask,
    AssistantMasks,
    AttentionMask,
    SeqLengths,
    Chosen,
    Rejected,
    /// Whether the reply is a good one, as KTO reads it.
    Label,
    Media,
    /// A variable of the row templates, by its index.
    Variable(usize),
}

/// The fields that make an example, unless row templates are given.
pub(super) const CONTENT: [(Field, &str); 14] = [
    (Field::Prompt, "prompt"),
    (Field::Completion, "completion"),
    (Field::Messages, "messages"),
    (Field::Conversations, "conversations"),
    (Field::Instruction, "instruction"),
    (Field::Input, "input"),
    (Field::Output, "output"),
    (Field::History, "history"),
    (Field::Labels, "labels"),
    (Field::CompletionMask, "completion_mask"),
    (Field::AssistantMasks, "assistant_masks"),
    (Field::AttentionMask, "attention_mask"),
    (Field::SeqLengths, "seq_lengths"),
    (Field::Functions, "functions"),
];

/// The fields that are read from every kind of row, each with its possible names in order of precedence.
pub(super) const CONTEXT: [(Field, &[&str]); 7] = [
    (Field::System, &["system"]),
    (Field::Tools, &["tools"]),
    (Field::TemplateArguments, &["chat_template_kwargs"]),
    (Field::Chosen, &["chosen", "chosen_messages", "chosen_response", "preferred_output"]),
    (Field::Rejected, &["rejected", "rejected_messages", "rejected_response", "non_preferred_output"]),
    (Field::Label, &["kto_tag", "label"]),
    (
        Field::Media,
        &[
            "image",
            "images",
            "video",
            "videos",
            "audio",
            "audios",
            "image_url",
            "image_path",
            "video_path",
            "audio_path",
            "pixel_values",
            "pixel_values_videos",
            "input_features",
        ],
    ),
];

/// Further names of `instruction` in preference rows, for which there are no row templates.
pub(super) const QUESTIONS: [&str; 2] = ["question", "query"];

/// A column that is read.
#[derive(Clone, Copy)]
pub(super) struct Column {
    pub field: Field,
    pub index: usize,
    /// Of several columns for one field, the lowest rank that is not null is taken.
    pub rank: usize,
}

/// One row's values.
pub(crate) struct Fields {
    names: Arc<[String]>,
    cells: Vec<Cell>,
    /// The columns whose values went into the example.
    taken: Vec<usize>,
}

struct Cell {
    field: Field,
    column: usize,
    rank: usize,
    value: Result<Value>,
}

impl Cell {
    /// Null is the same as absent, since tables fill gaps with it.
    fn is_null(&self) -> bool {
        matches!(self.value, Ok(Value::Null))
    }
}

impl Fields {
    /// `columns` holds the column of each of `values`.
    pub(super) fn new(
        names: Arc<[String]>,
        columns: &[Column],
        values: impl IntoIterator<Item = Result<Value>>,
    ) -> Self {
        let cell = |(&Column { field, index, rank }, value)| Cell { field, column: index, rank, value };
        Self { names, cells: columns.iter().zip(values).map(cell).collect(), taken: Vec::new() }
    }
    /// A row that is one text, as a line of a text file is.
    pub(crate) fn text(text: String) -> Self {
        let cells = vec![Cell { field: Field::Text, column: 0, rank: 0, value: Ok(Value::String(text)) }];
        Self { names: Arc::new(["text".to_owned()]), cells, taken: Vec::new() }
    }

    pub(crate) fn has(&self, wanted: Field) -> bool {
        self.peek(wanted).next().is_some()
    }

    /// Whether the row has a column for the field, even a null one.
    pub(crate) fn has_column(&self, wanted: Field) -> bool {
        self.cells.iter().any(|cell| cell.field == wanted)
    }

    /// The name of each column that is read as `wanted` and is not null, and its value if it could be decoded.
    pub(crate) fn peek(&self, wanted: Field) -> impl Iterator<Item = (&str, Option<&Value>)> {
        let cells = self.cells.iter().filter(move |cell| cell.field == wanted && !cell.is_null());
        cells.map(|cell| (self.names[cell.column].as_str(), cell.value.as_ref().ok()))
    }

    fn position(&self, wanted: Field) -> Option<usize> {
        let cells = self.cells.iter().enumerate().filter(|(_, cell)| cell.field == wanted);
        cells.min_by_key(|(_, cell)| (cell.is_null(), cell.rank)).map(|(index, _)| index)
    }

    /// Takes a value out of the row, and names the field in any error.
    pub(crate) fn optional<T>(
        &mut self,
        wanted: Field,
        convert: impl FnOnce(Value) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(index) = self.position(wanted) else { return Ok(None) };
        let Cell { column, value, .. } = self.cells.swap_remove(index);
        self.taken.push(column);
        let converted = value.and_then(|value| (!value.is_null()).then(|| convert(value)).transpose());
        converted.with_context(|| format!("field `{}`", self.names[column]))
    }

    pub(crate) fn required<T>(
        &mut self,
        wanted: Field,
        convert: impl FnOnce(Value) -> Result<T>,
    ) -> Result<T> {
        let empty = self.position(wanted).map(|index| self.cells[index].column);
        self.optional(wanted, convert)?
            .with_context(|| empty_message(empty.map(|column| &self.names[column])))
    }

    /// Returns the error for a field that has no content.
    pub(super) fn empty_field_message(&self, wanted: Field) -> String {
        empty_message(self.position(wanted).map(|index| &self.names[self.cells[index].column]))
    }

    /// Lists the names of all columns, for an error.
    pub(super) fn listed(&self) -> String {
        listed(&self.names)
    }

    /// Returns the error for a row whose content fields are all null.
    pub(crate) fn empty_fields_message(&self) -> String {
        let is_content = |cell: &&Cell| CONTEXT.iter().all(|(field, _)| *field != cell.field);
        let empty = self.cells.iter().filter(is_content).filter(|cell| cell.is_null());
        empty_message(empty.map(|cell| &self.names[cell.column]))
    }

    /// Returns the names of the columns that the example did not use, except those known to be null.
    pub(crate) fn unread(mut self) -> Vec<String> {
        self.taken.extend(self.cells.iter().filter(|cell| cell.is_null()).map(|cell| cell.column));
        let names = self.names.iter().enumerate();
        names.filter(|(column, _)| !self.taken.contains(column)).map(|(_, name)| name.clone()).collect()
    }
}

pub(super) fn listed(names: &[String]) -> String {
    format!("The fields are: {}", list_names(names.iter()))
}

fn empty_message<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let names: Vec<String> = names.into_iter().map(|name| format!("`{name}`")).collect();
    format!("{} is empty; fill it in or remove the row", names.join(" or "))
}
