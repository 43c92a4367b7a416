//! The KV cache of a text that is being generated, and a new token's attention over it.

use std::collections::BTreeMap;

use anyhow::Result;
use kernels::{Attention, AttentionParams, Backend, Dtype, Matmul, Qkv, Tensor};

/// A clone shares the tensors.
#[derive(Clone)]
pub(crate) struct KvCache {
    /// The keys and the values of each layer that makes them, [max_tokens, kv_heads · head_dim].
    layers: BTreeMap<usize, [Tensor; 2]>,
    /// The number of tokens that came before the running batch.
    pub(crate) len: usize,
}

impl KvCache {
    /// `kv_sizes` yields each layer with the size of one token's keys there.
    pub(crate) fn new(
        device: &dyn Backend,
        dtype: Dtype,
        kv_sizes: impl Iterator<Item = (usize, usize)>,
        max_tokens: usize,
    ) -> Result<Self> {
        let mut layers = BTreeMap::new();
        for (layer, kv_size) in kv_sizes {
            let allocate = || device.allocate(max_tokens, kv_size, dtype);
            layers.insert(layer, [allocate()?, allocate()?]);
        }
        Ok(Self { layers, len: 0 })
    }

    /// Stores the batch's keys and values, and attends. The batch is the prompt, or one token after it.
    pub(crate) fn attend(&self, device: &dyn Backend, layer: usize, attention: Attention) -> Result<()> {
        let Attention { params, qkv, .. } = attention;
        let [keys, values] = &self.layers[&layer];
        let end = self.len + qkv.q.rows();
        device.copy(&qkv.k, &keys.row_range(self.len..end))?;
        device.copy(&qkv.v, &values.row_range(self.len..end))?;
        if self.len == 0 {
            return device.run(attention);
        }
        let visible = end.saturating_sub(params.window.unwrap_or(end))..end;
        let cached =
            Qkv { q: qkv.q.clone(), k: keys.row_range(visible.clone()), v: values.row_range(visible) };
        attend_from_one_token(device, Attention { qkv: &cached, ..attention })
    }
}

/// Runs two matmuls for each KV head, whose rows are its query heads. The small softmax between them is on the host.
fn attend_from_one_token(device: &dyn Backend, Attention { params, qkv, out, lse }: Attention) -> Result<()> {
    let AttentionParams { heads, kv_heads, head_dim, scale, softcap, .. } = params;
    let queries = qkv.q.reshape(heads, head_dim);
    let out = out.reshape(heads, head_dim);
    let group = heads / kv_heads;
    let rows_of = |kv_head: usize, tensor: &Tensor| tensor.row_range(kv_head * group..(kv_head + 1) * group);
    let cols_of =
        |kv_head: usize, tensor: &Tensor| tensor.col_range(kv_head * head_dim..(kv_head + 1) * head_dim);

    let scores = device.allocate(heads, qkv.k.rows(), Dtype::F32)?;
    for kv_head in 0..kv_heads {
        let (queries, keys) = (rows_of(kv_head, &queries), cols_of(kv_head, &qkv.k));
        device.run(Matmul {
            transpose_b: true,
            scale,
            ..Matmul::new(&queries, &keys, &rows_of(kv_head, &scores))
        })?;
    }
    let mut on_host = device.read(&scores)?;
    if let Some(cap) = softcap {
        on_host.iter_mut().for_each(|score| *score = cap * (*score / cap).tanh());
    }
    device.write(&Vec::from_iter(on_host.chunks_mut(scores.cols()).map(softmax)), lse)?;
    let probabilities = device.allocate_like(&scores, out.dtype())?;
    device.write(&on_host, &probabilities)?;
    for kv_head in 0..kv_heads {
        let (probabilities, values) = (rows_of(kv_head, &probabilities), cols_of(kv_head, &qkv.v));
        device.run(Matmul::new(&probabilities, &values, &rows_of(kv_head, &out)))?;
    }
    Ok(())
}

/// Returns the log-sum-exp.
fn softmax(scores: &mut [f32]) -> f32 {
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - largest).exp());
    let sum = scores.iter().copied().map(f64::from).sum::<f64>() as f32;
    scores.iter_mut().for_each(|score| *score /= sum);
    largest + sum.ln()
}
