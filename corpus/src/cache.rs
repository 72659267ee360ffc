//! Prepared files that runs and workers share, named by their hashes.
//!
//! Under `corpora/`, `HASH.corpus` is a prepared file, and `KEY.source` holds the hash of what some source files gave
//! while their names, sizes and times were those that `KEY` was made from.

use std::fs;
use std::path::{Path, PathBuf};

use crate::draft::{Claim, Draft};
use crate::error::{Error, Result};
use crate::files::CACHE_TAG;
use crate::hash::Hash;
use crate::prepared::Corpus;
use crate::text::Sources;

/// A folder of prepared files. Any number of processes may use it at once, and any file in it may be deleted.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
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
            return Corpus::open(path);
        }
        let listing = sources.listing()?;
        let Some(key) = sources.key(&listing) else {
            let mut draft = Draft::unshared(&self.draft_path("stream")?)?;
            sources.write(&listing, &mut draft)?;
            return self.keep(draft);
        };
        let index = self.folder.join(format!("{key}.source"));
        let indexed = || self.find(fs::read_to_string(&index).ok()?.parse().ok()?, None);
        if let Some(corpus) = indexed() {
            return Ok(corpus);
        }
        let mut draft = match Draft::claim(&self.draft_path(&key.to_string())?, indexed)? {
            Claim::Done(corpus) => return Ok(corpus),
            Claim::Mine(draft) => *draft,
        };
        listing.let_clock_pass();
        sources.write(&listing, &mut draft)?;
        // A file that changed meanwhile has another key from now on. A torn index does not parse, and is a miss.
        fs::write(&index, draft.hash()?.to_string()).map_err(|cause| Error::storage(&index, cause))?;
        self.keep(draft)
    }

    /// The corpus with this hash, from the prepared file at `hint` or from the cache.
    pub fn find(&self, hash: Hash, hint: Option<&Path>) -> Option<Corpus> {
        let open = |path: &Path| Corpus::open(path).ok().filter(|corpus| corpus.hash() == hash);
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
            None => draft.publish(&self.corpus_path(hash)),
        }
    }

    fn corpus_path(&self, hash: Hash) -> PathBuf {
        self.folder.join(format!("{hash}.corpus"))
    }

    /// Makes the folder, with the tag that keeps it out of backups and out of corpora.
    fn draft_path(&self, name: &str) -> Result<PathBuf> {
        let tag = self.folder.join(CACHE_TAG);
        if !tag.exists() {
            fs::create_dir_all(&self.folder)
                .and_then(|()| fs::write(&tag, "Signature: 8a477f597d28d172789f06886806bc55\n"))
                .map_err(|cause| {
                    Error::Storage(format!(
                        "cannot make the cache in {}: {cause}; pass a writable --cache-dir",
                        self.folder.display()
                    ))
                })?;
        }
        Draft::sweep(&self.folder);
        Ok(self.folder.join(format!("{name}.part")))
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
            return Err(Error::Storage(format!("{expected} arrived damaged, as {len} bytes with the hash {hash}")));
        }
        self.cache.keep(*self.draft)
    }
}
