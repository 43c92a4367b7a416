//! Times each launch on the GPU's own clock, for `--profile`. The host does not wait until the times are read.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use crate::stream::{Event, Stream};

/// What a launch moves or computes, from which its speed follows.
#[derive(Clone, Copy)]
pub(crate) enum Amount {
    Bytes(usize),
    Flops(f64),
}

pub(crate) struct Timeline {
    stream: Stream,
    launches: RefCell<Vec<(String, Amount, [Event; 2])>>,
}

impl Timeline {
    pub(crate) fn new(stream: Stream) -> Self {
        Self { stream, launches: RefCell::default() }
    }

    pub(crate) fn time<T>(
        &self,
        label: String,
        amount: Amount,
        launch: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let start = self.stream.record_timed_event()?;
        let result = launch()?;
        self.launches.borrow_mut().push((label, amount, [start, self.stream.record_timed_event()?]));
        Ok(result)
    }

    /// Returns the time under each label since the last call. The label gains the launches and their speed.
    pub(crate) fn take(&self) -> Result<Vec<(String, Duration)>> {
        self.stream.synchronize()?;
        let mut totals: BTreeMap<_, (usize, f64, Duration)> = BTreeMap::new();
        for (label, amount, [start, end]) in self.launches.take() {
            let (amount, unit) = match amount {
                Amount::Bytes(bytes) => (bytes as f64 / 1e9, "GB/s"),
                Amount::Flops(flops) => (flops / 1e12, "TFLOP/s"),
            };
            let total = totals.entry((label, unit)).or_default();
            *total = (total.0 + 1, total.1 + amount, total.2 + end.since(&start)?);
        }
        let line = |((label, unit), (count, amount, time)): (_, (usize, f64, Duration))| {
            (format!("{label}: {count} at {:.0} {unit}", amount / time.as_secs_f64()), time)
        };
        Ok(totals.into_iter().map(line).collect())
    }
}
