//! Safetensors files of the trainable parameters, which all ranks fill at once, each with its own slices.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fsdp::State;
use hub::{Dtype, WeightLayout};

use crate::engine::Engine;
use crate::plan::Plan;
use crate::together::{agree, combine_checksums, on_first};

/// One value for each trainable element: a file, or for a very large model several.
pub(crate) struct TensorFiles {
    state: State,
    layout: WeightLayout,
    /// For each parameter, the layout's tensors that hold it.
    places: Vec<Vec<usize>>,
}

#[derive(Default)]
pub(crate) struct Written {
    pub(crate) files: Vec<PathBuf>,
    /// Of the safetensors files among them, summed while they were written.
    pub(crate) checksums: Vec<(PathBuf, u32)>,
}

impl TensorFiles {
    pub(crate) fn new(plan: &Plan, state: State, stem: &str, dtype: Dtype) -> Self {
        let (parameters, saved) = (&plan.decoder.parameters, plan.decoder.saved_tensors());
        let mut places = vec![Vec::new(); parameters.len()];
        saved.iter().enumerate().for_each(|(place, &(_, index))| places[index].push(place));
        let tensors = saved.into_iter().map(|(name, index)| (name, parameters[index].shape.clone()));
        Self { state, layout: WeightLayout::new(stem, tensors, dtype), places }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.layout.total_bytes()
    }

    /// All ranks call this, and it returns once the files are on the disk. Only rank 0 gets the list.
    pub(crate) fn write(&self, engine: &Engine, dir: &Path) -> Result<Written> {
        let world = engine.world;
        let fill_and_finish = || {
            on_first(world, || self.layout.create(dir))?;
            let shares = agree(world, self.fill(engine, dir))?;
            let checksums = self.layout.checksums(&combine_checksums(world, &shares)?);
            on_first(world, || Ok(Written { files: self.layout.finish(dir)?, checksums }))
        };
        fill_and_finish().inspect_err(|_| self.layout.discard(dir))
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
