//! Between text and tokens: prompts into ids, and ids into bytes.

mod assembly;
mod chat;
mod class;
mod detokenizer;
mod generation_config;
mod jinja;
mod json_object;
mod settings;
mod stream;
mod tokenizer;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use self::assembly::{BPE_FILES, TOKENIZER_FILE, own_tokenizer};
pub use self::chat::{ChatEnd, ChatOptions};
pub(crate) use self::generation_config::{CONFIG_FILE, GenerationConfig, MODEL_SETTINGS};
pub use self::json_object::JsonObject;
pub(crate) use self::settings::{ADDED_TOKENS_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_SETTINGS};
pub(crate) use self::stream::TextStream;
use self::tokenizer::Tokenizer;
use crate::error::{Error, OptionName, Result};
use crate::files::{is_present, read_optional_json};

/// What a model is to continue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prompt {
    /// Text, to be cut into the model's tokens.
    Text(String),
    /// Tokens, taken as they are.
    Ids(Vec<u32>),
    /// A conversation, laid out by the model's chat template. The model writes the assistant's next turn.
    Chat(Vec<Message>),
    /// For brood's own crates: a conversation that is laid out otherwise.
    #[doc(hidden)]
    ChatWith(Vec<Message>, ChatOptions),
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Message {
    /// Usually `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
    /// For brood's own crates: other fields for the template, such as `name` or `tool_calls`.
    #[doc(hidden)]
    #[serde(skip)]
    pub extra: JsonObject,
}

impl Message {
    /// The turn in which `role` says `content`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self::with_extra(role, content, JsonObject::default())
    }

    #[doc(hidden)]
    pub fn with_extra(role: impl Into<String>, content: impl Into<String>, extra: JsonObject) -> Self {
        Self { role: role.into(), content: content.into(), extra }
    }
}

/// A model's tokens: how text becomes tokens and tokens become text, and which begin and end a text.
pub struct Vocabulary {
    kind: Kind,
    /// Read first where there is nothing else, since a model predicts nothing before it has read a token.
    start: Option<u32>,
    generation: GenerationConfig,
}

enum Kind {
    Bytes,
    Tokenizer(Box<Tokenizer>),
    /// The model's folder, which has no tokenizer.
    IdsOnly(PathBuf),
}

impl Vocabulary {
    /// EGG's: a token is a byte, a text starts on a new line, and nothing ends it.
    pub(crate) fn bytes() -> Self {
        Self { kind: Kind::Bytes, start: Some(b'\n'.into()), generation: GenerationConfig::default() }
    }

    /// That of a model at `path` whose ids stand for no text.
    pub(crate) fn ids_only(path: &Path) -> Self {
        Self { kind: Kind::IdsOnly(path.into()), start: None, generation: GenerationConfig::default() }
    }

    /// That of the checkpoint in `folder`, with its own tokenizer, if it has one, unless another's file is given.
    pub(crate) fn open(folder: &Path, tokenizer: Option<&Path>) -> Result<Self> {
        let own = own_tokenizer(folder);
        let config = read_optional_json(&folder.join(CONFIG_FILE))?;
        let tokenizer = tokenizer.or(own.as_deref()).map(|file| Tokenizer::open(file, &config)).transpose()?;
        let mut generation = GenerationConfig::read(folder)?;
        if let Some(tokenizer) = &tokenizer {
            generation.bos_ids.splice(..0, tokenizer.named("bos_token"));
            generation.eos_ids.extend(tokenizer.named("eos_token"));
        }
        let kind = tokenizer.map_or_else(|| Kind::IdsOnly(folder.into()), |found| Kind::Tokenizer(found.into()));
        Ok(Self { kind, start: generation.bos_ids.first().or(generation.eos_ids.first()).copied(), generation })
    }

