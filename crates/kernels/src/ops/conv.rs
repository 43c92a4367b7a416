//! A short causal convolution over each channel by itself (depthwise), which starts afresh at each sequence.

use anyhow::Result;

use super::activation::value_and_slope;
use super::support::check;
use super::support::scalar::{fill, fill_gradient, get, get_or, index, sum};
use super::{Case, Fixture, Operation};
use crate::{Activation, Dtype, Gradient, Tensor};

/// A GPU thread keeps this many tokens of a convolution's window in registers.
pub const MAX_CONV_WIDTH: usize = 8;

/// `out[t] = activation(bias + Σ weight[:, width - 1 - back] · x[t - back])`, over the tokens of t's sequence.
#[derive(Clone, Copy)]
pub struct CausalConv<'a> {
    pub params: ConvParams<'a>,
    /// The result, with the shape and dtype of `x`.
    pub out: &'a Tensor,
}

#[derive(Clone, Copy)]
pub struct ConvParams<'a> {
    /// The input, [tokens, channels]. It may be a range of columns.
    pub x: &'a Tensor,
    /// Each token's position in its sequence: U32 [1, tokens].
    pub positions: &'a Tensor,
    /// The taps, [channels, width], of `x`'s dtype. The last is the token's own.
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub activation: Activation,
}

/// The backward pass of [`CausalConv`].
#[derive(Clone, Copy)]
pub struct CausalConvBackward<'a> {
    pub params: ConvParams<'a>,
    pub d_out: &'a Tensor,
    /// It may be a range of columns.
    pub d_x: &'a Tensor,
    /// The weight's gradient as a vector, [1, channels · width].
    pub d_weight: Option<&'a Gradient>,
    pub d_bias: Option<&'a Gradient>,
}

impl ConvParams<'_> {
    pub fn width(&self) -> usize {
        self.weight.cols()
    }

    fn check(&self) {
        let Self { x, positions, weight, bias, .. } = *self;
        assert!((1..=MAX_CONV_WIDTH).contains(&self.width()), "`weight` is {weight:?}, which is too wide");
        check::strided_float("x", x, x.shape());
        check::indices("positions", positions, x.rows());
        check::typed("weight", weight, (x.cols(), self.width()), x.dtype());
        check::typed("bias", bias, (1, x.cols()), x.dtype());
    }

    /// Returns the input that a tap multiplies for `token`, which is 0 before the sequence's start.
    fn input(&self, token: usize, channel: usize, tap: usize) -> f64 {
        let back = self.width() - 1 - tap;
        if back <= index(self.positions, token) { get(self.x, token - back, channel) } else { 0.0 }
    }

    /// Returns the output, and the activation's slope there.
    fn output(&self, token: usize, channel: usize) -> (f64, f64) {
        let term = |tap| get(self.weight, channel, tap) * self.input(token, channel, tap);
        value_and_slope(self.activation, sum(self.width(), term) + get_or(0.0, self.bias, 0, channel))
    }
}

impl Operation for CausalConv<'_> {
    fn label(&self) -> &'static str {
        "convolutions"
    }

    fn check(&self) {
        self.params.check();
        check::typed("out", self.out, self.params.x.shape(), self.params.x.dtype());
    }

    fn reference(&self) {
        fill(self.out, |token, channel| self.params.output(token, channel).0);
    }
}

impl Operation for CausalConvBackward<'_> {
    fn label(&self) -> &'static str {
        "convolutions"
    }

    fn check(&self) {
        let ConvParams { x, weight, .. } = self.params;
        self.params.check();
        check::typed("d_out", self.d_out, x.shape(), x.dtype());
        check::strided("d_x", self.d_x, x.shape(), x.dtype());
        check::gradient("d_weight", self.d_weight, weight.len());
        check::gradient("d_bias", self.d_bias, x.cols());
    }

    fn reference(&self) {
        let Self { params, d_out, d_x, d_weight, d_bias } = *self;
        let (tokens, width) = (d_out.rows(), params.width());
        let d_sum = |token, channel| get(d_out, token, channel) * params.output(token, channel).1;
        fill(d_x, |token, channel| {
            let readers = (0..width.min(tokens - token))
                .filter(|&ahead| ahead <= index(params.positions, token + ahead));
            readers
                .map(|ahead| get(params.weight, channel, width - 1 - ahead) * d_sum(token + ahead, channel))
                .sum()
        });
        fill_gradient(d_weight, |element| {
            let (channel, tap) = (element / width, element % width);
            sum(tokens, |token| d_sum(token, channel) * params.input(token, channel, tap))
        });
        fill_gradient(d_bias, |channel| sum(tokens, |token| d_sum(token, channel)));
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "convolutions", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let shapes: [(&[u32], _, _, _); 3] = [
        (&[1, 2, 130, 3, 61], 72, 4, Activation::Silu),
        (&[65, 1, 9], 21, 3, Activation::Identity),
        (&[5, 40], 8, MAX_CONV_WIDTH, Activation::Identity),
    ];
    let mut results = Vec::new();
    for (lengths, channels, width, activation) in shapes {
        let positions: Vec<u32> = lengths.iter().flat_map(|&length| 0..length).collect();
        let (tokens, is_biased) = (positions.len(), width == 3);
        let bias = fixture.random(1, channels, dtype)?;
        let params = ConvParams {
            x: &fixture.random(tokens, 2 * channels, dtype)?.col_range(channels..2 * channels),
            positions: &device.indices(&positions)?,
            weight: &fixture.random(channels, width, dtype)?,
            bias: is_biased.then_some(&bias),
            activation,
        };
        let out = fixture.output(tokens, channels, dtype)?;
        device.run(CausalConv { params, out: &out })?;

        let wide = fixture.random(tokens, 2 * channels, dtype)?;
        let d_weight = fixture.gradient(channels * width, Dtype::F32, is_biased)?;
        let d_bias = fixture.gradient(channels, dtype, true)?;
        device.run(CausalConvBackward {
            params,
            d_out: &fixture.random(tokens, channels, dtype)?,
            d_x: &wide.col_range(0..channels),
            d_weight: Some(&d_weight),
            d_bias: is_biased.then_some(&d_bias),
        })?;
        results.extend([out, wide, d_weight.tensor, d_bias.tensor]);
    }
    Ok(results)
}
