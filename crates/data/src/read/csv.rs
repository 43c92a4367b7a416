//! CSV and TSV. Unless a card says otherwise, the header is the first line that names a field to train on, and
//! it shows the delimiter.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::options::{CsvOptions, HeaderLine};
use super::{Body, MeteredReader, Record, RowMeter, Sink, as_text, newlines};
use crate::rows::{Columns, Fields, Schema};

const DELIMITERS: [u8; 4] = *b",\t;|";
/// A table of one column is parsed with this delimiter, so that each line is one cell.
const NO_DELIMITER: u8 = 0x1f;
const MAX_TITLE_LINES: usize = 20;
const MAX_HEAD_BYTES: u64 = 1 << 20;
const QUOTING: &str = "Put text that starts with a quote inside quotes, and double each quote of its own";

struct Header<'a> {
    /// The offset of the first byte after the header.
    end: usize,
    delimiter: u8,
    columns: Columns<'a>,
}

pub(super) fn read(mut input: impl BufRead, options: &CsvOptions, schema: &Schema, sink: Sink) -> Result<()> {
    // The rows follow a line end, even where there is no header.
    let mut head = vec![b'\n'];
    input.by_ref().take(MAX_HEAD_BYTES).read_to_end(&mut head)?;
    if head.trim_ascii().is_empty() {
        return Ok(());
    }
    let header = match options {
        CsvOptions { names: None, header: HeaderLine::Unstated, skipped_lines: 0, .. } => {
            find_header(&head, options, schema)?
        }
        _ => declared_header(&head, options, schema)?,
    };
    let header_line = newlines(&head[..header.end]);

    let meter = RowMeter::default();
    let input = MeteredReader { input: head[header.end..].chain(input).chain(&b"\n"[..]), meter: &meter };
    let normalized = NormalizedCsv::new(input, &header, options, header_line);
    let mut table = parser(header.delimiter, options).from_reader(normalized);
    let mut cells = ByteRecord::new();
    while table.read_byte_record(&mut cells)? {
        meter.row_bytes.set(0);
        let bytes = cells.as_slice();
        // The parser counts from 1 on the header's line, and stands after the row's last line end.
        let number = header_line + table.position().line() - 2 - newlines(bytes);
        if bytes.trim_ascii().is_empty() {
            continue;
        }
        let fields = header.row(&cells).with_context(|| format!("line {number}"))?;
        if sink(Record { number, bytes: bytes.len(), body: Body::Parsed(fields) }).is_break() {
            break;
        }
    }
    Ok(())
}

fn parser(delimiter: u8, options: &CsvOptions) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter);
    builder.quoting(options.quote.is_some()).quote(options.quote.unwrap_or_default());
    builder
}

/// Returns each line from byte `start` that is not blank, with its end offset.
fn lines(head: &[u8], start: usize) -> impl Iterator<Item = (&[u8], usize)> {
    let mut end = start;
    let lines = head[start..].split(|byte| b"\r\n".contains(byte)).map(move |line| {
        end += line.len() + 1;
        (line, end - 1)
    });
    lines.filter(|(line, _)| !line.trim_ascii().is_empty())
}

/// Finds the header as pandas does, from the card's options.
fn declared_header<'a>(head: &[u8], options: &CsvOptions, schema: &'a Schema) -> Result<Header<'a>> {
    const TOO_FEW: &str =
        "the card's `skiprows` and `header` lead past the file's end, or past its first MiB";
    let mut line_ends = (0..head.len()).filter(|&at| head[at] == b'\n');
    let start = line_ends.nth(options.skipped_lines).context(TOO_FEW)?;
    let index = match options.header {
        HeaderLine::At(index) => Some(index),
        HeaderLine::Unstated if options.names.is_none() => Some(0),
        _ => None,
    };
    let (line, end) = lines(head, start).nth(index.unwrap_or(0)).context(TOO_FEW)?;
    let delimiter = options.delimiter.unwrap_or(if line.contains(&b'\t') { b'\t' } else { b',' });
    let cells = split(line, delimiter, options);
    let names = match (&options.names, index) {
        (Some(names), _) => names.clone(),
        (None, Some(_)) => cells,
        (None, None) => (0..cells.len()).map(|index| index.to_string()).collect(),
    };
    let columns = schema.locate(names)?;
    columns.check()?;
    Ok(Header { end: if index.is_some() { end } else { start }, delimiter, columns })
}

