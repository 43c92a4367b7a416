//! The decoder: a chain of units, their parameters, and the one way through them.
//!
//! Unit 0 is the embedding, block i is unit i + 1, and the head is the last.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use kernels::{Backend, Dtype, Tensor, TokenLoss};
use quant::Scheme;
use serde_json::Value;

use crate::batch::{Batch, Sequence};
use crate::block::{self, Block, Saving};
use crate::context::{Context, Runtime};
use crate::layers::embedding::{self, Embedding};
use crate::layers::head::Head;
use crate::params::adapters::{Adapter, TrainableTokens};
use crate::params::{Parameter, Registry, Role};
use crate::provider::WeightProvider;
use crate::spec::ModelSpec;
use crate::stream::SideKey;

/// What a forward pass keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// No backward pass will follow.
    Nothing,
    ForBackward(Recomputation),
}

/// What the backward pass computes again, so that the forward pass need not keep it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Recomputation {
    /// This is activation checkpointing: this many blocks, from the first, keep only their input.
    pub recomputed_blocks: usize,
    /// This many blocks, from the last, also keep the output of their MLP's activation.
    pub kept_mlp_activations: usize,
}

/// What training draws at random for each row, so that no two rows can share a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Noise {
    /// The model's own config has dropout.
    Dropout,
    Neftune,
    LoraDropout,
}

/// The result of a forward pass up to the head.
pub struct Activations<'a> {
    runtime: &'a Runtime,
    batch: &'a Batch,
    /// This is `None` if the backward pass will not reach the embedding.
    embedding: Option<embedding::Saved>,
    /// The saved activations of each block that the backward pass will reach, in order.
    blocks: Vec<block::Saved>,
    hidden: Tensor,
    /// Only a model with experts has these: fp32 [layers, 2 · experts], for [`ExpertLoad::add`](crate::ExpertLoad::add).
    /// A layer's row has how often it chose each expert, and then the sum of each one's probabilities.
    pub router_stats: Option<Tensor>,
    /// If this is set, the backward pass adds it to the gradient of every token's probabilities of the experts, in every
    /// layer: fp32 [1, experts].
    pub d_router_probabilities: Option<Tensor>,
}

/// A model's parameters and layers. It holds no weights, which each pass gets from a [`WeightProvider`].
pub struct Decoder {
    pub spec: ModelSpec,
    pub parameters: Vec<Parameter>,
    pub adapters: Vec<Adapter>,
    pub trainable_tokens: Vec<TrainableTokens>,
    /// Frozen [vocabulary tables](Self::vocabulary_tables) that are saved with the adapter, since the base has others.
    pub saved_tables: Vec<usize>,
    /// Under LoRA, this is what `adapter_config.json` should say.
    pub adapter_config: Option<Value>,
    embedding: Embedding,
    blocks: Vec<Block>,
    pub(crate) head: Head,
    has_dropout: bool,
    has_lora_dropout: bool,
    /// The parameters below the head that only the rows with a target pass through.
    pub(crate) on_target_rows: Range<usize>,
}

