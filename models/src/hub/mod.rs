//! Models from the Hugging Face hub, through the cache that its Python library keeps.
//!
//! The cache comes first: the hub is asked only about a file that the cache neither holds nor knows to be absent.

mod cache;
mod client;
mod download;
mod draft;
mod environment;
mod id;
mod retry;

use std::collections::BTreeSet;
use std::path::PathBuf;

use self::cache::Cache;
use self::client::Client;
use self::environment::Environment;
pub(crate) use self::id::HubId;
use crate::engine::adapter::{ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE};
use crate::error::{Error, Result};
use crate::files::read_optional_json;
use crate::other_formats::GGUF;
use crate::text::{
    ADDED_TOKENS_FILE, BPE_FILES, CONFIG_FILE, MODEL_SETTINGS, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE,
    TOKENIZER_SETTINGS,
};

const WEIGHTS_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

/// How far a file's download is.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    /// Its name in the repository.
    pub file: &'a str,
    /// The bytes that are here.
    pub done: u64,
    /// Its size, if the hub gave it.
    pub total: Option<u64>,
}

/// One commit of one model.
pub(crate) struct Repository<'a> {
    id: HubId,
    cache: Cache,
    /// Or why the hub is not asked.
    client: Result<Client>,
    /// Known once any file of the revision is cached. All other files then come from the same commit.
    commit: Option<String>,
    /// Nothing has been downloaded, so the cache may be whole.
    untouched: bool,
    progress: &'a mut dyn FnMut(Download<'_>),
}

