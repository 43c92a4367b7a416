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
use cuda::{Gpu, GpuInfo, GpuSettings, NcclGroup, NcclSettings};
use fsdp::Mesh;
use kernels::{Backend, Cpu, Dtype, Isa};

use crate::distributed::gpus::kernel_cache;
use crate::plan::memory::{self, Capacity};

type Hook = Box<dyn Fn(&str) + Send + Sync>;

static ABORT_HOOK: OnceLock<Hook> = OnceLock::new();

/// A stuck collective on a GPU, or a lost machine, ends the process from another thread.
/// `hook` then gets the cause, in place of stderr.
pub fn on_abort(hook: impl Fn(&str) + Send + Sync + 'static) {
    _ = ABORT_HOOK.set(Box::new(hook));
}

pub(crate) fn last_words(message: &str) {
    match ABORT_HOOK.get() {
        Some(hook) => hook(message),
        None => _ = writeln!(io::stderr(), "error: {message}"),
    }
}

pub(crate) struct Devices {
    pub(crate) device: Rc<dyn Backend>,
    /// All ranks.
    pub(crate) world: Rc<dyn Collectives>,
    pub(crate) capacity: Capacity,
    /// The device again, if it is a GPU, and all of its NCCL groups.
    gpu: Option<Rc<Gpu>>,
    groups: RefCell<Vec<Rc<NcclGroup>>>,
    /// This device's notices that the other ranks have not heard, and those of all devices that they have.
    untold: RefCell<Vec<String>>,
    told: RefCell<HashSet<String>>,
}

impl Devices {
    /// With no `card`, the rank trains on the CPU. All ranks call it.
    pub(crate) fn open(options: &Options, peers: &Peers, card: Option<GpuInfo>) -> Result<Self> {
        let &Identity { local_size, world_size, .. } = peers.identity();
        let (device, gpu, capacity): (Rc<dyn Backend>, _, _) = match card {
            Some(card) => {
                let &Options { tf32, offload, profile, .. } = options;
                let settings = GpuSettings {
                    tf32,
                    offload,
                    profile,
                    disable_cudnn: false,
                    kernel_cache: kernel_cache(),
                };
                let gpu = Rc::new(Gpu::open(&card, settings)?);
                (gpu.clone(), Some(gpu), Capacity::gpu(options, card.total_bytes))
            }
            None => {
                let cpu = Cpu::new(Isa::choose()?, options.threads_per_rank(local_size))?;
                (Rc::new(cpu), None, Capacity::cpu(options, local_size)?)
            }
        };
        let world = Rc::new(SingleRank(device.clone()));
        let mut devices = Self {
            device,
            world,
            capacity,
            gpu,
            groups: RefCell::default(),
            untold: RefCell::default(),
            told: RefCell::default(),
        };
        devices.world = devices.group(options, peers, &RankGroups::world(world_size))?;
        devices.capacity = capacity.agreed(&*devices.world)?;
        Ok(devices)
    }

    /// All ranks call it.
    pub(crate) fn mesh(&self, options: &Options, peers: &Peers, shards: usize) -> Result<Mesh> {
        let [shards, replicas] = RankGroups::mesh(peers.machines(), shards);
        Ok(Mesh {
            shards: self.group(options, peers, &shards)?,
            replicas: self.group(options, peers, &replicas)?,
            reshard_after_forward: options.strategy.reshards_after_forward(),
        })
    }

    /// This rank's group in `partition`.
    fn group(&self, options: &Options, peers: &Peers, partition: &RankGroups) -> Result<Rc<dyn Collectives>> {
        let place = partition.rank_and_size(peers.identity().rank);
        match (&self.gpu, place.1) {
            (_, 1) => Ok(Rc::new(SingleRank(self.device.clone()))),
            (_, size) if size == self.world.size() => Ok(self.world.clone()),
            (None, _) => peers.cpu_group(&self.device, partition),
            (Some(gpu), _) => {
                let id = peers.broadcast_in_group(partition, || NcclGroup::unique_id(gpu))?;
                let group = Rc::new(NcclGroup::join(
                    gpu.clone(),
                    &id,
                    place,
                    group_settings(options, peers.identity()),
                )?);
                self.groups.borrow_mut().push(group.clone());
                Ok(group)
            }
        }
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

    /// Whether this rank's device has something to say, such as that it took a slow path.
    pub(crate) fn has_notices(&self) -> bool {
        let mut untold = self.untold.borrow_mut();
        untold.extend(self.gpu.iter().flat_map(|gpu| gpu.take_warnings()));
        !untold.is_empty()
    }

    /// What the devices of all ranks have to say, each text once in a run. All ranks call it.
    pub(crate) fn share_notices(&self) -> Result<Vec<String>> {
        let text = self.untold.take().join("\0");
        let (mut told, mut fresh) = (self.told.borrow_mut(), Vec::new());
        for theirs in self.world.all_gather_bytes(text.as_bytes())? {
            let text = String::from_utf8(theirs)?;
            let notices = text.split('\0').map(str::to_owned);
            fresh.extend(notices.filter(|notice| !notice.is_empty() && told.insert(notice.clone())));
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
        on_abort: last_words,
    }
}
