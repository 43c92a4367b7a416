//! Finds the fields that training reads among a file's columns.

use std::sync::Arc;

use anyhow::{Result, bail};
use serde::Serialize;
use serde_json::Value;

use super::fields::{CONTENT, CONTEXT, Column, Field, Fields, QUESTIONS, listed};
use super::preference::wrong_kind;
use super::prompt::PROMPT_FIELDS;
use super::refusals::preference_pair;
use super::row_templates::RowTemplates;
use super::suggest::suggest_flags;
use crate::options::{DataOptions, RowKind};

/// How one source's rows are read.
#[derive(Clone, Serialize)]
pub(crate) struct Schema {
    pub(super) row_kind: RowKind,
    /// The names to look for. A column that two of them match is read as the earlier.
    wanted: Vec<Wanted>,
    /// Whether the user named the text field, and so wants it rather than anything else in the row.
    pub prefers_text: bool,
    pub(super) templates: Option<RowTemplates>,
    /// A mixture's choice of columns.
    columns: Option<Vec<String>>,
    /// Whether a row needs no answer, as in generation.
    #[serde(skip)]
    takes_prompts: bool,
}

#[derive(Clone, Serialize)]
struct Wanted {
    field: Field,
    name: String,
    folded: String,
}

/// Normalizes a column's name. Case and surrounding spaces matter only to break a tie.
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
        let row_kind = options.row_kind;
        if row_kind != RowKind::Supervised {
            names.extend(QUESTIONS.map(|name| (Field::Instruction, name)));
        }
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
        Ok(Self {
            row_kind,
            wanted: wanted.collect(),
            prefers_text: text_field != "text",
            templates,
            columns,
            takes_prompts: false,
        })
    }

    /// Finds prompts in rows of any kind. Those of preference training have the most names for one.
    pub(crate) fn for_prompts() -> Result<Self> {
        let options = DataOptions { row_kind: RowKind::Paired, ..DataOptions::default() };
        Ok(Self { takes_prompts: true, ..Self::new(&options, None)? })
    }

    /// Finds the fields among the `names` of a file's columns, or of one row's members.
    pub(crate) fn locate(&self, names: impl Into<Arc<[String]>>) -> Result<Columns<'_>> {
        let names: Arc<[String]> = names.into();
        let folded: Vec<String> = names.iter().map(|name| fold(name)).collect();
        let mut read = Vec::new();
        for (rank, Wanted { field, name, folded: wanted }) in self.wanted.iter().enumerate() {
            let mut matches: Vec<usize> =
                (0..names.len()).filter(|&index| folded[index] == *wanted).collect();
            if matches.iter().any(|&index| names[index] == *name) {
                matches.retain(|&index| names[index] == *name);
            }
            match matches[..] {
                [] => {}
                [index] => read.push(Column { field: *field, index, rank }),
                _ => bail!("{} fields are named `{name}`; rename all but one", matches.len()),
            }
        }
        read.sort_by_key(|column| column.index);
        read.dedup_by_key(|column| column.index);
        Ok(Columns { schema: self, names, read })
    }

    /// Whether a row can be trained on, given which fields it `has`.
    fn makes_example(&self, has: impl Fn(Field) -> bool) -> bool {
        if self.takes_prompts {
            return PROMPT_FIELDS.into_iter().any(has);
        }
        if self.row_kind != RowKind::Supervised {
            return wrong_kind::may_fit(self.row_kind, has);
        }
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
    read: Vec<Column>,
}

impl Columns<'_> {
    pub(crate) fn names(&self) -> &[String] {
        &self.names
    }

    /// The columns that a reader must decode, in rising order.
    pub(crate) fn indices(&self) -> impl Iterator<Item = usize> + '_ {
        self.read.iter().map(|column| column.index)
    }

    /// Fails, with the remedy, unless a row of these columns can be trained on.
    pub(crate) fn check(&self) -> Result<()> {
        let column = |wanted| self.read.iter().find(|column| column.field == wanted);
        let name = |wanted| column(wanted).map(|column| &self.names[column.index]);
        if self.schema.makes_example(|field| name(field).is_some()) {
            return Ok(());
        }
        let selected =
            self.schema.columns.as_ref().map(|columns| format!(", of which `columns` keeps {columns:?}"));
        let fields = listed(&self.names) + &selected.unwrap_or_default();
        if self.schema.takes_prompts {
            bail!(
                "there is no field `prompt`, `messages`, `instruction` or `text`; rename the one with the prompt. {fields}"
            );
        }
        if self.schema.row_kind != RowKind::Supervised {
            bail!(wrong_kind::message(self.schema.row_kind, |field| name(field).is_some(), &fields));
        }
        if let (None, Some(chosen), Some(_)) =
            (&self.schema.templates, name(Field::Chosen), name(Field::Rejected))
        {
            bail!(preference_pair(chosen));
        }
        if self.schema.templates.is_some() {
            bail!("--prompt_template and --completion_template name no field of this row. {fields}");
        }
        let text = self.schema.wanted.iter().find(|wanted| wanted.field == Field::Text);
        bail!(
            "there is no field `{}`, nor `messages`, `prompt` and `completion`, `instruction` and `output`, or \
             `input_ids`. {fields}. {}",
            text.map_or("text", |text| &text.name),
            suggest_flags(&self.names),
        )
    }

    /// Makes a row of a value for each of [`Self::indices`]. Null stands for an empty cell. A value that could not
    /// be decoded fails the row only if it is needed.
    pub(crate) fn row(&self, values: impl IntoIterator<Item = Result<Value>>) -> Result<Fields> {
        self.check()?;
        Ok(Fields::new(self.names.clone(), &self.read, values))
    }
}
