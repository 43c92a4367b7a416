//! Matches the tensors of a model, and of its adapter, with the decoder's parameters.
//!
//! The decoder may have another vocabulary than the stored model, and a head of its own where that has a tied one.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use comm::Collectives;
use hub::{ModelFiles, Weights};
use model::{Adapter, Decoder, HEAD_WEIGHT as HEAD, Parameter, TrainableTokens};

use crate::distributed::consensus::agree;
use crate::weights::CHUNK;
use crate::weights::identity::{BaseIdentity, WeightsHash};
use crate::weights::norms::output_norms;
use crate::weights::quantizer::{Job, Quantizer};
use crate::weights::stored_adapter::StoredAdapter;
use crate::weights::stored_model::{SavedModel, StoredModel};

/// A parameter's index, and a range in it.
type Part = (usize, Range<usize>);

pub struct InitialWeights<'a> {
    decoder: &'a Decoder,
    model: StoredModel,
    /// The stored tensor of each parameter. An adapter's matrices have none.
    sources: Vec<Option<Source>>,
    adapter: Option<StoredAdapter>,
    seed: u64,
    quantizer: RefCell<Quantizer>,
    /// The norms that DoRA has asked for, by weight and outputs. Its two vectors ask for the same.
    norms: RefCell<HashMap<Part, Vec<f32>>>,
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

impl<'a> InitialWeights<'a> {
    /// Fails unless every parameter is there, in its shape. With no `adapter`, the decoder's are drawn from `seed`.
    pub fn open(
        files: &ModelFiles,
        adapter: Option<&ModelFiles>,
        decoder: &'a Decoder,
        seed: u64,
    ) -> Result<Self> {
        let model = StoredModel::open(files)?;
        let StoredModel { base, names, .. } = &model;
        let in_base: HashMap<&str, usize> =
            base.parameters.iter().map(|p| p.name.as_str()).zip(0..).collect();
        let source = |parameter: &Parameter| {
            let own = in_base.get(parameter.name.as_str()).copied();
            let index = own.or(base.tied_parameter().filter(|_| parameter.name == HEAD))?;
            let (name, len) = (names[index].clone(), base.parameters[index].elements());
            Some(Source { name, len, is_hashed: own.is_some(), mean_row: OnceCell::new() })
        };
        let sources = decoder.parameters.iter().map(source).collect();
        let is_tied = base.spec.is_tied();
        let adapter = adapter.map(|files| StoredAdapter::open(files, decoder, is_tied)).transpose()?;
        Ok(Self {
            decoder,
            model,
            sources,
            adapter,
            seed,
            quantizer: RefCell::default(),
            norms: RefCell::default(),
        })
    }

    /// Returns the type that the language model is stored in.
    pub fn dtype(&self) -> hub::Dtype {
        self.model.dtype()
    }

    /// Returns all tensors of the starting model, from which a saved model takes its copies.
    pub fn stored(&self) -> &Weights {
        &self.model.weights
    }

    /// Returns the tensors that the decoder has when it is saved whole.
    pub fn saved_model(&self) -> SavedModel {
        let is_replaced = |index| self.adapter.as_ref().is_some_and(|adapter| adapter.holds(index));
        self.model
            .saved(self.decoder, |index| self.decoder.parameters[index].is_buffer() && !is_replaced(index))
    }

    /// Returns what the adapter, if there is one, says of the base that it was trained on.
    pub fn recorded_base(&self) -> Option<BaseIdentity> {
        self.adapter.as_ref()?.base()
    }

    /// Reads the elements from `first` on, as the layers need them. The base's go into `hash`, as they are
    /// stored, even where the adapter replaces them or they are quantised.
    pub fn read(
        &self,
        parameter: usize,
        first: usize,
        values: &mut [f32],
        hash: &mut WeightsHash,
    ) -> Result<()> {
        let is_replaced = self.adapter.as_ref().is_some_and(|adapter| adapter.holds(parameter));
        if self.sources[parameter].is_some() || !is_replaced {
            self.read_and_hash(parameter, first, values, hash)?;
        }
        self.overlay_adapter(parameter, first, values)?;
        if let Some(job) = self.quantizing(parameter) {
            self.quantizer.borrow_mut().read_decoded(job, first, values)?;
        }
        if let Some(trainable) = self.decoder.trainable_tokens_of(parameter) {
            trainable.clear(self.decoder.parameters[parameter].shape[1], first, values);
        }
        Ok(())
    }

    /// Writes the super-blocks of a quantised parameter's `elements`, the first of which starts one. The stored elements
    /// with the same indices go into `hash`.
    pub fn read_quantized(
        &self,
        parameter: usize,
        elements: Range<usize>,
        stored: &mut [u8],
        hash: &mut WeightsHash,
    ) -> Result<()> {
        self.read_and_hash(parameter, elements.start, &mut vec![0.0; elements.len()], hash)?;
        if let Some(job) = self.quantizing(parameter) {
            return self.quantizer.borrow_mut().quantize(job, elements, stored);
        }
        let (source, format) = self.sources[parameter]
            .as_ref()
            .zip(self.decoder.parameters[parameter].storage.format())
            .expect("it is a quantised weight of the base");
        self.stored().read_quantized(&source.name, format, elements, stored)
    }

