//! Causal self-attention: the QKV projections, QK norm, RoPE, attention, and the output projection.

mod spec;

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
    q: Projection,
    /// Under shared KV, a reader has neither of these.
    kv: Option<[Projection; 2]>,
    dropout: DropoutSite,
    output: Linear,
}

pub(crate) struct Saved {
    q: ProjectionSaved,
    kv: Option<[ProjectionSaved; 2]>,
    qkv: Qkv,
    attended: Tensor,
    lse: Tensor,
    output: linear::Saved,
}

impl Attention {
    pub(crate) fn declare(scope: &mut Scope, spec: &AttentionSpec, hidden_size: usize, layer: usize) -> Self {
        let (q_size, kv_size) = (spec.heads.query_size(), spec.heads.kv_size());
        let has_own_kv = spec.kv_from_layer.is_none();
        let (q, kv) = match spec.qkv {
            QkvSpec::Separate { q, k, v } => {
                let q = Linear::declare(scope, q, hidden_size, q_size);
                (
                    q,
                    has_own_kv
                        .then(|| [k, v].map(|linear| Linear::declare(scope, linear, hidden_size, kv_size))),
                )
            }
            QkvSpec::Fused(fused) => {
                assert!(has_own_kv, "a fused projection makes its own keys and values");
                let fused = Linear::declare(scope, fused, hidden_size, q_size + 2 * kv_size);
                let kv = [q_size, q_size + kv_size].map(|first| fused.split(first..first + kv_size));
                (fused.split(0..q_size), Some(kv))
            }
        };
        let output = Linear::declare(scope, spec.output, q_size, hidden_size);
        let mut rotated = |linear, norm: Option<_>| Projection {
            linear,
            norm: norm.map(|norm| Norm::declare(scope, norm, spec.heads.head_dim)),
            rope: spec.rope,
        };
        let q = rotated(q, spec.q_norm);
        let kv = kv.map(|[k, v]| [rotated(k, spec.k_norm), Projection { linear: v, norm: None, rope: None }]);
        let dropout = DropoutSite::new(spec.dropout, &scope.within("probabilities").prefix);
        Self { spec: *spec, kv_layer: spec.kv_from_layer.unwrap_or(layer), q, kv, dropout, output }
    }

    pub(crate) fn forward(
        &self,
        cx: Context,
        x: Tensor,
        side: &mut SideValues,
        y: Destination,
    ) -> Result<Saved> {
        let [keys, values] = self.side_keys();
        let (q, q_saved) = self.q.forward(cx, &x)?;
        let (qkv, kv_saved) = match &self.kv {
            Some([k, v]) => {
                let (k, k_saved) = k.forward(cx, &x)?;
                let (v, v_saved) = v.forward(cx, &x)?;
                (Qkv { q, k, v }, Some([k_saved, v_saved]))
            }
            None => (Qkv { q, k: side.get(keys), v: side.get(values) }, None),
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
        Ok(Saved { q: q_saved, kv: kv_saved, qkv, attended, lse, output })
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
        let Saved { q, kv, qkv, attended, lse, output } = saved;
        let d_attended = self.output.backward(cx, output, d_y)?;
        let like = |tensor| device.allocate_like(tensor, cx.compute());
        let d_qkv = Qkv { q: like(&qkv.q)?, k: like(&qkv.k)?, v: like(&qkv.v)? };
        let forward = kernels::Attention { params: self.params(cx), qkv: &qkv, out: &attended, lse: &lse };
        device.run(AttentionBackward { forward, d_out: &d_attended, d_qkv: &d_qkv })?;

        self.q.backward(cx, q, d_qkv.q, d_x)?;
        let d_kv = self.side_keys().into_iter().zip([d_qkv.k, d_qkv.v]);
        let Some((projections, saved)) = self.kv.as_ref().zip(kv) else {
            for (key, gradient) in d_kv {
                d_side.add_gradient(device, key, &gradient)?;
            }
            return Ok(());
        };
        for ((projection, saved), (key, gradient)) in projections.iter().zip(saved).zip(d_kv) {
            if let Some(from_readers) = d_side.take(key) {
                device.run(DropoutAdd {
                    x: &from_readers,
                    dropout: None,
                    addend: Some(&gradient),
                    out: &gradient,
                })?;
            }
            projection.backward(cx, saved, gradient, Destination::adding_to(d_x.tensor))?;
        }
        Ok(())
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

/// Makes the queries, the keys or the values: rope(norm(linear(x))).
struct Projection {
    linear: Linear,
    norm: Option<Norm>,
    rope: Option<usize>,
}

struct ProjectionSaved {
    linear: linear::Saved,
    norm: Option<norm::Saved>,
}

impl Projection {
    fn forward(&self, cx: Context, x: &Tensor) -> Result<(Tensor, ProjectionSaved)> {
        let (projected, linear) = self.linear.forward(cx, x)?;
        let (y, norm) = norm::forward_or_cast(self.norm.as_ref(), cx, &projected, cx.compute())?;
        self.rope_in_place(cx, &y, false)?;
        Ok((y, ProjectionSaved { linear, norm }))
    }

    fn backward(&self, cx: Context, saved: ProjectionSaved, d_y: Tensor, d_x: Destination) -> Result<()> {
        self.rope_in_place(cx, &d_y, true)?;
        if let Some((norm, saved)) = self.norm.as_ref().zip(saved.norm) {
            norm.backward(cx, saved, &d_y, Destination::replacing(&d_y))?;
        }
        self.linear.backward_into(cx, saved.linear, &d_y, d_x)
    }

    fn rope_in_place(&self, cx: Context, x: &Tensor, backward: bool) -> Result<()> {
        let Some(rope) = self.rope else { return Ok(()) };
        let table = &cx.runtime.rope_tables[rope];
        cx.device().run(Rope { x, table, positions: &cx.batch.positions.rows, backward })
    }
}
