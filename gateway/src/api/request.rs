//! Reads the body of a request to either endpoint.

use brood_proto::wire::{GenerateRequest, Prompt, TokenIds, prompt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::fields::{Fields, is_off};
use super::{Endpoint, chat, sampling};
use crate::error::ApiError;
use crate::limits::{MAX_UNSTREAMED_TOKENS, check_top_logprobs};
use crate::router::Delivery;

/// The defaults of `max_tokens`. The first is OpenAI's. A chat goes on until the model or its context ends it.
const COMPLETION_TOKENS: u32 = 16;
const CHAT_TOKENS: u32 = 32_768;

#[derive(Debug)]
pub(super) struct ApiRequest {
    pub request: GenerateRequest,
    pub delivery: Delivery,
    /// A stream ends with a chunk that counts its tokens.
    pub include_usage: bool,
    pub return_token_ids: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Ids(Vec<u32>),
    ManyIds(Vec<Vec<u32>>),
}

impl ApiRequest {
    pub fn read(body: &[u8], endpoint: Endpoint) -> Result<Self, ApiError> {
        let mut fields = Fields::of_body(body)?;
        for name in ["logprobs", "top_logprobs", "top_k", "stop", "stop_token_ids", "stream_options"] {
            fields.take_if(name, false);
        }
        fields.take_if_off("echo");
        let delivery = if fields.flag("stream")? { Delivery::Stream } else { Delivery::Whole };
        let mut request = GenerateRequest {
            model: fields.required("model", "the name of a served model")?,
            prompts: if endpoint == Endpoint::Chat { vec![chat::read(&mut fields)?] } else { prompts(&mut fields)? },
            top_logprobs: top_logprobs(&mut fields, endpoint)?,
            echo: endpoint == Endpoint::Completions && fields.flag("echo")?,
            ..sampling::read(&mut fields)?
        };
        request.max_tokens = Some(max_tokens(&mut fields, &request, endpoint, delivery)?);
        let mut options = Fields::of(fields.take("stream_options").unwrap_or(json!({})), "stream_options")?;
        let include_usage = options.flag("include_usage")?;
        let return_token_ids = fields.flag("return_token_ids")?;
        options.finish(|name, _| matches!(name, "include_obfuscation" | "continuous_usage_stats"))?;
        refuse_tools(&mut fields)?;
        fields.finish(|name, value| changes_nothing(name, value, endpoint, request.choices_each()))?;
        Ok(Self { request, delivery, include_usage, return_token_ids })
    }
}

/// Tools that the model is told not to call are left out of the prompt, and so cannot change the result.
fn refuse_tools(fields: &mut Fields) -> Result<(), ApiError> {
    for (tools, choice) in [("tools", "tool_choice"), ("functions", "function_call")] {
        fields.take_if_off(tools);
        fields.take_if_off(choice);
        let has_tools = fields.take(tools).is_some();
        let culprit = match fields.take(choice) {
            Some(value) if value == "none" => continue,
            Some(value) if value != "auto" => choice,
            _ if has_tools => tools,
            _ => continue,
        };
        let advice = format!("leave {tools} out, or set {choice} to \"none\"");
        return Err(fields.wrong(culprit, format!("is not supported, since the model cannot call tools; {advice}")));
    }
    Ok(())
}

/// Many clients always send parameters that this server lacks, at the values that turn them off.
fn changes_nothing(name: &str, value: &Value, endpoint: Endpoint, n: u32) -> bool {
    match name {
        "user" | "metadata" | "store" | "service_tier" | "safety_identifier" | "parallel_tool_calls" => true,
        "prompt_cache_key" | "prompt_cache_retention" | "prediction" | "request_id" | "priority" => true,
        // These belong to beam search.
        "length_penalty" | "early_stopping" => true,
        "top_a" | "mirostat" | "suffix" | "bad_words" | "top_logprobs" | "use_beam_search" => is_off(value),
        "include_stop_str_in_output" | "return_tokens_as_token_ids" | "documents" => is_off(value),
        "chat_template_kwargs" | "continue_final_message" => is_off(value),
        "repeat_penalty" | "typical_p" | "tfs_z" | "num_beams" => *value == 1,
        "best_of" => *value == n || *value == 1,
        "add_special_tokens" => *value == (endpoint == Endpoint::Completions),
        "spaces_between_special_tokens" | "do_sample" => *value == true,
        "reasoning_effort" => *value == "none",
        "verbosity" => *value == "medium",
        "modalities" => *value == json!(["text"]),
        _ => false,
    }
}

fn max_tokens(
    fields: &mut Fields,
    request: &GenerateRequest,
    endpoint: Endpoint,
    delivery: Delivery,
) -> Result<u32, ApiError> {
    let logprobs_per_position = request.choices().saturating_mul(1 + request.top_logprobs() as usize).max(1);
    let limit = if delivery == Delivery::Whole {
        (MAX_UNSTREAMED_TOKENS as usize / logprobs_per_position).max(1) as u32
    } else {
        u32::MAX
    };
    let newer = fields.count("max_completion_tokens")?.map(|asked| ("max_completion_tokens", asked));
    let older = fields.count("max_tokens")?.map(|asked| ("max_tokens", asked));
    match newer.or(older) {
        Some((name, asked)) if asked > limit => {
            Err(fields.wrong(name, format!("may be {limit} at most for these choices, unless the answer is streamed")))
        }
        Some((_, asked)) => Ok(asked),
        None => Ok(limit.min(if endpoint == Endpoint::Chat { CHAT_TOKENS } else { COMPLETION_TOKENS })),
    }
}

fn top_logprobs(fields: &mut Fields, endpoint: Endpoint) -> Result<Option<u32>, ApiError> {
    let (name, count) = match endpoint {
        Endpoint::Completions if fields.take_if("logprobs", true) => ("logprobs", Some(0)),
        Endpoint::Completions => ("logprobs", fields.count("logprobs")?),
        Endpoint::Chat => {
            match (!fields.take_if("logprobs", 0) && fields.flag("logprobs")?, fields.count("top_logprobs")?) {
                (false, Some(1..)) => return Err(fields.wrong("top_logprobs", "needs logprobs to be true")),
                (wanted, count) => ("top_logprobs", wanted.then_some(count.unwrap_or(0))),
            }
        }
    };
    check_top_logprobs(name, count.unwrap_or(0)).map(|()| count)
}

fn prompts(fields: &mut Fields) -> Result<Vec<Prompt>, ApiError> {
    let tokens = |ids| prompt::Kind::Tokens(TokenIds { ids });
    let kinds = match fields.required("prompt", "a string, a list of token ids, or a list of either")? {
        Prompts::Text(text) => vec![prompt::Kind::Text(text)],
        Prompts::Texts(texts) => texts.into_iter().map(prompt::Kind::Text).collect(),
        Prompts::Ids(ids) => vec![tokens(ids)],
        Prompts::ManyIds(many) => many.into_iter().map(tokens).collect(),
    };
    Ok(kinds.into_iter().map(Prompt::from).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    fn read(endpoint: Endpoint, more: Value) -> Result<ApiRequest, ApiError> {
        let mut body = match endpoint {
            Endpoint::Completions => json!({ "model": "m", "prompt": "a" }),
            Endpoint::Chat => json!({ "model": "m", "messages": [{ "role": "user", "content": "a" }] }),
        };
        more.as_object().unwrap().iter().for_each(|(name, value)| body[name] = value.clone());
        ApiRequest::read(body.to_string().as_bytes(), endpoint)
    }

    #[test]
    fn parameters_that_are_turned_off_change_nothing() {
        let off = json!({
            "frequency_penalty": 0, "presence_penalty": 0.0, "logit_bias": {}, "best_of": 1, "echo": false, "tools": [{}],
            "tool_choice": "none", "response_format": { "type": "text" }, "user": "u", "stop": null, "top_k": -1,
        });
        let otherwise = json!({
            "logprobs": false, "top_logprobs": 0, "logit_bias": [], "best_of": 1.0, "tools": false, "stop": "",
            "response_format": {}, "stream_options": false, "repetition_penalty": 1.0, "chat_template_kwargs": {},
            "functions": [{ "name": "f" }], "function_call": "none", "skip_special_tokens": true, "min_p": 0,
        });
        for endpoint in [Endpoint::Completions, Endpoint::Chat] {
            for off in [&off, &otherwise] {
                assert_eq!(read(endpoint, off.clone()).unwrap().request, read(endpoint, json!({})).unwrap().request);
            }
        }
    }

    #[test]
    fn logprobs_may_be_a_flag_or_a_count() {
        let asked =
            |endpoint, value: Value| read(endpoint, json!({ "logprobs": value })).map(|it| it.request.top_logprobs);
        assert_eq!(asked(Endpoint::Completions, json!(true)).unwrap(), Some(0));
        assert_eq!(asked(Endpoint::Completions, json!(0)).unwrap(), Some(0));
        assert_eq!(asked(Endpoint::Chat, json!(0)).unwrap(), None);
        assert!(read(Endpoint::Completions, json!({ "top_logprobs": 2 })).is_err());
    }

    #[test]
    fn a_byte_order_mark_and_whole_floats_change_nothing() {
        let plain = r#"{"model": "m", "prompt": [[5#, 6#]], "max_tokens": 3#, "max_completion_tokens": 4#, "seed": -1#,
            "n": 2#, "best_of": 2#, "top_k": 7#, "logprobs": 1#, "stop_token_ids": [9#], "temperature": 1#}"#;
        let request = |body: String| ApiRequest::read(body.as_bytes(), Endpoint::Completions).unwrap().request;
        let expected = request(plain.replace('#', ""));
        for body in
            [plain.replace('#', ".0"), plain.replace('#', "0e-1"), format!("\u{feff}{}", plain.replace('#', ""))]
        {
            assert_eq!(request(body), expected);
        }
    }

    #[test]
    fn a_refusal_names_its_parameter() {
        let said = |message: Value| json!({ "messages": [{ "role": "user", "content": "a" }, message] });
        let cases = [
            (json!({ "frequency_penalty": "0.5" }), "frequency_penalty"),
            (json!({ "logit_bias": { "a": 100 } }), "logit_bias"),
            (json!({ "tool_choice": "required" }), "tool_choice"),
            (json!({ "echo": true }), "echo"),
            (json!({ "reasoning_effort": "off" }), "reasoning_effort"),
            (json!({ "chat_template_kwargs": [1] }), "chat_template_kwargs"),
            (json!({ "tools": [{}] }), "tools"),
            (json!({ "response_format": { "type": "json_schema" } }), "response_format.json_schema"),
            (json!({ "temprature": 0 }), "temprature"),
            (json!({ "model": null }), "model"),
            (json!({ "n": 1.5 }), "n"),
            (json!({ "max_tokens": 3.5 }), "max_tokens"),
            (json!({ "max_tokens": 1e10 }), "max_tokens"),
            (json!({ "seed": 1e17 }), "seed"),
            (json!({ "stop_token_ids": [1.5] }), "stop_token_ids"),
            (json!({ "stream": "true" }), "stream"),
            (json!({ "stop": [1] }), "stop"),
            (json!({ "max_tokens": -1 }), "max_tokens"),
            (json!({ "max_completion_tokens": 200_000, "n": 2 }), "max_completion_tokens"),
            (json!({ "top_logprobs": 2 }), "top_logprobs"),
            (json!({ "logprobs": true, "top_logprobs": 21 }), "top_logprobs"),
            (json!({ "stream_options": { "usage": true } }), "stream_options.usage"),
            (said(json!("a")), "messages[1]"),
            (said(json!({ "role": "robot", "content": "a" })), "messages[1].role"),
            (said(json!({ "role": "assistant", "audio": { "id": "a" } })), "messages[1].audio"),
            (said(json!({ "role": "user", "content": [{ "type": "image_url" }] })), "messages[1].content[0].type"),
        ];
        for (more, name) in cases {
            let error = read(Endpoint::Chat, more).unwrap_err();
            assert_eq!((error.kind, error.parameter.as_deref()), (ErrorKind::Invalid, Some(name)));
            assert!(error.message.starts_with(name));
        }
    }

    #[test]
    fn history_reaches_the_template_in_the_form_that_it_expects() {
        let call = json!({ "id": "c", "function": { "name": "f", "arguments": r#"{"z": 1, "a": 2}"# } });
        let messages = json!([
            { "role": "assistant", "content": null, "tool_calls": [call], "annotations": [], "audio": null },
            { "role": "tool", "content": "3", "tool_call_id": "c" },
            { "role": "assistant", "content": [{ "type": "refusal", "refusal": "No" }], "reasoning": "hm" },
        ]);
        let request = read(Endpoint::Chat, json!({ "messages": messages })).unwrap().request;
        let Some(prompt::Kind::Chat(chat)) = &request.prompts[0].kind else { panic!("no chat") };
        let found: Vec<_> = chat.messages.iter().map(|message| [&message.content, &message.extra]).collect();
        let expected = [
            ["", r#"{"tool_calls":[{"id":"c","function":{"name":"f","arguments":{"z":1,"a":2}}}]}"#],
            ["3", r#"{"tool_call_id":"c"}"#],
            ["No", r#"{"reasoning":"hm","reasoning_content":"hm"}"#],
        ];
        assert_eq!(found, expected);
    }

    #[test]
    fn deep_nesting_is_refused() {
        assert_eq!(ApiRequest::read(&[b'['; 100_000], Endpoint::Chat).unwrap_err().kind, ErrorKind::Invalid);
    }
}
