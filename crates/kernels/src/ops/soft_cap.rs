//! The soft cap of logits that are wanted for themselves, as in generation. The cross-entropy applies its own.

use anyhow::Result;

use super::support::check;
use super::support::scalar::{fill, get, soft_capped};
use super::{Case, Fixture, Operation};
use crate::{Dtype, Tensor};

/// `x = cap · tanh(x / cap)`, in fp32.
#[derive(Clone, Copy)]
pub struct SoftCap<'a> {
    pub x: &'a Tensor,
    pub cap: f32,
}

impl Operation for SoftCap<'_> {
    fn label(&self) -> &'static str {
        "activations"
    }

    fn check(&self) {
        check::typed("x", self.x, self.x.shape(), Dtype::F32);
    }

    fn reference(&self) {
        fill(self.x, |i, j| soft_capped(get(self.x, i, j), Some(self.cap)).0);
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "soft cap", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let x = fixture.filled(3, 101, Dtype::F32, || 40.0 * fixture.uniform().powi(3))?;
    fixture.device.run(SoftCap { x: &x, cap: 5.0 })?;
    Ok(vec![x])
}
