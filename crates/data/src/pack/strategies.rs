//! TRL's packing strategies, which join short rows into rows of `max_length`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use crate::options::Packing;
use crate::store::sequence::Sequence;

/// Rows are packed, and pairs are split, this many at a time, which bounds the memory and is part of TRL's result.
pub(super) const GROUP: usize = 1000;

/// A row's index in its group, and a range of its tokens.
pub(super) type Piece = (usize, Range<usize>);

/// Returns the pieces of each packed row, for a group of rows of these `lengths`.
pub(super) fn plan(lengths: &[usize], capacity: usize, strategy: Packing) -> Vec<Vec<Piece>> {
    let whole = lengths.iter().enumerate().filter(|(_, length)| **length > 0);
    match strategy {
        Packing::Bfd => {
            best_fit(whole.map(|(row, &length)| (row, 0..length.min(capacity))).collect(), capacity)
        }
        Packing::BfdSplit => {
            let split = |(row, &length): (usize, &usize)| {
                (0..length)
                    .step_by(capacity)
                    .map(move |start| (row, start..length.min(start.saturating_add(capacity))))
            };
            best_fit(whole.flat_map(split).collect(), capacity)
        }
        Packing::Wrapped => wrap(lengths, capacity),
    }
}

/// Joins `pieces` into a row. Each is a document of its own unless the strategy wraps.
pub(super) fn join(pieces: impl IntoIterator<Item = Sequence>, strategy: Packing) -> Sequence {
    let mut row = Sequence::default();
    for piece in pieces {
        if row.tokens.is_empty() {
            row.source = piece.source;
        } else if strategy != Packing::Wrapped {
            row.breaks.push(row.len() as u32);
        }
        row.tokens.extend(piece.tokens);
        row.labels.extend(piece.labels);
    }
    row
}

/// Best-fit decreasing: the longest piece goes first, into the fullest bin that has room. A tie goes to the bin
/// that has waited longest.
fn best_fit(mut pieces: Vec<Piece>, capacity: usize) -> Vec<Vec<Piece>> {
    pieces.sort_by_key(|(_, range)| Reverse(range.len()));
    let mut bins: Vec<Vec<Piece>> = Vec::new();
    let mut by_room: BTreeMap<usize, VecDeque<usize>> = BTreeMap::new();
    for piece in pieces {
        let length = piece.1.len();
        let open =
            by_room.range_mut(length..).next().and_then(|(&room, bins)| Some((room, bins.pop_front()?)));
        let (room, bin) = open.unwrap_or_else(|| {
            bins.push(Vec::new());
            (capacity, bins.len() - 1)
        });
        if by_room.get(&room).is_some_and(VecDeque::is_empty) {
            by_room.remove(&room);
        }
        bins[bin].push(piece);
        by_room.entry(room - length).or_default().push_back(bin);
    }
    bins
}

fn wrap(lengths: &[usize], capacity: usize) -> Vec<Vec<Piece>> {
    let mut rows: Vec<Vec<Piece>> = Vec::new();
    let mut room = 0;
    for (row, &length) in lengths.iter().enumerate() {
        let mut start = 0;
        while start < length {
            if room == 0 {
                rows.push(Vec::new());
                room = capacity;
            }
            let taken = room.min(length - start);
            let last = rows.len() - 1;
            rows[last].push((row, start..start + taken));
            (start, room) = (start + taken, room - taken);
        }
    }
    rows
}
