//! The rank's device, and the groups through which it reaches the other ranks.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io::{self, Write};
use std::rc::Rc;
use std::sync::OnceLock;

use anyhow::Result;
use comm::{Collectives, Identity, Peers, RankGroups, SingleRank};
use config::Options;
use config::options::Precision;
use cuda::{ExpectedSequences, Gpu, GpuInfo, GpuSettings, NcclGroup, NcclSettings};
use fsdp::Mesh;
use kernels::{Backend, Cpu, Dtype, Isa};

use crate::distributed::capacity::Capacity;
use crate::distributed::gpus::kernel_cache;
use crate::distributed::host_memory;

type Hook = Box<dyn Fn(&str) + Send + Sync>;

static ABORT_HOOK: OnceLock<Hook> = OnceLock::new();

/// A stuck collective on a GPU, or a lost machine, ends the process from another thread.
/// `hook` then gets the cause, in place of stderr.
pub fn on_abort(hook: impl Fn(&str) + Send + Sync + 'static) {
    _ = ABORT_HOOK.set(Box::new(hook));
}

pub(crate) fn report_abort(message: &str) {
    match ABORT_HOOK.get() {
        Some(hook) => hook(message),
        None => _ = writeln!(io::stderr(), "error: {message}"),
    }
}

pub(crate) struct Devices {
    pub(crate) device: Rc<dyn Backend>,
    /// The group of all ranks.
    pub(crate) world: Rc<dyn Collectives>,
    pub(crate) capacity: Capacity,
    /// The device again, if it is a GPU, and all of its NCCL groups.
    gpu: Option<Rc<Gpu>>,
    groups: RefCell<Vec<Rc<NcclGroup>>>,
    /// This device's warnings that have not been gathered yet.
    pending_warnings: RefCell<Vec<String>>,
    /// The warnings of all devices that have been gathered.
    reported_warnings: RefCell<HashSet<String>>,
}

impl Devices {
    /// With no `gpu_info`, the rank trains on the CPU. All ranks call it.
    pub(crate) fn open(options: &Options, peers: &Peers, gpu_info: Option<GpuInfo>) -> Result<Self> {
        let &Identity { local_size, world_size, .. } = peers.identity();
        let capacity = Capacity::here(options, local_size, gpu_info.as_ref())?;
        let (device, gpu): (Rc<dyn Backend>, _) = match gpu_info {
            Some(gpu_info) => {
                let &Options { tf32, offload, profile, .. } = options;
                let settings = GpuSettings {
                    tf32,
                    offload,
                    profile,
                    disable_cudnn: false,
                    kernel_cache: kernel_cache(),
                };
                let gpu = Rc::new(Gpu::open(&gpu_info, settings)?);
                (gpu.clone(), Some(gpu))
            }
            None => {
                let cpu = Cpu::new(Isa::choose()?, options.threads_per_rank(local_size))?;
                (Rc::new(cpu), None)
            }
        };
        let world = Rc::new(SingleRank(device.clone()));
        let mut devices = Self {
            device,
            world,
            capacity,
            gpu,
            groups: RefCell::default(),
            pending_warnings: RefCell::default(),
            reported_warnings: RefCell::default(),
        };
        devices.world = devices.group(options, peers, &RankGroups::world(world_size))?;
        devices.capacity = capacity.agreed(&*devices.world)?;
        Ok(devices)
    }

    /// All ranks call it before they load another model. A GPU reuses its memory, but a group in shared memory keeps every
    /// shard until it is dropped.
    pub(crate) fn without_shards(self, options: &Options, peers: &Peers) -> Result<Self> {
        if self.gpu.is_some() {
            return Ok(self);
        }
        drop(self);
        Self::open(options, peers, None)
    }

