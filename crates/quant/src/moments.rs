//! AdamW's moments in 8 bits, with bitsandbytes' blocks and dynamic maps.
//!
//! A block's scale is its element of the largest magnitude, with its sign, since the maps have 1 but not -1. So the
//! decoded values tell the scale, and a checkpoint can hold those.

use crate::bitsandbytes::absmax;
use crate::{Codebook, Format, Scale};

pub const BLOCK: usize = 256;
pub const FIRST: Format = Format::with_float_scales(Codebook::Dynamic, BLOCK);
pub const SECOND: Format = Format::with_float_scales(Codebook::UnsignedDynamic, BLOCK);
/// A block with no larger element becomes zeros, so that no decoded value is subnormal.
pub const LEAST_SCALE: f32 = 1e-30;

/// Returns the block's scale, and its inverse.
#[inline]
fn scale_of(block: &[f32]) -> (f32, f32) {
    let absmax = absmax(block);
    if absmax < LEAST_SCALE {
        return (0.0, 0.0);
    }
    // A fold, unlike `any`, vectorises.
    let is_positive = block.iter().fold(false, |found, &value| found | (value == absmax));
    let scale = if is_positive { absmax } else { -absmax };
    (scale, 1.0 / scale)
}

/// Quantises one block after an update.
#[inline]
pub fn round(format: Format, block: &[f32], stored: &mut [u8]) {
    let ((scale, inverse), grid) = (scale_of(block), format.codebook.grid());
    let (codes, scale_bytes) = stored.split_at_mut(BLOCK);
    codes.iter_mut().zip(block).for_each(|(code, value)| *code = grid.code(value * inverse));
    scale_bytes.copy_from_slice(&scale.to_le_bytes());
}

/// Gives each value its nearest code. Values that were decoded from this format come back as they are.
pub fn encode(format: Format, values: &[f32], stored: &mut [u8]) {
    let (_, midpoints) = format.codebook.sorted();
    let scales: Vec<_> = values.chunks(BLOCK).map(scale_of).collect();
    let code = |(index, value): (usize, &f32)| {
        let (_, inverse) = scales[index / BLOCK];
        midpoints.partition_point(|&midpoint| midpoint < value * inverse) as u8
    };
    let codes: Vec<u8> = values.iter().enumerate().map(code).collect();
    format.pack(&codes, |first| Scale::Float(scales[first / BLOCK].0), stored);
}
