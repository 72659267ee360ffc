//! Finds a run's text on this node, or streams it from the coordinator into the node's cache.

use std::path::Path;
use std::sync::Arc;

use brood_corpus::{Cache, Corpus, Hash, Receive};
use brood_kernels::Text;
use brood_proto::{Error, wire};

use crate::link::{End, Link};

/// What a task reads.
#[derive(Clone)]
pub struct Texts {
    /// To train on.
    pub train: Text,
    /// To score, and to take prompts from.
    pub held_out: Text,
}

impl From<brood_corpus::Error> for End {
    fn from(error: brood_corpus::Error) -> Self {
        Self::Fatal(Error::Failure(error.to_string()))
    }
}

impl Texts {
    pub(crate) fn obtain(run: &wire::Run, cache: &Cache, link: &mut Link) -> Result<Self, End> {
        let corpus = obtain(run.corpus.as_ref().ok_or(End::malformed("a run without a corpus"))?, cache, link)?;
        if let Some(valid) = &run.valid {
            return Ok(Self { train: Arc::new(corpus), held_out: Arc::new(obtain(valid, cache, link)?) });
        }
        let split = corpus.split()?;
        Ok(Self { train: Arc::new(split.train), held_out: Arc::new(split.held_out) })
    }
}

fn obtain(text: &wire::Text, cache: &Cache, link: &mut Link) -> Result<Corpus, End> {
    let hash = Hash(text.hash[..].try_into().map_err(|_| End::malformed("a hash of the wrong length"))?);
    // Opening anything but a plain file, such as a pipe, could wait for ever.
    if let Some(corpus) = cache.find(hash, Some(Path::new(&text.path)).filter(|path| path.is_file())) {
        return Ok(corpus);
    }
    let mut incoming = match cache.receive(hash, text.length)? {
        Receive::Ready(corpus) => return Ok(corpus),
        Receive::Wanted(incoming) => incoming,
    };
    tracing::info!("fetching {} bytes of text from the coordinator", text.length);
    link.fetch(text, |bytes| Ok(incoming.write(bytes)?))?;
    Ok(incoming.finish()?)
}
