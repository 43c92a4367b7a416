//! The optimizers' updates.

use anyhow::Result;
use kernels::{AdamW, AdamWScalars};
use quant::moments;

use crate::launch::{Argument, Grid, WARP, group_len, launch};
use crate::queue::Queue;

pub(super) fn adamw(queue: &dyn Queue, op: AdamW) -> Result<()> {
    let AdamW { scalars, gradient, weights, exp_avg, exp_avg_sq, is_8bit, bf16_copy } = op;
    let AdamWScalars {
        clip,
        one_minus_beta1,
        one_minus_beta2,
        decay,
        step_size,
        variance_correction,
        epsilon,
    } = scalars;
    let scalars = [clip, one_minus_beta1, one_minus_beta2, decay, step_size, variance_correction, epsilon];
    let (scalars, len) = (Argument::of_fields(&scalars), weights.len());
    let n = group_len(len, &[Some(gradient), Some(weights), Some(exp_avg), Some(exp_avg_sq), bf16_copy]);
    let [weights, exp_avg, exp_avg_sq] = [weights, exp_avg, exp_avg_sq].map(Argument::updated);
    if is_8bit {
        let grid = Grid::of_threads(len.div_ceil(moments::BLOCK) * WARP);
        let least_scale = moments::LEAST_SCALE;
        return launch!(
            queue,
            adamw_8bit { bf16_copy }[grid](
                scalars,
                gradient,
                weights,
                exp_avg,
                exp_avg_sq,
                bf16_copy,
                len,
                least_scale
            )
        );
    }
    launch!(
        queue,
        adamw { n, bf16_copy }[Grid::of_threads(len / n)](
            scalars, gradient, weights, exp_avg, exp_avg_sq, bf16_copy, len
        )
    )
}
