//! Launches the kernels of `kernels/*.cu`, for every operation except matmul and attention.

use anyhow::Result;
use kernels::{
    Activate, ActivateBackward, Activation, AdamW, CrossEntropy, DropoutAdd, Dtype, GatherRows, Gradient,
    Norm, NormBackward, NormKind, Op, Rope, RowGroups, ScatterAddRows, SumSquares, Tensor,
};

use crate::launch::{Argument, BLOCK, GROUP, WARP, groups, launch, updated};
use crate::queue::Queue;
use crate::{attention, matmul};

/// The number of rows that one thread adds up. The partial sums are then summed in turn.
const STRIP: usize = 32;
/// This many blocks fill any GPU, and one block can still add up their sums.
const MAX_SUM_BLOCKS: usize = 1024;

pub(crate) fn execute(queue: &dyn Queue, op: Op) -> Result<()> {
    match op {
        Op::Matmul(op) => matmul::matmul(queue, op),
        Op::Zero(op) => queue.memset(op.out),
        Op::DropoutAdd(op) => dropout_add(queue, op),
        Op::SumRows(op) => sum_rows(queue, op.x, None, op.out),
        Op::GatherRows(op) => gather_rows(queue, op),
        Op::ScatterAddRows(op) => scatter_add_rows(queue, op),
        Op::Norm(op) => norm(queue, op),
        Op::NormBackward(op) => norm_backward(queue, op),
        Op::Activate(op) => activate(queue, op),
        Op::ActivateBackward(op) => activate_backward(queue, op),
        Op::Rope(op) => rope(queue, op),
        Op::Attention(op) => attention::attention(queue, op, None),
        Op::AttentionBackward(op) => attention::attention(queue, op.forward, Some((op.d_out, op.d_qkv))),
        Op::CrossEntropy(op) => cross_entropy(queue, op),
        Op::SumSquares(op) => sum_squares(queue, op),
        Op::AdamW(op) => adamw(queue, op),
    }
}

fn dropout_add(queue: &dyn Queue, DropoutAdd { x, dropout, addend, out }: DropoutAdd) -> Result<()> {
    // Only dropout tells rows apart, and one long row wastes no threads on ragged ends.
    let (rows, cols) = if dropout.is_some() { out.shape() } else { (1, out.len()) };
    launch!(queue, dropout_add[groups(rows, cols)](x, dropout, addend, out, rows, cols))
}

/// Sums the rows of `terms`. Given a norm's `x` and `stats`, it first multiplies them by the normalised input.
fn sum_rows(
    queue: &dyn Queue,
    terms: &Tensor,
    norm: Option<(&Tensor, &Tensor)>,
    out: &Gradient,
) -> Result<()> {
    let (rows, cols) = terms.shape();
    let (x, stats) = norm.unzip();
    let strips = rows.div_ceil(STRIP);
    let sum = |addend: Option<&Tensor>, out: &Tensor| {
        launch!(queue, sum_strips[groups(strips, cols)](terms, x, stats, addend, out, rows, cols, STRIP))
    };
    if strips == 1 {
        return sum(out.addend(), &out.tensor);
    }
    let sums = queue.allocate(strips, cols, Dtype::F32)?;
    sum(None, &sums)?;
    sum_rows(queue, &sums, None, out)
}

fn gather_rows(queue: &dyn Queue, GatherRows { table, indices, addend, out }: GatherRows) -> Result<()> {
    let (rows, cols) = out.shape();
    launch!(
        queue,
        gather_rows[groups(rows, cols)](
            Argument::from(table).moving(out.len() * table.dtype().bytes()),
            indices,
            addend,
            out,
            rows,
            cols
        )
    )
}

