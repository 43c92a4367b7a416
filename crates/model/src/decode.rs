//! A text that grows a token at a time, through the same layers that train.

use anyhow::Result;
use kernels::{Dtype, Tensor};

use crate::kv_cache::KvCache;
use crate::{Context, Decoder, Parameter, Runtime, Sequence};

pub struct DecodeSession<'a> {
    decoder: &'a Decoder,
    runtime: &'a Runtime,
    /// Flat and of the compute type, by parameter.
    weights: Vec<Option<Tensor>>,
    cache: KvCache,
}

impl Decoder {
    /// Of the weights, and of the keys and values of `tokens`.
    pub fn bytes_to_generate(&self, compute: Dtype, tokens: usize) -> usize {
        let (heads, weights) = (self.spec.heads, self.parameters.iter().map(Parameter::elements).sum());
        let cache = tokens.saturating_mul(2 * self.blocks.len() * heads.key_value * heads.dim);
        cache.saturating_add(weights).saturating_mul(compute.bytes())
    }
}

impl<'a> DecodeSession<'a> {
    /// `weights` holds every parameter. No more than `max_tokens` will be fed.
    pub fn new(
        decoder: &'a Decoder,
        runtime: &'a Runtime,
        weights: Vec<Tensor>,
        max_tokens: usize,
    ) -> Result<Self> {
        let cache = KvCache::new(runtime, &decoder.spec, max_tokens)?;
        Ok(Self { decoder, runtime, weights: weights.into_iter().map(Some).collect(), cache })
    }

    /// Takes the prompt, and after that one token a call. Returns the logits of the token that follows.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let Self { decoder, runtime, .. } = *self;
        let (first, count) = (self.cache.seen as u32, tokens.len() as u32);
        assert!(count == 1 || (first == 0 && count > 1), "{count} tokens after {first}");
        // A target picks the row that enters the head; its token is not read.
        let sequence = Sequence { tokens, targets: vec![(count - 1, 0)], dropout_key: None };
        let mut batch = decoder.batch(runtime, &[sequence])?;
        batch.positions.rows = runtime.device.indices(&Vec::from_iter(first..first + count))?;
        batch.cache = Some(self.cache.clone());

        let cx = Context { runtime, batch: &batch, weights: &self.weights, gradients: &[] };
        let (mut x, _) = decoder.embedding.forward(cx)?;
        for block in &decoder.blocks {
            (x, _) = block.forward(cx, &x, false)?;
        }
        self.cache.seen += tokens.len();
        runtime.device.read(&decoder.head.logits(cx, &x)?)
    }
}
