//! The fields of a row that training reads, and how they are found among a file's columns.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_json::Value;

use crate::options::DataOptions;
use crate::rows::{self, RowTemplates};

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

/// What an example is made of, unless row templates make it.
const CONTENT: [(Field, &str); 14] = [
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

/// What is looked for in every row.
const CONTEXT: [(Field, &[&str]); 7] = [
    (Field::System, &["system"]),
    (Field::Tools, &["tools"]),
    (Field::TemplateArguments, &["chat_template_kwargs"]),
    (Field::Chosen, &["chosen", "chosen_messages", "chosen_response", "preferred_output"]),
    (Field::Rejected, &["rejected", "rejected_messages", "rejected_response", "non_preferred_output"]),
    (Field::Label, &["label", "kto_tag"]),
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
        ],
    ),
];

/// How one source's rows are read.
#[derive(Clone, Serialize)]
pub(crate) struct Schema {
    /// The names to look for. A column that two of them match is read as the earlier.
    wanted: Vec<Wanted>,
    /// Whether the user named the text field, and so wants it rather than anything else in the row.
    pub prefers_text: bool,
    pub templates: Option<RowTemplates>,
    /// A mixture's choice of columns.
    columns: Option<Vec<String>>,
}

#[derive(Clone, Serialize)]
struct Wanted {
    field: Field,
    name: String,
    folded: String,
}

/// Capitals and spaces around a name matter only as a tie-break.
fn fold(name: &str) -> String {
    name.trim().to_lowercase()
}

impl Schema {
    pub(crate) fn new(options: &DataOptions, columns: Option<Vec<String>>) -> Result<Self> {
        let templates = RowTemplates::new(options)?;
        let text_field = options.dataset_text_field.as_str();
        let mut names: Vec<(Field, &str)> = match &templates {
            Some(templates) => {
                let variables = templates.variables.iter().enumerate();
                variables.map(|(index, name)| (Field::Variable(index), name.as_str())).collect()
            }
            None => [(Field::InputIds, "input_ids"), (Field::Text, text_field)]
                .into_iter()
                .chain(CONTENT)
                .collect(),
        };
        for (field, spellings) in CONTEXT {
            names.extend(spellings.iter().map(|&name| (field, name)));
        }
        if let Some(columns) = &columns {
            names.retain(|(_, name)| columns.iter().any(|column| fold(column) == fold(name)));
        }
        let wanted = names.into_iter().map(|(field, name)| Wanted {
            field,
            name: name.to_owned(),
            folded: fold(name),
        });
        Ok(Self { wanted: wanted.collect(), prefers_text: text_field != "text", templates, columns })
    }

    /// Finds the fields among the `names` of a file's columns, or of one row's members.
    pub(crate) fn locate(&self, names: impl Into<Arc<[String]>>) -> Result<Columns<'_>> {
        let names: Arc<[String]> = names.into();
        let folded: Vec<String> = names.iter().map(|name| fold(name)).collect();
        let mut read = Vec::new();
        for Wanted { field, name, folded: wanted } in &self.wanted {
            let mut matches: Vec<usize> =
                (0..names.len()).filter(|&index| folded[index] == *wanted).collect();
            if matches.iter().any(|&index| names[index] == *name) {
                matches.retain(|&index| names[index] == *name);
            }
            match matches[..] {
                [] => {}
                [index] => read.push((*field, index)),
                _ => bail!("{} fields are named `{name}`; rename all but one", matches.len()),
            }
        }
        read.sort_by_key(|&(_, index)| index);
        read.dedup_by_key(|&mut (_, index)| index);
        Ok(Columns { schema: self, names, read })
    }

    /// Whether a row with the fields that `has` admits can be trained on.
    fn makes_example(&self, has: impl Fn(Field) -> bool) -> bool {
        if let Some(templates) = &self.templates {
            return (0..templates.variables.len()).map(Field::Variable).any(has);
        }
        [Field::Text, Field::Messages, Field::Conversations, Field::InputIds].into_iter().any(&has)
            || has(Field::Prompt) && has(Field::Completion)
            || has(Field::Instruction) && has(Field::Output)
    }
}

/// The columns of a file, or the members of one row, and which of them are read.
pub(crate) struct Columns<'a> {
    schema: &'a Schema,
    names: Arc<[String]>,
    /// In the order of the columns.
    read: Vec<(Field, usize)>,
}

