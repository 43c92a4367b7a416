//! The tensors of a stored model: which are its language model's, and which a saved model repeats as they are.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use hub::{ModelFiles, RawTensor, Weights};
use model::{Decoder, HEAD_WEIGHT as HEAD, ModelSpec, Naming, Parameter};

use crate::export::parameter_layout::Written;
use crate::weights::{are_equal, experts, read_spec};

/// Masks and tables that old versions of transformers saved with the weights, and that every version computes.
const COMPUTED_BUFFERS: [&str; 5] =
    [".attn.bias", ".attn.masked_bias", ".attention.bias", ".attention.masked_bias", ".rotary_emb.inv_freq"];

pub(crate) struct StoredModel {
    pub(crate) weights: Weights,
    /// The model that the config describes.
    pub(crate) base: Decoder,
    /// The stored name of each of its parameters.
    pub(crate) names: Vec<String>,
    /// Further stored copies of its parameters, each with the parameter's index.
    repeats: HashMap<String, usize>,
    /// The names of the parameters that it stores expert by expert.
    by_expert: Vec<String>,
}

/// The tensors of a saved model.
#[derive(Default)]
pub struct SavedModel {
    /// The parameters that are written, each by its name there and its index.
    pub parameters: Vec<(String, usize)>,
    /// The starting model's tensors that are copied, such as a vision tower's.
    pub copies: Vec<RawTensor>,
    /// The parameters that a 16-bit model stores in fp32, as Qwen3.5 does its decay rates.
    in_fp32: HashSet<usize>,
    /// The parameters that are written expert by expert.
    by_expert: HashSet<usize>,
}

impl SavedModel {
    /// Returns how a parameter is written under `name`, in a model that is saved in `dtype`.
    pub fn written(&self, (name, index): (String, usize), dtype: hub::Dtype) -> Written {
        let dtype = if self.in_fp32.contains(&index) { hub::Dtype::F32 } else { dtype };
        Written { name, index, dtype, is_by_expert: self.by_expert.contains(&index) }
    }

    /// Stands in for the real one in a plan that has not seen the weights.
    pub(crate) fn without_copies(decoder: &Decoder) -> Self {
        let of_base = decoder.parameters.iter().zip(0..).filter(|(parameter, _)| parameter.is_of_base());
        let named = of_base.map(|(parameter, index)| (decoder.spec.stored_name(&parameter.name), index));
        Self { parameters: named.collect(), ..Self::default() }
    }
}

const UNTIED_REMEDY: &str = "; if its head is its embedding, set \"tie_word_embeddings\": true in config.json, and in \
                             its `text_config` if it has one";

/// Returns the names that the parameter `name` may have in a checkpoint of the whole model.
pub(crate) fn full_names(spec: &ModelSpec, name: &str) -> Vec<String> {
    // A language model may have been cut out of a wrapper, but a wrapper never has the names of one that stands alone.
    let namings =
        Naming::ALL.into_iter().filter(|&naming| naming != Naming::Counterpart || !spec.is_wrapped());
    namings.map(|naming| naming.rename(spec, name)).collect()
}

/// Returns all names that a parameter of `base` may be stored under, the preferred first.
fn spellings(base: &Decoder, index: usize) -> Vec<String> {
    let name = &base.parameters[index].name;
    let mut spellings = full_names(&base.spec, name);
    // A checkpoint of the bare model lacks the first part of each name, and a tied one may keep either copy.
    spellings.extend(name.split_once('.').filter(|_| name != HEAD).map(|(_, rest)| rest.to_owned()));
    if base.tied_parameter() == Some(index) {
        spellings.extend(full_names(&base.spec, HEAD));
    }
    spellings
}

impl StoredModel {
    /// Fails unless every parameter is there, in its shape. It reads only the files' headers.
    pub(crate) fn open(files: &ModelFiles) -> Result<Self> {
        let (weights, base) = (Weights::open(files)?, Decoder::new(read_spec(files)?));
        let mut model =
            Self { weights, base, names: Vec::new(), repeats: HashMap::new(), by_expert: Vec::new() };
        model.match_tensors().with_context(|| {
            format!("{} is not the causal language model that its config.json describes", files.name())
        })?;
        model.names.iter().try_for_each(|name| model.weights.check(name))?;
        Ok(model)
    }

    fn match_tensors(&mut self) -> Result<()> {
        self.by_expert = experts::join(&mut self.weights, &self.base, |index| spellings(&self.base, index))?;
        for (index, Parameter { name, shape, fan_in_fan_out, .. }) in self.base.parameters.iter().enumerate()
        {
            let spellings = spellings(&self.base, index);
            if *fan_in_fan_out {
                spellings.iter().for_each(|name| self.weights.expect_fan_in_fan_out(name));
            }
            let mut found = spellings.iter().filter_map(|name| Some((name, self.weights.shape(name)?)));
            let (stored, stored_shape) = found.next().with_context(|| {
                let remedy = if name == HEAD { UNTIED_REMEDY } else { "" };
                format!("its weights lack `{}`{remedy}", self.base.spec.stored_name(name))
            })?;
            ensure!(stored_shape == shape, "`{stored}` has the shape {stored_shape:?}, not {shape:?}");
            self.repeats
                .extend(found.filter(|(name, _)| *name != stored).map(|(name, _)| (name.clone(), index)));
            self.names.push(stored.clone());
        }
        Ok(())
    }

