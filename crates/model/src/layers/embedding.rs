//! Tokens to the residual stream: dropout(project_in(scale · table[token] + noise) + positions[position]).

use anyhow::Result;
use kernels::{AddNoise, DropoutAdd, Dtype, GatherRows, Scale, Tensor, fold_in_name};

use super::Destination;
use super::linear::{self, Linear, LinearSpec};
use super::lora_embedding::{self, LoraEmbedding};
use super::per_layer_embedding::{self, PerLayerEmbedding, PerLayerSpec};
use super::table;
use super::trainable_tokens::TrainableRows;
use crate::context::{Context, DropoutSite};
use crate::params::{ParamRef, Role, Scope};
use crate::stream::{SideKey, Stream};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct EmbeddingSpec {
    pub(crate) module: &'static str,
    pub(crate) vocab_size: usize,
    /// If this differs from `hidden_size`, a linear layer lies after the embedding and another before the head.
    pub(crate) embedding_size: usize,
    /// Whether the head's weight is this table.
    pub(crate) tied: bool,
    pub(crate) padding_token: Option<u32>,
    pub(crate) positions: Option<LearnedPositions>,
    pub(crate) dropout: f32,
    pub(crate) scale: Option<EmbeddingScale>,
    pub(crate) per_layer: Option<PerLayerSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum EmbeddingScale {
    By(f32),
    /// √hidden_size, rounded to the compute dtype as it was in Gemma's pretraining.
    RootOfHiddenSize,
}

impl EmbeddingSpec {
    /// Returns a plain table.
    pub(crate) fn new(module: &'static str, vocab_size: usize, embedding_size: usize, tied: bool) -> Self {
        Self {
            module,
            vocab_size,
            embedding_size,
            tied,
            padding_token: None,
            positions: None,
            dropout: 0.0,
            scale: None,
            per_layer: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LearnedPositions {
    pub(crate) module: &'static str,
    pub(crate) max_positions: usize,
    /// The table's row for position 0.
    pub(crate) offset: usize,
}

pub(crate) struct Embedding {
    pub(crate) tokens: ParamRef,
    adapter: Option<LoraEmbedding>,
    pub(super) trainable_rows: Option<TrainableRows>,
    pub(super) tied: bool,
    project_in: Option<Linear>,
    positions: Option<ParamRef>,
    scale: Option<EmbeddingScale>,
    per_layer: Option<PerLayerEmbedding>,
    pub(super) hidden_size: usize,
    dropout: DropoutSite,
    pub(crate) neftune_alpha: f32,
}

pub(crate) struct Saved {
    adapter: Option<lora_embedding::Saved>,
    project_in: Option<linear::Saved>,
    per_layer: Option<per_layer_embedding::Saved>,
}

impl Embedding {
    pub(crate) fn declare(mut scope: Scope, spec: &EmbeddingSpec, hidden_size: usize) -> Self {
        let EmbeddingSpec { vocab_size, embedding_size, tied, scale, .. } = *spec;
        let mut module = scope.within(spec.module);
        let tokens = module.parameter("weight", Role::Embedding, &[vocab_size, embedding_size]);
        let adapter = LoraEmbedding::declare(&mut module, tokens);
        let trainable_rows = TrainableRows::declare(&mut module, tokens);
        let positions = spec.positions.map(|LearnedPositions { module, max_positions, offset }| {
            let shape = [max_positions + offset, hidden_size];
            scope.within(module).parameter("weight", Role::Embedding, &shape)
        });
        let project_in = (embedding_size != hidden_size).then(|| {
            Linear::declare(&mut scope, LinearSpec::new("project_in", false), embedding_size, hidden_size)
        });
        let per_layer = spec.per_layer.map(|spec| PerLayerEmbedding::declare(&mut scope, spec, hidden_size));
        let dropout = DropoutSite::new(spec.dropout, &scope.prefix);
        Self {
            tokens,
            adapter,
            trainable_rows,
            tied,
            project_in,
            positions,
            scale,
            per_layer,
            hidden_size,
            dropout,
            neftune_alpha: 0.0,
        }
    }

    pub(crate) fn forward(&self, cx: Context) -> Result<(Stream, Saved)> {
        let (x, adapter, project_in) = match &self.project_in {
            None => {
                let (x, adapter) = self.lookup(cx, Dtype::F32)?;
                (x, adapter, None)
            }
            Some(project_in) => {
                let x = cx.device().allocate(cx.batch.tokens.rows.len(), self.hidden_size, Dtype::F32)?;
                let (embedded, adapter) = self.lookup(cx, cx.compute())?;
                let saved = project_in.forward_into(cx, &embedded, Destination::replacing(&x))?;
                (x, adapter, Some(saved))
            }
        };
        if let Some(table) = self.positions {
            let indices = &cx.batch.position_rows.rows;
            cx.device().run(GatherRows { table: &cx.weight(table)?, indices, addend: Some(&x), out: &x })?;
        }
        self.dropout_in_place(cx, &x)?;
        let mut stream = Stream::new(x);
        let mut saved = Saved { adapter, project_in, per_layer: None };
        if let Some(per_layer) = &self.per_layer {
            let (inputs, per_layer) = per_layer.forward(cx, &stream.hidden)?;
            stream.side.insert(SideKey::PerLayerInputs, inputs);
            saved.per_layer = Some(per_layer);
        }
        Ok((stream, saved))
    }

    pub(crate) fn backward(&self, cx: Context, saved: Saved, d_stream: Stream) -> Result<()> {
        let Stream { hidden: d_x, side: d_side, .. } = d_stream;
        if let Some((per_layer, saved)) = self.per_layer.as_ref().zip(saved.per_layer) {
            per_layer.backward(cx, saved, &d_side.get(SideKey::PerLayerInputs), &d_x)?;
        }
        self.dropout_in_place(cx, &d_x)?;
        if let Some(table) = self.positions {
            table::lookup_backward(cx, table, &cx.batch.position_rows.groups, &d_x, false)?;
        }
        let d_embedded = match self.project_in.as_ref().zip(saved.project_in) {
            None => d_x,
            Some((project_in, saved)) => {
                project_in.backward(cx, saved, &cx.device().cast(&d_x, cx.compute())?)?
            }
        };
        self.scale_in_place(cx, &d_embedded)?;
        // A tied head has written every row already.
        table::lookup_backward(cx, self.tokens, &cx.batch.tokens.groups, &d_embedded, self.tied)?;
        if let Some(trainable_rows) = &self.trainable_rows {
            trainable_rows.lookup_backward(cx, &d_embedded, self.tied)?;
        }
        if let Some((adapter, saved)) = self.adapter.as_ref().zip(saved.adapter) {
            adapter.backward(cx, saved, &d_embedded)?;
        }
        Ok(())
    }

    /// Returns the tokens' embeddings, and what the adapter saves.
    fn lookup(&self, cx: Context, dtype: Dtype) -> Result<(Tensor, Option<lora_embedding::Saved>)> {
        let indices = &cx.batch.tokens.rows;
        let embedded = cx.device().allocate(indices.len(), self.tokens.cols, dtype)?;
        cx.device().run(GatherRows {
            table: &cx.weight(self.tokens)?,
            indices,
            addend: None,
            out: &embedded,
        })?;
        if let Some(trainable_rows) = &self.trainable_rows {
            trainable_rows.lookup(cx, &embedded)?;
        }
        let saved = self.adapter.as_ref().map(|adapter| adapter.forward(cx, &embedded)).transpose()?;
        self.scale_in_place(cx, &embedded)?;
        self.add_noise(cx, &embedded)?;
        Ok((embedded, saved))
    }

    /// NEFTune's noise lies within ±alpha / √(the document's length · embedding_size). It needs no backward pass.
    fn add_noise(&self, cx: Context, embedded: &Tensor) -> Result<()> {
        let Some(token_keys) = cx.batch.dropout_keys.as_ref().filter(|_| self.neftune_alpha > 0.0) else {
            return Ok(());
        };
        // transformers adds it to the output of the embedding's module, which has Gemma's scale but not Granite's.
        let later_scale = if let Some(EmbeddingScale::By(factor)) = self.scale { factor } else { 1.0 };
        let bound =
            |&len: &u32| later_scale * self.neftune_alpha / ((len as usize * embedded.cols()) as f32).sqrt();
        let bounds = &cx.device().floats(&Vec::from_iter(cx.batch.document_lens.iter().map(bound)))?;
        cx.device().run(AddNoise { x: embedded, bounds, site: fold_in_name(0, "neftune"), token_keys })
    }

    fn scale_in_place(&self, cx: Context, x: &Tensor) -> Result<()> {
        let factor = match self.scale {
            None => return Ok(()),
            Some(EmbeddingScale::By(factor)) => factor,
            Some(EmbeddingScale::RootOfHiddenSize) => cx.rounded((self.hidden_size as f32).sqrt()),
        };
        cx.device().run(Scale::in_place(x, factor))
    }

    /// Dropout is its own backward pass.
    fn dropout_in_place(&self, cx: Context, x: &Tensor) -> Result<()> {
        match cx.dropout(self.dropout) {
            Some(dropout) => cx.device().run(DropoutAdd { x, dropout: Some(dropout), addend: None, out: x }),
            None => Ok(()),
        }
    }
}
