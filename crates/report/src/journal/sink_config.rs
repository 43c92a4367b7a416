//! The start event's record of where a run is reported to. [`SinkConfig::new`] is in `sinks`, beside the registry.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::host::HostInfo;

/// The sinks of one run, and what they ask of training. The default has no sink.
///
/// The start event records it, so that the run can be delivered later from the journal alone. It must hold no secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SinkConfig {
    /// Each sink's own settings, by its name. A sink is off if its entry is absent, null or false.
    #[serde(flatten)]
    by_name: Map<String, Value>,
    pub(crate) watch: Option<Watch>,
    pub(crate) machine: HostInfo,
    /// Whether the journal's writer keeps hard links to each checkpoint, for a sink to upload.
    #[serde(skip)]
    pub(crate) stage_checkpoints: bool,
    /// Warnings about settings that have no effect. The journal's writer turns them into notices.
    #[serde(skip)]
    pub(crate) warnings: Vec<String>,
}

impl Default for SinkConfig {
    fn default() -> Self {
        // Version 1 of the format always has these two keys.
        let by_name = Map::from_iter([("wandb".into(), Value::Null), ("tensorboard".into(), false.into())]);
        Self {
            by_name,
            watch: None,
            machine: HostInfo::default(),
            stage_checkpoints: false,
            warnings: Vec::new(),
        }
    }
}

impl SinkConfig {
    /// Turns the sink `name` on. A sink without settings gives `true`.
    pub(crate) fn enable(&mut self, name: &str, settings: impl Serialize) {
        self.by_name.insert(name.into(), json!(settings));
    }

    pub(crate) fn is_enabled(&self, name: &str) -> bool {
        !matches!(self.by_name.get(name), None | Some(Value::Null | Value::Bool(false)))
    }

    /// The settings that [`enable`](Self::enable) recorded for the sink `name`.
    pub(crate) fn settings<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(self.by_name.get(name)?).ok()
    }

    /// Records the command line of `pid` for W&B to show, without the values of secret flags.
    pub fn record_command_line(&mut self, pid: u32, is_secret: fn(&str) -> bool) {
        self.machine.record_command_line(pid, is_secret);
    }

    /// The histograms that `WANDB_WATCH` asks for, if the run reports to W&B.
    pub fn watch(&self) -> Option<Watch> {
        self.watch
    }
}

/// The tensors of which training makes histograms, as `wandb.watch` would.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watch {
    pub gradients: bool,
    pub parameters: bool,
}

impl Watch {
    pub const BINS: usize = 64;

    /// Whether the logged step `step` gets histograms, where `last` is the last step that had them.
    ///
    /// The first logged step does. After it, as in transformers, one in every max(100, `logging_steps`) forward passes
    /// does. A step has `accumulation` forward passes.
    pub fn is_due(step: u64, last: Option<u64>, logging_steps: u64, accumulation: u64) -> bool {
        let period = |step: u64| step * accumulation / logging_steps.max(100);
        last.is_none_or(|last| period(step) > period(last))
    }
}
