//! The causal depthwise convolution.

use anyhow::Result;
use kernels::{CausalConv, CausalConvBackward, ConvParams, Dtype, Gradient};

use super::{activation, sums};
use crate::launch::{Grid, group_len, launch};
use crate::queue::Queue;

/// A thread takes this many tokens. Fewer would load the taps more often, and leave more partial gradients.
const STRIP: usize = 32;
/// A thread keeps four windows for each channel in the backward pass, which bounds its channels.
const MAX_GROUP: usize = 4;

pub(super) fn forward(queue: &dyn Queue, CausalConv { params, out }: CausalConv) -> Result<()> {
    let ConvParams { x, positions, weight, bias, activation } = params;
    let (tokens, channels) = x.shape();
    let n = group_len(channels, &[Some(x), Some(out)]).min(MAX_GROUP);
    let grid = Grid::of_threads(tokens.div_ceil(STRIP) * channels / n);
    launch!(
        queue,
        causal_conv{n, x, bias, params.width(), activation::code(activation)}[grid](
            x, positions, weight, bias, out, tokens, channels, STRIP
        )
    )
}

pub(super) fn backward(queue: &dyn Queue, op: CausalConvBackward) -> Result<()> {
    let CausalConvBackward { params, d_out, d_x, d_weight, d_bias } = op;
    let ConvParams { x, positions, weight, bias, activation } = params;
    let (tokens, channels) = x.shape();
    let n = group_len(channels, &[Some(x), Some(d_out), Some(d_x)]).min(MAX_GROUP);
    let strips = tokens.div_ceil(STRIP);
    let partials = |gradient: &Gradient| queue.allocate(strips, gradient.tensor.len(), Dtype::F32);
    let (d_weights, d_biases) = (d_weight.map(partials).transpose()?, d_bias.map(partials).transpose()?);
    let (d_weights, d_biases) = (d_weights.as_ref(), d_biases.as_ref());
    launch!(
        queue,
        causal_conv_backward{n, x, bias, d_weights, d_biases, params.width(), activation::code(activation)}
            [Grid::of_threads(strips * channels / n)](
                x, positions, weight, bias, d_out, d_x, d_weights, d_biases, tokens, channels, STRIP
            )
    )?;
    let mut sums = d_weights.zip(d_weight).into_iter().chain(d_biases.zip(d_bias));
    sums.try_for_each(|(partials, gradient)| sums::sum_rows(queue, partials, gradient))
}
