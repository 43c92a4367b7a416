//! Attention sinks, applied to attention's output.

use anyhow::Result;

use super::Cpu;
use super::elementwise::finish_sum;
use super::simd::{Vector, vectorised};
use super::threads::{rows_per_task, scratch};
use crate::host::RawMatrix;
use crate::{AttentionSinks, AttentionSinksBackward, Dtype};

pub(super) fn forward(cpu: &Cpu, op: AttentionSinks) -> Result<()> {
    let (isa, head_dim) = (cpu.isa, op.head_dim());
    let [sinks, out, lse] = [op.sinks, op.out, op.lse].map(RawMatrix::of);
    cpu.threads.parallel_ranges(out.rows, rows_per_task(out.cols), |_, tokens| {
        vectorised!(isa, V => for token in tokens {
            for (head, lse) in lse.row_mut::<f32>(token).iter_mut().enumerate() {
                let (before, sink) = (*lse, sinks.raw_row(0).get::<V>(head));
                *lse = before.max(sink) + (-(before - sink).abs()).exp().ln_1p();
                let factor = V::splat((before - *lse).exp());
                let out = out.raw_row(token).part(head * head_dim..(head + 1) * head_dim);
                for col in out.columns::<V>() {
                    out.store(col, out.load::<V>(col) * factor);
                }
            }
        });
    })
}

pub(super) fn backward(cpu: &Cpu, op: AttentionSinksBackward) -> Result<()> {
    let (isa, head_dim) = (cpu.isa, op.forward.head_dim());
    let [sinks, out, lse, d_out] =
        [op.forward.sinks, op.forward.out, op.forward.lse, op.d_out].map(RawMatrix::of);
    let task_tokens = rows_per_task(out.cols);
    let partials = scratch(out.rows.div_ceil(task_tokens), sinks.cols, Dtype::F32)?;
    let sums = RawMatrix::of(&partials);
    cpu.threads.parallel_ranges(out.rows, task_tokens, |task, tokens| {
        sums.raw_row(task).fill_zero();
        vectorised!(isa, V => for token in tokens {
            for (head, sum) in sums.row_mut::<f32>(task).iter_mut().enumerate() {
                let own = head * head_dim..(head + 1) * head_dim;
                let (out, d_out) = (out.raw_row(token).part(own.clone()), d_out.raw_row(token).part(own));
                let mut dot = V::zero();
                for col in out.columns::<V>() {
                    dot = out.load::<V>(col).mul_add(d_out.load(col), dot);
                }
                *sum -= (sinks.raw_row(0).get::<V>(head) - lse.row::<f32>(token)[head]).exp() * dot.sum();
            }
        });
    })?;
    finish_sum(isa, sums, op.d_sinks);
    Ok(())
}
