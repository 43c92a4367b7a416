//! One rank's part of the weights and of the optimizer's state, and the way in and out of it.

use std::rc::Rc;

use anyhow::Result;
use comm::Collectives;
use kernels::{Backend, Dtype, Tensor};

use crate::Layout;
use crate::layout::FlatParam;

/// Elements that pass through the host at once when loading or saving.
const CHUNK: usize = 1 << 18;

/// How the ranks share the model: it is cut among `shards`, and `replicas` hold the same cut.
pub struct Mesh {
    pub shards: Rc<dyn Collectives>,
    pub replicas: Rc<dyn Collectives>,
    /// Whether a unit is let go after its forward pass and gathered again for its backward pass.
    pub reshard_after_forward: bool,
}

/// One of the values kept for each element. A frozen parameter has only weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Weights,
    /// Valid from [`ShardedParams::finish_gradients`] until the next pass.
    Gradients,
    FirstMoments,
    SecondMoments,
}

pub struct ShardedParams {
    pub(crate) device: Rc<dyn Backend>,
    pub(crate) mesh: Mesh,
    pub(crate) layout: Layout,
    /// One for each of the layout's flats.
    pub(crate) shards: Vec<Shard>,
}

pub(crate) struct Shard {
    /// What is gathered: the weights in the compute type. In fp32 these are the master weights themselves.
    pub(crate) compute: Tensor,
    pub(crate) training: Option<Training>,
}

pub(crate) struct Training {
    pub(crate) master: Tensor,
    pub(crate) gradient: Tensor,
    pub(crate) moments: [Tensor; 2],
}

impl ShardedParams {
    /// The moments start at zero, and the weights await [`Self::load`].
    pub fn new(device: Rc<dyn Backend>, mesh: Mesh, layout: Layout, compute: Dtype) -> Result<Self> {
        assert_eq!(layout.shards, mesh.shards.size());
        let shard = |flat: &FlatParam| -> Result<Shard> {
            let compute = mesh.shards.allocate_shard(flat.shard_len, compute)?;
            if !flat.trainable {
                return Ok(Shard { compute, training: None });
            }
            let (gradient, vector) = (device.allocate(1, flat.shard_len, Dtype::F32)?, || {
                device.allocate_optimizer_state(flat.shard_len)
            });
            let master = if compute.dtype() == Dtype::F32 { compute.clone() } else { vector()? };
            let training = Training { master, gradient, moments: [vector()?, vector()?] };
            training.moments.iter().try_for_each(|moment| device.zero(moment))?;
            Ok(Shard { compute, training: Some(training) })
        };
        let shards = layout.flats.iter().map(shard).collect::<Result<_>>()?;
        Ok(Self { device, mesh, layout, shards })
    }

    /// Fills this rank's part of `state` for the parameters that are `wanted`.
    /// `read(parameter, first element, values)` is asked for one bounded chunk at a time.
    pub fn load(
        &self,
        state: State,
        wanted: impl Fn(usize) -> bool,
        mut read: impl FnMut(usize, usize, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = vec![0.0; CHUNK];
        for chunk in self.chunks(state).filter(|chunk| wanted(chunk.parameter)) {
            let values = &mut buffer[..chunk.values.len()];
            read(chunk.parameter, chunk.first, values)?;
            self.device.write(values, &chunk.values)?;
            if state == State::Weights && chunk.compute.dtype() != chunk.values.dtype() {
                self.device.copy(&chunk.values, &chunk.compute)?;
            }
        }
        Ok(())
    }

    /// Calls `write(parameter, first element, values)` on bounded chunks of `state`, for the parameters that are
    /// `wanted`. Over all ranks, replicas included, each element comes once.
    pub fn save(
        &self,
        state: State,
        wanted: impl Fn(usize) -> bool,
        mut write: impl FnMut(usize, usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let replicas = &self.mesh.replicas;
        for chunk in self
            .chunks(state)
            .filter(|chunk| wanted(chunk.parameter))
            .skip(replicas.rank())
            .step_by(replicas.size())
        {
            write(chunk.parameter, chunk.first, &self.device.read(&chunk.values)?)?;
        }
        Ok(())
    }

    fn chunks(&self, state: State) -> impl Iterator<Item = Chunk> + '_ {
        let held = self.layout.flats.iter().zip(&self.shards).filter_map(move |(flat, shard)| {
            let values = match (state, &shard.training) {
                (State::Weights, None) => &shard.compute,
                (_, None) => return None,
                (State::Weights, Some(training)) => &training.master,
                (State::Gradients, Some(training)) => &training.gradient,
                (State::FirstMoments, Some(training)) => &training.moments[0],
                (State::SecondMoments, Some(training)) => &training.moments[1],
            };
            Some(flat.slices(self.mesh.shards.rank()).map(move |slice| (slice, values, &shard.compute)))
        });
        held.flatten().flat_map(|(slice, values, compute)| {
            slice.in_shard.clone().step_by(CHUNK).map(move |start| {
                let range = start..slice.in_shard.end.min(start + CHUNK);
                Chunk {
                    parameter: slice.parameter,
                    first: slice.first + (start - slice.in_shard.start),
                    values: values.col_range(range.clone()),
                    compute: compute.col_range(range),
                }
            })
        })
    }
}

struct Chunk {
    parameter: usize,
    first: usize,
    values: Tensor,
    compute: Tensor,
}
