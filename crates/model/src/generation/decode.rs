//! Incremental decoding: texts that grow a token at a time, together, through the same layers that train.

use anyhow::Result;
use kernels::Dtype;

use crate::batch::Sequence;
use crate::batch::kv_cache::{KvCache, Piece};
use crate::batch::mixer_states::MixerStates;
use crate::context::Runtime;
use crate::decoder::{Decoder, Keep};
use crate::mixers::MixerSpec;
use crate::provider::WeightProvider;

pub(crate) struct DecodeSession<'a> {
    decoder: &'a Decoder,
    runtime: &'a Runtime,
    kv_cache: KvCache,
    mixer_states: MixerStates,
    texts: Vec<Text>,
    /// A pass takes at most this many tokens of prompts, and one token of each other text.
    prefill_tokens: usize,
}

#[derive(Clone, Default)]
struct Text {
    tokens: Vec<u32>,
    /// This many of the tokens have been through the model.
    cached: usize,
}

/// What a pass predicts for a text whose tokens have all been through the model.
pub(crate) struct Prediction<'a> {
    pub(crate) text: usize,
    pub(crate) logits: &'a [f32],
}

/// The logits after each piece of a pass.
#[derive(Default)]
pub(crate) struct PassLogits {
    /// [pieces, vocab_size]
    logits: Vec<f32>,
    /// Each piece's text, unless more of that text is still to come.
    texts: Vec<Option<usize>>,
}

impl PassLogits {
    pub(crate) fn predictions(&self) -> impl Iterator<Item = Prediction<'_>> {
        self.texts.iter().enumerate().filter_map(|(piece, &text)| {
            let vocab_size = self.logits.len() / self.texts.len();
            Some(Prediction { text: text?, logits: &self.logits[piece * vocab_size..][..vocab_size] })
        })
    }
}

impl Decoder {
    /// Counts the bytes of the weights, held whole on one device.
    pub fn resident_bytes(&self, compute: Dtype) -> usize {
        self.parameters.iter().map(|parameter| parameter.storage.bytes(parameter.elements(), compute)).sum()
    }

    /// Counts the bytes that one text of up to `tokens` adds: its KV cache, its mixers' states and its logits.
    pub fn bytes_to_generate(&self, compute: Dtype, tokens: usize) -> usize {
        let cached_per_token: usize = self.kv_sizes().map(|(_, kv_size)| 2 * kv_size).sum();
        let cache_bytes = tokens.saturating_mul(cached_per_token * compute.bytes());
        let state_bytes = self.spec.mixers().map(|(_, mixer)| match mixer {
            MixerSpec::DeltaNet(spec) => spec.state_bytes(compute),
            MixerSpec::ShortConv(spec) => (spec.conv.width - 1) * self.spec.hidden_size * compute.bytes(),
            MixerSpec::Attention(_) | MixerSpec::Mlp(_) | MixerSpec::Moe(_) => 0,
        });
        let logit_bytes = self.spec.vocab_size() * size_of::<f32>();
        cache_bytes.saturating_add(state_bytes.sum::<usize>() + logit_bytes)
    }

    /// Yields each layer that makes keys and values, with the size of one token's keys there.
    fn kv_sizes(&self) -> impl Iterator<Item = (usize, usize)> {
        let makers = self.spec.attentions().filter(|(_, attention)| attention.kv_from_layer.is_none());
        makers.map(|(layer, attention)| (layer, attention.heads.kv_size()))
    }
}

impl<'a> DecodeSession<'a> {
    /// Starts with an empty text for each of `capacities`, which is the most tokens that it will be given.
    pub(crate) fn new(
        decoder: &'a Decoder,
        runtime: &'a Runtime,
        capacities: &[usize],
        prefill_tokens: usize,
    ) -> Result<Self> {
        assert!(prefill_tokens > 0, "a pass must take some of a prompt");
        Ok(Self {
            decoder,
            runtime,
            kv_cache: KvCache::new(&*runtime.device, runtime.compute, decoder.kv_sizes(), capacities)?,
            mixer_states: MixerStates::new(capacities.len()),
            texts: vec![Text::default(); capacities.len()],
            prefill_tokens,
        })
    }

    /// Gives a text more tokens. One that gets none takes no part in the passes.
    pub(crate) fn extend(&mut self, index: usize, tokens: &[u32]) {
        let (spec, text) = (&self.decoder.spec, &mut self.texts[index]);
        let first_row = spec.first_position_row(text.tokens.len());
        text.tokens.extend(tokens);
        assert!(text.tokens.len() <= self.kv_cache.capacity(index), "text {index} outgrows its cache");
        // Under LongRoPE, a text that outgrows the short context turns at other rates, so all of it runs again.
        if text.cached > 0 && first_row != spec.first_position_row(text.tokens.len()) {
            text.cached = 0;
            self.kv_cache.clear(index);
        }
    }

    /// Visits each unit exactly once, even with no token to take, so that ranks which share weights stay in step.
    pub(crate) fn pass(&mut self, provider: &mut impl WeightProvider) -> Result<PassLogits> {
        let Self { decoder, runtime, .. } = *self;
        let (device, pieces) = (&*runtime.device, self.next_pieces());

        if pieces.is_empty() {
            let batch = decoder.batch(runtime, &[predicting_next(&[0])])?;
            decoder.forward(provider, runtime, &batch, Keep::Nothing)?;
            decoder.skip_head(provider)?;
            return Ok(PassLogits::default());
        }

        let (mut sequences, mut position_rows) = (Vec::new(), Vec::new());
        for Piece { text, positions } in &pieces {
            let tokens = &self.texts[*text].tokens;
            let first_row = decoder.spec.first_position_row(tokens.len());
            sequences.push(predicting_next(&tokens[positions.clone()]));
            position_rows.extend(positions.clone().map(|position| (first_row + position) as u32));
        }
        let mut batch = decoder.batch(runtime, &sequences)?;
        batch.position_rows.rows = device.indices(&position_rows)?;
        let windows = decoder.spec.attentions().map(|(_, attention)| attention.window);
        batch.kv_cache = Some(self.kv_cache.for_pass(device, &pieces, windows)?);
        batch.mixer_states = Some(self.mixer_states.for_pass(device, &pieces)?);
        let activations = decoder.forward(provider, runtime, &batch, Keep::Nothing)?;
        let logits = decoder.logits(provider, &activations)?;

        let mut texts = Vec::new();
        for Piece { text, positions } in pieces {
            self.texts[text].cached = positions.end;
            texts.push((positions.end == self.texts[text].tokens.len()).then_some(text));
        }
        Ok(PassLogits { logits, texts })
    }

    /// Where a text is cut into pieces does not depend on the other texts, so neither does its rounding.
    fn next_pieces(&self) -> Vec<Piece> {
        let (mut pieces, mut room) = (Vec::new(), self.prefill_tokens);
        for (text, Text { tokens, cached }) in self.texts.iter().enumerate() {
            let positions = *cached..tokens.len().min(cached.saturating_add(self.prefill_tokens));
            let prefilled = if positions.len() > 1 { positions.len() } else { 0 };
            if !positions.is_empty() && prefilled <= room {
                room -= prefilled;
                pieces.push(Piece { text, positions });
            }
        }
        pieces
    }
}

/// Only the last token has a target, and so enters the head. The target's own token is not read.
fn predicting_next(tokens: &[u32]) -> Sequence<'_> {
    Sequence::new(tokens, vec![(tokens.len() as u32 - 1, 0)])
}
