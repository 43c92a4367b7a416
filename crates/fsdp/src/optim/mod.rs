//! Optimizers. Each declares its states, and allocation, checkpoints and the memory plan all walk that list.
//!
//! A new optimizer is a file in this folder that implements [`Optimizer`], with its update as an operation of
//! `kernels`. `choose_optimizer` in `train`'s `plan/mod.rs` makes it from the options.

mod adamw;

pub use adamw::AdamW;
use anyhow::Result;
use kernels::{Backend, Tensor};
use quant::Format;

use crate::ParamInfo;

pub trait Optimizer {
    /// Lists what is kept for each trainable element. Every state starts at zero.
    fn states(&self) -> &'static [OptimizerState];

    /// Whether a trainable parameter's states are held in their [formats](OptimizerState::format), and not in fp32.
    fn quantizes_states(&self, param: &ParamInfo) -> bool;

    /// Clips the gradient and updates the weights, the states and the compute copy of one segment.
    fn update(&self, device: &dyn Backend, settings: StepSettings, segment: Segment) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OptimizerState {
    /// PyTorch's name for it, which is also the stem of its file in a checkpoint.
    pub name: &'static str,
    /// Its format where it is quantised, which must be one of [`quant::moments`].
    pub format: Format,
}

/// What changes from one optimizer step to the next.
#[derive(Clone, Copy, Debug)]
pub struct StepSettings {
    /// The number of updates so far, this one included.
    pub step: u64,
    pub lr: f64,
    /// The factor of gradient clipping, which multiplies every gradient.
    pub clip: f64,
}

/// Consecutive trainable elements of this rank's shard. All tensors are vectors over those elements.
pub struct Segment {
    /// The fp32 master weights.
    pub weights: Tensor,
    pub gradient: Tensor,
    /// The states, in the order of [`Optimizer::states`].
    pub states: Vec<Tensor>,
    pub has_quantized_states: bool,
    /// The weights in the compute dtype, unless that is fp32.
    pub compute_copy: Option<Tensor>,
    /// Whether weight decay applies.
    pub decays: bool,
}
