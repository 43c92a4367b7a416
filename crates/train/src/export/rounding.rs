//! How much of an update a 16-bit export loses. bf16 has 8 significant bits, so a change of under about 0.3% of a
//! weight may vanish.

use anyhow::Result;
use comm::Collectives;
use fsdp::State;
use hub::Dtype;

use crate::distributed::consensus::share_failure;
use crate::engine::Engine;
use crate::weights::identity::{BaseIdentity, WeightsHash};

/// If rounding loses more than this share of the update, the fp32 weights are worth keeping.
const LARGE_LOSS: f64 = 0.1;

/// Sums over the weights w, which began as w₀.
#[derive(Clone, Copy, Debug)]
pub struct Rounding {
    dtype: Dtype,
    /// Σ (w − w₀)²
    update: f64,
    /// Σ (round(w) − w)²
    error: f64,
    /// The number of weights with w ≠ w₀.
    changed: f64,
    /// The number of those with round(w) = round(w₀).
    reverted: f64,
}

impl Rounding {
    pub fn new(dtype: Dtype) -> Self {
        Self { dtype, update: 0.0, error: 0.0, changed: 0.0, reverted: 0.0 }
    }

    pub fn add(&mut self, before: &[f32], after: &[f32]) {
        for (&before, &after) in before.iter().zip(after).filter(|(before, after)| before != after) {
            let rounded = self.dtype.round(after);
            self.update += f64::from(after - before).powi(2);
            self.error += f64::from(rounded - after).powi(2);
            self.changed += 1.0;
            self.reverted += f64::from(rounded == self.dtype.round(before));
        }
    }

    /// All ranks call this. It reads the starting weights again, and gives `None` if they are no longer the `base`'s.
    pub(crate) fn measure(engine: &Engine, dtype: Dtype, base: &BaseIdentity) -> Result<Option<Self>> {
        let (decoder, world) = (&engine.model.decoder, engine.world);
        let (mut rounding, mut hash, mut before) = (Self::new(dtype), WeightsHash::default(), Vec::new());
        let is_trained = |parameter: usize| decoder.parameters[parameter].trainable;
        // The base's hash covers its buffers and frozen parameters too.
        let is_read = |parameter: usize| is_trained(parameter) || decoder.adapter_config.is_none();
        let read = engine.model.params.save(State::Weights, is_read, |parameter, first, after| {
            before.resize(after.len(), 0.0);
            engine.initial_weights.read(parameter, first, &mut before, &mut hash)?;
            if is_trained(parameter) {
                rounding.add(&before, after);
            }
            Ok(())
        });
        let is_read = share_failure(world, read)?.is_ok();
        let (rounding, hash) = (rounding.sum(world)?, hash.sum(world)?.to_string());
        // Under LoRA only a part of the base has been read.
        let recorded = base.weights_hash.as_ref().filter(|_| decoder.adapter_config.is_none());
        Ok((is_read && recorded.is_none_or(|recorded| *recorded == hash)).then_some(rounding))
    }

    fn sum(self, world: &dyn Collectives) -> Result<Self> {
        let sums = world.all_reduce_f64(&[self.update, self.error, self.changed, self.reverted])?;
        Ok(Self { update: sums[0], error: sums[1], changed: sums[2], reverted: sums[3], ..self })
    }

    /// ‖round(w) − w‖ / ‖w − w₀‖
    fn share_lost(&self) -> f64 {
        if self.update > 0.0 { (self.error / self.update).sqrt() } else { 0.0 }
    }

    pub fn is_large(&self) -> bool {
        self.share_lost() > LARGE_LOSS
    }
}

impl std::fmt::Display for Rounding {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "{} rounds away {:.1}% of the update, and leaves {:.1}% of the trained weights unchanged",
            self.dtype.name(),
            100.0 * self.share_lost(),
            100.0 * self.reverted / self.changed.max(1.0)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loss_is_measured_against_the_update() {
        // Above 1, bf16 has steps of 1/128. The first change is lost, the second is kept, and the third is none.
        let mut rounding = Rounding::new(Dtype::Bf16);
        rounding.add(&[1.0, 1.0, 1.0], &[1.0 + 3.0 / 1024.0, 1.0 - 4.0 / 1024.0, 1.0]);
        let said =
            "bfloat16 rounds away 60.0% of the update, and leaves 50.0% of the trained weights unchanged";
        assert_eq!((rounding.to_string().as_str(), rounding.is_large()), (said, true));
        rounding.add(&[0.0], &[0.5]);
        assert!(!rounding.is_large() && !Rounding::new(Dtype::F16).is_large());
    }
}
