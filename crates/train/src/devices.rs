//! The rank's device, and the groups through which it reaches the other ranks.

use std::fs::File;
use std::rc::Rc;

use anyhow::{Result, ensure};
use comm::{Alone, Collectives, Identity, Meeting, SharedMemory};
use fsdp::Mesh;
use kernels::{Backend, Cpu, Isa};

use crate::Options;
use crate::memory::{self, Capacity};
use crate::options::{Device, Strategy};

pub(crate) struct Devices {
    pub(crate) device: Rc<dyn Backend>,
    /// All ranks.
    pub(crate) world: Rc<dyn Collectives>,
    pub(crate) capacity: Capacity,
}

impl Devices {
    /// `shared` is the file from [`SharedMemory::create_file`], the same on all ranks of this machine.
    pub(crate) fn open(
        options: &Options,
        identity: &Identity,
        meeting: Rc<Meeting>,
        shared: File,
    ) -> Result<Self> {
        ensure!(options.device != Device::Cuda, "this build has no GPU back end; use --device cpu");
        let device: Rc<dyn Backend> =
            Rc::new(Cpu::new(Isa::choose()?, options.threads_per_rank(identity.local_size))?);
        let world: Rc<dyn Collectives> = if identity.world_size == 1 {
            Rc::new(Alone(device.clone()))
        } else {
            let place = (identity.rank, identity.world_size);
            Rc::new(SharedMemory::join(device.clone(), shared, place, meeting, options.collective_timeout)?)
        };
        let mut capacity = cpu_capacity(options, identity.local_size)?;
        // Every rank must make the same plan, so each takes the least that any has.
        for theirs in world.exchange(&[capacity.bytes as f64, capacity.ample_tokens as f64])? {
            capacity.bytes = capacity.bytes.min(theirs[0] as usize);
            capacity.ample_tokens = capacity.ample_tokens.min(theirs[1] as usize);
        }
        Ok(Self { device, world, capacity })
    }

    pub(crate) fn mesh(&self, strategy: Strategy) -> Mesh {
        let (all, alone): (_, Rc<dyn Collectives>) =
            (self.world.clone(), Rc::new(Alone(self.device.clone())));
        let (shards, replicas) = if strategy == Strategy::NoShard { (alone, all) } else { (all, alone) };
        Mesh { shards, replicas, reshard_after_forward: strategy == Strategy::FullShard }
    }

    /// This rank's peak so far. On the CPU it is the resident set, so pages that ranks share count for each.
    pub(crate) fn peak_bytes(&self) -> usize {
        memory::peak_resident_bytes().unwrap_or_else(|| self.device.peak_bytes())
    }
}

/// What each of a machine's `local_ranks` has.
pub(crate) fn cpu_capacity(options: &Options, local_ranks: usize) -> Result<Capacity> {
    // Past some thousand tokens a thread, packing weights and reducing gradients are a percent or two of the work.
    let ample_tokens = 2048 * options.threads_per_rank(local_ranks).min(4);
    Ok(Capacity { bytes: memory::host_bytes()? / local_ranks, ample_tokens })
}
