//! Row lookups in a table, and their gradient.

use anyhow::Result;

use super::Cpu;
use super::elementwise::sum_into;
use super::raw_row::{optional_row, plus};
use super::simd::vectorised;
use super::threads::rows_per_task;
use crate::host::RawMatrix;
use crate::{GatherRows, RowGroups, ScatterAddRows};

pub(super) fn gather_rows(cpu: &Cpu, op: GatherRows) -> Result<()> {
    let isa = cpu.isa;
    let [table, out] = [op.table, op.out].map(RawMatrix::of);
    let addend = op.addend.map(RawMatrix::of);
    let indices = RawMatrix::of(op.indices).row::<u32>(0);
    cpu.threads.parallel_ranges(out.rows, rows_per_task(out.cols), |_, rows| {
        vectorised!(isa, V => for row in rows {
            let found = table.raw_row(indices[row] as usize);
            let (addend, out) = (optional_row(addend, row), out.raw_row(row));
            for col in out.columns::<V>() {
                out.store(col, plus(found.load::<V>(col), addend, col));
            }
        });
    })
}

pub(super) fn scatter_add_rows(cpu: &Cpu, op: ScatterAddRows) -> Result<()> {
    let isa = cpu.isa;
    let [x, table] = [op.x, op.table].map(RawMatrix::of);
    let RowGroups { rows, starts, members, first_row, .. } = op.groups;
    let [rows, starts, members] = [rows, starts, members].map(|vector| RawMatrix::of(vector).row::<u32>(0));
    cpu.threads.parallel_ranges(rows.len(), rows_per_task(x.cols), |_, groups| {
        vectorised!(isa, V => for group in groups {
            let row = table.raw_row(rows[group] as usize - first_row);
            let members = &members[starts[group] as usize..starts[group + 1] as usize];
            sum_into::<V>(x, members.iter().map(|&member| member as usize), Some(row), row);
        });
    })
}
