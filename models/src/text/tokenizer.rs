//! A pretrained model's tokenizer, with its special tokens and its chat template.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::Message;
use super::assembly::{self, Assembled, TOKENIZER_FILE};
use super::chat::{ChatOptions, ChatTemplate, NO_TEMPLATE};
use super::detokenizer::Detokenizer;
use super::settings::TokenizerSettings;
use crate::error::{Error, Result};

/// A tokenizer needs about a hundred bytes of memory for each byte of text.
const MAX_TEXT_BYTES: usize = 16 << 20;
/// A text that may be too long is counted in pieces of this size.
const PIECE_BYTES: usize = 8 << 10;
/// The tokens that cutting a text may add, by breaking up a long token or a special token's name.
const TOKENS_FOR_A_CUT: usize = 128;

pub(super) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Such as `eos_token`, with the token's text.
    named_tokens: BTreeMap<String, String>,
    first_new_id: u32,
    /// The token that it puts before every text.
    added_bos: Option<u32>,
    chat_template: Option<ChatTemplate>,
    detokenizer: Detokenizer,
}

impl Tokenizer {
    /// `model` is the `config.json` of the model that it is for.
    pub(super) fn open(file: &Path, model: &Value) -> Result<Self> {
        if file.extension().is_some_and(|extension| extension == "model") {
            let fix = format!("give the {TOKENIZER_FILE} that `save_pretrained` in transformers makes of it");
            return Err(Error::file(file, format!("a SentencePiece file; {fix}")));
        }
        if !assembly::exists(file) {
            return Err(Error::file(file, "no such tokenizer"));
        }
        let settings = TokenizerSettings::read(file.parent().unwrap_or(file))?;
        let Assembled { tokenizer, named_tokens, first_new_id } = assembly::assemble(file, &settings, model)?;
        let probe = tokenizer.encode_fast("a", true).unwrap_or_default();
        let adds_bos = probe.get_special_tokens_mask().first() == Some(&1);
        Ok(Self {
            added_bos: probe.get_ids().first().copied().filter(|_| adds_bos),
            chat_template: settings.chat_template.as_deref().map(ChatTemplate::new),
            detokenizer: Detokenizer::new(tokenizer.get_decoder()),
            inner: tokenizer,
            named_tokens,
            first_new_id,
        })
    }

    /// With `add_special_tokens`, the tokenizer adds what it puts around every text, such as BOS. A text that spells
    /// out BOS does not get a second one.
    pub(super) fn tokenize(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        check_length(text.len())?;
        let tokens = self.inner.encode_fast(text, add_special_tokens);
        let tokens = tokens.map_err(|cause| Error::Input(format!("the text cannot be tokenized: {cause}")))?;
        let ids = tokens.get_ids();
        let has_two_bos = add_special_tokens && self.added_bos.is_some_and(|bos| ids.starts_with(&[bos, bos]));
        Ok(ids[usize::from(has_two_bos)..].into())
    }

    /// Whether a text surely has more than `limit` tokens. It reads only as much as it takes to know, and nothing of a
    /// text that is about as cheap to tokenize whole.
    pub(super) fn surely_exceeds(&self, mut text: &str, limit: usize) -> bool {
        if text.len() / 4 <= limit.saturating_add(PIECE_BYTES) {
            return false;
        }
        let mut count = 0;
        while count <= limit && !text.is_empty() {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            // A special token may swallow any number of spaces beside it.
            count += self.tokenize(piece.trim(), false).map_or(0, |ids| ids.len().saturating_sub(TOKENS_FOR_A_CUT));
            text = rest;
        }
        count > limit
    }

