//! How attention is split among threads. Every split gives the same bits, so it may depend on their number.

use std::cmp::Reverse;
use std::ops::Range;

use super::{AttentionKernel, KEY_BLOCK, key_blocks};
use crate::AttentionParams;
use crate::cpu::threads::chunks;
use crate::host::RawMatrix;

/// A forward task is about a thread's share divided by this at most, so that the threads finish close together.
const TASKS_PER_THREAD: usize = 2;
/// A forward task has at least this many pairs of a query and a head, which pay for packing its keys.
const TASK_MIN_ROWS: usize = 128;

/// One KV head of one sequence, or a part of that.
#[derive(Clone)]
pub(super) struct Task {
    pub(super) key_head: usize,
    /// The positions of its queries and of its keys in the sequence. The keys start a panel.
    pub(super) queries: Range<usize>,
    pub(super) keys: Range<usize>,
    pub(super) gradients: Gradients,
    /// The row of its first query, and that of the sequence's first key.
    first_token: usize,
    first_key_row: usize,
}

/// What a task writes in the backward pass.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gradients {
    All,
    Queries,
    KeysAndValues,
}

impl Task {
    /// Returns the row of the query at `position`.
    #[inline(always)]
    pub(super) fn token(&self, position: usize) -> usize {
        self.first_token + position - self.queries.start
    }

    /// Returns the rows of the queries at these positions.
    pub(super) fn query_rows(&self, matrix: RawMatrix, queries: &Range<usize>) -> RawMatrix {
        matrix.with_rows(self.token(queries.start)..self.token(queries.end))
    }

    /// Returns the rows of the keys at these positions.
    pub(super) fn key_rows(&self, matrix: RawMatrix, keys: &Range<usize>) -> RawMatrix {
        matrix.with_rows(self.first_key_row + keys.start..self.first_key_row + keys.end)
    }
}

impl AttentionKernel {
    /// Splits the queries of any head that is too large a share of the work.
    pub(super) fn forward_tasks(&self, params: AttentionParams, threads: usize) -> Vec<Task> {
        let (heads, total) = self.whole_heads(params);
        let mut tasks = Vec::new();
        for head in &heads {
            let wanted =
                if threads == 1 { 1 } else { (self.cost(head) * threads * TASKS_PER_THREAD).div_ceil(total) };
            let parts = wanted.min(head.queries.len() * self.group / TASK_MIN_ROWS).max(1);
            let queries = chunks(head.queries.clone(), head.queries.len().div_ceil(parts));
            tasks.extend(queries.map(|queries| self.with_queries(head, queries)));
        }
        tasks.sort_by_cached_key(|task| Reverse(self.cost(task)));
        tasks
    }

    /// Splits such a head into blocks of keys for dK and dV, and blocks of queries for dQ, so that no sum is shared.
    ///
    /// Both kinds compute dS, which makes seven GEMMs of five. That pays from 3/2 of a thread's share.
    pub(super) fn backward_tasks(&self, params: AttentionParams, threads: usize) -> Vec<Task> {
        let (heads, total) = self.whole_heads(params);
        let mut tasks = Vec::new();
        for head in heads {
            if 2 * self.cost(&head) * threads <= 3 * total || head.keys.len() <= KEY_BLOCK {
                tasks.push(head);
                continue;
            }
            for keys in key_blocks(head.keys.clone()) {
                tasks.push(Task { keys, gradients: Gradients::KeysAndValues, ..head.clone() });
            }
            for queries in chunks(head.queries.clone(), KEY_BLOCK) {
                tasks.push(Task { gradients: Gradients::Queries, ..self.with_queries(&head, queries) });
            }
        }
        tasks.sort_by_cached_key(|task| Reverse(self.cost(task)));
        tasks
    }

    /// Returns a task for each KV head of each sequence, and their total cost.
    fn whole_heads(&self, params: AttentionParams) -> (Vec<Task>, usize) {
        let heads_of = |(tokens, key_rows): (Range<usize>, Range<usize>)| {
            (0..params.kv_heads).map(move |key_head| Task {
                key_head,
                queries: key_rows.len() - tokens.len()..key_rows.len(),
                keys: 0..key_rows.len(),
                gradients: Gradients::All,
                first_token: tokens.start,
                first_key_row: key_rows.start,
            })
        };
        let heads: Vec<Task> = params.ranges().flat_map(heads_of).collect();
        let total = heads.iter().map(|head| self.cost(head)).sum();
        (heads, total)
    }

    /// Returns the part of `head` with these queries, and with the keys that they see.
    fn with_queries(&self, head: &Task, queries: Range<usize>) -> Task {
        let (first_token, keys) =
            (head.token(queries.start), self.first_panel_key(queries.start)..queries.end);
        Task { queries, keys, first_token, ..head.clone() }
    }

    /// Counts the task's pairs of a query and a key that it sees.
    fn cost(&self, task: &Task) -> usize {
        let seen_by = |query| intersection(&self.visible(query), &task.keys).len();
        self.queries_seeing(task, &task.keys).map(seen_by).sum()
    }

    /// Returns those of the task's queries that see any of `keys`.
    pub(super) fn queries_seeing(&self, task: &Task, keys: &Range<usize>) -> Range<usize> {
        intersection(&task.queries, &(keys.start..(keys.end - 1).saturating_add(self.window)))
    }
}

fn intersection(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
