//! Log-probabilities, in the shape that each endpoint gives them.

use std::borrow::Cow;

use brood_proto::wire::Token;
use serde::{Serialize, Serializer};

use super::Endpoint;

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Logprobs<'a> {
    Completion {
        tokens: Vec<Cow<'a, str>>,
        token_logprobs: Vec<Option<f64>>,
        top_logprobs: Vec<Option<Table<'a>>>,
        text_offset: Vec<usize>,
    },
    Chat {
        content: Vec<Entry<'a>>,
        refusal: (),
    },
}

/// The log-probabilities of the top tokens at one position and of the chosen one, by their spelling.
pub(super) struct Table<'a>(&'a Token);

#[derive(Serialize)]
pub(super) struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: f64,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

/// Part of a character is written as OpenAI writes it. A token that spells nothing goes by its id.
fn spelling(id: u32, bytes: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(bytes) {
        Ok("") => format!("token_id:{id}").into(),
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}")).into(),
    }
}

impl Serialize for Table<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Token { id, logprob, bytes, likeliest, .. } = self.0;
        let top = likeliest.iter().map(|candidate| (spelling(candidate.id, &candidate.bytes), candidate.logprob));
        // A JSON object takes each spelling once, and the chosen token is often among the top ones.
        let mut unique: Vec<(Cow<'_, str>, f64)> = Vec::new();
        for (name, logprob) in top.chain([(spelling(*id, bytes), *logprob)]) {
            if unique.iter().all(|(seen, _)| *seen != name) {
                unique.push((name, logprob));
            }
        }
        serializer.collect_map(unique)
    }
}

impl<'a> Entry<'a> {
    fn new(id: u32, logprob: f64, bytes: &'a [u8]) -> Self {
        Self { token: spelling(id, bytes), logprob, bytes, top_logprobs: None }
    }

    fn of(token: &'a Token) -> Self {
        let likeliest = token.likeliest.iter().map(|it| Self::new(it.id, it.logprob, &it.bytes));
        Self { top_logprobs: Some(likeliest.collect()), ..Self::new(token.id, token.logprob, &token.bytes) }
    }
}

impl<'a> Logprobs<'a> {
    /// `offset` counts the characters that the choice's earlier tokens spell, and moves past these. With
    /// `starts_prompt`, the first token is a prompt's first, which has no log-probability.
    pub fn new(endpoint: Endpoint, tokens: &'a [Token], starts_prompt: bool, offset: &mut usize) -> Self {
        let scored = || tokens.iter().enumerate().map(|(index, token)| (index > 0 || !starts_prompt).then_some(token));
        let advance = |token: &Token| {
            let characters = token.bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
            std::mem::replace(offset, *offset + characters)
        };
        match endpoint {
            Endpoint::Chat => Self::Chat { content: tokens.iter().map(Entry::of).collect(), refusal: () },
            Endpoint::Completions => Self::Completion {
                tokens: tokens.iter().map(|token| spelling(token.id, &token.bytes)).collect(),
                token_logprobs: scored().map(|token| Some(token?.logprob)).collect(),
                top_logprobs: scored().map(|token| token.map(Table)).collect(),
                text_offset: tokens.iter().map(advance).collect(),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use brood_proto::wire::Candidate;
    use serde_json::json;

    use super::*;

    #[test]
    fn each_endpoint_has_openais_keys() {
        let top = |id, text: &'static str| Candidate { id, logprob: -1.0, bytes: text.into() };
        let likeliest = vec![top(1, "a"), top(2, "b")];
        let tokens = [Token { id: 2, logprob: -1.0, bytes: "b".into(), likeliest, ..Token::default() }];
        let written = |endpoint| serde_json::to_string(&Logprobs::new(endpoint, &tokens, false, &mut 3)).unwrap();
        let completion = r#"{"tokens":["b"],"token_logprobs":[-1.0],"top_logprobs":[{"a":-1.0,"b":-1.0}],"#;
        assert_eq!(written(Endpoint::Completions), format!(r#"{completion}"text_offset":[3]}}"#));
        let chat: serde_json::Value = serde_json::from_str(&written(Endpoint::Chat)).unwrap();
        assert_eq!(chat.get("refusal"), Some(&json!(null)));
        assert_eq!(chat["content"][0]["top_logprobs"][0], json!({ "token": "a", "logprob": -1.0, "bytes": [97] }));
    }
}
