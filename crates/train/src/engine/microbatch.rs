//! Deals a step's documents to micro-batches and ranks.
//!
//! Ranks meet at every unit, so they should carry equal loads in each round, and not merely over the step.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use data::Dataset;

/// What has to be computed of one document: all before its last target, which nothing later can affect.
#[derive(Clone, Debug)]
pub(crate) struct Document {
    /// The place of its row among the step's rows, and in the data set.
    pub(crate) place: usize,
    pub(crate) row: u32,
    pub(crate) inputs: Range<usize>,
}

/// Those with no target are left out.
pub(crate) fn documents(dataset: &Dataset, rows: &[u32]) -> Vec<Document> {
    let of_row = |(place, &row): (usize, &u32)| {
        let view = dataset.row(row as usize);
        view.documents().filter_map(move |span| {
            let last_target = span.clone().rev().find(|&position| view.label(position).is_some())?;
            Some(Document { place, row, inputs: span.start..last_target })
        })
    };
    rows.iter().enumerate().flat_map(of_row).collect()
}

/// `[round][rank]` lists indices into `lengths`. There are as few rounds as keep each list within `budget` tokens
/// or to one document, and at least one. A list may be empty.
pub(crate) fn balance(lengths: &[usize], ranks: usize, budget: usize) -> Vec<Vec<Vec<usize>>> {
    let mut longest_first: Vec<usize> = (0..lengths.len()).collect();
    longest_first.sort_by_key(|&index| Reverse(lengths[index]));
    let least_lists = lengths.iter().map(|&length| length.min(budget)).sum::<usize>().div_ceil(budget);
    let mut rounds = least_lists.div_ceil(ranks).max(1);
    loop {
        // Each document joins the lightest list.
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
        let dealt = |budget| {
            balance(&lengths, 2, budget)
                .iter()
                .map(|round| round.iter().map(loads).collect())
                .collect::<Vec<Vec<_>>>()
        };
        assert_eq!(dealt(200), [[130, 130]]);
        assert_eq!(dealt(100), [[100, 95], [35, 30]]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_document_is_dealt_once_within_the_budget(
            lengths in prop::collection::vec(1..300usize, 0..80),
            ranks in 1..9usize,
            budget in 1..1000usize,
        ) {
            let rounds = balance(&lengths, ranks, budget);
            prop_assert!(!rounds.is_empty() && rounds.iter().all(|round| round.len() == ranks));
            for list in rounds.iter().flatten() {
                prop_assert!(list.len() == 1 || list.iter().map(|&index| lengths[index]).sum::<usize>() <= budget);
            }
            let mut dealt: Vec<usize> = rounds.into_iter().flatten().flatten().collect();
            dealt.sort_unstable();
            prop_assert_eq!(dealt, (0..lengths.len()).collect::<Vec<_>>());
        }
    }
}
