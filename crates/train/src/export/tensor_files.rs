//! Safetensors files of a model, an adapter or an optimizer's state, which all ranks fill at once, each with its own slices.

use std::path::Path;

use anyhow::Result;
use fsdp::State;
use hub::{Dtype, WeightWriter};
use model::Decoder;

use crate::distributed::consensus::{agree, combine_checksums, on_rank0};
use crate::engine::Engine;
use crate::engine::sharded_model::ShardedModel;
use crate::export::parameter_layout::{ParameterLayout, Written};
use crate::records::WrittenFiles;
use crate::weights::identity::BaseIdentity;
use crate::weights::quantization::SCHEME_KEY;
use crate::weights::stored_model::SavedModel;

/// The number of a frozen parameter's elements that are copied at once.
const CHUNK: usize = 1 << 18;

/// One value for each trainable element: a file, or for a very large model several.
pub(crate) struct TensorFiles {
    state: State,
    layout: ParameterLayout,
}

impl TensorFiles {
    /// An adapter's weights record their `base` and how it was quantised, without which they mean nothing.
    pub(crate) fn new(
        (decoder, model): (&Decoder, &SavedModel),
        state: State,
        stem: &str,
        dtype: Dtype,
        base: Option<&BaseIdentity>,
    ) -> Self {
        let (parameters, is_adapter) = (&decoder.parameters, decoder.adapter_config.is_some());
        let mut saved = if is_adapter { decoder.saved_tensors() } else { model.parameters.clone() };
        if state == State::Weights {
            saved.extend(decoder.saved_frozen().into_iter().map(|index| (decoder.peft_name(index), index)));
        } else {
            saved.retain(|&(_, index)| parameters[index].trainable);
        }
        let is_model = state == State::Weights && !is_adapter;
        let copies = if is_model { &model.copies[..] } else { &[] };
        // Only a whole model's weights must have the layout that they came in.
        let written = saved.into_iter().map(|named| model.written(named, dtype));
        let written = written.map(|each| Written { is_by_expert: each.is_by_expert && is_model, ..each });
        let base = base.filter(|_| state == State::Weights && is_adapter);
        let mut metadata = base.map(BaseIdentity::metadata).unwrap_or_default();
        let scheme = base.and(decoder.quantized_by()).map(|scheme| scheme.to_string());
        metadata.extend(scheme.as_deref().map(|scheme| (SCHEME_KEY, scheme)));
        Self { state, layout: ParameterLayout::new(decoder, stem, written, copies, &metadata) }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.layout.files.total_bytes()
    }

    /// All ranks call this, and it returns once the files are on the disk. Rank 0 adds them to `written`.
    pub(crate) fn write(&self, engine: &Engine, dir: &Path, written: &mut WrittenFiles) -> Result<()> {
        let world = engine.world;
        on_rank0(world, || self.layout.files.create(dir))?;
        let shares = agree(world, self.fill(engine, dir))?;
        written.crcs.extend(self.layout.files.checksums(&combine_checksums(world, &shares)?));
        written.files.extend(on_rank0(world, || self.layout.files.finish(dir))?);
        Ok(())
    }

    /// Returns this rank's share of each file's checksum.
    fn fill(&self, engine: &Engine, dir: &Path) -> Result<Vec<u32>> {
        let writer = self.layout.files.writer(dir)?;
        engine.model.params.save(
            self.state,
            |parameter| engine.model.decoder.parameters[parameter].trainable,
            |parameter, first, values| self.layout.write(&writer, parameter, first, values),
        )?;
        match engine.model.decoder.adapter_config {
            Some(_) => self.write_beside_adapter(engine, &writer)?,
            None => self.write_frozen(engine, &writer)?,
        }
        writer.copy(engine.initial_weights.stored(), engine.world.rank(), engine.world.size())?;
        writer.sync()?;
        Ok(writer.partial_crc32s())
    }

    /// Writes what a partial fine-tune has frozen. In bf16 the shards hold that rounded, so the starting files give the
    /// lost bits, for as long as they agree with the shards. If they have been rewritten, the shards are what was trained.
    fn write_frozen(&self, engine: &Engine, writer: &WeightWriter) -> Result<()> {
        let ShardedModel { decoder, params, runtime, .. } = &engine.model;
        let is_frozen = |index: usize| !decoder.parameters[index].trainable && self.layout.holds(index);
        let held_as = if runtime.compute() == kernels::Dtype::Bf16 { Dtype::Bf16 } else { Dtype::F32 };
        params.save(self.state, is_frozen, |index, first, held| {
            let mut stored = vec![0.0; held.len()];
            let agrees = engine.initial_weights.read_frozen(index, first, &mut stored).is_ok()
                && stored.iter().zip(held).all(|(&stored, &held)| held_as.round(stored) == held);
            self.layout.write(writer, index, first, if agrees { &stored } else { held })
        })
    }

    /// Writes the frozen tables and buffers that an adapter has. The ranks take turns, and read the starting weights,
    /// since the shards hold those rounded, and without the rows that train.
    fn write_beside_adapter(&self, engine: &Engine, writer: &WeightWriter) -> Result<()> {
        let (decoder, world) = (&engine.model.decoder, engine.world);
        for (index, parameter) in decoder
            .parameters
            .iter()
            .enumerate()
            .filter(|&(index, p)| !p.trainable && self.layout.holds(index))
        {
            let len = parameter.elements();
            for first in (0..len).step_by(CHUNK).skip(world.rank()).step_by(world.size()) {
                let mut values = vec![0.0; CHUNK.min(len - first)];
                engine.initial_weights.read_frozen(index, first, &mut values)?;
                self.layout.write(writer, index, first, &values)?;
            }
        }
        Ok(())
    }
}
