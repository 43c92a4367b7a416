//! The facts that a run records. `docs/journal.md` describes their form on disk.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::float;
use super::sink_config::SinkConfig;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// Written by [`Journal::begin`](crate::Journal::begin).
    Start(Box<Start>),
    Step(Step),
    Log(Log),
    Histograms(Histograms),
    Notice(Notice),
    Skipped(Skipped),
    Saved(Saved),
    /// Written by [`Observers::finish`](crate::Observers::finish), which outlives training.
    End(End),
}

impl Event {
    pub fn info(text: impl Into<String>) -> Self {
        Self::Notice(Notice { level: Level::Info, text: text.into() })
    }

    pub fn warning(text: impl Into<String>) -> Self {
        Self::Notice(Notice { level: Level::Warning, text: text.into() })
    }
}

/// Training begins, or goes on from a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    pub rank_pids: Vec<u32>,
    /// `--run_name`, if it was given.
    pub run_name: Option<String>,
    /// The step of the checkpoint that this start goes on from.
    pub resumed_from: Option<u64>,
    /// The id that the checkpoint's run first had, perhaps in another folder. W&B goes on under it.
    #[serde(rename = "continues", skip_serializing_if = "Option::is_none")]
    pub original_run_id: Option<String>,
    pub plan: PlanSummary,
    /// The model's config overlaid by every flag, and `peft_config` if any. Use `number` for a value
    /// that may be infinite. The journal masks the values of keys that end in `_token`.
    pub config: Map<String, Value>,
    pub sinks: SinkConfig,
}

impl Start {
    /// The config as transformers hands it to a logger.
    pub(crate) fn logger_config(&self) -> Map<String, Value> {
        let mut config = self.config.clone();
        config.insert("_name_or_path".into(), self.plan.model.as_str().into());
        config.insert("model/num_parameters".into(), self.plan.parameters.into());
        config
    }
}

/// The plan, as far as people want to read it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlanSummary {
    /// The name or path, as given.
    pub model: String,
    pub parameters: u64,
    pub trainable_parameters: u64,
    pub ranks: usize,
    pub strategy: String,
    pub device: String,
    pub precision: String,
    /// Optimizer steps of the whole run, those before a resume included.
    pub steps: u64,
    pub rows_per_step: u64,
    /// Rows and tokens of one epoch, after cutting and dropping.
    pub rows: u64,
    pub tokens: u64,
    #[serde(rename = "rows_cut")]
    pub rows_truncated: u64,
    pub rows_dropped: u64,
    /// If `rows` counts packs, the rows that they were made of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub packed_from: Option<u64>,
    /// Further lines to show, each a label and its text.
    pub details: Vec<(String, String)>,
}

/// One optimizer step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub step: u64,
    pub epoch: f64,
    #[serde(with = "float::scalar")]
    pub loss: f64,
    /// Input tokens of this step, on all ranks.
    pub tokens: u64,
    pub seconds: f64,
}

/// One entry of TRL's `log_history`: of training, of an evaluation, or the closing one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Log {
    pub step: u64,
    /// Under TRL's keys (`loss`, `eval_loss`, `train_runtime`, `epoch`), without `step`.
    #[serde(with = "float::map")]
    pub metrics: Vec<(String, f64)>,
    /// Over the steps since the last entry. In training entries only, like the next two.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_per_second: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step_seconds: Option<f64>,
    /// Bytes, by rank.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peak_memory: Vec<u64>,
}

impl Log {
    pub(crate) fn get(&self, key: &str) -> Option<f64> {
        self.metrics.iter().find(|(name, _)| name == key).map(|(_, x)| *x)
    }

    pub(crate) fn is_final(&self) -> bool {
        self.get("train_runtime").is_some()
    }

    /// Removes the closing entry's totals, which transformers charts in TensorBoard alone.
    pub(crate) fn take_totals(&mut self) -> Vec<(String, f64)> {
        const TOTALS: [&str; 5] = [
            "train_runtime",
            "train_samples_per_second",
            "train_steps_per_second",
            "train_loss",
            "total_flos",
        ];
        self.metrics.extract_if(.., |(key, _)| TOTALS.contains(&key.as_str())).collect()
    }

    /// The metrics under the names that transformers gives them in its loggers, then our own.
    pub(crate) fn logger_metrics(&self) -> impl Iterator<Item = (String, f64)> {
        let theirs =
            self.metrics.iter().filter(|(key, _)| key != "step").map(|(key, x)| match key.split_once('_') {
                Some((section @ ("eval" | "test"), rest)) => (format!("{section}/{rest}"), *x),
                _ => (format!("train/{key}"), *x),
            });
        let speed =
            [("perf/tokens_per_second", self.tokens_per_second), ("perf/step_seconds", self.step_seconds)];
        let memory = self.peak_memory.iter().enumerate();
        theirs.chain(speed.into_iter().filter_map(|(key, x)| Some((key.to_owned(), x?)))).chain(
            memory.map(|(rank, &bytes)| (format!("perf/peak_memory_gb/rank_{rank}"), bytes as f64 / 1e9)),
        )
    }
}

/// What `WANDB_WATCH` asked for. W&B gets it in the row of the next [`Log`], so append it before that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histograms {
    pub step: u64,
    pub tensors: Vec<Histogram>,
}

/// A tensor's finite elements, counted in bins of equal width from `min` to `max`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    /// `gradients/PARAMETER` or `parameters/PARAMETER`.
    pub name: String,
    #[serde(with = "float::scalar")]
    pub min: f64,
    #[serde(with = "float::scalar")]
    pub max: f64,
    pub counts: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub level: Level,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Info,
    Warning,
}

/// A step that was not applied, because its loss or gradient norm is not finite.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Skipped {
    pub step: u64,
    #[serde(with = "float::scalar")]
    pub loss: f64,
    #[serde(with = "float::scalar")]
    pub grad_norm: f64,
}

/// A checkpoint or the final export is whole and in place. Append it before pruning older checkpoints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub step: u64,
    pub epoch: f64,
    /// The checkpoint's folder inside the output folder; `None` for the final export.
    pub checkpoint: Option<PathBuf>,
    /// Relative to that folder.
    pub files: Vec<PathBuf>,
    /// For the export: the step whose weights it holds, which under `--load_best_model_at_end` may be an earlier one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights_step: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub exit_code: i32,
    /// Why the run stopped early or failed.
    pub reason: Option<String>,
}
