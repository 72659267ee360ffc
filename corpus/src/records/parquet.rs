//! Records in Parquet: whole rows, or the strings of one column.

use std::fs::File;
use std::io::{BufRead, Write};
use std::path::Path;

use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::Type;
use parquet::column::reader::get_typed_column_reader;
use parquet::data_type::ByteArrayType;
use parquet::file::reader::{FileReader, SerializedFileReader};

use super::Records;
use super::arrow::Decoder;
use crate::error::{Error, Result};
use crate::files::DataFile;

/// A value keeps its page in memory, so this bounds the pages that are held at once.
const BATCH_ROWS: usize = 16;

pub(super) fn records(file: DataFile) -> Result<Records> {
    let decoder = Decoder { path: file.path.clone(), format: "Parquet" };
    let file = seekable(file, &std::env::temp_dir())?;
    let batches =
        decoder.guard(|| ParquetRecordBatchReaderBuilder::try_new(file)?.with_batch_size(BATCH_ROWS).build())?;
    Ok(decoder.rows(batches))
}

/// Reads a single column's bytes straight from its pages, for corpora: they may be huge, and need not be UTF-8.
pub(crate) struct ColumnReader {
    decoder: Decoder,
    reader: SerializedFileReader<File>,
}

impl ColumnReader {
    /// `spool_folder` must have room for a copy of a file that is compressed or piped.
    pub(crate) fn open(file: DataFile, spool_folder: &Path) -> Result<Self> {
        let decoder = Decoder { path: file.path.clone(), format: "Parquet" };
        let file = seekable(file, spool_folder)?;
        let reader = decoder.guard(|| SerializedFileReader::new(file))?;
        Ok(Self { decoder, reader })
    }

    /// The names of the columns at the top of the schema.
    pub(crate) fn names(&self) -> Vec<String> {
        let columns = self.reader.metadata().file_metadata().schema().get_fields();
        columns.iter().map(|column| column.name().to_owned()).collect()
    }

    /// The columns with at most one string in a row, by their dotted names, and the index of each.
    pub(crate) fn string_columns(&self) -> Vec<(String, usize)> {
        let columns = self.reader.metadata().file_metadata().schema_descr().columns().iter().zip(0..);
        let strings =
            columns.filter(|(column, _)| column.physical_type() == Type::BYTE_ARRAY && column.max_rep_level() == 0);
        strings.map(|(column, index)| (column.path().string(), index)).collect()
    }

    /// Passes on each string of one of the [`Self::string_columns`], and returns how many rows were null.
    pub(crate) fn for_each(&self, column: usize, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<u64> {
        let mut levels = Vec::new();
        let mut values = Vec::new();
        let mut nulls = 0;
        for group in 0..self.reader.num_row_groups() {
            let mut pages = self.decoder.guard(|| {
                self.reader
                    .get_row_group(group)?
                    .get_column_reader(column)
                    .map(get_typed_column_reader::<ByteArrayType>)
            })?;
            let mut rows_left = self.reader.metadata().row_group(group).num_rows();
            while rows_left > 0 {
                let (rows, ..) =
                    self.decoder.guard(|| pages.read_records(BATCH_ROWS, Some(&mut levels), None, &mut values))?;
                if rows == 0 {
                    return Err(self.decoder.broken(format!("row group {group} lacks {rows_left} rows")));
                }
                rows_left -= rows as i64;
                nulls += rows.saturating_sub(values.len()) as u64;
                levels.clear();
                for value in values.drain(..) {
                    take(value.data())?;
                }
            }
        }
        Ok(nulls)
    }
}

/// Parquet is read from its end, so a file that is compressed or piped is first copied.
fn seekable(mut file: DataFile, spool_folder: &Path) -> Result<File> {
    if file.in_place {
        return File::open(&file.path).map_err(|cause| Error::input(&file.path, cause));
    }
    let unwritable = |cause| {
        let (path, folder) = (file.path.display(), spool_folder.display());
        Error::Storage(format!("cannot unpack {path} in {folder}: {cause}; unpack it to a file yourself"))
    };
    let mut copy = tempfile::tempfile_in(spool_folder).map_err(unwritable)?;
    loop {
        let bytes = file.stream.fill_buf().map_err(|cause| Error::input(&file.path, cause))?;
        let len = bytes.len();
        if len == 0 {
            return Ok(copy);
        }
        copy.write_all(bytes).map_err(unwritable)?;
        file.stream.consume(len);
    }
}
