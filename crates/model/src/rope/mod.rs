//! RoPE's frequencies, and the ways that they are scaled for long contexts.
//!
//! Frequencies and angles are fp32, as in transformers: at late positions their rounding is part of the model.

mod parameters;

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
pub(crate) use parameters::{ORIGINAL_POSITIONS, PARTIAL_FACTOR, RopeParameters};

use crate::hf_config::HfConfig;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RopeSpec {
    /// The radians by which each pair of a head's elements turns from one position to the next.
    inv_freq: Vec<f32>,
    /// The factor on the cosines and sines.
    attention_factor: f32,
    /// Under LongRoPE, a sequence of more than this many tokens has these frequencies, at all of its positions.
    long: Option<(usize, Vec<f32>)>,
    /// With this β and this period, the factor is also multiplied by 1 + β ln(1 + ⌊position / period⌋).
    growth: Option<(f32, usize)>,
}

impl RopeSpec {
    /// Returns the RoPE of a family that pairs all of a head's elements.
    pub(crate) fn new(rope: &RopeParameters, head_dim: usize, max_positions: usize) -> Result<Self> {
        let partial = rope.fields().or(PARTIAL_FACTOR, 1.0)?;
        ensure!(
            partial == 1.0 || rope.rope_type()? == "proportional",
            "`{PARTIAL_FACTOR}` is {partial}, but this family rotates the whole head"
        );
        Self::partial(rope, head_dim, max_positions)
    }

    /// Returns the RoPE of a family that rotates only the first `partial_rotary_factor` of a head.
    pub(crate) fn partial(
        parameters: &RopeParameters,
        head_dim: usize,
        max_positions: usize,
    ) -> Result<Self> {
        let (rope, rope_type) = (parameters.fields(), parameters.rope_type()?);
        let partial = rope.positive(PARTIAL_FACTOR, Some(1.0))?;
        ensure!(partial <= 1.0, "`{PARTIAL_FACTOR}` is {partial}; the most is 1");
        let turning = (head_dim as f64 * partial) as usize;
        // Proportional RoPE pairs the whole head, and leaves its last pairs at rest.
        let dim = if rope_type == "proportional" { head_dim } else { turning };
        ensure!(dim > 0 && dim.is_multiple_of(2), "RoPE needs an even head size to rotate, not {dim}");

        let theta = rope.positive("rope_theta", None)?;
        let power = |pair: usize| (theta as f32).powf((2 * pair) as f32 / dim as f32);
        let inv_freq = (0..dim / 2).map(|pair| if pair < turning / 2 { 1.0 / power(pair) } else { 0.0 });
        let mut spec = Self { inv_freq: inv_freq.collect(), attention_factor: 1.0, long: None, growth: None };
        let original = rope.size(ORIGINAL_POSITIONS, max_positions)?;
        match rope_type.as_str() {
            // On text, the axes of multimodal RoPE all have one position.
            "default" | "mrope" => {}
            "linear" => spec.interpolate(rope.positive("factor", None)?, |_, _| 1.0),
            "proportional" => spec.interpolate(rope.positive("factor", Some(1.0))?, |_, _| 1.0),
            "llama3" => spec.scale_as_llama3(rope, original as f32)?,
            "yarn" => spec.scale_as_yarn(rope, theta, original as f64, max_positions as f64)?,
            "longrope" => spec.scale_as_longrope(rope, power, original, max_positions)?,
            other => bail!(
                "`rope_type` is {other:?}, which is not implemented; default, linear, llama3, longrope, proportional \
                 and yarn are"
            ),
        }
        Ok(spec)
    }

    /// Returns the same RoPE with a factor that grows with the position.
    pub(crate) fn growing(self, beta: f32, period: usize) -> Self {
        Self { growth: Some((beta, period)), ..self }
    }

    /// The number of a head's elements that are rotated.
    pub(crate) fn dim(&self) -> usize {
        2 * self.inv_freq.len()
    }

    /// Returns the table's row for position 0 of a sequence of `len` tokens. Those of long sequences follow the others'.
    pub(crate) fn first_row(&self, len: usize) -> usize {
        self.long
            .as_ref()
            .map_or(0, |&(short_context, _)| if len > short_context { short_context } else { 0 })
    }

    /// Counts the rows of the table for sequences of up to `max_length`.
    pub(crate) fn rows(&self, max_length: usize) -> usize {
        self.first_row(max_length) + max_length
    }

    /// Returns [rows, dim]. Each row holds its cosines and then its sines.
    pub(crate) fn table(&self, max_length: usize) -> Vec<f32> {
        let first_long_row = self.first_row(max_length);
        let mut table = Vec::with_capacity(self.rows(max_length) * self.dim());
        for row in 0..self.rows(max_length) {
            let (position, inv_freq) = match &self.long {
                Some((_, long)) if first_long_row > 0 && row >= first_long_row => {
                    (row - first_long_row, long)
                }
                _ => (row, &self.inv_freq),
            };
            let growth =
                self.growth.map_or(0.0, |(beta, period)| beta * ((position / period) as f32).ln_1p());
            let factor = self.attention_factor * (1.0 + growth);
            let angles = inv_freq.iter().map(|frequency| position as f32 * frequency);
            table.extend(angles.clone().map(|angle| angle.cos() * factor));
            table.extend(angles.map(|angle| angle.sin() * factor));
        }
        table
    }

    /// Divides each frequency, which is 1 / `power(pair)`, by its entry in the short list or in the long one.
    fn scale_as_longrope(
        &mut self,
        rope: HfConfig,
        power: impl Fn(usize) -> f32,
        original_positions: usize,
        max_positions: usize,
    ) -> Result<()> {
        let pairs = self.inv_freq.len();
        let divided = |key| {
            let divisors: Vec<f32> =
                rope.optional(key)?.with_context(|| format!("longrope's `{key}` is missing"))?;
            let is_usable = divisors.len() == pairs && divisors.iter().all(|&divisor| divisor > 0.0);
            ensure!(is_usable, "`{key}` must have {pairs} numbers above 0");
            Ok(divisors.iter().enumerate().map(|(pair, divisor)| 1.0 / (divisor * power(pair))).collect())
        };
        (self.inv_freq, self.long) =
            (divided("short_factor")?, Some((original_positions, divided("long_factor")?)));
        ensure!(original_positions > 1, "`{ORIGINAL_POSITIONS}` must be above 1");
        let original = original_positions as f64;
        let factor = rope.positive("factor", Some(max_positions as f64 / original))?;
        self.attention_factor =
            rope.or("attention_factor", (1.0 + factor.max(1.0).ln() / original.ln()).sqrt())? as f32;
        Ok(())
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
