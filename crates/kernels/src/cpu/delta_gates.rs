//! The gates of a delta net. A token has only one pair for each head, so plain loops serve.

use anyhow::Result;

use super::Cpu;
use super::elementwise::{copy_rows, finish_sum};
use super::threads::scratch;
use crate::host::RawMatrix;
use crate::{DeltaGates, DeltaGatesBackward, Dtype, GateInputs, Gates, Tensor};

const TASK_TOKENS: usize = 128;

struct Gate {
    token: usize,
    head: usize,
    /// exp(a_log)
    rate: f32,
    /// This includes `dt_bias`.
    a: f32,
    b: f32,
}

/// Returns `x` in fp32.
fn widened(cpu: &Cpu, x: &Tensor) -> Result<Tensor> {
    let wide = scratch(x.rows(), x.cols(), Dtype::F32)?;
    copy_rows(cpu.isa, RawMatrix::of(x), RawMatrix::of(&wide));
    Ok(wide)
}

/// Calls `visit` for each token and head, and writes what it returns to `out`.
fn map_gates<const N: usize>(
    cpu: &Cpu,
    GateInputs { a, b, a_log, dt_bias }: GateInputs,
    out: [&Tensor; N],
    visit: impl Fn(Gate) -> [f32; N] + Sync,
) -> Result<()> {
    let wide = [widened(cpu, a)?, widened(cpu, b)?, widened(cpu, a_log)?, widened(cpu, dt_bias)?];
    let ([a, b, a_log, dt_bias], out) = (wide.each_ref().map(RawMatrix::of), out.map(RawMatrix::of));
    let rates: Vec<f32> = a_log.row::<f32>(0).iter().map(|log| log.exp()).collect();
    cpu.threads.parallel_ranges(a.rows, TASK_TOKENS, |_, tokens| {
        for (token, head) in tokens.flat_map(|token| (0..a.cols).map(move |head| (token, head))) {
            let a = a.row::<f32>(token)[head] + dt_bias.row::<f32>(0)[head];
            let results = visit(Gate { token, head, rate: rates[head], a, b: b.row(token)[head] });
            out.iter().zip(results).for_each(|(out, result)| out.row_mut(token)[head] = result);
        }
    })
}

pub(super) fn forward(cpu: &Cpu, DeltaGates { inputs, out }: DeltaGates) -> Result<()> {
    let Gates { log_decay, log_beta } = out;
    map_gates(cpu, inputs, [log_decay, log_beta], |Gate { rate, a, b, .. }| {
        [-rate * softplus(a), -softplus(-b)]
    })
}

pub(super) fn backward(cpu: &Cpu, op: DeltaGatesBackward) -> Result<()> {
    let [d_log_decay, d_log_beta] = [&op.d_out.log_decay, &op.d_out.log_beta].map(RawMatrix::of);
    let allocate = || scratch(d_log_beta.rows, d_log_beta.cols, Dtype::F32);
    let results = [allocate()?, allocate()?, allocate()?];
    map_gates(cpu, op.inputs, results.each_ref(), |Gate { token, head, rate, a, b }| {
        let d_softplus = -rate * d_log_decay.row::<f32>(token)[head];
        [d_softplus * sigmoid(a), d_log_beta.row::<f32>(token)[head] * sigmoid(-b), d_softplus * softplus(a)]
    })?;
    let [d_a, d_b, d_a_log_by_token] = results.each_ref().map(RawMatrix::of);
    copy_rows(cpu.isa, d_a, RawMatrix::of(op.inputs.a));
    copy_rows(cpu.isa, d_b, RawMatrix::of(op.inputs.b));
    if let Some(d_dt_bias) = op.d_dt_bias {
        finish_sum(cpu.isa, d_a, d_dt_bias);
    }
    if let Some(d_a_log) = op.d_a_log {
        finish_sum(cpu.isa, d_a_log_by_token, d_a_log);
    }
    Ok(())
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}
