//! Lays a conversation out with a model's chat template, as `apply_chat_template` does in `transformers`.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use minijinja::Value;

use super::jinja::Template;
use super::{JsonObject, Message};
use crate::error::{Error, Result};

pub(super) const NO_TEMPLATE: &str = "the model has no chat template; give it a plain prompt, or use an instruct model";

/// Put after the final message, to find where its text ends in the template's output.
const END_MARKER: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

/// How to lay a conversation out. By default the model writes the assistant's next turn.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChatOptions {
    /// Variables for the template, such as `enable_thinking`.
    pub template_kwargs: JsonObject,
    /// The variable of that name. It also sets `enable_thinking`, to false for `none`. `template_kwargs` wins.
    pub reasoning_effort: Option<String>,
    /// Where the prompt ends.
    pub end: ChatEnd,
}

/// Where a conversation's prompt ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChatEnd {
    /// Where the assistant's next turn begins: `add_generation_prompt`.
    #[default]
    GenerationPrompt,
    /// After the final message, which is closed.
    AfterFinalMessage,
    /// Within the final message, right after its text: `continue_final_message`.
    WithinFinalMessage,
}

pub(super) struct ChatTemplate {
    source: String,
    template: Template,
}

impl ChatTemplate {
    pub(super) fn new(source: &str) -> Self {
        Self { source: source.into(), template: Template::new(source) }
    }

    pub(super) fn source(&self) -> &str {
        &self.source
    }

    /// Whether it has a variable that `reasoning_effort` sets.
    fn has_thinking_switch(&self) -> bool {
        self.source.contains("enable_thinking") || self.source.contains("reasoning_effort")
    }

    /// `special_tokens` are such as `eos_token`, each with its text.
    pub(super) fn render(
        &self,
        special_tokens: &BTreeMap<String, String>,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<String> {
        let Some(last) = messages.last() else { return Err(Error::Input("a chat needs at least one message".into())) };
        let mut turns: Vec<_> = messages.iter().map(|message| turn(message, "")).collect();
        if options.end == ChatEnd::WithinFinalMessage {
            turns[messages.len() - 1] = turn(last, END_MARKER);
        }
        let mut variables = variables(special_tokens, options)?;
        variables.insert("messages".into(), turns.into());
        let text = self.template.render(Value::from_pairs(variables));
        let text = text.map_err(|cause| Error::Input(format!("the model's chat template failed: {cause}")))?;
        if options.end == ChatEnd::WithinFinalMessage {
            return up_to_marker(&text, &last.content).map(String::from);
        }
        let wants_no_thinking = options.reasoning_effort.as_deref() == Some("none");
        if wants_no_thinking && !self.has_thinking_switch() && text.trim_end().ends_with("<think>") {
            let problem = "reasoning_effort is \"none\", but the model's chat template cannot turn thinking off";
            return Err(Error::Input(problem.into()));
        }
        Ok(text)
    }
}

fn turn(message: &Message, suffix: &str) -> Value {
    let mut fields = IndexMap::<String, Value>::new();
    fields.insert("role".into(), message.role.as_str().into());
    fields.insert("content".into(), format!("{}{suffix}", message.content).into());
    for (name, value) in message.extra.entries() {
        fields.entry(name).or_insert(value);
    }
    Value::from_pairs(fields)
}

fn variables(special_tokens: &BTreeMap<String, String>, options: &ChatOptions) -> Result<IndexMap<String, Value>> {
    let mut variables: IndexMap<String, Value> =
        special_tokens.iter().map(|(name, token)| (name.clone(), token.into())).collect();
    variables.insert("add_generation_prompt".into(), (options.end == ChatEnd::GenerationPrompt).into());
    variables.insert("tools".into(), ().into());
    variables.insert("documents".into(), ().into());
    if let Some(effort) = &options.reasoning_effort {
        variables.insert("reasoning_effort".into(), effort.into());
        variables.insert("enable_thinking".into(), (effort != "none").into());
    }
    for (name, value) in options.template_kwargs.entries() {
        if ["messages", "chat_template", "continue_final_message"].contains(&name.as_str()) {
            return Err(Error::Input(format!("chat_template_kwargs cannot set {name}")));
        }
        variables.insert(name, value);
    }
    Ok(variables)
}

/// A template that trims messages takes the marker's space, and would have trimmed the message's end too.
fn up_to_marker<'a>(text: &'a str, content: &str) -> Result<&'a str> {
    let Some(end) = text.rfind(END_MARKER.trim_end()).filter(|_| text.contains(content.trim())) else {
        let problem = "continue_final_message is set, but the chat template leaves out some of the final message";
        return Err(Error::Input(problem.into()));
    };
    Ok(if text[end..].starts_with(END_MARKER) { &text[..end] } else { text[..end].trim_end() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(template: &str, message: Message, options: &ChatOptions) -> Result<String> {
        ChatTemplate::new(template).render(&[("bos_token".into(), "<s>".into())].into(), &[message], options)
    }

    #[test]
    fn a_message_is_never_run_as_a_template() {
        let message = Message::new("user", "{{ 1 + 1 }} <b>");
        let text = rendered("{{ bos_token }}{{ eos_token }}{{ messages[0].content }}", message, &Default::default());
        assert_eq!(text.unwrap(), "<s>{{ 1 + 1 }} <b>");
    }

    #[test]
    fn extra_fields_reach_the_template_in_their_order() {
        let extra = r#"{"role": "other", "tool_calls": [{"z": 1.5, "a": null}]}"#.parse().unwrap();
        let text = rendered("{{ messages[0] | tojson }}", Message::with_extra("x", "y", extra), &Default::default());
        assert_eq!(text.unwrap(), r#"{"role": "x", "content": "y", "tool_calls": [{"z": 1.5, "a": null}]}"#);
    }

    #[test]
    fn the_prompt_ends_where_it_is_asked_to() {
        let ended = |filter: &str, end| {
            let template = format!("[{{{{ messages[0].content {filter} }}}}]{{{{ 'A' if add_generation_prompt }}}}");
            rendered(&template, Message::new("assistant", "so "), &ChatOptions { end, ..Default::default() })
        };
        assert_eq!(ended("", ChatEnd::GenerationPrompt).unwrap(), "[so ]A");
        assert_eq!(ended("", ChatEnd::AfterFinalMessage).unwrap(), "[so ]");
        assert_eq!(ended("", ChatEnd::WithinFinalMessage).unwrap(), "[so ");
        assert_eq!(ended("| trim", ChatEnd::WithinFinalMessage).unwrap(), "[so");
        assert!(ended("| first", ChatEnd::WithinFinalMessage).unwrap_err().to_string().contains("leaves out"));
    }

    #[test]
    fn reasoning_effort_is_obeyed_or_refused() {
        let with = |template: &str, effort: &str, kwargs: &str| {
            let template_kwargs = kwargs.parse().unwrap();
            let options = ChatOptions { template_kwargs, reasoning_effort: Some(effort.into()), ..Default::default() };
            rendered(template, Message::new("user", ""), &options).unwrap_or_else(|error| error.to_string())
        };
        let switch = "{{ enable_thinking }} {{ reasoning_effort }}";
        assert_eq!(with(switch, "none", ""), "False none");
        assert_eq!(with(switch, "low", "{}"), "True low");
        assert_eq!(with(switch, "low", r#"{"enable_thinking": false}"#), "False low");
        assert_eq!(with("plain", "none", ""), "plain");
        assert!(with("<think>\n", "none", "").contains("cannot turn thinking off"));
        assert!(with(switch, "low", r#"{"messages": []}"#).contains("cannot set messages"));
    }
}
