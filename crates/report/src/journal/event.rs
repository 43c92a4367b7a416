//! The events that a run records.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::float;
use super::sink_config::SinkConfig;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// [`Journal::begin`](crate::Journal::begin) writes this.
    Start(Box<Start>),
    Reference(Reference),
    Step(Step),
    Log(Log),
    Histograms(Histograms),
    Samples(Samples),
    Notice(Notice),
    Skipped(Skipped),
    Saved(Saved),
    /// [`Observers::finish`](crate::Observers::finish) writes this, because it outlives training.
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

/// Training starts, or resumes from a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    pub rank_pids: Vec<u32>,
    /// `--run_name`, if it was given.
    pub run_name: Option<String>,
    /// The step of the checkpoint that this attempt resumes from.
    pub resumed_from: Option<u64>,
    /// The id that the checkpoint's run first had, perhaps in another folder. W&B and Trackio keep using it.
    #[serde(rename = "continues", skip_serializing_if = "Option::is_none")]
    pub original_run_id: Option<String>,
    pub plan: PlanSummary,
    /// The model's config, overlaid by every flag and by `peft_config` if there is one.
    ///
    /// The journal's writer masks the values of keys that end in `_token`.
    pub config: Map<String, Value>,
    pub sinks: SinkConfig,
}

impl Start {
    /// The config as transformers passes it to a logger.
    pub(crate) fn logger_config(&self) -> Map<String, Value> {
        let mut config = self.config.clone();
        config.insert("_name_or_path".into(), self.plan.model.as_str().into());
        config.insert("model/num_parameters".into(), self.plan.parameters.into());
        config
    }
}

/// The parts of the plan that are shown to people.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlanSummary {
    /// The model's name or path, as the user gave it.
    pub model: String,
    pub parameters: u64,
    pub trainable_parameters: u64,
    pub ranks: usize,
    pub strategy: String,
    pub device: String,
    pub precision: String,
    /// The optimizer steps of the whole run, including those before a resume.
    pub steps: u64,
    pub rows_per_step: u64,
    /// The rows and tokens of one epoch, after truncating and dropping.
    pub rows: u64,
    pub tokens: u64,
    #[serde(rename = "rows_cut")]
    pub rows_truncated: u64,
    pub rows_dropped: u64,
    /// If `rows` counts packs, this is the number of rows in them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub packed_from: Option<u64>,
    /// Further lines to show, each a label and its text.
    pub details: Vec<(String, String)>,
}

/// The progress of the pass that computes the reference model's log-probabilities, before the first step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reference {
    pub rows: u64,
    /// These include the rows that came from the cache.
    pub rows_done: u64,
    pub rows_cached: u64,
    /// The time since the pass began.
    pub seconds: f64,
}

impl Reference {
    pub fn is_done(&self) -> bool {
        self.rows_done >= self.rows
    }

    /// Returns `None` until a row has been computed.
    pub(crate) fn seconds_left(&self) -> Option<f64> {
        let computed = self.rows_done.checked_sub(self.rows_cached).filter(|&rows| rows > 0)?;
        Some(self.seconds * self.rows.saturating_sub(self.rows_done) as f64 / computed as f64)
    }
}

/// One optimizer step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub step: u64,
    pub epoch: f64,
    #[serde(with = "float::scalar")]
    pub loss: f64,
    /// The input tokens of this step, summed over the ranks.
    pub tokens: u64,
    /// The same, with a token that several rows share counted once in each micro-batch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_computed: Option<u64>,
    pub seconds: f64,
    /// The model's FLOPs over those that the GPUs could do in that time (MFU), if their peak is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share_of_peak: Option<f64>,
}

/// One entry of TRL's `log_history`: a training entry, an evaluation, or the final entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Log {
    pub step: u64,
    /// The metrics under TRL's keys (`loss`, `eval_loss`, `train_runtime`, `epoch`), without `step`.
    #[serde(with = "float::map")]
    pub metrics: Vec<(String, f64)>,
    /// The mean over the steps since the last entry. Only training entries have this field and the next four.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_per_second: Option<f64>,
    /// Only a run that shares prefixes has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_computed_per_second: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step_seconds: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share_of_peak: Option<f64>,
    /// The peak memory of each rank, in bytes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peak_memory: Vec<u64>,
}

impl Log {
    pub(crate) fn get(&self, key: &str) -> Option<f64> {
        self.metrics.iter().find(|(name, _)| name == key).map(|(_, x)| *x)
    }

    /// Whether this is the entry with which training ends.
    pub(crate) fn is_final(&self) -> bool {
        self.get("train_runtime").is_some()
    }

    /// Removes and returns the final entry's totals, which transformers charts only in TensorBoard.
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
        let trainer =
            self.metrics.iter().filter(|(key, _)| key != "step").map(|(key, x)| match key.split_once('_') {
                Some((section @ ("eval" | "test"), rest)) => (format!("{section}/{rest}"), *x),
                _ => (format!("train/{key}"), *x),
            });
        let speed = [
            ("perf/tokens_per_second", self.tokens_per_second),
            ("perf/tokens_computed_per_second", self.tokens_computed_per_second),
            ("perf/step_seconds", self.step_seconds),
            ("perf/share_of_peak", self.share_of_peak),
        ];
        let speed = speed.into_iter().filter_map(|(key, x)| Some((key.to_owned(), x?)));
        let memory = self.peak_memory.iter().enumerate();
        let memory =
            memory.map(|(rank, &bytes)| (format!("perf/peak_memory_gb/rank_{rank}"), bytes as f64 / 1e9));
        trainer.chain(speed).chain(memory)
    }
}

/// The histograms that `WANDB_WATCH` asks for. They join the W&B row of the next [`Log`], so append them before it.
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

/// What the model generated from `--sample_prompts`.
///
/// They join the W&B row of the evaluation at the same step, so append them just before its [`Log`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Samples {
    pub step: u64,
    pub epoch: f64,
    /// One for each prompt, in the order of the file.
    pub samples: Vec<Sample>,
}

impl Samples {
    /// The columns of the loggers' tables.
    pub(crate) const COLUMNS: [&str; 4] = ["step", "prompt", "completion", "ending"];

    pub(crate) fn rows(&self) -> impl Iterator<Item = [Value; Self::COLUMNS.len()]> {
        self.samples
            .iter()
            .map(|sample| [json!(self.step), json!(sample.prompt), json!(sample.text), json!(sample.ending)])
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// The prompt as readable text.
    pub prompt: String,
    /// The generated text, without the prompt.
    pub text: String,
    /// The ids of the generated tokens.
    pub tokens: Vec<u32>,
    /// Why generation stopped: `end_token`, `max_new_tokens` or `last_position`.
    pub ending: String,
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

/// A checkpoint or the final export is complete and in place. Append this before pruning older checkpoints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub step: u64,
    pub epoch: f64,
    /// The checkpoint's folder inside the output folder, or `None` for the final export.
    pub checkpoint: Option<PathBuf>,
    /// The saved files, relative to that folder.
    pub files: Vec<PathBuf>,
    /// The step whose weights the export holds. With `--load_best_model_at_end` it may be an earlier one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights_step: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub exit_code: i32,
    /// Why the run stopped early or failed.
    pub reason: Option<String>,
}
