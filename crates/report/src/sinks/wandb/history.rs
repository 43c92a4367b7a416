//! A run as transformers' `WandbCallback` would log it: history rows, summary and console.

use anyhow::Result;
use serde_json::{Value, json};

use super::init_args::InitArgs;
use super::python_json::Object;
use super::run_path::WandbRunPath;
use super::table::{self, Table};
use crate::journal::{Event, Header, Histogram, Log, Record, Run, Samples, float};
use crate::text::{EventFormatter, Line};

/// The version of the wandb client whose protocol this is. The server and its pages choose their behaviour by it.
const PROTOCOL_VERSION: &str = "0.32.0";

pub(super) const X_AXIS: &str = "train/global_step";
/// This many bins are about 7 MB of JSON, and a row may have 10 MiB. Further histograms are left out.
const MAX_BINS_PER_ROW: usize = 250_000;

/// The config's `_wandb` entry.
///
/// W&B's client cannot resume a run without the telemetry `t`. The list `m` makes its first metric the x axis of all
/// others; the keys there are the field numbers of `MetricRecord`.
pub(super) fn client_config() -> Value {
    json!({
        "cli_version": PROTOCOL_VERSION,
        "t": {"5": PROTOCOL_VERSION},
        "m": [{"1": X_AXIS, "6": [3], "7": []}, {"2": "*", "5": 1, "6": [1], "7": []}],
    })
}

/// The number of history rows that `run` has so far.
pub(crate) fn count_rows(run: &Run) -> Result<u64> {
    let (mut records, mut pending, mut count) = (run.records(), PendingSamples::default(), 0);
    while let Some(record) = records.next()? {
        let has_samples = pending.advance(&record).is_some();
        count += u64::from(has_samples || matches!(record.event, Event::Log(_)));
    }
    Ok(count)
}

/// Holds samples until the next event shows which row is theirs.
///
/// If that event is a log entry they join its row, so that `_step` counts as it would without them. Otherwise they get
/// a row of their own.
#[derive(Default)]
struct PendingSamples(Option<(Header, Samples)>);

impl PendingSamples {
    /// Returns the earlier samples that are due at `record`.
    fn advance(&mut self, record: &Record) -> Option<(Header, Samples)> {
        match &record.event {
            Event::Samples(samples) => self.0.replace((record.header.clone(), samples.clone())),
            Event::Notice(_) | Event::Histograms(_) => None,
            // An offline run has a file for each attempt, so no row may span two.
            Event::Start(_) => {
                self.0 = None;
                None
            }
            _ => self.0.take(),
        }
    }
}

/// What one record adds to the run.
#[derive(Default)]
pub(super) struct HistoryUpdate {
    pub(super) row: Option<Object>,
    /// The table that `row` points to.
    pub(super) table: Option<Table>,
    pub(super) console: Vec<Line>,
}

pub(super) struct History {
    pub(super) summary: Object,
    /// The exit code of the last attempt. It is 1 while that has no end event, as for a job that was killed.
    pub(super) exit_code: i32,
    path: WandbRunPath,
    next_step: i64,
    runtime_shift: f64,
    histograms: Vec<Histogram>,
    samples: PendingSamples,
    formatter: Option<EventFormatter>,
}

impl History {
    /// The first row gets the `_step` `first_step`, and `runtime_shift` is added to every `_runtime`.
    pub(super) fn new(
        args: &InitArgs,
        path: WandbRunPath,
        summary: Object,
        first_step: i64,
        runtime_shift: f64,
    ) -> Self {
        Self {
            summary,
            exit_code: 1,
            path,
            next_step: first_step,
            runtime_shift,
            histograms: Vec::new(),
            samples: PendingSamples::default(),
            formatter: args.console.then(EventFormatter::default),
        }
    }

    pub(super) fn feed(&mut self, record: Record) -> HistoryUpdate {
        let mut update = HistoryUpdate::default();
        if let Some(formatter) = &mut self.formatter {
            update.console = formatter.format(&record.event);
        }
        if let Some((header, samples)) = self.samples.advance(&record) {
            let table = update.table.insert(Table::new(&samples, &header, &self.path, self.next_step));
            if !matches!(record.event, Event::Log(_)) {
                let metrics = vec![("epoch".into(), samples.epoch)];
                let log = Log { step: samples.step, metrics, ..Log::default() };
                update.row = Some(self.next_row(&header, log, Some(table)));
            }
        }
        match record.event {
            Event::Start(_) => (self.exit_code, self.histograms) = (1, Vec::new()),
            Event::Histograms(histograms) => self.histograms.extend(histograms.tensors),
            Event::Log(log) => update.row = Some(self.next_row(&record.header, log, update.table.as_ref())),
            Event::End(end) => {
                self.exit_code = end.exit_code;
                self.set_runtime(&record.header);
            }
            _ => {}
        }
        update
    }

    /// Makes the next row, and updates the summary with it.
    fn next_row(&mut self, header: &Header, mut log: Log, table: Option<&Table>) -> Object {
        self.summary.extend(log.take_totals().into_iter().map(|(key, x)| (key, float::to_json(x))));
        let mut row: Object = log.logger_metrics().map(|(key, x)| (key, float::to_json(x))).collect();
        row.extend(table.map(|table| (table::KEY.into(), table.history_value())));
        row.insert(X_AXIS.into(), log.step.into());
        row.insert("_step".into(), self.next_step.into());
        row.insert("_runtime".into(), self.runtime(header).into());
        row.insert("_timestamp".into(), header.time.into());
        self.next_step += 1;
        self.summary.extend(row.clone());
        self.set_runtime(header);
        let mut bins = 0;
        let fitting = self.histograms.drain(..).take_while(|tensor| {
            bins += tensor.counts.len();
            bins <= MAX_BINS_PER_ROW
        });
        row.extend(fitting.filter_map(histogram));
        row
    }

    fn runtime(&self, header: &Header) -> f64 {
        header.runtime + self.runtime_shift
    }

    fn set_runtime(&mut self, header: &Header) {
        let seconds = self.runtime(header);
        self.summary.insert("_runtime".into(), seconds.into());
        self.summary.insert("_wandb".into(), json!({"runtime": seconds as u64}));
    }

    /// The summary's finite numbers, for an artifact's metadata, which may have 100 keys.
    pub(super) fn finite_summary(&self) -> Object {
        let public =
            self.summary.iter().filter(|(key, _)| !key.starts_with('_') && !key.starts_with("perf/"));
        let finite = public.filter(|(_, value)| float::from_json(value).is_some_and(f64::is_finite));
        finite.take(90).map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

/// As `wandb.watch` does, this leaves out a tensor with no finite element, and gives a constant one a
/// single bin.
fn histogram(Histogram { name, min, max, counts }: Histogram) -> Option<(String, Value)> {
    let total = counts.iter().fold(0, |sum: u64, &count| sum.saturating_add(count));
    if total == 0 || !(max - min).is_finite() {
        return None;
    }
    let (min, max, counts) =
        if min == max { (min - 0.5, max + 0.5, vec![total]) } else { (min, max, counts) };
    let edges: Vec<_> =
        (0..=counts.len()).map(|i| min + (max - min) * i as f64 / counts.len() as f64).collect();
    Some((name, json!({"_type": "histogram", "values": counts, "bins": edges})))
}
