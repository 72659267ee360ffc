//! Parquet: a document a row, in one column, read a page at a time.

use std::cell::Cell;
use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, Write};
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Once;

use parquet::basic::Type;
use parquet::column::reader::get_typed_column_reader;
use parquet::data_type::ByteArrayType;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::SchemaDescriptor;

use crate::documents::Documents;
use crate::error::{Error, Result};
use crate::head::Stream;
use crate::jsonl::missing;

/// Each value keeps its page in memory, so this many pages at most are held at once.
const ROWS_AT_ONCE: usize = 16;

/// Adds each row's document, and returns how many were null. Parquet is read from its end, so a `stream` is first
/// copied to a file.
pub(crate) fn read(path: &Path, stream: Option<Stream>, field: &str, documents: &mut Documents<'_>) -> Result<u64> {
    let file = match stream {
        Some(stream) => spool(path, stream, documents.draft.folder())?,
        None => File::open(path).map_err(|cause| Error::input(path, cause))?,
    };
    let reader = guarded(path, || SerializedFileReader::new(file))?;
    let schema = reader.metadata().file_metadata().schema_descr();
    let column = find_column(schema, field).map_err(|cause| Error::input(path, cause))?;
    let (mut levels, mut values, mut nulls) = (Vec::new(), Vec::new(), 0);
    for group in 0..reader.num_row_groups() {
        let open =
            || Ok(get_typed_column_reader::<ByteArrayType>(reader.get_row_group(group)?.get_column_reader(column)?));
        let (mut pages, mut left) = (guarded(path, open)?, reader.metadata().row_group(group).num_rows());
        while left > 0 {
            let (rows, ..) = guarded(path, || pages.read_records(ROWS_AT_ONCE, Some(&mut levels), None, &mut values))?;
            if rows == 0 {
                return Err(broken(path, format!("row group {group} lacks {left} rows")));
            }
            left -= rows as i64;
            nulls += rows.saturating_sub(values.len()) as u64;
            levels.clear();
            values.drain(..).try_for_each(|value| documents.add(value.data()))?;
        }
    }
    Ok(nulls)
}

fn find_column(schema: &SchemaDescriptor, field: &str) -> std::result::Result<usize, String> {
    let is_text = |index: &usize| {
        let column = schema.column(*index);
        column.physical_type() == Type::BYTE_ARRAY && column.max_rep_level() == 0
    };
    let name = |index: usize| schema.column(index).path().string();
    let texts = (0..schema.num_columns()).filter(is_text);
    texts.clone().find(|&index| name(index) == field).ok_or_else(|| {
        let exists = schema.root_schema().get_fields().iter().any(|column| column.name() == field);
        missing(if exists { "column of strings" } else { "column" }, field, &texts.map(name).collect::<Vec<_>>())
    })
}

/// The parquet crate panics on some damaged files. That is bad input, so the panic's own report is kept from the user.
fn guarded<T>(path: &Path, read: impl FnOnce() -> std::result::Result<T, ParquetError>) -> Result<T> {
    thread_local!(static READING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !READING.get() {
                report(info);
            }
        }));
    });
    READING.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(read));
    READING.set(false);
    result.map_err(|_| broken(path, "a page does not decode"))?.map_err(|cause| broken(path, cause))
}

fn broken(path: &Path, cause: impl Display) -> Error {
    Error::input(path, format!("broken Parquet file ({cause}); download or export it again"))
}

fn spool(path: &Path, mut stream: Stream, folder: &Path) -> Result<File> {
    let unwritable = |cause| Error::storage(&folder.join("spool"), cause);
    let mut file = tempfile::tempfile_in(folder).map_err(unwritable)?;
    loop {
        let bytes = stream.fill_buf().map_err(|cause| Error::input(path, cause))?;
        let len = bytes.len();
        if len == 0 {
            return Ok(file);
        }
        file.write_all(bytes).map_err(unwritable)?;
        stream.consume(len);
    }
}
