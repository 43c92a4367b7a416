//! Matches the tensors of a model, and of its adapter, with the decoder's parameters.
//!
//! The decoder may have another vocabulary than the stored model, and a head of its own where that has a tied one.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use comm::Collectives;
use hub::{ModelFiles, Weights};
use model::{Decoder, HEAD_WEIGHT as HEAD, Parameter, TrainableTokens};

use crate::distributed::consensus::agree;
use crate::weights::identity::{BaseIdentity, WeightsHash};
use crate::weights::read_spec;
use crate::weights::stored_adapter::StoredAdapter;

/// Buffers that old versions of transformers saved with the weights.
const BUFFERS: [&str; 3] = [".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"];
/// The number of elements that are read at once.
const CHUNK: usize = 1 << 18;

pub struct InitialWeights<'a> {
    decoder: &'a Decoder,
    weights: Weights,
    /// The stored tensor of each parameter. An adapter's matrices have none.
    sources: Vec<Option<Source>>,
    /// The stored name of the embedding, if the model's config ties the head to it.
    tied: Option<String>,
    adapter: Option<StoredAdapter>,
    seed: u64,
}

/// The stored tensor that a parameter starts as.
struct Source {
    name: String,
    /// The number of stored elements. A resized table has more or fewer.
    len: usize,
    /// This is false for a head that starts as a copy of the embedding, which the hash counts once.
    is_hashed: bool,
    /// What each added row of a table starts as, once one is asked for.
    mean_row: OnceCell<Vec<f32>>,
}

/// Returns the name under which `weights` hold a parameter of the model `base`.
fn stored_name<'a>(weights: &Weights, base: &'a Decoder, index: usize) -> Result<&'a str> {
    let Parameter { name, shape, .. } = &base.parameters[index];
    // A checkpoint of the bare model lacks the first part of each name, and a tied one may keep either copy.
    let bare = name.split_once('.').filter(|_| name != HEAD).map(|(_, rest)| rest);
    let tied = (base.tied_parameter() == Some(index)).then_some(HEAD);
    let mut spellings = [Some(name.as_str()), bare, tied].into_iter().flatten();
    let (stored, stored_shape) = spellings
        .find_map(|spelling| Some((spelling, weights.shape(spelling)?)))
        .with_context(|| format!("its weights lack `{name}`"))?;
    ensure!(stored_shape == shape, "`{stored}` has the shape {stored_shape:?}, not {shape:?}");
    Ok(stored)
}

impl<'a> InitialWeights<'a> {
    /// Fails unless every parameter is there, in its shape. With no `adapter`, the decoder's are drawn from `seed`.
    pub fn open(
        files: &ModelFiles,
        adapter: Option<&ModelFiles>,
        decoder: &'a Decoder,
        seed: u64,
    ) -> Result<Self> {
        let (weights, base) = (Weights::open(files)?, Decoder::new(read_spec(files)?));
        let names = (0..base.parameters.len()).map(|index| stored_name(&weights, &base, index));
        let names: Vec<&str> = names.collect::<Result<_>>().with_context(|| {
            format!("{} is not the causal language model that its config.json describes", files.name())
        })?;
        names.iter().try_for_each(|name| weights.check(name))?;

        let in_base: HashMap<&str, usize> =
            base.parameters.iter().map(|p| p.name.as_str()).zip(0..).collect();
        let source = |parameter: &Parameter| {
            let own = in_base.get(parameter.name.as_str()).copied();
            let index = own.or(base.tied_parameter().filter(|_| parameter.name == HEAD))?;
            let (name, len) = (names[index].to_owned(), base.parameters[index].elements());
            Some(Source { name, len, is_hashed: own.is_some(), mean_row: OnceCell::new() })
        };
        let sources = decoder.parameters.iter().map(source).collect();
        let tied = base.tied_parameter().map(|index| names[index].to_owned());
        let adapter = adapter.map(|files| StoredAdapter::open(files, decoder, tied.is_some())).transpose()?;
        Ok(Self { decoder, weights, sources, tied, adapter, seed })
    }

    pub fn dtype(&self) -> hub::Dtype {
        self.weights.stored_dtype()
    }

    /// Returns what the adapter, if there is one, says of the base that it was trained on.
    pub fn recorded_base(&self) -> Option<BaseIdentity> {
        self.adapter.as_ref()?.base()
    }

    /// Reads the elements from `first` on, as the layers need them. The base's go into `hash`, even where the
    /// adapter replaces them.
    pub fn read(
        &self,
        parameter: usize,
        first: usize,
        values: &mut [f32],
        hash: &mut WeightsHash,
    ) -> Result<()> {
        self.read_untrained(parameter, first, values)?;
        self.add_to_hash(parameter, first, values, hash)?;
        self.overlay_adapter(parameter, first, values)?;
        if let Some(trainable) = self.decoder.trainable_tokens_of(parameter) {
            trainable.clear(self.decoder.parameters[parameter].shape[1], first, values);
        }
        Ok(())
    }

    /// Reads a frozen table as it is saved: with its own rows for the tokens that have trainable ones.
    pub(crate) fn read_table(&self, table: usize, first: usize, values: &mut [f32]) -> Result<()> {
        self.read_untrained(table, first, values)?;
        self.overlay_adapter(table, first, values)
    }

    fn overlay_adapter(&self, parameter: usize, first: usize, values: &mut [f32]) -> Result<()> {
        self.adapter.as_ref().map_or(Ok(()), |adapter| adapter.read(parameter, first, values))
    }

