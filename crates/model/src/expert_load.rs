//! How tokens are spread over the experts, and the auxiliary loss that evens that out.
//!
//! With N the tokens times the layers that have experts, the loss is E · Σₑ (choicesₑ / N) · (Σ probabilityₑ / N), as in
//! transformers. An even router gives it the value top_k.

use crate::spec::ModelSpec;

/// Sums over some tokens.
#[derive(Clone, Debug)]
pub struct ExpertLoad {
    experts: usize,
    top_k: usize,
    /// The layers that have experts.
    layers: Vec<usize>,
    /// Each expert's probability over all those layers, and then how often each layer chose each of its experts. The sums
    /// of several ranks may be added element by element.
    pub sums: Vec<f64>,
}

impl ExpertLoad {
    /// Returns the load of no tokens, or `None` if the model has no experts.
    pub fn new(spec: &ModelSpec) -> Option<Self> {
        let (experts, top_k) = spec.experts_and_top_k()?;
        let layers: Vec<usize> = spec.moes().map(|(layer, _)| layer).collect();
        Some(Self { experts, top_k, sums: vec![0.0; (1 + layers.len()) * experts], layers })
    }

    /// Adds a micro-batch, given the values of its [`router_stats`](crate::Activations::router_stats).
    pub fn add(&mut self, stats: &[f32]) {
        let (probabilities, counts) = self.sums.split_at_mut(self.experts);
        for (layer, counts) in self.layers.iter().zip(counts.chunks_mut(self.experts)) {
            let row = &stats[layer * 2 * self.experts..][..2 * self.experts];
            for expert in 0..self.experts {
                counts[expert] += f64::from(row[expert]);
                probabilities[expert] += f64::from(row[self.experts + expert]);
            }
        }
    }

    /// Adds the load of other tokens.
    pub fn merge(&mut self, other: &Self) {
        self.sums.iter_mut().zip(&other.sums).for_each(|(sum, more)| *sum += more);
    }

    fn counts(&self) -> &[f64] {
        &self.sums[self.experts..]
    }

    /// Returns the loss's derivative with respect to any token's probability of each expert, in any layer.
    pub fn aux_loss_gradient(&self) -> Vec<f64> {
        let rows = (self.counts().iter().sum::<f64>() / self.top_k as f64).max(1.0);
        let choices = |expert| self.counts()[expert..].iter().step_by(self.experts).sum::<f64>();
        (0..self.experts).map(|expert| self.experts as f64 * choices(expert) / (rows * rows)).collect()
    }

    pub fn aux_loss(&self) -> f64 {
        self.aux_loss_gradient().iter().zip(&self.sums).map(|(slope, probability)| slope * probability).sum()
    }

    /// Returns each layer's busiest expert's tokens over the even share, averaged over the layers. It runs from 1 to
    /// experts / top_k, where every token chooses that expert.
    pub fn max_load(&self) -> f64 {
        let of_layer = |counts: &[f64]| {
            counts.iter().copied().fold(0.0, f64::max) * self.experts as f64
                / counts.iter().sum::<f64>().max(1.0)
        };
        self.counts().chunks(self.experts).map(of_layer).sum::<f64>() / self.layers.len() as f64
    }

    /// Returns the share of all layers' experts that no token chose.
    pub fn idle_share(&self) -> f64 {
        self.counts().iter().filter(|&&count| count == 0.0).count() as f64 / self.counts().len() as f64
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_collapse_shows_in_the_loss_and_in_the_load() {
        let config = json!({
            "model_type": "qwen3_moe", "num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 4,
            "num_experts_per_tok": 2,
        });
        let figures = |layer: [f32; 8]| {
            let mut load = ExpertLoad::new(&ModelSpec::from_config(&config).unwrap()).unwrap();
            load.add(&[layer, [0.0; 8], layer].concat());
            [load.aux_loss(), load.max_load(), load.idle_share()]
        };
        assert_eq!(figures([4.0, 4.0, 4.0, 4.0, 2.0, 2.0, 2.0, 2.0]), [2.0, 1.0, 0.0]);
        assert_eq!(figures([8.0, 8.0, 0.0, 0.0, 5.0, 3.0, 0.0, 0.0]), [4.0, 2.0, 0.5]);
        assert_eq!(figures([0.0; 8]), [0.0, 0.0, 1.0]);
    }
}
