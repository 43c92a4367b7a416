//! One rank's shards of the weights, the gradients and the optimizer's states, and how they are loaded and saved.

use std::cell::Cell;
use std::rc::Rc;

use anyhow::Result;
use comm::{Collectives, Pending};
use kernels::{Backend, Dtype, Storage, Tensor};

use crate::layout::{FlatParam, Layout};
use crate::mesh::Mesh;
use crate::optim::OptimizerState;

/// Elements that pass through the host at once when loading or saving.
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

/// The memory of one rank's shards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateBytes {
    /// The weights that are all-gathered.
    pub compute_weights: usize,
    /// The fp32 master weights, where they are not the same tensors.
    pub master_weights: usize,
    pub gradients: usize,
    pub optimizer_states: usize,
}

pub struct ShardedParams {
    pub(crate) device: Rc<dyn Backend>,
    pub(crate) mesh: Mesh,
    pub(crate) layout: Layout,
    pub(crate) optimizer_states: &'static [OptimizerState],
    /// This rank's shard of each of the layout's flat parameters.
    pub(crate) shards: Vec<Shard>,
}

pub(crate) struct Shard {
    /// The weights that are all-gathered, in their storage format. In fp32 these are the master weights themselves.
    pub(crate) compute: Tensor,
    pub(crate) resident: Option<Resident>,
    /// A frozen shard has none.
    pub(crate) training: Option<TrainingState>,
}

/// The unsharded weights of a unit that stays gathered. This rank's shard is a part of them.
pub(crate) struct Resident {
    whole: Tensor,
    /// Whether the other ranks' parts are those of the present weights.
    is_current: Cell<bool>,
}

pub(crate) struct TrainingState {
    pub(crate) master: Tensor,
    pub(crate) gradient: Tensor,
    pub(crate) states: Vec<Tensor>,
}

/// A bounded piece of one parameter's state on this rank.
struct Chunk {
    parameter: usize,
    /// The index of its first element within the parameter.
    first: usize,
    len: usize,
    stored: Tensor,
    storage: Storage,
    /// Master weights have a copy in the compute dtype, unless that is fp32.
    compute_copy: Option<Tensor>,
}

impl ShardedParams {
    /// The optimizer's states start at zero, and the weights await [`Self::load`].
    pub fn new(
        device: Rc<dyn Backend>,
        mesh: Mesh,
        layout: Layout,
        compute: Dtype,
        optimizer_states: &'static [OptimizerState],
    ) -> Result<Self> {
        assert_eq!(layout.shards, mesh.shards.size());
        let shard = |flat: &FlatParam| {
            let (len, dtype) = (flat.storage.stored_len(flat.shard_len), flat.storage.dtype(compute));
            let (compute, resident) = if layout.shards > 1 && flat.unit + mesh.resident_units >= layout.units
            {
                let (whole, rank) =
                    (mesh.shards.allocate_shard(layout.shards * len, dtype)?, mesh.shards.rank());
                (
                    whole.col_range(rank * len..(rank + 1) * len),
                    Some(Resident { whole, is_current: Cell::new(false) }),
                )
            } else {
                (mesh.shards.allocate_shard(len, dtype)?, None)
            };
            let training = if flat.trainable {
                Some(TrainingState::new(&*device, optimizer_states, &compute)?)
            } else {
                None
            };
            Ok(Shard { compute, resident, training })
        };
        let shards = layout.flats.iter().map(shard).collect::<Result<_>>()?;
        Ok(Self { device, mesh, layout, optimizer_states, shards })
    }

    pub fn bytes(&self) -> StateBytes {
        let mut sum = StateBytes::default();
        for shard in &self.shards {
            sum.compute_weights += shard.compute.bytes();
            let Some(TrainingState { master, gradient, states }) = &shard.training else { continue };
            if shard.compute_copy().is_some() {
                sum.master_weights += master.bytes();
            }
            sum.gradients += gradient.bytes();
            sum.optimizer_states += states.iter().map(Tensor::bytes).sum::<usize>();
        }
        sum
    }

