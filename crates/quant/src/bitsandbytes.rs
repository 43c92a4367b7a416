//! The codes and scales that bitsandbytes gives a weight on the CPU, bit for bit.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use half::f16;

use crate::torch_sum::torch_sum;
use crate::{BLOCK_4BIT, Codebook, Format, Scale, Scaling};

/// The number of 4-bit blocks whose nested scales share an absmax.
pub const NESTED_BLOCK: usize = 256;
/// This stands in for the absmax of a block of zeros.
const LEAST_ABSMAX: f32 = 1e-38;

/// A way to quantise a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// Blocks run on from one row into the next. With `nested`, their scales are quantised too.
    FourBit { codebook: Codebook, nested: bool },
    /// Each row has a scale.
    Int8,
}

impl Scheme {
    pub const ALL: [Self; 5] = [
        Self::FourBit { codebook: Codebook::Nf4, nested: false },
        Self::FourBit { codebook: Codebook::Nf4, nested: true },
        Self::FourBit { codebook: Codebook::Fp4, nested: false },
        Self::FourBit { codebook: Codebook::Fp4, nested: true },
        Self::Int8,
    ];

    pub fn bits(self) -> usize {
        if self == Self::Int8 { 8 } else { 4 }
    }

    /// Returns the format that holds a matrix of `cols` columns.
    pub fn format(self, cols: usize) -> Format {
        match self {
            Self::FourBit { codebook, nested: true } => Format { codebook, scaling: Scaling::Nested },
            Self::FourBit { codebook, nested: false } => Format::with_float_scales(codebook, BLOCK_4BIT),
            Self::Int8 => Format::for_runs(Codebook::Int8, &[cols]),
        }
    }
}

/// Adapters record these names.
impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self::FourBit { codebook, nested } = *self else { return f.write_str("int8") };
        f.write_str(codebook.name())?;
        f.write_str(if nested { "-nested" } else { "" })
    }
}

impl FromStr for Scheme {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|scheme| scheme.to_string() == name);
        found.with_context(|| format!("{name:?} is no quantisation that this release knows"))
    }
}

/// Returns the largest magnitude. It is NaN if any value is.
#[inline]
pub(crate) fn absmax(values: &[f32]) -> f32 {
    // The bits of magnitudes have their order, and integers vectorise.
    f32::from_bits(values.iter().map(|value| value.abs().to_bits() as i32).fold(0, i32::max) as u32)
}

fn finite_absmax(values: &[f32]) -> Result<f32> {
    let absmax = absmax(values);
    ensure!(absmax.is_finite(), "it holds values that are not finite, or too large to quantise");
    Ok(absmax)
}

/// Returns the scale of each 4-bit block. Only a matrix's last block may be short.
pub fn block_absmax(values: &[f32]) -> Result<Vec<f32>> {
    let least = |block: &[f32]| if block.len() < BLOCK_4BIT { LEAST_ABSMAX } else { 0.0 };
    values.chunks(BLOCK_4BIT).map(|block| Ok(finite_absmax(block)?.max(least(block)))).collect()
}

/// Returns each value's code, given the scales from [`block_absmax`].
pub fn quantize_4bit(codebook: Codebook, values: &[f32], scales: &[f32]) -> Vec<u8> {
    let (sorted, midpoints) = codebook.sorted();
    let midpoints: [f32; 15] = midpoints.try_into().expect("four bits have sixteen values");
    let mut codes = Vec::with_capacity(values.len());
    for (block, &scale) in values.chunks(BLOCK_4BIT).zip(scales) {
        // bitsandbytes multiplies a whole block by the inverse, and divides a short one.
        let (mut scaled, inverse) = ([0.0; BLOCK_4BIT], 1.0 / scale.max(LEAST_ABSMAX));
        if block.len() == BLOCK_4BIT {
            scaled.iter_mut().zip(block).for_each(|(scaled, value)| *scaled = value * inverse);
        } else {
            scaled.iter_mut().zip(block).for_each(|(scaled, value)| *scaled = value / scale);
        }
        let mut ranks = [0_u32; BLOCK_4BIT];
        for (rank, value) in ranks.iter_mut().zip(scaled) {
            *rank = midpoints.iter().map(|&midpoint| u32::from(midpoint < value)).sum();
        }
        codes.extend(ranks[..block.len()].iter().map(|&rank| sorted[rank as usize]));
    }
    codes
}

/// The scales of a matrix's 4-bit blocks, in 8 bits each.
pub struct NestedScales {
    codes: Vec<u8>,
    absmax: Vec<f32>,
    offset: f32,
}

impl NestedScales {
    /// `scales` are those of the whole matrix, since the offset is their mean.
    pub fn new(mut scales: Vec<f32>) -> Self {
        let offset = torch_sum(&scales) / scales.len() as f32;
        scales.iter_mut().for_each(|scale| *scale -= offset);
        let absmax: Vec<f32> = scales.chunks(NESTED_BLOCK).map(absmax).collect();
        let grid = Codebook::Dynamic.grid();
        let code = |(block, scale): (usize, &f32)| match absmax[block / NESTED_BLOCK] {
            0.0 => 0,
            largest => grid.code(scale * (1.0 / largest)),
        };
        Self { codes: scales.iter().enumerate().map(code).collect(), absmax, offset }
    }

    pub fn of_block(&self, block: usize) -> Scale {
        Scale::Nested {
            code: self.codes[block],
            absmax: self.absmax[block / NESTED_BLOCK],
            offset: self.offset,
        }
    }
}

/// Returns the codes of whole rows, and each row's absmax, which the code 127 stands for. The values are rounded to
/// fp16 first, as bitsandbytes' are.
pub fn quantize_int8(values: &[f32], cols: usize) -> Result<(Vec<u8>, Vec<f32>)> {
    let (mut codes, mut scales) = (Vec::with_capacity(values.len()), Vec::new());
    for row in values.chunks(cols) {
        let row: Vec<f32> = row.iter().map(|&value| f16::from_f32(value).to_f32()).collect();
        let absmax = finite_absmax(&row)?;
        let factor = absmax.recip() * 127.0;
        codes.extend(row.iter().map(|value| (value * factor).round_ties_even() as i8 as u8));
        scales.push(absmax);
    }
    Ok((codes, scales))
}
