//! The tensors of an adapter that exists, ours or PEFT's.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, ensure};
use hub::{ModelFiles, Weights};
use model::{Decoder, HEAD_WEIGHT, ModelSpec, PEFT_PREFIX};
use serde_json::Value;

use crate::weights::identity::BaseIdentity;

/// The field of PEFT's config that lists the tokens whose rows train.
pub(crate) const TRAINABLE_TOKENS: &str = "trainable_token_indices";
/// The names, inside its module, under which PEFT saves the weight of an embedding or a head.
const TABLE_WEIGHTS: [&str; 3] = ["weight", "base_layer.weight", "token_adapter.base_layer.weight"];
/// What PEFT saves beside a resized module that trains whole: the same weight again, and the one that it replaced.
const TABLE_COPIES: [&str; 2] = ["modules_to_save.weight", "original_module.weight"];
/// An adapter's matrices that have a token's entries, each with the axis along which tokens lie.
const TABLE_FACTORS: [(&str, usize); 2] = [("lora_embedding_A", 1), ("lora_B.weight", 0)];

pub(crate) struct StoredAdapter {
    weights: Weights,
    /// The stored name of each parameter. One that the base supplies has none.
    names: Vec<Option<String>>,
}

/// Returns the tokens that an adapter's config lists as trainable, in any module.
pub(crate) fn listed_tokens(config: &Value) -> BTreeSet<u64> {
    let listed = &config[TRAINABLE_TOKENS];
    let lists = listed.as_object().map_or(vec![listed], |by_module| by_module.values().collect());
    lists.into_iter().filter_map(Value::as_array).flatten().filter_map(Value::as_u64).collect()
}

/// Returns what the names of the embedding's tensors begin with, and those of the head's.
fn table_prefixes(decoder: &Decoder) -> [String; 2] {
    let embedding = decoder.vocabulary_tables().next().map(|index| decoder.parameters[index].name.as_str());
    [embedding.unwrap_or_default(), HEAD_WEIGHT]
        .map(|name| format!("{PEFT_PREFIX}{}", name.trim_end_matches("weight")))
}

impl StoredAdapter {
    /// Returns the size of the vocabulary that the adapter was trained with on `base`. Its config does not say.
    pub(crate) fn vocab_size(files: &ModelFiles, base: &ModelSpec) -> Result<usize> {
        let weights = Weights::open(files)?;
        for prefix in table_prefixes(&Decoder::new(base.clone())) {
            for (name, axis) in TABLE_WEIGHTS.map(|name| (name, 0)).into_iter().chain(TABLE_FACTORS) {
                if let Some(shape @ [(1..), (1..)]) = weights.shape(&format!("{prefix}{name}")) {
                    return Ok(shape[axis]);
                }
            }
        }
        // With no whole table, the vocabulary has grown by the trainable tokens that follow the base's.
        let ids = listed_tokens(files.config());
        Ok(ids.into_iter().fold(base.vocab_size(), |size, id| size + usize::from(id == size as u64)))
    }

    /// Fails unless it holds the decoder's trainable parameters, in their shapes, and besides them only the embedding
    /// and the head. `tied` says whether those two are one tensor in the base.
    pub(crate) fn open(files: &ModelFiles, decoder: &Decoder, tied: bool) -> Result<Self> {
        let mut adapter =
            Self { weights: Weights::open(files)?, names: vec![None; decoder.parameters.len()] };
        adapter.match_tensors(decoder, tied).with_context(|| {
            format!(
                "the adapter {} does not suit this model; name the one that it was trained on",
                files.name()
            )
        })?;
        adapter.weights.names().try_for_each(|name| adapter.weights.check(name))?;
        Ok(adapter)
    }

    fn match_tensors(&mut self, decoder: &Decoder, tied: bool) -> Result<()> {
        let mut tensors = decoder.saved_tensors();
        tensors.extend(self.frozen_tables(decoder, tied));
        for (name, index) in &tensors {
            let shape = &decoder.parameters[*index].shape;
            let stored = self.weights.shape(name).with_context(|| format!("it lacks `{name}`"))?;
            ensure!(stored == shape, "its `{name}` has the shape {stored:?}, not {shape:?}");
            self.names[*index].get_or_insert_with(|| name.clone());
        }
        let [embedding, head] = table_prefixes(decoder);
        let is_copy = |name: &str| {
            let of_head = name.strip_prefix(&head);
            let is_of_tied_head = decoder.spec.is_tied()
                && of_head
                    .is_some_and(|name| TABLE_WEIGHTS.contains(&name) || name.starts_with("token_adapter."));
            is_of_tied_head
                || of_head.or(name.strip_prefix(&embedding)).is_some_and(|name| TABLE_COPIES.contains(&name))
        };
        let is_stray = |stored: &&str| tensors.iter().all(|(name, _)| name != stored) && !is_copy(stored);
        self.weights
            .names()
            .find(is_stray)
            .map_or(Ok(()), |name| Err(anyhow!("its `{name}` has no place in the model")))
    }

    /// Returns the frozen embedding and head that the adapter holds. PEFT saves those that are resized or have an
    /// adapter.
    fn frozen_tables(&self, decoder: &Decoder, tied: bool) -> Vec<(String, usize)> {
        let frozen: Vec<usize> =
            decoder.vocabulary_tables().filter(|&table| !decoder.parameters[table].trainable).collect();
        let stored =
            |table: usize| Some(decoder.peft_name(table)).filter(|name| self.weights.shape(name).is_some());
        // PEFT loads either into the one tensor that a tied base has for both.
        let shared = frozen.iter().find_map(|&table| stored(table)).filter(|_| tied);
        frozen.iter().filter_map(|&table| Some((stored(table).or(shared.clone())?, table))).collect()
    }

    pub(crate) fn base(&self) -> Option<BaseIdentity> {
        BaseIdentity::recorded_in(&self.weights)
    }

    pub(crate) fn holds(&self, parameter: usize) -> bool {
        self.names[parameter].is_some()
    }

    /// Leaves `values` as they are if the adapter does not hold the parameter.
    pub(crate) fn read(&self, parameter: usize, first: usize, values: &mut [f32]) -> Result<()> {
        self.names[parameter].as_ref().map_or(Ok(()), |name| self.weights.read(name, first, values))
    }
}