    /// The template writes BOS itself, where the model wants one.
    pub(super) fn render_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        check_length(messages.iter().map(|message| message.content.len() + message.extra.as_str().len()).sum())?;
        let template = self.chat_template.as_ref().ok_or_else(|| Error::Input(NO_TEMPLATE.into()))?;
        template.render(&self.named_tokens, messages, options)
    }

    pub(super) fn chat_template(&self) -> Option<&str> {
        self.chat_template.as_ref().map(ChatTemplate::source)
    }

    pub(super) fn named_token(&self, name: &str) -> Option<&str> {
        self.named_tokens.get(name).map(String::as_str)
    }

    pub(super) fn strips_first_space(&self) -> bool {
        self.detokenizer.strips_first_space()
    }

    pub(super) fn added_bos(&self) -> Option<u32> {
        self.added_bos
    }

    /// The id of `bos_token`, `eos_token` or the like, unless it is only a default that the vocabulary lacks.
    pub(super) fn named(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.named_tokens.get(name)?).filter(|&id| name != "bos_token" || id < self.first_new_id)
    }

    pub(super) fn special(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text).filter(|_| self.inner.get_added_vocabulary().is_special_token(text))
    }

    /// A model's vocabulary is often padded past the tokenizer's. Those ids have no bytes.
    pub(super) fn token_bytes(&self, id: u32, skip_special_tokens: bool) -> Vec<u8> {
        let added_vocabulary = self.inner.get_added_vocabulary();
        match added_vocabulary.get_added_tokens_decoder().get(&id) {
            Some(added) if !added_vocabulary.is_special_token(&added.content) => {
                self.detokenizer.bytes(added.content.clone(), true)
            }
            Some(_) if skip_special_tokens => Vec::new(),
            Some(special) => special.content.clone().into(),
            None => self.inner.id_to_token(id).map_or_else(Vec::new, |token| self.detokenizer.bytes(token, false)),
        }
    }
}

fn check_length(bytes: usize) -> Result<()> {
    match bytes {
        ..=MAX_TEXT_BYTES => Ok(()),
        _ => Err(Error::Input(format!("the prompt has {bytes} bytes, but at most {MAX_TEXT_BYTES} are allowed"))),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;

    fn open(base: &Value, files: &Value) -> Tokenizer {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: String| fs::write(folder.path().join(name), text).unwrap();
        for (name, content) in files.as_object().unwrap() {
            write(name, content.to_string());
        }
        if let Some(own) = files.get(TOKENIZER_FILE) {
            let mut whole = base.clone();
            whole["added_tokens"] = own["added_tokens"].clone();
            write(TOKENIZER_FILE, whole.to_string());
        } else {
            let merges = base["model"]["merges"].as_array().unwrap().iter();
            write("merges.txt", merges.map(|merge| format!("{}\r\n", merge.as_str().unwrap())).collect());
            write("vocab.json", base["model"]["vocab"].to_string());
        }
        Tokenizer::open(&folder.path().join(TOKENIZER_FILE), &files["config.json"]).unwrap()
    }

    fn expected() -> Value {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tokenizers/expected.json");
        serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
    }

    #[test]
    fn folders_give_the_ids_that_transformers_gives() {
        let expected = expected();
        for case in expected["cases"].as_array().unwrap() {
            let tokenizer = open(&expected["bases"][case["base"].as_str().unwrap()], &case["files"]);
            let texts = expected["texts"].as_array().unwrap().iter().map(|text| text.as_str().unwrap());
            let ids: Vec<_> = texts.map(|text| tokenizer.tokenize(text, true).unwrap()).collect();
            let chat = tokenizer.render_chat(&[Message::new("user", "ab")], &ChatOptions::default()).unwrap();
            let size = tokenizer.inner.get_vocab_size(true) as u32;
            let skipped: Vec<_> = (0..size).filter(|&id| tokenizer.token_bytes(id, true).is_empty()).collect();
            assert_eq!(
                json!([ids, tokenizer.tokenize(&chat, false).unwrap(), skipped, size]).to_string(),
                json!([case["ids"], case["chat"], case["skipped"], case["size"]]).to_string(),
                "{case}"
            );
            assert!(skipped.iter().all(|&id| tokenizer.token_bytes(id, false).starts_with(b"<")));
        }
    }

    #[test]
    fn only_a_text_with_too_many_tokens_is_said_to_exceed_a_limit() {
        let swallowing = json!({"0": {"content": "<unk>", "lstrip": true}});
        let files = json!({"tokenizer_config.json": {"added_tokens_decoder": swallowing}});
        let tokenizer = open(&expected()["bases"]["byte_level"], &files);
        assert!(tokenizer.surely_exceeds(&"é a".repeat(10 << 20), 1000));
        for text in [" ".repeat(50_000) + "<unk>", "<|endoftext|>".repeat(9000)] {
            assert!(!tokenizer.surely_exceeds(&text, tokenizer.tokenize(&text, false).unwrap().len()));
        }
    }
}
