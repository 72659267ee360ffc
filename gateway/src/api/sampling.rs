//! Reads the parameters that say how tokens are chosen, and when to stop.

use std::collections::BTreeMap;

use brood_proto::wire::GenerateRequest;
use serde::Deserialize;
use serde_json::{Value, json};

use super::fields::Fields;
use crate::error::ApiError;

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

/// A request that has only these parameters.
pub(super) fn read(fields: &mut Fields) -> Result<GenerateRequest, ApiError> {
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
    for name in ["presence_penalty", "frequency_penalty", "min_p", "min_tokens", "logit_bias", "response_format"] {
        fields.take_if_off(name);
    }
    fields.take_if("repetition_penalty", 1);
    fields.take_if("skip_special_tokens", true);
    Ok(GenerateRequest {
        n: fields.count("n")?,
        temperature: fields.optional("temperature", "a number")?,
        top_p: fields.optional("top_p", "a number")?,
        stop_ids: fields.optional("stop_token_ids", "a list of token ids")?.unwrap_or_default(),
        ignore_eos: fields.flag("ignore_eos")?,
        presence_penalty: fields.optional("presence_penalty", "a number")?.unwrap_or(0.0),
        frequency_penalty: fields.optional("frequency_penalty", "a number")?.unwrap_or(0.0),
        repetition_penalty: fields.optional("repetition_penalty", "a number")?,
        min_p: fields.optional("min_p", "a number")?.unwrap_or(0.0),
        min_tokens: fields.count("min_tokens")?.unwrap_or(0),
        logit_bias: logit_bias(fields)?,
        json_schema: json_schema(fields)?.map(|schema| schema.to_string()),
        skip_special_tokens: fields.optional("skip_special_tokens", "true or false")?,
        top_k,
        seed,
        stop,
        ..GenerateRequest::default()
    })
}

fn logit_bias(fields: &mut Fields) -> Result<BTreeMap<u32, f64>, ApiError> {
    Ok(fields.optional("logit_bias", r#"an object of token ids and numbers, such as {"5": -100}"#)?.unwrap_or_default())
}

/// The schema that `response_format` asks for, if any.
fn json_schema(fields: &mut Fields) -> Result<Option<Value>, ApiError> {
    const TYPES: &str = "text, json_object or json_schema";
    let Some(format) = fields.take("response_format") else { return Ok(None) };
    let mut format = Fields::of(format, "response_format")?;
    let schema = match &*format.required::<String>("type", TYPES)? {
        "text" => None,
        "json_object" => Some(format.take("schema").unwrap_or(json!({ "type": "object" }))),
        "json_schema" => {
            let described = format.required("json_schema", "an object with a schema")?;
            let mut described = Fields::of(described, "response_format.json_schema")?;
            let schema = described.required("schema", "a JSON schema")?;
            described.finish(|name, _| matches!(name, "name" | "description" | "strict"))?;
            Some(schema)
        }
        _ => return Err(format.wrong("type", format!("must be {TYPES}"))),
    };
    format.finish(|_, _| false)?;
    Ok(schema)
}
