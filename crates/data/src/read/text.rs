//! Plain text, split into lines or paragraphs, or taken whole.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, ensure};

use super::options::SampleBy;
use super::{Body, Record, Sink, as_text, check_size, newlines};
use crate::MAX_ROW_BYTES;
use crate::rows::Fields;

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";

pub(super) fn read(mut input: impl BufRead, by: SampleBy, keeps_linebreaks: bool, sink: Sink) -> Result<()> {
    let mut head = Vec::new();
    input.by_ref().take(LFS_POINTER.len() as u64).read_to_end(&mut head)?;
    ensure!(head != LFS_POINTER, "this is a Git LFS pointer, and not the file; run `git lfs pull`");
    let mut input = head.chain(input);
    let body = |text| Body::Parsed(Fields::text(text));
    // `end` is the text that ends a row. Its last `separator_bytes` are not part of the row.
    let (end, separator_bytes) = match by {
        SampleBy::Line if !keeps_linebreaks => return each_line(input, sink, body),
        SampleBy::Line => (Some("\n"), 0),
        SampleBy::Paragraph => (Some("\n\n"), 2),
        SampleBy::Document => (None, 0),
    };
    let mut is_last = |number, row: &str| {
        !row.trim().is_empty()
            && sink(Record { number, bytes: row.len(), body: body(row.to_owned()) }).is_break()
    };
    let (mut buffer, mut row, mut number) = (Vec::new(), String::new(), 1);
    while let Some(text) = next_line(&mut input, &mut buffer).with_context(|| format!("line {number}"))? {
        for line in text.replace("\r\n", "\n").replace('\r', "\n").split_inclusive('\n') {
            row.push_str(line);
            check_size(row.len()).with_context(|| format!("line {number}"))?;
            if end.is_some_and(|end| row.ends_with(end)) {
                if is_last(number, &row[..row.len() - separator_bytes]) {
                    return Ok(());
                }
                number += newlines(row.as_bytes());
                row.clear();
            }
        }
    }
    is_last(number, &row);
    Ok(())
}

/// Makes a record of every line that is not blank.
pub(super) fn each_line(mut input: impl BufRead, sink: Sink, body: impl Fn(String) -> Body) -> Result<()> {
    let (mut buffer, mut number) = (Vec::new(), 0);
    while let Some(text) =
        next_line(&mut input, &mut buffer).with_context(|| format!("line {}", number + 1))?
    {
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
    Ok(())
}

/// Returns the text up to and including the next LF.
fn next_line<'a>(input: &mut impl BufRead, buffer: &'a mut Vec<u8>) -> Result<Option<&'a str>> {
    buffer.clear();
    if input.take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', buffer)? == 0 {
        return Ok(None);
    }
    check_size(buffer.len())?;
    as_text(buffer).map(Some)
}
