//! The bodies of `/tokenize`, `/detokenize` and `/tokenizer_info`, as vLLM has them.

use brood_proto::wire::{DetokenizeRequest, TokenizeRequest, lookup, lookup_result, prompt};
use serde_json::{Value, json};

use super::chat;
use super::fields::Fields;
use crate::error::ApiError;

fn model(fields: &mut Fields) -> Result<String, ApiError> {
    Ok(fields.optional("model", "the name of a served model")?.unwrap_or_default())
}

pub(super) fn read_tokenize(body: &[u8]) -> Result<lookup::Kind, ApiError> {
    let mut fields = Fields::of_body(body)?;
    let prompt = match fields.optional("prompt", "a string")? {
        Some(text) => prompt::Kind::Text(text).into(),
        None if fields.has("messages") => chat::read(&mut fields)?,
        None => return Err(fields.wrong("prompt", "is missing; give a string, or messages")),
    };
    let request = TokenizeRequest {
        model: model(&mut fields)?,
        prompt: Some(prompt),
        add_special_tokens: fields.optional("add_special_tokens", "true or false")?,
    };
    fields.take_if_off("return_token_strs");
    fields.take_if_off("tools");
    fields.finish(|_, _| false)?;
    Ok(lookup::Kind::Tokenize(request))
}

pub(super) fn read_detokenize(body: &[u8]) -> Result<lookup::Kind, ApiError> {
    let mut fields = Fields::of_body(body)?;
    let request = DetokenizeRequest {
        model: model(&mut fields)?,
        ids: fields.required("tokens", "a list of token ids")?,
        skip_special_tokens: fields.flag("skip_special_tokens")?,
    };
    fields.finish(|_, _| false)?;
    Ok(lookup::Kind::Detokenize(request))
}

pub(super) fn write(result: lookup_result::Kind) -> Value {
    match result {
        lookup_result::Kind::Tokens(tokens) => {
            json!({ "count": tokens.ids.len(), "max_model_len": tokens.context, "tokens": tokens.ids })
        }
        lookup_result::Kind::Text(text) => json!({ "prompt": text.text }),
        lookup_result::Kind::Info(info) => json!({
            "bos_token": info.bos_token,
            "eos_token": info.eos_token,
            "pad_token": info.pad_token,
            "chat_template": info.chat_template,
        }),
    }
}
