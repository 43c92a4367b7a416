//! Balances items of known sizes over the ranks.
//!
//! A round is one step of gradient accumulation, in which each rank runs one micro-batch. Ranks synchronise at every
//! unit, so they should carry equal loads in each round, and not merely over the step.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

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
