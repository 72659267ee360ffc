//! Brings one file into the cache. It gets its name only once it is whole, and a broken download is resumed.

use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use super::cache::Cache;
use super::client::{Client, Remote, header};
use super::draft::Draft;
use super::id::is_hex;
use super::retry::{Backoff, Failure};
use crate::error::{Error, Result};

const BUFFER: usize = 1 << 18;
const POLL: Duration = Duration::from_millis(100);

/// `progress` is told how many bytes are here.
pub(super) fn blob(
    client: &Client,
    path: &str,
    remote: &Remote,
    cache: &Cache,
    progress: &mut dyn FnMut(u64),
) -> Result<()> {
    let _lock = cache.lock(&remote.etag);
    let blob = cache.blob(&remote.etag);
    while !blob.is_file() {
        let draft = cache.make_blobs_folder().and_then(|()| Draft::create(&blob));
        let draft = draft.map_err(|cause| cache.unwritable(&cause))?;
        let mut transfer = Transfer { client, path, remote, blob: &blob, draft, progress };
        match transfer.complete() {
            _ if blob.is_file() => {}
            // Another process took it for abandoned, and is going on with it.
            Err(_) if transfer.draft.is_lost() => {}
            Err(cause) => return Err(cache.unwritable(&cause)),
            Ok(result) => result?,
        }
    }
    Ok(())
}

struct Transfer<'a> {
    client: &'a Client,
    path: &'a str,
    remote: &'a Remote,
    blob: &'a Path,
    draft: Draft,
    progress: &'a mut dyn FnMut(u64),
}

/// The disk's failure, which is final, around the network's.
type Outcome<E = Error> = io::Result<std::result::Result<(), E>>;

impl Transfer<'_> {
    /// Publishes the blob, unless another process does.
    fn complete(&mut self) -> Outcome {
        while let Some(done) = self.draft.progress_elsewhere().filter(|_| !self.blob.is_file()) {
            (self.progress)(done);
            std::thread::sleep(POLL);
        }
        if self.blob.is_file() {
            return Ok(Ok(()));
        }
        // Bytes that another process left are taken only where a hash will vouch for them.
        if is_hex(&self.remote.etag, 64) {
            self.draft.resume()?;
        }
        loop {
            let is_resumed = self.draft.len() > 0;
            if let Err(error) = self.fetch_rest()? {
                return Ok(Err(error));
            }
            if self.is_intact() {
                return self.draft.publish().map(Ok);
            }
            self.draft.clear()?;
            if !is_resumed {
                let problem = "the download does not have the size or hash that the hub gave; try again";
                return Ok(Err(Error::Download(problem.into())));
            }
        }
    }

    fn is_intact(&self) -> bool {
        let Remote { size, etag, .. } = self.remote;
        size.is_none_or(|size| size == self.draft.len())
            && (!is_hex(etag, 64) || self.draft.sha256().eq_ignore_ascii_case(etag))
    }

    /// Tries for as long as the tries get further.
    fn fetch_rest(&mut self) -> Outcome {
        let mut backoff = Backoff::default();
        let mut furthest = self.draft.len();
        while self.remote.size.is_none_or(|size| self.draft.len() < size) {
            let Err(failure) = self.attempt()? else { break };
            if self.draft.len() > furthest {
                furthest = self.draft.len();
                backoff = Backoff::default();
            }
            if let Err(error) = backoff.wait(failure) {
                return Ok(Err(error));
            }
        }
        Ok(Ok(()))
    }

    fn attempt(&mut self) -> Outcome<Failure> {
        let start = self.remote.size.map_or(0, |_| self.draft.len());
        let response = match self.client.get(self.path, start) {
            Ok(response) => response,
            Err(failure) => return Ok(Err(failure)),
        };
        let range = header(&response, "content-range");
        if start == 0 || !range.is_some_and(|range| range.starts_with(&format!("bytes {start}-"))) {
            self.draft.clear()?;
        }
        // One byte too many is enough to tell that the file is wrong.
        let limit = self.remote.size.map_or(u64::MAX, |size| (size - self.draft.len()).saturating_add(1));
        let mut body = response.into_body().into_reader().take(limit);
        let mut buffer = vec![0; BUFFER];
        loop {
            let done = self.draft.len();
            (self.progress)(done);
            let cause = match body.read(&mut buffer) {
                Ok(0) if self.remote.size.is_none_or(|size| done >= size) => return Ok(Ok(())),
                Ok(0) => io::ErrorKind::UnexpectedEof.into(),
                Ok(len) => {
                    self.draft.write_all(&buffer[..len])?;
                    continue;
                }
                Err(cause) => cause,
            };
            let problem = format!("the download broke off after {done} bytes: {cause}; run again to resume");
            return Ok(Err(Error::Download(problem).into()));
        }
    }
}
