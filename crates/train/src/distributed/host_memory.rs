//! What the system says of this machine's memory.

use std::fs::read_to_string;
use std::path::Path;

use anyhow::{Context, Result};

/// Returns the machine's memory, or its container's limit: never what happens to be free, so that a plan repeats.
pub fn total_bytes() -> Result<usize> {
    let total =
        kibibyte_field("/proc/meminfo", "MemTotal:").context("cannot read MemTotal in /proc/meminfo")?;
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    Ok(cgroup_limits(&groups, Path::new("/sys/fs/cgroup")).into_iter().fold(total, usize::min))
}

/// Returns what other programs leave at this moment. It may only warn.
pub(crate) fn available_bytes() -> Option<usize> {
    kibibyte_field("/proc/meminfo", "MemAvailable:")
}

pub(crate) fn peak_resident_bytes() -> Option<usize> {
    kibibyte_field("/proc/self/status", "VmHWM:")
}

fn kibibyte_field(path: &str, label: &str) -> Option<usize> {
    let text = read_to_string(path).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(label))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<usize>().ok()? << 10)
}

/// Returns the memory limits of a process's cgroups and their ancestors, in v1 and v2. A container sees its own group
/// as the root, under whatever path its name has.
fn cgroup_limits(groups: &str, mount: &Path) -> Vec<usize> {
    let mut limits = Vec::new();
    for line in groups.lines() {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (mount.to_owned(), "memory.max", group),
            [_, "memory", group] => (mount.join("memory"), "memory.limit_in_bytes", group),
            _ => continue,
        };
        let limit =
            |group: &Path| read_to_string(root.join(group).join(file)).ok()?.trim().parse::<usize>().ok();
        limits.extend(Path::new(group.trim_start_matches('/')).ancestors().filter_map(limit));
    }
    limits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_come_from_either_version_and_from_any_ancestor() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("slurm/job/memory.max", "max\n"),
            ("slurm/memory.max", "2000\n"),
            ("memory/memory.limit_in_bytes", "3000\n"),
            ("memory/batch/memory.limit_in_bytes", "9223372036854771712\n"),
        ] {
            let path = mount.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        let least = |groups| cgroup_limits(groups, mount.path()).into_iter().min();
        assert_eq!(least("0::/slurm/job\n"), Some(2000));
        assert_eq!(least("5:cpu:/slurm\n4:memory:/batch\n0::/\n"), Some(3000));
        assert_eq!(least("4:memory:/docker/unseen\n"), Some(3000));
        assert_eq!(least("0::/\n"), None);
    }
}
