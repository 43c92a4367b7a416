//! One rank's shards of the weights, the gradients and the optimizer's states.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use comm::{Collectives, Pending};
use kernels::{Backend, Dtype, Storage, Tensor};

use crate::layout::{FlatParam, Layout, Update};
use crate::mesh::Mesh;
use crate::optim::OptimizerState;

/// The memory of one rank's shards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateBytes {
    /// The weights that are all-gathered.
    pub compute_weights: usize,
    /// More of those, which lie in host memory beside a GPU.
    pub offloaded_weights: usize,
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
    is_offloaded: bool,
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
    pub(crate) segments: Vec<SegmentStates>,
}

/// The optimizer's states for a range of a shard.
pub(crate) struct SegmentStates {
    pub(crate) range: Range<usize>,
    pub(crate) update: Update,
    pub(crate) states: Vec<Tensor>,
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
        let rank = mesh.shards.rank();
        let shard = |flat: &FlatParam| {
            let (len, dtype) = (flat.storage.stored_len(flat.shard_len), flat.storage.dtype(compute));
            let is_resident = layout.shards > 1 && flat.unit + mesh.resident_units >= layout.units;
            let can_be_offloaded = !flat.trainable && (layout.shards > 1 || !flat.is_read_in_backward());
            let is_offloaded = flat.unit < mesh.offloaded_units && can_be_offloaded && !is_resident;
            let (compute, resident) = if is_resident {
                let whole = mesh.shards.allocate_shard(layout.shards * len, dtype)?;
                let own = whole.col_range(rank * len..(rank + 1) * len);
                (own, Some(Resident { whole, is_current: Cell::new(false) }))
            } else if is_offloaded {
                (device.allocate_offloaded(len, dtype)?, None)
            } else {
                (mesh.shards.allocate_shard(len, dtype)?, None)
            };
            let training = if flat.trainable {
                Some(TrainingState::new(&*device, optimizer_states, &compute, flat.segments(rank))?)
            } else {
                None
            };
            Ok(Shard { compute, is_offloaded, resident, training })
        };
        let shards = layout.flats.iter().map(shard).collect::<Result<_>>()?;
        Ok(Self { device, mesh, layout, optimizer_states, shards })
    }

    pub fn bytes(&self) -> StateBytes {
        let mut sum = StateBytes::default();
        for shard in &self.shards {
            let weights =
                if shard.is_offloaded { &mut sum.offloaded_weights } else { &mut sum.compute_weights };
            *weights += shard.compute.bytes();
            let Some(TrainingState { master, gradient, segments }) = &shard.training else { continue };
            if shard.compute_copy().is_some() {
                sum.master_weights += master.bytes();
            }
            sum.gradients += gradient.bytes();
            sum.optimizer_states +=
                segments.iter().flat_map(|segment| &segment.states).map(Tensor::bytes).sum::<usize>();
        }
        sum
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
        if let Some(resident) = &self.resident {
            resident.is_current.set(false);
        }
    }

    /// Returns the weights that must be rewritten whenever the master weights change. A frozen shard has no master
    /// weights, and in fp32 the two are one tensor.
    pub(crate) fn compute_copy(&self) -> Option<&Tensor> {
        (self.training.is_some() && self.compute.dtype() != Dtype::F32).then_some(&self.compute)
    }
}

impl TrainingState {
    /// Trainable weights are dense, so `compute` has one element for each of the shard's.
    fn new(
        device: &dyn Backend,
        declared: &[OptimizerState],
        compute: &Tensor,
        segments: Vec<(Range<usize>, Update)>,
    ) -> Result<Self> {
        let len = compute.len();
        let gradient = device.allocate(1, len, Dtype::F32)?;
        let master = match compute.dtype() {
            Dtype::F32 => compute.clone(),
            _ => device.allocate_optimizer_state(len, Dtype::F32)?,
        };
        let zeros = |storage: Storage, len: usize| {
            let tensor =
                device.allocate_optimizer_state(storage.stored_len(len), storage.dtype(Dtype::F32))?;
            device.zero(&tensor).map(|()| tensor)
        };
        let allocate = |(range, update): (Range<usize>, Update)| {
            let states = declared
                .iter()
                .map(|state| zeros(state.storage(update), range.len()))
                .collect::<Result<_>>()?;
            Ok(SegmentStates { range, update, states })
        };
        Ok(Self { master, gradient, segments: segments.into_iter().map(allocate).collect::<Result<_>>()? })
    }
}

impl OptimizerState {
    pub(crate) fn storage(self, update: Update) -> Storage {
        if update.has_quantized_states { Storage::Quantized(self.format) } else { Storage::Fp32 }
    }
}
