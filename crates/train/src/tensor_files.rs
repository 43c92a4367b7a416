//! Safetensors files of the trainable parameters, which all ranks fill at once, each with its own slices.

use std::path::Path;

use anyhow::Result;
use fsdp::State;
use hub::{Dtype, WeightLayout};

use crate::checksums::Written;
use crate::engine::Engine;
use crate::identity::BaseIdentity;
use crate::plan::Plan;
use crate::together::{agree, combine_checksums, on_first};

/// One value for each trainable element: a file, or for a very large model several.
pub(crate) struct TensorFiles {
    state: State,
    layout: WeightLayout,
    /// For each parameter, the layout's tensors that hold it.
    places: Vec<Vec<usize>>,
}

impl TensorFiles {
    /// An adapter's weights record their `base`, without which they mean nothing.
    pub(crate) fn new(
        plan: &Plan,
        state: State,
        stem: &str,
        dtype: Dtype,
        base: Option<&BaseIdentity>,
    ) -> Self {
        let (parameters, saved) = (&plan.decoder.parameters, plan.decoder.saved_tensors());
        let mut places = vec![Vec::new(); parameters.len()];
        saved.iter().enumerate().for_each(|(place, &(_, index))| places[index].push(place));
        let tensors = saved.into_iter().map(|(name, index)| (name, parameters[index].shape.clone()));
        let is_adapter = state == State::Weights && plan.decoder.adapter_config.is_some();
        let metadata = base.filter(|_| is_adapter).map(BaseIdentity::metadata).unwrap_or_default();
        Self { state, layout: WeightLayout::new(stem, tensors, dtype, &metadata), places }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.layout.total_bytes()
    }

    /// All ranks call this, and it returns once the files are on the disk. Rank 0 adds them to `written`.
    pub(crate) fn write(&self, engine: &Engine, dir: &Path, written: &mut Written) -> Result<()> {
        let world = engine.world;
        on_first(world, || self.layout.create(dir))?;
        let shares = agree(world, self.fill(engine, dir))?;
        written.crcs.extend(self.layout.checksums(&combine_checksums(world, &shares)?));
        written.files.extend(on_first(world, || self.layout.finish(dir))?);
        Ok(())
    }

    /// Returns this rank's share of each file's checksum.
    fn fill(&self, engine: &Engine, dir: &Path) -> Result<Vec<u32>> {
        let writer = self.layout.writer(dir)?;
        engine.sharded.save(
            self.state,
            |parameter| !self.places[parameter].is_empty(),
            |parameter, first, values| {
                self.places[parameter].iter().try_for_each(|&place| writer.write(place, first, values))
            },
        )?;
        writer.sync()?;
        Ok(writer.checksum_shares())
    }
}
