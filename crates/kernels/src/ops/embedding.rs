//! Row lookups in a table, and their gradient.

use std::ops::Range;

use anyhow::Result;

use super::support::check;
use super::support::scalar::{fill, get, get_or, index, sum};
use super::{Case, Fixture, Operation};
use crate::{Backend, Dtype, Tensor};

/// `out[i] = table[indices[i]] + addend[i]`
#[derive(Clone, Copy)]
pub struct GatherRows<'a> {
    /// It may be a range of columns, and so may `out`.
    pub table: &'a Tensor,
    /// A U32 vector with one entry for each row of `out`.
    pub indices: &'a Tensor,
    pub addend: Option<&'a Tensor>,
    /// The result. It may be `addend` itself.
    pub out: &'a Tensor,
}

impl Operation for GatherRows<'_> {
    fn label(&self) -> &'static str {
        "lookups"
    }

    fn check(&self) {
        let shape = (self.indices.len(), self.table.cols());
        check::strided_float("table", self.table, self.table.shape());
        check::indices("indices", self.indices, self.indices.len());
        check::float("addend", self.addend, shape);
        check::strided_float("out", self.out, shape);
    }

    fn reference(&self) {
        let Self { table, indices, addend, out } = *self;
        fill(out, |i, j| get(table, index(indices, i), j) + get_or(0.0, addend, i, j));
    }
}

/// `table[indices[i]] += x[i]`: the backward pass of [`GatherRows`].
#[derive(Clone, Copy)]
pub struct ScatterAddRows<'a> {
    pub x: &'a Tensor,
    /// The indices, grouped by value. There may be no groups.
    pub groups: &'a RowGroups,
    /// It may be a range of columns.
    pub table: &'a Tensor,
}

/// The indices of a lookup, grouped by table row, so that a scatter needs no atomics and adds in one fixed order.
/// The three tensors are U32 vectors.
pub struct RowGroups {
    /// The distinct table rows.
    pub rows: Tensor,
    /// The bounds of the groups: group g is `members[starts[g]..starts[g + 1]]`.
    pub starts: Tensor,
    /// Positions in the lookup, ascending within each group.
    pub members: Tensor,
    /// The row of the whole table at which the operation's `table` starts.
    pub first_row: usize,
    /// Each group's row and size.
    on_host: Vec<(u32, usize)>,
}

impl RowGroups {
    /// Groups the positions of `indices` by their value, leaving out those equal to `skip`.
    pub fn new(device: &dyn Backend, indices: &[u32], skip: Option<u32>) -> Result<Self> {
        let row_of = |member: &u32| indices[*member as usize];
        let mut members: Vec<u32> = (0..indices.len() as u32).filter(|i| Some(row_of(i)) != skip).collect();
        members.sort_by_key(row_of);
        let mut on_host = Vec::new();
        let mut starts = vec![0];
        for group in members.chunk_by(|a, b| row_of(a) == row_of(b)) {
            on_host.push((row_of(&group[0]), group.len()));
            starts.push(starts[starts.len() - 1] + group.len() as u32);
        }
        Ok(Self {
            rows: device.indices(&Vec::from_iter(on_host.iter().map(|&(row, _)| row)))?,
            starts: device.indices(&starts)?,
            members: device.indices(&members)?,
            first_row: 0,
            on_host,
        })
    }

    /// Counts the members of all groups.
    pub fn lookups(&self) -> usize {
        self.on_host.iter().map(|&(_, size)| size).sum()
    }

    /// Returns the groups for a table that holds only these rows of the whole.
    pub fn within(&self, rows: Range<usize>) -> Self {
        let [first, end] = [rows.start, rows.end]
            .map(|bound| self.on_host.partition_point(|&(row, _)| (row as usize) < bound));
        Self {
            rows: self.rows.col_range(first..end),
            starts: self.starts.col_range(first..end + 1),
            members: self.members.clone(),
            first_row: rows.start,
            on_host: self.on_host[first..end].to_vec(),
        }
    }
}

impl Operation for ScatterAddRows<'_> {
    fn label(&self) -> &'static str {
        "lookups"
    }

    fn check(&self) {
        let RowGroups { rows, starts, members, .. } = self.groups;
        check::float("x", self.x, (self.x.rows(), self.table.cols()));
        check::indices("groups.rows", rows, rows.len());
        check::indices("groups.starts", starts, rows.len() + 1);
        check::indices("groups.members", members, members.len());
        check::strided_float("table", self.table, self.table.shape());
    }

    fn reference(&self) {
        let Self { x, groups, table } = *self;
        for group in 0..groups.rows.len() {
            let row = index(&groups.rows, group) - groups.first_row;
            let start = index(&groups.starts, group);
            let size = index(&groups.starts, group + 1) - start;
            fill(&table.row_range(row..row + 1), |_, j| {
                get(table, row, j) + sum(size, |i| get(x, index(&groups.members, start + i), j))
            });
        }
    }
}

pub(super) const CASES: &[Case] = &[Case { name: "embedding lookups", run: case }];

fn case(fixture: &Fixture) -> Result<Vec<Tensor>> {
    Ok([lookups(fixture, 61, Dtype::F32)?, lookups(fixture, 64, fixture.dtype)?].concat())
}

fn lookups(fixture: &Fixture, cols: usize, gradient_dtype: Dtype) -> Result<Vec<Tensor>> {
    let Fixture { device, dtype, .. } = *fixture;
    let lookup = fixture.integers(90, 20);
    let indices = &device.indices(&lookup)?;
    let table = &fixture.random(23, 2 * cols, dtype)?.col_range(cols..2 * cols);
    let found = fixture.output(90, cols, dtype)?;
    let summed = fixture.random(90, cols, Dtype::F32)?;
    device.run(GatherRows { table, indices, addend: None, out: &found })?;
    let wide = fixture.random(90, 2 * cols, dtype)?;
    device.run(GatherRows { table, indices, addend: None, out: &wide.col_range(0..cols) })?;
    device.run(GatherRows { table, indices, addend: Some(&summed), out: &summed })?;

    let d_table = fixture.random(23, 2 * cols, gradient_dtype)?.col_range(0..cols);
    let groups = &RowGroups::new(device, &lookup, Some(3))?;
    device.run(ScatterAddRows { x: &found, groups, table: &d_table })?;
    device.run(ScatterAddRows {
        x: &found,
        groups: &groups.within(5..11),
        table: &d_table.row_range(5..11),
    })?;
    let no_groups = &RowGroups::new(device, &[3], Some(3))?;
    device.run(ScatterAddRows { x: &found.row_range(0..1), groups: no_groups, table: &d_table })?;
    Ok(vec![found, wide, summed, d_table])
}
