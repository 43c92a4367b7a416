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
        let capacity = Capacity::cpu(options, identity.local_size)?.agreed(&*world)?;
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
