//! Splits a step's documents into micro-batches, and balances those over the ranks.
//!
//! A round is one step of gradient accumulation, in which each rank runs one micro-batch. Ranks synchronise at every
//! unit, so they should carry equal loads in each round, and not merely over the step.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use data::Dataset;
use kernels::fold_in;
use model::{ModelSpec, Sequence};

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
pub(super) struct DocumentGroup {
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
}

impl DocumentGroup {
    pub(super) fn tokens(&self) -> usize {
        self.documents.iter().map(|document| document.inputs.len()).sum()
    }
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
pub(super) fn document_groups(dataset: &Dataset, rows: &[u32], needs: Needs) -> Vec<DocumentGroup> {
    let mut groups: Vec<DocumentGroup> = Vec::new();
    for (row_index, &row) in rows.iter().enumerate() {
        let view = dataset.row(row as usize);
        for (index, span) in
            view.documents().enumerate().filter(|&(index, _)| needs.documents.includes(index))
        {
            let last_target = || span.clone().rev().find(|&position| view.label(position).is_some());
            let Some(end) = needs.every_token.then_some(span.end).or_else(last_target) else { continue };
            let document = Document { index, inputs: span.start..end, len: span.len() };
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

/// Returns the tokens that are computed, and the targets, of each of these `documents` of `rows`.
pub(crate) fn tokens_and_targets(
    dataset: &Dataset,
    rows: &[u32],
    documents: Documents,
) -> Vec<(usize, usize)> {
    let groups = document_groups(dataset, rows, Needs { documents, every_token: false });
    let sequences = build(dataset, &groups, None).sequences;
    let computed = sequences.iter().filter(|_| !groups.is_empty());
    computed.map(|sequence| (sequence.tokens.len(), sequence.targets.len())).collect()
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
    Document { inputs, len, .. }: &Document,
    dropout_key: Option<u64>,
) -> Sequence<'a> {
    let view = dataset.row(row as usize);
    let target = |(position, index): (u32, usize)| Some((position, view.label(index + 1)?));
    Sequence {
        tokens: &view.tokens()[inputs.clone()],
        targets: (0..).zip(inputs.clone()).take(len - 1).filter_map(target).collect(),
        dropout_key: dropout_key.map(|key| fold_in(fold_in(key, row.into()), inputs.start as u64)),
        document_len: *len,
        shared: 0,
    }
}

/// Returns the indices into `lengths` of each micro-batch, by round and then by rank. There are as few rounds as keep
/// each micro-batch within `budget` tokens or to one item, and at least one. A micro-batch may be empty.
pub(super) fn balance(lengths: &[usize], ranks: usize, budget: usize) -> Vec<Vec<Vec<usize>>> {
    let mut longest_first: Vec<usize> = (0..lengths.len()).collect();
    longest_first.sort_by_key(|&index| Reverse(lengths[index]));
    let min_lists = lengths.iter().map(|&length| length.min(budget)).sum::<usize>().div_ceil(budget);
    let mut rounds = min_lists.div_ceil(ranks).max(1);
    loop {
        // Each item joins the lightest list.
        let mut lists: BinaryHeap<_> = (0..rounds * ranks).map(|_| Reverse((0, Vec::new()))).collect();
        for &index in &longest_first {
            let Reverse((load, members)) = &mut *lists.peek_mut().expect("there is at least one list");
            *load += lengths[index];
            members.push(index);
        }
        let lists = lists.into_sorted_vec();
        if lists.iter().all(|Reverse((load, members))| *load <= budget || members.len() == 1) {
            return lists
                .chunks(ranks)
                .map(|round| round.iter().map(|Reverse((_, members))| members.clone()).collect())
                .collect();
        }
        rounds += 1 + rounds / 32;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn ranks_carry_like_loads_in_each_round() {
        let lengths = [30, 100, 35, 95];
        let loads = |list: &Vec<usize>| list.iter().map(|&index| lengths[index]).sum::<usize>();
        let assigned = |budget| {
            balance(&lengths, 2, budget)
                .iter()
                .map(|round| round.iter().map(loads).collect())
                .collect::<Vec<Vec<_>>>()
        };
        assert_eq!(assigned(200), [[130, 130]]);
        assert_eq!(assigned(100), [[100, 95], [35, 30]]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_document_is_assigned_once_within_the_budget(
            lengths in prop::collection::vec(1..300usize, 0..80),
            ranks in 1..9usize,
            budget in 1..1000usize,
        ) {
            let rounds = balance(&lengths, ranks, budget);
            prop_assert!(!rounds.is_empty() && rounds.iter().all(|round| round.len() == ranks));
            for list in rounds.iter().flatten() {
                prop_assert!(list.len() == 1 || list.iter().map(|&index| lengths[index]).sum::<usize>() <= budget);
            }
            let mut assigned: Vec<usize> = rounds.into_iter().flatten().flatten().collect();
            assigned.sort_unstable();
            prop_assert_eq!(assigned, (0..lengths.len()).collect::<Vec<_>>());
        }
    }
}
