//! Reads JSON as Python's `json` module writes it, which is more than the standard allows.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// How `transformers` itself spells a float that JSON lacks, as in `{"__float__": "NaN"}`.
const FLOAT_TAG: &str = "__float__";

/// `NaN` and the infinities become tagged objects, which no setting mistakes for a number or for a null. An integer
/// too large for a float is infinite, and half of a surrogate pair becomes U+FFFD.
pub(crate) fn parse<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&standardized(text)))
}

/// Whether it is Python's `float("inf")`.
pub(crate) fn is_infinity(value: &Value) -> bool {
    value[FLOAT_TAG] == "Infinity"
}

fn standardized(mut rest: &str) -> String {
    let mut json = String::with_capacity(rest.len());
    while let Some(first) = rest.chars().next() {
        if first == '"' {
            rest = copy_string(rest, &mut json);
            continue;
        }
        let is_in_word = |character: char| character.is_ascii_alphanumeric() || "+-.".contains(character);
        let len = rest.find(|character| !is_in_word(character)).unwrap_or(rest.len()).max(first.len_utf8());
        let (word, after) = rest.split_at(len);
        match word.parse::<f64>() {
            Ok(number) if number.is_nan() => json += &format!(r#"{{"{FLOAT_TAG}": "NaN"}}"#),
            Ok(f64::INFINITY) => json += &format!(r#"{{"{FLOAT_TAG}": "Infinity"}}"#),
            Ok(f64::NEG_INFINITY) => json += &format!(r#"{{"{FLOAT_TAG}": "-Infinity"}}"#),
            _ => json += word,
        }
        rest = after;
    }
    json
}

/// Copies the string that `text` starts with, and gives what follows it.
fn copy_string<'a>(text: &'a str, json: &mut String) -> &'a str {
    let code_unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    json.push('"');
    let mut rest = &text[1..];
    while let Some(first) = rest.chars().next() {
        let len = match code_unit(rest) {
            Some(0xd800..=0xdbff) if matches!(code_unit(&rest[6..]), Some(0xdc00..=0xdfff)) => 12,
            Some(0xd800..=0xdfff) => {
                *json += "\\ufffd";
                rest = &rest[6..];
                continue;
            }
            _ if first == '\\' => rest.chars().take(2).map(char::len_utf8).sum(),
            _ => first.len_utf8(),
        };
        *json += &rest[..len];
        rest = &rest[len..];
        if first == '"' {
            break;
        }
    }
    rest
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn all_that_python_writes_is_read() {
        let text = format!(
            r#"{{"a": [NaN, -Infinity, 1e-05], "NaN": "\"NaN\\", "b": "\ud83d\ude00\ud83d é\\ud83d", "c": 1{}}}"#,
            "0".repeat(400)
        );
        let value: Value = parse(&text).unwrap();
        assert_eq!(value["a"], json!([{"__float__": "NaN"}, {"__float__": "-Infinity"}, 1e-5]));
        assert_eq!([&value["NaN"], &value["b"]], ["\"NaN\\", "😀\u{fffd} é\\ud83d"]);
        assert!(is_infinity(&value["c"]));
        for end in (0..text.len()).filter(|&end| text.is_char_boundary(end)) {
            assert!(parse::<Value>(&text[..end]).is_err());
        }
    }
}
