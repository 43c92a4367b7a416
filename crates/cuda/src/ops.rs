//! Launches the kernels of `kernels/*.cu`, for every operation except matmul and attention.

use anyhow::Result;
use kernels::{
    Activate, ActivateBackward, Activation, AdamW, Backend, CrossEntropy, DropoutAdd, Dtype, GatherRows,
    Gradient, Norm, NormBackward, NormKind, Rope, RowGroups, ScatterAddRows, SumSquares, Tensor,
};

use crate::Gpu;
use crate::launch::{BLOCK, GROUP, WARP, groups, launch};

/// The number of rows that one thread adds up. The partial sums are then summed in turn.
const STRIP: usize = 32;
/// This many blocks fill any GPU, and one block can still add up their sums.
const MAX_SUM_BLOCKS: usize = 1024;

impl Gpu {
    pub(crate) fn dropout_add(&self, DropoutAdd { x, dropout, addend, out }: DropoutAdd) -> Result<()> {
        // Only dropout tells rows apart, and one long row wastes no threads on ragged ends.
        let (rows, cols) = if dropout.is_some() { out.shape() } else { (1, out.len()) };
        launch!(self, dropout_add[groups(rows, cols)](x, dropout, addend, out, rows, cols))
    }

    /// Sums the rows of `terms`. Given a norm's `x` and `stats`, it first multiplies them by the normalised input.
    pub(crate) fn sum_rows(
        &self,
        terms: &Tensor,
        norm: Option<(&Tensor, &Tensor)>,
        out: &Gradient,
    ) -> Result<()> {
        let (rows, cols) = terms.shape();
        let (x, stats) = norm.unzip();
        let strips = rows.div_ceil(STRIP);
        let sum = |addend: Option<&Tensor>, out: &Tensor| {
            launch!(self, sum_strips[groups(strips, cols)](terms, x, stats, addend, out, rows, cols, STRIP))
        };
        if strips == 1 {
            return sum(out.addend(), &out.tensor);
        }
        let sums = self.allocate(strips, cols, Dtype::F32)?;
        sum(None, &sums)?;
        self.sum_rows(&sums, None, out)
    }

    pub(crate) fn gather_rows(&self, GatherRows { table, indices, addend, out }: GatherRows) -> Result<()> {
        let (rows, cols) = out.shape();
        launch!(self, gather_rows[groups(rows, cols)](table, indices, addend, out, rows, cols))
    }

    pub(crate) fn scatter_add_rows(&self, op: ScatterAddRows) -> Result<()> {
        let ScatterAddRows { x, groups: RowGroups { rows, starts, members }, table } = op;
        let (count, cols) = (rows.len(), x.cols());
        launch!(self, scatter_add_rows[groups(count, cols)](x, rows, starts, members, table, count, cols))
    }

    pub(crate) fn norm(&self, Norm { kind, epsilon, x, weight, bias, out, stats }: Norm) -> Result<()> {
        let (rows, cols) = x.shape();
        let centred = kind == NormKind::Layer;
        launch!(self, norm_forward[rows * WARP](x, weight, bias, out, stats, centred, epsilon, rows, cols))
    }

    pub(crate) fn norm_backward(&self, op: NormBackward) -> Result<()> {
        let NormBackward { kind, x, weight, stats, d_out, addend, d_x, d_weight, d_bias } = op;
        // The parameters' gradients come first, because `d_x` may be `d_out`.
        if let Some(d_weight) = d_weight {
            self.sum_rows(d_out, Some((x, stats)), d_weight)?;
        }
        if let Some(d_bias) = d_bias {
            self.sum_rows(d_out, None, d_bias)?;
        }
        let (rows, cols) = x.shape();
        let centred = kind == NormKind::Layer;
        launch!(self, norm_backward[rows * WARP](x, weight, stats, d_out, addend, d_x, centred, rows, cols))
    }

    pub(crate) fn activate(&self, Activate { activation, x, up, out }: Activate) -> Result<()> {
        launch!(self, activate[groups(1, x.len())](activation_code(activation), x, up, out, x.len()))
    }

    pub(crate) fn activate_backward(&self, op: ActivateBackward) -> Result<()> {
        let ActivateBackward { activation, x, up, d_out } = op;
        launch!(
            self,
            activate_backward[groups(1, x.len())](activation_code(activation), x, up, d_out, x.len())
        )
    }

    pub(crate) fn rope(&self, Rope { x, table, positions, backward }: Rope) -> Result<()> {
        let heads = x.cols() / table.cols();
        let half = table.cols() / 2;
        let direction = if backward { -1.0 } else { 1.0 };
        let rows = x.rows() * heads;
        launch!(self, rope[groups(rows, half)](x, table, positions, direction, rows, heads, half))
    }

    pub(crate) fn cross_entropy(
        &self,
        CrossEntropy { logits, targets, weights, stats }: CrossEntropy,
    ) -> Result<()> {
        let (rows, cols) = logits.shape();
        launch!(self, cross_entropy[rows * BLOCK](logits, targets, weights, stats, cols))
    }

    pub(crate) fn sum_squares(&self, SumSquares { x, out }: SumSquares) -> Result<()> {
        let blocks = x.len().div_ceil(BLOCK * GROUP).min(MAX_SUM_BLOCKS);
        let sums = &self.allocate(1, blocks, Dtype::F32)?;
        launch!(self, sum_blocks[blocks * BLOCK](x, true, sums, x.len()))?;
        launch!(self, sum_blocks[BLOCK](sums, false, out, blocks))
    }

    pub(crate) fn adamw(&self, op: AdamW) -> Result<()> {
        let AdamW { scalars, gradient, weights, exp_avg, exp_avg_sq, bf16_copy } = op;
        launch!(
            self,
            adamw[weights.len()](
                gradient,
                weights,
                exp_avg,
                exp_avg_sq,
                bf16_copy,
                weights.len(),
                scalars.clip,
                scalars.one_minus_beta1,
                scalars.one_minus_beta2,
                scalars.decay,
                scalars.step_size,
                scalars.variance_correction,
                scalars.epsilon,
            )
        )
    }
}

/// Returns the value of the kernels' `enum Activation`.
fn activation_code(activation: Activation) -> usize {
    match activation {
        Activation::Relu => 0,
        Activation::Gelu => 1,
        Activation::GeluTanh => 2,
        Activation::Silu => 3,
    }
}
