//! Chooses the next token from its logits.

use anyhow::{Result, ensure};
use kernels::fold_in;

/// The three settings apply in this order, as in transformers.
#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    /// This divides the logits. At 0 the likeliest token is always taken.
    pub temperature: f64,
    /// Only the k likeliest tokens are kept; 0 keeps all.
    pub top_k: usize,
    /// The fewest of the likeliest tokens that have this probability together are kept.
    pub top_p: f64,
    pub seed: u64,
}

impl Sampler {
    pub(crate) fn check(&self) -> Result<()> {
        ensure!((0.0..f64::INFINITY).contains(&self.temperature), "--temperature must be 0 or more");
        ensure!(self.top_p > 0.0 && self.top_p <= 1.0, "--top_p must be above 0 and at most 1");
        Ok(())
    }

    /// The draw depends only on the seed and the token's `position`.
    pub(crate) fn choose(&self, logits: &[f32], position: usize) -> Result<u32> {
        ensure!(
            logits.iter().all(|logit| logit.is_finite()),
            "the model's logits are not finite, so its training has diverged; try an earlier checkpoint"
        );
        let mut ranked: Vec<(u32, f64)> = (0..).zip(logits.iter().copied().map(f64::from)).collect();
        let by_rank = |a: &(u32, f64), b: &(u32, f64)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let kept = if self.temperature == 0.0 { 1 } else { self.top_k };
        if (1..ranked.len()).contains(&kept) {
            ranked.select_nth_unstable_by(kept, by_rank);
            ranked.truncate(kept);
        }
        ranked.sort_unstable_by(by_rank);
        if let [(token, _)] = ranked[..] {
            return Ok(token);
        }
        let mut total = 0.0;
        let add = |&(_, logit): &(u32, f64)| {
            total += ((logit - ranked[0].1) / self.temperature).exp();
            total
        };
        let running: Vec<f64> = ranked.iter().map(add).collect();
        let reaching = |weight: f64| running.partition_point(|&sum| sum < weight);
        let draw = (fold_in(self.seed, position as u64) >> 11) as f64 / (1u64 << 53) as f64;
        Ok(ranked[reaching(draw * running[reaching(self.top_p * total)])].0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampler = Sampler { temperature: 1.0, top_k: 0, top_p: 1.0, seed: 7 };

    #[test]
    fn tokens_come_as_often_as_the_settings_say() {
        const DRAWS: usize = 20_000;
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        for (sampler, weights) in [
            (PLAIN, [1.0, 4.0, 2.0, 3.0]),
            (Sampler { temperature: 0.5, ..PLAIN }, [1.0, 16.0, 4.0, 9.0]),
            (Sampler { temperature: 0.0, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]),
            (Sampler { top_k: 3, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]),
            (Sampler { top_k: 9, top_p: 0.5, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]),
            // Of the two that are left, the first has 4/7.
            (Sampler { top_k: 2, top_p: 0.5, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]),
        ] {
            let mut counts = [0; 4];
            (0..DRAWS).for_each(|draw| counts[sampler.choose(&logits, draw).unwrap() as usize] += 1);
            for (count, weight) in counts.into_iter().zip(weights) {
                let (got, want) = (f64::from(count) / DRAWS as f64, weight / weights.iter().sum::<f64>());
                assert!(
                    (got - want).abs() < 0.012 && (got == 0.0) == (want == 0.0),
                    "{sampler:?}: {counts:?}"
                );
            }
        }
    }

    #[test]
    fn a_tie_goes_to_the_first_token_and_nan_is_an_error() {
        let greedy = Sampler { temperature: 0.0, ..PLAIN };
        assert_eq!(greedy.choose(&[1.0, 2.0, 2.0], 0).unwrap(), 1);
        assert!(greedy.choose(&[1.0, f32::NAN], 0).unwrap_err().to_string().contains("not finite"));
    }
}
