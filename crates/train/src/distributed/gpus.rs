//! Which GPUs a job takes, and which of them a rank opens.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use comm::Identity;
use config::Options;
use config::options::Device;
use cuda::GpuInfo;

/// When this variable is 1, it lets ranks share GPUs. That is slow, and only for testing.
const SHARE_GPUS_VARIABLE: &str = "SHARDTUNE_SHARE_GPUS";

/// The GPUs that the job may use on this machine; none means the CPU.
pub struct Gpus(Vec<GpuInfo>);

impl Gpus {
    pub fn choose(device: Device, ids: Option<&[usize]>) -> Result<Self> {
        if device == Device::Cpu {
            return Ok(Self(Vec::new()));
        }
        let visible = cuda::visible_gpus()?;
        ensure!(
            !visible.is_empty() || (device == Device::Auto && ids.is_none()),
            "{} needs an NVIDIA GPU, and none is visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or pass --device cpu",
            if ids.is_some() { "--gpu_ids" } else { "--device cuda" }
        );
        let Some(ids) = ids else { return Ok(Self(visible)) };
        let gpu_info = |&id: &usize| {
            let last = visible.len() - 1;
            visible
                .get(id)
                .cloned()
                .with_context(|| format!("--gpu_ids names GPU {id}, but the visible ones are 0 to {last}"))
        };
        ids.iter().map(gpu_info).collect::<Result<_>>().map(Self)
    }

    pub fn of(options: &Options) -> Result<Self> {
        Self::choose(options.device, options.gpu_ids.as_deref())
    }

    pub fn gpu_infos(&self) -> &[GpuInfo] {
        &self.0
    }

    /// Returns the ranks to start on this machine: those `asked` for, or one for each GPU. Fails if they could not run.
    pub fn ranks(&self, asked: Option<usize>) -> Result<usize> {
        let (gpus, ranks) = (self.0.len(), asked.unwrap_or(self.0.len().max(1)));
        ensure!(
            gpus == 0 || ranks <= gpus || may_share(),
            "{ranks} ranks need {ranks} GPUs, but only {gpus} can be used here; lower --num_processes, or pass --device cpu"
        );
        self.0.iter().take(ranks).try_for_each(|gpu_info| gpu_info.ensure_usable(ranks > 1))?;
        Ok(ranks)
    }

    /// Returns a rank's GPU, with as much of its memory as is that rank's share. A rank calls it before any other work.
    pub fn take(device: Device, ids: Option<&[usize]>, identity: &Identity) -> Result<Option<GpuInfo>> {
        if device != Device::Cpu && identity.world_size > 1 {
            cuda::configure_nccl(identity.rank, may_share());
        }
        let gpus = Self::choose(device, ids)?;
        let Some(index) = identity.local_rank.checked_rem(gpus.0.len()) else { return Ok(None) };
        let ranks_sharing = gpus.ranks(Some(identity.local_size))?.div_ceil(gpus.0.len());
        let mut gpu_info = gpus.0[index].clone();
        gpu_info.ensure_usable(identity.world_size > 1)?;
        gpu_info.total_bytes /= ranks_sharing;
        Ok(Some(gpu_info))
    }
}

fn may_share() -> bool {
    std::env::var_os(SHARE_GPUS_VARIABLE).is_some_and(|value| value == "1")
}

/// Returns where compiled kernels are kept.
pub fn kernel_cache() -> Option<PathBuf> {
    data::cache_root().map(|root| root.join("kernels"))
}
