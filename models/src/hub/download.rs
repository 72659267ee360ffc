//! Brings one file into the cache. It gets its name only once it is whole, and a broken download is taken up again.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use ring::digest::{Context, SHA256};

use super::cache::Cache;
use super::client::{Client, PAUSES, Remote, header};
use super::id::is_hex;
use crate::error::{Error, Result};

const BUFFER: usize = 1 << 18;

/// `progress` is told how many bytes are here.
pub(super) fn blob(
    client: &Client,
    path: &str,
    remote: &Remote,
    cache: &Cache,
    progress: &mut dyn FnMut(u64),
) -> Result<()> {
    let _lock = cache.lock(&remote.etag)?;
    let (blob, draft) = (cache.blob(&remote.etag), cache.blob(&format!("{}.incomplete", remote.etag)));
    if blob.is_file() {
        return Ok(());
    }
    let unwritable = |cause| cache.unwritable(&cause);
    let file = File::options().create(true).append(true).open(&draft).map_err(unwritable)?;
    let done = file.metadata().map_err(unwritable)?.len();
    let mut transfer = Transfer { client, path, remote, file, done, progress };
    transfer.run().map_err(unwritable)??;
    if !is_intact(&draft, remote).map_err(unwritable)? {
        fs::remove_file(&draft).map_err(unwritable)?;
        return Err(Error::Download("the download does not have the size or hash that the hub gave; try again".into()));
    }
    transfer.file.sync_all().and_then(|()| fs::rename(&draft, &blob)).map_err(unwritable)
}

struct Transfer<'a> {
    client: &'a Client,
    path: &'a str,
    remote: &'a Remote,
    file: File,
    done: u64,
    progress: &'a mut dyn FnMut(u64),
}

/// The disk's failure, which is final, around the network's.
type Outcome = io::Result<Result<()>>;

impl Transfer<'_> {
    /// Tries for as long as the tries get further.
    fn run(&mut self) -> Outcome {
        let (mut pauses, mut furthest) = (PAUSES.iter(), self.done);
        while self.remote.size.is_none_or(|size| self.done < size) {
            let result = self.attempt()?;
            if self.done > furthest {
                (pauses, furthest) = (PAUSES.iter(), self.done);
            }
            match (result, pauses.next()) {
                (Err(Error::Download(_)), Some(&pause)) => std::thread::sleep(pause),
                (result, _) => return Ok(result),
            }
        }
        Ok(Ok(()))
    }

    fn attempt(&mut self) -> Outcome {
        let start = self.remote.size.map_or(0, |_| self.done);
        let response = match self.client.get(self.path, start) {
            Ok(response) => response,
            Err(cause) => return Ok(Err(cause)),
        };
        if !header(&response, "content-range").is_some_and(|range| range.starts_with(&format!("bytes {start}-"))) {
            self.file.set_len(0)?;
            self.done = 0;
        }
        // One byte too many is enough to tell that the file is wrong.
        let most = self.remote.size.map_or(u64::MAX, |size| (size - self.done).saturating_add(1));
        let (mut body, mut buffer) = (response.into_body().into_reader().take(most), vec![0; BUFFER]);
        loop {
            (self.progress)(self.done);
            let cause = match body.read(&mut buffer) {
                Ok(0) if self.remote.size.is_none_or(|size| self.done >= size) => return Ok(Ok(())),
                Ok(0) => io::ErrorKind::UnexpectedEof.into(),
                Ok(len) => {
                    self.file.write_all(&buffer[..len])?;
                    self.done += len as u64;
                    continue;
                }
                Err(cause) => cause,
            };
            let problem = format!("the download broke off after {} bytes: {cause}; run again to resume", self.done);
            return Ok(Err(Error::Download(problem)));
        }
    }
}

fn is_intact(path: &Path, remote: &Remote) -> io::Result<bool> {
    let mut file = File::open(path)?;
    let len = file.metadata()?.len();
    if remote.size.is_some_and(|size| size != len) {
        return Ok(false);
    }
    if !is_hex(&remote.etag, 64) {
        return Ok(true);
    }
    let (mut hash, mut buffer) = (Context::new(&SHA256), vec![0; BUFFER]);
    while let len @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..len]);
    }
    let hex: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(hex.eq_ignore_ascii_case(&remote.etag))
}
