//! Records in Arrow's batches, which Parquet is read into as well. A cell becomes the JSON of what `datasets` gives
//! Python for it, and what JSON lacks becomes a string: ISO 8601 for times, and base64 for bytes that are not UTF-8.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{BufRead, Read};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::{Arc, Once};

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, RecordBatch, downcast_dictionary_array, downcast_integer_array, downcast_temporal_array};
use arrow_ipc::reader::StreamReader;
use arrow_schema::{ArrowError, DataType, Field};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Body, Fields, Json, Place, Position, Record, Records, quote};
use crate::error::{Error, Result};
use crate::files::DataFile;

/// The file format is this, some padding, the streaming format, and an index that streaming does not need.
const FILE_MAGIC: &[u8] = b"ARROW1\0";

pub(super) fn is_arrow(head: &[u8]) -> bool {
    head.starts_with(FILE_MAGIC) || matches!(head, [0xff, 0xff, 0xff, 0xff, _, _, _, 0, ..])
}

pub(super) fn records(mut file: DataFile) -> Result<Records> {
    let decoder = Decoder { path: file.path.clone(), format: "Arrow" };
    if let Some(rest) = file.head.strip_prefix(FILE_MAGIC) {
        let padding = rest.iter().take_while(|&&byte| byte == 0).count();
        let mut preamble = vec![0; FILE_MAGIC.len() + padding];
        file.stream.read_exact(&mut preamble).map_err(|cause| decoder.broken(cause))?;
    }
    let mut reader = decoder.guard(|| StreamReader::try_new(file.stream, None))?;
    let batches = std::iter::from_fn(move || {
        // The reader takes the end of the file for the end of the stream, but writers mark that, so this file is cut.
        if reader.get_mut().fill_buf().is_ok_and(|rest| rest.len() < 4) {
            return Some(Err(ArrowError::IpcError("it is cut short".into())));
        }
        reader.next()
    });
    Ok(decoder.rows(batches))
}

/// Calls into the Arrow and Parquet crates for one file, and blames the file for their failures.
pub(super) struct Decoder {
    pub(super) path: Arc<Path>,
    pub(super) format: &'static str,
}

impl Decoder {
    /// These crates panic on some damaged files. That is bad input, so the panic's own report is kept from the user.
    pub(super) fn guard<T, E: Display>(&self, read: impl FnOnce() -> std::result::Result<T, E>) -> Result<T> {
        match catch_quietly(read) {
            Ok(result) => result.map_err(|cause| self.broken(cause)),
            Err(_) => Err(self.broken("its data does not decode")),
        }
    }

    pub(super) fn broken(&self, cause: impl Display) -> Error {
        Error::input(&self.path, format!("broken {} file ({cause}); download or export it again", self.format))
    }

    pub(super) fn rows(self, batches: impl Iterator<Item = Batch> + 'static) -> Records {
        let mut rows = Rows { decoder: self, batches: Box::new(batches.fuse()), batch: None, index: 0, count: 0 };
        Box::new(std::iter::from_fn(move || rows.next_record().transpose()))
    }
}

fn catch_quietly<T>(read: impl FnOnce() -> T) -> std::thread::Result<T> {
    thread_local!(static QUIET: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !QUIET.get() {
                report(info);
            }
        }));
    });
    QUIET.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(read));
    QUIET.set(false);
    result
}

type Batch = std::result::Result<RecordBatch, ArrowError>;

struct Rows {
    decoder: Decoder,
    batches: Box<dyn Iterator<Item = Batch>>,
    batch: Option<RecordBatch>,
    /// Of the next row in `batch`.
    index: usize,
    /// The rows of the file that were read.
    count: u64,
}

impl Rows {
    fn next_record(&mut self) -> Result<Option<Record>> {
        loop {
            if let Some(batch) = self.batch.as_ref().filter(|batch| self.index < batch.num_rows()) {
                self.count += 1;
                let place = Place { path: self.decoder.path.clone(), position: Position::Row(self.count) };
                let fields = row(batch, self.index).map_err(|cause| place.error(cause))?;
                self.index += 1;
                return Ok(Some(Record { place, body: Body::Fields(fields) }));
            }
            self.batch = self.decoder.guard(|| self.batches.next().transpose())?;
            self.index = 0;
            if self.batch.is_none() {
                return Ok(None);
            }
        }
    }
}

fn row(batch: &RecordBatch, index: usize) -> std::result::Result<Fields, String> {
    let mut fields = Fields::with_capacity(batch.num_columns());
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let value = cell(field, column, index).map_err(|cause| format!("in {}, {cause}", quote(field.name())))?;
        fields.insert(field.name().clone(), value);
    }
    Ok(fields)
}

type Converted = std::result::Result<Json, String>;

