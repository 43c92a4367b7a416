//! Turns a step's rows into micro-batches.

use std::ops::Range;

use data::Dataset;
use kernels::fold_in;
use model::{ModelSpec, Sequence};

use super::balance::balance;
use super::prefixes::{self, Text};
use crate::objective::{Documents, Objective, Sample};

/// What one rank runs in one round.
pub(crate) struct MicroBatch<'a> {
    pub(crate) sequences: Vec<Sequence<'a>>,
    /// The samples cover the sequences in order.
    pub(crate) samples: Vec<Sample>,
}

impl MicroBatch<'_> {
    /// Whether the rank has no document in this round.
    pub(crate) fn is_idle(&self) -> bool {
        self.samples.is_empty()
    }

    pub(crate) fn targets(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.targets.len()).sum()
    }
}

/// Documents of one row that must run in the same micro-batch.
#[derive(Clone, Debug)]
pub(crate) struct DocumentGroup {
    /// The index of the row among the step's rows.
    row_index: usize,
    /// The index of the row in the data set.
    row: u32,
    documents: Vec<Document>,
}

#[derive(Clone, Debug)]
struct Document {
    /// Its index in the row.
    index: usize,
    /// The tokens that are computed: all before the last target, which nothing later can affect. An auxiliary loss
    /// counts every token, so with one they are the whole document.
    inputs: Range<usize>,
    len: usize,
    /// This many of its first tokens are computed with the document before it in its micro-batch.
    shared: usize,
}

impl DocumentGroup {
    pub(crate) fn tokens(&self) -> usize {
        self.documents.iter().map(|document| document.inputs.len()).sum()
    }

    pub(crate) fn shared_tokens(&self) -> usize {
        self.documents.iter().map(|document| document.shared).sum()
    }

    fn texts<'a>(&self, dataset: &'a Dataset, spec: &ModelSpec) -> Vec<Text<'a>> {
        let row = dataset.row(self.row as usize);
        let text = |document: &Document| Text {
            // Rows with labels of their own could give one token any number of targets, which the plan has no room for.
            first_position_row: (!row.has_own_labels()).then(|| spec.first_position_row(document.len)),
            tokens: &row.tokens()[document.inputs.clone()],
        };
        self.documents.iter().map(text).collect()
    }
}

/// The limits within which documents are assigned to micro-batches.
#[derive(Clone, Copy)]
pub(crate) struct Batching {
    pub(crate) ranks: usize,
    /// The most tokens in a micro-batch of more than one group.
    pub(crate) budget: usize,
    /// The same after sharing, if documents may share prefixes.
    pub(crate) shared_budget: Option<usize>,
}

/// Returns the groups of each micro-batch, by round and then by rank.
pub(crate) fn assign(
    dataset: &Dataset,
    rows: &[u32],
    (needs, spec): (Needs, &ModelSpec),
    Batching { ranks, budget, shared_budget }: Batching,
) -> Vec<Vec<Vec<DocumentGroup>>> {
    let groups = document_groups(dataset, rows, needs);
    let separate = balance(&Vec::from_iter(groups.iter().map(DocumentGroup::tokens)), ranks, budget);
    let texts = Vec::from_iter(groups.iter().map(|group| group.texts(dataset, spec)));
    let place = |&prefixes::Member { group, ref shared }: &prefixes::Member| {
        let mut group = groups[group].clone();
        group.documents.iter_mut().zip(shared).for_each(|(document, &shared)| document.shared = shared);
        group
    };
    let rounds = prefixes::share(&texts, separate, shared_budget);
    rounds
        .iter()
        .map(|round| round.iter().map(|list| list.members.iter().map(place).collect()).collect())
        .collect()
}

/// What a loss needs of a row.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    pub(crate) documents: Documents,
    /// Whether tokens count that no target follows.
    pub(crate) every_token: bool,
}

impl Needs {
    pub(crate) fn of(objective: &dyn Objective, spec: &ModelSpec) -> Self {
        Self { documents: objective.trained(), every_token: spec.has_aux_loss() }
    }
}

/// Makes a group of each document that is needed, or of each pair. Documents with nothing to compute are left out.
fn document_groups(dataset: &Dataset, rows: &[u32], needs: Needs) -> Vec<DocumentGroup> {
    let mut groups: Vec<DocumentGroup> = Vec::new();
    for (row_index, &row) in rows.iter().enumerate() {
        let view = dataset.row(row as usize);
        for (index, span) in
            view.documents().enumerate().filter(|&(index, _)| needs.documents.includes(index))
        {
            let last_target = || span.clone().rev().find(|&position| view.label(position).is_some());
            let Some(end) = needs.every_token.then_some(span.end).or_else(last_target) else { continue };
            let document = Document { index, inputs: span.start..end, len: span.len(), shared: 0 };
            match groups.last_mut() {
                Some(group) if needs.documents == Documents::Pair && group.row_index == row_index => {
                    group.documents.push(document)
                }
                _ => groups.push(DocumentGroup { row_index, row, documents: vec![document] }),
            }
        }
    }
    groups
}

/// `dropout_key` names the seed and the step; `None` turns dropout off.
pub(super) fn build<'a>(
    dataset: &'a Dataset,
    groups: &[DocumentGroup],
    dropout_key: Option<u64>,
) -> MicroBatch<'a> {
    let mut sequences = Vec::new();
    let mut samples = Vec::new();
    for group in groups {
        let mut target_counts = [0; 2];
        for document in &group.documents {
            let sequence = sequence(dataset, group.row, document, dropout_key);
            target_counts[document.index.min(1)] = sequence.targets.len();
            sequences.push(sequence);
        }
        samples.push(Sample { row_index: group.row_index, target_counts });
    }
    if sequences.is_empty() {
        // An idle rank still joins every collective, so it runs one token that belongs to no sample.
        sequences.push(Sequence::new(&[0], Vec::new()));
    }
    if sequences.iter().all(|sequence| sequence.targets.is_empty()) {
        // The head needs a row. This target belongs to no sample either, and so has no weight.
        sequences[0].targets.push((0, 0));
    }
    MicroBatch { sequences, samples }
}

fn sequence<'a>(
    dataset: &'a Dataset,
    row: u32,
    Document { inputs, len, shared, .. }: &Document,
    dropout_key: Option<u64>,
) -> Sequence<'a> {
    let view = dataset.row(row as usize);
    let target = |(position, index): (u32, usize)| Some((position, view.label(index + 1)?));
    Sequence {
        tokens: &view.tokens()[inputs.clone()],
        targets: (0..).zip(inputs.clone()).take(len - 1).filter_map(target).collect(),
        dropout_key: dropout_key.map(|key| fold_in(fold_in(key, row.into()), inputs.start as u64)),
        document_len: *len,
        shared: *shared,
    }
}
