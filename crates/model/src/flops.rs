//! The arithmetic that training needs, from which the share of a GPU's peak (MFU) follows.
//!
//! Only GEMMs, attention and the delta rule count. Masked scores, experts that a token does not choose, recomputed
//! blocks and the gradients of frozen weights do not.

use std::collections::HashSet;

use kernels::causal_pairs;

use crate::batch::Batch;
use crate::decoder::Decoder;
use crate::mixers::MixerSpec;
use crate::params::Role;

pub struct Flops {
    per_token: f64,
    per_target: f64,
    /// For each attention, the FLOPs of one query with one key, and its window.
    attentions: Vec<(f64, Option<usize>)>,
}

impl Flops {
    /// Returns the FLOPs of the forward and the backward pass over one sequence.
    pub fn of(&self, tokens: usize, targets: usize) -> f64 {
        let attention =
            self.attentions.iter().map(|&(flops, window)| flops * causal_pairs(tokens, window) as f64);
        self.per_token * tokens as f64 + self.per_target * targets as f64 + attention.sum::<f64>()
    }

    /// Returns the same for a micro-batch, in which what documents share counts once.
    pub fn of_batch(&self, batch: &Batch) -> f64 {
        let of_segments =
            batch.segment_positions().into_iter().map(|span| self.of(span.end, 0) - self.of(span.start, 0));
        of_segments.sum::<f64>() + self.of(0, batch.targets.tokens.len())
    }
}

impl Decoder {
    pub fn flops(&self) -> Flops {
        let lowest = self.lowest_trainable_unit();
        let mut flops = Flops { per_token: 0.0, per_target: 0.0, attentions: Vec::new() };
        let active_share =
            self.spec.experts_and_top_k().map_or(1.0, |(experts, top_k)| top_k as f64 / experts as f64);
        let stacked =
            (0..self.parameters.len()).filter(|&index| self.parameters[index].role == Role::Experts);
        let of_experts: HashSet<usize> = stacked
            .flat_map(|index| {
                self.adapter_of(index).map_or([index; 3], |adapter| [index, adapter.a, adapter.b])
            })
            .collect();
        for (index, parameter) in self.parameters.iter().enumerate() {
            let is_tied_head = self.tied_parameter() == Some(index);
            let is_multiplied = match parameter.role {
                Role::Linear | Role::Router | Role::Experts | Role::Head => true,
                // Of an adapter on the embedding, the large matrix is only looked up.
                Role::Adapter => parameter.unit > 0,
                Role::Embedding | Role::Vector | Role::Other | Role::Buffer | Role::Derived => is_tied_head,
            };
            if !is_multiplied {
                continue;
            }
            let unit = if is_tied_head { self.head_unit() } else { parameter.unit };
            // A weight has a GEMM for the output, one for the input's gradient, and one for its own.
            let gemms = 1 + usize::from(unit >= lowest) + usize::from(parameter.trainable);
            let is_per_target = unit == self.head_unit() || self.on_target_rows.contains(&index);
            let total = if is_per_target { &mut flops.per_target } else { &mut flops.per_token };
            let share = if of_experts.contains(&index) { active_share } else { 1.0 };
            *total += 2.0 * gemms as f64 * share * parameter.elements() as f64;
        }
        for (layer, attention) in self.spec.attentions() {
            let gemms = if layer + 1 >= lowest { 6.0 } else { 2.0 };
            flops.attentions.push((2.0 * gemms * attention.heads.query_size() as f64, attention.window));
        }
        for (layer, mixer) in self.spec.mixers() {
            let MixerSpec::DeltaNet(spec) = mixer else { continue };
            // A token's key reads the state and writes it, and its query reads it.
            let products = if layer + 1 >= lowest { 9.0 } else { 3.0 };
            flops.per_token += 2.0 * products * (spec.heads.key_dim * spec.heads.value_size()) as f64;
        }
        flops
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::{Decoder, LoraSource, ModelSpec};

    #[test]
    fn a_weight_costs_six_flops_a_token_if_it_trains_and_four_if_it_is_frozen() {
        let spec = || ModelSpec::from_config(&json!({"model_type": "llama"})).unwrap();
        // The last MLP runs only on the targets, as the head does.
        let mlp = 3.0 * 4096.0 * 11008.0;
        let (blocks, head) = (32.0 * 4.0 * 4096.0 * 4096.0 + 31.0 * mlp, 32000.0 * 4096.0 + mlp);
        let attention = 12.0 * 32.0 * 4096.0 * (1000.0 * 1001.0 / 2.0);
        let full = Decoder::new(spec()).flops().of(1000, 10);
        assert_eq!(full, 6.0 * (1000.0 * blocks + 10.0 * head) + attention);

        let adapters = 32.0 * 2.0 * 2.0 * 8.0 * 4096.0;
        let lora =
            Decoder::with_lora(spec(), &json!({"r": 8}), LoraSource::Flags).unwrap().flops().of(1000, 10);
        assert_eq!(lora, 4.0 * (1000.0 * blocks + 10.0 * head) + 6.0 * 1000.0 * adapters + attention);
    }
}
