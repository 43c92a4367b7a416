//! The size and CRC-32 of each file that a run has saved, and the small JSON files that record them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Each key is a file's path inside its folder.
pub type Checksums = BTreeMap<PathBuf, Checksum>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum {
    pub(crate) bytes: u64,
    pub(crate) crc32: u32,
}

impl Checksum {
    /// The file is read unless its CRC is `known`.
    pub(crate) fn of(path: &Path, known: Option<u32>) -> io::Result<Self> {
        let file = File::open(path)?;
        let bytes = file.metadata()?.len();
        let crc32 = known.map_or_else(|| hub::partial_crc32(&file, 0..bytes, bytes), Ok)?;
        Ok(Self { bytes, crc32 })
    }

    pub(crate) fn has_size_of(self, path: &Path) -> bool {
        path.metadata().is_ok_and(|file| file.is_file() && file.len() == self.bytes)
    }

    pub(crate) fn matches(self, path: &Path) -> bool {
        self.has_size_of(path) && Self::of(path, None).is_ok_and(|found| found == self)
    }
}

/// The files that have been written into a folder.
#[derive(Default)]
pub struct WrittenFiles {
    pub files: Vec<PathBuf>,
    /// The CRC-32 of the safetensors files among them, summed while they were written.
    pub crcs: Vec<(PathBuf, u32)>,
}

impl WrittenFiles {
    pub fn checksums(&self, dir: &Path) -> Result<Checksums> {
        let checksum = |name: &PathBuf| {
            let known = self.crcs.iter().find(|(summed, _)| summed == name).map(|&(_, crc)| crc);
            Ok((name.clone(), Checksum::of(&dir.join(name), known)?))
        };
        self.files
            .iter()
            .map(checksum)
            .collect::<io::Result<_>>()
            .context("cannot read back what was written")
    }
}

/// Returns the size of a file that is safe to open and read to its end, unlike a pipe or a device.
pub(crate) fn plain_file_bytes(dir: &Path, name: &Path) -> Result<u64> {
    let metadata = fs::metadata(dir.join(name)).with_context(|| format!("cannot read {}", name.display()))?;
    ensure!(metadata.is_file(), "{} is not a plain file", name.display());
    Ok(metadata.len())
}

pub(crate) fn read_json<T: DeserializeOwned>(dir: &Path, name: &str) -> Result<T> {
    plain_file_bytes(dir, name.as_ref())?;
    let file = File::open(dir.join(name)).with_context(|| format!("cannot read {name}"))?;
    serde_json::from_reader(io::BufReader::new(file)).with_context(|| format!("{name} is damaged"))
}

pub(crate) fn write_json(dir: &Path, name: &str, value: &impl Serialize) -> Result<()> {
    hub::write_atomically(&dir.join(name), serde_json::to_string_pretty(value)? + "\n")
}
