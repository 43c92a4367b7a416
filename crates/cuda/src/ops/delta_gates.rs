//! The gates of a delta net.

use anyhow::Result;
use kernels::{DeltaGates, DeltaGatesBackward, Dtype, GateInputs};

use super::sums;
use crate::launch::{Argument, Grid, launch};
use crate::queue::Queue;

pub(super) fn forward(queue: &dyn Queue, DeltaGates { inputs, out }: DeltaGates) -> Result<()> {
    let GateInputs { a, b, a_log, dt_bias } = inputs;
    let grid = Grid::of_threads(a.len());
    launch!(
        queue,
        delta_gates { a }[grid](a, b, a_log, dt_bias, &out.log_decay, &out.log_beta, a.rows(), a.cols())
    )
}

pub(super) fn backward(queue: &dyn Queue, op: DeltaGatesBackward) -> Result<()> {
    let DeltaGatesBackward { inputs: GateInputs { a, b, a_log, dt_bias }, d_out, d_a_log, d_dt_bias } = op;
    let (tokens, heads) = a.shape();
    let terms = &queue.allocate(tokens, 2 * heads, Dtype::F32)?;
    launch!(
        queue,
        delta_gates_backward { a }[Grid::of_threads(a.len())](
            Argument::updated(a),
            Argument::updated(b),
            a_log,
            dt_bias,
            &d_out.log_decay,
            &d_out.log_beta,
            terms,
            tokens,
            heads
        )
    )?;
    for (columns, gradient) in [(0..heads, d_a_log), (heads..2 * heads, d_dt_bias)] {
        if let Some(gradient) = gradient {
            sums::sum_rows(queue, &terms.col_range(columns), gradient)?;
        }
    }
    Ok(())
}
