//! Keeps the cache within its size limit. The folder may hold the user's own files, which are never touched.

use std::ffi::OsStr;
use std::fs::{self, DirEntry, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use regex::Regex;

use super::PREFIX;
use crate::store::lock;

pub(super) const LIMIT_VARIABLE: &str = "SHARDTUNE_CACHE_LIMIT";
const DEFAULT_LIMIT: ByteSize = ByteSize::gb(20);
/// A partial file that has not grown for this long was left by a job that was killed.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);
/// The last bytes of a file of the format that had no checksum.
const LEGACY_MAGIC: [u8; 8] = *b"stunero1";

/// Parses the value of [`LIMIT_VARIABLE`] into bytes.
pub(super) fn parse_limit(value: &OsStr) -> Result<u64> {
    let text = value.to_string_lossy();
    match text.trim() {
        "" => Ok(DEFAULT_LIMIT.0),
        "0" => Ok(0),
        "none" | "None" => Ok(u64::MAX),
        size => {
            // A bare number such as 50 is unlikely to mean bytes.
            let has_unit = size.ends_with(char::is_alphabetic);
            let size = size.parse::<ByteSize>().ok().filter(|_| has_unit);
            size.map(|size| size.0).with_context(|| {
                format!("{LIMIT_VARIABLE} is {text:?}; give a size with its unit, such as 50GB, or None")
            })
        }
    }
}

/// Removes files until the rest fit in `limit` bytes, or none that is left can be removed.
pub(super) fn evict(folder: &Path, limit: u64) {
    let listed = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut entries: Vec<Entry> = listed.filter_map(|listed| Entry::recognize(&listed)).collect();
    entries.sort_by_key(|entry| (!entry.is_abandoned(), entry.kind, entry.last_used));
    let mut total: u64 = entries.iter().map(|entry| entry.bytes).sum();
    for entry in entries {
        let should_evict = entry.is_abandoned() || (total > limit && entry.would_be_leased());
        if should_evict && entry.remove() {
            total -= entry.bytes;
        }
    }
}

/// A file that the cache made.
struct Entry {
    path: PathBuf,
    kind: EntryKind,
    bytes: u64,
    last_used: SystemTime,
}

/// The kinds are listed in the order in which they are evicted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum EntryKind {
    /// A file that is being written, or the lock on writing it.
    Partial,
    LegacyPartial,
    /// A file of the format that had no checksum. It is never read.
    Legacy,
    Current,
}

static NAMES: LazyLock<[(EntryKind, Regex); 4]> = LazyLock::new(|| {
    let (key, random) = ("[0-9a-f]{32}", "[0-9A-Za-z]{6}");
    let names = [
        (EntryKind::Partial, format!(r"^{PREFIX}{key}\.({random}\.partial|lock)$")),
        (EntryKind::LegacyPartial, format!(r"^\.tmp{random}\.partial$")),
        (EntryKind::Legacy, format!(r"^{key}\.(tokens|rows)$")),
        (EntryKind::Current, format!(r"^{PREFIX}{key}\.(tokens|rows|reference)$")),
    ];
    names.map(|(kind, pattern)| (kind, Regex::new(&pattern).expect("the pattern is valid")))
});

impl Entry {
    fn recognize(listed: &DirEntry) -> Option<Self> {
        let name = listed.file_name().into_string().ok()?;
        let &(kind, _) = NAMES.iter().find(|(_, pattern)| pattern.is_match(&name))?;
        let metadata = listed.metadata().ok().filter(fs::Metadata::is_file)?;
        let (path, bytes) = (listed.path(), metadata.len());
        // Other programs name their files by a hash too.
        if kind == EntryKind::Legacy && last_bytes(&path, bytes)? != LEGACY_MAGIC {
            return None;
        }
        Some(Self { path, kind, bytes, last_used: metadata.modified().ok()? })
    }

    fn is_abandoned(&self) -> bool {
        let is_partial = matches!(self.kind, EntryKind::Partial | EntryKind::LegacyPartial);
        is_partial && self.last_used.elapsed().is_ok_and(|age| age > ABANDONED)
    }

    /// Whether a job that is writing the file would have a lease on it by now.
    fn would_be_leased(&self) -> bool {
        match self.kind {
            EntryKind::Partial => self.bytes > 0,
            EntryKind::LegacyPartial => false,
            EntryKind::Legacy | EntryKind::Current => true,
        }
    }

    /// Returns whether the file is gone. Another job may have removed it first.
    fn remove(&self) -> bool {
        match lock::remove_if_unused(&self.path) {
            Ok(()) => true,
            Err(error) => error.kind() == ErrorKind::NotFound,
        }
    }
}

fn last_bytes(path: &Path, length: u64) -> Option<[u8; 8]> {
    let mut bytes = [0; 8];
    File::open(path).ok()?.read_exact_at(&mut bytes, length.checked_sub(8)?).ok()?;
    Some(bytes)
}
