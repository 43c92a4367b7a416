//! How the delta rule splits a micro-batch among threads.

use std::ops::Range;

use crate::host::RawMatrix;
use crate::{Qkv, Sequences};

/// One key head of one sequence.
pub(super) struct Task {
    pub(super) tokens: Range<usize>,
    pub(super) key_head: usize,
}

/// Returns the tasks longest first, so that threads finish together.
pub(super) fn head_tasks(sequences: &Sequences, key_heads: usize) -> Vec<Task> {
    let heads_of =
        |tokens: Range<usize>| (0..key_heads).map(move |key_head| Task { tokens: tokens.clone(), key_head });
    let mut tasks: Vec<Task> = sequences.ranges().flat_map(heads_of).collect();
    tasks.sort_by_key(|task| std::cmp::Reverse(task.tokens.len()));
    tasks
}

pub(super) fn raw_qkv(qkv: &Qkv) -> [RawMatrix; 3] {
    [&qkv.q, &qkv.k, &qkv.v].map(RawMatrix::of)
}

pub(super) fn chunks(
    range: Range<usize>,
    size: usize,
) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}
