//! The `.wandb` file: LevelDB's log format, with W&B's header and checksum.

use std::io::{self, Write};

use crc::{CRC_32_ISO_HDLC, Crc};

use super::proto::Record;

const FILE_HEADER: &[u8] = b":W&B\xE1\xBE\0";
const BLOCK_BYTES: usize = 32_768;
/// A chunk begins with its checksum (4 bytes), the length of its payload (2) and its type (1).
const CHUNK_HEADER_BYTES: usize = 7;

static CRC_32: Crc<u32> = Crc::<u32>::new(&CRC_32_ISO_HDLC);

/// Which part of its record a chunk holds.
enum ChunkType {
    Full = 1,
    First = 2,
    Middle = 3,
    Last = 4,
}

/// Writes records, split into chunks so that no chunk crosses the end of a block.
pub(super) struct RecordLog<W> {
    out: W,
    /// The bytes written to the current block.
    used: usize,
}

impl<W: Write> RecordLog<W> {
    pub(super) fn new(mut out: W) -> io::Result<Self> {
        out.write_all(FILE_HEADER)?;
        Ok(Self { out, used: FILE_HEADER.len() })
    }

    pub(super) fn write(&mut self, record: Record) -> io::Result<()> {
        let mut encoded = Vec::new();
        record.encode(&mut encoded);
        let (mut rest, mut is_first) = (encoded.as_slice(), true);
        while !rest.is_empty() {
            if BLOCK_BYTES - self.used < CHUNK_HEADER_BYTES {
                self.out.write_all(&[0; CHUNK_HEADER_BYTES][..BLOCK_BYTES - self.used])?;
                self.used = 0;
            }
            let payload;
            (payload, rest) = rest.split_at(rest.len().min(BLOCK_BYTES - self.used - CHUNK_HEADER_BYTES));
            let chunk_type = match (std::mem::take(&mut is_first), rest.is_empty()) {
                (true, true) => ChunkType::Full,
                (true, false) => ChunkType::First,
                (false, false) => ChunkType::Middle,
                (false, true) => ChunkType::Last,
            };
            let body = [&[chunk_type as u8], payload].concat();
            self.out.write_all(&CRC_32.checksum(&body).to_le_bytes())?;
            self.out.write_all(&(payload.len() as u16).to_le_bytes())?;
            self.out.write_all(&body)?;
            self.used += CHUNK_HEADER_BYTES + payload.len();
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