    /// Reads a frozen parameter with the values that its quantisation, if it has any, leaves.
    pub fn read_decoded(&self, parameter: usize, first: usize, values: &mut [f32]) -> Result<()> {
        match self.quantizing(parameter) {
            Some(job) => self.quantizer.borrow_mut().read_decoded(job, first, values),
            None => self.read_frozen(parameter, first, values),
        }
    }

    /// Frees what was kept to load the weights.
    pub(crate) fn finish_loading(&self) {
        self.quantizer.take();
        self.stored().free_buffers();
    }

    fn quantizing(&self, index: usize) -> Option<Job<'_>> {
        let (parameter, name) = (&self.decoder.parameters[index], &self.sources[index].as_ref()?.name);
        let (scheme, (_, [_, inputs])) = (parameter.quantized_by?, parameter.matrices());
        let format = parameter.storage.format().unwrap_or(scheme.format(inputs));
        Some(Job { weights: self.stored(), name, parameter, scheme, format })
    }

    /// Reads a frozen parameter as it is saved. A table has its own rows for the tokens that have trainable ones.
    pub(crate) fn read_frozen(&self, parameter: usize, first: usize, values: &mut [f32]) -> Result<()> {
        self.read_untrained(parameter, first, values)?;
        self.overlay_adapter(parameter, first, values)
    }

    fn overlay_adapter(&self, parameter: usize, first: usize, values: &mut [f32]) -> Result<()> {
        self.adapter.as_ref().map_or(Ok(()), |adapter| adapter.read(parameter, first, values))
    }

    fn read_and_hash(
        &self,
        index: usize,
        first: usize,
        values: &mut [f32],
        hash: &mut WeightsHash,
    ) -> Result<()> {
        self.read_untrained(index, first, values)?;
        let Some(source) = self.sources[index].as_ref().filter(|source| source.is_hashed) else {
            return Ok(());
        };
        let parameter = &self.decoder.parameters[index];
        let read = |first, block: &mut [f32]| self.stored().read(&source.name, first, block);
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
        let read = own_chunks.try_for_each(|(index, first, len)| {
            self.read_and_hash(index, first, &mut values[..len], &mut hash)
        });
        agree(world, read)?;
        hash.sum(world)
    }

    /// Reads the elements from `first` on, as they would be with no stored adapter.
    pub fn read_untrained(&self, parameter: usize, first: usize, values: &mut [f32]) -> Result<()> {
        if let Some(source) = &self.sources[parameter] {
            let (stored, added) = values.split_at_mut(source.len.saturating_sub(first).min(values.len()));
            self.stored().read(&source.name, first.min(source.len), stored)?;
            if !added.is_empty() {
                let mean = self.mean_row(source, self.decoder.parameters[parameter].shape[1])?;
                let repeated = mean.iter().cycle().skip((first + stored.len()) % mean.len());
                added.iter_mut().zip(repeated).for_each(|(value, mean)| *value = *mean);
            }
        } else if let Some(trainable) =
            self.decoder.trainable_tokens.iter().find(|rows| rows.rows == parameter)
        {
            self.read_trainable_rows(trainable, first, values)?;
        } else if let Some(adapter) = self.decoder.adapters.iter().find(|adapter| {
            adapter.dora.is_some_and(|dora| [dora.magnitudes, dora.base_norms].contains(&parameter))
        }) {
            self.read_norms(adapter, first, values)?;
        } else {
            self.decoder.parameters[parameter].init_adapter(self.seed, first, values);
        }
        Ok(())
    }

    fn read_norms(&self, adapter: &Adapter, first: usize, values: &mut [f32]) -> Result<()> {
        let key = (adapter.weight, first..first + values.len());
        if !self.norms.borrow().contains_key(&key) {
            let read = |first, values: &mut [f32]| self.read_decoded(adapter.weight, first, values);
            let norms =
                output_norms(adapter, &self.decoder.parameters[adapter.weight].shape, key.1.clone(), read)?;
            self.norms.borrow_mut().insert(key.clone(), norms);
        }
        values.copy_from_slice(&self.norms.borrow()[&key]);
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
            self.stored().read(&table.name, first, &mut buffer[..len])?;
            for row in buffer[..len].chunks(embedding_size) {
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
            }
        }
        let rows = (table.len / embedding_size) as f64;
        Ok(table.mean_row.get_or_init(|| sums.iter().map(|sum| (sum / rows) as f32).collect()))
    }

    /// Refuses stored tensors that contradict each other, and returns a warning about any that suggest a wrong config.
    pub fn check_unused(&self) -> Result<Option<String>> {
        self.model.check_unused()
    }

    /// Returns a warning if the adapter was trained over a base that was quantised, and not as it is now.
    pub(crate) fn compare_quantization(&self) -> Result<Option<String>> {
        self.adapter
            .as_ref()
            .map_or(Ok(None), |adapter| adapter.compare_quantization(self.decoder.quantized_by()))
    }

    /// Refuses an adapter that changes a tower, since nothing that is saved from here on would have that change.
    pub fn check_towers_unchanged(&self) -> Result<()> {
        self.adapter.as_ref().map_or(Ok(()), |adapter| adapter.check_towers_unchanged(&self.model))
    }
}
