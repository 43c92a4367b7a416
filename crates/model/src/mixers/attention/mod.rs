//! Causal self-attention: the projections, attention, optional sinks and gate, and the output projection.

mod forks;
mod projection;
mod spec;

use anyhow::Result;
use kernels::{
    Activation, AttentionBackward, AttentionParams, AttentionSinks, AttentionSinksBackward, Dtype, Qkv,
    Tensor,
};
use projection::{Projected, Projection};
pub(crate) use spec::{AttentionSpec, Heads, QkvSpec};

use super::gate;
use crate::context::{Context, DropoutSite};
use crate::layers::Destination;
use crate::layers::linear::{self, Linear};
use crate::params::{ParamRef, Role, Scope};
use crate::stream::{SideKey, SideValues};

pub(crate) struct Attention {
    spec: AttentionSpec,
    /// The layer that makes the keys and values: this one, unless they are shared.
    kv_layer: usize,
    projection: Projection,
    sinks: Option<ParamRef>,
    dropout: DropoutSite,
    output: Linear,
}

pub(crate) struct Saved {
    projection: projection::Saved,
    qkv: Qkv,
    gate: Option<Tensor>,
    attended: Tensor,
    lse: Tensor,
    output: linear::Saved,
}

impl Attention {
    pub(crate) fn declare(scope: &mut Scope, spec: &AttentionSpec, hidden_size: usize, layer: usize) -> Self {
        Self {
            spec: *spec,
            kv_layer: spec.kv_from_layer.unwrap_or(layer),
            projection: Projection::declare(scope, spec, hidden_size),
            sinks: spec.sinks.map(|name| scope.parameter(name, Role::Other, &[spec.heads.num_heads])),
            dropout: DropoutSite::new(spec.dropout, &scope.within("probabilities").prefix),
            output: Linear::declare(scope, spec.output, spec.heads.query_size(), hidden_size),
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
        let (Projected { inputs, gate }, projection) = self.projection.forward(cx, &x)?;
        let qkv = match &inputs[..] {
            [q, k, v] => Qkv { q: q.clone(), k: k.clone(), v: v.clone() },
            _ => Qkv { q: inputs[0].clone(), k: side.get(keys), v: side.get(values) },
        };
        if self.spec.shares_kv {
            side.insert(keys, qkv.k.clone());
            side.insert(values, qkv.v.clone());
        }

        let attended = cx.device().allocate_like(&qkv.q, cx.compute())?;
        let lse = cx.device().allocate(x.rows(), self.spec.heads.num_heads, Dtype::F32)?;
        let attention = kernels::Attention { params: self.params(cx), qkv: &qkv, out: &attended, lse: &lse };
        match (&cx.batch.kv_cache, &cx.batch.forks) {
            (None, None) => cx.device().run(attention)?,
            (None, Some(tree)) => forks::forward(cx.device(), tree, attention)?,
            (Some(kv_cache), _) => {
                if self.spec.kv_from_layer.is_none() {
                    kv_cache.store(cx.device(), self.kv_layer, &qkv)?;
                }
                kv_cache.attend(cx.device(), self.kv_layer, attention)?;
            }
        }
        if let Some(sinks) = self.sinks {
            cx.device().run(AttentionSinks { sinks: &cx.weight(sinks)?, out: &attended, lse: &lse })?;
        }
        let output = match &gate {
            None => self.output.forward_into(cx, &attended, y)?,
            Some(gate) => {
                let by_head = attended.reshape(gate.rows(), gate.cols());
                let gated = gate::forward(cx, Activation::Sigmoid, gate, Some(&by_head))?;
                let mut output =
                    self.output.forward_into(cx, &gated.reshape(x.rows(), attended.cols()), y)?;
                output.x = None;
                output
            }
        };
        Ok(Saved { projection, qkv, gate, attended, lse, output })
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
        let Saved { projection, qkv, gate, attended, lse, output } = saved;
        let like = |tensor| device.allocate_like(tensor, cx.compute());
        let d_attended = match &gate {
            None => self.output.backward(cx, output, d_y)?,
            Some(gate) => {
                // In place, the gate and a copy of its factor become their gradients.
                let d_attended = like(&attended)?;
                device.copy(&attended, &d_attended)?;
                let by_head = d_attended.reshape(gate.rows(), gate.cols());
                gate::backward(cx, (&self.output, output), d_y, Activation::Sigmoid, (gate, Some(&by_head)))?;
                d_attended
            }
        };
        let d_qkv = Qkv { q: like(&qkv.q)?, k: like(&qkv.k)?, v: like(&qkv.v)? };
        let forward = kernels::Attention { params: self.params(cx), qkv: &qkv, out: &attended, lse: &lse };
        let backward = AttentionBackward { forward, d_out: &d_attended, d_qkv: &d_qkv };
        match &cx.batch.forks {
            None => device.run(backward)?,
            Some(tree) => forks::backward(device, tree, backward)?,
        }
        if let Some((sinks, d_sinks)) = self.sinks.and_then(|sinks| Some((sinks, cx.gradient(sinks)?))) {
            let forward = AttentionSinks { sinks: &cx.weight(sinks)?, out: &attended, lse: &lse };
            device.run(AttentionSinksBackward { forward, d_out: &d_attended, d_sinks: &d_sinks })?;
        }
        drop((qkv, attended, d_attended));

        for (key, gradient) in self.side_keys().into_iter().zip([&d_qkv.k, &d_qkv.v]) {
            if self.spec.kv_from_layer.is_some() {
                d_side.add_gradient(device, key, gradient)?;
            } else if let Some(from_readers) = d_side.take(key) {
                device.add(&from_readers, gradient)?;
            }
        }
        self.projection.backward(
            cx,
            projection,
            Projected { inputs: vec![d_qkv.q, d_qkv.k, d_qkv.v], gate },
            d_x,
        )
    }

    fn side_keys(&self) -> [SideKey; 2] {
        [SideKey::Keys(self.kv_layer), SideKey::Values(self.kv_layer)]
    }

    fn params<'a>(&self, cx: Context<'a>) -> AttentionParams<'a> {
        let AttentionSpec { heads, scale, softcap, window, .. } = self.spec;
        AttentionParams {
            sequences: &cx.batch.sequences,
            keys: None,
            heads: heads.num_heads,
            kv_heads: heads.num_kv_heads,
            head_dim: heads.head_dim,
            scale,
            softcap,
            window,
            dropout: cx.dropout(self.dropout),
        }
    }
}
