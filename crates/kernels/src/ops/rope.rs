//! Rotary position embeddings (RoPE), in transformers' `rotate_half` layout.

use anyhow::Result;

use super::support::check;
use super::support::scalar::{elements, fill, get, index, set};
use super::{Case, Fixture, Operation};
use crate::{Dtype, Tensor};

/// Rotates elements i and i + dim / 2 among the first `dim` of each head of `x`, and copies the others. It and `out` may
/// be ranges of columns.
#[derive(Clone, Copy)]
pub struct Rope<'a> {
    /// Queries or keys, or their gradient: [tokens, heads · head_dim].
    pub x: &'a Tensor,
    pub head_dim: usize,
    /// Each position's cosines and then its sines: fp32 [positions, dim].
    pub table: &'a Tensor,
    /// Each token's row of `table`: U32 [1, tokens].
    pub positions: &'a Tensor,
    /// Whether to rotate the other way, which is the backward pass.
    pub backward: bool,
    /// The result, with the shape and dtype of `x`. It may be `x` itself.
    pub out: &'a Tensor,
}

impl Operation for Rope<'_> {
    fn label(&self) -> &'static str {
        "RoPE"
    }

    fn check(&self) {
        let Self { x, head_dim, table, positions, out, .. } = *self;
        check::strided_float("x", x, x.shape());
        check::strided("out", out, x.shape(), x.dtype());
        check::typed("table", table, table.shape(), Dtype::F32);
        check::indices("positions", positions, x.rows());
        assert!(x.cols().is_multiple_of(head_dim), "`x` is {x:?}, which is not whole heads of {head_dim}");
        let whole_pairs = table.cols().is_multiple_of(2) && table.cols() <= head_dim;
        assert!(whole_pairs, "`table` is {table:?}, which is not whole pairs of a head of {head_dim}");
    }

    fn reference(&self) {
        let Self { x, head_dim, table, positions, backward, out } = *self;
        let half = table.cols() / 2;
        fill(out, |token, j| get(x, token, j));
        let sign = if backward { -1.0 } else { 1.0 };
        for (token, j) in elements(x).filter(|(_, j)| j % head_dim < half) {
            let position = index(positions, token);
            let cos = get(table, position, j % head_dim);
            let sin = sign * get(table, position, j % head_dim + half);
            let (first, second) = (get(x, token, j), get(x, token, j + half));
            set(out, token, j, first * cos - second * sin);
            set(out, token, j + half, second * cos + first * sin);
        }
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "RoPE", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    for (head_dim, dim, backward) in [(14, 14, false), (64, 64, true), (64, 16, false), (15, 6, true)] {
        let wide = fixture.random(70, 5 * head_dim, dtype)?;
        let (x, out) = (&wide.col_range(head_dim..4 * head_dim), fixture.output(70, 3 * head_dim, dtype)?);
        let table = &fixture.random(9, dim, Dtype::F32)?;
        let positions = &device.indices(&fixture.integers(70, 9))?;
        device.run(Rope { x, head_dim, table, positions, backward, out: &out })?;
        device.run(Rope { x, head_dim, table, positions, backward, out: x })?;
        results.extend([out, wide]);
    }
    Ok(results)
}
