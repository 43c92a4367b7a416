//! Things noticed about rows while they are tokenised, and the warnings that they become.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::display::count;
use crate::display::list_names;

/// Rows may each have fields of their own, so only so many names are kept.
const MAX_UNREAD: usize = 64;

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
    ContentLost,
    Trimmed,
    ReasoningHidden,
    Weighted,
    /// The row was written in Alpaca's prompt.
    AlpacaPrompt,
    /// A prompt was trained as it is, though the model has a chat template.
    RawPrompt,
}

/// Those of one row.
pub(crate) type Remarks = Vec<Remark>;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    /// For each remark, the number of rows and where the first is.
    remarks: BTreeMap<Remark, (usize, String)>,
    /// The names of fields that some row has, and that were not read.
    unread: BTreeSet<String>,
}

impl Tally {
    pub(crate) fn add(&mut self, remark: Remark, rows: usize, place: impl FnOnce() -> String) {
        self.remarks.entry(remark).or_insert_with(|| (0, place())).0 += rows;
    }

    pub(crate) fn add_unread(&mut self, names: impl IntoIterator<Item = String>) {
        for name in names {
            if self.unread.len() < MAX_UNREAD {
                self.unread.insert(name);
            }
        }
    }

    pub(crate) fn merge(&mut self, later: Self) {
        for (remark, (rows, place)) in later.remarks {
            self.add(remark, rows, || place);
        }
        self.add_unread(later.unread);
    }

    pub(crate) fn has(&self, remark: Remark) -> bool {
        self.remarks.contains_key(&remark)
    }

    /// Sentences on what was done to rows by design.
    pub(crate) fn notes(&self) -> impl Iterator<Item = String> {
        let unread = (!self.unread.is_empty())
            .then(|| format!("Fields not read: {}.", list_names(self.unread.iter())));
        unread.into_iter().chain(self.remarks.iter().filter_map(|(remark, (rows, _))| {
            let what = match remark {
                Remark::Trimmed => "The chat template trims the spaces around a message",
                Remark::ReasoningHidden => {
                    "The chat template hides the reasoning of earlier turns, as at inference,"
                }
                Remark::Weighted => "Messages of weight 0 are left untrained",
                Remark::AlpacaPrompt => "The model has no chat template, so Alpaca's prompt is used",
                Remark::RawPrompt => "The prompt is trained as it is, without the model's chat template,",
                _ => return None,
            };
            Some(format!("{what} in {}.", count(*rows, "row")))
        }))
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.remarks.iter().filter_map(|(remark, (rows, place))| {
            let (fault, advice) = match remark {
                Remark::ContentLost => (
                    "The chat template leaves content out",
                    "--allow_lost_content accepts that; without the flag, the error names the part.",
                ),
                Remark::DoubledBos => (
                    "BOS is doubled",
                    "The tokenizer or the template adds one already, so take it out of the text.",
                ),
                Remark::PromptDiverges => (
                    "The prompt's last tokens change when the completion follows",
                    "Training starts where they differ. If a prompt ends in a space, move that to the completion's start.",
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
                _ => return None,
            };
            Some(format!("{fault} in {} (first: {place}). {advice}", count(*rows, "row")))
        })
    }
}
