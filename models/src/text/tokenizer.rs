//! A `tokenizer.json`, with the settings that lie beside it.

use std::path::Path;

use tokenizers::pre_tokenizers::metaspace::Metaspace;
use tokenizers::{ModelWrapper, NormalizerWrapper};

use super::settings::TokenizerSettings;
use super::spelling::Spelling;
use super::{Message, chat};
use crate::error::{Error, Result};
use crate::files::{MAX_TOKENIZER_BYTES, is_present, read_text};

pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";

/// A tokenizer needs about a hundred bytes of memory for each byte of text.
const LONGEST_TEXT: usize = 16 << 20;

pub(super) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    settings: TokenizerSettings,
    spelling: Spelling,
}

impl Tokenizer {
    /// `model_type` is that of the model that it is for.
    pub(super) fn open(file: &Path, model_type: Option<&str>) -> Result<Self> {
        if file.extension().is_some_and(|extension| extension == "model") {
            let fix = format!("give the {TOKENIZER_FILE} that `save_pretrained` in transformers makes of it");
            return Err(Error::file(file, format!("a SentencePiece file; {fix}")));
        }
        if !is_present(file) {
            return Err(Error::file(file, "no such tokenizer"));
        }
        let text = read_text(file, MAX_TOKENIZER_BYTES)?;
        let wrong = |cause| Error::file(file, format!("is not a tokenizer: {cause}"));
        let mut inner: tokenizers::Tokenizer = text.parse().map_err(wrong)?;
        // A file saved after fine-tuning may still cut and pad every text to that run's length.
        inner.with_padding(None).with_truncation(None).map_err(wrong)?;
        let settings = TokenizerSettings::read(file.parent().unwrap_or(file))?;
        // Old files of Llama 2's kind add a space after every special token, and before a text that has one already.
        // `transformers` goes by the settings instead, for all but Mistral.
        let is_sentence_piece = matches!(inner.get_model(), ModelWrapper::BPE(model) if model.byte_fallback);
        if let Some(scheme) = settings.llama_spaces.filter(|_| is_sentence_piece && model_type != Some("mistral")) {
            inner.with_normalizer(None::<NormalizerWrapper>).map_err(wrong)?;
            inner.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
        }
        Ok(Self { spelling: Spelling::new(inner.get_decoder()), inner, settings })
    }

    /// With `framed`, the tokenizer adds what it puts around every text, such as BOS.
    pub(super) fn cut(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        check_length(text.len())?;
        let tokens = self.inner.encode_fast(text, framed);
        Ok(tokens.map_err(|cause| Error::Input(format!("the text cannot be tokenized: {cause}")))?.get_ids().into())
    }

    /// A text that spells out BOS does not get a second one.
    pub(super) fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.cut(text, true)?;
        if self.added_bos().is_some_and(|bos| ids.starts_with(&[bos, bos])) {
            ids.remove(0);
        }
        Ok(ids)
    }

    /// The template writes BOS itself, where the model wants one.
    pub(super) fn chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        check_length(messages.iter().map(|message| message.content.len()).sum())?;
        let template = self.settings.chat_template.as_deref().ok_or_else(|| Error::Input(chat::NO_TEMPLATE.into()))?;
        self.cut(&chat::render(template, &self.settings.named, messages)?, false)
    }

    pub(super) fn has_chat(&self) -> bool {
        self.settings.chat_template.is_some()
    }

    /// The token that the tokenizer puts before every text.
    pub(super) fn added_bos(&self) -> Option<u32> {
        let probe = self.inner.encode_fast("a", true).ok()?;
        probe.get_ids().first().copied().filter(|_| probe.get_special_tokens_mask().first() == Some(&1))
    }

    /// The id of `bos_token`, `eos_token` or the like.
    pub(super) fn named(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.settings.named.get(name)?)
    }

    pub(super) fn special(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text).filter(|_| self.inner.get_added_vocabulary().is_special_token(text))
    }

    /// A model's vocabulary is often padded past the tokenizer's. Those ids spell nothing.
    pub(super) fn spell(&self, id: u32) -> Vec<u8> {
        match self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id) {
            Some(added) if added.special => Vec::new(),
            Some(added) => self.spelling.spell(added.content.clone(), true),
            None => self.inner.id_to_token(id).map_or_else(Vec::new, |token| self.spelling.spell(token, false)),
        }
    }
}

fn check_length(bytes: usize) -> Result<()> {
    match bytes {
        ..=LONGEST_TEXT => Ok(()),
        _ => Err(Error::Input(format!("the prompt has {bytes} bytes, but at most {LONGEST_TEXT} are allowed"))),
    }
}
