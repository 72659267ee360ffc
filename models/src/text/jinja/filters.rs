//! Jinja's filters, where MiniJinja lacks them, takes their options otherwise, or gives another result.

use std::sync::Arc;

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Rest, ValueOrKwargs};
use minijinja::{Environment, State, Value, filters};

use super::arguments::{bind, bind_all};
use super::methods::{pad, split_lines, strip};
use super::{Result, charge, invalid, json, to_text};

type Filter = fn(&State, &Value, &[Value]) -> Result<Value>;

pub(super) fn add_to(jinja: &mut Environment<'static>) {
    add_own(jinja);
    add_with_positional_options(jinja);
    add_with_named_options(jinja);
    add_generators(jinja);
    jinja.add_filter("striptags", minijinja_contrib::filters::striptags);
    jinja.add_filter("filesizeformat", minijinja_contrib::filters::filesizeformat);
}

fn add_own(jinja: &mut Environment<'static>) {
    let own: [(&str, Filter); 10] = [
        ("tojson", json::to_json),
        ("trim", trim),
        ("replace", replace),
        ("indent", indent),
        ("center", center),
        ("wordcount", count_words),
        ("string", |_, value, _| Ok(if value.as_str().is_some() { value.clone() } else { to_text(value).into() })),
        ("e", escape),
        ("escape", escape),
        ("forceescape", |state, value, _| escape(state, &to_text(value).into(), &[])),
    ];
    for (name, filter) in own {
        jinja.add_filter(name, move |state: &State, value: &Value, arguments: Rest<ValueOrKwargs>| {
            filter(state, value, &arguments.into_values())
        });
    }
}

/// MiniJinja takes these filters' options by position alone. Each is listed with Jinja's default.
fn add_with_positional_options(jinja: &mut Environment<'static>) {
    let none = || Value::from(());
    let default = vec![("default_value", "".into()), ("boolean", false.into())];
    for (name, filter, parameters) in [
        ("default", Value::from_function(filters::default), default.clone()),
        ("d", Value::from_function(filters::default), default),
        ("batch", Value::from_function(filters::batch), vec![("linecount", none()), ("fill_with", none())]),
        ("slice", Value::from_function(filters::slice), vec![("slices", none()), ("fill_with", none())]),
        ("int", Value::from_function(filters::int), vec![("default", 0.into()), ("base", 10.into())]),
        ("float", Value::from_function(filters::float), vec![("default", 0.0.into())]),
    ] {
        jinja.add_filter(name, move |state: &mut State, value: Value, arguments: Rest<ValueOrKwargs>| {
            let names: Vec<_> = parameters.iter().map(|(name, _)| *name).collect();
            let bound = bind_all(&arguments.into_values(), &names)?.into_iter().zip(&parameters);
            let options = bound.map(|(argument, (_, default))| argument.unwrap_or_else(|| default.clone()));
            // Python reads a number with spaces around it.
            let number = value.as_str().filter(|_| matches!(name, "int" | "float")).map(|text| text.trim().into());
            filter.call(state, &[number.unwrap_or(value)].into_iter().chain(options).collect::<Vec<_>>())
        });
    }
}

/// MiniJinja takes these filters' options by name alone.
fn add_with_named_options(jinja: &mut Environment<'static>) {
    let comparison: &[&str] = &["case_sensitive", "attribute"];
    let truncate = minijinja_contrib::filters::truncate;
    for (name, filter, names) in [
        ("sort", Value::from_function(filters::sort), &["reverse", "case_sensitive", "attribute"][..]),
        ("dictsort", Value::from_function(filters::dictsort), &["case_sensitive", "by", "reverse"]),
        ("unique", Value::from_function(filters::unique), comparison),
        ("min", Value::from_function(filters::min), comparison),
        ("max", Value::from_function(filters::max), comparison),
        ("groupby", Value::from_function(filters::groupby), &["attribute", "default", "case_sensitive"]),
        ("truncate", Value::from_function(truncate), &["length", "killwords", "end", "leeway"]),
    ] {
        jinja.add_filter(name, move |state: &mut State, value: Value, arguments: Rest<ValueOrKwargs>| {
            state.consume_fuel(value.len().filter(|_| value.as_str().is_none()).unwrap_or(0) as u64)?;
            let bound = names.iter().zip(bind_all(&arguments.into_values(), names)?);
            let options: Kwargs = bound.filter_map(|(name, argument)| Some((*name, argument?))).collect();
            filter.call(state, &[value, options.into()])
        });
    }
}

