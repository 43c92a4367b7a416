//! The tensors of an adapter that exists, ours or PEFT's.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use hub::{ModelFiles, Weights};
use model::{Decoder, HEAD_WEIGHT, ModelSpec, Naming, PEFT_PREFIX};
use quant::Scheme;
use serde_json::Value;

use crate::weights::experts::{self, SeparateB};
use crate::weights::identity::BaseIdentity;
use crate::weights::stored_model::StoredModel;
use crate::weights::{CHUNK, are_equal, quantization};

/// The field of PEFT's config that lists the tokens whose rows train.
pub(crate) const TRAINABLE_TOKENS: &str = "trainable_token_indices";
/// The names, inside its module, under which PEFT saves the weight of an embedding or a head.
const TABLE_WEIGHTS: [&str; 3] = ["weight", "base_layer.weight", "token_adapter.base_layer.weight"];
/// What PEFT saves beside a resized module that trains whole: the same weight again, and the one that it replaced.
const TABLE_COPIES: [&str; 2] = ["modules_to_save.weight", "original_module.weight"];
/// An adapter's matrices that have a token's entries, each with the axis along which tokens lie.
const TABLE_FACTORS: [(&str, usize); 2] = [("lora_embedding_A", 1), ("lora_B.weight", 0)];
/// Each tensor of an adapter that does not start at zero, and the matrix beside it that does.
const FACTOR_PAIRS: [[&str; 2]; 3] = [
    [".lora_A.weight", ".lora_B.weight"],
    [".lora_magnitude_vector", ".lora_B.weight"],
    [".lora_embedding_B", ".lora_embedding_A"],
];

pub(crate) struct StoredAdapter {
    name: String,
    weights: Weights,
    /// How the model that it was trained on named its modules.
    naming: Naming,
    /// The stored name of each parameter. One that the base supplies has none.
    names: Vec<Option<String>>,
    /// The matrices B that are stored expert by expert, by parameter.
    separate: HashMap<usize, SeparateB>,
    /// The stored tensors that belong to a tower.
    of_towers: Vec<String>,
}

/// Returns the tokens that an adapter's config lists as trainable, in any module.
pub(crate) fn listed_tokens(config: &Value) -> BTreeSet<u64> {
    let listed = &config[TRAINABLE_TOKENS];
    let lists = listed.as_object().map_or(vec![listed], |by_module| by_module.values().collect());
    lists.into_iter().filter_map(Value::as_array).flatten().filter_map(Value::as_u64).collect()
}

/// Returns an adapter's name, under `naming`, for what PEFT or the model would now call `name`.
fn stored_name(naming: Naming, decoder: &Decoder, name: &str) -> String {
    format!("{PEFT_PREFIX}{}", naming.rename(&decoder.spec, name.trim_start_matches(PEFT_PREFIX)))
}

/// Returns what the names of the embedding's tensors begin with, and those of the head's.
fn table_prefixes(decoder: &Decoder, naming: Naming) -> [String; 2] {
    let embedding = decoder.vocabulary_tables().next().map(|index| decoder.parameters[index].name.as_str());
    [embedding.unwrap_or_default(), HEAD_WEIGHT]
        .map(|name| stored_name(naming, decoder, name).trim_end_matches("weight").to_owned())
}

/// Returns the naming under which most of an adapter's tensors lie in a module of the model.
fn find_naming(weights: &Weights, decoder: &Decoder) -> Naming {
    let matches = |naming: &Naming| {
        let of_base = decoder.parameters.iter().filter(|parameter| parameter.is_of_base());
        let modules =
            of_base.map(|parameter| parameter.module()).chain([HEAD_WEIGHT.trim_end_matches(".weight")]);
        let modules: HashSet<String> = modules.map(|module| stored_name(*naming, decoder, module)).collect();
        let is_inside = |name: &&str| name.match_indices('.').any(|(end, _)| modules.contains(&name[..end]));
        Reverse(weights.names().filter(is_inside).count())
    };
    Naming::ALL.into_iter().min_by_key(matches).unwrap_or(Naming::InMemory)
}

