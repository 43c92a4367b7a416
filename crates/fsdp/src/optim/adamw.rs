//! AdamW, as in `torch.optim.AdamW`.

use anyhow::Result;
use kernels::{AdamWScalars, Backend, Storage};

use super::{Optimizer, OptimizerState, Segment, StepSettings};

#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
}

impl Optimizer for AdamW {
    fn states(&self) -> &'static [OptimizerState] {
        &[
            OptimizerState { name: "exp_avg", storage: Storage::Dense },
            OptimizerState { name: "exp_avg_sq", storage: Storage::Dense },
        ]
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
            bf16_copy: segment.compute_copy.as_ref(),
        })
    }
}
