//! File formats and compressions, recognized by extension.

use std::io::{self, BufRead, BufReader, Read};

use lz4_flex::frame::FrameDecoder;
use serde::Serialize;

/// The kinds of file, in the order of preference when the same rows are there in several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) enum Format {
    Parquet,
    Arrow,
    Json,
    Table,
    Text,
    Xml,
    WebDataset,
}

impl Format {
    pub(crate) const EXTENSIONS: &str = ".jsonl, .json, .csv, .tsv, .parquet, .arrow, .txt, .xml, .tar or .zip, \
        then .gz, .zst, .xz, .bz2 or .lz4 if compressed";

    /// `extension` is in lower case, without its dot.
    pub(crate) fn of_extension(extension: &str) -> Option<Self> {
        match extension {
            "parquet" | "geoparquet" | "gpq" => Some(Self::Parquet),
            "arrow" => Some(Self::Arrow),
            "jsonl" | "json" | "ndjson" => Some(Self::Json),
            "csv" | "tsv" => Some(Self::Table),
            "txt" | "text" => Some(Self::Text),
            "xml" => Some(Self::Xml),
            "tar" => Some(Self::WebDataset),
            _ => None,
        }
    }

    /// `datasets` takes the name of a format in place of a path, with the files in `data_files`.
    pub(crate) fn named(name: &str) -> Option<Self> {
        match name {
            "json" | "csv" | "parquet" | "arrow" | "text" | "xml" => Self::of_extension(name),
            "webdataset" => Some(Self::WebDataset),
            _ => None,
        }
    }

    /// Whether its rows are found by number, and not by line.
    pub(super) fn is_binary(self) -> bool {
        matches!(self, Self::Parquet | Self::Arrow | Self::WebDataset)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Compression {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
    Lz4,
}

impl Compression {
    /// The name without the extension that tells its compression, and that compression.
    pub(crate) fn split(name: &str) -> (&str, Option<Self>) {
        let Some((rest, extension)) = name.rsplit_once('.') else { return (name, None) };
        let compression = match extension.to_lowercase().as_str() {
            "gz" | "gzip" => Self::Gzip,
            "zst" | "zstd" => Self::Zstd,
            "xz" => Self::Xz,
            "bz2" => Self::Bzip2,
            "lz4" => Self::Lz4,
            _ => return (name, None),
        };
        (rest, Some(compression))
    }

    /// Returns the decompressed content of the file `name`. It may hold several concatenated streams.
    pub(super) fn decompress<'a>(name: &str, input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
        let input = BufReader::with_capacity(1 << 16, input);
        Ok(match Self::split(name).1 {
            None => Box::new(input),
            Some(Self::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            Some(Self::Zstd) => Box::new(zstd::Decoder::with_buffer(input)?),
            Some(Self::Xz) => Box::new(lzma_rust2::XzReader::new(input, true)),
            Some(Self::Bzip2) => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
            Some(Self::Lz4) => Box::new(Lz4 {
                frames: FrameDecoder::new(input.chain(TruncatedAtEof)),
                is_between_frames: true,
            }),
        })
    }
}

/// An LZ4 reader. `lz4_flex` stops after each frame, and accepts a file that is truncated between blocks.
struct Lz4<R: BufRead> {
    frames: FrameDecoder<io::Chain<R, TruncatedAtEof>>,
    is_between_frames: bool,
}

impl<R: BufRead> Read for Lz4<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !(buffer.is_empty()
            || self.is_between_frames && self.frames.get_mut().get_mut().0.fill_buf()?.is_empty())
        {
            let count = self.frames.read(buffer)?;
            self.is_between_frames = count == 0;
            if count > 0 {
                return Ok(count);
            }
        }
        Ok(0)
    }
}

/// Fails on any read. It is chained after the input, so that reading past a missing end mark is an error.
struct TruncatedAtEof;

impl Read for TruncatedAtEof {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("the file is truncated"))
    }
}
