//! Hard links that keep a checkpoint's files until they are uploaded, even if training prunes the checkpoint.
//!
//! The journal's writer makes them, because the reporter may be too late. A staged folder also marks the upload as
//! pending. It is removed after the upload, or when training needs the disk space.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::statvfs;

use super::event::Saved;
use super::record::Header;

/// The folder for what delivery keeps beside the journal. Each name in it begins with a run's id and a dot.
pub(crate) const STATE_DIR: &str = "wandb-state";

/// The folder that stages the checkpoint of the `saved` event with this header.
pub(crate) fn staging_dir(output_dir: &Path, header: &Header) -> PathBuf {
    output_dir.join(STATE_DIR).join(format!("{}.staged-{}", header.run, header.seq))
}

/// Links the files of `saved`, and returns how many earlier checkpoints were evicted to free disk space.
///
/// This runs in the training process, so it ignores errors. A file without a link is uploaded from the checkpoint.
pub(super) fn stage(output_dir: &Path, header: &Header, saved: &Saved) -> usize {
    let Some(checkpoint) = &saved.checkpoint else { return 0 };
    let mut bytes = 0;
    for name in &saved.files {
        let file = output_dir.join(checkpoint).join(name);
        let link = staging_dir(output_dir, header).join(name);
        bytes += file.metadata().map_or(0, |file| file.len());
        let _ = link.parent().map(fs::create_dir_all);
        let _ = fs::hard_link(file, link);
    }
    // The next checkpoint and the export must fit.
    evict_earlier(output_dir, header, || {
        statvfs(output_dir).is_ok_and(|volume| volume.f_bavail.saturating_mul(volume.f_frsize) < 2 * bytes)
    })
}

/// Removes staged checkpoints, oldest first. During an outage they would otherwise fill the disk and end training.
fn evict_earlier(output_dir: &Path, header: &Header, mut is_disk_full: impl FnMut() -> bool) -> usize {
    if !is_disk_full() {
        return 0;
    }
    let prefix = format!("{}.staged-", header.run);
    let seq = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(&prefix)?.parse().ok();
    let entries = fs::read_dir(output_dir.join(STATE_DIR)).into_iter().flatten().flatten();
    let mut earlier: Vec<u64> = entries.filter_map(seq).filter(|&seq| seq < header.seq).collect();
    earlier.sort_unstable();
    let remove =
        |&seq: &u64| fs::remove_dir_all(staging_dir(output_dir, &Header { seq, ..header.clone() })).is_ok();
    earlier.into_iter().take_while(|_| is_disk_full()).filter(remove).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_evicts_staged_checkpoints_oldest_first() {
        let dir = tempfile::tempdir().unwrap();
        let header = |seq| Header { version: 1, run: "a".into(), seq, time: 0.0, runtime: 0.0 };
        let folders = [9, 10, 11].map(|seq| staging_dir(dir.path(), &header(seq)));
        folders.iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        let present = || folders.each_ref().map(|folder| folder.exists());
        assert_eq!(evict_earlier(dir.path(), &header(11), || false), 0);
        assert_eq!(evict_earlier(dir.path(), &header(11), || folders[0].exists()), 1);
        assert_eq!(present(), [false, true, true]);
        assert_eq!(evict_earlier(dir.path(), &header(11), || true), 1);
        assert_eq!(present(), [false, false, true]);
    }
}
