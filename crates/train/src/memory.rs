//! How much memory there is, and how many tokens a micro-batch can hold in it.

use std::fs::read_to_string;
use std::path::Path;

use anyhow::{Context, Result};
use fsdp::Layout;
use kernels::Dtype;
use model::Decoder;

/// The share of the memory that the plan fills. The rest is for the system, the programs and the file cache.
const USABLE: f64 = 0.75;

/// What one rank has to work with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub(crate) bytes: usize,
    /// A micro-batch of more tokens than this runs no faster.
    pub(crate) ample_tokens: usize,
}

/// The machine's memory, or its container's limit: never what happens to be free, so that a plan repeats.
pub(crate) fn host_bytes() -> Result<usize> {
    let total =
        kibibyte_field("/proc/meminfo", "MemTotal:").context("cannot read MemTotal in /proc/meminfo")?;
    Ok(cgroup_limits().into_iter().fold(total, usize::min))
}

pub(crate) fn peak_resident_bytes() -> Option<usize> {
    kibibyte_field("/proc/self/status", "VmHWM:")
}

fn kibibyte_field(path: &str, label: &str) -> Option<usize> {
    let text = read_to_string(path).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(label))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<usize>().ok()? << 10)
}

/// Of this process's control groups and their ancestors, in both versions.
fn cgroup_limits() -> Vec<usize> {
    let mut limits = Vec::new();
    for line in read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        let limit = |group: &Path| {
            read_to_string(Path::new(root).join(group).join(file)).ok()?.trim().parse::<usize>().ok()
        };
        limits.extend(Path::new(group.trim_start_matches('/')).ancestors().filter_map(limit));
    }
    limits
}

/// The token budget of a micro-batch: ample if that fits, and never below the longest document.
pub(crate) fn micro_batch_tokens(
    decoder: &Decoder,
    layout: &Layout,
    (compute, recompute): (Dtype, bool),
    capacity: Capacity,
    longest: usize,
) -> usize {
    let compute_copy = if compute == Dtype::F32 { 0 } else { compute.bytes() };
    let state = layout.shard_len(true) * (16 + compute_copy) + layout.shard_len(false) * compute.bytes();
    let unreduced: usize =
        [0, 1, 1, decoder.units() - 1].map(|unit| 4 * layout.unit_len(unit, true)).iter().sum();
    let fixed = state + unreduced + decoder.logit_bytes(compute, capacity.ample_tokens);
    // A block's backward pass works in about as much again as the block keeps.
    let per_token = decoder.blocks.len() * decoder.kept_bytes_per_token(compute, recompute)
        + 2 * decoder.kept_bytes_per_token(compute, false);
    let room = ((capacity.bytes as f64 * USABLE) as usize).saturating_sub(fixed);
    (room / per_token).min(capacity.ample_tokens).max(longest)
}
