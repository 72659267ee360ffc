//! The methods of Python's `str`, `list` and `dict` that MiniJinja lacks, or has in a simpler form.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{State, Value};

use super::arguments::{Argument, bind};
use super::{Result, charge, invalid};

pub(super) fn call(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value> {
    if let Some(text) = value.as_str() {
        charge(state, text.len())?;
        if let Some(result) = string_method(state, text, method, arguments)? {
            return Ok(result);
        }
    }
    match (value.kind(), method) {
        (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, "copy") => Ok(value.clone()),
        (ValueKind::Seq | ValueKind::Iterable, "index") => {
            let [wanted] = bind(arguments, ["value"])?;
            let wanted = wanted.0.unwrap_or_else(|| ().into());
            let index = value.try_iter()?.position(|item| item == wanted);
            index.map(Value::from).ok_or_else(|| invalid("the value is not in the list"))
        }
        // A slice or a sum of lists is lazy in MiniJinja.
        (ValueKind::Iterable, _) => call(state, &value.try_iter()?.collect(), method, arguments),
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

fn string_method(state: &State, text: &str, method: &str, arguments: &[Value]) -> Result<Option<Value>> {
    let consists_of = |test: fn(char) -> bool| !text.is_empty() && text.chars().all(test);
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => {
            let [characters] = bind(arguments, ["chars"])?;
            strip(text, method, characters.optional_text()?).into()
        }
        "split" | "rsplit" => {
            let [separator, max_splits] = bind(arguments, ["sep", "maxsplit"])?;
            let max_splits = max_splits.integer_or(-1)?.try_into().unwrap_or(usize::MAX);
            split(text, separator.optional_text()?, max_splits, method == "rsplit")?.into_iter().collect()
        }
        "splitlines" => {
            let [keep_ends] = bind(arguments, ["keepends"])?;
            split_lines(text, keep_ends.is_true()).into_iter().collect()
        }
        "partition" | "rpartition" => {
            let [separator] = bind(arguments, ["sep"])?;
            Tuple::from(partition(text, separator.text()?, method == "rpartition").map(Value::from)).into()
        }
        "removeprefix" => text.strip_prefix(bind(arguments, ["prefix"])?[0].text()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(bind(arguments, ["suffix"])?[0].text()?).unwrap_or(text).into(),
        "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith" => {
            search(text, method, bind(arguments, ["sub", "start", "end"])?)?
        }
        "center" | "ljust" | "rjust" | "zfill" => {
            let [width, fill] = bind(arguments, ["width", "fillchar"])?;
            pad(state, text, method, width.size_or(0)?, fill.optional_text()?.unwrap_or(" "))?.into()
        }
        "expandtabs" => expand_tabs(state, text, bind(arguments, ["tabsize"])?[0].size_or(8)?)?.into(),
        "title" => title(text).into(),
        "istitle" => (text.chars().any(is_cased) && title(text) == text).into(),
        "swapcase" => text.chars().map(|letter| with_case(letter, letter.is_lowercase())).collect::<String>().into(),
        "casefold" => text.to_uppercase().chars().flat_map(char::to_lowercase).collect::<String>().into(),
        "isspace" => consists_of(is_space).into(),
        "isdigit" | "isdecimal" => consists_of(|digit| digit.is_numeric() && !is_fraction_or_roman(digit)).into(),
        _ => return Ok(None),
    }))
}

/// Python also counts the four separators of ASCII.
fn is_space(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\x1c'..='\x1f')
}

fn is_fraction_or_roman(character: char) -> bool {
    matches!(character, '¼'..='¾' | '⅐'..='↉')
}

fn is_cased(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase()
}

fn with_case(character: char, upper: bool) -> String {
    if upper { character.to_uppercase().collect() } else { character.to_lowercase().collect() }
}

fn title(text: &str) -> String {
    let mut starts_word = true;
    let next = |character| with_case(character, std::mem::replace(&mut starts_word, !is_cased(character)));
    text.chars().map(next).collect()
}

pub(super) fn strip<'a>(text: &'a str, method: &str, characters: Option<&str>) -> &'a str {
    let is_stripped = |character| characters.map_or(is_space(character), |all| all.contains(character));
    match method {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    }
}

