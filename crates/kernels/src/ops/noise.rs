//! Uniform noise, which NEFTune adds to the embeddings. It is drawn as a dropout mask is.

use anyhow::Result;

use super::support::check;
use super::support::scalar::{fill, get};
use super::{Case, Fixture, Operation};
use crate::dropout::Mask;
use crate::host::RawMatrix;
use crate::{Dtype, Tensor};

/// Adds to each element of `x`, [tokens, cols], a draw between minus and plus its token's bound.
#[derive(Clone, Copy)]
pub struct AddNoise<'a> {
    pub x: &'a Tensor,
    /// fp32 [1, tokens]
    pub bounds: &'a Tensor,
    /// These two are as in [`Dropout`](crate::Dropout).
    pub site: u64,
    pub token_keys: &'a Tensor,
}

impl Operation for AddNoise<'_> {
    fn label(&self) -> &'static str {
        "casts, adds and dropout"
    }

    fn check(&self) {
        check::float("x", self.x, self.x.shape());
        check::typed("bounds", self.bounds, (1, self.x.rows()), Dtype::F32);
        check::typed("token_keys", self.token_keys, (self.x.rows(), 2), Dtype::U32);
    }

    fn reference(&self) {
        let Self { x, bounds, site, token_keys } = *self;
        fill(x, |i, j| {
            let draw = Mask::new(0.0, site, RawMatrix::of(token_keys).row(i), 0).uniform(j as u32);
            get(x, i, j) + get(bounds, 0, i) * f64::from(draw)
        });
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "noise", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let add = |(tokens, cols)| {
        let (x, bounds) =
            (fixture.random(tokens, cols, fixture.dtype)?, fixture.random(1, tokens, Dtype::F32)?);
        fixture.device.run(AddNoise {
            x: &x,
            bounds: &bounds,
            site: 3,
            token_keys: &fixture.token_keys(tokens)?,
        })?;
        Ok(x)
    };
    [(5, 101), (1000, 72)].into_iter().map(add).collect()
}
