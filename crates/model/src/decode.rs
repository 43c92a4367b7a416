//! Incremental decoding: a text that grows a token at a time, through the same layers that train.

use anyhow::Result;
use kernels::Dtype;

use crate::batch::Sequence;
use crate::context::Runtime;
use crate::decoder::{Decoder, Keep, WeightProvider};
use crate::kv_cache::KvCache;
use crate::mixer_states::MixerStates;
use crate::mixers::MixerSpec;
use crate::params::Parameter;

pub struct DecodeSession<'a> {
    decoder: &'a Decoder,
    runtime: &'a Runtime,
    kv_cache: KvCache,
    mixer_states: MixerStates,
    /// All that has been fed.
    tokens: Vec<u32>,
}

impl Decoder {
    /// Counts the bytes of the weights, of the mixers' states and of a KV cache for `tokens`.
    pub fn bytes_to_generate(&self, compute: Dtype, tokens: usize) -> usize {
        let weight_bytes = |parameter: &Parameter| parameter.storage.bytes(parameter.elements(), compute);
        let cached_per_token: usize = self.kv_sizes().map(|(_, kv_size)| 2 * kv_size).sum();
        let cache_bytes = tokens.saturating_mul(cached_per_token * compute.bytes());
        let state_bytes = self.spec.mixers().map(|(_, mixer)| match mixer {
            MixerSpec::DeltaNet(spec) => spec.state_bytes(compute),
            MixerSpec::ShortConv(spec) => (spec.conv.width - 1) * self.spec.hidden_size * compute.bytes(),
            MixerSpec::Attention(_) | MixerSpec::Mlp(_) | MixerSpec::Moe(_) => 0,
        });
        cache_bytes
            .saturating_add(state_bytes.sum())
            .saturating_add(self.parameters.iter().map(weight_bytes).sum())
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
        Ok(Self { decoder, runtime, kv_cache, mixer_states: MixerStates::default(), tokens: Vec::new() })
    }

    /// Takes the prompt (the prefill), and after that one token a call. Returns the logits of the next token.
    pub fn feed(&mut self, provider: &mut impl WeightProvider, tokens: &[u32]) -> Result<Vec<f32>> {
        let Self { decoder, runtime, .. } = *self;
        let fed = self.tokens.len();
        assert!(tokens.len() == 1 || (fed == 0 && tokens.len() > 1), "{} tokens after {fed}", tokens.len());
        self.tokens.extend(tokens);
        // Under LongRoPE, a text that outgrows the short context turns at other rates, so all of it runs again.
        let first_row = decoder.spec.first_position_row(self.tokens.len());
        if first_row != decoder.spec.first_position_row(fed) {
            (self.kv_cache.len, self.mixer_states) = (0, MixerStates::default());
        }
        let (first, end) = (self.kv_cache.len, self.tokens.len());
        // A target picks the row that enters the head; its token is not read.
        let targets = vec![((end - first - 1) as u32, 0)];
        let mut batch = decoder.batch(runtime, &[Sequence::new(&self.tokens[first..], targets)])?;
        let rows = (first..end).map(|position| (first_row + position) as u32);
        batch.position_rows.rows = runtime.device.indices(&Vec::from_iter(rows))?;
        batch.kv_cache = Some(self.kv_cache.clone());
        batch.mixer_states = Some(self.mixer_states.clone());

        let activations = decoder.forward(provider, runtime, &batch, Keep::Nothing)?;
        self.kv_cache.len = end;
        decoder.logits(provider, &activations)
    }
}
