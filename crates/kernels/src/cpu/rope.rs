//! Rotary position embeddings.

use anyhow::Result;

use super::Cpu;
use super::simd::{Vector, vectorised};
use super::threads::rows_per_task;
use crate::Rope;
use crate::host::RawMatrix;

pub(super) fn rope(cpu: &Cpu, op: Rope) -> Result<()> {
    let isa = cpu.isa;
    let [x, table, out] = [op.x, op.table, op.out].map(RawMatrix::of);
    let positions = RawMatrix::of(op.positions).row::<u32>(0);
    let (head_dim, dim, half) = (op.head_dim, table.cols, table.cols / 2);
    let unrotated = if op.x.address() == op.out.address() { 0..0 } else { dim..head_dim };
    let sign = if op.backward { -1.0 } else { 1.0 };
    cpu.threads.parallel_ranges(x.rows, rows_per_task(x.cols), |_, tokens| {
        vectorised!(isa, V => for token in tokens {
            let (x, out) = (x.raw_row(token), out.raw_row(token));
            let angles = table.raw_row(positions[token] as usize);
            let (cosines, sines) = (angles.part(0..half), angles.part(half..dim));
            for head in (0..x.len()).step_by(head_dim) {
                let (firsts, seconds) = (x.part(head..head + half), x.part(head + half..head + dim));
                let (new_firsts, new_seconds) = (out.part(head..head + half), out.part(head + half..head + dim));
                let (x, out) = (x.part(head..head + head_dim), out.part(head..head + head_dim));
                for col in unrotated.clone().step_by(V::LANES) {
                    out.store(col, x.load::<V>(col));
                }
                for col in firsts.columns::<V>() {
                    let (cos, sin) = (cosines.load::<V>(col), sines.load::<V>(col) * V::splat(sign));
                    let (first, second) = (firsts.load::<V>(col), seconds.load::<V>(col));
                    new_firsts.store(col, first * cos - second * sin);
                    new_seconds.store(col, second.mul_add(cos, first * sin));
                }
            }
        });
    })
}