fn scatter_add_rows(queue: &dyn Queue, op: ScatterAddRows) -> Result<()> {
    let ScatterAddRows { x, groups: RowGroups { rows, starts, members }, table } = op;
    let (count, cols) = (rows.len(), x.cols());
    launch!(
        queue,
        scatter_add_rows[groups(count, cols)](
            x,
            rows,
            starts,
            members,
            Argument::from(table).moving(8 * count * cols),
            count,
            cols
        )
    )
}

fn norm(queue: &dyn Queue, Norm { kind, epsilon, x, weight, bias, out, stats }: Norm) -> Result<()> {
    let (rows, cols) = x.shape();
    let centred = kind == NormKind::Layer;
    launch!(queue, norm_forward[rows * WARP](x, weight, bias, out, stats, centred, epsilon, rows, cols))
}

fn norm_backward(queue: &dyn Queue, op: NormBackward) -> Result<()> {
    let NormBackward { kind, x, weight, stats, d_out, addend, d_x, d_weight, d_bias } = op;
    // The parameters' gradients come first, because `d_x` may be `d_out`.
    if let Some(d_weight) = d_weight {
        sum_rows(queue, d_out, Some((x, stats)), d_weight)?;
    }
    if let Some(d_bias) = d_bias {
        sum_rows(queue, d_out, None, d_bias)?;
    }
    let (rows, cols) = x.shape();
    let centred = kind == NormKind::Layer;
    launch!(queue, norm_backward[rows * WARP](x, weight, stats, d_out, addend, d_x, centred, rows, cols))
}

fn activate(queue: &dyn Queue, Activate { activation, x, up, out }: Activate) -> Result<()> {
    launch!(queue, activate[groups(1, x.len())](activation_code(activation), x, up, out, x.len()))
}

fn activate_backward(queue: &dyn Queue, op: ActivateBackward) -> Result<()> {
    let ActivateBackward { activation, x, up, d_out } = op;
    launch!(
        queue,
        activate_backward[groups(1, x.len())](
            activation_code(activation),
            updated(x),
            up.map(updated),
            updated(d_out),
            x.len()
        )
    )
}

fn rope(queue: &dyn Queue, Rope { x, table, positions, backward }: Rope) -> Result<()> {
    let heads = x.cols() / table.cols();
    let half = table.cols() / 2;
    let direction = if backward { -1.0 } else { 1.0 };
    let rows = x.rows() * heads;
    launch!(queue, rope[groups(rows, half)](updated(x), table, positions, direction, rows, heads, half))
}

fn cross_entropy(
    queue: &dyn Queue,
    CrossEntropy { logits, targets, weights, stats }: CrossEntropy,
) -> Result<()> {
    let (rows, cols) = logits.shape();
    launch!(
        queue,
        cross_entropy[rows * BLOCK](
            Argument::from(logits).moving(3 * logits.len() * logits.dtype().bytes()),
            targets,
            weights,
            stats,
            cols
        )
    )
}

fn sum_squares(queue: &dyn Queue, SumSquares { x, out }: SumSquares) -> Result<()> {
    let blocks = x.len().div_ceil(BLOCK * GROUP).min(MAX_SUM_BLOCKS);
    let sums = &queue.allocate(1, blocks, Dtype::F32)?;
    launch!(queue, sum_blocks[blocks * BLOCK](x, true, sums, x.len()))?;
    launch!(queue, sum_blocks[BLOCK](sums, false, out, blocks))
}

fn adamw(queue: &dyn Queue, op: AdamW) -> Result<()> {
    let AdamW { scalars, gradient, weights, exp_avg, exp_avg_sq, bf16_copy } = op;
    launch!(
        queue,
        adamw[weights.len()](
            gradient,
            updated(weights),
            updated(exp_avg),
            updated(exp_avg_sq),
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

/// Returns the value of the kernels' `enum Activation`.
fn activation_code(activation: Activation) -> usize {
    match activation {
        Activation::Relu => 0,
        Activation::Gelu => 1,
        Activation::GeluTanh => 2,
        Activation::Silu => 3,
    }
}
