//! Finds a run's data set on this node, or streams it from the coordinator into the node's cache.

use std::path::Path;

use brood_corpus::{Cache, Corpus, Hash, Receive};
use brood_proto::{Error, wire};

use crate::link::{Link, SessionEnd};

impl From<brood_corpus::Error> for SessionEnd {
    fn from(error: brood_corpus::Error) -> Self {
        Self::Fatal(Error::Failure(error.to_string()))
    }
}

pub(crate) fn obtain(dataset: &wire::Dataset, cache: &Cache, link: &mut Link) -> Result<Corpus, SessionEnd> {
    let hash = Hash(dataset.hash[..].try_into().map_err(|_| SessionEnd::malformed("a hash of the wrong length"))?);
    // Opening anything but a plain file, such as a pipe, could wait for ever.
    if let Some(corpus) = cache.find(hash, Some(Path::new(&dataset.path)).filter(|path| path.is_file())) {
        return Ok(corpus);
    }
    let mut incoming = match cache.receive(hash, dataset.length)? {
        Receive::Ready(corpus) => return Ok(corpus),
        Receive::Wanted(incoming) => incoming,
    };
    tracing::info!("fetching {} bytes of text from the coordinator", dataset.length);
    link.fetch(dataset, |bytes| Ok(incoming.write(bytes)?))?;
    Ok(incoming.finish()?)
}
