//! Between text and tokens: prompts into ids, and ids into bytes.

mod chat;
mod settings;
mod spelling;
mod stream;
mod tokenizer;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use self::settings::{CONFIG_FILE, MODEL_SETTINGS, TOKENIZER_SETTINGS};
pub(crate) use self::stream::TextStream;
pub(crate) use self::tokenizer::TOKENIZER_FILE;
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
}

impl Message {
    /// The turn in which `role` says `content`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// A model's tokens: how text is cut into them, how they are spelled, and which begin and end a text.
pub struct Vocabulary {
    kind: Kind,
    /// Read first where there is nothing else, since a model predicts nothing before it has read a token.
    start: Option<u32>,
    ends: Vec<u32>,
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
        Self { kind: Kind::Bytes, start: Some(b'\n'.into()), ends: Vec::new() }
    }

    /// That of a model at `path` whose ids stand for no text.
    pub(crate) fn ids_only(path: &Path) -> Self {
        Self { kind: Kind::IdsOnly(path.into()), start: None, ends: Vec::new() }
    }

    /// That of the checkpoint in `folder`, with its own tokenizer, if it has one, unless another's file is given.
    pub(crate) fn open(folder: &Path, tokenizer: Option<&Path>) -> Result<Self> {
        let own = Some(folder.join(TOKENIZER_FILE)).filter(|file| is_present(file));
        let config = read_optional_json(&folder.join(CONFIG_FILE))?;
        let open = |file| Tokenizer::open(file, config["model_type"].as_str());
        let tokenizer = tokenizer.or(own.as_deref()).map(open).transpose()?;
        let (mut starts, mut ends) = settings::start_and_end_ids(folder)?;
        if let Some(tokenizer) = &tokenizer {
            starts.splice(..0, tokenizer.named("bos_token"));
            ends.extend(tokenizer.named("eos_token"));
        }
        let kind = tokenizer.map_or_else(|| Kind::IdsOnly(folder.into()), |found| Kind::Tokenizer(found.into()));
        Ok(Self { kind, start: starts.first().or(ends.first()).copied(), ends })
    }

    /// At least one id.
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let ids = match (prompt, &self.kind) {
            (Prompt::Ids(ids), _) => ids.clone(),
            (Prompt::Text(text), Kind::Tokenizer(tokenizer)) => tokenizer.prompt(text)?,
            (Prompt::Text(text), _) => self.cut(text)?,
            (Prompt::Chat(messages), Kind::Tokenizer(tokenizer)) => tokenizer.chat(messages)?,
            (Prompt::Chat(_), Kind::Bytes) => return Err(Error::Input(chat::NO_TEMPLATE.into())),
            (Prompt::Chat(_), Kind::IdsOnly(folder)) => return Err(no_tokenizer(folder)),
        };
        if ids.is_empty() { Ok(vec![self.start()?]) } else { Ok(ids) }
    }

    /// The tokens of `text`, with none added.
    pub(crate) fn cut(&self, text: &str) -> Result<Vec<u32>> {
        match &self.kind {
            Kind::Bytes => Ok(text.bytes().map(u32::from).collect()),
            Kind::Tokenizer(tokenizer) => tokenizer.cut(text, false),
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

    /// The tokens with which the model ends a text.
    pub(crate) fn ends(&self) -> &[u32] {
        &self.ends
    }

    /// The special token that is written `text`.
    pub(crate) fn special(&self, text: &str) -> Option<u32> {
        if let Kind::Tokenizer(tokenizer) = &self.kind { tokenizer.special(text) } else { None }
    }

    /// The bytes that a token adds to a text. They may be part of a character, and a special token has none.
    pub fn spell(&self, id: u32) -> Vec<u8> {
        match &self.kind {
            Kind::Bytes => vec![id as u8],
            Kind::Tokenizer(tokenizer) => tokenizer.spell(id),
            Kind::IdsOnly(_) => Vec::new(),
        }
    }

    pub(crate) fn has_chat(&self) -> bool {
        matches!(&self.kind, Kind::Tokenizer(tokenizer) if tokenizer.has_chat())
    }

    /// Fails for a checkpoint without a tokenizer.
    pub(crate) fn require_text(&self) -> Result<()> {
        if let Kind::IdsOnly(folder) = &self.kind { Err(no_tokenizer(folder)) } else { Ok(()) }
    }
}

fn no_tokenizer(folder: &Path) -> Error {
    Error::file(
        folder,
        format!(
            "the model has no {TOKENIZER_FILE}, so it knows only ids; give {} a file, folder or hub id that has one \
             (OpenELM uses Llama 2's)",
            OptionName("tokenizer")
        ),
    )
}