fn find_header<'a>(head: &[u8], options: &CsvOptions, schema: &'a Schema) -> Result<Header<'a>> {
    let lines: Vec<_> = lines(head, 0).take(MAX_TITLE_LINES).collect();
    let delimiters = options.delimiter.as_ref().map_or(&DELIMITERS[..], std::slice::from_ref);
    let header_on = |&(line, end): &(&[u8], usize)| -> Result<Option<Header>> {
        for &delimiter in delimiters {
            let columns = schema.locate(split(line, delimiter, options))?;
            if columns.check().is_ok() {
                let delimiter = if columns.names().len() == 1 { NO_DELIMITER } else { delimiter };
                return Ok(Some(Header { end, delimiter, columns }));
            }
        }
        Ok(None)
    };
    for (index, line) in lines.iter().enumerate() {
        let Some(header) = header_on(line)? else { continue };
        // A title line may consist of just the word "Text".
        let below =
            lines.get(index + 1).filter(|_| header.columns.names().len() == 1).map(header_on).transpose()?;
        return Ok(below.flatten().filter(|below| below.columns.names().len() > 1).unwrap_or(header));
    }
    as_text(lines[0].0)?;
    let names =
        delimiters.iter().map(|&delimiter| split(lines[0].0, delimiter, options)).max_by_key(Vec::len);
    let context = format!("no header in the first {MAX_TITLE_LINES} lines");
    schema.locate(names.unwrap_or_default())?.check().context(context.clone())?;
    bail!(context)
}

fn split(line: &[u8], delimiter: u8, options: &CsvOptions) -> Vec<String> {
    let cells =
        parser(delimiter, options).from_reader(line).into_byte_records().flatten().next().unwrap_or_default();
    cells.iter().map(|cell| String::from_utf8_lossy(cell).into_owned()).collect()
}

impl Header<'_> {
    fn row(&self, cells: &ByteRecord) -> Result<Fields> {
        let names = self.columns.names();
        // Spreadsheets add and drop empty cells at the end of a line.
        let width = names.iter().rposition(|name| !name.trim().is_empty()).map_or(0, |last| last + 1);
        ensure!(
            cells.iter().skip(names.len()).all(|cell| cell.trim_ascii().is_empty()),
            "the row has {} cells, but the header has {width}; put quotes around a cell that holds {:?}",
            cells.len(),
            self.delimiter as char,
        );
        let value = |index| match as_text(cells.get(index).unwrap_or_default())? {
            "" => Ok(Value::Null),
            cell => Ok(cell.into()),
        };
        self.columns.row(self.columns.indices().map(value))
    }
}

/// Validates and normalizes a table's bytes. The `csv` parser accepts any use of quotes, so a stray one would
/// swallow rows. Line ends become LF, inside cells too, so that the way a file was saved does not change its
/// tokens.
struct NormalizedCsv<R> {
    input: R,
    delimiter: u8,
    quote: Option<u8>,
    /// Whether the header has a space after each delimiter, so that such a space is no part of a cell.
    is_spaced: bool,
    /// Whether spaces at the start of a cell are dropped.
    skips_initial_space: bool,
    state: CellState,
    previous: u8,
    line: u64,
    cell_line: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum CellState {
    CellStart,
    Bare,
    Quoted,
    AfterQuote,
}

impl<R> NormalizedCsv<R> {
    fn new(input: R, header: &Header, options: &CsvOptions, line: u64) -> Self {
        let is_spaced = header.columns.names()[1..].iter().all(|name| name.starts_with(' '))
            && !header.columns.names()[0].starts_with(' ');
        Self {
            input,
            delimiter: header.delimiter,
            quote: options.quote,
            is_spaced,
            skips_initial_space: options.skips_initial_space,
            state: CellState::Bare,
            previous: 0,
            line,
            cell_line: line,
        }
    }

    /// Returns the byte to pass to the parser, or `None` to drop it.
    fn step(&mut self, byte: u8) -> io::Result<Option<u8>> {
        let previous = std::mem::replace(&mut self.previous, byte);
        let is_padding = self.state == CellState::CellStart
            && (self.skips_initial_space || self.is_spaced && previous == self.delimiter);
        if (previous, byte) == (b'\r', b'\n') || is_padding && byte == b' ' {
            return Ok(None);
        }
        let byte = if byte == b'\r' { b'\n' } else { byte };
        self.line += u64::from(byte == b'\n');
        self.state = match (self.state, Some(byte) == self.quote) {
            (CellState::Quoted, true) => CellState::AfterQuote,
            (CellState::Quoted, _) | (CellState::CellStart | CellState::AfterQuote, true) => {
                CellState::Quoted
            }
            _ if byte == b'\n' || byte == self.delimiter => {
                self.cell_line = self.line;
                CellState::CellStart
            }
            (CellState::AfterQuote, _) => {
                return Err(self.error_at_cell(format!("a cell goes on after its closing quote. {QUOTING}")));
            }
            _ => CellState::Bare,
        };
        Ok(Some(byte))
    }

    fn error_at_cell(&self, cause: impl std::fmt::Display) -> io::Error {
        io::Error::other(format!("line {}: {cause}", self.cell_line))
    }
}

impl<R: Read> Read for NormalizedCsv<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.input.read(buffer).map_err(|error| self.error_at_cell(error))?;
            if count == 0 && self.state == CellState::Quoted {
                return Err(self.error_at_cell(format!("a quote is never closed. {QUOTING}")));
            }
            let mut kept = 0;
            for index in 0..count {
                if let Some(byte) = self.step(buffer[index])? {
                    buffer[kept] = byte;
                    kept += 1;
                }
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
