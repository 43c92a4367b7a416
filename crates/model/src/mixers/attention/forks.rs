//! Attention in a tree of prefixes. The roots attend in place. Every other segment attends to a copy of the keys and
//! values along its path, and the gradients of those copies are summed into the rows that they came from.

use anyhow::Result;
use kernels::{
    Attention, AttentionBackward, AttentionParams, Backend, Dtype, GatherRows, Qkv, ScatterAddRows, Tensor,
};

use crate::batch::forks::{Branches, Forks};

pub(super) fn forward(device: &dyn Backend, forks: &Forks, op: Attention) -> Result<()> {
    Part::of_roots(forks, op).run(|forward| device.run(forward))?;
    let copies = room_for_copies(device, forks, op.qkv)?;
    for branches in &forks.branches {
        Part::gather(device, branches, op, &copies)?.run(|forward| device.run(forward))?;
    }
    Ok(())
}

pub(super) fn backward(device: &dyn Backend, forks: &Forks, op: AttentionBackward) -> Result<()> {
    let AttentionBackward { forward, d_out, d_qkv } = op;
    let run = |part: Part, [d_k, d_v]: &[Tensor; 2]| {
        let keys = 0..part.qkv.k.rows();
        let d_out = &d_out.row_range(part.rows.clone());
        let d_qkv = Qkv {
            q: d_qkv.q.row_range(part.rows.clone()),
            k: d_k.row_range(keys.clone()),
            v: d_v.row_range(keys),
        };
        part.run(|forward| device.run(AttentionBackward { forward, d_out, d_qkv: &d_qkv }))?;
        anyhow::Ok([d_qkv.k, d_qkv.v])
    };
    // Many segments add to a shared key's gradient, so it is summed in fp32.
    let sum_from = |of_roots: Tensor| {
        let sum = device.allocate_like(&d_qkv.k, Dtype::F32)?;
        device.copy(&of_roots, &sum.row_range(0..of_roots.rows()))?;
        device.zero(&sum.row_range(of_roots.rows()..sum.rows())).map(|()| sum)
    };
    let results = [d_qkv.k.clone(), d_qkv.v.clone()];
    let [d_k, d_v] = run(Part::of_roots(forks, forward), &results)?;
    let sums = [sum_from(d_k)?, sum_from(d_v)?];

    let copies = room_for_copies(device, forks, forward.qkv)?;
    let d_copies = room_for_copies(device, forks, forward.qkv)?;
    for branches in &forks.branches {
        let gradients = run(Part::gather(device, branches, forward, &copies)?, &d_copies)?;
        for (x, table) in gradients.iter().zip(&sums) {
            device.run(ScatterAddRows { x, groups: &branches.paths.groups, table })?;
        }
    }
    sums.iter().zip(&results).try_for_each(|(sum, result)| device.copy(sum, result))
}

fn room_for_copies(device: &dyn Backend, forks: &Forks, Qkv { k, .. }: &Qkv) -> Result<[Tensor; 2]> {
    let allocate = || device.allocate(forks.copied_rows, k.cols(), k.dtype());
    Ok([allocate()?, allocate()?])
}

/// The operands of one call, whose queries are these `rows`.
struct Part<'a> {
    params: AttentionParams<'a>,
    rows: std::ops::Range<usize>,
    qkv: Qkv,
    whole: Attention<'a>,
}

impl<'a> Part<'a> {
    fn of_roots(forks: &'a Forks, whole: Attention<'a>) -> Self {
        let rows = 0..forks.roots.tokens();
        let [q, k, v] = [&whole.qkv.q, &whole.qkv.k, &whole.qkv.v].map(|x| x.row_range(rows.clone()));
        let params = AttentionParams { sequences: &forks.roots, ..whole.params };
        Self { params, rows, qkv: Qkv { q, k, v }, whole }
    }

    /// Copies the keys and values that `branches` see.
    fn gather(
        device: &dyn Backend,
        branches: &'a Branches,
        whole: Attention<'a>,
        copies: &[Tensor; 2],
    ) -> Result<Self> {
        let Branches { rows, sequences, keys, paths } = branches;
        let [k, v] = copies.each_ref().map(|copy| copy.row_range(0..paths.rows.len()));
        for (table, out) in [(&whole.qkv.k, &k), (&whole.qkv.v, &v)] {
            device.run(GatherRows { table, indices: &paths.rows, addend: None, out })?;
        }
        let params = AttentionParams { sequences, keys: Some(keys), ..whole.params };
        Ok(Self {
            params,
            rows: rows.clone(),
            qkv: Qkv { q: whole.qkv.q.row_range(rows.clone()), k, v },
            whole,
        })
    }

    fn run(&self, run: impl FnOnce(Attention) -> Result<()>) -> Result<()> {
        let [out, lse] = [self.whole.out, self.whole.lse].map(|x| x.row_range(self.rows.clone()));
        run(Attention { params: self.params, qkv: &self.qkv, out: &out, lse: &lse })
    }
}
