//! Loads and saves a rank's shards, a bounded chunk of one parameter at a time.

use std::ops::Range;

use anyhow::Result;
use kernels::{Storage, Tensor};
use quant::{Format, moments};

use crate::layout::{FlatParam, Slice};
use crate::sharded::{Shard, ShardedParams};

/// Elements that pass through the host at once. It is a multiple of every super-block.
const CHUNK: usize = 1 << 18;

/// Selects a parameter's weights, its gradients or one of its optimizer states. A frozen parameter has only weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Weights,
    /// The gradients are valid from the end of a step's last pass until the next pass.
    Gradients,
    /// The state with this index in [`Optimizer::states`](crate::Optimizer::states).
    Optimizer(usize),
}

/// A bounded piece of one parameter's state on this rank.
struct Chunk {
    parameter: usize,
    /// Its place within the parameter.
    elements: Range<usize>,
    stored: Tensor,
    format: Option<Format>,
    /// Master weights have a copy in the compute dtype, unless that is fp32.
    compute_copy: Option<Tensor>,
}

impl ShardedParams {
    /// Fills this rank's part of `state` for the parameters that are `wanted`, but for
    /// [quantised weights](Self::load_quantized). `read(parameter, first element, values)` is asked for each chunk.
    pub fn load(
        &self,
        state: State,
        wanted: impl Fn(usize) -> bool,
        mut read: impl FnMut(usize, usize, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        if state == State::Weights {
            self.shards.iter().for_each(Shard::weights_changed);
        }
        let mut buffer = vec![0.0; CHUNK];
        let is_read =
            |chunk: &Chunk| wanted(chunk.parameter) && (state != State::Weights || chunk.format.is_none());
        for chunk in self.chunks(state).filter(is_read) {
            let values = &mut buffer[..chunk.elements.len()];
            read(chunk.parameter, chunk.elements.start, values)?;
            if let Some(format) = chunk.format {
                let mut stored = vec![0; chunk.stored.bytes()];
                moments::encode(format, values, &mut stored);
                self.device.upload(&stored, &chunk.stored)?;
            } else {
                self.device.write(values, &chunk.stored)?;
            }
            if let Some(copy) = &chunk.compute_copy {
                self.device.copy(&chunk.stored, copy)?;
            }
        }
        Ok(())
    }

    /// Fills this rank's part of the quantised weights. `read(parameter, elements, super-blocks)` is asked for each chunk.
    pub fn load_quantized(
        &self,
        mut read: impl FnMut(usize, Range<usize>, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.shards.iter().for_each(Shard::weights_changed);
        for chunk in self.chunks(State::Weights).filter(|chunk| chunk.format.is_some()) {
            let mut stored = vec![0; chunk.stored.bytes()];
            read(chunk.parameter, chunk.elements, &mut stored)?;
            self.device.upload(&stored, &chunk.stored)?;
        }
        Ok(())
    }

    /// Calls `write(parameter, first element, values)` on the chunks of `state`, decoded, for the parameters that are
    /// `wanted`. Over all ranks, replicas included, each element comes once.
    pub fn save(
        &self,
        state: State,
        wanted: impl Fn(usize) -> bool,
        mut write: impl FnMut(usize, usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let replicas = &self.mesh.replicas;
        let chunks = self.chunks(state).filter(|chunk| wanted(chunk.parameter));
        for chunk in chunks.skip(replicas.rank()).step_by(replicas.size()) {
            let values = match chunk.format {
                Some(format) => self.device.read_quantized(&chunk.stored, format, chunk.elements.len())?,
                None => self.device.read(&chunk.stored)?,
            };
            write(chunk.parameter, chunk.elements.start, &values)?;
        }
        Ok(())
    }

    fn chunks(&self, state: State) -> impl Iterator<Item = Chunk> + '_ {
        self.layout.flats.iter().zip(&self.shards).flat_map(move |(flat, shard)| {
            flat.slices(self.mesh.shards.rank())
                .flat_map(move |slice| self.chunks_of((flat, shard), &slice, state))
        })
    }

    fn chunks_of(&self, (flat, shard): (&FlatParam, &Shard), slice: &Slice, state: State) -> Vec<Chunk> {
        // The tensor starts at this `origin` of the shard.
        let (tensor, storage, origin) = match (state, &shard.training) {
            (State::Weights, None) => (&shard.compute, flat.storage, 0),
            (_, None) => return Vec::new(),
            (State::Weights, Some(training)) => (&training.master, Storage::Fp32, 0),
            (State::Gradients, Some(training)) => (&training.gradient, Storage::Fp32, 0),
            (State::Optimizer(index), Some(training)) => {
                let segment =
                    training.segments.iter().find(|segment| segment.range.contains(&slice.in_shard.start));
                let segment = segment.expect("the segments cover the slices");
                (
                    &segment.states[index],
                    self.optimizer_states[index].storage(slice.update),
                    segment.range.start,
                )
            }
        };
        let compute_copy = shard.compute_copy().filter(|_| state == State::Weights);
        let chunk = |start: usize| {
            let end = slice.in_shard.end.min(start + CHUNK);
            let first = slice.first + (start - slice.in_shard.start);
            Chunk {
                parameter: slice.parameter,
                elements: first..first + (end - start),
                stored: storage.view(tensor, start - origin..end - origin),
                format: storage.format(),
                compute_copy: compute_copy.map(|copy| copy.col_range(start..end)),
            }
        };
        slice.in_shard.clone().step_by(CHUNK).map(chunk).collect()
    }
}
