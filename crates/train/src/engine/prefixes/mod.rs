//! Finds the token prefixes that a step's documents have in common, and keeps those that share one in one micro-batch.
//!
//! In sorted order, a document has its longest common prefix with a neighbour. That order is cut into pieces in several
//! ways, the pieces are balanced over the ranks, and the way with the shortest step wins. A load counts tokens.

use super::balance::balance;

/// Copying and packing the keys of this many shared tokens takes about as long as computing one token.
const COPIES_PER_TOKEN: usize = 128;
/// A round takes about as long as this many tokens, besides its own.
const ROUND_TOKENS: usize = 32;
/// A step shares nothing unless that shortens it by one part in this many.
const MIN_GAIN_PARTS: usize = 64;
/// For each of these, the sorted order is cut wherever neighbours have fewer tokens in common.
const CUT_THRESHOLDS: [usize; 6] = [1, 16, 64, 256, 1024, usize::MAX];

/// Returns the most forks in a micro-batch of up to `tokens`. A delta net holds a state for each.
pub(crate) fn max_forks(tokens: usize) -> usize {
    8 + tokens / 64
}

/// The tokens of a document that are computed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Text<'a> {
    /// Documents that differ in this have other positions, and so nothing in common. `None` rules out sharing.
    pub(super) first_position_row: Option<usize>,
    pub(super) tokens: &'a [u32],
}

impl Text<'_> {
    fn in_common(&self, previous: Option<&Self>) -> usize {
        let is_alike = |previous: &&Self| previous.first_position_row == self.first_position_row;
        let previous = previous.filter(is_alike).filter(|_| self.first_position_row.is_some());
        previous
            .map_or(0, |previous| previous.tokens.iter().zip(self.tokens).take_while(|(a, b)| a == b).count())
    }
}

/// One micro-batch.
pub(super) struct List {
    pub(super) members: Vec<Member>,
    load: usize,
}

pub(super) struct Member {
    pub(super) group: usize,
    /// The tokens that each of the group's documents shares with the document before it.
    pub(super) shared: Vec<usize>,
}

/// Takes each group's documents, and the groups' `separate` assignment by round and rank. Returns one that shares
/// prefixes within the `budget`, if there is a budget and that pays, and else the one given.
pub(super) fn share(
    groups: &[Vec<Text>],
    separate: Vec<Vec<Vec<usize>>>,
    budget: Option<usize>,
) -> Vec<Vec<List>> {
    let ranks = separate[0].len();
    let separate = by_round(separate, |members| List::separate(groups, members));
    let Some(budget) = budget else { return separate };
    let sorted = Sorted::new(groups, budget);
    if sorted.in_common.iter().flatten().all(|&common| common == 0) {
        return separate;
    }
    let mut cuts = Vec::from_iter(CUT_THRESHOLDS.map(|prefix| sorted.cut(budget, prefix)));
    cuts.dedup();

    let assign = |pieces: &[Piece], capacity: usize| {
        let rounds = balance(&Vec::from_iter(pieces.iter().map(|piece| piece.load)), ranks, capacity);
        by_round(rounds, |mut chosen| {
            chosen.sort_unstable();
            List::shared(
                groups,
                budget,
                chosen.iter().flat_map(|&piece| pieces[piece].groups.iter().copied()),
            )
        })
    };
    // Pieces that meet in one list may fork elsewhere than they did alone, or run out of forks, and so grow.
    let fits = |rounds: &Vec<Vec<List>>| {
        rounds.iter().flatten().all(|list| list.load <= budget || list.members.len() == 1)
    };
    let pays = |rounds: &Vec<Vec<List>>| {
        duration(rounds) * MIN_GAIN_PARTS <= duration(&separate) * (MIN_GAIN_PARTS - 1)
    };
    // At a capacity of 1, each piece has a list to itself, so this candidate always fits.
    let even = assign(&sorted.cut_evenly(ranks), 1);
    let best = cuts
        .iter()
        .map(|pieces| assign(pieces, budget))
        .chain([even])
        .filter(fits)
        .min_by_key(|rounds| duration(rounds));
    best.filter(pays).unwrap_or(separate)
}

fn by_round(rounds: Vec<Vec<Vec<usize>>>, list: impl Fn(Vec<usize>) -> List) -> Vec<Vec<List>> {
    rounds.into_iter().map(|round| round.into_iter().map(&list).collect()).collect()
}

/// Each round lasts as long as its heaviest micro-batch.
fn duration(rounds: &[Vec<List>]) -> usize {
    rounds.iter().map(|round| ROUND_TOKENS + round.iter().map(|list| list.load).max().unwrap_or(0)).sum()
}