fn cell(field: &Field, array: &dyn Array, index: usize) -> Converted {
    if array.is_null(index) {
        return Ok(Json::null());
    }
    let value = match array.data_type() {
        DataType::Null => Json::null(),
        DataType::Boolean => Json::of(&array.as_boolean().value(index)),
        DataType::Float16 => Json::of(&array.as_primitive::<Float16Type>().value(index).to_f64()),
        DataType::Float32 => Json::of(&f64::from(array.as_primitive::<Float32Type>().value(index))),
        DataType::Float64 => Json::of(&array.as_primitive::<Float64Type>().value(index)),
        DataType::Decimal32(..) => number(array.as_primitive::<Decimal32Type>().value_as_string(index))?,
        DataType::Decimal64(..) => number(array.as_primitive::<Decimal64Type>().value_as_string(index))?,
        DataType::Decimal128(..) => number(array.as_primitive::<Decimal128Type>().value_as_string(index))?,
        DataType::Decimal256(..) => number(array.as_primitive::<Decimal256Type>().value_as_string(index))?,
        DataType::Utf8 => Json::of(array.as_string::<i32>().value(index)),
        DataType::LargeUtf8 => Json::of(array.as_string::<i64>().value(index)),
        DataType::Utf8View => Json::of(array.as_string_view().value(index)),
        DataType::Binary => bytes(array.as_binary::<i32>().value(index)),
        DataType::LargeBinary => bytes(array.as_binary::<i64>().value(index)),
        DataType::BinaryView => bytes(array.as_binary_view().value(index)),
        DataType::FixedSizeBinary(_) => bytes(array.as_fixed_size_binary().value(index)),
        DataType::List(item) => list(item, &array.as_list::<i32>().value(index))?,
        DataType::LargeList(item) => list(item, &array.as_list::<i64>().value(index))?,
        DataType::FixedSizeList(item, _) => list(item, &array.as_fixed_size_list().value(index))?,
        DataType::Struct(members) => {
            let mut object = Fields::with_capacity(members.len());
            for (member, column) in members.iter().zip(array.as_struct().columns()) {
                object.insert(member.name().clone(), cell(member, column, index)?);
            }
            Json::of(&object)
        }
        DataType::Map(..) => {
            let entries = array.as_map().value(index);
            let mut object = Fields::with_capacity(entries.len());
            for entry in 0..entries.len() {
                let key = cell(&entries.fields()[0], entries.column(0), entry)?;
                let name = key.text().unwrap_or_else(|| key.as_json().to_owned());
                object.insert(name, cell(&entries.fields()[1], entries.column(1), entry)?);
            }
            Json::of(&object)
        }
        DataType::Dictionary(..) => downcast_dictionary_array! {
            array => return cell(field, array.values(), array.key(index).unwrap_or_default()),
            other => return Err(unsupported(other)),
        },
        DataType::Date32 | DataType::Date64 | DataType::Timestamp(..) => time(array, index)?,
        DataType::Time32(_) | DataType::Time64(_) => time(array, index)?,
        _ => downcast_integer_array! {
            array => Json::of(&array.value(index)),
            other => return Err(unsupported(other)),
        },
    };
    // `datasets` stores objects whose keys or types differ from row to row as strings of JSON.
    if field.extension_type_name() == Some("arrow.json")
        && let Some(json) = value.text()
    {
        return Json::parse(json).map_err(|cause| format!("bad JSON: {cause}"));
    }
    Ok(value)
}

fn number(digits: String) -> Converted {
    Json::parse(digits).map_err(|cause| format!("a bad decimal: {cause}"))
}

fn bytes(bytes: &[u8]) -> Json {
    match std::str::from_utf8(bytes) {
        Ok(text) => Json::of(text),
        Err(_) => Json::of(&BASE64_STANDARD.encode(bytes)),
    }
}

fn list(item: &Field, items: &dyn Array) -> Converted {
    let items = (0..items.len()).map(|index| cell(item, items, index)).collect::<std::result::Result<Vec<_>, _>>()?;
    Ok(Json::of(&items))
}

fn time(array: &dyn Array, index: usize) -> Converted {
    let text = downcast_temporal_array! {
        array => match array.data_type() {
            DataType::Date32 | DataType::Date64 => array.value_as_date(index).map(|date| date.to_string()),
            // With a time zone, the stored time is in UTC.
            DataType::Timestamp(_, zone) => {
                let suffix = if zone.is_some() { "+00:00" } else { "" };
                array.value_as_datetime(index).map(|time| format!("{time:?}{suffix}"))
            }
            _ => array.value_as_time(index).map(|time| time.to_string()),
        },
        _ => None,
    };
    text.map(|text| Json::of(&text)).ok_or_else(|| unsupported(array.data_type()))
}

fn unsupported(data_type: &DataType) -> String {
    format!("a value of the type {data_type} has no JSON form; drop or convert that column")
}
