//! `Read` adapters for checksumming and uploading large files.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use crate::sinks::context::{SinkContext, Status};

/// Reads `size` bytes of a file from `offset` on, without moving the file's own position.
pub(super) fn section(file: &File, offset: u64, size: u64) -> impl Read {
    struct At<'a>(&'a File, u64);
    impl Read for At<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
        }
    }
    At(file, offset).take(size)
}

/// Reports each MiB as progress, so that the command keeps waiting for a long upload or checksum.
pub(super) struct ProgressReader<'a, R> {
    inner: R,
    what: &'a str,
    ctx: &'a SinkContext,
    bytes: u64,
}

impl<'a, R> ProgressReader<'a, R> {
    pub(super) fn new(inner: R, what: &'a str, ctx: &'a SinkContext) -> Self {
        Self { inner, what, ctx, bytes: 0 }
    }
}

impl<R: Read> Read for ProgressReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (count, before) = (self.inner.read(buffer)?, self.bytes >> 20);
        self.bytes += count as u64;
        if self.bytes >> 20 > before && self.ctx.has_ended() {
            self.ctx.send(Status::Progress(format!("{}, MiB {}", self.what, self.bytes >> 20)));
        }
        Ok(count)
    }
}
