//! Incremental decoding: a text that grows a token at a time, through the same layers that train.

use anyhow::Result;
use kernels::Dtype;

use crate::batch::Sequence;
use crate::context::Runtime;
use crate::decoder::{Decoder, Keep, WeightProvider};
use crate::kv_cache::KvCache;
use crate::params::Parameter;

pub struct DecodeSession<'a> {
    decoder: &'a Decoder,
    runtime: &'a Runtime,
    kv_cache: KvCache,
}

impl Decoder {
    /// Counts the bytes of the weights and of a KV cache for `tokens`.
    pub fn bytes_to_generate(&self, compute: Dtype, tokens: usize) -> usize {
        let weight_bytes = |parameter: &Parameter| parameter.storage.bytes(parameter.elements(), compute);
        let cached_per_token: usize = self.kv_sizes().map(|(_, kv_size)| 2 * kv_size).sum();
        let cache_bytes = tokens.saturating_mul(cached_per_token * compute.bytes());
        cache_bytes.saturating_add(self.parameters.iter().map(weight_bytes).sum())
    }

    /// Yields each layer that makes keys and values, with the size of one token's keys there.
    fn kv_sizes(&self) -> impl Iterator<Item = (usize, usize)> {
        let makers = self.spec.attentions().filter(|(_, attention)| attention.kv_from_layer.is_none());
        makers.map(|(layer, attention)| (layer, attention.heads.kv_size()))
    }
}

impl<'a> DecodeSession<'a> {
    /// No more than `max_tokens` will be fed.
    pub fn new(decoder: &'a Decoder, runtime: &'a Runtime, max_tokens: usize) -> Result<Self> {
        let kv_cache = KvCache::new(&*runtime.device, runtime.compute, decoder.kv_sizes(), max_tokens)?;
        Ok(Self { decoder, runtime, kv_cache })
    }

    /// Takes the prompt (the prefill), and after that one token a call. Returns the logits of the next token.
    pub fn feed(&mut self, provider: &mut impl WeightProvider, tokens: &[u32]) -> Result<Vec<f32>> {
        let Self { decoder, runtime, .. } = *self;
        let first = self.kv_cache.len as u32;
        let count = tokens.len() as u32;
        assert!(count == 1 || (first == 0 && count > 1), "{count} tokens after {first}");
        // A target picks the row that enters the head; its token is not read.
        let sequence = Sequence { tokens, targets: vec![(count - 1, 0)], dropout_key: None };
        let mut batch = decoder.batch(runtime, &[sequence])?;
        batch.positions.rows = runtime.device.indices(&Vec::from_iter(first..first + count))?;
        batch.kv_cache = Some(self.kv_cache.clone());

        let activations = decoder.forward(provider, runtime, &batch, Keep::Nothing)?;
        self.kv_cache.len += tokens.len();
        runtime.device.read(&decoder.logits(provider, &activations)?)
    }
}
