//! A tensor as readers see it, whether it is stored plain, quantised or in parts.

use std::ops::Range;

use anyhow::{Result, bail};
use quant::Format;
use safetensors::Dtype as ElementType;

use super::file_tensor::FileTensor;
use super::quantized::bitsandbytes::Bitsandbytes;
use super::quantized::fp8::Fp8;
use super::quantized::mxfp4::Mxfp4;
use super::split_over_tensors;

#[derive(Debug)]
pub(super) enum Tensor {
    InFile(FileTensor),
    Fp8(Fp8),
    Mxfp4(Mxfp4),
    Bitsandbytes(Box<Bitsandbytes>),
    /// Tensors of one length, end to end.
    Joined {
        shape: Vec<usize>,
        parts: Vec<Tensor>,
    },
}

impl Tensor {
    pub(super) fn shape(&self) -> &[usize] {
        match self {
            Self::InFile(tensor) => tensor.shape(),
            Self::Fp8(tensor) => tensor.shape(),
            Self::Mxfp4(tensor) => tensor.shape(),
            Self::Bitsandbytes(tensor) => tensor.shape(),
            Self::Joined { shape, .. } => shape,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// A decoded tensor counts as bf16, which is what such models are made from and served in.
    pub(super) fn element_type(&self) -> ElementType {
        match self {
            Self::InFile(tensor) => tensor.element_type(),
            Self::Fp8(_) | Self::Mxfp4(_) | Self::Bitsandbytes(_) => ElementType::BF16,
            Self::Joined { parts, .. } => parts[0].element_type(),
        }
    }

    pub(super) fn is_quantized(&self) -> bool {
        match self {
            Self::InFile(_) => false,
            Self::Fp8(_) | Self::Mxfp4(_) | Self::Bitsandbytes(_) => true,
            Self::Joined { parts, .. } => parts[0].is_quantized(),
        }
    }

    pub(super) fn format(&self, fan_in_fan_out: bool) -> Option<Format> {
        match self {
            Self::InFile(_) => None,
            Self::Fp8(tensor) => (!fan_in_fan_out).then(|| tensor.format()),
            Self::Mxfp4(_) => fan_in_fan_out.then_some(Format::MXFP4),
            Self::Bitsandbytes(tensor) => (tensor.is_transposed() == fan_in_fan_out).then(|| tensor.format()),
            Self::Joined { parts, .. } => {
                let format = parts[0].format(fan_in_fan_out)?;
                let is_shared = parts.iter().all(|part| part.format(fan_in_fan_out) == Some(format));
                format.starting_every(parts[0].len()).filter(|_| is_shared)
            }
        }
    }

    pub(super) fn read_quantized(
        &self,
        format: Format,
        elements: Range<usize>,
        stored: &mut [u8],
    ) -> Result<()> {
        let codes = match self {
            Self::InFile(_) => bail!("it is no longer quantised"),
            Self::Fp8(tensor) => tensor.codes(elements)?,
            Self::Mxfp4(tensor) => tensor.codes(elements)?,
            Self::Bitsandbytes(tensor) => tensor.codes(elements)?,
            Self::Joined { parts, .. } => {
                let mut split = split_over_tensors(parts[0].len(), elements.start, elements.len());
                return split.try_for_each(|(part, start, range)| {
                    let stored = &mut stored[format.bytes(range.start)..format.bytes(range.end)];
                    parts[part].read_quantized(format, start..start + range.len(), stored)
                });
            }
        };
        codes.pack(format, stored);
        Ok(())
    }
}
