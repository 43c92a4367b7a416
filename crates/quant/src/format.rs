//! How quantised elements lie in memory.
//!
//! The elements of a block share a scale. A super-block is one or more blocks: all of their codes, and then all that
//! gives their scales. It needs nothing outside itself, so a tensor can be cut into shards between any two.
//! Of two 4-bit codes in a byte, the first has the low bits.

use crate::Codebook;

/// The elements of one of bitsandbytes' 4-bit blocks.
pub const BLOCK_4BIT: usize = 64;
const MX_BLOCK: usize = 32;
/// At this many blocks, the two floats of a nested super-block add 0.016 bits to a weight.
const NESTED_BLOCKS: usize = 64;
/// Longer blocks would save little, and cost more padding.
const MAX_BLOCK: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Format {
    pub codebook: Codebook,
    pub scaling: Scaling,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scaling {
    /// One block, whose length is a power of two, and its fp32 scale.
    Float { block_len: usize },
    /// Four blocks of 32, and a [`Scale::Exponent`] for each.
    Exponent,
    /// 64 blocks of 64. Each has the code of a [`Scale::Nested`], and then come their one `absmax` and `offset`.
    Nested,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scale {
    Float(f32),
    /// 2^(byte - 127)
    Exponent(u8),
    /// dynamic map[code] · absmax + offset
    Nested {
        code: u8,
        absmax: f32,
        offset: f32,
    },
}

/// Returns 2^(byte - 127), which is how MXFP4 and some FP8 checkpoints store a scale.
#[inline]
pub fn power_of_two(byte: u8) -> f32 {
    f32::from_bits(if byte == 0 { 1 << 22 } else { u32::from(byte) << 23 })
}

impl Scale {
    /// Returns the scale of a row of int8 codes, of which 127 stands for `absmax`.
    pub fn of_int8(absmax: f32) -> Self {
        Self::Float(absmax / 127.0)
    }

    #[inline]
    pub fn value(self) -> f32 {
        match self {
            Self::Float(scale) => scale,
            Self::Exponent(byte) => power_of_two(byte),
            Self::Nested { code, absmax, offset } => {
                Codebook::Dynamic.values()[usize::from(code)] * absmax + offset
            }
        }
    }
}

impl Format {
    pub const MXFP4: Self = Self { codebook: Codebook::E2m1, scaling: Scaling::Exponent };

    pub const fn with_float_scales(codebook: Codebook, block_len: usize) -> Self {
        Self { codebook, scaling: Scaling::Float { block_len } }
    }

    /// Returns a format for 8-bit codes whose scale can change after every multiple of any of `runs` elements.
    pub fn for_runs(codebook: Codebook, runs: &[usize]) -> Self {
        let block_len = 1 << runs.iter().fold(MAX_BLOCK, |all, run| all | run).trailing_zeros();
        Self::with_float_scales(codebook, block_len)
    }

    /// Whether a super-block is whole 32-bit words, as a device needs it to be.
    pub fn is_in_words(self) -> bool {
        self.super_block_bytes().is_multiple_of(4)
    }

    /// Returns a format for the same values that has a super-block start at every multiple of `len`, if there is one.
    pub fn starting_every(self, len: usize) -> Option<Self> {
        let one_block = Self::with_float_scales(self.codebook, self.block_len());
        [self, one_block].into_iter().find(|format| len.is_multiple_of(format.super_block_len()))
    }

    #[inline]
    pub const fn block_len(self) -> usize {
        match self.scaling {
            Scaling::Float { block_len } => block_len,
            Scaling::Exponent => MX_BLOCK,
            Scaling::Nested => BLOCK_4BIT,
        }
    }

    /// This is a power of two.
    #[inline]
    pub const fn super_block_len(self) -> usize {
        match self.scaling {
            Scaling::Float { block_len } => block_len,
            Scaling::Exponent => 4 * MX_BLOCK,
            Scaling::Nested => NESTED_BLOCKS * BLOCK_4BIT,
        }
    }

    #[inline]
    pub const fn code_bytes(self) -> usize {
        self.super_block_len() * self.codebook.bits() / 8
    }

    #[inline]
    pub const fn super_block_bytes(self) -> usize {
        self.code_bytes() + if matches!(self.scaling, Scaling::Nested) { NESTED_BLOCKS + 8 } else { 4 }
    }

    /// Returns the bytes of `len` elements, with the padding of the last super-block.
    pub const fn bytes(self, len: usize) -> usize {
        len.div_ceil(self.super_block_len()) * self.super_block_bytes()
    }

    /// Returns the super-block that holds an element, and the element's index in it.
    #[inline(always)]
    pub fn locate(self, stored: &[u8], element: usize) -> (&[u8], usize) {
        let (len, bytes) = (self.super_block_len(), self.super_block_bytes());
        (&stored[(element >> len.trailing_zeros()) * bytes..][..bytes], element & (len - 1))
    }

    /// Returns the scale of the element with this `index` in a super-block.
    #[inline(always)]
    pub fn scale(self, super_block: &[u8], index: usize) -> Scale {
        let scales = &super_block[self.code_bytes()..];
        let float = |at: usize| f32::from_le_bytes(scales[at..at + 4].try_into().expect("it has four bytes"));
        match self.scaling {
            Scaling::Float { .. } => Scale::Float(float(0)),
            Scaling::Exponent => Scale::Exponent(scales[index / MX_BLOCK]),
            Scaling::Nested => Scale::Nested {
                code: scales[index / BLOCK_4BIT],
                absmax: float(NESTED_BLOCKS),
                offset: float(NESTED_BLOCKS + 4),
            },
        }
    }

    #[inline(always)]
    pub fn code(self, super_block: &[u8], index: usize) -> u8 {
        if self.codebook.bits() == 8 {
            super_block[index]
        } else {
            super_block[index / 2] >> (index % 2 * 4) & 15
        }
    }

    /// Fills `out` with the values of the elements from `first` on.
    #[inline]
    pub fn decode(self, stored: &[u8], mut first: usize, mut out: &mut [f32]) {
        let (values, block_len) = (self.codebook.values(), self.block_len());
        while !out.is_empty() {
            let (super_block, start) = self.locate(stored, first);
            let (in_block, rest) = out.split_at_mut(out.len().min(block_len - (start & (block_len - 1))));
            let scale = self.scale(super_block, start).value();
            if let Ok(values) = <&[f32; 256]>::try_from(values) {
                for (value, &code) in in_block.iter_mut().zip(&super_block[start..]) {
                    *value = values[usize::from(code)] * scale;
                }
            } else {
                for (value, index) in in_block.iter_mut().zip(start..) {
                    *value = values[usize::from(self.code(super_block, index))] * scale;
                }
            }
            (first, out) = (first + in_block.len(), rest);
        }
    }

    /// Writes the super-blocks of `codes`, which have a byte each. `scale_at` takes the index of a block's first code.
    /// Any scale can be stored as a float, but the other formats take only their own kind.
    pub fn pack(self, codes: &[u8], scale_at: impl Fn(usize) -> Scale, stored: &mut [u8]) {
        assert_eq!(stored.len(), self.bytes(codes.len()));
        stored.fill(0);
        let (len, block_len) = (self.super_block_len(), self.block_len());
        let super_blocks = stored.chunks_exact_mut(self.super_block_bytes()).zip(codes.chunks(len));
        for ((super_block, codes), first) in super_blocks.zip((0..).step_by(len)) {
            let (packed, scales) = super_block.split_at_mut(self.code_bytes());
            if self.codebook.bits() == 8 {
                packed[..codes.len()].copy_from_slice(codes);
            } else {
                let (pairs, odd) = codes.as_chunks();
                packed.iter_mut().zip(pairs).for_each(|(byte, [low, high])| *byte = low | high << 4);
                packed[pairs.len()..][..odd.len()].copy_from_slice(odd);
            }
            for block in 0..codes.len().div_ceil(block_len) {
                match (self.scaling, scale_at(first + block * block_len)) {
                    (Scaling::Float { .. }, scale) => scales.copy_from_slice(&scale.value().to_le_bytes()),
                    (Scaling::Exponent, Scale::Exponent(byte)) => scales[block] = byte,
                    (Scaling::Nested, Scale::Nested { code, absmax, offset }) => {
                        scales[block] = code;
                        scales[NESTED_BLOCKS..]
                            .copy_from_slice([absmax, offset].map(f32::to_le_bytes).as_flattened());
                    }
                    (_, scale) => panic!("{self:?} cannot hold {scale:?}"),
                }
            }
        }
    }
}
