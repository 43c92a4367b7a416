//! AdamW's moments in 8 bits, with bitsandbytes' blocks, dynamic maps and rounding.

use crate::bitsandbytes::absmax;
use crate::{Codebook, Format, Scale};

pub const BLOCK: usize = 256;
pub const FIRST: Format = Format::with_float_scales(Codebook::Dynamic, BLOCK);
pub const SECOND: Format = Format::with_float_scales(Codebook::UnsignedDynamic, BLOCK);
/// A block with no larger element becomes zeros, so that no decoded value is subnormal.
pub const LEAST_SCALE: f32 = 1e-30;

/// Quantises one block after an update.
#[inline]
pub fn round(format: Format, block: &[f32], stored: &mut [u8]) {
    let (absmax, grid) = (absmax(block), format.codebook.grid());
    let (scale, inverse) = if absmax < LEAST_SCALE { (0.0, 0.0) } else { (absmax, 1.0 / absmax) };
    let (codes, scale_bytes) = stored.split_at_mut(BLOCK);
    codes.iter_mut().zip(block).for_each(|(code, value)| *code = grid.code(value * inverse));
    scale_bytes.copy_from_slice(&scale.to_le_bytes());
}

/// Gives each value its nearest code. Values that were decoded from this format come back as they are, which lets a
/// checkpoint hold those.
pub fn encode(format: Format, values: &[f32], stored: &mut [u8]) {
    let (levels, (_, midpoints)) = (format.codebook.values(), format.codebook.sorted());
    let code = |value: f32, scale: f32| midpoints.partition_point(|&midpoint| midpoint < value / scale);
    for (block, stored) in values.chunks(BLOCK).zip(stored.chunks_mut(format.super_block_bytes())) {
        // The signed map has no -1, so the largest value is the scale times 1 or times the least level, rounded.
        let (largest, least_level) = (absmax(block), Codebook::Dynamic.values()[0]);
        let undone = largest / -least_level;
        let is_exact = |&scale: &f32| block.iter().all(|&value| levels[code(value, scale)] * scale == value);
        let scale = [largest, undone, undone.next_up(), undone.next_down()]
            .into_iter()
            .find(is_exact)
            .unwrap_or(largest);
        let codes: Vec<u8> = block.iter().map(|&value| code(value, scale) as u8).collect();
        format.pack(&codes, |_| Scale::Float(scale), stored);
    }
}