    /// At least one id.
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        Ok(self.encode_within(prompt, usize::MAX)?.expect("no text has that many tokens"))
    }

    /// The same, or none for a text that has far more than `limit` tokens, of which only the start is then tokenized.
    /// The ids that it gives may still be more than `limit`.
    pub fn encode_within(&self, prompt: &Prompt, limit: usize) -> Result<Option<Vec<u32>>> {
        let (text, add_special_tokens): (Cow<'_, str>, _) = match prompt {
            Prompt::Ids(ids) => return self.at_least_one(ids.clone()).map(Some),
            Prompt::Text(text) => (text.into(), true),
            Prompt::Chat(messages) => (self.render_chat(messages, &ChatOptions::default())?.into(), false),
            Prompt::ChatWith(messages, options) => (self.render_chat(messages, options)?.into(), false),
        };
        if matches!(&self.kind, Kind::Tokenizer(tokenizer) if tokenizer.surely_exceeds(&text, limit)) {
            return Ok(None);
        }
        self.at_least_one(self.tokenize(&text, add_special_tokens)?).map(Some)
    }

    fn at_least_one(&self, ids: Vec<u32>) -> Result<Vec<u32>> {
        if ids.is_empty() { Ok(vec![self.start()?]) } else { Ok(ids) }
    }

    /// What the model's chat template makes of a conversation.
    pub fn render_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        match &self.kind {
            Kind::Bytes => Err(Error::Input(chat::NO_TEMPLATE.into())),
            Kind::Tokenizer(tokenizer) => tokenizer.render_chat(messages, options),
            Kind::IdsOnly(folder) => Err(no_tokenizer(folder)),
        }
    }

    /// The tokens of `text`. With `add_special_tokens`, they have around them what the tokenizer adds, such as BOS.
    pub fn tokenize(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        match &self.kind {
            Kind::Bytes => Ok(text.bytes().map(u32::from).collect()),
            Kind::Tokenizer(tokenizer) => tokenizer.tokenize(text, add_special_tokens),
            Kind::IdsOnly(folder) => Err(no_tokenizer(folder)),
        }
    }

    pub(crate) fn start(&self) -> Result<u32> {
        let problem = "there is no token to start from: the prompt is empty, and the model names no BOS or EOS token";
        self.start.ok_or_else(|| Error::Input(problem.into()))
    }

    /// The token that the model expects before every text, if it does.
    pub(crate) fn bos(&self) -> Option<u32> {
        if let Kind::Tokenizer(tokenizer) = &self.kind { tokenizer.added_bos() } else { None }
    }

    /// The tokens with which the model ends a text, and those that it must not make.
    pub(crate) fn generation(&self) -> &GenerationConfig {
        &self.generation
    }

    /// The text of `bos_token`, `eos_token` or the like.
    pub fn named_token(&self, name: &str) -> Option<&str> {
        if let Kind::Tokenizer(tokenizer) = &self.kind { tokenizer.named_token(name) } else { None }
    }

    /// The source of its chat template.
    pub fn chat_template(&self) -> Option<&str> {
        if let Kind::Tokenizer(tokenizer) = &self.kind { tokenizer.chat_template() } else { None }
    }

    /// The text of ids that make a whole text, which unlike a continuation loses the space that a tokenizer adds.
    pub(crate) fn detokenize(&self, ids: &[u32], skip_special_tokens: bool) -> Result<String> {
        self.require_text()?;
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.token_bytes(id, skip_special_tokens)).collect();
        let text = String::from_utf8_lossy(&bytes);
        let strips_space = matches!(&self.kind, Kind::Tokenizer(tokenizer) if tokenizer.strips_first_space());
        Ok(text.strip_prefix(' ').filter(|_| strips_space).unwrap_or(&text).into())
    }

    /// The special token that is written `text`.
    pub(crate) fn special(&self, text: &str) -> Option<u32> {
        if let Kind::Tokenizer(tokenizer) = &self.kind { tokenizer.special(text) } else { None }
    }

    /// The bytes that a token adds to a text. They may be part of a character.
    pub fn token_bytes(&self, id: u32, skip_special_tokens: bool) -> Vec<u8> {
        match &self.kind {
            Kind::Bytes => vec![id as u8],
            Kind::Tokenizer(tokenizer) => tokenizer.token_bytes(id, skip_special_tokens),
            Kind::IdsOnly(_) => Vec::new(),
        }
    }

    pub(crate) fn has_chat(&self) -> bool {
        self.chat_template().is_some()
    }

    /// Fails for a checkpoint without a tokenizer.
    pub(crate) fn require_text(&self) -> Result<()> {
        if let Kind::IdsOnly(folder) = &self.kind { Err(no_tokenizer(folder)) } else { Ok(()) }
    }
}

fn no_tokenizer(folder: &Path) -> Error {
    let fix = if is_present(&folder.join("tokenizer.model")) {
        "its tokenizer.model is a SentencePiece file, which `save_pretrained` in transformers converts".into()
    } else {
        format!("give {} a file, folder or hub id that has one (OpenELM uses Llama 2's)", OptionName("tokenizer"))
    };
    Error::file(folder, format!("the model has no {TOKENIZER_FILE}, so it knows only ids; {fix}"))
}