fn split<'a>(text: &'a str, separator: Option<&str>, max_splits: usize, from_end: bool) -> Result<Vec<&'a str>> {
    let max_parts = max_splits.saturating_add(1);
    let mut parts = match separator {
        Some("") => return Err(invalid("empty separator")),
        Some(separator) if from_end => text.rsplitn(max_parts, separator).collect(),
        Some(separator) => text.splitn(max_parts, separator).collect(),
        None => split_at_spaces(text, max_splits, from_end),
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts)
}

/// The words in the order in which they are found.
fn split_at_spaces(mut rest: &str, max_splits: usize, from_end: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = strip(rest, if from_end { "rstrip" } else { "lstrip" }, None);
        let next = if from_end {
            rest.rsplit_once(is_space).map(|(before, word)| (word, before))
        } else {
            rest.split_once(is_space)
        };
        let Some((word, others)) = next.filter(|_| words.len() < max_splits) else {
            words.extend(Some(rest).filter(|rest| !rest.is_empty()));
            return words;
        };
        words.push(word);
        rest = others;
    }
}

pub(super) fn split_lines(mut rest: &str, keep_ends: bool) -> Vec<&str> {
    let is_break = |character| matches!(character, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !rest.is_empty() {
        let end = rest.find(is_break).unwrap_or(rest.len());
        let next = if rest[end..].starts_with("\r\n") { end + 2 } else { rest.ceil_char_boundary(end + 1) };
        lines.push(&rest[..if keep_ends { next } else { end }]);
        rest = &rest[next..];
    }
    lines
}

fn partition<'a>(text: &'a str, separator: &'a str, from_end: bool) -> [&'a str; 3] {
    match if from_end { text.rsplit_once(separator) } else { text.split_once(separator) } {
        Some((before, after)) => [before, separator, after],
        None if from_end => ["", "", text],
        None => [text, "", ""],
    }
}

/// The methods that look within `text[start:end]`, whose bounds count characters.
fn search(text: &str, method: &str, [wanted, start, end]: [Argument; 3]) -> Result<Value> {
    let len = text.chars().count() as i64;
    let index = |bound: i64| if bound < 0 { (bound + len).max(0) } else { bound.min(len) } as usize;
    let start = index(start.integer_or(0)?);
    let within: String = text.chars().take(index(end.integer_or(len)?)).skip(start).collect();
    if let "startswith" | "endswith" = method {
        let wanted = wanted.value()?;
        let affixes: Vec<_> =
            if wanted.as_str().is_some() { vec![wanted.clone()] } else { wanted.try_iter()?.collect() };
        let has = |affix| if method == "startswith" { within.starts_with(affix) } else { within.ends_with(affix) };
        return Ok(affixes.iter().filter_map(Value::as_str).any(has).into());
    }
    let found = match method {
        "count" => return Ok(within.matches(wanted.text()?).count().into()),
        "find" | "index" => within.find(wanted.text()?),
        _ => within.rfind(wanted.text()?),
    };
    match found {
        Some(byte) => Ok((start + within[..byte].chars().count()).into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("substring not found")),
    }
}

pub(super) fn pad(state: &State, text: &str, method: &str, width: usize, fill: &str) -> Result<String> {
    let missing = width.saturating_sub(text.chars().count());
    charge(state, missing.saturating_mul(fill.len().max(1)))?;
    let left = match method {
        "zfill" => {
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            return Ok(format!("{sign}{}{digits}", "0".repeat(missing)));
        }
        "ljust" => 0,
        "rjust" => missing,
        _ => missing / 2 + (missing & width & 1),
    };
    Ok(format!("{}{text}{}", fill.repeat(left), fill.repeat(missing - left)))
}

fn expand_tabs(state: &State, text: &str, tab_size: usize) -> Result<String> {
    charge(state, text.matches('\t').count().saturating_mul(tab_size))?;
    let mut expanded = String::new();
    let mut column = 0;
    for character in text.chars() {
        if character == '\t' {
            let spaces = if tab_size == 0 { 0 } else { tab_size - column % tab_size };
            expanded += &" ".repeat(spaces);
            column += spaces;
        } else {
            expanded.push(character);
            column = if matches!(character, '\n' | '\r') { 0 } else { column + 1 };
        }
    }
    Ok(expanded)
}