impl<'a> Repository<'a> {
    pub(crate) fn new(id: HubId, progress: &'a mut dyn FnMut(Download<'_>)) -> Result<Self> {
        let environment = Environment::read()?;
        let cache = Cache::new(&environment.cache, &id);
        let client = if environment.offline {
            let cache = environment.cache.display();
            Err(Error::Input(format!("no such path, and it is not in {cache}; unset HF_HUB_OFFLINE to download it")))
        } else {
            Ok(Client::new(environment))
        };
        Ok(Self { commit: cache.commit(&id.revision), id, cache, client, untouched: true, progress })
    }

    /// If it holds an adapter, fetches that with its tokenizer, and gives their folder.
    pub(crate) fn fetch_adapter(&mut self, with_tokenizer: bool) -> Result<Option<PathBuf>> {
        let config = match self.cached(ADAPTER_CONFIG_FILE) {
            Some(cached) => Some(cached),
            None if self.cached(WEIGHTS_FILE).or(self.cached(INDEX_FILE)).is_some() => None,
            None if self.fetch(CONFIG_FILE)?.is_some() => self.optional(ADAPTER_CONFIG_FILE)?,
            None => self.fetch(ADAPTER_CONFIG_FILE)?,
        };
        let Some(mut folder) = config else { return Ok(None) };
        folder.pop();
        self.required(ADAPTER_WEIGHTS_FILE)?;
        self.fetch_own_tokenizer(with_tokenizer)?;
        Ok(Some(folder))
    }

    /// Fetches the small files, and gives the folder that they and the weights lie in.
    pub(crate) fn fetch_settings(&mut self, with_tokenizer: bool) -> Result<PathBuf> {
        let mut folder = self.required(CONFIG_FILE)?;
        folder.pop();
        MODEL_SETTINGS.iter().try_for_each(|name| self.optional(name).map(drop))?;
        self.fetch_own_tokenizer(with_tokenizer)?;
        Ok(folder)
    }

    fn fetch_own_tokenizer(&mut self, is_wanted: bool) -> Result<()> {
        if is_wanted && (self.optional(TOKENIZER_FILE)?.is_some() || self.fetch_bpe_files()?) {
            self.fetch_tokenizer_settings()?;
        }
        Ok(())
    }

    /// Gives the path of the `tokenizer.json`.
    pub(crate) fn fetch_tokenizer(&mut self) -> Result<PathBuf> {
        let file = self.required(TOKENIZER_FILE)?;
        self.fetch_tokenizer_settings()?;
        Ok(file)
    }

    fn fetch_tokenizer_settings(&mut self) -> Result<()> {
        let config = self.optional(TOKENIZER_CONFIG_FILE)?.map(|path| read_optional_json(&path)).transpose()?;
        if config.is_none_or(|config| config.get("added_tokens_decoder").is_none()) {
            self.optional(ADDED_TOKENS_FILE)?;
        }
        TOKENIZER_SETTINGS.iter().try_for_each(|name| self.optional(name).map(drop))
    }

    /// Tells whether the model has them.
    fn fetch_bpe_files(&mut self) -> Result<bool> {
        let [vocabulary, merges] = BPE_FILES;
        Ok(self.optional(vocabulary)?.is_some() && self.optional(merges)?.is_some())
    }

    /// Fetches the one file of weights, or the shards that the index names, and no other copy of them.
    pub(crate) fn fetch_weights(&mut self) -> Result<()> {
        if self.cached(INDEX_FILE).is_none() && self.fetch(WEIGHTS_FILE)?.is_some() {
            return Ok(());
        }
        let problem = format!(
            "it has no {WEIGHTS_FILE} or {INDEX_FILE}; only safetensors weights can be read, which `save_pretrained` \
             in transformers writes"
        );
        let index = self.fetch(INDEX_FILE)?.ok_or_else(|| self.lacks(&problem))?;
        let json = read_optional_json(&index)?;
        let names = json["weight_map"].as_object().into_iter().flatten().filter_map(|(_, name)| name.as_str());
        for name in names.collect::<BTreeSet<_>>() {
            if !id::is_plain_name(name) {
                return Err(Error::file(&index, format!("the shard {name:?} is not a plain file name")));
            }
            self.required(name)?;
        }
        Ok(())
    }

    fn required(&mut self, name: &str) -> Result<PathBuf> {
        let problem = match self.commit {
            Some(_) => format!("the hub has no {name} for it"),
            None => format!("no such path, and the hub has no such model or revision with a {name}"),
        };
        self.obtain(name)?.ok_or_else(|| self.lacks(&problem))
    }

    fn lacks(&self, problem: &str) -> Error {
        let is_gguf = self.id.name.to_lowercase().contains("gguf");
        let guess = if is_gguf { format!(". By its name it is {GGUF}") } else { String::new() };
        Error::Input(format!("{}: {problem}{guess}", self.id))
    }

    /// Another program may have filled the cache without noting which files the model lacks. That cache still works
    /// when the hub is out of reach.
    fn optional(&mut self, name: &str) -> Result<Option<PathBuf>> {
        match self.fetch(name) {
            Err(_) if self.client.is_err() => Ok(None),
            Err(cause) if self.untouched => {
                tracing::warn!("{cause}; going on with the cached files");
                self.client = Err(cause.reworded(|_| "it is not cached, and the hub failed".into()));
                Ok(None)
            }
            result => result,
        }
    }

    fn cached(&self, name: &str) -> Option<PathBuf> {
        self.cache.file(self.commit.as_ref()?, name)
    }

    /// The file's place in the cache, unless the model has no such file.
    fn fetch(&mut self, name: &str) -> Result<Option<PathBuf>> {
        let absent = self.commit.as_ref().is_some_and(|commit| self.cache.is_absent(commit, name));
        if absent { Ok(self.cached(name)) } else { self.obtain(name) }
    }

    /// The same, but it asks again about a file that was absent before.
    fn obtain(&mut self, name: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached(name) {
            return Ok(Some(path));
        }
        self.download(name).map_err(|cause| cause.reworded(|cause| format!("{}: {name}: {cause}", self.id)))
    }

    fn download(&mut self, name: &str) -> Result<Option<PathBuf>> {
        let client = self.client.as_ref().map_err(Error::clone)?;
        let path = |revision: &str| format!("/{}/resolve/{}/{name}", self.id.name, revision.replace('/', "%2F"));
        let Some(remote) = client.look_up(&path(self.commit.as_ref().unwrap_or(&self.id.revision)))? else {
            self.commit.iter().for_each(|commit| self.cache.note_absent(commit, name));
            return Ok(None);
        };
        self.untouched = false;
        let commit = self.commit.get_or_insert_with(|| remote.commit.clone());
        let mut progress = |done| (self.progress)(Download { file: name, done, total: remote.size });
        download::blob(client, &path(commit), &remote, &self.cache, &mut progress)?;
        self.cache.link(&self.id.revision, commit, name, &remote.etag).map(Some)
    }
}
