//! Gives each column of CSV the type that `datasets.load_dataset("csv")` does, since rewards are written against that.
//!
//! It differs where that would lose something: integers keep all their digits and stay integers beside an empty cell,
//! `007` stays a string, and so does `None` or `NA` in a column of text.

use super::Example;
use crate::records::{Json, quote};

/// What pandas takes for a missing value.
const MISSING: [&str; 12] = ["", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "None", "NULL", "null"];

#[derive(Clone, Copy, PartialEq)]
enum CellType {
    Missing,
    Bool,
    Integer,
    /// Digits that start with a zero, as a postcode or an id may.
    ZeroPadded,
    Float,
    Text,
}

/// Converts a column of the examples at `rows`, in which it holds strings.
pub(super) fn convert_column(examples: &mut [Example], rows: &[usize], name: &str) {
    let cells: Vec<_> = rows.iter().filter_map(|&row| Some((row, examples[row].column(name)?.text()?))).collect();
    let types: Vec<_> = cells.iter().map(|(_, cell)| cell_type(cell.trim())).collect();
    let count = |wanted: &[CellType]| types.iter().filter(|found| wanted.contains(found)).count();
    let filled = types.len() - count(&[CellType::Missing]);
    let numbers = count(&[CellType::Integer, CellType::Float]);
    let column_type = match filled {
        0 => CellType::Text,
        _ if count(&[CellType::Bool]) == filled => CellType::Bool,
        _ if count(&[CellType::Integer]) == filled => CellType::Integer,
        _ if numbers == filled => CellType::Float,
        _ => CellType::Text,
    };
    let is_nearly_numbers = 2 * (numbers + count(&[CellType::ZeroPadded])) > filled
        || cells.iter().all(|(_, cell)| is_digits_and_marks(cell));
    let warn = |index: usize, what: &str| {
        let (row, cell) = &cells[index];
        tracing::warn!("{}: {} in the column {} {what}", examples[*row].place, quote(cell), quote(name));
    };
    let first = |wanted: &[CellType]| types.iter().position(|found| wanted.contains(found));
    if is_nearly_numbers && let Some(odd) = first(&[CellType::Text, CellType::ZeroPadded]) {
        warn(odd, "is not a plain number, so rewards get that whole column as strings");
    }
    let mut floats = cells.iter().zip(&types).filter(|(_, found)| **found == CellType::Float);
    if column_type == CellType::Float
        && count(&[CellType::Integer]) > 0
        && floats.all(|((_, cell), _)| may_be_thousands(cell))
        && let Some(float) = first(&[CellType::Float])
    {
        warn(float, "is read as a fraction; if its point marks thousands, remove it");
    }
    for ((row, cell), found) in cells.into_iter().zip(types) {
        let value = match column_type {
            CellType::Text if cell.is_empty() => None,
            CellType::Text => continue,
            _ if found == CellType::Missing => None,
            CellType::Bool => Some(Json::of(&cell.trim().eq_ignore_ascii_case("true"))),
            CellType::Integer => integer(&cell),
            _ if found == CellType::Integer && cell.trim().len() > f64::DIGITS as usize => integer(&cell),
            _ => cell.trim().parse::<f64>().ok().map(|float| Json::of(&float).canonical()),
        };
        let columns = &mut examples[row].columns;
        let Some(index) = columns.iter().position(|(column, _)| **column == *name) else { continue };
        match value {
            Some(value) => columns[index].1 = value,
            None => {
                columns.remove(index);
            }
        }
    }
}

fn integer(cell: &str) -> Option<Json> {
    Json::parse(cell.trim().trim_start_matches('+').to_owned()).ok()
}

/// Such as `1,000` or `1,5`.
fn is_digits_and_marks(cell: &str) -> bool {
    cell.trim().trim_start_matches('-').chars().all(|c| c.is_numeric() || c == ',' || c == '.')
}

/// Such as `1.234`.
fn may_be_thousands(cell: &str) -> bool {
    let digits = cell.trim().trim_start_matches('-').split_once('.');
    digits.is_some_and(|(before, after)| (1..=3).contains(&before.len()) && before != "0" && after.len() == 3)
}

fn cell_type(cell: &str) -> CellType {
    let unsigned = cell.strip_prefix(['-', '+']).unwrap_or(cell);
    let is_digits = !unsigned.is_empty() && unsigned.bytes().all(|byte| byte.is_ascii_digit());
    match cell {
        _ if MISSING.contains(&cell) => CellType::Missing,
        "true" | "True" | "TRUE" | "false" | "False" | "FALSE" => CellType::Bool,
        _ if is_digits && unsigned.len() > 1 && unsigned.starts_with('0') => CellType::ZeroPadded,
        _ if is_digits => CellType::Integer,
        _ if cell.parse().is_ok_and(f64::is_finite) => CellType::Float,
        _ => CellType::Text,
    }
}
