//! Lays documents out as a tree of token prefixes, in which a token that several of them share has one row.
//!
//! The tree is cut at its forks into segments, which are the sequences that the operations see. Without sharing, each
//! document is one segment.

use std::cmp::Reverse;
use std::ops::Range;

use super::Sequence;

/// Tokens that follow each other with no fork between them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Segment {
    pub(crate) rows: Range<usize>,
    /// The earlier segment that this one continues, from that one's last token.
    pub(crate) parent: Option<usize>,
    /// The position of its first token, which is the number of tokens in its ancestors.
    pub(crate) position: usize,
}

impl Segment {
    pub(crate) fn positions(&self) -> Range<usize> {
        self.position..self.position + self.rows.len()
    }
}

/// The token of one row.
#[derive(Clone, Copy)]
pub(crate) struct Node {
    /// The first document that has it.
    pub(crate) document: usize,
    pub(crate) position: usize,
    /// The number of documents that have it.
    pub(crate) multiplicity: usize,
}

pub(crate) struct PrefixTree {
    /// They lie end to end: the roots, then their children, then the children of those.
    pub(crate) segments: Vec<Segment>,
    pub(crate) nodes: Vec<Node>,
    /// The row and the token of every document's targets, in the documents' order.
    pub(crate) targets: Vec<(u32, u32)>,
}

impl PrefixTree {
    pub(crate) fn new(documents: &[Sequence]) -> Self {
        let (mut nodes, mut targets) = (Vec::<Node>::new(), Vec::new());
        // The row before each row, and the rows of the latest document.
        let (mut previous, mut path) = (Vec::new(), Vec::<usize>::new());
        for (index, document) in documents.iter().enumerate() {
            assert!(document.shared <= path.len().min(document.tokens.len()), "it shares what is not there");
            path.truncate(document.shared);
            path.iter().for_each(|&row| nodes[row].multiplicity += 1);
            for position in document.shared..document.tokens.len() {
                previous.push(path.last().copied());
                path.push(nodes.len());
                nodes.push(Node { document: index, position, multiplicity: 1 });
            }
            let in_row = |&(position, token): &(u32, u32)| (path[position as usize] as u32, token);
            targets.extend(document.targets.iter().map(in_row));
        }
        let tree = Self { segments: cut_at_forks(&nodes, &previous), nodes, targets };
        if tree.has_forks() { tree.by_depth() } else { tree }
    }

    pub(crate) fn has_forks(&self) -> bool {
        self.segments.iter().any(|segment| segment.parent.is_some())
    }

    /// Reorders the rows by their segments' depth, and within a depth longest first, as cuDNN's calls like them.
    fn by_depth(self) -> Self {
        let mut depths = Vec::new();
        for segment in &self.segments {
            depths.push(segment.parent.map_or(0, |parent| depths[parent] + 1));
        }
        let mut order = Vec::from_iter(0..self.segments.len());
        order.sort_by_key(|&index| (depths[index], Reverse(self.segments[index].rows.len())));

        let (mut new_index, mut new_row) = (vec![0; order.len()], vec![0; self.nodes.len()]);
        let (mut segments, mut nodes) = (Vec::new(), Vec::new());
        for index in order {
            let Segment { rows, parent, position } = self.segments[index].clone();
            let start = nodes.len();
            for row in rows {
                new_row[row] = nodes.len() as u32;
                nodes.push(self.nodes[row]);
            }
            new_index[index] = segments.len();
            let parent = parent.map(|parent| new_index[parent]);
            segments.push(Segment { rows: start..nodes.len(), parent, position });
        }
        let targets = self.targets.iter().map(|&(row, token)| (new_row[row as usize], token)).collect();
        Self { segments, nodes, targets }
    }
}

/// The rows are in depth-first order, so a row's only child is the next row.
fn cut_at_forks(nodes: &[Node], previous: &[Option<usize>]) -> Vec<Segment> {
    let mut children = vec![0; nodes.len()];
    previous.iter().flatten().for_each(|&row| children[row] += 1);
    let mut segments: Vec<Segment> = Vec::new();
    for (row, (node, previous)) in nodes.iter().zip(previous).enumerate() {
        if previous.is_some_and(|previous| children[previous] == 1) {
            segments.last_mut().expect("the previous row has a segment").rows.end += 1;
            continue;
        }
        let parent =
            previous.map(|previous| segments.partition_point(|segment| segment.rows.end <= previous));
        segments.push(Segment { rows: row..row + 1, parent, position: node.position });
    }
    segments
}

/// Returns the rows of a segment's ancestors, from the root down, and then its own.
pub(crate) fn path_rows(segments: &[Segment], index: usize) -> impl Iterator<Item = usize> + use<> {
    let upwards = std::iter::successors(Some(index), |&index| segments[index].parent);
    let ranges: Vec<Range<usize>> = upwards.map(|index| segments[index].rows.clone()).collect();
    ranges.into_iter().rev().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fork_cuts_a_segment() {
        let documents: [(&[u32], usize); 6] = [
            (&[1, 2], 0),
            (&[1, 2, 3, 4], 2),
            (&[1, 2, 3, 4], 4),
            (&[1, 2, 3, 5, 6], 3),
            (&[1, 7], 1),
            (&[8, 9], 0),
        ];
        let sequence = |(tokens, shared): (&'static [u32], usize)| Sequence {
            shared,
            ..Sequence::new(tokens, vec![(tokens.len() as u32 - 1, 0)])
        };
        let tree = PrefixTree::new(&documents.map(sequence));
        let token = |row: usize| documents[tree.nodes[row].document].0[tree.nodes[row].position];
        let paths =
            (0..tree.segments.len()).map(|index| path_rows(&tree.segments, index).map(token).collect());
        let expected: [&[u32]; 6] = [&[8, 9], &[1], &[1, 2, 3], &[1, 7], &[1, 2, 3, 5, 6], &[1, 2, 3, 4]];
        assert_eq!(paths.collect::<Vec<Vec<u32>>>(), expected);
        assert_eq!(
            Vec::from_iter(tree.nodes.iter().map(|node| node.multiplicity)),
            [1, 1, 5, 4, 3, 1, 1, 1, 2]
        );
        assert_eq!(
            Vec::from_iter(tree.targets.iter().map(|&(row, _)| token(row as usize))),
            [2, 4, 4, 6, 7, 9]
        );
    }
}
