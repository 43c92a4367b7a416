//! The folders that the tasks read and write.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

pub(crate) fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the repository")
}

/// Returns xtask's cache folder. It lies outside `target`, so that `cargo clean` costs no downloads.
pub(crate) fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").filter(|base| !base.is_empty()).map(PathBuf::from);
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache"))).context("HOME is not set")?;
    let dir = base.join("shardtune-xtask");
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    Ok(dir)
}

/// Waits for the lock on an entry of the cache, so that tasks which run at once build it only once.
pub(crate) fn lock_cache_entry(name: &str) -> Result<File> {
    let lock = File::create(cache()?.join(format!("{name}.lock")))?;
    lock.lock()?;
    Ok(lock)
}

pub(crate) fn fixtures() -> PathBuf {
    repository().join("crates/shardtune/tests/fixtures")
}
