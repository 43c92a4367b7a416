//! The causal depthwise convolution. Vectors run along the channels, so the weight is first transposed.

use anyhow::Result;

use super::Cpu;
use super::activation::value_and_slope;
use super::elementwise::finish_sum;
use super::matmul::{Gemm, Operand};
use super::raw_row::{RawRow, optional_row, plus};
use super::simd::{Vector, vectorised};
use super::threads::scratch;
use crate::host::RawMatrix;
use crate::{Activation, CausalConv, CausalConvBackward, ConvParams, Dtype, MAX_CONV_WIDTH};

/// A backward task also computes the sums of the `width - 1` tokens after its own, so tasks should not be short.
const TASK_TOKENS: usize = 64;

struct Conv<'a> {
    x: RawMatrix,
    positions: &'a [u32],
    /// The weight in fp32, [width, channels].
    taps: RawMatrix,
    bias: Option<RawMatrix>,
    activation: Activation,
}

/// The rows that meet in one token's sum. The first is the token's own, and the others lie further and further off.
struct Window {
    rows: [RawRow; MAX_CONV_WIDTH],
    taps: [RawRow; MAX_CONV_WIDTH],
    len: usize,
}

impl Window {
    #[inline(always)]
    fn sum<V: Vector>(&self, col: usize) -> V {
        let mut sum = V::zero();
        for (row, tap) in self.rows[..self.len].iter().zip(&self.taps) {
            sum = row.load::<V>(col).mul_add(tap.typed(false).load(col), sum);
        }
        sum
    }
}

impl Conv<'_> {
    fn with<T>(cpu: &Cpu, params: ConvParams, work: impl FnOnce(&Conv) -> Result<T>) -> Result<T> {
        let taps =
            Gemm::new(cpu.isa, Dtype::F32).pack_left(Operand::columns_of(RawMatrix::of(params.weight)))?;
        work(&Conv {
            x: RawMatrix::of(params.x),
            positions: RawMatrix::of(params.positions).row(0),
            taps: taps.matrix,
            bias: params.bias.map(RawMatrix::of),
            activation: params.activation,
        })
    }

    fn window(&self, len: usize, row_at: impl Fn(usize) -> RawRow) -> Window {
        let distances: [usize; MAX_CONV_WIDTH] = std::array::from_fn(|distance| distance.min(len - 1));
        let taps = distances.map(|distance| self.taps.raw_row(self.taps.rows - 1 - distance));
        Window { rows: distances.map(row_at), taps, len }
    }

    /// Returns the inputs that `token` reads.
    fn inputs(&self, token: usize) -> Window {
        self.window(self.taps.rows.min(self.positions[token] as usize + 1), |back| {
            self.x.raw_row(token - back)
        })
    }

    /// Returns the output and the activation's slope.
    #[inline(always)]
    fn activated<V: Vector>(&self, inputs: &Window, col: usize) -> (V, V) {
        value_and_slope(self.activation, plus(inputs.sum(col), optional_row(self.bias, 0), col))
    }
}

pub(super) fn forward(cpu: &Cpu, op: CausalConv) -> Result<()> {
    let (isa, out) = (cpu.isa, RawMatrix::of(op.out));
    Conv::with(cpu, op.params, |conv| {
        cpu.threads.parallel_ranges(out.rows, TASK_TOKENS, |_, tokens| {
            vectorised!(isa, V => for token in tokens {
                let (inputs, out) = (conv.inputs(token), out.raw_row(token));
                for col in out.columns::<V>() {
                    out.store(col, conv.activated::<V>(&inputs, col).0);
                }
            });
        })
    })
}

pub(super) fn backward(cpu: &Cpu, op: CausalConvBackward) -> Result<()> {
    let (isa, width) = (cpu.isa, op.params.width());
    let [d_out, d_x] = [op.d_out, op.d_x].map(RawMatrix::of);
    let (tasks, channels) = (d_out.rows.div_ceil(TASK_TOKENS), d_out.cols);
    // Each task sums its share of each tap's gradient, and then of the bias's, into a row of its own.
    let partials = scratch(tasks, (width + 1) * channels, Dtype::F32)?;
    let partials = RawMatrix::of(&partials);
    let share = |tap: usize| partials.with_cols(tap * channels..(tap + 1) * channels);
    Conv::with(cpu, op.params, |conv| {
        cpu.threads.parallel_for(tasks, &|task| {
            let own = task * TASK_TOKENS..d_out.rows.min((task + 1) * TASK_TOKENS);
            partials.raw_row(task).fill_zero();
            // This ring holds the gradients of the last `width` sums. The tokens go by in reverse.
            let d_sums = scratch(width, channels, Dtype::F32)?;
            let d_sums = RawMatrix::of(&d_sums);
            vectorised!(isa, V => for token in (own.start..d_out.rows.min(own.end + width - 1)).rev() {
                let (inputs, d_sum) = (conv.inputs(token), d_sums.raw_row(token % width).typed(false));
                for col in d_sum.columns::<V>() {
                    d_sum.store(col, d_out.raw_row(token).load::<V>(col) * conv.activated::<V>(&inputs, col).1);
                }
                if token >= own.end {
                    continue;
                }
                let later = conv.positions[token..].iter().take(width).zip(0..);
                let readers = later.take_while(|&(&position, ahead)| position >= ahead).count();
                let readers = conv.window(readers, |ahead| d_sums.raw_row((token + ahead) % width));
                let (d_x, d_bias) = (d_x.raw_row(token), share(width).raw_row(task).typed(false));
                for col in d_x.columns::<V>() {
                    d_x.store(col, readers.sum::<V>(col));
                    d_bias.store(col, d_bias.load::<V>(col) + d_sum.load(col));
                }
                for (back, input) in inputs.rows[..inputs.len].iter().enumerate() {
                    let d_tap = share(width - 1 - back).raw_row(task).typed(false);
                    for col in d_tap.columns::<V>() {
                        d_tap.store(col, input.load::<V>(col).mul_add(d_sum.load(col), d_tap.load(col)));
                    }
                }
            });
            Ok(())
        })
    })?;
    if let Some(d_bias) = op.d_bias {
        finish_sum(isa, share(width), d_bias);
    }
    let Some(d_weight) = op.d_weight else { return Ok(()) };
    let by_channel = scratch(1, channels * width, Dtype::F32)?;
    let by_channel = RawMatrix::of(&by_channel);
    by_channel.raw_row(0).fill_zero();
    for (task, tap) in (0..tasks).flat_map(|task| (0..width).map(move |tap| (task, tap))) {
        let totals = by_channel.row_mut::<f32>(0)[tap..].iter_mut().step_by(width);
        totals.zip(share(tap).row::<f32>(task)).for_each(|(total, term)| *total += term);
    }
    finish_sum(isa, by_channel, d_weight);
    Ok(())
}