impl Columns<'_> {
    pub(crate) fn names(&self) -> &[String] {
        &self.names
    }

    /// The columns that a reader must decode, in rising order.
    pub(crate) fn indices(&self) -> impl Iterator<Item = usize> + '_ {
        self.read.iter().map(|&(_, index)| index)
    }

    /// Fails, with the remedy, unless a row of these columns can be trained on.
    pub(crate) fn check(&self) -> Result<()> {
        let name =
            |wanted| self.read.iter().find(|&&(field, _)| field == wanted).map(|&(_, i)| &self.names[i]);
        if self.schema.makes_example(|field| name(field).is_some()) {
            return Ok(());
        }
        if let (None, Some(chosen), Some(_)) =
            (&self.schema.templates, name(Field::Chosen), name(Field::Rejected))
        {
            bail!(rows::preference_pair(chosen));
        }
        let present = rows::list_names(self.names.iter());
        let selected =
            self.schema.columns.as_ref().map(|columns| format!(", of which `columns` keeps {columns:?}"));
        let fields = format!("The fields are: {present}{}", selected.unwrap_or_default());
        if self.schema.templates.is_some() {
            bail!("--prompt_template and --completion_template name no field of this row. {fields}");
        }
        let text = self.schema.wanted.iter().find(|wanted| wanted.field == Field::Text);
        bail!(
            "there is no field `{}`, nor `messages`, `prompt` and `completion`, `instruction` and `output`, or \
             `input_ids`. {fields}. {}",
            text.map_or("text", |text| &text.name),
            rows::propose_flags(&self.names),
        )
    }

    /// Makes a row of a value for each of [`Self::indices`]. Null stands for an empty cell. A value that could not
    /// be decoded fails the row only if it is needed.
    pub(crate) fn row(&self, values: impl IntoIterator<Item = Result<Value>>) -> Result<Fields> {
        self.check()?;
        let cell = |(&(field, column), value)| Cell { field, column, value };
        Ok(Fields {
            names: self.names.clone(),
            cells: self.read.iter().zip(values).map(cell).collect(),
            taken: Vec::new(),
        })
    }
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
    value: Result<Value>,
}

impl Cell {
    /// Null is the same as absent, since tables fill gaps with it.
    fn is_null(&self) -> bool {
        matches!(self.value, Ok(Value::Null))
    }
}

impl Fields {
    /// A row that is one text, as a line of a text file is.
    pub(crate) fn text(text: String) -> Self {
        let cells = vec![Cell { field: Field::Text, column: 0, value: Ok(Value::String(text)) }];
        Self { names: Arc::new(["text".to_owned()]), cells, taken: Vec::new() }
    }

    pub(crate) fn has(&self, wanted: Field) -> bool {
        self.peek(wanted).next().is_some()
    }

    /// Whether the row has a place for the field, even an empty one.
    pub(crate) fn has_column(&self, wanted: Field) -> bool {
        self.cells.iter().any(|cell| cell.field == wanted)
    }

    /// The name of each column that is read as `wanted` and is not null, and its value if it could be decoded.
    pub(crate) fn peek(&self, wanted: Field) -> impl Iterator<Item = (&str, Option<&Value>)> {
        let cells = self.cells.iter().filter(move |cell| cell.field == wanted && !cell.is_null());
        cells.map(|cell| (self.names[cell.column].as_str(), cell.value.as_ref().ok()))
    }

    /// Takes a value out of the row, and names the field in any complaint.
    pub(crate) fn optional<T>(
        &mut self,
        wanted: Field,
        convert: impl FnOnce(Value) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(index) = self.cells.iter().position(|cell| cell.field == wanted) else { return Ok(None) };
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
        let empty = self.cells.iter().find(|cell| cell.field == wanted).map(|cell| cell.column);
        self.optional(wanted, convert)?.with_context(|| is_empty(empty.map(|column| &self.names[column])))
    }

    /// Says that the fields of which an example could be made are null.
    pub(crate) fn emptiness(&self) -> String {
        let is_content = |cell: &&Cell| CONTEXT.iter().all(|(field, _)| *field != cell.field);
        let empty = self.cells.iter().filter(is_content).filter(|cell| cell.is_null());
        is_empty(empty.map(|cell| &self.names[cell.column]))
    }

    /// The names of the columns that did not go into the example, less those known to be empty.
    pub(crate) fn unread(mut self) -> Vec<String> {
        self.taken.extend(self.cells.iter().filter(|cell| cell.is_null()).map(|cell| cell.column));
        let names = self.names.iter().enumerate();
        names.filter(|(column, _)| !self.taken.contains(column)).map(|(_, name)| name.clone()).collect()
    }
}

fn is_empty<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let names: Vec<String> = names.into_iter().map(|name| format!("`{name}`")).collect();
    format!("{} is empty; fill it in or remove the row", names.join(" or "))
}
