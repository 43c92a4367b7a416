//! The router's choices, and the sum over each token's rows.

use anyhow::Result;
use kernels::{CombineRows, Dtype, Route, RouteBackward, RouterParams, Routing};

use crate::launch::{BLOCK, Grid, WARP, group_len, launch};
use crate::queue::Queue;

pub(super) fn route(queue: &dyn Queue, op: Route) -> Result<()> {
    let Route { params, logits, out, counts, weighted_probabilities, dense_weights } = op;
    let RouterParams { renormalize, expert_scales, multiplicities } = params;
    let Routing { probabilities, choices, rows, tokens, weights, starts } = out;
    let (experts, top_k) = (logits.cols(), choices.cols());
    let dense = &dense_weights.cloned().map_or_else(|| queue.allocate_like(logits, Dtype::F32), Ok)?;
    launch!(
        queue,
        choose_experts { expert_scales, multiplicities, weighted_probabilities }
            [Grid::of_threads(logits.rows() * WARP)](
            logits,
            expert_scales,
            multiplicities,
            renormalize,
            probabilities,
            weighted_probabilities,
            choices,
            dense,
            logits.rows(),
            experts,
            top_k
        )
    )?;
    launch!(
        queue,
        sort_choices { multiplicities, counts }[Grid::of_blocks(experts, BLOCK)](
            choices,
            dense,
            multiplicities,
            rows,
            tokens,
            weights,
            starts,
            counts,
            choices.len(),
            top_k
        )
    )
}

pub(super) fn backward(queue: &dyn Queue, op: RouteBackward) -> Result<()> {
    let RouteBackward {
        params,
        routing,
        d_weights,
        d_dense_weights,
        d_probabilities,
        d_logits,
        d_scale_terms,
    } = op;
    let RouterParams { renormalize, expert_scales: scales, multiplicities } = params;
    let (tokens, experts) = d_logits.shape();
    launch!(
        queue,
        route_backward { scales, multiplicities, d_dense_weights, d_probabilities, d_scale_terms }
            [Grid::of_threads(tokens * WARP)](
            &routing.probabilities,
            &routing.choices,
            &routing.rows,
            scales,
            multiplicities,
            renormalize,
            d_weights,
            d_dense_weights,
            d_probabilities,
            d_logits,
            d_scale_terms,
            tokens,
            experts,
            routing.choices.cols()
        )
    )
}

pub(super) fn combine_rows(
    queue: &dyn Queue,
    CombineRows { x, rows, addend, out }: CombineRows,
) -> Result<()> {
    let (tokens, cols) = out.shape();
    let n = group_len(cols, &[Some(x), addend, Some(out)]);
    let grid = Grid::of_threads(out.len() / n);
    launch!(queue, combine_rows { n, x, addend, out }[grid](x, rows, addend, out, tokens, cols, rows.cols()))
}