    /// All ranks call it.
    pub(crate) fn mesh(
        &self,
        options: &Options,
        peers: &Peers,
        shards: usize,
        resident_units: usize,
        offloaded_units: usize,
    ) -> Result<Mesh> {
        let [shards, replicas] = RankGroups::mesh(peers.machines(), shards);
        Ok(Mesh {
            shards: self.group(options, peers, &shards)?,
            replicas: self.group(options, peers, &replicas)?,
            reshard_after_forward: options.strategy.reshards_after_forward(),
            resident_units,
            offloaded_units,
        })
    }

    /// Returns this rank's group in `rank_groups`.
    fn group(
        &self,
        options: &Options,
        peers: &Peers,
        rank_groups: &RankGroups,
    ) -> Result<Rc<dyn Collectives>> {
        let rank_and_size = rank_groups.rank_and_size(peers.identity().rank);
        match (&self.gpu, rank_and_size.1) {
            (_, 1) => Ok(Rc::new(SingleRank(self.device.clone()))),
            (_, size) if size == self.world.size() => Ok(self.world.clone()),
            (None, _) => peers.cpu_group(&self.device, rank_groups),
            (Some(gpu), _) => {
                let id = peers.broadcast_in_group(rank_groups, || NcclGroup::unique_id(gpu))?;
                let group = Rc::new(NcclGroup::join(
                    gpu.clone(),
                    &id,
                    rank_and_size,
                    group_settings(options, peers.identity()),
                )?);
                self.groups.borrow_mut().push(group.clone());
                Ok(group)
            }
        }
    }

    /// Returns this rank's peak so far. On the CPU it is the resident set, so pages that ranks share count for each.
    pub(crate) fn peak_bytes(&self) -> usize {
        host_memory::peak_resident_bytes()
            .filter(|_| self.gpu.is_none())
            .unwrap_or_else(|| self.device.peak_bytes())
    }

    /// On a GPU, takes the planned memory once.
    pub(crate) fn reserve(&self, bytes: usize) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.reserve(bytes))
    }

    /// On a GPU, fixes the shapes of attention.
    pub(crate) fn expect_sequences(&self, sequences: ExpectedSequences) {
        self.gpu.iter().for_each(|gpu| gpu.expect_sequences(sequences));
    }

    /// Runs `generate`. The shapes of its attention change at every token, and cuDNN would compile a plan for each.
    pub(crate) fn for_generation<T>(&self, generate: impl FnOnce() -> T) -> T {
        match &self.gpu {
            Some(gpu) => gpu.without_cudnn(generate),
            None => generate(),
        }
    }

    /// Whether this rank's device has a warning, such as that it took a slow path.
    pub(crate) fn has_warnings(&self) -> bool {
        self.collect_warnings();
        !self.pending_warnings.borrow().is_empty()
    }

    fn collect_warnings(&self) {
        self.pending_warnings.borrow_mut().extend(self.gpu.iter().flat_map(|gpu| gpu.take_warnings()));
    }

    /// Returns the warnings of all ranks' devices, each text once in a run. All ranks call it.
    pub(crate) fn gather_warnings(&self) -> Result<Vec<String>> {
        self.collect_warnings();
        let text = self.pending_warnings.take().join("\0");
        let (mut reported_warnings, mut fresh) = (self.reported_warnings.borrow_mut(), Vec::new());
        for theirs in self.world.all_gather_bytes(text.as_bytes())? {
            let text = String::from_utf8(theirs)?;
            let warnings = text.split('\0').map(str::to_owned);
            fresh.extend(
                warnings.filter(|warning| !warning.is_empty() && reported_warnings.insert(warning.clone())),
            );
        }
        Ok(fresh)
    }

    /// All ranks call it, after a job that went well.
    pub(crate) fn close(&self) -> Result<()> {
        self.groups.borrow().iter().try_for_each(|group| group.destroy())
    }
}

fn group_settings(options: &Options, identity: &Identity) -> NcclSettings {
    NcclSettings {
        reduce_dtype: if options.precision == Precision::Bf16 { Dtype::Bf16 } else { Dtype::F32 },
        global_rank: identity.rank,
        timeout: options.collective_timeout,
        on_abort: report_abort,
    }
}
