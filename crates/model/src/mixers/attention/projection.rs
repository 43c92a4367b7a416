//! From a sublayer's input to attention's: the QKV projections, QK norm and RoPE.
//!
//! Attention takes the queries, keys and values each as a tensor of its own, since cuDNN's backward pass is costly or
//! refused on a range of columns. The first pass over the projected columns also moves them there.

use std::ops::Range;

use anyhow::Result;
use kernels::{Rope, Tensor};

use super::{AttentionSpec, QkvSpec};
use crate::context::Context;
use crate::layers::Destination;
use crate::layers::linear::{self, Linear};
use crate::layers::norm::{self, Norm};
use crate::params::Scope;

pub(super) struct Projection {
    /// There is one, unless gated queries have their own.
    linears: Vec<Linear>,
    /// The queries, and then the keys and the values unless those are another layer's.
    inputs: Vec<Input>,
    gate: Option<Columns>,
}

pub(super) struct Saved {
    linears: Vec<linear::Saved>,
    /// There is one for each input.
    norms: Vec<Option<norm::Saved>>,
}

pub(super) struct Projected {
    /// There is one for each input.
    pub(super) inputs: Vec<Tensor>,
    /// The output gate, [tokens · heads, head_dim].
    pub(super) gate: Option<Tensor>,
}

/// Some of a linear layer's outputs.
#[derive(Clone, PartialEq)]
struct Columns {
    linear: usize,
    /// Where the outputs are grouped by head, each of this many groups has these columns.
    groups: usize,
    range: Range<usize>,
}

impl Columns {
    /// Returns [tokens · groups, columns].
    fn of(&self, projected: &[Tensor]) -> Tensor {
        let all = &projected[self.linear];
        all.reshape(all.rows() * self.groups, all.cols() / self.groups).col_range(self.range.clone())
    }
}

/// The queries, the keys or the values: rope(norm(some columns of the projection)).
struct Input {
    columns: Columns,
    norm: Option<Norm>,
    rope: Option<usize>,
    head_dim: usize,
}

impl Projection {
    pub(super) fn declare(scope: &mut Scope, spec: &AttentionSpec, hidden_size: usize) -> Self {
        let (heads, has_kv) = (spec.heads, spec.kv_from_layer.is_none());
        let (head_dim, q_size, kv_size) = (heads.head_dim, heads.query_size(), heads.kv_size());
        let plain = |linear, first, size| Columns { linear, groups: 1, range: first..first + size };
        let by_head = |part| Columns {
            linear: 0,
            groups: heads.num_heads,
            range: part * head_dim..(part + 1) * head_dim,
        };
        let side_by_side =
            [plain(0, 0, q_size), plain(0, q_size, kv_size), plain(0, q_size + kv_size, kv_size)];
        let (modules, columns) = match spec.qkv {
            QkvSpec::Separate { q, .. } if !has_kv => (vec![vec![(q, q_size)]], side_by_side),
            _ if !has_kv => unreachable!("only a separate projection can leave out the keys and values"),
            QkvSpec::Separate { q, k, v: Some(v) } => {
                (vec![vec![(q, q_size), (k, kv_size), (v, kv_size)]], side_by_side)
            }
            QkvSpec::Separate { q, k, v: None } => {
                let [queries, keys, _] = side_by_side;
                (vec![vec![(q, q_size), (k, kv_size)]], [queries, keys.clone(), keys])
            }
            QkvSpec::Gated { q, k, v } => (
                vec![vec![(q, 2 * q_size)], vec![(k, kv_size), (v, kv_size)]],
                [by_head(0), plain(1, 0, kv_size), plain(1, kv_size, kv_size)],
            ),
            QkvSpec::Fused(fused) => (vec![vec![(fused, q_size + 2 * kv_size)]], side_by_side),
            QkvSpec::FusedByHead(fused) => (vec![vec![(fused, 3 * q_size)]], [0, 1, 2].map(by_head)),
        };
        let linears =
            modules.into_iter().map(|parts| Linear::declare_fused(scope, hidden_size, parts)).collect();
        let settings = [(spec.q_norm, spec.q_rope), (spec.k_norm, spec.k_rope), (spec.v_norm, None)];
        let inputs = columns.into_iter().zip(settings).take(if has_kv { 3 } else { 1 }).map(
            |(columns, (norm, rope))| {
                let dim = if spec.norms_span_heads { columns.range.len() } else { head_dim };
                Input { columns, norm: norm.map(|norm| Norm::declare(scope, norm, dim)), rope, head_dim }
            },
        );
        let gate = matches!(spec.qkv, QkvSpec::Gated { .. }).then(|| by_head(1));
        Self { linears, inputs: inputs.collect(), gate }
    }

