//! Jinja as `transformers` sets it up in Python: MiniJinja, with Python's behaviour put in where the two differ.

mod arguments;
mod filters;
mod json;
mod methods;

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

/// A template comes with a download, so its work has a bound. Real ones spend a few hundred of this on a message.
const FUEL: u64 = 10_000_000;
const NAME: &str = "chat";

type Result<T> = std::result::Result<T, Error>;

/// A compiled template, or why it does not compile. That is told only to those who use it.
pub(super) struct Template(std::result::Result<Environment<'static>, String>);

impl Template {
    pub(super) fn new(source: &str) -> Self {
        Self(compile(source).map_err(|cause| cause.to_string()))
    }

    pub(super) fn render(&self, variables: Value) -> std::result::Result<String, String> {
        let text = self.0.as_ref()?.get_template(NAME).and_then(|template| template.render(variables));
        text.map_err(|cause| cause.to_string())
    }
}

fn compile(source: &str) -> Result<Environment<'static>> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(methods::call);
    jinja.add_function("raise_exception", |message: String| -> Result<String> { Err(invalid(message)) });
    jinja.add_function("strftime_now", strftime_now);
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", is_sequence);
    jinja.add_test("callable", is_callable);
    jinja.add_function("joiner", minijinja_contrib::globals::joiner);
    jinja.add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
    jinja.set_formatter(|output, state, value| match as_float(value) {
        Some(float) => Ok(output.write_str(&float_text(float))?),
        None => minijinja::escape_formatter(output, state, value),
    });
    filters::add_to(&mut jinja);
    jinja.add_template_owned(NAME, without_generation_tags(source))?;
    Ok(jinja)
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Spends fuel on work with so many bytes, at MiniJinja's own rate.
fn charge(state: &State, bytes: usize) -> Result<()> {
    state.consume_fuel(bytes as u64 / 64)
}

/// Whether it has a length and can be indexed.
fn is_sequence(value: &Value) -> bool {
    match value.kind() {
        ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined => true,
        ValueKind::Iterable => value.downcast_object_ref::<filters::Generator>().is_none(),
        _ => false,
    }
}

/// MiniJinja shows a macro as a map of these attributes.
fn is_callable(value: &Value) -> bool {
    let is_macro = ["arguments", "caller"].iter().all(|name| value.get_attr(name).is_ok_and(|it| !it.is_undefined()));
    is_macro || matches!(value.kind(), ValueKind::Plain | ValueKind::Undefined)
}

fn as_float(value: &Value) -> Option<f64> {
    minijinja::tests::is_float(value).then(|| value.clone().try_into().ok())?
}

/// Python's `repr`. Rust's `Debug` changes to an exponent at the same sizes, but writes it without sign or padding.
fn float_text(float: f64) -> String {
    let text = format!("{float:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// Python's `str`.
fn to_text(value: &Value) -> String {
    as_float(value).map_or_else(|| value.to_string(), float_text)
}

/// `{% generation %}` marks the assistant's words for training, and writes them as they are. Python also reads every
/// kind of line end in a template as a line feed.
fn without_generation_tags(template: &str) -> String {
    let replace_tag = |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' '])) {
        Some("generation") => piece.replacen("generation", "if true", 1),
        Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
        _ => piece.to_owned(),
    };
    template.replace("\r\n", "\n").replace('\r', "\n").split_inclusive("{%").map(replace_tag).collect()
}

fn strftime_now(format: &str) -> Result<String> {
    let mut text = String::new();
    write!(text, "{}", chrono::Utc::now().format(format))
        .map_err(|_| invalid(format!("bad time format {format:?}")))?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize)]
    struct Expected {
        variables: Value,
        texts: indexmap::IndexMap<String, String>,
    }

    #[test]
    fn templates_run_as_they_do_in_python() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/templates/expected.json");
        let Expected { variables, texts } = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let mut differences = String::new();
        for (template, text) in texts {
            let found = Template::new(&template).render(variables.clone());
            if found.as_ref() != Ok(&text) {
                writeln!(differences, "{template:?} gives {found:?}, not {text:?}").unwrap();
            }
        }
        assert!(differences.is_empty(), "{differences}");
    }

    #[test]
    fn a_failing_or_endless_template_is_an_error() {
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{{ b % 1 or '' }}{% endfor %}{% endfor %}";
        for (template, cause) in [
            ("{{ raise_exception('no system role') }}", "no system role"),
            ("{% if", "syntax"),
            ("{{ 'a' | urlize }}", "urlize"),
            (endless, "fuel"),
            ("{{ 'a'.center(10 ** 12) }}", "fuel"),
            ("{{ [[1]] | tojson(indent=10 ** 12) }}", "fuel"),
        ] {
            let error = Template::new(template).render(().into()).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