impl List {
    fn separate(groups: &[Vec<Text>], members: Vec<usize>) -> Self {
        let load = members.iter().flat_map(|&group| &groups[group]).map(|text| text.tokens.len()).sum();
        let member = |group: usize| Member { group, shared: vec![0; groups[group].len()] };
        Self { members: members.into_iter().map(member).collect(), load }
    }

    fn shared(groups: &[Vec<Text>], budget: usize, chosen: impl Iterator<Item = usize>) -> Self {
        let (mut tree, mut previous) = (Tree::new(budget), None);
        let member = |group: usize| {
            let add = |text| tree.add(text, Text::in_common(text, previous.replace(text)));
            Member { group, shared: groups[group].iter().map(add).collect() }
        };
        Self { members: chosen.map(member).collect(), load: tree.load }
    }
}

/// A tree of prefixes that grows a document at a time. Only its newest branch can be shared.
#[derive(Clone)]
struct Tree {
    /// The positions at which that branch forks, ascending.
    forks: Vec<usize>,
    branch_len: usize,
    forks_left: usize,
    load: usize,
}

impl Tree {
    fn new(budget: usize) -> Self {
        Self { forks: Vec::new(), branch_len: 0, forks_left: max_forks(budget), load: 0 }
    }

    /// Adds a document that has `common` tokens in common with the one before. Returns how many of them it shares.
    fn add(&mut self, text: &Text, common: usize) -> usize {
        let len = text.tokens.len();
        let mut shared = common;
        if common < len {
            self.forks.retain(|&fork| fork <= common);
            let last_fork = self.forks.last().copied().unwrap_or(0);
            // A new fork makes one more segment, which copies the keys of its whole path.
            let may_fork = self.forks_left > 0 && common - last_fork >= len.div_ceil(COPIES_PER_TOKEN);
            if common < self.branch_len && !may_fork {
                shared = last_fork;
            } else if common < self.branch_len {
                self.forks.push(common);
                self.forks_left -= 1;
            }
            self.branch_len = len;
        }
        // Rounding up also pays for the one more target that the last shared token may get.
        self.load += len - shared + shared.div_ceil(COPIES_PER_TOKEN);
        shared
    }
}

/// The groups in the order of their tokens.
struct Sorted<'a> {
    groups: &'a [Vec<Text<'a>>],
    budget: usize,
    order: Vec<usize>,
    /// In that order, what each of a group's documents has in common with the document before it.
    in_common: Vec<Vec<usize>>,
}

/// Groups that are neighbours in the sorted order.
#[derive(PartialEq)]
struct Piece {
    groups: Vec<usize>,
    load: usize,
}

impl<'a> Sorted<'a> {
    fn new(groups: &'a [Vec<Text<'a>>], budget: usize) -> Self {
        let mut order = Vec::from_iter(0..groups.len());
        order.sort_by_key(|&group| &groups[group]);
        let mut previous = None;
        let of_group = |&group: &usize| {
            groups[group].iter().map(|text| text.in_common(previous.replace(text))).collect()
        };
        Self { groups, budget, in_common: order.iter().map(of_group).collect(), order }
    }

    /// Ends a piece where its load would pass `capacity`, and before a group with less than `prefix` in common.
    fn cut(&self, capacity: usize, prefix: usize) -> Vec<Piece> {
        let (mut pieces, mut tree) = (Vec::<Piece>::new(), Tree::new(self.budget));
        for (&group, in_common) in self.order.iter().zip(&self.in_common) {
            let grow = |mut tree: Tree, first: usize| {
                let in_common = [first].into_iter().chain(in_common[1..].iter().copied());
                self.groups[group]
                    .iter()
                    .zip(in_common)
                    .for_each(|(text, common)| _ = tree.add(text, common));
                tree
            };
            tree = grow(tree, in_common[0]);
            match pieces.last_mut() {
                Some(piece) if tree.load <= capacity && in_common[0] >= prefix => {
                    piece.groups.push(group);
                    piece.load = tree.load;
                }
                _ => {
                    tree = grow(Tree::new(self.budget), 0);
                    pieces.push(Piece { groups: vec![group], load: tree.load });
                }
            }
        }
        pieces
    }

    /// Returns a piece for each rank in as few rounds as the budget allows, as even as a bisection makes them.
    fn cut_evenly(&self, ranks: usize) -> Vec<Piece> {
        let budget = self.budget;
        let mut best = self.cut(budget, 0);
        let lists = best.len().next_multiple_of(ranks);
        let (mut too_small, mut enough) =
            (0, best.iter().map(|piece| piece.load).fold(0, usize::max).min(budget));
        while enough - too_small > 1 {
            let capacity = too_small.midpoint(enough);
            let pieces = self.cut(capacity, 0);
            if pieces.len() <= lists { (best, enough) = (pieces, capacity) } else { too_small = capacity }
        }
        best
    }
}

#[cfg(test)]
mod tests;