impl StoredAdapter {
    /// Returns the adapter's config, with the modules named as `base` names them.
    pub(crate) fn config(files: &ModelFiles, base: &ModelSpec) -> Result<Value> {
        let base = Decoder::new(base.clone());
        base.renamed_adapter_config(files.config(), find_naming(&Weights::open(files)?, &base))
    }

    /// Returns the size of the vocabulary that the adapter was trained with on `base`. Its config does not say.
    pub(crate) fn vocab_size(files: &ModelFiles, base: &ModelSpec) -> Result<usize> {
        let (weights, decoder) = (Weights::open(files)?, Decoder::new(base.clone()));
        for prefix in table_prefixes(&decoder, find_naming(&weights, &decoder)) {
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

    /// Fails unless it holds the decoder's trainable parameters, in their shapes, and besides them only frozen ones
    /// and the towers'. `tied` says whether the embedding and the head are one tensor in the base.
    pub(crate) fn open(files: &ModelFiles, decoder: &Decoder, tied: bool) -> Result<Self> {
        let weights = Weights::open(files)?;
        let mut adapter = Self {
            name: files.name().to_owned(),
            naming: find_naming(&weights, decoder),
            weights,
            names: vec![None; decoder.parameters.len()],
            separate: HashMap::new(),
            of_towers: Vec::new(),
        };
        adapter.match_tensors(decoder, tied).with_context(|| {
            format!(
                "the adapter {} does not suit this model; name the one that it was trained on",
                files.name()
            )
        })?;
        adapter.names.iter().flatten().try_for_each(|name| adapter.weights.check(name))?;
        Ok(adapter)
    }

    fn match_tensors(&mut self, decoder: &Decoder, tied: bool) -> Result<()> {
        for adapter in &decoder.adapters {
            let name = |index: usize| stored_name(self.naming, decoder, &decoder.parameters[index].name);
            let separate = experts::join_adapter(&mut self.weights, (decoder, adapter), name)?;
            self.separate.extend(separate.map(|separate| (adapter.b, separate)));
        }
        let mut tensors = decoder.saved_tensors();
        tensors.iter_mut().for_each(|(name, _)| *name = stored_name(self.naming, decoder, name));
        let buffers = (0..decoder.parameters.len()).filter(|&index| decoder.parameters[index].is_buffer());
        tensors.extend(buffers.filter_map(|index| Some((self.find_frozen(decoder, index)?, index))));
        tensors.extend(self.frozen_tables(decoder, tied));
        for (name, index) in &tensors {
            let shape = self.separate.get(index).map_or(&decoder.parameters[*index].shape[..], |b| &b.shape);
            let stored = self.weights.shape(name).with_context(|| format!("it lacks `{name}`"))?;
            ensure!(stored == shape, "its `{name}` has the shape {stored:?}, not {shape:?}");
            self.names[*index].get_or_insert_with(|| name.clone());
        }
        let [embedding, head] = table_prefixes(decoder, self.naming);
        let is_copy = |name: &str| {
            let of_head = name.strip_prefix(&head);
            let is_of_tied_head = decoder.spec.is_tied()
                && of_head
                    .is_some_and(|name| TABLE_WEIGHTS.contains(&name) || name.starts_with("token_adapter."));
            is_of_tied_head
                || of_head.or(name.strip_prefix(&embedding)).is_some_and(|name| TABLE_COPIES.contains(&name))
        };
        let is_stray = |stored: &&str| tensors.iter().all(|(name, _)| name != stored) && !is_copy(stored);
        let language_model = format!("{PEFT_PREFIX}{}", self.naming.prefix(&decoder.spec));
        let had_towers = decoder.spec.is_wrapped() || self.naming == Naming::Counterpart;
        for name in self.weights.names().filter(is_stray) {
            let is_outside = !name.starts_with(&language_model) && !name.starts_with(&head);
            if had_towers && is_outside {
                self.of_towers.push(name.to_owned());
            } else {
                // Some releases of transformers have modules that nothing reads, as in Gemma 4's shared-KV layers.
                ensure!(self.is_of_untrained_pair(name)?, "its `{name}` has no place in the model");
            }
        }
        Ok(())
    }

    fn find_frozen(&self, decoder: &Decoder, index: usize) -> Option<String> {
        Some(stored_name(self.naming, decoder, &decoder.peft_name(index)))
            .filter(|name| self.weights.shape(name).is_some())
    }

    /// Whether the tensor is either matrix of an adapter whose update is zero.
    fn is_of_untrained_pair(&self, name: &str) -> Result<bool> {
        let zero_at_first = FACTOR_PAIRS.iter().find_map(|pair| {
            let module = pair.iter().find_map(|end| name.strip_suffix(end))?;
            Some(format!("{module}{}", pair[1]))
        });
        let Some((shape, name)) = zero_at_first.and_then(|name| Some((self.weights.shape(&name)?, name)))
        else {
            return Ok(false);
        };
        let elements: usize = shape.iter().product();
        for first in (0..elements).step_by(CHUNK) {
            let mut values = vec![0.0; CHUNK.min(elements - first)];
            self.weights.read(&name, first, &mut values)?;
            if values.iter().any(|&value| value != 0.0) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Fails unless each of the towers' tensors is as training on text leaves it: a matrix of an untrained adapter,
    /// or a copy of a tensor of the `base`.
    pub(crate) fn check_towers_unchanged(&self, base: &StoredModel) -> Result<()> {
        for name in &self.of_towers {
            // transformers renames the outer modules of a tower as it loads them.
            let ending = name.rmatch_indices('.').nth(1).map_or(name.as_str(), |(start, _)| &name[start..]);
            let is_original = |stored: &str| {
                stored.ends_with(ending)
                    && are_equal((&self.weights, name), (&base.weights, stored))
                        .is_ok_and(|is_equal| is_equal)
            };
            if !self.is_of_untrained_pair(name)? && !base.other_tensors().any(is_original) {
                bail!(
                    "the adapter {} changes a tower, in `{name}`, and only its language model's part would be kept; \
                     merge it with PEFT's `merge_and_unload`, and go on from the result",
                    self.name
                );
            }
        }
        Ok(())
    }

    /// Returns the frozen embedding and head that the adapter holds. PEFT saves those that are resized or have an
    /// adapter.
    fn frozen_tables(&self, decoder: &Decoder, tied: bool) -> Vec<(String, usize)> {
        let frozen: Vec<usize> =
            decoder.vocabulary_tables().filter(|&table| !decoder.parameters[table].trainable).collect();
        let stored = |table: usize| self.find_frozen(decoder, table);
        // PEFT loads either into the one tensor that a tied base has for both.
        let shared = frozen.iter().find_map(|&table| stored(table)).filter(|_| tied);
        frozen.iter().filter_map(|&table| Some((stored(table).or(shared.clone())?, table))).collect()
    }

    pub(crate) fn base(&self) -> Option<BaseIdentity> {
        BaseIdentity::recorded_in(&self.weights)
    }

    /// Returns a warning if it was trained over a base that was quantised, and not by the scheme `now`.
    pub(crate) fn compare_quantization(&self, now: Option<Scheme>) -> Result<Option<String>> {
        let earlier = quantization::recorded_in(&self.weights)?;
        Ok((earlier.is_some() && earlier != now).then(|| {
            let [earlier, now] = [earlier, now].map(quantization::flags);
            format!("The adapter {} was trained with {earlier}, and goes on with {now}.", self.name)
        }))
    }

    pub(crate) fn holds(&self, parameter: usize) -> bool {
        self.names[parameter].is_some()
    }

    /// Leaves `values` as they are if the adapter does not hold the parameter.
    pub(crate) fn read(&self, parameter: usize, first: usize, values: &mut [f32]) -> Result<()> {
        let Some(name) = &self.names[parameter] else { return Ok(()) };
        match self.separate.get(&parameter) {
            Some(separate) => separate.read(&self.weights, name, first, values),
            None => self.weights.read(name, first, values),
        }
    }
}
