//! Diagnostics that are collected for each row while it is tokenized, and the notes and warnings that report
//! them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::display::{count, list_names};

/// At most this many names of unread fields are kept, since every row may have different ones.
const MAX_UNREAD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Diagnostic {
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
    /// A preference row's answers follow no text.
    NoPrompt,
    /// A pair becomes two of KTO's rows.
    PairSplit,
    IdenticalAnswers,
    TruncatedToIdentical,
}

/// The diagnostics of one row.
pub(crate) type Diagnostics = Vec<Diagnostic>;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct DiagnosticCounts {
    /// The number of rows with each diagnostic, and the place of the first.
    diagnostics: BTreeMap<Diagnostic, (usize, String)>,
    /// The names of fields that some row has, and that were not read.
    unread: BTreeSet<String>,
}

impl DiagnosticCounts {
    pub(crate) fn add(&mut self, diagnostic: Diagnostic, rows: usize, place: impl FnOnce() -> String) {
        self.diagnostics.entry(diagnostic).or_insert_with(|| (0, place())).0 += rows;
    }

    pub(crate) fn add_unread(&mut self, names: impl IntoIterator<Item = String>) {
        for name in names {
            if self.unread.len() < MAX_UNREAD {
                self.unread.insert(name);
            }
        }
    }

    pub(crate) fn merge(&mut self, later: Self) {
        for (diagnostic, (rows, place)) in later.diagnostics {
            self.add(diagnostic, rows, || place);
        }
        self.add_unread(later.unread);
    }

    pub(crate) fn has(&self, diagnostic: Diagnostic) -> bool {
        self.diagnostics.contains_key(&diagnostic)
    }

    /// Returns notes on what was done to rows by design.
    pub(crate) fn notes(&self) -> impl Iterator<Item = String> {
        let unread = (!self.unread.is_empty())
            .then(|| format!("Fields not read: {}.", list_names(self.unread.iter())));
        unread.into_iter().chain(self.diagnostics.iter().filter_map(|(diagnostic, (rows, _))| {
            let what = match diagnostic {
                Diagnostic::Trimmed => "The chat template trims the spaces around a message",
                Diagnostic::ReasoningHidden => {
                    "The chat template hides the reasoning of earlier turns, as at inference,"
                }
                Diagnostic::Weighted => "Messages of weight 0 are left untrained",
                Diagnostic::AlpacaPrompt => "The model has no chat template, so Alpaca's prompt is used",
                Diagnostic::RawPrompt => "The prompt is trained as it is, without the model's chat template,",
                Diagnostic::PairSplit => "A pair is split into a desirable and an undesirable row",
                _ => return None,
            };
            Some(format!("{what} in {}.", count(*rows, "row")))
        }))
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.diagnostics.iter().filter_map(|(diagnostic, (rows, place))| {
            let (problem, advice) = match diagnostic {
                Diagnostic::ContentLost => (
                    "The chat template leaves content out",
                    "--allow_lost_content accepts that; without the flag, the error names the part.",
                ),
                Diagnostic::DoubledBos => (
                    "BOS is doubled",
                    "The tokenizer or the template adds one already, so take it out of the text.",
                ),
                Diagnostic::PromptDiverges => (
                    "The prompt's last tokens change when the completion follows",
                    "Training starts where they differ. If a prompt ends in a space, move that to the completion's start.",
                ),
                Diagnostic::UnusualRole => (
                    "A role is not system, user, assistant or tool",
                    "Templates may drop such a message or print its role as it is.",
                ),
                Diagnostic::Padded => (
                    "`attention_mask` marks padding",
                    "It is not applied: the padding is read as text, and trained unless masked. Remove it.",
                ),
                Diagnostic::TextFieldUnused => (
                    "--dataset_text_field is not what is trained",
                    "Their messages, prompt and completion, or ids are used instead.",
                ),
                Diagnostic::MaskUnused => (
                    "`completion_mask` is not applied",
                    "Beside `input_ids` alone, it needs --completion_only_loss true.",
                ),
                Diagnostic::NoPrompt => (
                    "The prompt is empty",
                    "The answers are scored with nothing before them. If a field holds the prompt, name it `prompt`.",
                ),
                Diagnostic::IdenticalAnswers => (
                    "The chosen and the rejected answer are identical",
                    "Such pairs are kept, but state no preference. Remove them.",
                ),
                Diagnostic::TruncatedToIdentical => (
                    "Truncation makes the chosen and the rejected answer identical",
                    "Such pairs are kept, but state no preference. Raise --max_length, and --max_completion_length if it is set.",
                ),
                _ => return None,
            };
            Some(format!("{problem} in {} (first: {place}). {advice}", count(*rows, "row")))
        })
    }
}
