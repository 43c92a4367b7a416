//! CSV and TSV. The header is the first line that names a field to train on, and it shows the delimiter.

use std::io::{BufRead, Read};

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
/// A row that is put after the file's last. An unclosed quote, which the parser accepts, swallows it.
const LAST_ROW: &[u8] = b"\n\0\n";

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
    let input = Metered { input: head[header.end..].chain(input).chain(LAST_ROW), meter: &meter };
    let mut table = parser(header.delimiter).from_reader(UnixLines { input, after_cr: false });
    let mut cells = ByteRecord::new();
    loop {
        let next_line = header_line + table.position().line();
        table.read_byte_record(&mut cells).with_context(|| format!("line {next_line}"))?;
        meter.row_bytes.set(0);
        let bytes = cells.as_slice();
        if bytes == b"\0" {
            return Ok(());
        }
        let is_unclosed = bytes.ends_with(LAST_ROW);
        let lines = newlines(bytes) + u64::from(!is_unclosed);
        let number = header_line + table.position().line() - 1 - lines;
        ensure!(!is_unclosed, "line {number}: a quote is never closed; write a quote inside a cell twice");
        if bytes.trim_ascii().is_empty() {
            continue;
        }
        let fields = header.row(&cells, schema).with_context(|| format!("line {number}"))?;
        if sink(Record { number, bytes: bytes.len(), body: Body::Parsed(fields) }).is_break() {
            return Ok(());
        }
    }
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

/// Turns CRLF and CR into LF, inside quoted cells too: a file's line ends must not change its tokens.
struct UnixLines<R> {
    input: R,
    after_cr: bool,
}

impl<R: Read> Read for UnixLines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        loop {
            let count = self.input.read(buffer)?;
            let mut kept = 0;
            for index in 0..count {
                let byte = buffer[index];
                if byte != b'\n' || !self.after_cr {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
                self.after_cr = byte == b'\r';
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
