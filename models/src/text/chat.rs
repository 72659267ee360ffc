//! Runs a model's chat template, in the dialect of Jinja that `transformers` gives it.

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, ErrorKind, Value};

use super::Message;
use crate::error::{Error, Result};

pub(super) const NO_TEMPLATE: &str = "the model has no chat template; give it a plain prompt, or use an instruct model";

/// A template comes with a download, so its work has a bound. Real ones spend a few hundred of this on a message.
const FUEL: u64 = 10_000_000;

type Rendered<T> = std::result::Result<T, minijinja::Error>;

/// The conversation's text, up to where the assistant's next turn begins.
pub(super) fn render(template: &str, tokens: &BTreeMap<String, String>, messages: &[Message]) -> Result<String> {
    if messages.is_empty() {
        return Err(Error::Input("a chat needs at least one message".into()));
    }
    let turn = |message: &Message| Value::from_pairs([("role", &message.role), ("content", &message.content)]);
    let tokens = tokens.iter().map(|(name, token)| (name.as_str(), Value::from(token)));
    let variables = tokens.chain([
        ("messages", Value::from(messages.iter().map(turn).collect::<Vec<_>>())),
        ("add_generation_prompt", true.into()),
        ("tools", ().into()),
        ("documents", ().into()),
    ]);
    let text = environment().and_then(|jinja| jinja.render_str(&unmarked(template), Value::from_pairs(variables)));
    text.map_err(|cause| Error::Input(format!("the model's chat template failed: {cause}")))
}

fn environment() -> Rendered<Environment<'static>> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| -> Rendered<String> { Err(invalid(message)) });
    jinja.add_function("strftime_now", strftime_now);
    jinja.add_filter("tojson", to_json);
    Ok(jinja)
}

fn invalid(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}

/// `{% generation %}` marks the assistant's words for training, and writes them as they are. Python also reads every
/// kind of line end in a template as a line feed.
fn unmarked(template: &str) -> String {
    let unmark = |piece: &str| match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' '])) {
        Some("generation") => piece.replacen("generation", "if true", 1),
        Some("endgeneration") => piece.replacen("endgeneration", "endif", 1),
        _ => piece.to_owned(),
    };
    template.replace("\r\n", "\n").split_inclusive("{%").map(unmark).collect()
}

fn strftime_now(format: &str) -> Rendered<String> {
    let mut text = String::new();
    write!(text, "{}", chrono::Utc::now().format(format))
        .map_err(|_| invalid(format!("bad time format {format:?}")))?;
    Ok(text)
}

/// Jinja's own filter also escapes the characters of HTML, which models never saw escaped.
fn to_json(value: &Value, options: Kwargs) -> Rendered<String> {
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(invalid("tojson(ensure_ascii=true) is not supported".into()));
    }
    let escapes = [(r"\u003c", "<"), (r"\u003e", ">"), (r"\u0026", "&"), (r"\u0027", "'")];
    let plain = |part: &str| escapes.iter().fold(part.to_owned(), |part, (escape, text)| part.replace(escape, text));
    let json = minijinja::filters::tojson(value, None, options)?.to_string();
    Ok(json.split(r"\\").map(plain).collect::<Vec<_>>().join(r"\\"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(template: &str, content: &str) -> Result<String> {
        render(template, &[("bos_token".into(), "<s>".into())].into(), &[Message::new("user", content)])
    }

    #[test]
    fn templates_run_as_they_do_in_python() {
        let content = " a</think>\n<é> \\u003c ";
        let cases = [
            ("{{ bos_token }}{{ eos_token }}{{ messages[-1].role.upper() }}\n", "<s>USER"),
            ("{{ messages[0]['content'].split('</think>')[-1].lstrip('\\n').rstrip() }}", r"<é> \u003c"),
            (
                "{% for m in messages[::-1] %}\r\n  {% if m.get('role').startswith('u') %}\nx{% endif %}\n{% endfor %}",
                "x",
            ),
            (
                "{% set n = namespace(v=0) %}{% for i in range(9) %}{% set n.v = i %}{% break %}{% endfor %}{{ n.v }}",
                "0",
            ),
            (
                "{%- generation -%} generation {%- endgeneration %}{% if add_generation_prompt %}!{% endif %}",
                "generation!",
            ),
            ("{{ messages | tojson }}", r#"[{"role": "user", "content": " a</think>\n<é> \\u003c "}]"#),
            ("{% if tools is none and not documents %}{{ strftime_now('%Y') | length }}{% endif %}", "4"),
        ];
        for (template, text) in cases {
            assert_eq!(rendered(template, content).as_deref(), Ok(text), "{template}");
        }
    }

    #[test]
    fn a_message_is_never_run_as_a_template() {
        assert_eq!(rendered("{{ messages[0].content }}", "{{ 1 + 1 }} <b>").unwrap(), "{{ 1 + 1 }} <b>");
    }

    #[test]
    fn a_failing_or_endless_template_is_an_error() {
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{{ b % 1 or '' }}{% endfor %}{% endfor %}";
        let cases =
            [("{{ raise_exception('no system role') }}", "no system role"), ("{% if", "syntax"), (endless, "fuel")];
        for (template, cause) in cases {
            let error = rendered(template, "").unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
