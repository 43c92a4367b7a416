//! The members of a zip archive, which are read without unpacking it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use zip::ZipArchive;

#[derive(Clone)]
pub(crate) struct ZipMember {
    /// Its clones share one list of members, which is thus parsed once.
    archive: ZipArchive<LazyFile>,
    index: usize,
}

impl ZipMember {
    /// Returns each file in the archive, with its name.
    pub(crate) fn all(path: &Path) -> Result<Vec<(String, Self)>> {
        let archive = ZipArchive::new(LazyFile { path: path.into(), file: None })
            .context("this is not a whole zip archive; if it came by git, run `git lfs pull`")?;
        let mut members = Vec::new();
        for (index, name) in archive.file_names().enumerate() {
            let name = name?.into_owned();
            if !name.ends_with('/') {
                members.push((name, Self { archive: archive.clone(), index }));
            }
        }
        Ok(members)
    }

    pub(super) fn read(&self, read: impl FnOnce(&mut dyn Read) -> Result<()>) -> Result<()> {
        let mut archive = self.archive.clone();
        read(&mut archive.by_index(self.index).context("it cannot be read inside the archive; unpack it")?)
    }
}

/// A file that is opened on first use. A clone starts closed, so that idle members hold no descriptor.
struct LazyFile {
    path: Arc<Path>,
    file: Option<File>,
}

impl LazyFile {
    fn file(&mut self) -> io::Result<&mut File> {
        match &mut self.file {
            Some(file) => Ok(file),
            closed => Ok(closed.insert(File::open(&self.path)?)),
        }
    }
}

impl Clone for LazyFile {
    fn clone(&self) -> Self {
        Self { path: self.path.clone(), file: None }
    }
}

impl Read for LazyFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file()?.read(buffer)
    }
}

impl Seek for LazyFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file()?.seek(to)
    }
}
