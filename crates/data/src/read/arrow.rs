//! Arrow files and streams, decoding only the columns that training reads.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use arrow_array::cast::AsArray;
use arrow_array::types as kinds;
use arrow_array::{Array, RecordBatchReader, downcast_dictionary_array};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{DataType, Field};
use indicatif::ProgressBar;
use serde_json::{Map, Value};

use super::{Body, Record, Sink, as_text, check_size};
use crate::rows::{MEDIA_REMEDY, Schema, is_media};

const END_OF_STREAM: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

pub(super) fn read(file: File, schema: &Schema, progress: &ProgressBar, sink: Sink) -> Result<()> {
    hub::catch_panic(|| decode(&file, schema, progress, sink)).context("the file is damaged")?
}

fn open(mut file: &File, columns: Option<Vec<usize>>) -> Result<Box<dyn RecordBatchReader + '_>> {
    file.rewind()?;
    let mut input = BufReader::new(file);
    Ok(if input.fill_buf()?.starts_with(b"ARROW1") {
        Box::new(FileReader::try_new(input, columns)?)
    } else {
        Box::new(StreamReader::try_new(input, columns)?)
    })
}

fn decode(mut file: &File, schema: &Schema, progress: &ProgressBar, sink: Sink) -> Result<()> {
    let all = open(file, None)
        .context("this is not a whole, uncompressed Arrow file; if it came by git, run `git lfs pull`")?
        .schema();
    let columns = schema.locate(Vec::from_iter(all.fields().iter().map(|field| field.name().clone())))?;
    columns.check()?;

    // Arrow's reader would accept a stream that is truncated between two batches.
    let mut end = [0; 8];
    file.read_exact_at(&mut end, file.metadata()?.len().saturating_sub(8))?;
    ensure!(
        end == END_OF_STREAM || end.ends_with(b"ARROW1"),
        "the file is damaged or truncated; copy or save it again"
    );

    let (start, mut number) = (progress.position(), 0);
    for batch in open(file, Some(columns.indices().collect()))? {
        let batch = batch.with_context(|| format!("the file is damaged or truncated after row {number}"))?;
        for row in 0..batch.num_rows() {
            number += 1;
            let mut bytes = 0;
            let cells = batch.columns().iter().zip(batch.schema_ref().fields());
            let fields = columns.row(cells.map(|(array, field)| to_json(array, row, field, &mut bytes)));
            let body = Body::Parsed(fields.with_context(|| format!("row {number}"))?);
            if sink(Record { number, bytes, body }).is_break() {
                return Ok(());
            }
        }
        progress.set_position(start + file.stream_position()?);
    }
    Ok(())
}

/// The value at `index` in the `array` of `field`. Its size is added to `bytes`.
fn to_json(array: &dyn Array, index: usize, field: &Field, bytes: &mut usize) -> Result<Value> {
    *bytes += 4;
    check_size(*bytes)?;
    let mut text = |text: &str| -> Result<Value> {
        *bytes += text.len();
        check_size(*bytes)?;
        // `datasets` stores values of mixed types, such as tool arguments, as JSON.
        let is_json = field.extension_type_name() == Some("arrow.json");
        Ok(if is_json { serde_json::from_str(text)? } else { text.into() })
    };
    let list = |items: &dyn Array, item: &Field, bytes: &mut usize| {
        (0..items.len()).map(|index| to_json(items, index, item, bytes)).collect::<Result<Value>>()
    };
    Ok(match array.data_type() {
        _ if array.is_null(index) => Value::Null,
        DataType::Null => Value::Null,
        DataType::Boolean => array.as_boolean().value(index).into(),
        DataType::Int8 => array.as_primitive::<kinds::Int8Type>().value(index).into(),
        DataType::Int16 => array.as_primitive::<kinds::Int16Type>().value(index).into(),
        DataType::Int32 => array.as_primitive::<kinds::Int32Type>().value(index).into(),
        DataType::Int64 => array.as_primitive::<kinds::Int64Type>().value(index).into(),
        DataType::UInt8 => array.as_primitive::<kinds::UInt8Type>().value(index).into(),
        DataType::UInt16 => array.as_primitive::<kinds::UInt16Type>().value(index).into(),
        DataType::UInt32 => array.as_primitive::<kinds::UInt32Type>().value(index).into(),
        DataType::UInt64 => array.as_primitive::<kinds::UInt64Type>().value(index).into(),
        DataType::Float16 => array.as_primitive::<kinds::Float16Type>().value(index).to_f32().into(),
        DataType::Float32 => array.as_primitive::<kinds::Float32Type>().value(index).into(),
        DataType::Float64 => array.as_primitive::<kinds::Float64Type>().value(index).into(),
        DataType::Utf8 => text(array.as_string::<i32>().value(index))?,
        DataType::LargeUtf8 => text(array.as_string::<i64>().value(index))?,
        DataType::Utf8View => text(array.as_string_view().value(index))?,
        DataType::Binary => text(as_text(array.as_binary::<i32>().value(index))?)?,
        DataType::LargeBinary => text(as_text(array.as_binary::<i64>().value(index))?)?,
        DataType::List(item) => list(&array.as_list::<i32>().value(index), item, bytes)?,
        DataType::LargeList(item) => list(&array.as_list::<i64>().value(index), item, bytes)?,
        DataType::FixedSizeList(item, _) => list(&array.as_fixed_size_list().value(index), item, bytes)?,
        DataType::Struct(fields) => {
            let mut members = Map::new();
            for (column, member) in array.as_struct().columns().iter().zip(fields) {
                // A struct has every member that any row has, so null stands for one that was not written.
                let (name, value) = (member.name(), to_json(column, index, member, bytes));
                // The bytes of an image cannot be decoded as text.
                ensure!(value.is_ok() || !is_media(name), "`{name}` holds media. {MEDIA_REMEDY}");
                let value = value?;
                members.extend((!value.is_null()).then(|| (name.clone(), value)));
            }
            members.into()
        }
        DataType::Map(..) => {
            let (entries, mut members) = (array.as_map().value(index), Map::new());
            for entry in 0..entries.len() {
                let mut part = |part| to_json(entries.column(part), entry, &entries.fields()[part], bytes);
                let Value::String(key) = part(0)? else { bail!("a map's keys must be text") };
                members.insert(key, part(1)?);
            }
            members.into()
        }
        _ => downcast_dictionary_array!(
            array => array.key(index).map_or(Ok(Value::Null), |key| to_json(array.values(), key, field, bytes))?,
            kind => bail!("the type {kind} is neither text, a number nor a list or struct of those")
        ),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{ArrayRef, BinaryArray, StructArray};

    use super::*;

    #[test]
    fn the_bytes_of_an_image_in_a_part_are_named_as_media() {
        let holding =
            |name: &str, array: ArrayRef| Arc::new(StructArray::try_from(vec![(name, array)]).unwrap());
        let png = holding("bytes", Arc::new(BinaryArray::from_vec(vec![b"\x89PNG"])));
        let error = |name: &str| {
            let part = holding(name, png.clone());
            let field = Field::new("part", part.data_type().clone(), true);
            to_json(&*part, 0, &field, &mut 0).unwrap_err().to_string()
        };
        assert!(error("image").starts_with("`image` holds media"));
        assert!(error("text").starts_with("this is not UTF-8"));
    }
}
