//! Which files some paths stand for, and in what order.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::saved_dataset::{Purpose, saved_dataset_files};
use crate::error::{Error, Result};
use crate::hash::Hash;

/// Marks a folder as a cache, by the convention that backup tools follow.
pub(crate) const CACHE_TAG: &str = "CACHEDIR.TAG";
/// A run folder has at least two of these at any time. One alone could be anybody's file.
const RUN_MARKERS: [&str; 5] = ["run.json", "lock", "address", "metrics.jsonl", "model.safetensors"];
/// What Windows and macOS hide by other means than a dot.
const HIDDEN_NAMES: [&str; 5] = ["Thumbs.db", "desktop.ini", "__MACOSX", "$RECYCLE.BIN", "lost+found"];

pub(crate) struct ListingOptions<'a> {
    /// Files and folders to skip where a folder holds them.
    pub(crate) leave_out: &'a [PathBuf],
    /// Picks the split of a folder that `save_to_disk` wrote. Without one, such a folder is listed like any other.
    pub(crate) purpose: Option<Purpose>,
}

pub(crate) struct Entry {
    pub(crate) path: PathBuf,
    /// The user named this file or its saved data set, rather than a plain folder above it.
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
    pub(crate) fn of(paths: &[PathBuf], options: &ListingOptions<'_>) -> Result<Self> {
        let mut listing = Self { entries: Vec::new() };
        for path in paths {
            let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
            let metadata = path.metadata().map_err(|cause| Error::input(path, cause))?;
            if metadata.is_dir() {
                listing.add_tree(path, &metadata, options)?;
            } else {
                listing.entries.push(Entry { path: path.to_owned(), named: true, metadata });
            }
        }
        Ok(listing)
    }

    /// Follows links, but enters no folder twice, so loops end.
    fn add_tree(&mut self, root: &Path, metadata: &Metadata, options: &ListingOptions<'_>) -> Result<()> {
        let left_out = options.leave_out.iter().filter_map(|path| path.metadata().ok());
        let mut seen: HashSet<_> = left_out.map(|metadata| identity(&metadata)).collect();
        seen.insert(identity(metadata));
        let mut pending = self.enter(root, options)?;
        while let Some(path) = pending.pop() {
            let metadata = match path.metadata() {
                Ok(metadata) => metadata,
                Err(cause) if cause.raw_os_error() == Some(libc::ELOOP) => continue,
                Err(cause) if path.is_symlink() => {
                    return Err(Error::input(&path, format!("cannot follow the link: {cause}; fix or remove it")));
                }
                Err(cause) => return Err(Error::input(&path, cause)),
            };
            if metadata.is_file() && !seen.contains(&identity(&metadata)) {
                self.entries.push(Entry { path, named: false, metadata });
            } else if metadata.is_dir() && seen.insert(identity(&metadata)) && !holds_output(&path) {
                pending.extend(self.enter(&path, options)?);
            }
        }
        Ok(())
    }

    /// Adds the files of a saved data set, or returns what any other folder holds.
    fn enter(&mut self, folder: &Path, options: &ListingOptions<'_>) -> Result<Vec<PathBuf>> {
        let Some(purpose) = options.purpose else { return children(folder) };
        let Some(paths) = saved_dataset_files(folder, purpose)? else { return children(folder) };
        for path in paths {
            let incomplete = |cause| Error::input(&path, format!("{cause}; copy or save the data set again"));
            let metadata = path.metadata().map_err(incomplete)?;
            self.entries.push(Entry { path, named: true, metadata });
        }
        Ok(Vec::new())
    }

    /// A hash that changes when a file does, or the `settings` that it is read with. A pipe has none, as it can be read
    /// only once.
    pub(crate) fn key(&self, settings: &str) -> Option<Hash> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(settings.as_bytes());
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
