//! A rank's threads, and each thread's scratch memory.
//!
//! Kernels split their work into tasks whose bounds do not depend on which thread takes them, and add partial sums in
//! task order. So a result has the same bits however the tasks are scheduled.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Arena, Dtype, HostMemory, Tensor};

/// The number of elements in one task of an element-wise kernel, which takes some tens of microseconds.
pub(super) const TASK_ELEMENTS: usize = 1 << 16;

/// The address space of a scratch segment.
const SCRATCH_SEGMENT_BYTES: usize = 64 << 20;

pub(super) struct Threads {
    /// The pool has all threads except the calling one, which works too.
    workers: Option<ThreadPool>,
}

impl Threads {
    pub(super) fn new(count: usize) -> Result<Self> {
        let build =
            || ThreadPoolBuilder::new().num_threads(count - 1).thread_name(|i| format!("kernel-{i}")).build();
        let workers =
            (count > 1).then(build).transpose().with_context(|| format!("cannot start {count} threads"))?;
        Ok(Self { workers })
    }

    pub(super) fn count(&self) -> usize {
        1 + self.workers.as_ref().map_or(0, ThreadPool::current_num_threads)
    }

    /// Runs `task(0)` to `task(tasks - 1)`, starting them in that order.
    pub(super) fn parallel_for(
        &self,
        tasks: usize,
        task: &(dyn Fn(usize) -> Result<()> + Sync),
    ) -> Result<()> {
        let Some(workers) = self.workers.as_ref().filter(|_| tasks > 1) else {
            return (0..tasks).try_for_each(task);
        };
        let (next, failure) = (AtomicUsize::new(0), std::sync::OnceLock::new());
        let work = || {
            let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            if let Err(error) = taken.take_while(|&index| index < tasks).try_for_each(task) {
                _ = failure.set(error);
            }
        };
        workers.in_place_scope(|scope| {
            (1..self.count().min(tasks)).for_each(|_| scope.spawn(|_| work()));
            work();
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Splits `0..len` into ranges of `step`, and gives each with its index to `task`.
    pub(super) fn parallel_ranges(
        &self,
        len: usize,
        step: usize,
        task: impl Fn(usize, Range<usize>) + Sync,
    ) -> Result<()> {
        self.parallel_for(len.div_ceil(step), &|index| {
            task(index, index * step..len.min((index + 1) * step));
            Ok(())
        })
    }

    /// Splits a matrix into tasks of whole rows, or into ranges of columns if rows are long.
    pub(super) fn parallel_blocks(
        &self,
        (rows, cols): (usize, usize),
        task: impl Fn(Range<usize>, Range<usize>) + Sync,
    ) -> Result<()> {
        if cols <= TASK_ELEMENTS {
            return self.parallel_ranges(rows, rows_per_task(cols), |_, rows| task(rows, 0..cols));
        }
        self.parallel_ranges(cols, TASK_ELEMENTS, |_, cols| task(0..rows, cols))
    }
}

pub(super) fn rows_per_task(cols: usize) -> usize {
    (TASK_ELEMENTS / cols.max(1)).max(1)
}

/// Cuts `range` into ranges of `size`, of which the last may be shorter.
pub(super) fn chunks(
    range: Range<usize>,
    size: usize,
) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Allocates working memory for the calling thread, with unspecified contents.
pub(super) fn scratch(rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
    thread_local! {
        static SCRATCH: Arena = Arena::new(|bytes| HostMemory::private(bytes.max(SCRATCH_SEGMENT_BYTES)));
    }
    SCRATCH.with(|arena| arena.allocate(rows, cols, dtype))
}
