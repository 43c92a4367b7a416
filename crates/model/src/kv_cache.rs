//! The keys and values of a text that is being generated, and a new token's attention over them.

use anyhow::Result;
use kernels::{AttentionParams, Dtype, Matmul, Qkv, Tensor};

use crate::{Context, ModelSpec, Runtime};

#[derive(Clone)]
pub(crate) struct KvCache {
    /// Each block's keys and values, [most tokens, kv_heads · head_dim].
    blocks: Vec<[Tensor; 2]>,
    /// The tokens that came before the running batch.
    pub(crate) seen: usize,
}

impl KvCache {
    pub(crate) fn new(runtime: &Runtime, model: &ModelSpec, max_tokens: usize) -> Result<Self> {
        let width = model.heads.key_value * model.heads.dim;
        let room = || runtime.device.allocate(max_tokens, width, runtime.compute);
        let blocks = model.attention.iter().map(|_| Ok([room()?, room()?])).collect::<Result<_>>()?;
        Ok(Self { blocks, seen: 0 })
    }

    /// Keeps the batch's keys and values, and attends. The batch is the prompt, or one token after it.
    pub(crate) fn attend(
        &self,
        cx: Context,
        block: usize,
        attention: AttentionParams,
        qkv: &Qkv,
        [out, stats]: [&Tensor; 2],
    ) -> Result<()> {
        let end = self.seen + qkv.q.rows();
        for (new, kept) in [&qkv.k, &qkv.v].into_iter().zip(&self.blocks[block]) {
            cx.device().copy(new, &kept.row_range(self.seen..end))?;
        }
        if self.seen == 0 {
            return cx.device().run(kernels::Attention { params: attention, qkv, out, lse: stats });
        }
        let visible = end.saturating_sub(attention.window.unwrap_or(end))..end;
        let [k, v] = self.blocks[block].each_ref().map(|kept| kept.row_range(visible.clone()));
        attend_from_one_token(cx, attention, &Qkv { q: qkv.q.clone(), k, v }, out)
    }
}

/// Two products for each key head, whose rows are its query heads. The softmax between them is too small to
/// earn a kernel.
fn attend_from_one_token(cx: Context, attention: AttentionParams, qkv: &Qkv, out: &Tensor) -> Result<()> {
    let (AttentionParams { heads, kv_heads, head_dim, scale, .. }, device) = (attention, cx.device());
    let (queries, out, group) =
        (qkv.q.reshape(heads, head_dim), out.reshape(heads, head_dim), heads / kv_heads);
    let rows_of = |head: usize, tensor: &Tensor| tensor.row_range(head * group..(head + 1) * group);
    let cols_of = |head: usize, tensor: &Tensor| tensor.col_range(head * head_dim..(head + 1) * head_dim);

    let scores = device.allocate(heads, qkv.k.rows(), Dtype::F32)?;
    for head in 0..kv_heads {
        let (queries, keys) = (rows_of(head, &queries), cols_of(head, &qkv.k));
        let out = rows_of(head, &scores);
        let product = Matmul { transpose_b: true, scale, ..Matmul::new(&queries, &keys, &out) };
        device.run(product)?;
    }
    let (mut values, shares) = (device.read(&scores)?, device.allocate_like(&scores, cx.compute())?);
    values.chunks_mut(scores.cols()).for_each(softmax);
    device.write(&values, &shares)?;
    (0..kv_heads).try_for_each(|head| {
        device.run(Matmul::new(&rows_of(head, &shares), &cols_of(head, &qkv.v), &rows_of(head, &out)))
    })
}

fn softmax(scores: &mut [f32]) {
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - largest).exp());
    let sum = scores.iter().copied().map(f64::from).sum::<f64>() as f32;
    scores.iter_mut().for_each(|score| *score /= sum);
}
