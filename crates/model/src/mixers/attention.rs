//! The attention branch: project, normalise heads, rotate, attend, project back.

use anyhow::Result;
use kernels::{Dtype, Qkv, Tensor};

use crate::context::DropoutSite;
use crate::layers::block::Branch;
use crate::layers::linear::{self, Destination, Linear};
use crate::layers::norm::{self, Norm};
use crate::params::Scope;
use crate::spec::{AttentionSpan, Heads, QkvNames};
use crate::{Context, ModelSpec};

pub(crate) struct Attention {
    block: usize,
    /// Queries, keys and values.
    projections: [Linear; 3],
    /// On the queries and the keys.
    head_norms: Option<[Norm; 2]>,
    heads: Heads,
    span: AttentionSpan,
    dropout: DropoutSite,
    output: Linear,
}

pub(crate) struct Saved {
    projections: [linear::Saved; 3],
    head_norms: Vec<norm::Saved>,
    qkv: Qkv,
    mixed: Tensor,
    stats: Tensor,
    output: linear::Saved,
}

impl Attention {
    pub(crate) fn declare(scope: &mut Scope, model: &ModelSpec, block: usize) -> Self {
        let ModelSpec { names, hidden_size, heads, biases, norms, .. } = *model;
        let (q, kv) = (heads.query * heads.dim, heads.key_value * heads.dim);
        let mut linear = |name, inputs, outputs, biased| {
            Linear::declare(scope.within(name), inputs, outputs, biased, names.input_major)
        };
        let projections = match names.qkv {
            QkvNames::Separate([query, key, value]) => [(query, q), (key, kv), (value, kv)]
                .map(|(name, outputs)| linear(name, hidden_size, outputs, biases.qkv)),
            QkvNames::Fused(name) => {
                let fused = linear(name, hidden_size, q + 2 * kv, biases.qkv);
                [0..q, q..q + kv, q + kv..q + 2 * kv].map(|outputs| fused.part(outputs))
            }
        };
        let output = linear(names.attention_out, q, hidden_size, biases.attention_out);
        let head_norm = |name| Norm::declare(scope.within(name), norms, heads.dim);
        let head_norms =
            norms.on_queries_and_keys.then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(head_norm));
        let dropout = DropoutSite::new(model.dropout.attention, &scope.within("probabilities").prefix);
        Self { block, projections, head_norms, heads, span: model.attention[block], dropout, output }
    }

    fn operation<'a>(&self, cx: Context<'a>) -> kernels::AttentionParams<'a> {
        kernels::AttentionParams {
            sequences: &cx.batch.sequences,
            heads: self.heads.query,
            kv_heads: self.heads.key_value,
            head_dim: self.heads.dim,
            scale: self.span.scale,
            window: self.span.window,
            dropout: cx.dropout(self.dropout),
        }
    }
}

fn rotate(cx: Context, Qkv { q, k, .. }: &Qkv, backward: bool) -> Result<()> {
    let Some(table) = &cx.runtime.rope_table else { return Ok(()) };
    [q, k].into_iter().try_for_each(|x| {
        cx.device().run(kernels::Rope { x, table, positions: &cx.batch.positions.rows, backward })
    })
}

impl Branch for Attention {
    type Saved = Saved;

    fn forward(&self, cx: Context, x: Tensor, y: Destination) -> Result<Saved> {
        let [query, key, value] = &self.projections;
        let (q, k, v) = (query.forward(cx, &x)?, key.forward(cx, &x)?, value.forward(cx, &x)?);
        let (mut qkv, projections) = (Qkv { q: q.0, k: k.0, v: v.0 }, [q.1, k.1, v.1]);
        let mut head_norms = Vec::new();
        for (norm, heads) in self.head_norms.iter().flatten().zip([&mut qkv.q, &mut qkv.k]) {
            let (normed, saved) = norm.forward(cx, heads, cx.compute())?;
            *heads = normed;
            head_norms.push(saved);
        }
        rotate(cx, &qkv, false)?;
        let mixed = cx.device().allocate_like(&qkv.q, cx.compute())?;
        let stats = cx.device().allocate(x.rows(), self.heads.query, Dtype::F32)?;
        match &cx.batch.cache {
            None => cx.device().run(kernels::Attention {
                params: self.operation(cx),
                qkv: &qkv,
                out: &mixed,
                lse: &stats,
            })?,
            Some(cache) => cache.attend(cx, self.block, self.operation(cx), &qkv, [&mixed, &stats])?,
        }
        let output = self.output.forward_into(cx, &mixed, y)?;
        Ok(Saved { projections, head_norms, qkv, mixed, stats, output })
    }

    fn backward(&self, cx: Context, saved: Saved, d_y: &Tensor, mut d_x: Destination) -> Result<()> {
        let Saved { projections, head_norms, qkv, mixed, stats, output } = saved;
        let d_mixed = self.output.backward(cx, output, d_y)?;
        let like = |tensor| cx.device().allocate_like(tensor, cx.compute());
        let d_qkv = Qkv { q: like(&qkv.q)?, k: like(&qkv.k)?, v: like(&qkv.v)? };
        let forward = kernels::Attention { params: self.operation(cx), qkv: &qkv, out: &mixed, lse: &stats };
        cx.device().run(kernels::AttentionBackward { forward, d_out: &d_mixed, d_qkv: &d_qkv })?;
        rotate(cx, &d_qkv, true)?;
        for ((norm, saved), d_heads) in
            self.head_norms.iter().flatten().zip(head_norms).zip([&d_qkv.q, &d_qkv.k])
        {
            norm.backward(cx, saved, d_heads, Destination::replacing(d_heads))?;
        }
        for ((layer, saved), d_output) in
            self.projections.iter().zip(projections).zip([d_qkv.q, d_qkv.k, d_qkv.v])
        {
            layer.backward_into(cx, saved, &d_output, d_x)?;
            d_x = Destination::adding_to(d_x.tensor);
        }
        Ok(())
    }
}
