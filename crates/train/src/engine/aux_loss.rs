//! The gradient of the auxiliary loss, which is defined over a whole step.
//!
//! It depends on how often every expert is chosen in all of the step, and the first backward pass already needs it. So
//! every micro-batch but the first runs forward once more, beforehand, only to be counted.

use anyhow::Result;
use kernels::Tensor;

use super::microbatch::MicroBatch;
use super::{Engine, Mode};

pub(super) enum AuxLoss {
    Off,
    /// It has the routers' statistics of this rank's later micro-batches, and awaits the first's.
    Counting(Vec<Tensor>),
    Known(Tensor),
}

impl AuxLoss {
    pub(super) fn begin<'a>(
        engine: &Engine,
        mode: Mode,
        later: impl Iterator<Item = MicroBatch<'a>>,
    ) -> Result<Self> {
        let model = &engine.model;
        if matches!(mode, Mode::Evaluate) || !model.decoder.spec.has_aux_loss() {
            return Ok(Self::Off);
        }
        let mut counted = Vec::new();
        for micro_batch in later {
            counted.extend(model.route(&model.upload(&micro_batch)?)?.filter(|_| !micro_batch.is_idle()));
        }
        Ok(Self::Counting(counted))
    }

    /// All ranks call this after each forward pass, with its routers' statistics unless the rank is idle. It returns the
    /// gradient for that pass. The first call waits for the device and for the other ranks.
    pub(super) fn gradient(
        &mut self,
        engine: &Engine,
        router_stats: Option<&Tensor>,
    ) -> Result<Option<Tensor>> {
        if let Self::Counting(counted) = self {
            counted.extend(router_stats.cloned());
            let mut load = engine.read_load(counted)?.expect("a model with an auxiliary loss has experts");
            load.sums = engine.world.all_reduce_f64(&load.sums)?;
            let (device, coefficient) =
                (&engine.model.device, engine.model.decoder.spec.router_aux_loss_coef);
            let slopes: Vec<f32> =
                load.aux_loss_gradient().iter().map(|slope| (coefficient * slope) as f32).collect();
            *self = Self::Known(device.floats(&slopes)?);
        }
        Ok(match self {
            Self::Known(gradient) if router_stats.is_some() => Some(gradient.clone()),
            _ => None,
        })
    }
}
