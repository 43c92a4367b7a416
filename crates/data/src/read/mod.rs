//! Files to records. A reader only cuts a file into rows; parsing is left to the threads that tokenise.

mod json;
mod parquet;
mod table;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::ProgressBar;
use serde::Serialize;

use crate::fields::{Fields, Schema};

/// About four million tokens. Tokenising takes a hundred times a row's size, so a row must be bounded.
pub(crate) const MAX_ROW_BYTES: usize = 16 << 20;

/// The kinds of file, in the order of preference when a folder holds as many of one as of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) enum Format {
    Parquet,
    Json,
    Table,
    Text,
}

impl Format {
    pub(crate) const EXTENSIONS: &str =
        ".jsonl, .json, .csv, .tsv, .parquet or .txt, then .gz or .zst if compressed";

    /// The format that a file name or a bare extension stands for.
    pub(crate) fn of(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        match name.rsplit('.').find(|extension| Compression::of(extension).is_none())? {
            "jsonl" | "json" | "ndjson" => Some(Self::Json),
            "csv" | "tsv" => Some(Self::Table),
            "parquet" => Some(Self::Parquet),
            "txt" | "text" => Some(Self::Text),
            _ => None,
        }
    }
}

enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    fn of(name: &str) -> Option<Self> {
        match name.rsplit('.').next()?.to_lowercase().as_str() {
            "gz" | "gzip" => Some(Self::Gzip),
            "zst" | "zstd" => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// A data file on this machine.
#[derive(Clone, Debug)]
pub(crate) struct DataFile {
    /// The name that the user knows it by, which for a Hub file is not its path.
    pub name: String,
    pub path: PathBuf,
    pub format: Format,
}

/// One row of a file.
pub(crate) struct Record {
    /// Where it starts, from 1: a line, or in Parquet a row.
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
type Sink<'a> = &'a mut dyn FnMut(Record) -> ControlFlow<()>;

impl DataFile {
    /// Feeds the file's rows to `sink` in order, and advances `progress` by the file's size.
    pub(crate) fn read(&self, schema: &Schema, progress: &ProgressBar, sink: Sink) -> Result<()> {
        let mut read = || {
            let file = File::open(&self.path)?;
            match self.format {
                Format::Parquet => parquet::read(file, schema, progress, sink),
                Format::Json => json::read(self.decode(file, progress)?, sink),
                Format::Table => table::read(self.decode(file, progress)?, schema, sink),
                Format::Text => {
                    each_line(self.decode(file, progress)?, sink, |line| Body::Parsed(Fields::text(line)))
                }
            }
        };
        read().with_context(|| self.name.clone())
    }

    /// Names a row in a message.
    pub(crate) fn place(&self, number: u64) -> String {
        let unit = if self.format == Format::Parquet { "row" } else { "line" };
        format!("{}: {unit} {number}", self.name)
    }

    /// The file's text as UTF-8, without a byte-order mark.
    fn decode(&self, file: File, progress: &ProgressBar) -> Result<impl BufRead + use<>> {
        let file = progress.wrap_read(file);
        let bytes: Box<dyn Read> = match Compression::of(&self.name) {
            Some(Compression::Gzip) => Box::new(flate2::read::MultiGzDecoder::new(file)),
            Some(Compression::Zstd) => Box::new(zstd::Decoder::new(file)?),
            None => Box::new(file),
        };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Ok(BufReader::with_capacity(1 << 18, text))
    }
}

/// Makes a record of every line that is not blank.
fn each_line(mut input: impl BufRead, sink: Sink, body: impl Fn(String) -> Body) -> Result<()> {
    let mut buffer = Vec::new();
    let mut number = 0;
    loop {
        buffer.clear();
        if input.by_ref().take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', &mut buffer)? == 0 {
            return Ok(());
        }
        check_size(buffer.len()).with_context(|| format!("line {}", number + 1))?;
        let text = as_text(&buffer).with_context(|| format!("line {}", number + 1))?;
        // A lone CR ends a line too, and joining files leaves their byte-order marks at the starts of lines.
        for line in text.trim_end_matches(['\r', '\n']).split('\r') {
            number += 1;
            let line = line.trim_start_matches('\u{feff}');
            if !line.trim().is_empty()
                && sink(Record { number, bytes: line.len(), body: body(line.to_owned()) }).is_break()
            {
                return Ok(());
            }
        }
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
struct Metered<'a, R> {
    input: R,
    meter: &'a Meter,
}

#[derive(Default)]
struct Meter {
    row_bytes: std::cell::Cell<usize>,
    newlines: std::cell::Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        check_size(self.meter.row_bytes.get()).map_err(std::io::Error::other)?;
        let count = self.input.read(buffer)?;
        self.meter.row_bytes.update(|bytes| bytes + count);
        self.meter.newlines.update(|lines| lines + newlines(&buffer[..count]));
        Ok(count)
    }
}

fn newlines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}
