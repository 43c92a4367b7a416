//! Everything about a model that changes its mathematics or its tensors' names.
//!
//! The spec of each part lies beside the layer that it describes.

use kernels::Dtype;

use crate::layers::embedding::EmbeddingSpec;
use crate::layers::head::HeadSpec;
use crate::mixers::MixerSpec;
use crate::mixers::attention::AttentionSpec;
use crate::mixers::mlp::MlpSpec;
use crate::mixers::moe::MoeSpec;
use crate::rope::RopeSpec;
use crate::sublayer::{BranchSpec, SublayerSpec};

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    /// The module that holds all but the head. Checkpoints of the bare model lack the first part of this name.
    pub(crate) base_module: &'static str,
    pub(crate) is_wrapped: bool,
    /// How names begin in transformers' memory, and how in the family's released files, where the two differ.
    pub(crate) stored_prefixes: &'static [(&'static str, &'static str)],
    /// The list of layers within that module.
    pub(crate) layers_module: &'static str,
    pub(crate) hidden_size: usize,
    pub(crate) embedding: EmbeddingSpec,
    /// Each layer is a list of sublayers, and becomes one block.
    pub(crate) layers: Vec<Vec<SublayerSpec>>,
    pub(crate) head: HeadSpec,
    /// The RoPE tables, to which attention sublayers refer by index.
    pub(crate) ropes: Vec<RopeSpec>,
    pub(crate) lora: LoraDefaults,
    /// The weight of the [auxiliary loss](crate::ExpertLoad). It is 0 if the model has no experts.
    pub router_aux_loss_coef: f64,
}

/// What PEFT assumes of a family. Where it assumes nothing, the targets are whatever makes queries and values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LoraDefaults {
    pub(crate) target_modules: &'static [&'static str],
    /// Whether the targets' weights are stored [in, out].
    pub(crate) fan_in_fan_out: bool,
    /// Whether a config that names `target_parameters` gets no default modules.
    pub(crate) yields_to_parameters: bool,
    /// Whether targets may name the router and the experts as the modules that they once were.
    pub(crate) names_experts_as_modules: bool,
}

impl LoraDefaults {
    pub(crate) const Q_AND_V: Self = Self::on(&["q_proj", "v_proj"]);

    pub(crate) const fn on(target_modules: &'static [&'static str]) -> Self {
        Self {
            target_modules,
            fan_in_fan_out: false,
            yields_to_parameters: false,
            names_experts_as_modules: false,
        }
    }
}

impl ModelSpec {
    /// Whether the checkpoint is a multimodal one, of which this is the language model.
    pub fn is_wrapped(&self) -> bool {
        self.is_wrapped
    }

    /// Returns the name that a parameter has in the family's released files.
    pub fn stored_name(&self, name: &str) -> String {
        let renamed =
            |(prefix, stored): &(&str, &str)| Some(format!("{stored}{}", name.strip_prefix(prefix)?));
        self.stored_prefixes.iter().find_map(renamed).unwrap_or_else(|| name.to_owned())
    }

    pub fn vocab_size(&self) -> usize {
        self.embedding.vocab_size
    }

    /// Returns the same model with `vocab_size` rows in its embedding and its head, and no fewer in its
    /// per-layer embeddings.
    pub fn with_vocab_size(mut self, vocab_size: usize) -> Self {
        self.embedding.vocab_size = vocab_size;
        if let Some(per_layer) = &mut self.embedding.per_layer {
            per_layer.vocab_size = per_layer.vocab_size.max(vocab_size);
        }
        self
    }

    /// Whether the head's weight is the token embedding.
    pub fn is_tied(&self) -> bool {
        self.embedding.tied
    }

    /// The embedding row that gets no gradient from lookups, and that transformers starts at zero.
    pub fn padding_token(&self) -> Option<u32> {
        self.embedding.padding_token
    }

    /// The longest sequence that learned position embeddings cover.
    pub fn max_positions(&self) -> Option<usize> {
        self.embedding.positions.map(|positions| positions.max_positions)
    }

