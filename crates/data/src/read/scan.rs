//! Reads the records of several files as one sequence.

use std::ops::{ControlFlow, Range};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{DataFile, Record};
use crate::rows::Schema;

/// Reads `files` in order, under a progress bar if there is a terminal. `take` also gets the index of the
/// record's file.
pub(crate) fn each_record(
    files: &[DataFile],
    schema: &Schema,
    activity: &'static str,
    mut take: impl FnMut(usize, Record) -> ControlFlow<()>,
) -> Result<()> {
    let bytes =
        files.iter().filter_map(|file| file.path.metadata().ok()).map(|metadata| metadata.len()).sum();
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let progress = ProgressBar::new(bytes)
        .with_style(style)
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear);
    let mut flow = ControlFlow::Continue(());
    for (index, file) in files.iter().enumerate() {
        file.read(schema, &progress, &mut |record| {
            flow = take(index, record);
            flow
        })?;
        if flow.is_break() {
            break;
        }
    }
    Ok(())
}

pub(crate) fn count_rows(files: &[DataFile], schema: &Schema) -> Result<usize> {
    let mut rows = 0;
    each_record(files, schema, "Counting rows", |_, _| {
        rows += 1;
        ControlFlow::Continue(())
    })?;
    Ok(rows)
}

/// Names the place of a row, which is counted on from one file to the next.
pub(crate) fn place_of_row(files: &[DataFile], schema: &Schema, row: usize) -> Result<String> {
    Ok(places_of_rows(files, schema, row..row + 1)?.remove(0))
}

/// Names the place of each of `rows`, in one pass.
pub(crate) fn places_of_rows(files: &[DataFile], schema: &Schema, rows: Range<usize>) -> Result<Vec<String>> {
    let (mut seen, mut places) = (0, Vec::new());
    each_record(files, schema, "Finding rows", |file, record| {
        if rows.contains(&seen) {
            places.push(files[file].place(record.number));
        }
        seen += 1;
        if seen < rows.end { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    ensure!(places.len() == rows.len(), "the data changed while it was read; start again");
    Ok(places)
}
