//! The last bytes of a cache file: an XXH3 hash of the file's name and of every byte before them.
//!
//! The name is hashed so that an intact file is not accepted under another key.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use twox_hash::XxHash3_128;

pub(crate) const BYTES: usize = size_of::<u128>();

/// A writer that hashes every byte that goes through it.
pub(crate) struct ChecksumWriter<W> {
    out: W,
    hasher: XxHash3_128,
}

impl<W: Write> ChecksumWriter<W> {
    /// `path` is the name that the file will have when it is complete.
    pub(crate) fn new(out: W, path: &Path) -> Self {
        let mut hasher = XxHash3_128::new();
        hasher.write(path.file_name().unwrap_or_default().as_encoded_bytes());
        Self { out, hasher }
    }

    /// Appends the checksum.
    pub(crate) fn finish(mut self) -> io::Result<W> {
        self.out.write_all(&self.checksum())?;
        Ok(self.out)
    }

    fn checksum(&self) -> [u8; BYTES] {
        self.hasher.finish_128().to_ne_bytes()
    }
}

impl<W: Write> Write for ChecksumWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.out.write(bytes)?;
        self.hasher.write(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Verifies a file that was just opened. It is read rather than mapped, because mapped pages count as resident
/// memory.
pub(crate) fn verify(mut file: &File, path: &Path) -> io::Result<()> {
    let covered = file.metadata()?.len().saturating_sub(BYTES as u64);
    let mut found = ChecksumWriter::new(io::sink(), path);
    io::copy(&mut BufReader::with_capacity(1 << 17, file.take(covered)), &mut found)?;
    let mut stored = [0; BYTES];
    file.read_exact(&mut stored)?;
    if stored != found.checksum() {
        return Err(io::Error::other("it does not match its checksum"));
    }
    Ok(())
}
