//! Rotary position embeddings (RoPE), in transformers' `rotate_half` layout.

use anyhow::Result;

use super::support::check;
use super::support::scalar::{elements, get, index, set};
use super::{Case, Fixture, Operation};
use crate::{Dtype, Tensor};

/// Rotates elements i and i + head_dim / 2 of each head of `x`. It and `out` may be ranges of columns.
#[derive(Clone, Copy)]
pub struct Rope<'a> {
    /// Queries or keys, or their gradient: [tokens, heads · head_dim].
    pub x: &'a Tensor,
    /// Each position's cosines and then its sines: fp32 [positions, head_dim].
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
        let Self { x, table, positions, out, .. } = *self;
        check::strided_float("x", x, x.shape());
        check::strided("out", out, x.shape(), x.dtype());
        check::typed("table", table, table.shape(), Dtype::F32);
        check::indices("positions", positions, x.rows());
        let whole_pairs = table.cols().is_multiple_of(2) && x.cols().is_multiple_of(table.cols());
        assert!(
            whole_pairs,
            "`x` is {x:?}, which a table of {table:?} does not split into heads of even size"
        );
    }

    fn reference(&self) {
        let Self { x, table, positions, backward, out } = *self;
        let head_dim = table.cols();
        let half = head_dim / 2;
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
    for (head_dim, backward) in [(14, false), (64, true)] {
        let wide = fixture.random(70, 5 * head_dim, dtype)?;
        let (x, out) = (&wide.col_range(head_dim..4 * head_dim), fixture.output(70, 3 * head_dim, dtype)?);
        let table = &fixture.random(9, head_dim, Dtype::F32)?;
        let positions = &device.indices(&fixture.integers(70, 9))?;
        device.run(Rope { x, table, positions, backward, out: &out })?;
        device.run(Rope { x, table, positions, backward, out: x })?;
        results.extend([out, wide]);
    }
    Ok(results)
}
