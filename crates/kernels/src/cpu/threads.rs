//! A rank's threads, and each thread's scratch memory.
//!
//! Kernels cut their work into tasks whose bounds do not depend on which thread takes them, and combine partial
//! sums in task order, so a result has the same bits however the tasks fall.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Arena, Dtype, HostMemory, Tensor};

/// Elements in one task of an element-wise kernel: some tens of microseconds.
pub(super) const TASK_ELEMENTS: usize = 1 << 16;

/// Address space per scratch segment.
const SCRATCH_SEGMENT_BYTES: usize = 64 << 20;

pub(super) struct Threads {
    /// All but the calling thread, which works too.
    helpers: Option<ThreadPool>,
}

impl Threads {
    pub(super) fn new(count: usize) -> Result<Self> {
        let build =
            || ThreadPoolBuilder::new().num_threads(count - 1).thread_name(|i| format!("kernel-{i}")).build();
        let helpers =
            (count > 1).then(build).transpose().with_context(|| format!("cannot start {count} threads"))?;
        Ok(Self { helpers })
    }

    pub(super) fn count(&self) -> usize {
        1 + self.helpers.as_ref().map_or(0, ThreadPool::current_num_threads)
    }

    /// Runs `task(0)` to `task(tasks - 1)`, starting them in that order.
    pub(super) fn try_each(&self, tasks: usize, task: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
        let Some(helpers) = self.helpers.as_ref().filter(|_| tasks > 1) else {
            return (0..tasks).try_for_each(task);
        };
        let (next, failure) = (AtomicUsize::new(0), std::sync::OnceLock::new());
        let work = || {
            let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            if let Err(error) = taken.take_while(|&index| index < tasks).try_for_each(task) {
                _ = failure.set(error);
            }
        };
        helpers.in_place_scope(|scope| {
            (1..self.count().min(tasks)).for_each(|_| scope.spawn(|_| work()));
            work();
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Cuts `0..len` into ranges of `step` and gives each, with its number, to `task`.
    pub(super) fn each_range(
        &self,
        len: usize,
        step: usize,
        task: impl Fn(usize, Range<usize>) + Sync,
    ) -> Result<()> {
        self.try_each(len.div_ceil(step), &|index| {
            task(index, index * step..len.min((index + 1) * step));
            Ok(())
        })
    }

    /// Cuts a matrix into tasks of whole rows, or into parts of a row if rows are long.
    pub(super) fn each_block(
        &self,
        (rows, cols): (usize, usize),
        task: impl Fn(Range<usize>, Range<usize>) + Sync,
    ) -> Result<()> {
        if cols <= TASK_ELEMENTS {
            return self.each_range(rows, rows_per_task(cols), |_, rows| task(rows, 0..cols));
        }
        self.each_range(cols, TASK_ELEMENTS, |_, cols| task(0..rows, cols))
    }
}

pub(super) fn rows_per_task(cols: usize) -> usize {
    (TASK_ELEMENTS / cols.max(1)).max(1)
}

/// Working memory of the calling thread, with unspecified contents.
pub(super) fn scratch(rows: usize, cols: usize, dtype: Dtype) -> Result<Tensor> {
    thread_local! {
        static SCRATCH: Arena = Arena::new(|bytes| HostMemory::private(bytes.max(SCRATCH_SEGMENT_BYTES)));
    }
    SCRATCH.with(|arena| arena.allocate(rows, cols, dtype))
}
