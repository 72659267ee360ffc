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
        token_logprobs: Vec<f64>,
        top_logprobs: Vec<Table<'a>>,
        text_offset: Vec<usize>,
    },
    Chat {
        content: Vec<Entry<'a>>,
        refusal: (),
    },
}

/// The log-probabilities of a place's likeliest tokens and of its own, by their spelling.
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
        let likeliest = likeliest.iter().map(|it| (spelling(it.id, &it.bytes), it.logprob));
        let all: Vec<_> = likeliest.chain([(spelling(*id, bytes), *logprob)]).collect();
        let first = all.iter().enumerate().filter(|(index, (name, _))| all[..*index].iter().all(|it| it.0 != *name));
        serializer.collect_map(first.map(|(_, (name, logprob))| (name, logprob)))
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
    /// `offset` counts the characters that the choice's earlier tokens spell, and moves past these.
    pub fn new(endpoint: Endpoint, tokens: &'a [Token], offset: &mut usize) -> Self {
        let advance = |token: &Token| {
            let characters = token.bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
            std::mem::replace(offset, *offset + characters)
        };
        match endpoint {
            Endpoint::Chat => Self::Chat { content: tokens.iter().map(Entry::of).collect(), refusal: () },
            Endpoint::Completions => Self::Completion {
                tokens: tokens.iter().map(|token| spelling(token.id, &token.bytes)).collect(),
                token_logprobs: tokens.iter().map(|token| token.logprob).collect(),
                top_logprobs: tokens.iter().map(Table).collect(),
                text_offset: tokens.iter().map(advance).collect(),
            },
        }
    }
}
