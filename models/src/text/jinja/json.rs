//! The `tojson` filter of `transformers`, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{State, Value};

use super::arguments::bind;
use super::filters::indentation;
use super::{Result, as_float, charge, float_text, invalid};

const MAX_DEPTH: usize = 200;

pub(super) fn to_json(state: &State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(arguments, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.0.map(|indent| indentation(state, &indent)).transpose()?;
    let [item_separator, key_separator] = match separators.0 {
        Some(pair) => [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()],
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let mut writer = Writer {
        state,
        json: String::new(),
        ensure_ascii: ensure_ascii.is_true(),
        sort_keys: sort_keys.is_true(),
        indent,
        item_separator,
        key_separator,
    };
    writer.value(value, 0)?;
    Ok(writer.json.into())
}

struct Writer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    json: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        match value.kind() {
            _ if depth > MAX_DEPTH => Err(invalid("the value is nested too deeply for tojson")),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => self.container(['[', ']'], value.try_iter()?, depth, Self::value),
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.container(['{', '}'], keys.into_iter(), depth, |writer, key, depth| {
                    writer.string(&key.as_str().map_or_else(|| scalar(key), |key| Ok(key.into()))?)?;
                    charge(writer.state, writer.key_separator.len())?;
                    writer.json += &writer.key_separator;
                    writer.value(&value.get_item(key)?, depth)
                })
            }
            _ => {
                self.json += &scalar(value)?;
                Ok(())
            }
        }
    }

    fn container(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write_item: impl Fn(&mut Self, &Value, usize) -> Result<()>,
    ) -> Result<()> {
        self.json.push(open);
        let mut is_empty = true;
        for item in items {
            self.state.consume_fuel(1)?;
            if !std::mem::take(&mut is_empty) {
                charge(self.state, self.item_separator.len())?;
                self.json += &self.item_separator;
            }
            self.new_line(depth + 1)?;
            write_item(self, &item, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth)?;
        }
        self.json.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Result<()> {
        if let Some(indent) = &self.indent {
            charge(self.state, indent.len() * depth)?;
            self.json.push('\n');
            self.json += &indent.repeat(depth);
        }
        Ok(())
    }

    fn string(&mut self, text: &str) -> Result<()> {
        charge(self.state, text.len())?;
        for character in serde_json::Value::from(text).to_string().chars() {
            if character < '\x7f' || !self.ensure_ascii {
                self.json.push(character);
                continue;
            }
            for code_unit in character.encode_utf16(&mut [0; 2]) {
                write!(self.json, "\\u{code_unit:04x}")?;
            }
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String> {
    Ok(match (value.kind(), as_float(value)) {
        (_, Some(float)) => float_text(float).replace("nan", "NaN").replace("inf", "Infinity"),
        (ValueKind::Number, _) => value.to_string(),
        (ValueKind::Bool, _) => value.is_true().to_string(),
        (ValueKind::None, _) => "null".into(),
        (kind, _) => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
    })
}
