//! Matches the tensors of a model, and of its adapter, with the decoder's parameters.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use comm::Collectives;
use hub::{ModelFiles, Weights};
use model::{Decoder, HEAD_WEIGHT as HEAD, Parameter};

use crate::adapter::StoredAdapter;
use crate::identity::{BaseIdentity, WeightsHash};
use crate::together::agree;

/// Buffers that old versions of transformers saved with the weights.
const BUFFERS: [&str; 3] = [".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"];
/// Elements that are read at once.
const CHUNK: usize = 1 << 18;

pub(crate) struct StartingWeights<'a> {
    decoder: &'a Decoder,
    weights: Weights,
    /// By parameter; an adapter's matrices have none.
    stored_names: Vec<Option<String>>,
    adapter: Option<StoredAdapter>,
    seed: u64,
}

impl<'a> StartingWeights<'a> {
    /// Fails unless every parameter is there, in its shape. With no `adapter`, the decoder's are drawn from `seed`.
    pub(crate) fn open(
        files: &ModelFiles,
        adapter: Option<&ModelFiles>,
        decoder: &'a Decoder,
        seed: u64,
    ) -> Result<Self> {
        let weights = Weights::open(files)?;
        let find = |(index, parameter @ Parameter { name, shape, .. }): (usize, &Parameter)| {
            if !parameter.is_of_base() {
                return Ok(None);
            }
            // A checkpoint of the bare model lacks the first part of each name, and a tied one may keep either copy.
            let bare = name.split_once('.').filter(|_| name != HEAD).map(|(_, rest)| rest);
            let tied = (decoder.tied_parameter() == Some(index)).then_some(HEAD);
            let mut spellings = [Some(name.as_str()), bare, tied].into_iter().flatten();
            let (stored, stored_shape) = spellings
                .find_map(|spelling| Some((spelling, weights.shape(spelling)?)))
                .with_context(|| format!("its weights lack `{name}`"))?;
            ensure!(stored_shape == shape, "`{stored}` has the shape {stored_shape:?}, not {shape:?}");
            Ok(Some(stored.to_owned()))
        };
        let stored_names: Vec<_> =
            decoder.parameters.iter().enumerate().map(find).collect::<Result<_>>().with_context(|| {
                format!("{} is not the causal language model that its config.json describes", files.name())
            })?;
        stored_names.iter().flatten().try_for_each(|name| weights.check(name))?;
        let adapter = adapter.map(|files| StoredAdapter::open(files, decoder)).transpose()?;
        Ok(Self { decoder, weights, stored_names, adapter, seed })
    }

    pub(crate) fn dtype(&self) -> hub::Dtype {
        self.weights.stored_dtype()
    }

    /// What the adapter, if there is one, says of the base that it was trained on.
    pub(crate) fn adapters_base(&self) -> Option<BaseIdentity> {
        self.adapter.as_ref()?.base()
    }

    /// Reads the elements from `first` on. The base's go into `hash`, even where the adapter replaces them.
    pub(crate) fn read(
        &self,
        parameter: usize,
        first: usize,
        values: &mut [f32],
        hash: &mut WeightsHash,
    ) -> Result<()> {
        self.read_untrained(parameter, first, values)?;
        self.add_to_hash(parameter, first, values, hash)?;
        self.adapter.as_ref().and_then(|adapter| adapter.read(parameter, first, values)).unwrap_or(Ok(()))
    }

    fn add_to_hash(&self, index: usize, first: usize, values: &[f32], hash: &mut WeightsHash) -> Result<()> {
        let Some(stored_name) = &self.stored_names[index] else { return Ok(()) };
        let parameter = &self.decoder.parameters[index];
        let read = |first, block: &mut [f32]| self.weights.read(stored_name, first, block);
        hash.add((&parameter.name, parameter.elements()), first, values, read)
    }

    /// The hash of the whole base, for a job that loads none of it. All ranks call this, and share the work.
    pub(crate) fn hash(&self, world: &dyn Collectives) -> Result<WeightsHash> {
        let of_base =
            self.decoder.parameters.iter().enumerate().filter(|(_, parameter)| parameter.is_of_base());
        let chunks = of_base.flat_map(|(index, parameter)| {
            let len = parameter.elements();
            (0..len).step_by(CHUNK).map(move |first| (index, first, CHUNK.min(len - first)))
        });
        let (mut hash, mut values) = (WeightsHash::default(), vec![0.0; CHUNK]);
        let mut own_chunks = chunks.skip(world.rank()).step_by(world.size());
        let read = own_chunks
            .try_for_each(|(index, first, len)| self.read(index, first, &mut values[..len], &mut hash));
        agree(world, read)?;
        hash.sum(world)
    }

    /// The elements from `first` on, as they would be with no stored adapter.
    pub(crate) fn read_untrained(&self, parameter: usize, first: usize, values: &mut [f32]) -> Result<()> {
        match &self.stored_names[parameter] {
            Some(name) => self.weights.read(name, first, values)?,
            None => self.decoder.parameters[parameter].draw(self.seed, first, values),
        }
        Ok(())
    }

    /// Looks at what the decoder does not load: refuses a head that a tie would throw away, and returns a warning
    /// about any other tensor.
    pub(crate) fn check_unused(&self) -> Result<Option<String>> {
        let used: HashSet<&str> = self.stored_names.iter().flatten().map(String::as_str).collect();
        let is_unused =
            |name: &&str| !used.contains(name) && !BUFFERS.iter().any(|buffer| name.ends_with(buffer));
        let mut unused: Vec<&str> = self.weights.names().filter(is_unused).collect();
        if let Some(tied) = self.decoder.tied_parameter().filter(|_| unused.contains(&HEAD)) {
            ensure!(
                self.head_equals(tied, &self.decoder.parameters[tied])?,
                "config.json ties the head to the embedding, but the stored `{HEAD}` differs from it; \
                 set \"tie_word_embeddings\": false there"
            );
            unused.retain(|&name| name != HEAD);
        }
        Ok(unused.first().map(|first| {
            format!("The model's config has no use for {} stored tensor(s), such as `{first}`; the export leaves them out.", unused.len())
        }))
    }

    fn head_equals(&self, index: usize, embedding: &Parameter) -> Result<bool> {
        if self.weights.shape(HEAD) != Some(&embedding.shape) {
            return Ok(false);
        }
        let (mut ours, mut heads) = (vec![0.0; CHUNK], vec![0.0; CHUNK]);
        for first in (0..embedding.elements()).step_by(CHUNK) {
            let len = CHUNK.min(embedding.elements() - first);
            self.read_untrained(index, first, &mut ours[..len])?;
            self.weights.read(HEAD, first, &mut heads[..len])?;
            if ours.iter().zip(&heads).any(|(a, b)| a.to_bits() != b.to_bits()) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
