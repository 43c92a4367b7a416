//! Chooses the next token from its logits.

use std::cmp::Ordering;

use anyhow::{Result, ensure};
use kernels::fold_in;

/// Sorting a vocabulary takes long, so its tokens go into this many buckets by their logits, and only one is sorted.
const BUCKETS: usize = 1024;

/// The three settings apply in this order, as in transformers.
#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    /// This divides the logits, and is not negative. At 0 the likeliest token is always taken.
    pub temperature: f64,
    /// Only the k likeliest tokens are kept; 0 keeps all.
    pub top_k: usize,
    /// The fewest of the likeliest tokens that have this probability together are kept. It is above 0, and at most 1.
    pub top_p: f64,
    pub seed: u64,
}

/// No token can be chosen. The pass that made the logits is complete.
#[derive(Debug)]
pub struct LogitsNotFinite;

impl std::fmt::Display for LogitsNotFinite {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(
            "the model's logits are not finite, so its training has diverged; try an earlier checkpoint",
        )
    }
}

impl Sampler {
    /// Always takes the likeliest token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0 };

    /// The draw depends only on the seed and the token's `position`.
    pub(crate) fn choose(&self, logits: &[f32], position: usize) -> Result<u32> {
        ensure!(logits.iter().all(|logit| logit.is_finite()), LogitsNotFinite);
        if self.temperature == 0.0 {
            return Ok(first_largest(logits) as u32);
        }
        let mut candidates: Vec<Candidate> = (0..).zip(logits.iter().copied()).collect();
        if (1..candidates.len()).contains(&self.top_k) {
            candidates.select_nth_unstable_by(self.top_k, by_rank);
            candidates.truncate(self.top_k);
        }
        let ranking = Ranking::new(candidates, self.temperature);
        let kept =
            if self.top_p < 1.0 { ranking.reaching(self.top_p * ranking.total()).1 } else { ranking.total() };
        let draw = (fold_in(self.seed, position as u64) >> 11) as f64 / (1u64 << 53) as f64;
        Ok(ranking.reaching(draw * kept).0)
    }
}

fn first_largest(logits: &[f32]) -> usize {
    let (mut best, mut largest) = (0, f32::NEG_INFINITY);
    for (token, &logit) in logits.iter().enumerate() {
        if logit > largest {
            (best, largest) = (token, logit);
        }
    }
    best
}

/// A token with its logit.
type Candidate = (u32, f32);

/// The likeliest comes first, and in a tie the lower token.
fn by_rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The running sum of the candidates' weights, in the order of their ranks. A weight is exp((logit - largest) / temperature).
struct Ranking {
    candidates: Vec<Candidate>,
    temperature: f64,
    largest: f64,
    /// The buckets in one unit of logits. The first has the largest.
    density: f64,
    /// The running sum at each bucket's end.
    sums: Vec<f64>,
}

impl Ranking {
    fn new(candidates: Vec<Candidate>, temperature: f64) -> Self {
        let logits = candidates.iter().map(|&(_, logit)| logit);
        let largest = f64::from(logits.clone().fold(f32::NEG_INFINITY, f32::max));
        let span = largest - f64::from(logits.fold(f32::INFINITY, f32::min));
        let density = if span > 0.0 { (BUCKETS - 1) as f64 / span } else { 0.0 };
        let ranking = Self { candidates, temperature, largest, density, sums: Vec::new() };
        let mut sums = vec![0.0; BUCKETS];
        for &(_, logit) in &ranking.candidates {
            sums[ranking.bucket(logit)] += ranking.weight(logit);
        }
        for bucket in 1..BUCKETS {
            sums[bucket] += sums[bucket - 1];
        }
        Self { sums, ..ranking }
    }

    fn weight(&self, logit: f32) -> f64 {
        ((f64::from(logit) - self.largest) / self.temperature).exp()
    }

    fn bucket(&self, logit: f32) -> usize {
        ((self.largest - f64::from(logit)) * self.density) as u32 as usize
    }

    fn total(&self) -> f64 {
        self.sums[BUCKETS - 1]
    }

    /// Returns the first token at which the running sum reaches `weight`, and the sum there.
    fn reaching(&self, weight: f64) -> (u32, f64) {
        let bucket = self.sums.partition_point(|&sum| sum < weight.min(self.total()));
        let in_bucket = |&(_, logit): &Candidate| self.bucket(logit) == bucket;
        let mut members = Vec::from_iter(self.candidates.iter().copied().filter(in_bucket));
        members.sort_unstable_by(by_rank);
        let mut reached = (0, if bucket == 0 { 0.0 } else { self.sums[bucket - 1] });
        // If rounding leaves the sum just short, the bucket's last token is the one.
        for (token, logit) in members {
            reached = (token, reached.1 + self.weight(logit));
            if reached.1 >= weight {
                break;
            }
        }
        reached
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
    fn buckets_find_the_token_that_a_whole_sort_does() {
        // Many logits tie, and the lowest lies so far off that the others share a few buckets.
        let logit =
            |token: u32| if token == 7 { -300.0 } else { (fold_in(1, token.into()) % 500) as f32 / 50.0 };
        let mut candidates = Vec::from_iter((0..2000).map(|token| (token, logit(token))));
        let ranking = Ranking::new(candidates.clone(), 2.0);
        candidates.sort_by(by_rank);
        let mut before = 0.0;
        for &(token, logit) in &candidates[..1999] {
            let weight = (f64::from(logit - candidates[0].1) / 2.0).exp();
            assert_eq!(ranking.reaching(before + weight / 2.0).0, token);
            before += weight;
        }
        assert!(PLAIN.choose(&[3.0; 5], 0).unwrap() < 5);
    }

    #[test]
    fn a_tie_goes_to_the_first_token_and_nan_is_an_error() {
        let greedy = Sampler { temperature: 0.0, ..PLAIN };
        assert_eq!(greedy.choose(&[1.0, 2.0, 2.0], 0).unwrap(), 1);
        assert!(greedy.choose(&[1.0, f32::NAN], 0).unwrap_err().to_string().contains("not finite"));
    }
}
