//! The options by which a model is judged, while it trains or afterwards.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Cadence;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Evaluation {
    pub cadence: Cadence,
    pub on_start: bool,
    /// No evaluation is due until this many steps or epochs, whichever the cadence counts, are done.
    pub delay: f64,
    /// It watches the metric of [`BestModel`](super::BestModel).
    pub early_stopping: Option<EarlyStopping>,
}

impl Evaluation {
    /// Whether the run needs evaluation data at all.
    pub fn is_wanted(&self) -> bool {
        self.on_start || self.cadence != Cadence::Never
    }
}

/// The arguments of transformers' `EarlyStoppingCallback`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EarlyStopping {
    /// This is at least 1.
    pub patience: u64,
    pub threshold: f64,
}

/// Answers that the model gives while it trains.
#[derive(Clone, Debug, PartialEq)]
pub struct Samples {
    pub prompts: PathBuf,
    pub max_new_tokens: usize,
    /// This is the evaluation's, if that has one.
    pub cadence: Cadence,
}

/// What `shardtune eval` takes besides the flags of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EvalRequest {
    /// There is at least one. Each is a model, a checkpoint, an adapter or a stopped run's folder.
    pub models: Vec<String>,
    /// The number of rows with the highest loss to list for each model.
    pub worst_rows: usize,
    pub as_json: bool,
}

/// A job that evaluates models, and trains none.
#[derive(Clone, Debug, PartialEq)]
pub struct EvalJob {
    pub request: EvalRequest,
    /// `--model_name_or_path`, if it was given: the base of any adapter, and in DPO and KTO the reference model.
    pub base: Option<String>,
}