    fn add_to_hash(&self, index: usize, first: usize, values: &[f32], hash: &mut WeightsHash) -> Result<()> {
        let Some(source) = self.sources[index].as_ref().filter(|source| source.is_hashed) else {
            return Ok(());
        };
        let parameter = &self.decoder.parameters[index];
        let read = |first, block: &mut [f32]| self.weights.read(&source.name, first, block);
        let (tensor, end) = ((parameter.name.as_str(), source.len), first + values.len());
        hash.add(tensor, first, &values[..end.min(source.len).saturating_sub(first)], read)?;
        // No rank loads the rows that a smaller vocabulary has dropped, so the one with the last row hashes them.
        if end == parameter.elements() {
            for start in (end..source.len).step_by(CHUNK) {
                let mut dropped = vec![0.0; CHUNK.min(source.len - start)];
                read(start, &mut dropped)?;
                hash.add(tensor, start, &dropped, read)?;
            }
        }
        Ok(())
    }

    /// Returns the hash of the whole base, for a job that loads none of it. All ranks call this, and share the work.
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

    /// Reads the elements from `first` on, as they would be with no stored adapter.
    pub fn read_untrained(&self, parameter: usize, first: usize, values: &mut [f32]) -> Result<()> {
        if let Some(source) = &self.sources[parameter] {
            let (stored, added) = values.split_at_mut(source.len.saturating_sub(first).min(values.len()));
            self.weights.read(&source.name, first.min(source.len), stored)?;
            if !added.is_empty() {
                let mean = self.mean_row(source, self.decoder.parameters[parameter].shape[1])?;
                let repeated = mean.iter().cycle().skip((first + stored.len()) % mean.len());
                added.iter_mut().zip(repeated).for_each(|(value, mean)| *value = *mean);
            }
        } else if let Some(trainable) =
            self.decoder.trainable_tokens.iter().find(|rows| rows.rows == parameter)
        {
            self.read_trainable_rows(trainable, first, values)?;
        } else {
            self.decoder.parameters[parameter].init_adapter(self.seed, first, values);
        }
        Ok(())
    }

    /// Trainable rows start as the rows that they replace.
    fn read_trainable_rows(
        &self,
        trainable: &TrainableTokens,
        mut first: usize,
        mut values: &mut [f32],
    ) -> Result<()> {
        let embedding_size = self.decoder.parameters[trainable.table].shape[1];
        while !values.is_empty() {
            let (id, col) = (trainable.ids[first / embedding_size] as usize, first % embedding_size);
            let (in_row, rest) = values.split_at_mut(values.len().min(embedding_size - col));
            self.read_untrained(trainable.table, id * embedding_size + col, in_row)?;
            (first, values) = (first + in_row.len(), rest);
        }
        Ok(())
    }

    /// Each rank that needs it sums the whole table in one order, so it has the same bits on any number of ranks.
    fn mean_row<'s>(&self, table: &'s Source, embedding_size: usize) -> Result<&'s [f32]> {
        if let Some(mean) = table.mean_row.get() {
            return Ok(mean);
        }
        let (mut sums, mut buffer) =
            (vec![0.0; embedding_size], vec![0.0; CHUNK.next_multiple_of(embedding_size)]);
        for first in (0..table.len).step_by(buffer.len()) {
            let len = buffer.len().min(table.len - first);
            self.weights.read(&table.name, first, &mut buffer[..len])?;
            for row in buffer[..len].chunks(embedding_size) {
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
            }
        }
        let rows = (table.len / embedding_size) as f64;
        Ok(table.mean_row.get_or_init(|| sums.iter().map(|sum| (sum / rows) as f32).collect()))
    }

    /// Looks at what the decoder does not load: refuses a head that a tie would throw away, and returns a warning
    /// about any other tensor.
    pub fn check_unused(&self) -> Result<Option<String>> {
        let used: HashSet<&str> = self.sources.iter().flatten().map(|source| source.name.as_str()).collect();
        let is_unused =
            |name: &&str| !used.contains(name) && !BUFFERS.iter().any(|buffer| name.ends_with(buffer));
        let mut unused: Vec<&str> = self.weights.names().filter(is_unused).collect();
        if let Some(tied) = self.tied.as_ref().filter(|_| unused.contains(&HEAD)) {
            ensure!(
                self.head_equals(tied)?,
                "config.json ties the head to the embedding, but the stored `{HEAD}` differs from it; \
                 set \"tie_word_embeddings\": false there"
            );
            unused.retain(|&name| name != HEAD);
        }
        Ok(unused.first().map(|first| {
            format!("The model's config has no use for {} stored tensor(s), such as `{first}`; the export leaves them out.", unused.len())
        }))
    }

    fn head_equals(&self, embedding: &str) -> Result<bool> {
        let shape = self.weights.shape(embedding);
        if self.weights.shape(HEAD) != shape {
            return Ok(false);
        }
        let elements: usize = shape.unwrap_or_default().iter().product();
        let (mut ours, mut heads) = (vec![0.0; CHUNK], vec![0.0; CHUNK]);
        for first in (0..elements).step_by(CHUNK) {
            let len = CHUNK.min(elements - first);
            self.weights.read(embedding, first, &mut ours[..len])?;
            self.weights.read(HEAD, first, &mut heads[..len])?;
            if ours.iter().zip(&heads).any(|(a, b)| a.to_bits() != b.to_bits()) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
