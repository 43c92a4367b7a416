//! Where a run is reported to, as `--report_to` and the environment ask.

use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::journal::Run;
use crate::sinks::trackio::TrackioConfig;
use crate::sinks::wandb::{HostInfo, InitArgs, LogModel, Mode, WandbSettings};

/// The sinks of one run; by default none. It holds no secret, and is recorded in the start event, so that
/// the run can be delivered later from the journal alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SinkConfig {
    pub(crate) wandb: Option<InitArgs>,
    pub(crate) tensorboard: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) trackio: Option<TrackioConfig>,
    watch: Option<Watch>,
    pub(crate) machine: HostInfo,
    /// About settings that are understood but have no effect. The journal turns them into notices.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) warnings: Vec<String>,
}

impl SinkConfig {
    /// What `--report_to` takes.
    pub const NAMES: &[&str] = &["wandb", "tensorboard", "trackio", "all", "none"];

    /// Checks the names given to `--report_to` and the settings of those sinks. A missing W&B key is no
    /// error: the reporter says so, and the run goes on.
    pub fn new(report_to: &[String], project: &str, hf_home: &Path) -> Result<Self> {
        Self::with_settings(report_to, &TrackioConfig::new(project.into(), hf_home), WandbSettings::load)
    }

    pub(crate) fn with_settings(
        report_to: &[String],
        trackio: &TrackioConfig,
        settings: impl FnOnce() -> Result<WandbSettings>,
    ) -> Result<Self> {
        let mut sinks = Self { machine: HostInfo::this(), ..Self::default() };
        let mut wandb = false;
        for name in report_to.iter().flat_map(|names| names.split(',')) {
            match name.trim() {
                "wandb" => wandb = true,
                "tensorboard" => sinks.tensorboard = true,
                "trackio" => {
                    trackio.check()?;
                    sinks.trackio = Some(trackio.clone());
                }
                "all" => (wandb, sinks.tensorboard) = (true, true),
                "none" | "" => {}
                _ => bail!("--report_to {name:?} is not supported: use one of {}", Self::NAMES.join(", ")),
            }
        }
        if wandb {
            let settings = settings()?;
            if settings.mode()? != Mode::Disabled {
                sinks.wandb = Some(InitArgs::new(&settings, &mut sinks.warnings)?);
                sinks.watch = Watch::new(&settings, &mut sinks.warnings);
            }
        }
        Ok(sinks)
    }

    /// Has W&B show the command line of `pid`, less the values of the flags whose names are secret.
    pub fn record_command_line(&mut self, pid: u32, is_secret: fn(&str) -> bool) {
        self.machine.record_command_line(pid, is_secret);
    }

    /// Whether this job is a sweep's trial, and the last run in `output_dir` is not that trial.
    pub fn is_other_sweep_trial(&self, output_dir: &Path) -> bool {
        let Some(trial) = self.wandb.as_ref().and_then(InitArgs::trial) else { return false };
        let Ok(run) = Run::newest(output_dir) else { return false };
        !run.attempts
            .iter()
            .any(|attempt| attempt.start.sinks.wandb.as_ref().and_then(InitArgs::trial) == Some(trial))
    }

    /// The histograms that `WANDB_WATCH` asks for, if the run reports to W&B.
    pub fn watch(&self) -> Option<Watch> {
        self.watch
    }

    pub fn trackio(&self) -> Option<TrackioConfig> {
        self.trackio.clone()
    }

    pub(crate) fn any(&self) -> bool {
        self.wandb.is_some() || self.tensorboard || self.trackio.is_some()
    }

    pub(crate) fn uploads_checkpoints(&self) -> bool {
        self.wandb.as_ref().is_some_and(|target| target.log_model == LogModel::Checkpoint)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watch {
    pub gradients: bool,
    pub parameters: bool,
}

impl Watch {
    pub const BINS: usize = 64;

    /// Whether the logged step `step` gets histograms, given the last step that had them. The first does,
    /// and then, as under transformers, one in every max(100, `logging_steps`) passes; a step is
    /// `accumulation` passes.
    pub fn is_due(step: u64, last: Option<u64>, logging_steps: u64, accumulation: u64) -> bool {
        let period = |step: u64| step * accumulation / logging_steps.max(100);
        last.is_none_or(|last| period(step) > period(last))
    }

    fn new(settings: &WandbSettings, warnings: &mut Vec<String>) -> Option<Self> {
        let text = settings.var("WANDB_WATCH")?;
        let (gradients, parameters) = match text.to_lowercase().as_str() {
            "gradients" => (true, false),
            "parameters" => (false, true),
            "all" => (true, true),
            "false" => return None,
            _ => {
                warnings.push(format!("WANDB_WATCH={text} means false: use gradients, parameters or all"));
                return None;
            }
        };
        Some(Self { gradients, parameters })
    }
}
