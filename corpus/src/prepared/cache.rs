//! Prepared files that runs and workers share, named by their hashes.
//!
//! Under `corpora/`, `HASH.corpus` is a prepared file, and `KEY.source` holds the hash of what some source files gave
//! while their names, sizes and times were those that `KEY` was made from. `KEY.verified` says in the same way
//! that a large prepared file was found to match its hash.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Claim, Corpus, Draft};
use crate::error::{Error, Result};
use crate::files::CACHE_TAG;
use crate::hash::Hash;
use crate::text::Sources;

/// Hashing this much takes some tens of milliseconds, which is not worth a note in the cache.
const ALWAYS_VERIFIED_LEN: usize = 64 << 20;

/// A folder of prepared files. Any number of processes may use it at once, and any file in it may be deleted.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
}

/// What some source files gave. The warnings are repeated, as the command that first saw them may have gone unread.
#[derive(Serialize, Deserialize)]
struct Index {
    hash: Hash,
    warnings: Vec<String>,
}

/// The answer to [`Cache::receive`].
pub enum Receive {
    /// The corpus is here already.
    Ready(Corpus),
    /// The caller must fetch it.
    Wanted(Incoming),
}

/// A corpus on its way into the cache. Dropping it leaves nothing behind.
pub struct Incoming {
    draft: Box<Draft>,
    cache: Cache,
    hash: Hash,
    len: u64,
}

impl Cache {
    /// The cache under `dir`, which is made when something is first stored.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { folder: dir.into().join("corpora") }
    }

    /// The corpus of `sources`: a prepared file as it is, and anything else built once for as long as it is unchanged.
    pub fn build(&self, sources: &Sources) -> Result<Corpus> {
        if let Some(path) = sources.prepared() {
            sources.warn_of_prepared(path);
            let corpus = Corpus::open(path)?;
            self.verify(&corpus)?;
            return Ok(corpus);
        }
        let listing = sources.listing()?;
        let Some(key) = sources.key(&listing) else {
            let mut draft = Draft::unshared(&self.draft_path("stream")?)?;
            sources.write(&listing, &mut draft)?;
            return self.keep(draft);
        };
        let index = self.folder.join(format!("{key}.source"));
        let indexed = || {
            // A torn index does not parse, and is a miss.
            let Index { hash, warnings } = serde_json::from_slice(&fs::read(&index).ok()?).ok()?;
            let corpus = self.find(hash, None)?;
            for warning in warnings {
                tracing::warn!("{warning}");
            }
            Some(corpus)
        };
        if let Some(corpus) = indexed() {
            return Ok(corpus);
        }
        let mut draft = match Draft::claim(&self.draft_path(&key.to_string())?, indexed)? {
            Claim::Done(corpus) => return Ok(corpus),
            Claim::Mine(draft) => *draft,
        };
        // A file that changes from here on has another key.
        listing.let_clock_pass();
        let warnings = sources.write(&listing, &mut draft)?;
        let json = serde_json::to_vec(&Index { hash: draft.hash()?, warnings }).expect("an index has no maps");
        fs::write(&index, json).map_err(|cause| Error::storage(&index, cause))?;
        self.keep(draft)
    }

    /// The corpus with this hash, from the prepared file at `hint` or from the cache.
    pub fn find(&self, hash: Hash, hint: Option<&Path>) -> Option<Corpus> {
        let open = |path: &Path| {
            let corpus = Corpus::open(path).ok().filter(|corpus| corpus.hash() == hash)?;
            self.verify(&corpus).is_ok().then_some(corpus)
        };
        hint.and_then(open).or_else(|| open(&self.corpus_path(hash)))
    }

    /// Makes ready to store a corpus of `len` bytes from elsewhere. While another process is storing the same one this
    /// waits for it, unless it stands still for ten seconds.
    pub fn receive(&self, hash: Hash, len: u64) -> Result<Receive> {
        Ok(match Draft::claim(&self.draft_path(&hash.to_string())?, || self.find(hash, None))? {
            Claim::Done(corpus) => Receive::Ready(corpus),
            Claim::Mine(draft) => Receive::Wanted(Incoming { draft, cache: self.clone(), hash, len }),
        })
    }

    /// Stores `text` as it is.
    pub fn store(&self, text: &[u8]) -> Result<Corpus> {
        match self.receive(blake3::hash(text).into(), text.len() as u64)? {
            Receive::Ready(corpus) => Ok(corpus),
            Receive::Wanted(mut incoming) => {
                incoming.write(text)?;
                incoming.finish()
            }
        }
    }

    /// Prefers a file that is there already, whose pages other processes may have in memory.
    fn keep(&self, mut draft: Draft) -> Result<Corpus> {
        let hash = draft.hash()?;
        match self.find(hash, None) {
            Some(corpus) => Ok(corpus),
            None => {
                let corpus = draft.publish(&self.corpus_path(hash))?;
                self.note_verified(&corpus);
                Ok(corpus)
            }
        }
    }

    /// Checks a corpus against its hash, unless that was done since its file last changed.
    fn verify(&self, corpus: &Corpus) -> Result<()> {
        if !self.note_path(corpus).exists() {
            corpus.verify()?;
            self.note_verified(corpus);
        }
        Ok(())
    }

    /// Without a note, as in a cache that is read-only, the corpus is only hashed again.
    fn note_verified(&self, corpus: &Corpus) {
        if corpus.as_ref().len() > ALWAYS_VERIFIED_LEN && self.make_folder().is_ok() {
            let _ = fs::write(self.note_path(corpus), "");
        }
    }

    fn note_path(&self, corpus: &Corpus) -> PathBuf {
        let key = blake3::hash(format!("{} {:?}", corpus.hash(), corpus.stamp()).as_bytes());
        self.folder.join(format!("{key}.verified"))
    }

    fn corpus_path(&self, hash: Hash) -> PathBuf {
        self.folder.join(format!("{hash}.corpus"))
    }

    fn draft_path(&self, name: &str) -> Result<PathBuf> {
        self.make_folder().map_err(|cause| {
            let folder = self.folder.display();
            Error::Storage(format!("cannot make the cache in {folder}: {cause}; pass a writable --cache-dir"))
        })?;
        Draft::sweep(&self.folder);
        Ok(self.folder.join(format!("{name}.part")))
    }

    /// Makes the folder, with the tag that keeps it out of backups and out of corpora.
    fn make_folder(&self) -> std::io::Result<()> {
        let tag = self.folder.join(CACHE_TAG);
        if !tag.exists() {
            fs::create_dir_all(&self.folder)?;
            fs::write(&tag, "Signature: 8a477f597d28d172789f06886806bc55\n")?;
        }
        Ok(())
    }
}

impl Incoming {
    /// Adds the next bytes of the text.
    pub fn write(&mut self, text: &[u8]) -> Result<()> {
        if self.draft.len() + text.len() as u64 > self.len {
            return Err(Error::Storage(format!("corpus {} arrived with more than its {} bytes", self.hash, self.len)));
        }
        self.draft.write(text)
    }

    /// Checks the text against its length and hash, and keeps it.
    pub fn finish(mut self) -> Result<Corpus> {
        let len = self.draft.len();
        let hash = self.draft.hash()?;
        if len != self.len || hash != self.hash {
            let expected = format!("corpus {} of {} bytes", self.hash, self.len);
            let found = format!("{len} bytes with the hash {hash}");
            let guess = "has the prepared file that it is sent from been changed?";
            return Err(Error::Storage(format!("{expected} arrived damaged, as {found}; {guess}")));
        }
        self.cache.keep(*self.draft)
    }
}
