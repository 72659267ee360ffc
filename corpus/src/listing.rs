//! Which files some paths stand for, and in what order.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::error::{Error, Result};
use crate::hash::Hash;
use crate::sources::Sources;

/// Marks a folder as a cache, by the convention that backup tools follow.
pub(crate) const CACHE_TAG: &str = "CACHEDIR.TAG";
/// A run folder has at least two of these at any time. One alone could be anybody's file.
const RUN_MARKERS: [&str; 5] = ["run.json", "lock", "address", "metrics.jsonl", "model.safetensors"];
/// What Windows and macOS hide by other means than a dot.
const HIDDEN_NAMES: [&str; 5] = ["Thumbs.db", "desktop.ini", "__MACOSX", "$RECYCLE.BIN", "lost+found"];
/// Part of every key. It goes up whenever the same files would give another corpus.
const READER_VERSION: u64 = 1;

pub(crate) struct Entry {
    pub(crate) path: PathBuf,
    /// The user named this file, rather than a folder above it.
    pub(crate) named: bool,
    metadata: Metadata,
}

/// Files in the order of the paths given, and within a folder in the byte order of their names.
pub(crate) struct Listing {
    pub(crate) entries: Vec<Entry>,
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

impl Listing {
    pub(crate) fn of(sources: &Sources) -> Result<Self> {
        let mut listing = Self { entries: Vec::new() };
        for path in &sources.paths {
            let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
            let metadata = path.metadata().map_err(|cause| Error::input(path, cause))?;
            if metadata.is_dir() {
                let left_out = sources.leave_out.iter().filter_map(|path| path.metadata().ok());
                listing.add_folder(path, left_out.chain([metadata]).map(|metadata| identity(&metadata)).collect())?;
            } else {
                listing.entries.push(Entry { path: path.to_owned(), named: true, metadata });
            }
        }
        Ok(listing)
    }

    /// Follows links, but enters no folder twice and nothing that is in `seen`, so loops end.
    fn add_folder(&mut self, folder: &Path, mut seen: HashSet<(u64, u64)>) -> Result<()> {
        let mut pending = children(folder)?;
        while let Some(path) = pending.pop() {
            let metadata = match path.metadata() {
                Ok(metadata) => metadata,
                Err(cause) if cause.raw_os_error() == Some(libc::ELOOP) => continue,
                Err(cause) if path.is_symlink() => {
                    return Err(Error::input(&path, format!("cannot follow the link: {cause}; mend or remove it")));
                }
                Err(cause) => return Err(Error::input(&path, cause)),
            };
            if metadata.is_file() && !seen.contains(&identity(&metadata)) {
                self.entries.push(Entry { path, named: false, metadata });
            } else if metadata.is_dir() && seen.insert(identity(&metadata)) && !holds_output(&path) {
                pending.extend(children(&path)?);
            }
        }
        Ok(())
    }

    /// A hash that changes when a file or a way of reading it does. A pipe has none, as it can be read only once.
    pub(crate) fn key(&self, sources: &Sources) -> Option<Hash> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{READER_VERSION} {} {:?}", sources.raw, sources.text_field).as_bytes());
        for Entry { path, named, metadata } in &self.entries {
            let path = std::path::absolute(path).ok().filter(|_| metadata.is_file())?;
            // Tools can set the time of modification back, but not the time of change.
            let times = [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()];
            hasher.update(format!("\n{path:?} {named} {} {} {times:?}", metadata.ino(), metadata.len()).as_bytes());
        }
        Some(hasher.finalize().into())
    }

    /// Waits until the file system's clock has ticked since the last change, so that any further one changes the key.
    pub(crate) fn let_clock_pass(&self) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let waits = self.entries.iter().map(|Entry { metadata, .. }| {
            let tick = Duration::from_millis(if metadata.ctime_nsec() == 0 { 2000 } else { 20 });
            let changed = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
            tick.saturating_sub(now.saturating_sub(changed))
        });
        std::thread::sleep(waits.max().unwrap_or_default());
    }
}

/// What a folder holds that is not hidden, with the first name last.
fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let names = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let mut names: Vec<std::ffi::OsString> = names.map_err(|cause| Error::input(folder, cause))?;
    names.retain(|name| !name.as_encoded_bytes().starts_with(b".") && HIDDEN_NAMES.iter().all(|hidden| name != hidden));
    names.sort_unstable();
    Ok(names.iter().rev().map(|name| folder.join(name)).collect())
}

fn holds_output(folder: &Path) -> bool {
    folder.join(CACHE_TAG).exists() || RUN_MARKERS.iter().filter(|marker| folder.join(marker).is_file()).count() >= 2
}
