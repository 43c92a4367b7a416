//! Things noticed about rows while they are tokenised, and the warnings that they become.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::preview::count;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Remark {
    Chat,
    PromptMasked,
    DoubledBos,
    PromptDiverges,
    UnusualRole,
    MaskUnused,
    Padded,
    TextFieldUnused,
}

/// Those of one row.
pub(crate) type Remarks = Vec<Remark>;

/// For each remark, the number of rows and where the first is.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Tally(BTreeMap<Remark, (usize, String)>);

impl Tally {
    pub(crate) fn add(&mut self, remark: Remark, rows: usize, place: impl FnOnce() -> String) {
        self.0.entry(remark).or_insert_with(|| (0, place())).0 += rows;
    }

    pub(crate) fn merge(&mut self, later: Self) {
        for (remark, (rows, place)) in later.0 {
            self.add(remark, rows, || place);
        }
    }

    pub(crate) fn has(&self, remark: Remark) -> bool {
        self.0.contains_key(&remark)
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|(remark, (rows, place))| {
            let (fault, advice) = match remark {
                Remark::Chat | Remark::PromptMasked => return None,
                Remark::DoubledBos => (
                    "BOS is doubled",
                    "The tokenizer or the template adds one already, so take it out of the text.",
                ),
                Remark::PromptDiverges => (
                    "The prompt's last tokens change when the completion follows",
                    "Training starts where they differ. Move a space at the prompt's end to the completion's start.",
                ),
                Remark::UnusualRole => (
                    "A role is not system, user, assistant or tool",
                    "Templates may drop such a message or print its role as it is.",
                ),
                Remark::Padded => (
                    "`attention_mask` marks padding",
                    "It is not applied: the padding is read as text, and trained unless masked. Remove it.",
                ),
                Remark::TextFieldUnused => (
                    "--dataset_text_field is not what is trained",
                    "Their messages, prompt and completion, or ids are used instead.",
                ),
                Remark::MaskUnused => (
                    "`completion_mask` is not applied",
                    "Beside `input_ids` alone, it needs --completion_only_loss true.",
                ),
            };
            Some(format!("{fault} in {} (first: {place}). {advice}", count(*rows, "row")))
        })
    }
}
