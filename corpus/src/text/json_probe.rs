//! Tells JSON that holds documents from other JSON, such as a project's settings, which is text.

use std::fmt;

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};

use super::field;
use crate::error::Result;
use crate::files::DataFile;
use crate::records::{Body, JsonRecords, Kind, Wanted, first_value};

#[derive(Clone, Copy)]
pub(super) enum JsonShape {
    /// Several objects, or an array of them, and the first has the text field.
    RecordsWithField,
    /// The same without that field.
    OtherRecords,
    /// An array of strings.
    Strings,
    /// A single object with the text field, which may be a record or a setting.
    ObjectWithField,
    /// Other JSON, or text that only starts like it.
    Other,
    /// Not even its first value is JSON.
    Broken,
}

/// Reads the first two records, however long they are, and gives the file back unread.
pub(super) fn shape(file: DataFile, text_field: &str) -> Result<(JsonShape, DataFile)> {
    let path = file.path.clone();
    file.look_ahead(|stream| {
        let mut records = JsonRecords::new(path, stream, Wanted::any_of(&[text_field]));
        let first = match records.next() {
            Some(Ok(first)) => first,
            Some(Err(_)) => return JsonShape::Broken,
            None => return JsonShape::Other,
        };
        let second = records.next();
        let has_more_objects = matches!(&second, Some(Ok(record)) if matches!(record.body, Body::Fields(_)));
        match &first.body {
            Body::Fields(fields) => match (field::is_among(fields, text_field), records.in_array || has_more_objects) {
                (true, true) => JsonShape::RecordsWithField,
                (false, true) => JsonShape::OtherRecords,
                (true, false) => JsonShape::ObjectWithField,
                (false, false) => JsonShape::Other,
            },
            Body::Bare(value) if value.kind() == Kind::String && !matches!(second, Some(Err(_))) => JsonShape::Strings,
            Body::Bare(_) => JsonShape::Other,
        }
    })
}

/// Whether the first line names the text field, even if it is broken or longer than `head`, or is a whole object with
/// another one after it. This is all that [`super::ReaderVersion::V1`] knows, so it must not change.
pub(super) fn starts_as_json_lines(head: &[u8], text_field: &str) -> bool {
    let mut lines = head.trim_ascii_start().split(|byte| b"\r\n".contains(byte));
    let first_line = lines.next().unwrap_or_default();
    if !first_line.starts_with(b"{") {
        return false;
    }
    let mut search = KeySearch { key: text_field, found: false };
    let is_whole = serde_json::Deserializer::from_slice(&first_value(first_line)).deserialize_map(&mut search).is_ok();
    let second_line = lines.find(|line| !line.trim_ascii().is_empty());
    search.found || (is_whole && second_line.is_some_and(|line| line.starts_with(b"{")))
}

struct KeySearch<'a> {
    key: &'a str,
    found: bool,
}

impl<'de> Visitor<'de> for &mut KeySearch<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            self.found |= key == self.key;
            map.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}