impl Decoder {
    /// Runs the embedding and the blocks. [`score`](Self::score), [`logits`](Self::logits) and
    /// [`backward`](Self::backward) go on from the result, with the same `provider`.
    pub fn forward<'a>(
        &self,
        provider: &mut impl WeightProvider,
        runtime: &'a Runtime,
        batch: &'a Batch,
        keep: Keep,
    ) -> Result<Activations<'a>> {
        let (lowest_kept_unit, Recomputation { recomputed_blocks, kept_mlp_activations }) = match keep {
            Keep::Nothing => (self.units(), Recomputation::default()),
            Keep::ForBackward(recomputation) => (self.lowest_trainable_unit(), recomputation),
        };
        let (mut stream, saved) =
            provider.forward(0, |unit| self.embedding.forward(Context::new(runtime, batch, unit)))?;
        let embedding = (lowest_kept_unit == 0).then_some(saved);
        // A dense layer writes no row, which must then be zero.
        let zeros = |(experts, _)| runtime.device.zeros(self.blocks.len(), 2 * experts, Dtype::F32);
        let router_stats = self.spec.experts_and_top_k().map(zeros).transpose()?;
        if let Some(stats) = &router_stats {
            stream.side.insert(SideKey::RouterStats, stats.clone());
        }
        let mut blocks = Vec::new();
        for (index, block) in self.blocks.iter().enumerate() {
            let is_kept = index + 1 >= lowest_kept_unit;
            let saving = if !is_kept || index < recomputed_blocks {
                Saving::Input
            } else if index + kept_mlp_activations < self.blocks.len() {
                Saving::AllButMlpActivation
            } else {
                Saving::All
            };
            let saved = provider.forward(index + 1, |unit| {
                block.forward(Context::new(runtime, batch, unit), &mut stream, saving)
            })?;
            if is_kept {
                blocks.push(saved);
            }
        }
        Ok(Activations {
            runtime,
            batch,
            embedding,
            blocks,
            hidden: stream.hidden,
            router_stats,
            d_router_probabilities: None,
        })
    }

    /// Returns fp32 [targets, [`TARGET_STATS`](kernels::TARGET_STATS)], in the order of the batch's sequences.
    pub fn score(&self, provider: &mut impl WeightProvider, activations: &Activations) -> Result<Tensor> {
        let Activations { runtime, batch, hidden, .. } = activations;
        provider.forward(self.head_unit(), |unit| {
            self.head.score(Context::new(runtime, batch, unit).on_target_rows(), hidden)
        })
    }

    /// Ends a pass whose logits nothing needs. The head is still visited, since the provider has begun to gather it.
    pub fn skip_head(&self, provider: &mut impl WeightProvider) -> Result<()> {
        provider.forward(self.head_unit(), |_| Ok(()))
    }

    /// Returns [targets, vocab_size] on the host, all at once.
    pub fn logits(&self, provider: &mut impl WeightProvider, activations: &Activations) -> Result<Vec<f32>> {
        let Activations { runtime, batch, hidden, .. } = activations;
        provider.forward(self.head_unit(), |unit| {
            self.head.logits(Context::new(runtime, batch, unit).on_target_rows(), hidden)
        })
    }

    /// Writes the gradients of Σ weight · the target's loss, with one of `target_weights` for each of the batch's
    /// targets. Returns what [`score`](Self::score) does, which the head computes on the way.
    pub fn backward(
        &self,
        provider: &mut impl WeightProvider,
        activations: Activations,
        target_weights: &[f32],
    ) -> Result<Tensor> {
        let Activations { runtime, batch, embedding, blocks, hidden, d_router_probabilities, .. } =
            activations;
        let (stats, mut d_stream) = provider.backward(self.head_unit(), move |unit| {
            self.head.score_and_backward(
                Context::new(runtime, batch, unit).on_target_rows(),
                &hidden,
                target_weights,
            )
        })?;
        if let Some(gradient) = d_router_probabilities {
            d_stream.side.insert(SideKey::RouterStats, gradient);
        }
        for ((index, block), saved) in self.blocks.iter().enumerate().rev().zip(blocks.into_iter().rev()) {
            provider.backward(index + 1, |unit| {
                block.backward(Context::new(runtime, batch, unit), saved, &mut d_stream)
            })?;
        }
        d_stream.compute_copy = None;
        if let Some(saved) = embedding {
            provider.backward(0, |unit| {
                self.embedding.backward(Context::new(runtime, batch, unit), saved, d_stream)
            })?;
        }
        Ok(stats)
    }
}

impl Decoder {
    /// Every parameter trains.
    pub fn new(spec: ModelSpec) -> Self {
        Self::declare(spec, Registry::default())
    }

    pub(crate) fn declare(spec: ModelSpec, mut registry: Registry) -> Self {
        let ModelSpec { base_module, layers_module, hidden_size, .. } = spec;
        let embedding =
            Embedding::declare(registry.scope(0).within(base_module), &spec.embedding, hidden_size);
        let mut blocks = Vec::new();
        for (index, sublayers) in spec.layers.iter().enumerate() {
            let module = format!("{base_module}.{layers_module}.{index}");
            blocks.push(Block::declare(
                registry.scope(index + 1).within(&module),
                sublayers,
                hidden_size,
                index,
                index + 1 == spec.layers.len(),
            ));
        }
        let end = registry.parameters.len();
        let on_target_rows = blocks.last().and_then(Block::first_on_target_rows).map(|first| first..end);
        let scope = registry.scope(blocks.len() + 1);
        let head = Head::declare(scope, base_module, spec.head, &embedding, on_target_rows.is_none());
        let mut shapes = registry.lora.iter().flat_map(|lora| lora.adapters.values());
        Self {
            spec,
            parameters: registry.parameters,
            adapters: registry.adapters,
            trainable_tokens: registry.trainable_tokens,
            saved_tables: Vec::new(),
            adapter_config: None,
            embedding,
            has_dropout: true,
            has_lora_dropout: shapes.any(|shape| shape.dropout > 0.0),
            on_target_rows: on_target_rows.unwrap_or_default(),
            blocks,
            head,
        }
    }

