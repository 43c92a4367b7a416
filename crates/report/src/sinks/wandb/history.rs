//! A run as transformers' `WandbCallback` would log it: history rows, summary and console.

use serde_json::{Value, json};

use super::init_args::InitArgs;
use super::python_json::Object;
use crate::journal::{Event, Histogram, Record, float};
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

/// What one record adds to the run.
#[derive(Default)]
pub(super) struct HistoryUpdate {
    pub(super) row: Option<Object>,
    pub(super) console: Vec<Line>,
}

pub(super) struct History {
    pub(super) summary: Object,
    /// The exit code of the last attempt. It is 1 while that has no end event, as for a job that was killed.
    pub(super) exit_code: i32,
    next_step: i64,
    runtime_shift: f64,
    histograms: Vec<Histogram>,
    formatter: Option<EventFormatter>,
}

impl History {
    /// The first row gets the `_step` `first_step`, and `runtime_shift` is added to every `_runtime`.
    pub(super) fn new(args: &InitArgs, summary: Object, first_step: i64, runtime_shift: f64) -> Self {
        let formatter = args.console.then(EventFormatter::default);
        Self {
            summary,
            exit_code: 1,
            next_step: first_step,
            runtime_shift,
            histograms: Vec::new(),
            formatter,
        }
    }

    pub(super) fn feed(&mut self, Record { header, event }: Record) -> HistoryUpdate {
        let runtime = header.runtime + self.runtime_shift;
        let console = self.formatter.as_mut().map(|formatter| formatter.format(&event)).unwrap_or_default();
        let mut update = HistoryUpdate { row: None, console };
        match event {
            Event::Start(_) => (self.exit_code, self.histograms) = (1, Vec::new()),
            Event::Histograms(histograms) => self.histograms.extend(histograms.tensors),
            Event::Log(mut log) => {
                self.summary.extend(log.take_totals().into_iter().map(|(key, x)| (key, float::to_json(x))));
                let mut row: Object = log.logger_metrics().map(|(key, x)| (key, float::to_json(x))).collect();
                row.insert(X_AXIS.into(), log.step.into());
                row.insert("_step".into(), self.next_step.into());
                row.insert("_runtime".into(), runtime.into());
                row.insert("_timestamp".into(), header.time.into());
                self.next_step += 1;
                self.summary.extend(row.clone());
                self.set_runtime(runtime);
                let mut bins = 0;
                let fitting = self.histograms.drain(..).take_while(|tensor| {
                    bins += tensor.counts.len();
                    bins <= MAX_BINS_PER_ROW
                });
                row.extend(fitting.filter_map(histogram));
                update.row = Some(row);
            }
            Event::End(end) => {
                self.exit_code = end.exit_code;
                self.set_runtime(runtime);
            }
            _ => {}
        }
        update
    }

    fn set_runtime(&mut self, seconds: f64) {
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