/// What Python's lazy filters give. Unlike a list, it is true even when it is empty, and is no `sequence`.
#[derive(Debug)]
pub(super) struct Generator(Vec<Value>);

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.clone())
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

fn add_generators(jinja: &mut Environment<'static>) {
    for (name, filter) in [
        ("select", Value::from_function(filters::select)),
        ("reject", Value::from_function(filters::reject)),
        ("selectattr", Value::from_function(filters::selectattr)),
        ("rejectattr", Value::from_function(filters::rejectattr)),
        ("map", Value::from_function(filters::map)),
    ] {
        jinja.add_filter(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| -> Result<Value> {
            let items = filter.call(state, &arguments.into_values())?;
            Ok(Value::from_object(Generator(items.try_iter()?.collect())))
        });
    }
}

fn trim(state: &State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [characters] = bind(arguments, ["chars"])?;
    let text = to_text(value);
    charge(state, text.len())?;
    Ok(strip(&text, "strip", characters.optional_text()?).into())
}

fn replace(state: &State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [old, new, count] = bind(arguments, ["old", "new", "count"])?;
    let [text, old, new] = [value, old.value()?, new.value()?].map(to_text);
    let count = count.integer_or(-1)?.try_into().unwrap_or(usize::MAX);
    charge(state, text.len() + text.matches(&old).take(count).count() * new.len())?;
    Ok(text.replacen(&old, &new, count).into())
}

/// A string, or a number of spaces.
pub(super) fn indentation(state: &State, width: &Value) -> Result<String> {
    if let Some(text) = width.as_str() {
        return Ok(text.into());
    }
    pad(state, "", "ljust", i64::try_from(width.clone())?.try_into().unwrap_or(0), " ")
}

fn indent(state: &State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [width, indents_first, indents_blank] = bind(arguments, ["width", "first", "blank"])?;
    let prefix = indentation(state, &width.0.unwrap_or(4.into()))?;
    let text = format!("{}\n", value.as_str().ok_or_else(|| invalid("indent expects a string"))?);
    let mut lines = Vec::new();
    for line in split_lines(&text, false) {
        charge(state, prefix.len() + line.len())?;
        let is_indented =
            if lines.is_empty() { indents_first.is_true() } else { indents_blank.is_true() || !line.is_empty() };
        lines.push(if is_indented { format!("{prefix}{line}") } else { line.into() });
    }
    Ok(lines.join("\n").into())
}

fn center(state: &State, value: &Value, arguments: &[Value]) -> Result<Value> {
    let [width] = bind(arguments, ["width"])?;
    pad(state, &to_text(value), "center", width.size_or(80)?, " ").map(Value::from)
}

fn count_words(_: &State, value: &Value, _: &[Value]) -> Result<Value> {
    let is_separator = |character: char| !character.is_alphanumeric() && character != '_';
    Ok(to_text(value).split(is_separator).filter(|word| !word.is_empty()).count().into())
}

fn escape(state: &State, value: &Value, _: &[Value]) -> Result<Value> {
    if value.is_safe() {
        return Ok(value.clone());
    }
    let mut text = to_text(value);
    for (character, entity) in [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")] {
        charge(state, text.len())?;
        text = text.replace(character, entity);
    }
    Ok(Value::from_safe_string(text))
}
