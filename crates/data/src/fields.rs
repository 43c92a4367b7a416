//! The fields of a row that training reads, and how they are found among a file's.

use anyhow::{Result, bail};
use serde::Serialize;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) enum Field {
    Text,
    Prompt,
    Completion,
    Messages,
    Conversations,
    Tools,
    TemplateArguments,
    InputIds,
    Labels,
    CompletionMask,
    AssistantMasks,
    AttentionMask,
    SeqLengths,
}

const NAMES: [(Field, &str); 13] = [
    (Field::Text, "text"),
    (Field::Prompt, "prompt"),
    (Field::Completion, "completion"),
    (Field::Messages, "messages"),
    (Field::Conversations, "conversations"),
    (Field::Tools, "tools"),
    (Field::TemplateArguments, "chat_template_kwargs"),
    (Field::InputIds, "input_ids"),
    (Field::Labels, "labels"),
    (Field::CompletionMask, "completion_mask"),
    (Field::AssistantMasks, "assistant_masks"),
    (Field::AttentionMask, "attention_mask"),
    (Field::SeqLengths, "seq_lengths"),
];

impl Field {
    pub(crate) fn name(self) -> &'static str {
        NAMES[self as usize].1
    }

    /// Whether a row with the fields that `has` admits can be trained on.
    pub(crate) fn make_example(has: impl Fn(Self) -> bool) -> bool {
        [Self::Text, Self::Messages, Self::Conversations, Self::InputIds].into_iter().any(&has)
            || has(Self::Prompt) && has(Self::Completion)
    }
}

/// One row's values. Null is the same as absent, since tables fill gaps with it.
#[derive(Default)]
pub(crate) struct Fields(Vec<(Field, Value)>);

impl Fields {
    pub(crate) fn text(text: String) -> Self {
        Self(vec![(Field::Text, Value::String(text))])
    }

    pub(crate) fn set(&mut self, field: Field, value: Value) {
        if !value.is_null() {
            self.0.push((field, value));
        }
    }

    pub(crate) fn has(&self, wanted: Field) -> bool {
        self.0.iter().any(|(field, _)| *field == wanted)
    }

    pub(crate) fn take(&mut self, wanted: Field) -> Option<Value> {
        let index = self.0.iter().position(|(field, _)| *field == wanted)?;
        Some(self.0.swap_remove(index).1)
    }

    pub(crate) fn is_example(&self) -> bool {
        Field::make_example(|field| self.has(field))
    }
}

/// The name of each field that one source's rows are read by.
#[derive(Clone, Serialize)]
pub(crate) struct Schema {
    text_field: String,
    /// A mixture's choice of columns.
    columns: Option<Vec<String>>,
}

impl Schema {
    pub(crate) fn new(text_field: &str, columns: Option<Vec<String>>) -> Self {
        Self { text_field: text_field.to_owned(), columns }
    }

    pub(crate) fn name(&self, field: Field) -> &str {
        if field == Field::Text { &self.text_field } else { field.name() }
    }

    /// Whether the user named the text field, and so wants it rather than any chat in the same row.
    pub(crate) fn prefers_text(&self) -> bool {
        self.text_field != Field::Text.name()
    }

    /// The position of each field among `names`. Capitals and spaces around a name matter only as a tie-break.
    pub(crate) fn locate(&self, names: &[impl AsRef<str>]) -> Result<Vec<(Field, usize)>> {
        let mut found = Vec::new();
        for (field, _) in NAMES {
            let wanted = self.name(field);
            if self
                .columns
                .as_ref()
                .is_some_and(|columns| !columns.iter().any(|column| alike(column, wanted)))
            {
                continue;
            }
            let mut matches: Vec<usize> =
                (0..names.len()).filter(|&i| alike(names[i].as_ref(), wanted)).collect();
            if matches.iter().any(|&i| names[i].as_ref() == wanted) {
                matches.retain(|&i| names[i].as_ref() == wanted);
            }
            match matches[..] {
                [] => {}
                [index] => found.push((field, index)),
                _ => bail!("{} fields are named `{wanted}`; rename all but one", matches.len()),
            }
        }
        Ok(found)
    }

    /// Says why a row with fields of these `names` cannot be trained on.
    pub(crate) fn missing(&self, names: &[impl AsRef<str>]) -> String {
        const SHOWN: usize = 12;
        let located = self.locate(names).unwrap_or_default();
        if Field::make_example(|wanted| located.iter().any(|&(field, _)| field == wanted)) {
            let read: Vec<_> =
                located.iter().map(|&(_, index)| format!("`{}`", names[index].as_ref())).collect();
            return format!("{} is empty; fill it in or remove the row", read.join(" or "));
        }
        let mut present: Vec<_> = names
            .iter()
            .take(SHOWN)
            .map(|name| format!("`{:.40}`", name.as_ref().escape_debug().to_string()))
            .collect();
        if names.len() > SHOWN {
            present.push("...".into());
        }
        let present = if present.is_empty() { "none".into() } else { present.join(", ") };
        let selected = self.columns.as_ref().map(|columns| format!(", of which `columns` keeps {columns:?}"));
        format!(
            "there is no field `{}`, nor `messages`, `prompt` and `completion`, or `input_ids`. The fields are: \
             {present}{}. Name the one that holds the text with --dataset_text_field",
            self.text_field,
            selected.unwrap_or_default(),
        )
    }
}

fn alike(name: &str, wanted: &str) -> bool {
    let lower = |text| str::chars(text).flat_map(char::to_lowercase);
    lower(name.trim()).eq(lower(wanted.trim()))
}
