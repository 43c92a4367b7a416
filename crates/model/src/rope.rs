//! Rotary frequencies, and the ways that they are scaled for long contexts.
//!
//! Frequencies and angles are fp32, as in transformers: at late positions their rounding is part of the model.

use std::f32::consts::TAU;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use crate::families::config::Config;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    /// Radians per position, for each pair of a head's elements.
    frequencies: Vec<f32>,
    /// Multiplies the cosines and sines.
    amplitude: f32,
}

impl Rope {
    /// Reads transformers 4's `rope_theta` and `rope_scaling`, or transformers 5's `rope_parameters`.
    pub(crate) fn from_config(config: Config, head_dim: usize, max_positions: usize) -> Result<Self> {
        ensure!(head_dim.is_multiple_of(2), "rotary positions need an even head size, not {head_dim}");
        let given =
            ["rope_scaling", "rope_parameters"].into_iter().filter_map(|key| Some((key, config.raw(key)?)));
        let (key, rope) =
            given.into_iter().find(|(_, rope)| **rope != serde_json::json!({})).unwrap_or(("", &Value::Null));
        let flat = rope.as_object().is_some_and(|fields| !fields.values().any(Value::is_object));
        ensure!(
            rope.is_null() || flat,
            "`{key}` must be one set of rotary settings, the same for all layers"
        );
        let rope = Config(rope);
        let share = rope.or("partial_rotary_factor", config.or("partial_rotary_factor", 1.0)?)?;
        ensure!(
            share == 1.0,
            "`partial_rotary_factor` is {share}; only rotating the whole head is implemented"
        );

        let theta = rope.positive("rope_theta", Some(config.or("rope_theta", 10_000.0)?))?;
        let frequency = |pair: usize| 1.0 / (theta as f32).powf((2 * pair) as f32 / head_dim as f32);
        let mut scaled = Self { frequencies: (0..head_dim / 2).map(frequency).collect(), amplitude: 1.0 };
        let original = "original_max_position_embeddings";
        let trained_on = config.size(original, rope.size(original, max_positions)?)? as f64;
        match rope.or("rope_type", rope.or("type", "default".to_owned())?)?.as_str() {
            "default" => {}
            "linear" => scaled.slow_down(rope.positive("factor", None)?, |_, _| 1.0),
            "llama3" => scaled.scale_as_llama3(rope, trained_on as f32)?,
            "yarn" => scaled.scale_as_yarn(rope, theta, trained_on, max_positions as f64)?,
            other => bail!(
                "`{key}` has the type {other:?}, which is not implemented; default, linear, llama3 and yarn are"
            ),
        }
        Ok(scaled)
    }

    /// Divides each frequency by `factor`, to the extent `share(pair, frequency)`, clamped to [0, 1].
    fn slow_down(&mut self, factor: f64, share: impl Fn(usize, f32) -> f32) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let share = share(pair, *frequency).clamp(0.0, 1.0);
            *frequency = share * *frequency / factor as f32 + (1.0 - share) * *frequency;
        }
    }

    /// By the turns that a pair made over the original context: few are slowed, many are kept.
    fn scale_as_llama3(&mut self, rope: Config, trained_on: f32) -> Result<()> {
        let [low, high] =
            [rope.positive("low_freq_factor", None)? as f32, rope.positive("high_freq_factor", None)? as f32];
        ensure!(low <= high, "`low_freq_factor` is above `high_freq_factor`");
        let share =
            |_, frequency: f32| (high - trained_on * frequency / TAU) / (high - low).max(f32::MIN_POSITIVE);
        self.slow_down(rope.positive("factor", None)?, share);
        Ok(())
    }

    /// Ramps between the pairs that made `beta_fast` and `beta_slow` turns, and sharpens attention to match.
    fn scale_as_yarn(&mut self, rope: Config, theta: f64, trained_on: f64, max_positions: f64) -> Result<()> {
        let (factor, dim) =
            (rope.positive("factor", Some(max_positions / trained_on))?, 2.0 * self.frequencies.len() as f64);
        let nonzero = |key| anyhow::Ok(rope.optional::<f64>(key)?.filter(|&value| value != 0.0));
        let pair_making =
            |turns: f64| dim * (trained_on / (turns * std::f64::consts::TAU)).ln() / (2.0 * theta.ln());
        let (mut low, mut high) = (
            pair_making(nonzero("beta_fast")?.unwrap_or(32.0)),
            pair_making(nonzero("beta_slow")?.unwrap_or(1.0)),
        );
        if rope.or("truncate", true)? {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(dim - 1.0));
        let ramp = if low == high { 0.001 } else { high - low };
        self.slow_down(factor, |pair, _| ((pair as f64 - low) / ramp) as f32);

        let gain = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
        let implied = nonzero("mscale")?
            .zip(nonzero("mscale_all_dim")?)
            .map_or(gain(1.0), |(own, all)| gain(own) / gain(all));
        self.amplitude = rope.or("attention_factor", implied)? as f32;
        Ok(())
    }

    /// [positions, head size]: a row's cosines, then its sines.
    pub(crate) fn table(&self, positions: usize) -> Vec<f32> {
        let mut table = Vec::with_capacity(positions * 2 * self.frequencies.len());
        for position in 0..positions {
            for wave in [f32::cos, f32::sin] {
                table.extend(
                    self.frequencies
                        .iter()
                        .map(|frequency| wave(position as f32 * frequency) * self.amplitude),
                );
            }
        }
        table
    }
}