    pub(super) fn forward(&self, cx: Context, x: &Tensor) -> Result<(Projected, Saved)> {
        let (projected, linears): (Vec<_>, Vec<_>) =
            self.linears.iter().map(|linear| linear.forward(cx, x)).collect::<Result<_>>()?;
        let (inputs, norms) =
            self.inputs.iter().map(|input| input.forward(cx, &projected)).collect::<Result<_>>()?;
        let gate = self.gate.as_ref().map(|gate| gate.of(&projected));
        Ok((Projected { inputs, gate }, Saved { linears, norms }))
    }

    pub(super) fn backward(
        &self,
        cx: Context,
        saved: Saved,
        gradients: Projected,
        mut d_x: Destination,
    ) -> Result<()> {
        let device = cx.device();
        let allocate =
            |linear: &Linear| device.allocate(d_x.tensor.rows(), linear.out_features(), cx.compute());
        let d_projected: Vec<_> = self.linears.iter().map(allocate).collect::<Result<_>>()?;
        if let Some((columns, d_gate)) = self.gate.as_ref().zip(gradients.gate) {
            device.copy(&d_gate, &columns.of(&d_projected))?;
        }
        for (index, (norm, d_y)) in saved.norms.into_iter().zip(gradients.inputs).enumerate() {
            let input = &self.inputs[index];
            let d_columns = input.columns.of(&d_projected);
            // Values may be made of the keys' columns, whose gradient is then a sum.
            if self.inputs[..index].iter().any(|earlier| earlier.columns == input.columns) {
                input.backward(cx, norm, &d_y, &d_y)?;
                device.add(&d_y, &d_columns)?;
            } else {
                input.backward(cx, norm, &d_y, &d_columns)?;
            }
        }
        for ((linear, saved), d_y) in self.linears.iter().zip(saved.linears).zip(&d_projected) {
            linear.backward_into(cx, saved, d_y, d_x)?;
            d_x = Destination::adding_to(d_x.tensor);
        }
        Ok(())
    }
}

impl Input {
    fn forward(&self, cx: Context, projected: &[Tensor]) -> Result<(Tensor, Option<norm::Saved>)> {
        let x = self.columns.of(projected);
        let (y, saved) = match &self.norm {
            Some(norm) => norm.forward(cx, &x, cx.compute()).map(|(y, saved)| (y, Some(saved)))?,
            None if self.columns.groups > 1 => (cx.device().cast(&x, cx.compute())?, None),
            None => {
                let y = cx.device().allocate_like(&x, cx.compute())?;
                return self.rotate(cx, &x, &y, false).map(|()| (y, None));
            }
        };
        let y = y.reshape(y.rows() / self.columns.groups, y.cols() * self.columns.groups);
        self.rotate(cx, &y, &y, false).map(|()| (y, saved))
    }

    /// It may overwrite `d_y`, which may be `d_x`.
    fn backward(&self, cx: Context, saved: Option<norm::Saved>, d_y: &Tensor, d_x: &Tensor) -> Result<()> {
        if self.norm.is_none() && self.columns.groups == 1 {
            return self.rotate(cx, d_y, d_x, true);
        }
        self.rotate(cx, d_y, d_y, true)?;
        let d_y = d_y.reshape(d_x.rows(), d_x.cols());
        match self.norm.as_ref().zip(saved) {
            Some((norm, saved)) => norm.backward(cx, saved, &d_y, Destination::replacing(d_x)),
            None => cx.device().copy(&d_y, d_x),
        }
    }

    /// Without RoPE, this only copies `x` to `out`, unless it is there already.
    fn rotate(&self, cx: Context, x: &Tensor, out: &Tensor, backward: bool) -> Result<()> {
        let (head_dim, positions) = (self.head_dim, &cx.batch.position_rows.rows);
        match self.rope.map(|rope| &cx.runtime.rope_tables[rope]) {
            Some(table) => cx.device().run(Rope { x, head_dim, table, positions, backward, out }),
            None if x.address() == out.address() => Ok(()),
            None => cx.device().copy(x, out),
        }
    }
}
