//! The settings file: TOML whose keys are the names of flags.

use std::collections::BTreeSet;
use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::fleet::read_small_file;
use super::layers::{Setting, nearest};
use crate::failure::{Failure, Result};

/// The file's settings, each with its line. Their names must be among `known`.
pub fn read(path: &Path, known: &BTreeSet<String>) -> Result<Vec<Setting>> {
    let text = read_small_file(path)?;
    let line_ends: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
    let place = |at: usize| format!("{}:{}", path.display(), 1 + line_ends.partition_point(|&end| end < at));
    let table = DeTable::parse(&text).map_err(|error| {
        let place = place(error.span().map_or(0, |span| span.start));
        Failure::Usage(format!("{place}: bad TOML: {}; write lines such as `preset = \"tiny\"`", error.message()))
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut settings: Vec<Setting> = Vec::new();
    for (key, value) in entries {
        let source = place(key.span().start);
        let flag = key.get_ref().replace('_', "-");
        let refuse = |cause: String| Failure::Usage(format!("{source}: {cause}"));
        if !known.contains(&flag) {
            return Err(refuse(unknown(key.get_ref(), value.get_ref(), known)));
        }
        if settings.iter().any(|setting| setting.flag == flag) {
            return Err(refuse(format!("{flag} is set twice")));
        }
        let values = match value.get_ref() {
            DeValue::Array(items) => items.iter().map(|item| as_typed(item.get_ref())).collect(),
            one => as_typed(one).map(|value| vec![value]),
        };
        let values: Vec<String> = values.ok_or_else(|| refuse(format!("{flag} takes text, a number or a boolean")))?;
        settings.push(Setting { flag, values: values.into_iter().map(Into::into).collect(), source });
    }
    Ok(settings)
}

/// A value as it would be typed after its flag. No shell has seen it, so `~` is expanded here.
fn as_typed(value: &DeValue<'_>) -> Option<String> {
    Some(match value {
        DeValue::String(text) => match (text.strip_prefix("~/"), std::env::var("HOME")) {
            (Some(rest), Ok(home)) => format!("{home}/{rest}"),
            _ => text.to_string(),
        },
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string(),
        DeValue::Float(number) => number.as_str().to_owned(),
        DeValue::Boolean(value) => value.to_string(),
        DeValue::Datetime(_) | DeValue::Array(_) | DeValue::Table(_) => return None,
    })
}

fn unknown(key: &str, value: &DeValue<'_>, known: &BTreeSet<String>) -> String {
    let flag = key.to_lowercase().replace('_', "-");
    let advice = if known.contains(&format!("{flag}-file")) {
        format!("secrets stay out of this file: set BROOD_{}, or {flag}-file", flag.to_uppercase().replace('-', "_"))
    } else if value.is_table() {
        "settings go at the top of the file, under no [table]".to_owned()
    } else {
        nearest(&flag, known).map_or("--help lists the settings".to_owned(), |near| format!("did you mean {near}?"))
    };
    format!("unknown setting {key:?}; {advice}")
}
