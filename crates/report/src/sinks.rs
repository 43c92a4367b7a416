//! Where a run is reported to, as `--report_to` and the environment ask.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

/// The sinks of one run; by default none. It holds no secret, and is recorded in the start event.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sinks {
    pub(crate) wandb: bool,
    pub(crate) tensorboard: bool,
    #[serde(skip)]
    watch: Option<Watch>,
}

impl Sinks {
    /// Checks the names given to `--report_to` and, if W&B is among them, its settings.
    pub fn new(report_to: &[String]) -> Result<Self> {
        let mut sinks = Self::default();
        for name in report_to {
            match name.as_str() {
                "wandb" => sinks.wandb = true,
                "tensorboard" => sinks.tensorboard = true,
                "none" => {}
                _ => bail!("--report_to {name} is not supported: use wandb, tensorboard, both, or none"),
            }
        }
        if sinks.wandb {
            sinks.watch = Watch::parse(&std::env::var("WANDB_WATCH").unwrap_or_default())?;
        }
        Ok(sinks)
    }

    /// The histograms that `WANDB_WATCH` asks for, if the run reports to W&B.
    pub fn watch(&self) -> Option<Watch> {
        self.watch
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watch {
    pub gradients: bool,
    pub parameters: bool,
}

impl Watch {
    pub const BINS: usize = 64;

    /// Whether the logged step `step` gets histograms, given the last step that had them. The first does,
    /// and then, as under transformers, one in every max(100, `logging_steps`) passes; a step is
    /// `accumulation` passes.
    pub fn due(step: u64, last: Option<u64>, logging_steps: u64, accumulation: u64) -> bool {
        let period = |step: u64| step * accumulation / logging_steps.max(100);
        last.is_none_or(|last| period(step) > period(last))
    }

    fn parse(text: &str) -> Result<Option<Self>> {
        let (gradients, parameters) = match text.to_lowercase().as_str() {
            "" | "false" => return Ok(None),
            "gradients" => (true, false),
            "parameters" => (false, true),
            "all" => (true, true),
            _ => bail!("WANDB_WATCH={text} is not known: use gradients, parameters, all or false"),
        };
        Ok(Some(Self { gradients, parameters }))
    }
}
