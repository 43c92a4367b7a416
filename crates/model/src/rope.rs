//! RoPE's frequencies, and the ways that they are scaled for long contexts.
//!
//! Frequencies and angles are fp32, as in transformers: at late positions their rounding is part of the model.

use std::f32::consts::TAU;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::hf_config::HfConfig;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RopeSpec {
    /// The radians by which each pair of a head's elements turns from one position to the next.
    inv_freq: Vec<f32>,
    /// The factor on the cosines and sines.
    attention_factor: f32,
}

impl RopeSpec {
    /// Reads transformers 4's `rope_theta` and `rope_scaling`, or transformers 5's `rope_parameters`.
    pub(crate) fn from_config(
        config: HfConfig,
        head_dim: usize,
        max_positions: usize,
        default_theta: f64,
    ) -> Result<Self> {
        ensure!(head_dim.is_multiple_of(2), "RoPE needs an even head size, not {head_dim}");
        let mut given =
            ["rope_scaling", "rope_parameters"].into_iter().filter_map(|key| Some((key, config.raw(key)?)));
        let (key, rope) = given.find(|(_, rope)| **rope != json!({})).unwrap_or(("", &Value::Null));
        let is_flat = rope.as_object().is_some_and(|fields| !fields.values().any(Value::is_object));
        ensure!(
            rope.is_null() || is_flat,
            "`{key}` must be one set of RoPE parameters, the same for all layers"
        );
        let rope = HfConfig(rope);
        let partial = rope.or("partial_rotary_factor", config.or("partial_rotary_factor", 1.0)?)?;
        ensure!(
            partial == 1.0,
            "`partial_rotary_factor` is {partial}; only rotating the whole head is implemented"
        );

        let theta = rope.positive("rope_theta", Some(config.or("rope_theta", default_theta)?))?;
        let inv_freq = |pair: usize| 1.0 / (theta as f32).powf((2 * pair) as f32 / head_dim as f32);
        let mut spec = Self { inv_freq: (0..head_dim / 2).map(inv_freq).collect(), attention_factor: 1.0 };
        let original = "original_max_position_embeddings";
        let original_positions = config.size(original, rope.size(original, max_positions)?)? as f64;
        match rope.or("rope_type", rope.or("type", "default".to_owned())?)?.as_str() {
            // On text, the axes of multimodal RoPE all have one position.
            "default" | "mrope" => {}
            "linear" => spec.interpolate(rope.positive("factor", None)?, |_, _| 1.0),
            "llama3" => spec.scale_as_llama3(rope, original_positions as f32)?,
            "yarn" => spec.scale_as_yarn(rope, theta, original_positions, max_positions as f64)?,
            other => {
                bail!(
                    "`{key}` has the type {other:?}, which is not implemented; default, linear, llama3 and yarn are"
                )
            }
        }
        Ok(spec)
    }

    /// The number of a head's elements that are rotated.
    pub(crate) fn dim(&self) -> usize {
        2 * self.inv_freq.len()
    }

    /// Returns [positions, dim]. Each row holds its cosines and then its sines.
    pub(crate) fn table(&self, positions: usize) -> Vec<f32> {
        let mut table = Vec::with_capacity(positions * self.dim());
        for position in 0..positions {
            let angles = self.inv_freq.iter().map(|frequency| position as f32 * frequency);
            table.extend(angles.clone().map(|angle| angle.cos() * self.attention_factor));
            table.extend(angles.map(|angle| angle.sin() * self.attention_factor));
        }
        table
    }

    /// Blends each frequency f with f / `factor`, whose weight is `ramp(pair, f)`, clamped to [0, 1].
    fn interpolate(&mut self, factor: f64, ramp: impl Fn(usize, f32) -> f32) {
        for (pair, frequency) in self.inv_freq.iter_mut().enumerate() {
            let weight = ramp(pair, *frequency).clamp(0.0, 1.0);
            *frequency = weight * *frequency / factor as f32 + (1.0 - weight) * *frequency;
        }
    }

    /// Interpolates the pairs that made few rotations over the original context, and keeps those that made many.
    fn scale_as_llama3(&mut self, rope: HfConfig, original_positions: f32) -> Result<()> {
        let low = rope.positive("low_freq_factor", None)? as f32;
        let high = rope.positive("high_freq_factor", None)? as f32;
        ensure!(low <= high, "`low_freq_factor` is above `high_freq_factor`");
        let span = (high - low).max(f32::MIN_POSITIVE);
        let ramp = |_, frequency: f32| (high - original_positions * frequency / TAU) / span;
        self.interpolate(rope.positive("factor", None)?, ramp);
        Ok(())
    }

    /// Ramps between the pairs that made `beta_fast` and `beta_slow` rotations, and sharpens attention to match.
    fn scale_as_yarn(
        &mut self,
        rope: HfConfig,
        theta: f64,
        original_positions: f64,
        max_positions: f64,
    ) -> Result<()> {
        let factor = rope.positive("factor", Some(max_positions / original_positions))?;
        let dim = self.dim() as f64;
        let nonzero = |key| anyhow::Ok(rope.optional::<f64>(key)?.filter(|&value| value != 0.0));
        let pair_with = |rotations: f64| {
            dim * (original_positions / (rotations * std::f64::consts::TAU)).ln() / (2.0 * theta.ln())
        };
        let mut low = pair_with(nonzero("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_with(nonzero("beta_slow")?.unwrap_or(1.0));
        if rope.or("truncate", true)? {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(dim - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        self.interpolate(factor, |pair, _| ((pair as f64 - low) / span) as f32);

        let mscale = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
        let implied = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(own), Some(all_dim)) => mscale(own) / mscale(all_dim),
            _ => mscale(1.0),
        };
        self.attention_factor = rope.or("attention_factor", implied)? as f32;
        Ok(())
    }
}
