//! Parquet, a row at a time, decoding only the columns that training reads.

use std::fs::File;

use anyhow::{Context, Result, bail};
use indicatif::ProgressBar;
use parquet::basic::ConvertedType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field as Cell;
use parquet::schema::types::Type;
use serde_json::{Map, Value};

use super::{Body, Record, Sink, as_text, check_size};
use crate::rows::Schema;

/// The number of rows decoded at once. The library's default of 1,024 could hold gigabytes of long rows.
const BATCH: usize = 64;

pub(super) fn read(file: File, schema: &Schema, progress: &ProgressBar, sink: Sink) -> Result<()> {
    hub::catch_panic(|| decode(file, schema, progress, sink))
        .context("the file is damaged, or has a type of column that cannot be read")?
}

fn decode(file: File, schema: &Schema, progress: &ProgressBar, sink: Sink) -> Result<()> {
    let (start, size) = (progress.position(), file.metadata()?.len());
    let reader = SerializedFileReader::new(file)
        .context("this is not a whole, uncompressed Parquet file; if it came by git, run `git lfs pull`")?;
    let metadata = reader.metadata().file_metadata();
    let kinds = metadata.schema().get_fields();
    let columns = schema.locate(Vec::from_iter(kinds.iter().map(|kind| kind.name().to_owned())))?;
    columns.check()?;

    // A list of a billion equal values takes a few bytes, so the rows' mean size is checked before any is decoded.
    for group in reader.metadata().row_groups() {
        for chunk in group.columns() {
            if columns.indices().any(|index| chunk.column_path().parts()[0] == kinds[index].name()) {
                check_size(usize::try_from(chunk.num_values() / group.num_rows().max(1))?.saturating_mul(4))?;
            }
        }
    }

    let projection = Type::group_type_builder(metadata.schema().name())
        .with_fields(columns.indices().map(|index| kinds[index].clone()).collect())
        .build()?;
    for (row, number) in reader.get_row_iter(Some(projection))?.with_batch_size(BATCH).zip(1..) {
        let convert = || {
            let (row, mut bytes) = (row?, 0);
            let cells = row.get_column_iter().zip(columns.indices());
            let fields =
                columns.row(cells.map(|((_, cell), index)| to_json(cell, &kinds[index], &mut bytes)))?;
            anyhow::Ok(Record { number, bytes, body: Body::Parsed(fields) })
        };
        if sink(convert().with_context(|| format!("row {number}"))?).is_break() {
            break;
        }
        progress.set_position(start + (size as f64 * number as f64 / metadata.num_rows() as f64) as u64);
    }
    Ok(())
}

/// The value of `cell`, which lies at or below `kind` in the file's schema. Its size is added to `bytes`.
fn to_json(cell: &Cell, kind: &Type, bytes: &mut usize) -> Result<Value> {
    *bytes += match cell {
        Cell::Str(text) => text.len(),
        Cell::Bytes(data) => data.len(),
        _ => 4,
    };
    check_size(*bytes)?;
    Ok(match cell {
        Cell::Null => Value::Null,
        Cell::Bool(value) => (*value).into(),
        Cell::Byte(value) => (*value).into(),
        Cell::Short(value) => (*value).into(),
        Cell::Int(value) => (*value).into(),
        Cell::Long(value) => (*value).into(),
        Cell::UByte(value) => (*value).into(),
        Cell::UShort(value) => (*value).into(),
        Cell::UInt(value) => (*value).into(),
        Cell::ULong(value) => (*value).into(),
        Cell::Float(value) => (*value).into(),
        Cell::Double(value) => (*value).into(),
        // `datasets` stores values of mixed types, such as tool arguments, as JSON.
        Cell::Str(text) if kind.get_basic_info().converted_type() == ConvertedType::JSON => {
            serde_json::from_str(text)?
        }
        Cell::Str(text) => text.as_str().into(),
        Cell::Bytes(data) => as_text(data.data())?.into(),
        Cell::ListInternal(list) => {
            let element = list_element(kind);
            list.elements().iter().map(|cell| to_json(cell, element, bytes)).collect::<Result<_>>()?
        }
        Cell::Group(group) => {
            let mut members = Map::new();
            for (name, cell) in group.get_column_iter() {
                // A struct has every member that any row has, so null stands for one that was not written.
                if *cell != Cell::Null {
                    let member = children(kind).iter().find(|member| member.name() == name);
                    members.insert(name.clone(), to_json(cell, member.map_or(kind, |member| member), bytes)?);
                }
            }
            members.into()
        }
        Cell::MapInternal(map) => {
            let mut members = Map::new();
            for (key, cell) in map.entries() {
                let Cell::Str(key) = key else { bail!("a map's keys must be text") };
                members.insert(key.clone(), to_json(cell, kind, bytes)?);
            }
            members.into()
        }
        _ => bail!("the value {cell} is neither text, a number nor a list or struct of those"),
    })
}

fn children(kind: &Type) -> &[std::sync::Arc<Type>] {
    if kind.is_group() { kind.get_fields() } else { &[] }
}

/// A list is a group around a repeated group around its element; older writers leave out a level.
fn list_element(list: &Type) -> &Type {
    match children(list) {
        [repeated] => match children(repeated) {
            [element] => element,
            _ => repeated,
        },
        _ => list,
    }
}