    /// No document will have more than `max_length` tokens.
    pub fn runtime(&self, device: Rc<dyn Backend>, compute: Dtype, max_length: usize) -> Result<Runtime> {
        let runtime = self.dry_runtime(device, compute, max_length)?;
        for (rope, table) in self.spec.ropes.iter().zip(&runtime.rope_tables) {
            runtime.device.write(&rope.table(max_length), table)?;
        }
        Ok(runtime)
    }

    /// Allocates as [`runtime`](Self::runtime) does, but fills no table: for a device that computes nothing.
    pub fn dry_runtime(&self, device: Rc<dyn Backend>, compute: Dtype, max_length: usize) -> Result<Runtime> {
        let tables =
            self.spec.ropes.iter().map(|rope| device.allocate(rope.rows(max_length), rope.dim(), Dtype::F32));
        let formats = self.parameters.iter().map(|parameter| parameter.storage.format()).collect();
        Ok(Runtime {
            rope_tables: tables.collect::<Result<_>>()?,
            formats,
            device,
            compute,
            has_dropout: self.has_dropout,
        })
    }

    /// The sequences have at least one target among them.
    pub fn batch(&self, runtime: &Runtime, sequences: &[Sequence]) -> Result<Batch> {
        Batch::new(&*runtime.device, sequences, self.spec.padding_token(), |len| {
            self.spec.first_position_row(len)
        })
    }

    /// Lets each chunk of the head's cross-entropy hold up to `logits` elements, if that is more than the default.
    pub fn grow_logit_chunks(&mut self, logits: usize) {
        self.head.chunk_logits = self.head.chunk_logits.max(logits);
    }

    pub fn set_token_loss(&mut self, loss: TokenLoss) {
        self.head.loss = loss;
    }

    /// Turns off all dropout, the adapter's too. The configs keep their rates.
    pub fn disable_dropout(&mut self) {
        self.has_dropout = false;
    }

    /// Has training add NEFTune's noise to the embeddings, unless `alpha` is 0.
    pub fn set_neftune_alpha(&mut self, alpha: f32) {
        self.embedding.neftune_alpha = alpha;
    }

    /// Returns the first kind of noise that training has.
    pub fn noise(&self) -> Option<Noise> {
        let kinds = [
            (Noise::Dropout, self.has_dropout && self.spec.has_dropout()),
            (Noise::Neftune, self.embedding.neftune_alpha > 0.0),
            (Noise::LoraDropout, self.has_dropout && self.has_lora_dropout),
        ];
        kinds.into_iter().find_map(|(kind, is_on)| is_on.then_some(kind))
    }

    /// Returns the scheme by which weights are quantised as they are loaded, if any are.
    pub fn quantized_by(&self) -> Option<Scheme> {
        self.parameters.iter().find_map(|parameter| parameter.quantized_by)
    }

    /// Whether training leaves any of the base's parameters as they are.
    pub fn has_frozen(&self) -> bool {
        self.parameters.iter().any(|parameter| parameter.is_counted() && !parameter.trainable)
    }

    pub fn num_blocks(&self) -> usize {
        self.blocks.len()
    }

    pub fn units(&self) -> usize {
        self.blocks.len() + 2
    }

    pub(crate) fn head_unit(&self) -> usize {
        self.blocks.len() + 1
    }

    /// Returns `None` for a parameter of the embedding or the head.
    pub(crate) fn layer_of(&self, parameter: &Parameter) -> Option<usize> {
        parameter.unit.checked_sub(1).filter(|&layer| layer < self.blocks.len())
    }

    /// The backward pass ends with this unit, since nothing below it trains.
    pub(crate) fn lowest_trainable_unit(&self) -> usize {
        self.parameters.iter().find(|parameter| parameter.trainable).map_or(0, |parameter| parameter.unit)
    }

    /// Returns the parameter that the head multiplies by.
    pub fn head_parameter(&self) -> usize {
        self.head.weight.index
    }

    /// Returns the token embedding's parameter, if the head uses it too.
    pub fn tied_parameter(&self) -> Option<usize> {
        self.spec.is_tied().then_some(self.embedding.tokens.index)
    }

    /// Yields the parameters that have a row for each token: the embedding, and then the head unless it is tied.
    pub fn vocabulary_tables(&self) -> impl Iterator<Item = usize> + use<> {
        let head = self.parameters.iter().position(|parameter| parameter.role == Role::Head);
        std::iter::once(self.embedding.tokens.index).chain(head)
    }

    /// Counts the parameters outside the embeddings, from which transformers estimates FLOPs.
    pub fn non_embedding_parameters(&self) -> usize {
        let outside = self
            .parameters
            .iter()
            .filter(|parameter| parameter.is_counted() && parameter.role != Role::Embedding);
        outside.map(Parameter::elements).sum()
    }
}
