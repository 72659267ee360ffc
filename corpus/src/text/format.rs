//! Whether a file of a corpus is one document or holds records, from its name, its start and the user's flags.

use super::json_probe::{self, JsonShape};
use super::{ReaderVersion, Sources};
use crate::error::Result;
use crate::files::{DataFile, Entry};
use crate::prepared;
use crate::records::{Format, Wanted, has_column};

/// A file, and what to read it as.
pub(super) enum Content {
    Text(DataFile),
    /// Text that the user may have meant as records, and the warning that says so.
    DoubtfulText(DataFile, &'static str),
    Binary(DataFile),
    Records(DataFile, Format),
    Parquet(DataFile),
    Prepared,
    /// A format that brood does not read: what it is, and what to do about it.
    Unsupported(&'static str),
}

const PACKED_CORPUS: &str = "a prepared corpus that is compressed or piped; unpack it to a file";
const ARROW_IN_V1: &str = "an Arrow file, which this run has not read from its start";
const RECORDS_AS_TEXT: &str =
    "holds JSON records, but is taken whole, with its braces and keys; to read one field of each, pass --text-field";
const STRINGS_AS_TEXT: &str =
    "is a JSON array of strings, but is taken whole; name the file to read each as a document";
const JSON_AS_TEXT: &str = "is not a list of JSON records, so it is taken whole, with its braces and keys";
const TABLE_AS_TEXT: &str = "is taken whole, with its header and delimiters; to read one column, pass --text-field";

pub(super) fn identify(entry: &Entry, sources: &Sources) -> Result<Content> {
    let file = DataFile::open_with(&entry.path, sources.raw)?;
    if file.head.starts_with(prepared::MAGIC) {
        return Ok(if file.in_place { Content::Prepared } else { Content::Unsupported(PACKED_CORPUS) });
    }
    let is_v1 = sources.reader == ReaderVersion::V1;
    let declared = file.declared_format();
    let has_json_name = declared == Some(Format::Json) || file.extension() == Some("json");
    match declared {
        Some(Format::Parquet) => return Ok(Content::Parquet(file)),
        // Arrow's first bytes are too plain to go by among raw binary files.
        Some(Format::Arrow) if !is_v1 && (!sources.raw || file.extension() == Some("arrow")) => {
            return Ok(Content::Records(file, Format::Arrow));
        }
        Some(Format::Arrow) if !sources.raw && file.head.contains(&0) => return Ok(Content::Unsupported(ARROW_IN_V1)),
        _ if sources.raw && !has_json_name && sources.named_field().is_none() => return Ok(Content::Text(file)),
        _ => {}
    }
    if let Some(what) = file.unsupported_format().filter(|_| !sources.raw || has_json_name) {
        return Ok(Content::Unsupported(what));
    }
    let head = file.text_head();
    let may_be_json = may_be_json(file.extension());
    if declared == Some(Format::Json) || (may_be_json && json_probe::starts_as_json_lines(&head, sources.field())) {
        return Ok(Content::Records(file, Format::Json));
    }
    if !sources.raw && is_binary(&head) {
        return Ok(Content::Binary(file));
    }
    if is_v1 {
        return Ok(Content::Text(file));
    }
    let starts_as_json = matches!(head.trim_ascii_start(), [b'{' | b'[', ..]);
    if (has_json_name && !head.is_empty()) || (starts_as_json && declared != Some(Format::Csv)) {
        return identify_json(file, entry.named, sources);
    }
    let is_table = declared == Some(Format::Csv);
    let has_field = || has_column(&head, &Wanted::any_of(&[sources.field()]));
    Ok(match sources.named_field() {
        // In a folder of prose, a file may start with a heading that happens to be the field's name.
        Some(_) if is_table || (entry.named && has_field()) => Content::Records(file, Format::Csv),
        None if is_table && (entry.named || has_field()) => Content::DoubtfulText(file, TABLE_AS_TEXT),
        _ => Content::Text(file),
    })
}

/// A file that the user named is meant as data. One in a folder may be part of a project's source code.
fn identify_json(file: DataFile, is_named: bool, sources: &Sources) -> Result<Content> {
    let (shape, file) = json_probe::shape(file, sources.field())?;
    let may_be_json = may_be_json(file.extension());
    let is_meant_as_json = is_named && file.extension() == Some("json");
    let is_records = match shape {
        JsonShape::Other => false,
        // Reading it gives the error that says where it is broken.
        JsonShape::Broken => is_meant_as_json && sources.text_field.is_some(),
        _ if sources.text_field.is_some() => true,
        JsonShape::RecordsWithField => may_be_json,
        JsonShape::OtherRecords | JsonShape::Strings => may_be_json && is_named && !sources.raw,
        JsonShape::ObjectWithField => false,
    };
    Ok(match shape {
        _ if is_records => Content::Records(file, Format::Json),
        _ if sources.raw => Content::Text(file),
        JsonShape::RecordsWithField | JsonShape::OtherRecords => Content::DoubtfulText(file, RECORDS_AS_TEXT),
        JsonShape::Strings if may_be_json => Content::DoubtfulText(file, STRINGS_AS_TEXT),
        JsonShape::ObjectWithField if is_named => Content::DoubtfulText(file, RECORDS_AS_TEXT),
        JsonShape::Other | JsonShape::Broken if is_meant_as_json => Content::DoubtfulText(file, JSON_AS_TEXT),
        _ => Content::Text(file),
    })
}

/// Data sets often ship JSON lines as `.json`, and pipes and numbered shards have no telling name.
fn may_be_json(extension: Option<&str>) -> bool {
    extension.is_none_or(|extension| extension.starts_with("json") || extension.starts_with(|c: char| c.is_numeric()))
}

/// Text may have a stray NUL, but not among many control codes, or bytes that are not UTF-8.
fn is_binary(head: &[u8]) -> bool {
    let head = &head[..head.len().min(8192)];
    let controls = || head.iter().filter(|byte| matches!(byte, 0..=8 | 14..=26)).count();
    let is_utf8 = || std::str::from_utf8(head).err().is_none_or(|error| error.error_len().is_none());
    memchr::memchr(0, head).is_some() && (controls() > 1 + head.len() / 32 || !is_utf8())
}
