//! How the delta rule splits a micro-batch among threads.

use std::ops::Range;

use crate::{DeltaParams, Slots};

/// One key head of one sequence.
pub(super) struct Task {
    pub(super) tokens: Range<usize>,
    pub(super) key_head: usize,
    pub(super) slots: Slots,
}

/// Returns the tasks of each key head of each group of sequences, for one thread to run in turn. The longest come first,
/// so that threads finish together.
pub(super) fn head_tasks<Group: AsRef<[usize]>>(
    params: DeltaParams,
    groups: impl IntoIterator<Item = Group>,
) -> Vec<Vec<Task>> {
    let mut tasks: Vec<Vec<Task>> = Vec::new();
    for group in groups {
        for key_head in 0..params.heads.key_heads {
            let task = |&sequence: &usize| Task {
                tokens: params.sequences.rows(sequence..sequence + 1),
                key_head,
                slots: params.slots(sequence),
            };
            tasks.push(group.as_ref().iter().map(task).collect());
        }
    }
    tasks.sort_by_key(|tasks| std::cmp::Reverse(tasks.iter().map(|task| task.tokens.len()).sum::<usize>()));
    tasks
}
