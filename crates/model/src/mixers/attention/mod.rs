//! Causal self-attention: the QKV projections, QK norm, RoPE, attention, and the output projection.

mod spec;

use std::ops::Range;

use anyhow::Result;
use kernels::{AttentionBackward, AttentionParams, DropoutAdd, Dtype, Qkv, Rope, Tensor};
pub(crate) use spec::{AttentionSpec, Heads, QkvSpec};

use crate::context::{Context, DropoutSite};
use crate::layers::Destination;
use crate::layers::linear::{self, Linear};
use crate::layers::norm::{self, Norm};
use crate::params::Scope;
use crate::stream::{SideKey, SideValues};

pub(crate) struct Attention {
    spec: AttentionSpec,
    /// The layer that makes the keys and values: this one, unless they are shared.
    kv_layer: usize,
    /// This makes the queries, keys and values side by side. Under shared KV, a reader makes only the queries.
    projection: Linear,
    /// There is one for each of those.
    inputs: Vec<Input>,
    dropout: DropoutSite,
    output: Linear,
}

pub(crate) struct Saved {
    projection: linear::Saved,
    /// There is one for each input.
    norms: Vec<Option<norm::Saved>>,
    qkv: Qkv,
    attended: Tensor,
    lse: Tensor,
    output: linear::Saved,
}

impl Attention {
    pub(crate) fn declare(scope: &mut Scope, spec: &AttentionSpec, hidden_size: usize, layer: usize) -> Self {
        let (q_size, kv_size) = (spec.heads.query_size(), spec.heads.kv_size());
        let count = if spec.kv_from_layer.is_none() { 3 } else { 1 };
        let projection = match spec.qkv {
            QkvSpec::Separate { q, k, v } => {
                let modules = [(q, q_size), (k, kv_size), (v, kv_size)];
                Linear::declare_fused(scope, hidden_size, modules.into_iter().take(count))
            }
            QkvSpec::Fused(fused) => {
                assert!(count == 3, "a fused projection makes its own keys and values");
                Linear::declare(scope, fused, hidden_size, q_size + 2 * kv_size)
            }
        };
        let output = Linear::declare(scope, spec.output, q_size, hidden_size);
        let inputs = [
            (0..q_size, spec.q_norm, spec.rope),
            (q_size..q_size + kv_size, spec.k_norm, spec.rope),
            (q_size + kv_size..q_size + 2 * kv_size, None, None),
        ];
        let inputs = inputs.into_iter().take(count).map(|(columns, norm, rope)| Input {
            columns,
            norm: norm.map(|norm| Norm::declare(scope, norm, spec.heads.head_dim)),
            rope,
        });
        let inputs = inputs.collect();
        let dropout = DropoutSite::new(spec.dropout, &scope.within("probabilities").prefix);
        Self {
            spec: *spec,
            kv_layer: spec.kv_from_layer.unwrap_or(layer),
            projection,
            inputs,
            dropout,
            output,
        }
    }

    pub(crate) fn forward(
        &self,
        cx: Context,
        x: Tensor,
        side: &mut SideValues,
        y: Option<Destination>,
    ) -> Result<Saved> {
        let [keys, values] = self.side_keys();
        let (projected, projection) = self.projection.forward(cx, &x)?;
        let inputs = self.inputs.iter().map(|input| input.forward(cx, &projected));
        let (made, norms): (Vec<_>, Vec<_>) = inputs.collect::<Result<_>>()?;
        drop(projected);
        let qkv = match &made[..] {
            [q, k, v] => Qkv { q: q.clone(), k: k.clone(), v: v.clone() },
            _ => Qkv { q: made[0].clone(), k: side.get(keys), v: side.get(values) },
        };
        if self.spec.shares_kv {
            side.insert(keys, qkv.k.clone());
            side.insert(values, qkv.v.clone());
        }

        let attended = cx.device().allocate_like(&qkv.q, cx.compute())?;
        let lse = cx.device().allocate(x.rows(), self.spec.heads.num_heads, Dtype::F32)?;
        let attention = kernels::Attention { params: self.params(cx), qkv: &qkv, out: &attended, lse: &lse };
        match &cx.batch.kv_cache {
            None => cx.device().run(attention)?,
            Some(kv_cache) => kv_cache.attend(cx.device(), self.kv_layer, attention)?,
        }
        let output = self.output.forward_into(cx, &attended, y)?;
        Ok(Saved { projection, norms, qkv, attended, lse, output })
    }

