//! The rank's device, and the groups through which it reaches the other ranks.

use std::fs::File;
use std::rc::Rc;
use std::sync::OnceLock;

use anyhow::Result;
use comm::{Alone, Collectives, Identity, Meeting, SharedMemory};
use cuda::{Card, Gpu, Group, GroupSettings, Settings};
use fsdp::Mesh;
use kernels::{Backend, Cpu, Dtype, Isa};

use crate::Options;
use crate::gpus::kernel_cache;
use crate::memory::{self, Capacity};
use crate::options::{Precision, Strategy};

type Hook = Box<dyn Fn(&str) + Send + Sync>;

static ABORT_HOOK: OnceLock<Hook> = OnceLock::new();

/// A stuck collective on a GPU ends the process from another thread. `hook` then gets the cause, in place of stderr.
pub fn on_abort(hook: impl Fn(&str) + Send + Sync + 'static) {
    _ = ABORT_HOOK.set(Box::new(hook));
}

pub(crate) struct Devices {
    pub(crate) device: Rc<dyn Backend>,
    /// All ranks.
    pub(crate) world: Rc<dyn Collectives>,
    pub(crate) capacity: Capacity,
    /// The device again, if it is a GPU, and all of its NCCL groups.
    gpu: Option<Rc<Gpu>>,
    groups: Vec<Rc<Group>>,
}

impl Devices {
    /// With no `card`, the rank trains on the CPU. `shared` is the file from [`SharedMemory::create_file`], the same
    /// on all ranks of this machine.
    pub(crate) fn open(
        options: &Options,
        identity: &Identity,
        card: Option<Card>,
        meeting: Rc<Meeting>,
        shared: File,
    ) -> Result<Self> {
        match card {
            Some(card) => Self::on_gpu(options, identity, &card, &meeting),
            None => Self::on_cpu(options, identity, meeting, shared),
        }
    }

    fn on_gpu(options: &Options, identity: &Identity, card: &Card, meeting: &Meeting) -> Result<Self> {
        let &Options { tf32, offload, profile, .. } = options;
        let settings = Settings { tf32, offload, profile, plain_attention: false, cache: kernel_cache() };
        let gpu = Rc::new(Gpu::open(card, settings)?);
        let mut groups = Vec::new();
        let world: Rc<dyn Collectives> = if identity.world_size == 1 {
            Rc::new(Alone(gpu.clone()))
        } else {
            let id = match identity.rank {
                0 => Group::new_id(&gpu).and_then(|id| meeting.hand_out(&id, &[]).map(|()| id))?,
                _ => meeting.receive()?.0,
            };
            let (place, settings) = ((identity.rank, identity.world_size), group_settings(options, identity));
            groups.push(Rc::new(Group::join(gpu.clone(), &id, place, settings)?));
            groups[0].clone()
        };
        let capacity = Capacity::gpu(options, card.total_bytes).agreed(&*world)?;
        Ok(Self { device: gpu.clone(), world, capacity, gpu: Some(gpu), groups })
    }

    fn on_cpu(options: &Options, identity: &Identity, meeting: Rc<Meeting>, shared: File) -> Result<Self> {
        let device: Rc<dyn Backend> =
            Rc::new(Cpu::new(Isa::choose()?, options.threads_per_rank(identity.local_size))?);
        let world: Rc<dyn Collectives> = if identity.world_size == 1 {
            Rc::new(Alone(device.clone()))
        } else {
            let place = (identity.rank, identity.world_size);
            Rc::new(SharedMemory::join(device.clone(), shared, place, meeting, options.collective_timeout)?)
        };
        let capacity = Capacity::cpu(options, identity.local_size)?.agreed(&*world)?;
        Ok(Self { device, world, capacity, gpu: None, groups: Vec::new() })
    }

    pub(crate) fn mesh(&self, strategy: Strategy) -> Mesh {
        let (all, alone): (_, Rc<dyn Collectives>) =
            (self.world.clone(), Rc::new(Alone(self.device.clone())));
        let (shards, replicas) = if strategy == Strategy::NoShard { (alone, all) } else { (all, alone) };
        Mesh { shards, replicas, reshard_after_forward: strategy == Strategy::FullShard }
    }

    /// This rank's peak so far. On the CPU it is the resident set, so pages that ranks share count for each.
    pub(crate) fn peak_bytes(&self) -> usize {
        memory::peak_resident_bytes()
            .filter(|_| self.gpu.is_none())
            .unwrap_or_else(|| self.device.peak_bytes())
    }

    /// On a GPU, takes the planned memory once.
    pub(crate) fn reserve(&self, bytes: usize) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.reserve(bytes))
    }

    /// What the device has to say about slow paths, once each.
    pub(crate) fn take_notices(&self) -> Vec<String> {
        self.gpu.as_ref().map_or_else(Vec::new, |gpu| gpu.take_notices())
    }

    /// All ranks call it, after a job that went well.
    pub(crate) fn close(&self) -> Result<()> {
        self.groups.iter().try_for_each(|group| group.leave())
    }
}

fn group_settings(options: &Options, identity: &Identity) -> GroupSettings {
    GroupSettings {
        reduced_as: if options.precision == Precision::Bf16 { Dtype::Bf16 } else { Dtype::F32 },
        job_rank: identity.rank,
        timeout: options.collective_timeout,
        last_words: |message| match ABORT_HOOK.get() {
            Some(hook) => hook(message),
            None => eprintln!("error: {message}"),
        },
    }
}
