//! The two gates of a delta net, for each token and value head: how far the state decays, and how much is written.

use anyhow::Result;

use super::support::check;
use super::support::scalar::{fill, fill_gradient, get, sum};
use super::{Case, Fixture, Operation};
use crate::{Dtype, Gradient, Tensor};

/// The logarithms of both gates, or the gradients of those. Each is fp32 [tokens, value heads].
#[derive(Clone, Debug)]
pub struct Gates {
    pub log_decay: Tensor,
    pub log_beta: Tensor,
}

/// `log_decay = -exp(a_log) · softplus(a + dt_bias)` and `log_beta = log σ(b) = -softplus(-b)`.
#[derive(Clone, Copy)]
pub struct DeltaGates<'a> {
    pub inputs: GateInputs<'a>,
    pub out: &'a Gates,
}

/// All have one dtype.
#[derive(Clone, Copy)]
pub struct GateInputs<'a> {
    /// This and `b` are [tokens, value heads], and may be ranges of columns.
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    /// This and `dt_bias` are [1, value heads].
    pub a_log: &'a Tensor,
    pub dt_bias: &'a Tensor,
}

/// The backward pass of [`DeltaGates`], in place: `a` and `b` become their gradients.
#[derive(Clone, Copy)]
pub struct DeltaGatesBackward<'a> {
    pub inputs: GateInputs<'a>,
    pub d_out: &'a Gates,
    pub d_a_log: Option<&'a Gradient>,
    pub d_dt_bias: Option<&'a Gradient>,
}

impl Gates {
    pub fn allocate(device: &dyn crate::Backend, tokens: usize, heads: usize) -> Result<Self> {
        let allocate = || device.allocate(tokens, heads, Dtype::F32);
        Ok(Self { log_decay: allocate()?, log_beta: allocate()? })
    }

    #[track_caller]
    pub(super) fn check(&self, shape: (usize, usize)) {
        check::typed("log_decay", &self.log_decay, shape, Dtype::F32);
        check::typed("log_beta", &self.log_beta, shape, Dtype::F32);
    }
}

impl GateInputs<'_> {
    fn check(&self, gates: &Gates) {
        let Self { a, b, a_log, dt_bias } = *self;
        check::strided_float("a", a, a.shape());
        check::strided("b", b, a.shape(), a.dtype());
        check::typed("a_log", a_log, (1, a.cols()), a.dtype());
        check::typed("dt_bias", dt_bias, (1, a.cols()), a.dtype());
        gates.check(a.shape());
    }

    /// Returns `log_decay`, and its slope along `a`.
    fn log_decay(&self, token: usize, head: usize) -> (f64, f64) {
        let (rate, x) =
            (get(self.a_log, 0, head).exp(), get(self.a, token, head) + get(self.dt_bias, 0, head));
        (-rate * softplus(x), -rate * sigmoid(x))
    }
}

fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

impl Operation for DeltaGates<'_> {
    fn label(&self) -> &'static str {
        "delta net gates"
    }

    fn check(&self) {
        self.inputs.check(self.out);
    }

    fn reference(&self) {
        let Self { inputs, out } = *self;
        fill(&out.log_decay, |i, j| inputs.log_decay(i, j).0);
        fill(&out.log_beta, |i, j| -softplus(-get(inputs.b, i, j)));
    }
}

impl Operation for DeltaGatesBackward<'_> {
    fn label(&self) -> &'static str {
        "delta net gates"
    }

    fn check(&self) {
        self.inputs.check(self.d_out);
        check::gradient("d_a_log", self.d_a_log, self.inputs.a.cols());
        check::gradient("d_dt_bias", self.d_dt_bias, self.inputs.a.cols());
    }

    fn reference(&self) {
        let Self { inputs, d_out, d_a_log, d_dt_bias } = *self;
        let tokens = inputs.a.rows();
        let d_a = |i, j| get(&d_out.log_decay, i, j) * inputs.log_decay(i, j).1;
        fill_gradient(d_a_log, |j| sum(tokens, |i| get(&d_out.log_decay, i, j) * inputs.log_decay(i, j).0));
        fill_gradient(d_dt_bias, |j| sum(tokens, |i| d_a(i, j)));
        fill(inputs.a, d_a);
        fill(inputs.b, |i, j| get(&d_out.log_beta, i, j) * sigmoid(-get(inputs.b, i, j)));
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "delta net gates", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let mut results = Vec::new();
    // The larger range would overflow a plain exponential.
    for (tokens, heads, range) in [(150, 6, 4.0), (9, 32, 200.0)] {
        let both = fixture.filled(tokens, 2 * heads, dtype, || range * fixture.uniform())?;
        let inputs = GateInputs {
            a: &both.col_range(heads..2 * heads),
            b: &both.col_range(0..heads),
            a_log: &fixture.random(1, heads, dtype)?,
            dt_bias: &fixture.random(1, heads, dtype)?,
        };
        let (output, input) =
            (|| fixture.output(tokens, heads, Dtype::F32), || fixture.random(tokens, heads, Dtype::F32));
        let out = Gates { log_decay: output()?, log_beta: output()? };
        device.run(DeltaGates { inputs, out: &out })?;
        let d_out = &Gates { log_decay: input()?, log_beta: input()? };
        let (d_a_log, d_dt_bias) =
            (fixture.gradient(heads, Dtype::F32, true)?, fixture.gradient(heads, dtype, false)?);
        device.run(DeltaGatesBackward {
            inputs,
            d_out,
            d_a_log: Some(&d_a_log),
            d_dt_bias: Some(&d_dt_bias),
        })?;
        results.extend([out.log_decay, out.log_beta, inputs.a.clone(), inputs.b.clone()]);
        results.extend([d_a_log.tensor, d_dt_bias.tensor]);
    }
    Ok(results)
}
