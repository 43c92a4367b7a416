//! WebDataset: a tar archive in which `KEY.FIELD` holds one field of a row, and a row's files are neighbours.

use std::io::Read;
use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};

use super::{Body, Compression, MeteredReader, Record, RowMeter, Sink, as_text, check_size};
use crate::MAX_ROW_BYTES;
use crate::rows::Schema;

const NOT_WEBDATASET: &str = "a tar archive is read as WebDataset, whose files are fields such as 0001.txt and \
    0001.json; if it holds whole data files, unpack it";

/// A file with one of these stems is a whole data file, and not a field of a row.
const WHOLE_FILES: [&str; 8] = ["train", "validation", "valid", "dev", "test", "eval", "license", "readme"];

#[derive(Default)]
struct Sample {
    key: String,
    names: Vec<String>,
    texts: Vec<String>,
    bytes: usize,
}

pub(super) fn read(input: impl Read, schema: &Schema, sink: Sink) -> Result<()> {
    // An entry's long name is read into memory before the entry is returned, so the input is metered.
    let meter = RowMeter::default();
    let mut archive = tar::Archive::new(MeteredReader { input, meter: &meter });
    let (mut sample, mut number) = (Sample::default(), 1);
    for entry in archive.entries()? {
        let entry = entry.context("this is not a whole tar archive")?;
        meter.row_bytes.set(0);
        let path = entry.path()?.to_string_lossy().into_owned();
        let file = path.rsplit('/').next().unwrap_or_default();
        let is_field =
            entry.header().entry_type().is_file() && !file.starts_with('.') && !file.starts_with("__");
        let Some((stem, field)) = file.split_once('.').filter(|_| is_field) else { continue };
        ensure!(
            !WHOLE_FILES.iter().any(|whole| stem.eq_ignore_ascii_case(whole)),
            "{path}: {NOT_WEBDATASET}"
        );
        let key = &path[..path.len() - field.len()];
        if key != sample.key && !sample.names.is_empty() {
            if std::mem::take(&mut sample).send(number, schema, sink)?.is_break() {
                return Ok(());
            }
            number += 1;
        }
        sample.key = key.to_owned();
        sample.add(field, entry).with_context(|| format!("{path}: {NOT_WEBDATASET}"))?;
    }
    if !sample.names.is_empty() {
        _ = sample.send(number, schema, sink)?;
    }
    Ok(())
}

impl Sample {
    /// Adds a field. One that is not text is refused even if it is unused, since a caption means little without
    /// its image.
    fn add(&mut self, field: &str, entry: tar::Entry<impl Read>) -> Result<()> {
        let (size, mut content) = (entry.size(), Vec::new());
        let mut stored = entry.take(size);
        Compression::decompress(field, &mut stored)?
            .take(MAX_ROW_BYTES as u64 + 1)
            .read_to_end(&mut content)?;
        self.bytes += field.len() + content.len();
        check_size(self.bytes)?;
        ensure!(stored.limit() == 0, "the archive is truncated");
        self.texts.push(as_text(&content).ok().context("only text can be trained on")?.to_owned());
        self.names.push(field.to_owned());
        Ok(())
    }

    fn send(self, number: u64, schema: &Schema, sink: Sink) -> Result<ControlFlow<()>> {
        let columns = schema.locate(self.names)?;
        columns.check().context(NOT_WEBDATASET)?;
        let value = |index: usize| match Compression::split(&columns.names()[index]).0.rsplit('.').next() {
            Some("json") => Ok(serde_json::from_str(&self.texts[index])?),
            _ => Ok(self.texts[index].as_str().into()),
        };
        let fields = columns.row(columns.indices().map(value)).with_context(|| format!("row {number}"))?;
        Ok(sink(Record { number, bytes: self.bytes, body: Body::Parsed(fields) }))
    }
}
