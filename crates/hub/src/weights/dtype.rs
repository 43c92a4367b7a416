//! The floating-point types that weights are stored in.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// How a weight is stored in a file. In memory it is always `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dtype {
    F32,
    F16,
    Bf16,
}

impl Dtype {
    pub(crate) const ALL: [Self; 3] = [Self::F16, Self::Bf16, Self::F32];

    pub(crate) fn element_type(self) -> safetensors::Dtype {
        match self {
            Self::F32 => safetensors::Dtype::F32,
            Self::F16 => safetensors::Dtype::F16,
            Self::Bf16 => safetensors::Dtype::BF16,
        }
    }

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// The value as a file of this type holds it.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::Bf16 => bf16::from_f32(value).to_f32(),
        }
    }

    /// PyTorch's name, as `config.json` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::F16 => "float16",
            Self::Bf16 => "bfloat16",
        }
    }
}

/// The number of elements converted at a time between `f32` and a 16-bit type. They fit in the CPU cache.
pub(crate) const CHUNK: usize = 1 << 17;

const _: () =
    assert!(cfg!(target_endian = "little"), "weight files are read and written as they lie in memory");
