//! CSV and TSV. The header is the first line that names a field to train on, and it shows the delimiter.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::{Body, Meter, Metered, Record, Sink, as_text, newlines};
use crate::fields::{Field, Fields, Schema};

const DELIMITERS: [u8; 4] = *b",\t;|";
/// In a table of one column, whatever a line holds is its cell.
const NO_DELIMITER: u8 = 0x1f;
const MAX_TITLE_LINES: usize = 20;
const MAX_HEAD_BYTES: u64 = 1 << 20;
const QUOTING: &str = "Put text that starts with a quote inside quotes, and double each quote of its own";

struct Header {
    /// The byte after it.
    end: usize,
    delimiter: u8,
    names: Vec<String>,
    fields: Vec<(Field, usize)>,
}

pub(super) fn read(mut input: impl BufRead, schema: &Schema, sink: Sink) -> Result<()> {
    let mut head = Vec::new();
    input.by_ref().take(MAX_HEAD_BYTES).read_to_end(&mut head)?;
    if head.trim_ascii().is_empty() {
        return Ok(());
    }
    let header = find_header(&head, schema)?;
    let header_line = 1 + newlines(&head[..header.end]);

    let meter = Meter::default();
    let input = Metered { input: head[header.end..].chain(input).chain(&b"\n"[..]), meter: &meter };
    let mut table = parser(header.delimiter).from_reader(Tidied::new(input, &header, header_line));
    let mut cells = ByteRecord::new();
    while table.read_byte_record(&mut cells)? {
        meter.row_bytes.set(0);
        let bytes = cells.as_slice();
        // The parser counts from 1 on the header's line, and stands after the row's last line end.
        let number = header_line + table.position().line() - 2 - newlines(bytes);
        if bytes.trim_ascii().is_empty() {
            continue;
        }
        let fields = header.row(&cells, schema).with_context(|| format!("line {number}"))?;
        if sink(Record { number, bytes: bytes.len(), body: Body::Parsed(fields) }).is_break() {
            break;
        }
    }
    Ok(())
}

fn parser(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter);
    builder
}

fn find_header(head: &[u8], schema: &Schema) -> Result<Header> {
    let mut end = 0;
    let lines = head.split(|byte| b"\r\n".contains(byte)).map(|line| {
        end += line.len() + 1;
        (line, end - 1)
    });
    let lines: Vec<_> =
        lines.filter(|(line, _)| !line.trim_ascii().is_empty()).take(MAX_TITLE_LINES).collect();
    let header_on = |&(line, end): &(&[u8], usize)| -> Result<Option<Header>> {
        for delimiter in DELIMITERS {
            let names = split(line, delimiter);
            let fields = schema.locate(&names)?;
            if Field::make_example(|wanted| fields.iter().any(|&(field, _)| field == wanted)) {
                let delimiter = if names.len() == 1 { NO_DELIMITER } else { delimiter };
                return Ok(Some(Header { end, delimiter, names, fields }));
            }
        }
        Ok(None)
    };
    for (index, line) in lines.iter().enumerate() {
        let Some(header) = header_on(line)? else { continue };
        // A title may be the very word "Text".
        let below = lines.get(index + 1).filter(|_| header.names.len() == 1).map(header_on).transpose()?;
        return Ok(below.flatten().filter(|below| below.names.len() > 1).unwrap_or(header));
    }
    as_text(lines[0].0)?;
    let names = DELIMITERS.map(|delimiter| split(lines[0].0, delimiter)).into_iter().max_by_key(Vec::len);
    bail!("no header in the first {MAX_TITLE_LINES} lines: {}", schema.missing(&names.unwrap_or_default()))
}

fn split(line: &[u8], delimiter: u8) -> Vec<String> {
    let cells = parser(delimiter).from_reader(line).into_byte_records().flatten().next().unwrap_or_default();
    cells.iter().map(|cell| String::from_utf8_lossy(cell).into_owned()).collect()
}

impl Header {
    fn row(&self, cells: &ByteRecord, schema: &Schema) -> Result<Fields> {
        // Spreadsheets add and drop empty cells at the end of a line.
        let width = self.names.iter().rposition(|name| !name.trim().is_empty()).map_or(0, |last| last + 1);
        ensure!(
            cells.iter().skip(self.names.len()).all(|cell| cell.trim_ascii().is_empty()),
            "the row has {} cells, but the header has {width}; put quotes around a cell that holds {:?}",
            cells.len(),
            self.delimiter as char,
        );
        let mut fields = Fields::default();
        for &(field, index) in &self.fields {
            let cell = as_text(cells.get(index).unwrap_or_default())
                .with_context(|| format!("field `{}`", self.names[index]))?;
            if !cell.is_empty() {
                fields.set(field, Value::String(cell.to_owned()));
            }
        }
        ensure!(fields.is_example(), schema.missing(&self.names));
        Ok(fields)
    }
}

/// Readies a table's bytes for the parser, which accepts any use of quotes and would let a stray one swallow
/// rows. Line ends become LF, inside cells too, since how a file was saved must not change its tokens.
struct Tidied<R> {
    input: R,
    delimiter: u8,
    /// Whether the header has a space after each delimiter, so that such a space is no part of a cell.
    is_spaced: bool,
    place: Place,
    previous: u8,
    line: u64,
    cell_line: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    CellStart,
    Bare,
    Quoted,
    AfterQuote,
}

impl<R> Tidied<R> {
    fn new(input: R, header: &Header, line: u64) -> Self {
        let is_spaced =
            header.names[1..].iter().all(|name| name.starts_with(' ')) && !header.names[0].starts_with(' ');
        Self {
            input,
            delimiter: header.delimiter,
            is_spaced,
            place: Place::Bare,
            previous: 0,
            line,
            cell_line: line,
        }
    }

    /// What the parser is to see of `byte`.
    fn step(&mut self, byte: u8) -> io::Result<Option<u8>> {
        let previous = std::mem::replace(&mut self.previous, byte);
        let is_padding = self.is_spaced && self.place == Place::CellStart && previous == self.delimiter;
        if (previous, byte) == (b'\r', b'\n') || is_padding && byte == b' ' {
            return Ok(None);
        }
        let byte = if byte == b'\r' { b'\n' } else { byte };
        self.line += u64::from(byte == b'\n');
        self.place = match (self.place, byte) {
            (Place::Quoted, b'"') => Place::AfterQuote,
            (Place::Quoted, _) | (Place::CellStart | Place::AfterQuote, b'"') => Place::Quoted,
            _ if byte == b'\n' || byte == self.delimiter => {
                self.cell_line = self.line;
                Place::CellStart
            }
            (Place::AfterQuote, _) => {
                return Err(self.fault(format!("a cell goes on after its closing quote. {QUOTING}")));
            }
            _ => Place::Bare,
        };
        Ok(Some(byte))
    }

    fn fault(&self, cause: impl std::fmt::Display) -> io::Error {
        io::Error::other(format!("line {}: {cause}", self.cell_line))
    }
}

impl<R: Read> Read for Tidied<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.input.read(buffer).map_err(|error| self.fault(error))?;
            if count == 0 && self.place == Place::Quoted {
                return Err(self.fault(format!("a quote is never closed. {QUOTING}")));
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