    pub(crate) fn backward(
        &self,
        cx: Context,
        saved: Saved,
        d_y: &Tensor,
        d_side: &mut SideValues,
        d_x: Destination,
    ) -> Result<()> {
        let device = cx.device();
        let Saved { projection, norms, qkv, attended, lse, output } = saved;
        let d_attended = self.output.backward(cx, output, d_y)?;
        let like = |tensor| device.allocate_like(tensor, cx.compute());
        let d_qkv = Qkv { q: like(&qkv.q)?, k: like(&qkv.k)?, v: like(&qkv.v)? };
        let forward = kernels::Attention { params: self.params(cx), qkv: &qkv, out: &attended, lse: &lse };
        device.run(AttentionBackward { forward, d_out: &d_attended, d_qkv: &d_qkv })?;
        drop((qkv, attended, d_attended));

        for (key, gradient) in self.side_keys().into_iter().zip([&d_qkv.k, &d_qkv.v]) {
            if self.spec.kv_from_layer.is_some() {
                d_side.add_gradient(device, key, gradient)?;
            } else if let Some(from_readers) = d_side.take(key) {
                device.run(DropoutAdd {
                    x: &from_readers,
                    dropout: None,
                    addend: Some(gradient),
                    out: gradient,
                })?;
            }
        }
        let d_projected = device.allocate(d_y.rows(), self.projection.out_features(), cx.compute())?;
        for ((input, norm), gradient) in self.inputs.iter().zip(norms).zip([d_qkv.q, d_qkv.k, d_qkv.v]) {
            input.backward(cx, norm, &gradient, &d_projected)?;
        }
        self.projection.backward_into(cx, projection, &d_projected, d_x)
    }

    fn side_keys(&self) -> [SideKey; 2] {
        [SideKey::Keys(self.kv_layer), SideKey::Values(self.kv_layer)]
    }

    fn params<'a>(&self, cx: Context<'a>) -> AttentionParams<'a> {
        let AttentionSpec { heads, scale, window, .. } = self.spec;
        AttentionParams {
            sequences: &cx.batch.sequences,
            heads: heads.num_heads,
            kv_heads: heads.num_kv_heads,
            head_dim: heads.head_dim,
            scale,
            window,
            dropout: cx.dropout(self.dropout),
        }
    }
}

/// The queries, the keys or the values: rope(norm(some columns of the projection)).
///
/// Attention takes each as a tensor of its own, since cuDNN's backward pass is costly or refused on a range of columns.
/// The first pass over the columns also moves them there.
struct Input {
    columns: Range<usize>,
    norm: Option<Norm>,
    rope: Option<usize>,
}

impl Input {
    fn forward(&self, cx: Context, projected: &Tensor) -> Result<(Tensor, Option<norm::Saved>)> {
        let x = projected.col_range(self.columns.clone());
        let Some(norm) = &self.norm else {
            let y = cx.device().allocate_like(&x, cx.compute())?;
            return self.rotate(cx, &x, &y, false).map(|()| (y, None));
        };
        let (y, saved) = norm.forward(cx, &x, cx.compute())?;
        self.rotate(cx, &y, &y, false).map(|()| (y, Some(saved)))
    }

    /// It may overwrite `d_y`.
    fn backward(
        &self,
        cx: Context,
        saved: Option<norm::Saved>,
        d_y: &Tensor,
        d_projected: &Tensor,
    ) -> Result<()> {
        let d_x = d_projected.col_range(self.columns.clone());
        let Some((norm, saved)) = self.norm.as_ref().zip(saved) else {
            return self.rotate(cx, d_y, &d_x, true);
        };
        self.rotate(cx, d_y, d_y, true)?;
        norm.backward(cx, saved, d_y, Destination::replacing(&d_x))
    }

    /// Without RoPE, this only copies `x` to `out`, unless it is there already.
    fn rotate(&self, cx: Context, x: &Tensor, out: &Tensor, backward: bool) -> Result<()> {
        match self.rope.map(|rope| &cx.runtime.rope_tables[rope]) {
            Some(table) => {
                cx.device().run(Rope { x, table, positions: &cx.batch.positions.rows, backward, out })
            }
            None if x.address() == out.address() => Ok(()),
            None => cx.device().copy(x, out),
        }
    }
}
