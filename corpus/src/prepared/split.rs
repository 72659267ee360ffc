//! Text held out of a corpus, for a run that has none of its own to be scored on.
//!
//! The held-out text is up to 64 stripes, evenly spread, so that it samples every part of the corpus. The training
//! text must be one run of bytes, and the corpus may be too large to copy. So it is a private map of the prepared
//! file, cut short by the held-out length, with each stripe overwritten by a piece of the end that was cut off. Only
//! those pages are copied.
//!
//! A run's weights depend on this choice: changing it needs a new version of the recipe.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::MmapOptions;

use super::mapping::Mapping;
use super::{Corpus, HEADER_LEN};
use crate::error::{Error, Result};

const MAX_HELD_OUT: u64 = 4 << 20;
/// One byte in this many is held out, up to [`MAX_HELD_OUT`].
const ONE_IN: u64 = 20;
const MAX_STRIPES: u64 = 64;

/// A corpus in two parts, which have no byte in common.
#[derive(Clone)]
pub struct Split {
    /// The text to train on.
    pub train: Part,
    /// The text to score on.
    pub held_out: Part,
    pub(super) patched: Arc<PatchedMap>,
}

/// One part of a [`Split`]. Clones share its bytes.
#[derive(Clone)]
pub struct Part {
    bytes: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &(*self.bytes).as_ref()[self.range.clone()]
    }
}

/// The number of stripes in a corpus of `len` bytes, and the length of each.
fn stripes(len: u64) -> (u64, u64) {
    // A score needs two bytes: one to read and one to predict.
    let share = (len / ONE_IN).clamp(2, MAX_HELD_OUT).min(len / 2);
    match share / Split::STRIPE_UNIT {
        0 => (1, share),
        units => {
            let each = units.div_ceil(MAX_STRIPES);
            (units / each, each * Split::STRIPE_UNIT)
        }
    }
}

impl Split {
    /// Stripes are multiples of this many bytes. It decides what stored runs train on, so it cannot follow a model's
    /// scoring window: that must divide it, for no window to span two stripes.
    pub const STRIPE_UNIT: u64 = 1024;

    /// The lengths of the training text and of the held-out text, for a corpus of `len` bytes.
    pub fn lengths(len: u64) -> (u64, u64) {
        let (count, each) = stripes(len);
        (len - count * each, count * each)
    }
}

impl Corpus {
    /// Holds out a twentieth of the text, and at most 4 MiB. Which bytes those are depends on its length alone.
    pub fn split(&self) -> Result<Split> {
        let text = self.as_ref();
        let (count, each) = stripes(text.len() as u64);
        let (count, each) = (count as usize, each as usize);
        let train_len = text.len() - count * each;
        // Each stripe lies in the middle of its share of the training text.
        let starts = (0..count).map(|stripe| stripe * (train_len / count) + (train_len / count - each) / 2);
        let held_out: Vec<u8> = starts.clone().flat_map(|start| &text[start..][..each]).copied().collect();
        let patches = starts.zip((train_len..).step_by(each.max(1))).map(|(to, from)| Patch { to, from, len: each });
        let patched = PatchedMap::new(self, patches.collect())
            .map_err(|cause| Error::Storage(format!("cannot map {}: {cause}", self.path().display())))?;
        let patched = Arc::new(patched);
        Ok(Split {
            train: Part { bytes: patched.clone(), range: 0..train_len },
            held_out: Part { range: 0..held_out.len(), bytes: Arc::new(held_out) },
            patched,
        })
    }
}

/// A stripe, and the piece of the end that takes its place, as offsets in the text.
struct Patch {
    to: usize,
    from: usize,
    len: usize,
}

/// A private map of a corpus, with its stripes overwritten.
pub(super) struct PatchedMap {
    pub(super) corpus: Corpus,
    map: Mapping,
    patches: Vec<Patch>,
}

impl PatchedMap {
    /// Only the patched pages are made writable, since the kernel counts writable private pages against its limit on
    /// memory.
    #[allow(unsafe_code)]
    fn new(corpus: &Corpus, patches: Vec<Patch>) -> io::Result<Self> {
        let text = corpus.as_ref();
        // SAFETY: as for the corpus's own map.
        let map = unsafe { MmapOptions::new().len(HEADER_LEN + text.len()).map_copy_read_only(corpus.file()) }?;
        let base = map.as_ptr().cast_mut();
        let map = Mapping::new(map)?;
        // SAFETY: the call takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        for &Patch { to, from, len } in &patches {
            assert!(to + len <= text.len(), "a stripe lies within the corpus");
            let piece = text[from..][..len].to_vec();
            // Reading the stripe first finds a file that was cut short. A write to the zeros left then would crash.
            std::hint::black_box(map[HEADER_LEN + to..][..len].last().copied());
            if map.is_lost() {
                return Err(io::Error::other("it was cut short"));
            }
            let at = HEADER_LEN + to;
            let first = at - at % page;
            // SAFETY: the range starts on a page and lies within the map, which nothing borrows. It is private, so the
            // writes do not reach the file.
            unsafe {
                if libc::mprotect(base.add(first).cast(), at - first + len, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                    return Err(io::Error::last_os_error());
                }
                base.add(at).copy_from_nonoverlapping(piece.as_ptr(), len);
            }
        }
        Ok(Self { corpus: corpus.clone(), map, patches })
    }

    /// Truncating a file drops even the private copies of its pages, so writing the same bytes again undoes the patches.
    pub(super) fn has_its_patches(&self) -> bool {
        let is_in_place =
            |&Patch { to, from, len }: &Patch| self.as_ref()[to..][..len] == self.corpus.as_ref()[from..][..len];
        self.patches.iter().all(is_in_place)
    }

    pub(super) fn is_lost(&self) -> bool {
        self.map.is_lost()
    }
}

impl AsRef<[u8]> for PatchedMap {
    fn as_ref(&self) -> &[u8] {
        &self.map[HEADER_LEN..]
    }
}
