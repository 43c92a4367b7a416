use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Returns a document that is runs of equal tokens, each given as the token and its count.
fn document(runs: &[(u32, usize)]) -> Vec<u32> {
    runs.iter().flat_map(|&(token, count)| std::iter::repeat_n(token, count)).collect()
}

fn texts(documents: &[Vec<u32>], per_group: usize) -> Vec<Vec<Text<'_>>> {
    let text = |tokens| Text { first_position_row: Some(0), tokens };
    documents.chunks(per_group).map(|group| group.iter().map(Vec::as_slice).map(text).collect()).collect()
}

fn assigned(groups: &[Vec<Text>], ranks: usize, budget: usize, shares: bool) -> Vec<Vec<List>> {
    let lengths = Vec::from_iter(groups.iter().map(|group| group.iter().map(|text| text.tokens.len()).sum()));
    share(groups, balance(&lengths, ranks, budget), shares.then_some(budget))
}

/// Returns the tokens that each micro-batch computes.
fn computed(groups: &[Vec<Text>], ranks: usize, budget: usize) -> Vec<Vec<usize>> {
    let of_member = |Member { group, shared }: &Member| {
        groups[*group].iter().zip(shared).map(|(text, shared)| text.tokens.len() - shared).sum::<usize>()
    };
    let of_list = |list: &List| list.members.iter().map(of_member).sum();
    assigned(groups, ranks, budget, true).iter().map(|round| round.iter().map(of_list).collect()).collect()
}

#[test]
fn ranks_divide_rows_with_one_prefix_evenly() {
    let chats = Vec::from_iter((1..=16).map(|own| document(&[(0, 1000), (own, 150)])));
    assert_eq!(computed(&texts(&chats, 1), 1, 4096), [[3400]]);
    assert_eq!(computed(&texts(&chats, 1), 2, 4096), [[2200, 2200]]);
    assert_eq!(computed(&texts(&chats, 1), 2, 2048), [[1600, 1600], [1600, 1600]]);
}

#[test]
fn rows_with_one_prefix_stay_together_though_loads_then_differ() {
    let after = |opening, rows| (0..rows).map(move |own| document(&[(opening, 500), (own, 100)]));
    let rows = Vec::from_iter(after(100, 15).chain(after(101, 2)));
    assert_eq!(computed(&texts(&rows, 1), 1, 2100), [[2000], [700]]);
}

#[test]
fn a_conversation_that_is_saved_after_each_turn_costs_its_last_row() {
    let turns = Vec::from_iter([3, 1, 4, 2].map(|turns| document(&[(7, 100 * turns)])));
    assert_eq!(computed(&texts(&turns, 1), 1, 1000), [[400]]);
}

#[test]
fn a_pair_shares_its_prompt_on_any_rank() {
    let pairs = Vec::from_iter((0..4).map(|index| document(&[(index / 2, 300), (10 + index, 50)])));
    assert_eq!(computed(&texts(&pairs, 2), 2, 1000), [[400, 400]]);
}

#[test]
fn a_few_tokens_in_common_are_not_worth_a_fork() {
    let rows = Vec::from_iter((1..=4).map(|own| document(&[(0, 5), (own, 500)])));
    assert_eq!(computed(&texts(&rows, 1), 1, 4096), [[4 * 505]]);
    let rows = Vec::from_iter((2..6).map(|own| document(&[(0, 900), (own / 2, 3), (own, 97)])));
    assert_eq!(computed(&texts(&rows, 1), 1, 4096), [[903 + 4 * 97 + 3 + 3]]);
}

#[test]
fn a_micro_batch_has_a_bounded_number_of_forks() {
    let pairs = Vec::from_iter((0..80).map(|index| document(&[(index / 2, 10), (100 + index, 1)])));
    for list in assigned(&texts(&pairs, 2), 1, 640, true).iter().flatten() {
        let forks = list.members.iter().filter(|member| member.shared[1] > 0).count();
        assert_eq!(forks, list.members.len().min(max_forks(640)));
    }
}

#[test]
fn documents_with_other_positions_share_nothing() {
    let rows = vec![document(&[(0, 100)]); 2];
    let mut groups = texts(&rows, 1);
    for rows in [[Some(0), Some(4096)], [None, None]] {
        [groups[0][0].first_position_row, groups[1][0].first_position_row] = rows;
        assert_eq!(computed(&groups, 1, 1000), [[200]]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn every_group_runs_once_within_the_budget_and_shares_only_equal_tokens(
        runs in prop::collection::vec(prop::collection::vec((0..3u32, 1..90usize), 1..5), 0..40),
        per_group in 1..3usize,
        ranks in 1..5usize,
        budget in 1..1500usize,
    ) {
        let documents = Vec::from_iter(runs.iter().map(|runs| document(runs)));
        let groups = texts(&documents, per_group);
        let rounds = assigned(&groups, ranks, budget, true);
        prop_assert!(duration(&rounds) <= duration(&assigned(&groups, ranks, budget, false)));
        prop_assert!(rounds.iter().all(|round| round.len() == ranks));
        let mut seen = Vec::new();
        for List { members, .. } in rounds.iter().flatten() {
            let (mut previous, mut targets): (&[u32], _) = (&[], 0);
            for Member { group, shared } in members {
                seen.push(*group);
                for (text, &shared) in groups[*group].iter().zip(shared) {
                    prop_assert_eq!(&text.tokens[..shared], &previous[..shared]);
                    targets += text.tokens.len() - shared + usize::from(shared > 0);
                    previous = text.tokens;
                }
            }
            prop_assert!(members.len() == 1 || targets <= budget);
        }
        seen.sort_unstable();
        prop_assert_eq!(seen, Vec::from_iter(0..groups.len()));
    }
}