    /// Returns the type of the language model's weights.
    pub(crate) fn dtype(&self) -> hub::Dtype {
        self.weights.stored_dtype(&self.names)
    }

    /// Returns the tensors of `decoder` once it is saved. Those that `is_copied` stay as they are stored.
    pub(crate) fn saved(&self, decoder: &Decoder, is_copied: impl Fn(usize) -> bool) -> SavedModel {
        let mut saved = SavedModel::default();
        let is_16_bit = self.dtype() != hub::Dtype::F32;
        for (parameter, index) in decoder.parameters.iter().zip(0..).filter(|(p, _)| p.is_of_base()) {
            let mut names = full_names(&decoder.spec, &parameter.name).into_iter();
            let stored = names.find(|name| self.weights.shape(name).is_some());
            if is_16_bit
                && stored.as_ref().is_some_and(|name| self.weights.stored_dtype([name]) == hub::Dtype::F32)
            {
                saved.in_fp32.insert(index);
            }
            if self.by_expert.contains(&parameter.name) {
                saved.by_expert.insert(index);
            }
            match stored {
                Some(name) if is_copied(index) => saved.copies.extend(self.weights.raw_tensor(&name)),
                Some(name) => saved.parameters.push((name, index)),
                // As in transformers, a bare model's tensors get the names of the whole one.
                None => saved.parameters.push((decoder.spec.stored_name(&parameter.name), index)),
            }
        }
        saved.copies.extend(self.other_tensors().filter_map(|name| self.weights.raw_tensor(name)));
        saved
    }

    /// Yields the stored tensors that the language model does not read, without the buffers that it computes.
    pub(crate) fn other_tensors(&self) -> impl Iterator<Item = &str> {
        let used: HashSet<&str> = self.names.iter().chain(self.repeats.keys()).map(String::as_str).collect();
        let prefix = self.prefix();
        let is_computed = move |name: &str| {
            name.starts_with(prefix) && COMPUTED_BUFFERS.iter().any(|end| name.ends_with(end))
        };
        self.weights.names().filter(move |name| !used.contains(name) && !is_computed(name))
    }

    /// Returns what the stored names of the language model's layers begin with.
    fn prefix(&self) -> &str {
        let in_memory = Naming::InMemory.prefix(&self.base.spec);
        let mut named = self.base.parameters.iter().zip(&self.names);
        let prefix =
            named.find_map(|(parameter, name)| name.strip_suffix(parameter.name.strip_prefix(&in_memory)?));
        prefix.unwrap_or_default()
    }

    /// Looks at what the decoder does not load. It refuses a second copy of a parameter that differs from the first,
    /// and returns a warning about tensors which suggest that the config is another model's.
    pub(crate) fn check_unused(&self) -> Result<Option<String>> {
        let heads = full_names(&self.base.spec, HEAD);
        for (repeat, &index) in &self.repeats {
            let name = &self.names[index];
            if are_equal((&self.weights, name), (&self.weights, repeat))? {
                continue;
            }
            ensure!(
                !(heads.contains(repeat) && self.base.spec.is_tied()),
                "config.json ties the head to the embedding, but the stored `{repeat}` differs from it; \
                 set \"tie_word_embeddings\" to false there, and LFM2's \"tie_embedding\" too"
            );
            bail!(
                "the stored `{name}` and `{repeat}` are one parameter, but they differ; remove one of them"
            );
        }
        let mut prefixes: Vec<&str> = heads.iter().map(|head| head.trim_end_matches("weight")).collect();
        prefixes.push(self.prefix());
        let is_suspect = |name: &&str| {
            prefixes.iter().any(|prefix| name.starts_with(prefix)) && !self.is_replaced_by_shared_kv(name)
        };
        let suspects: Vec<&str> = self.other_tensors().filter(is_suspect).collect();
        Ok(suspects.first().map(|first| {
            format!(
                "The model's config has no use for {} stored tensor(s) of the language model, such as `{first}`. \
                 They do not train, and a saved model has them unchanged.",
                suspects.len()
            )
        }))
    }

    /// Gemma 4 stores weights for keys and values even in the layers that read another layer's.
    fn is_replaced_by_shared_kv(&self, name: &str) -> bool {
        let Some((layer, inner)) = name.split_once(".self_attn.") else { return false };
        let reads = |module: &str| self.names.contains(&format!("{layer}.self_attn.{module}.weight"));
        (inner.starts_with("k_") || inner.starts_with("v_")) && reads("q_proj") && !reads("k_proj")
    }
}
