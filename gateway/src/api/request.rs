//! Reads the body of a request to either endpoint.

use brood_proto::wire::{Chat, ChatMessage, GenerateRequest, Prompt, TokenIds, prompt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Endpoint;
use super::fields::Fields;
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

#[derive(Deserialize)]
#[serde(untagged)]
enum Stops {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

impl ApiRequest {
    pub fn read(body: &[u8], endpoint: Endpoint) -> Result<Self, ApiError> {
        let mut fields = Fields::of_body(body)?;
        for name in ["logprobs", "top_logprobs", "top_k", "stop", "stop_token_ids", "stream_options"] {
            fields.take_if(name, false);
        }
        let delivery = if fields.flag("stream")? { Delivery::Stream } else { Delivery::Whole };
        let mut request = GenerateRequest {
            model: fields.required("model", "the name of a served model")?,
            prompts: if endpoint == Endpoint::Chat { vec![chat(&mut fields)?] } else { prompts(&mut fields)? },
            top_logprobs: top_logprobs(&mut fields, endpoint)?,
            ..sampling(&mut fields)?
        };
        request.max_tokens = Some(max_tokens(&mut fields, &request, endpoint, delivery)?);
        let mut options = Fields::of(fields.take("stream_options").unwrap_or(json!({})), "stream_options")?;
        let include_usage = options.flag("include_usage")?;
        let return_token_ids = fields.flag("return_token_ids")?;
        options.finish(|name, _| matches!(name, "include_obfuscation" | "continuous_usage_stats"))?;
        fields.finish(|name, value| changes_nothing(name, value, request.choices_each()))?;
        Ok(Self { request, delivery, include_usage, return_token_ids })
    }
}

/// Many clients always send parameters that this server lacks, at the values that turn them off.
fn changes_nothing(name: &str, value: &Value, n: u32) -> bool {
    let is_off = [json!(false), json!(0), json!(""), json!([]), json!({})].contains(value);
    match name {
        "user" | "metadata" | "store" | "service_tier" | "safety_identifier" | "parallel_tool_calls" => true,
        "prompt_cache_key" | "prompt_cache_retention" => true,
        "frequency_penalty" | "presence_penalty" | "min_p" | "top_a" | "mirostat" | "min_tokens" => is_off,
        "echo" | "suffix" | "logit_bias" | "bad_words" | "tools" | "functions" | "top_logprobs" => is_off,
        "use_beam_search" | "include_stop_str_in_output" => is_off,
        "repetition_penalty" | "repeat_penalty" | "length_penalty" | "typical_p" => *value == 1,
        "best_of" => *value == n,
        "reasoning_effort" => *value == "none",
        "tool_choice" | "function_call" => is_off || *value == "none" || *value == "auto",
        "response_format" => is_off || *value == json!({ "type": "text" }),
        "modalities" => *value == json!(["text"]),
        _ => false,
    }
}

fn sampling(fields: &mut Fields) -> Result<GenerateRequest, ApiError> {
    let seed = match fields.optional("seed", "a whole number of 64 bits, in plain digits if it is above 1e15")? {
        Some(Seed::Unsigned(seed)) => Some(seed),
        Some(Seed::Signed(seed)) => Some(seed.cast_unsigned()),
        None => None,
    };
    let stop = match fields.optional("stop", "a string or a list of strings")? {
        Some(Stops::One(stop)) if stop.is_empty() => Vec::new(),
        Some(Stops::One(stop)) => vec![stop],
        Some(Stops::Many(stops)) => stops,
        None => Vec::new(),
    };
    let top_k = match fields.optional("top_k", "a whole number")?.unwrap_or(0i64) {
        -1 => 0,
        top_k => top_k.try_into().map_err(|_| fields.wrong("top_k", "must be a number of tokens, or 0 for all"))?,
    };
    Ok(GenerateRequest {
        n: fields.count("n")?,
        temperature: fields.optional("temperature", "a number")?,
        top_p: fields.optional("top_p", "a number")?,
        stop_ids: fields.optional("stop_token_ids", "a list of token ids")?.unwrap_or_default(),
        ignore_eos: fields.flag("ignore_eos")?,
        top_k,
        seed,
        stop,
        ..GenerateRequest::default()
    })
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

fn chat(fields: &mut Fields) -> Result<Prompt, ApiError> {
    let given: Vec<Value> = fields.required("messages", "a list of messages")?;
    let read = |(index, value)| message(Fields::of(value, &format!("messages[{index}]"))?);
    let messages = given.into_iter().enumerate().map(read).collect::<Result<_, _>>()?;
    Ok(prompt::Kind::Chat(Chat { messages }).into())
}

fn message(mut fields: Fields) -> Result<ChatMessage, ApiError> {
    const ROLES: &str = "system, developer, user or assistant";
    let role = match &*fields.required::<String>("role", ROLES)? {
        "developer" => "system".to_owned(),
        role @ ("system" | "user" | "assistant") => role.to_owned(),
        _ => return Err(fields.wrong("role", format!("must be {ROLES}"))),
    };
    let content = fields.take("content");
    let path = fields.path("content");
    fields.finish(|name, value| name == "name" || *value == json!([]))?;
    let read = |(index, part)| text_of(Fields::of(part, &format!("{path}[{index}]"))?);
    let content = match content {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => parts.into_iter().enumerate().map(read).collect::<Result<_, _>>()?,
        _ => return Err(ApiError::invalid_parameter(&path, "must be a string or a list of parts")),
    };
    Ok(ChatMessage { role, content })
}

fn text_of(mut part: Fields) -> Result<String, ApiError> {
    match &*part.required::<String>("type", "\"text\"")? {
        "text" => part.required("text", "a string"),
        other => Err(part.wrong("type", format!("is {other:.40}, but only text is supported"))),
    }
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
            "frequency_penalty": 0, "presence_penalty": 0.0, "logit_bias": {}, "best_of": 1, "echo": false, "tools": [],
            "tool_choice": "none", "response_format": { "type": "text" }, "user": "u", "stop": null, "top_k": -1,
        });
        let otherwise = json!({
            "logprobs": false, "top_logprobs": 0, "logit_bias": [], "best_of": 1.0, "tools": false, "stop": "",
            "response_format": {}, "stream_options": false, "repetition_penalty": 1.0, "reasoning_effort": "none",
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
            (json!({ "frequency_penalty": 0.5 }), "frequency_penalty"),
            (json!({ "logit_bias": { "5": 100 } }), "logit_bias"),
            (json!({ "tools": [{}] }), "tools"),
            (json!({ "response_format": { "type": "json_object" } }), "response_format"),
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
            (said(json!({ "role": "tool", "content": "a" })), "messages[1].role"),
            (said(json!({ "role": "assistant", "tool_calls": [{}] })), "messages[1].tool_calls"),
            (said(json!({ "role": "user", "content": [{ "type": "image_url" }] })), "messages[1].content[0].type"),
        ];
        for (more, name) in cases {
            let error = read(Endpoint::Chat, more).unwrap_err();
            assert_eq!((error.kind, error.parameter.as_deref()), (ErrorKind::Invalid, Some(name)));
            assert!(error.message.starts_with(name));
        }
    }

    #[test]
    fn deep_nesting_is_refused() {
        assert_eq!(ApiRequest::read(&[b'['; 100_000], Endpoint::Chat).unwrap_err().kind, ErrorKind::Invalid);
    }
}