    pub(crate) fn has_dropout(&self) -> bool {
        let drops_branch =
            |sublayer: &SublayerSpec| matches!(sublayer.branch, BranchSpec::Dropout(rate) if rate > 0.0);
        self.embedding.dropout > 0.0
            || self.attentions().any(|(_, attention)| attention.dropout > 0.0)
            || self.layers.iter().flatten().any(drops_branch)
    }

    pub fn has_delta_net(&self) -> bool {
        self.mixers().any(|(_, mixer)| matches!(mixer, MixerSpec::DeltaNet(_)))
    }

    /// Bounds what a delta net holds for each fork: a state in fp32, and on a GPU two more in the compute dtype.
    pub fn bytes_per_fork(&self, compute: Dtype) -> usize {
        let state_len = |(_, mixer): (usize, &MixerSpec)| match mixer {
            MixerSpec::DeltaNet(spec) => spec.heads.key_dim * spec.heads.value_size(),
            _ => 0,
        };
        self.mixers().map(state_len).max().unwrap_or(0) * (size_of::<f32>() + 2 * compute.bytes())
    }

    /// Returns the bytes that a CPU thread holds for each token of a row as it attends: one head's keys and values, or
    /// the gradients of the queries that share it.
    pub fn attention_scratch_per_token(&self) -> usize {
        let elements = |(_, AttentionSpec { heads, .. }): (usize, &AttentionSpec)| {
            heads.head_dim * (heads.num_heads / heads.num_kv_heads).max(2)
        };
        self.attentions().map(elements).max().unwrap_or(0) * size_of::<f32>()
    }

    /// Returns the row for position 0 of a document of `len` tokens, in the tables of learned positions or of RoPE.
    pub fn first_position_row(&self, len: usize) -> usize {
        match self.embedding.positions {
            Some(positions) => positions.offset,
            None => self.ropes.first().map_or(0, |rope| rope.first_row(len)),
        }
    }

    /// Yields each mixer with the index of its layer.
    pub(crate) fn mixers(&self) -> impl Iterator<Item = (usize, &MixerSpec)> {
        let layers = self.layers.iter().enumerate();
        layers.flat_map(|(layer, sublayers)| sublayers.iter().map(move |sublayer| (layer, &sublayer.mixer)))
    }

    /// Yields each attention with the index of its layer.
    pub(crate) fn attentions(&self) -> impl Iterator<Item = (usize, &AttentionSpec)> {
        self.mixers().filter_map(|(layer, mixer)| match mixer {
            MixerSpec::Attention(attention) => Some((layer, attention)),
            _ => None,
        })
    }

    /// Yields each mixture of experts with the index of its layer.
    pub(crate) fn moes(&self) -> impl Iterator<Item = (usize, &MoeSpec)> {
        self.mixers().filter_map(|(layer, mixer)| match mixer {
            MixerSpec::Moe(moe) => Some((layer, moe)),
            _ => None,
        })
    }

    /// Returns a layer's number of experts, and how many each token chooses. All layers that have any agree.
    pub fn experts_and_top_k(&self) -> Option<(usize, usize)> {
        self.moes().next().map(|(_, moe)| (moe.experts.count, moe.router.top_k))
    }

    pub fn has_aux_loss(&self) -> bool {
        self.router_aux_loss_coef > 0.0
    }

    /// Yields each attention with the index of its layer, for a family that derives from another and changes its attentions.
    pub(crate) fn attentions_mut(&mut self) -> impl Iterator<Item = (usize, &mut AttentionSpec)> {
        self.mixers_mut().filter_map(|(layer, mixer)| match mixer {
            MixerSpec::Attention(attention) => Some((layer, attention)),
            _ => None,
        })
    }

    pub(crate) fn mlps_mut(&mut self) -> impl Iterator<Item = &mut MlpSpec> {
        self.mixers_mut().filter_map(|(_, mixer)| match mixer {
            MixerSpec::Mlp(mlp) => Some(mlp),
            _ => None,
        })
    }

    fn mixers_mut(&mut self) -> impl Iterator<Item = (usize, &mut MixerSpec)> {
        let layers = self.layers.iter_mut().enumerate();
        layers.flat_map(|(layer, sublayers)| {
            sublayers.iter_mut().map(move |sublayer| (layer, &mut sublayer.mixer))
        })
    }
}
