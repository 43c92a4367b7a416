//! An expert's gated activation, times its routing weight.

use anyhow::Result;
use kernels::{Glu, Tensor, WeightedGlu, WeightedGluBackward};

use super::activation::code;
use crate::launch::{Argument, BLOCK, Grid, WARP, group_len, launch};
use crate::queue::Queue;

/// This mirrors `glu.cu`.
const CLAMPED: usize = 100;
/// This many blocks fill a multiprocessor.
const BLOCKS_PER_MULTIPROCESSOR: usize = 2048 / BLOCK;

pub(super) fn forward(queue: &dyn Queue, op: WeightedGlu) -> Result<()> {
    let Shape { n, glu, alpha, limit, grid, bounds: [first, end] } = Shape::of(queue, op);
    let ((rows, cols), x) = (op.out.shape(), op.x);
    launch!(
        queue,
        weighted_glu { n, x, glu }[grid](
            first,
            end,
            moved(op, x, 1),
            moved(op, op.weights, 1),
            moved(op, op.out, 1),
            alpha,
            limit,
            rows,
            cols
        )
    )
}

pub(super) fn backward(queue: &dyn Queue, backward: WeightedGluBackward) -> Result<()> {
    let WeightedGluBackward { forward: op, d_weights } = backward;
    let Shape { n, glu, alpha, limit, grid, bounds: [first, end] } = Shape::of(queue, op);
    let ((rows, cols), x) = (op.out.shape(), op.x);
    launch!(
        queue,
        weighted_glu_backward { n, x, glu }[grid](
            first,
            end,
            moved(op, x, 2),
            moved(op, op.weights, 1),
            moved(op, op.out, 2),
            moved(op, d_weights, 1),
            alpha,
            limit,
            rows,
            cols
        )
    )
}

/// Makes the argument for a tensor whose part for the operation's rows is moved `times`.
fn moved(op: WeightedGlu, tensor: &Tensor, times: usize) -> Argument {
    let rows = op.group.map_or(op.x.rows(), |group| group.even_rows);
    Argument::moving(tensor, times * rows * tensor.len() / op.x.rows())
}

/// What both passes launch with.
struct Shape {
    n: usize,
    glu: usize,
    alpha: f32,
    limit: f32,
    grid: Grid,
    /// These point to the group's first row and to the end of its rows.
    bounds: [Argument; 2],
}

impl Shape {
    fn of(queue: &dyn Queue, WeightedGlu { glu, group, x, out, .. }: WeightedGlu) -> Self {
        let (glu, alpha, limit) = match glu {
            Glu::Halves(activation) => (code(activation), 0.0, 0.0),
            Glu::Clamped { alpha, limit } => (CLAMPED, alpha, limit),
        };
        let most_blocks = BLOCKS_PER_MULTIPROCESSOR * queue.architecture().multiprocessors;
        let starts =
            group.map(|group| [0, group.experts()].map(|index| group.starts.col_range(index..index + 1)));
        Self {
            n: group_len(out.cols(), &[Some(x), Some(out)]),
            glu,
            alpha,
            limit,
            grid: Grid::of_blocks(x.rows().div_ceil(BLOCK / WARP).min(most_blocks), BLOCK),
            bounds: [0, 1].map(|end| starts.as_ref().map(|starts| &starts[end]).into()),
        }
    }
}
