//! Follows a JSON Lines file as it grows, like `tail -f`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// shardtune never writes a longer line, so one is skipped in pieces of this size.
pub(super) const MAX_LINE_BYTES: u64 = 64 << 20;

/// Reads a file line by line. The file need not exist yet.
pub(crate) struct JsonlTail {
    path: PathBuf,
    file: Option<BufReader<File>>,
    /// The offset of `line` in the file.
    offset: u64,
    line: Vec<u8>,
    line_is_consumed: bool,
    /// Whether to start again from the top when another file replaces this one at `path`.
    reopens_if_replaced: bool,
}

impl JsonlTail {
    pub(crate) fn new(path: PathBuf, offset: u64) -> Self {
        Self {
            path,
            file: None,
            offset,
            line: Vec::new(),
            line_is_consumed: false,
            reopens_if_replaced: false,
        }
    }

    /// Follows what is appended from now on. If a new run moves the file aside, this follows all of the new file.
    pub(crate) fn from_end(path: PathBuf) -> Self {
        let at_end = |mut file: File| Ok((file.seek(SeekFrom::End(0))?, BufReader::new(file)));
        let (offset, file) = File::open(&path).and_then(at_end).ok().unzip();
        Self { reopens_if_replaced: file.is_some(), file, ..Self::new(path, offset.unwrap_or(0)) }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The offset in the file of the line that [`next`](Self::next) returned last.
    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    /// Returns the next line that `parse` accepts, or `None` at the current end of the file.
    ///
    /// Other lines are skipped, except that an incomplete last line is tried again when it has grown.
    pub(crate) fn next<T>(&mut self, mut parse: impl FnMut(&str) -> Option<T>) -> Result<Option<T>> {
        while self.read().with_context(|| format!("cannot read {}", self.path.display()))? {
            let parsed =
                str::from_utf8(&self.line).ok().and_then(|line| parse(line.trim_start_matches('\u{feff}')));
            self.line_is_consumed =
                parsed.is_some() || self.line.ends_with(b"\n") || self.line.len() as u64 >= MAX_LINE_BYTES;
            if parsed.is_some() {
                return Ok(parsed);
            }
        }
        Ok(None)
    }

    /// Reads more into `line`, and returns false if there is no more.
    fn read(&mut self) -> io::Result<bool> {
        if std::mem::take(&mut self.line_is_consumed) {
            self.offset += self.line.len() as u64;
            self.line.clear();
        }
        let file = match &mut self.file {
            Some(file) => file,
            None => match File::open(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
                opened => {
                    let mut file = opened?;
                    file.seek(SeekFrom::Start(self.offset))?;
                    self.file.insert(BufReader::with_capacity(1 << 16, file))
                }
            },
        };
        let grew = file.take(MAX_LINE_BYTES - self.line.len() as u64).read_until(b'\n', &mut self.line)? > 0;
        if !grew && self.reopens_if_replaced {
            let inode = file.get_ref().metadata()?.ino();
            if self.path.metadata().is_ok_and(|named| named.ino() != inode) {
                *self = Self::new(self.path.clone(), 0);
                return self.read();
            }
        }
        Ok(grew)
    }
}
