//! A linear layer's weight as an operand of GEMMs, however it is stored.

use anyhow::Result;
use kernels::{Matmul, Tensor};
use quant::Format;

use crate::context::Context;
use crate::params::ParamRef;

pub(crate) struct Weight {
    /// A matrix, or with a `format` the vector that holds one.
    pub(crate) tensor: Tensor,
    pub(crate) format: Option<Format>,
    /// Whether that matrix is [in, out]. A quantised one never is.
    pub(crate) fan_in_fan_out: bool,
    elements: usize,
}

impl Weight {
    /// `fan_in_fan_out` is that of the parameter's own shape.
    pub(crate) fn of(cx: Context, param: ParamRef, fan_in_fan_out: bool) -> Result<Self> {
        let Some(format) = cx.runtime.formats[param.index] else {
            return Ok(Self::dense(cx.weight(param)?, fan_in_fan_out));
        };
        let (tensor, elements) = (cx.stored(param).clone(), param.rows * param.cols);
        Ok(Self { tensor, format: Some(format), fan_in_fan_out: false, elements })
    }

    pub(crate) fn dense(tensor: Tensor, fan_in_fan_out: bool) -> Self {
        Self { elements: tensor.len(), tensor, format: None, fan_in_fan_out }
    }

    /// y = x Wᵀ
    pub(crate) fn forward<'a>(&'a self, x: &'a Tensor, y: &'a Tensor) -> Matmul<'a> {
        Matmul { transpose_b: !self.fan_in_fan_out, b_format: self.format, ..Matmul::new(x, &self.tensor, y) }
    }

    /// d_x = d_y W
    pub(crate) fn backward<'a>(&'a self, d_y: &'a Tensor, d_x: &'a Tensor) -> Matmul<'a> {
        Matmul {
            transpose_b: self.fan_in_fan_out,
            b_format: self.format,
            ..Matmul::new(d_y, &self.tensor, d_x)
        }
    }

    /// Returns one weight with the outputs of both, if they lie end to end with no padding between them.
    pub(crate) fn joined(&self, next: &Self) -> Option<Self> {
        let is_padded =
            self.format.is_some_and(|format| !self.elements.is_multiple_of(format.super_block_len()));
        if self.fan_in_fan_out || next.fan_in_fan_out || self.format != next.format || is_padded {
            return None;
        }
        let flat = |weight: &Self| weight.tensor.reshape(1, weight.tensor.len());
        let mut tensor = flat(self).joined(&flat(next))?;
        if self.format.is_none() {
            tensor = tensor.reshape(self.tensor.rows() + next.tensor.rows(), self.tensor.cols());
        }
        Some(Self { tensor, elements: self.elements + next.elements, ..*self })
    }
}
