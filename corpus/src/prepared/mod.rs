//! The prepared file: a header, and then the text.
//!
//! | Bytes  | Field |
//! |--------|-------|
//! | 0..8   | [`MAGIC`] |
//! | 8..16  | the format's version, little-endian |
//! | 16..24 | the text's length, little-endian |
//! | 24..56 | the text's BLAKE3 |
//! | 56..64 | the [`spot_check`] |

mod cache;
mod draft;
mod mapping;
mod split;
mod watch;

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use cache::{Cache, Incoming, Receive};
pub(crate) use draft::{Claim, Draft};
use mapping::Mapping;
use memmap2::Mmap;
pub use split::{Part, Split};
use watch::Stamp;
pub use watch::Watch;

use crate::error::{Error, Result};
use crate::hash::Hash;

/// The first byte is not UTF-8, so no text file starts this way.
pub(crate) const MAGIC: &[u8; 8] = b"\x89BROODC\n";
const VERSION: u64 = 1;
const HEADER_LEN: usize = 64;
const REMEDY: &str = "copy it again, or make a new one with `brood prepare`";

/// A run of bytes in a memory-mapped prepared file. Clones share the map. A [`Watch`] notices if the file changes.
#[derive(Clone)]
pub struct Corpus(Arc<Mapped>);

struct Mapped {
    file: File,
    map: Mapping,
    hash: Hash,
    /// From before the file was first read.
    stamp: Stamp,
    path: PathBuf,
}

impl Corpus {
    /// Maps a prepared file. It reads at most 1 MiB of it, whatever its size.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let unreadable = |cause: io::Error| Error::input(path, cause);
        // Opening a pipe would wait for its writer.
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(Error::input(path, "a prepared corpus must be a regular file"));
        }
        let file = File::open(path).map_err(unreadable)?;
        let stamp = Stamp::of(&file.metadata().map_err(unreadable)?);
        let map = map(&file).map_err(|cause| Error::Storage(format!("cannot map {}: {cause}", path.display())))?;
        let hash = check(&map).map_err(|cause| Error::input(path, cause))?;
        Ok(Self(Arc::new(Mapped { file, map, hash, stamp, path: path.canonicalize().map_err(unreadable)? })))
    }

    /// The BLAKE3 of the text.
    pub fn hash(&self) -> Hash {
        self.0.hash
    }

    /// The absolute path of the prepared file.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Reads all of the text, and checks it against its hash.
    pub(crate) fn verify(&self) -> Result<()> {
        if self.matches_hash() {
            return Ok(());
        }
        Err(Error::input(
            self.path(),
            format!("the prepared corpus no longer has the text that it was made with; {REMEDY}"),
        ))
    }

    fn matches_hash(&self) -> bool {
        if self.as_ref().len() > 1 << 30 {
            tracing::info!("checking {} against its hash", self.path().display());
        }
        Hash::from(blake3::hash(self.as_ref())) == self.hash()
    }

    fn file(&self) -> &File {
        &self.0.file
    }

    fn stamp(&self) -> Stamp {
        self.0.stamp
    }

    fn is_lost(&self) -> bool {
        self.0.map.is_lost()
    }
}

impl AsRef<[u8]> for Corpus {
    fn as_ref(&self) -> &[u8] {
        &self.0.map[HEADER_LEN..]
    }
}

impl fmt::Debug for Corpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Corpus").field("hash", &self.hash()).field("path", &self.path()).finish()
    }
}

/// Whether `path` is a regular file that starts as a prepared one does.
pub(crate) fn is_prepared(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && &start == MAGIC
}

#[allow(unsafe_code)]
fn map(file: &File) -> io::Result<Mapping> {
    // SAFETY: brood never changes a prepared file in place: a new one takes its name by a rename. If another program
    // does, any bytes are valid text, the map stays readable, and a `Watch` discards what was made of them.
    Mapping::new(unsafe { Mmap::map(file) }?)
}

fn header(text: &[u8], hash: Hash) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &(text.len() as u64).to_le_bytes(), &hash.0, &spot_check(text, hash)].concat()
}

/// A checksum of the hash and of 16 stretches of the text, from its start to its end. It finds a copy that was cut
/// short into a file of full size, and any damage to a text of up to 1 MiB.
fn spot_check(text: &[u8], hash: Hash) -> [u8; 8] {
    const SPOTS: usize = 16;
    let len = text.len().div_ceil(SPOTS).min(1 << 16);
    let mut hasher = blake3::Hasher::new_keyed(&hash.0);
    for spot in 0..SPOTS {
        hasher.update(&text[(text.len() - len) * spot / (SPOTS - 1)..][..len]);
    }
    let mut check = [0; 8];
    hasher.finalize_xof().fill(&mut check);
    check
}

fn check(file: &[u8]) -> std::result::Result<Hash, String> {
    let Some((found, text)) = file.split_at_checked(HEADER_LEN).filter(|_| file.starts_with(MAGIC)) else {
        return Err(format!("not a whole prepared corpus; {REMEDY}"));
    };
    let word = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| found[at + i]));
    let version = word(8);
    let len = word(16);
    let hash = Hash(std::array::from_fn(|i| found[24 + i]));
    if version != VERSION {
        return Err(format!("a prepared corpus of version {version}, but this brood reads {VERSION}; upgrade brood"));
    }
    if len != text.len() as u64 {
        return Err(format!("the prepared corpus should hold {len} bytes, but holds {}; {REMEDY}", text.len()));
    }
    if found != header(text, hash) {
        return Err(format!("the prepared corpus is damaged; {REMEDY}"));
    }
    Ok(hash)
}
