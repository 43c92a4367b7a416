//! Splits files into records. Parsing is left to the tokenizer threads wherever the format allows.

mod arrow;
mod csv;
mod format;
mod json;
mod options;
mod parquet;
mod scan;
mod text;
mod webdataset;
mod zip;

use std::fs::File;
use std::io::{BufReader, Read};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::ProgressBar;

pub(crate) use self::format::{Compression, Format};
use self::options::SampleBy;
pub(crate) use self::options::{ReadOptions, is_true};
pub(crate) use self::scan::{count_rows, each_record, place_of_row, places_of_rows};
pub(crate) use self::zip::ZipMember;
use crate::MAX_ROW_BYTES;
use crate::rows::{Fields, Schema};

/// A data file on this machine.
#[derive(Clone)]
pub(crate) struct DataFile {
    /// The name that the user knows it by, which for a Hub file is not its path.
    pub name: String,
    pub path: PathBuf,
    /// Which part of the file is meant, if it is a zip archive.
    pub member: Option<ZipMember>,
    pub format: Format,
    pub options: Arc<ReadOptions>,
}

/// One row of a file.
pub(crate) struct Record {
    /// The line on which it starts, or its row number in a binary format. Both count from 1.
    pub number: u64,
    pub bytes: usize,
    pub body: Body,
}

pub(crate) enum Body {
    Json(String),
    Parsed(Fields),
}

impl Body {
    pub(crate) fn parse(self, schema: &Schema) -> Result<Fields> {
        match self {
            Self::Json(text) => json::parse(&text, schema),
            Self::Parsed(fields) => Ok(fields),
        }
    }
}

/// Takes each record, and says whether it wants more.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(Record) -> ControlFlow<()>;

impl DataFile {
    /// Feeds the file's rows to `sink` in order, and advances `progress` by the file's size.
    pub(crate) fn read(&self, schema: &Schema, progress: &ProgressBar, sink: Sink) -> Result<()> {
        let mut read = || {
            let file = File::open(&self.path)?;
            match (&self.member, self.format) {
                (Some(member), _) => {
                    progress.inc(file.metadata()?.len());
                    member.read(|input| self.read_stream(input, schema, sink))
                }
                (None, Format::Parquet) => parquet::read(file, schema, progress, sink),
                (None, Format::Arrow) => arrow::read(file, schema, progress, sink),
                (None, _) => self.read_stream(progress.wrap_read(file), schema, sink),
            }
        };
        read().with_context(|| self.name.clone())
    }

    pub(crate) fn read_stream(&self, input: impl Read, schema: &Schema, sink: Sink) -> Result<()> {
        let (bytes, options) = (Compression::decompress(&self.name, input)?, &*self.options);
        // The decoder yields UTF-8 without a byte-order mark.
        let text = |bytes| {
            let mut decoder = DecodeReaderBytesBuilder::new();
            decoder.encoding(options.encoding).bom_override(true).utf8_passthru(true).strip_bom(true);
            BufReader::with_capacity(1 << 18, decoder.build(bytes))
        };
        match self.format {
            Format::Json => json::read(text(bytes), options.field.as_deref(), sink),
            Format::Table => csv::read(text(bytes), &options.table, schema, sink),
            Format::Text => text::read(text(bytes), options.sample_by, options.keep_linebreaks, sink),
            Format::Xml => text::read(text(bytes), SampleBy::Document, true, sink),
            Format::WebDataset => webdataset::read(bytes, schema, sink),
            Format::Parquet | Format::Arrow => bail!("this format is not read inside an archive; unpack it"),
        }
    }

    /// Names a row in a message.
    pub(crate) fn place(&self, number: u64) -> String {
        let unit = if self.format.is_binary() { "row" } else { "line" };
        format!("{}: {unit} {number}", self.name)
    }
}

fn as_text(bytes: &[u8]) -> Result<&str> {
    let text = str::from_utf8(bytes).ok().context("this is not UTF-8 text; save the file as UTF-8")?;
    ensure!(!text.contains('\0'), "a NUL byte, as in binary data or unmarked UTF-16; save the file as UTF-8");
    Ok(text)
}

fn check_size(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_ROW_BYTES,
        "the row is larger than the limit of {} MiB; split it",
        MAX_ROW_BYTES >> 20
    );
    Ok(())
}

/// Fails once a parser has read more than a row's limit since the count was last reset, so that an unclosed
/// quote or bracket cannot pull a whole file into memory.
struct MeteredReader<'a, R> {
    input: R,
    meter: &'a RowMeter,
}

#[derive(Default)]
struct RowMeter {
    row_bytes: std::cell::Cell<usize>,
    newlines: std::cell::Cell<u64>,
    /// Whether the parser keeps nothing of what it reads now.
    is_skipping: std::cell::Cell<bool>,
}

impl<R: Read> Read for MeteredReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        if !self.meter.is_skipping.get() {
            check_size(self.meter.row_bytes.get()).map_err(std::io::Error::other)?;
        }
        let count = self.input.read(buffer)?;
        self.meter.row_bytes.update(|bytes| bytes + count);
        self.meter.newlines.update(|lines| lines + newlines(&buffer[..count]));
        Ok(count)
    }
}

fn newlines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}
