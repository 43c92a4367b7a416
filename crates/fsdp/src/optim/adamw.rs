//! AdamW, as in `torch.optim.AdamW`, or with bitsandbytes' 8-bit moments.

use anyhow::Result;
use kernels::{AdamWScalars, Backend};
use quant::moments;

use super::{Optimizer, OptimizerState, Segment, StepSettings};
use crate::ParamInfo;

/// As in bitsandbytes, a parameter with fewer elements keeps fp32 moments.
const MIN_8BIT_ELEMENTS: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
    pub is_8bit: bool,
}

impl Optimizer for AdamW {
    fn states(&self) -> &'static [OptimizerState] {
        &[
            OptimizerState { name: "exp_avg", format: moments::FIRST },
            OptimizerState { name: "exp_avg_sq", format: moments::SECOND },
        ]
    }

    /// As in transformers, an embedding keeps fp32 moments, since rare tokens' would be rounded away. Experts are sharded
    /// in groups, so each must start a block.
    fn quantizes_states(&self, param: &ParamInfo) -> bool {
        let is_embedding = param.table.is_some() && param.unit == 0;
        let fills_blocks =
            param.experts.is_none_or(|experts| (param.len / experts).is_multiple_of(moments::BLOCK));
        self.is_8bit && param.len >= MIN_8BIT_ELEMENTS && !is_embedding && fills_blocks
    }

    fn update(&self, device: &dyn Backend, settings: StepSettings, segment: Segment) -> Result<()> {
        let StepSettings { step, lr, clip } = settings;
        let bias_correction = |beta: f64| 1.0 - beta.powf(step as f64);
        let scalars = AdamWScalars {
            clip: clip as f32,
            one_minus_beta1: (1.0 - self.beta1) as f32,
            one_minus_beta2: (1.0 - self.beta2) as f32,
            decay: if segment.decays { (1.0 - lr * self.weight_decay) as f32 } else { 1.0 },
            step_size: (lr / bias_correction(self.beta1)) as f32,
            variance_correction: bias_correction(self.beta2).sqrt().recip() as f32,
            epsilon: self.epsilon as f32,
        };
        device.run(kernels::AdamW {
            scalars,
            gradient: &segment.gradient,
            weights: &segment.weights,
            exp_avg: &segment.states[0],
            exp_avg_sq: &segment.states[1],
            is_8bit: segment.has_quantized_states,
            bf16_copy: segment.compute_copy.as_ref(),
        })
    }
}
