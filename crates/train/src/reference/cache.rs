//! A split's records in the cache. The file only grows, so a kill loses at most the batch that was running, and jobs that
//! start from the same model may write it together.

use std::fs::{File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use rustix::fs::OFlags;
use twox_hash::XxHash3_128;

use super::RECORD_BYTES;

pub(crate) struct CacheFile {
    path: PathBuf,
}

impl CacheFile {
    /// The file lies beside the tokenized data at `data_path`, and is evicted as that is. `key` is all that decides its
    /// values.
    pub(crate) fn new(data_path: &Path, key: &serde_json::Value) -> Self {
        let hash = XxHash3_128::oneshot(key.to_string().as_bytes());
        Self { path: data_path.with_file_name(format!("shardtune-{hash:032x}.reference")) }
    }

    /// Returns no records if there is no file to read.
    pub(crate) fn read(&self) -> Vec<u8> {
        let mut records = Vec::new();
        if let Ok(mut file) = options().read(true).open(&self.path) {
            _ = file.read_to_end(&mut records);
            // The least recently used files are evicted first.
            _ = file.set_modified(SystemTime::now());
        }
        records
    }

    pub(crate) fn append(&self, records: &[u8]) -> Result<()> {
        let append = || {
            let mut file = options().create(true).append(true).open(&self.path)?;
            // A file system with no locks risks only a record that fails its checksum.
            _ = file.lock();
            // A write that was cut short must not shift all later records.
            let bytes = file.metadata()?.len() as usize;
            let padding = vec![0; bytes.next_multiple_of(RECORD_BYTES) - bytes];
            file.write_all(&[&padding, records].concat())
        };
        append().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// Users may share the folder, so the file is private, and a link or a pipe in its place is neither followed nor awaited.
fn options() -> OpenOptions {
    let mut options = File::options();
    options.mode(0o600).custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32);
    options
}