    /// Fills this rank's part of `state` for the parameters that are `wanted`.
    /// `read(parameter, first element, values)` is asked for one bounded chunk at a time.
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
        for chunk in self.chunks(state).filter(|chunk| wanted(chunk.parameter)) {
            let values = &mut buffer[..chunk.len];
            read(chunk.parameter, chunk.first, values)?;
            chunk.storage.encode(&*self.device, values, &chunk.stored)?;
            if let Some(copy) = &chunk.compute_copy {
                self.device.copy(&chunk.stored, copy)?;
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
        let chunks = self.chunks(state).filter(|chunk| wanted(chunk.parameter));
        for chunk in chunks.skip(replicas.rank()).step_by(replicas.size()) {
            let decoded = chunk.storage.decode(&*self.device, &chunk.stored, Dtype::F32)?;
            write(chunk.parameter, chunk.first, &self.device.read(&decoded)?)?;
        }
        Ok(())
    }

    fn chunks(&self, state: State) -> impl Iterator<Item = Chunk> + '_ {
        let flats = self.layout.flats.iter().zip(&self.shards);
        flats.flat_map(move |(flat, shard)| self.chunks_of(flat, shard, state))
    }

    fn chunks_of(&self, flat: &FlatParam, shard: &Shard, state: State) -> Vec<Chunk> {
        let (tensor, storage) = match (state, &shard.training) {
            (State::Weights, None) => (&shard.compute, flat.storage),
            (_, None) => return Vec::new(),
            (State::Weights, Some(training)) => (&training.master, Storage::Dense),
            (State::Gradients, Some(training)) => (&training.gradient, Storage::Dense),
            (State::Optimizer(index), Some(training)) => {
                (&training.states[index], self.optimizer_states[index].storage)
            }
        };
        let compute_copy = shard.compute_copy().filter(|_| state == State::Weights);
        let mut chunks = Vec::new();
        for slice in flat.slices(self.mesh.shards.rank()) {
            for start in slice.in_shard.clone().step_by(CHUNK) {
                let range = start..slice.in_shard.end.min(start + CHUNK);
                chunks.push(Chunk {
                    parameter: slice.parameter,
                    first: slice.first + (start - slice.in_shard.start),
                    len: range.len(),
                    stored: storage.view(tensor, range.clone()),
                    storage,
                    compute_copy: compute_copy.map(|copy| copy.col_range(range)),
                });
            }
        }
        chunks
    }
}

impl Shard {
    /// Starts to all-gather the weights, unless they stay gathered and have not changed.
    pub(crate) fn all_gather<'a>(&'a self, group: &'a dyn Collectives) -> Result<Pending<'a, Tensor>> {
        let Some(Resident { whole, is_current }) = &self.resident else {
            return group.all_gather(&self.compute);
        };
        if is_current.get() {
            return Ok(Pending::ready(whole.clone()));
        }
        let pending = group.all_gather_in_place(&self.compute, whole)?;
        Ok(Pending::new(move || {
            pending.wait()?;
            is_current.set(true);
            Ok(whole.clone())
        }))
    }

    /// All ranks call it, since it decides which all-gathers follow.
    pub(crate) fn weights_changed(&self) {
        self.resident.iter().for_each(|resident| resident.is_current.set(false));
    }

    /// Returns the weights that must be rewritten whenever the master weights change. A frozen shard has no master
    /// weights, and in fp32 the two are one tensor.
    pub(crate) fn compute_copy(&self) -> Option<&Tensor> {
        (self.training.is_some() && self.compute.dtype() != Dtype::F32).then_some(&self.compute)
    }
}

impl TrainingState {
    /// Trainable weights are dense, so `compute` has one element for each of the shard's.
    fn new(device: &dyn Backend, declared: &[OptimizerState], compute: &Tensor) -> Result<Self> {
        let len = compute.len();
        let gradient = device.allocate(1, len, Dtype::F32)?;
        let master = match compute.dtype() {
            Dtype::F32 => compute.clone(),
            _ => device.allocate_optimizer_state(len)?,
        };
        let mut states = Vec::new();
        for state in declared {
            let tensor = device.allocate_optimizer_state(state.storage.stored_len(len))?;
            device.zero(&tensor)?;
            states.push(tensor);
        }
        Ok(Self { master, gradient, states })
    }
}
