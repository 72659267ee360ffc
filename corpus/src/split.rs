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

use memmap2::{Mmap, MmapOptions};

use crate::error::{Error, Result};
use crate::prepared::{Corpus, HEADER_LEN};

const MOST_HELD_OUT: u64 = 4 << 20;
/// One byte in this many is held out, up to [`MOST_HELD_OUT`].
const ONE_IN: u64 = 20;
const MOST_STRIPES: u64 = 64;
/// Held-out text is scored in windows of this many bytes, so with stripes of whole windows none starts mid-window.
const WINDOW: u64 = 1024;

/// A corpus in two parts, which have no byte in common.
#[derive(Clone)]
pub struct Split {
    /// The text to train on.
    pub train: Part,
    /// The text to score on.
    pub held_out: Part,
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
    let share = (len / ONE_IN).clamp(2, MOST_HELD_OUT).min(len / 2);
    match share / WINDOW {
        0 => (1, share),
        windows => {
            let each = windows.div_ceil(MOST_STRIPES);
            (windows / each, each * WINDOW)
        }
    }
}

impl Split {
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
        let patches = starts.map(|start| HEADER_LEN + start).zip(text[train_len..].chunks(each.max(1)));
        let map = patched_map(self, patches)
            .map_err(|cause| Error::Storage(format!("cannot map {}: {cause}", self.path().display())))?;
        Ok(Split {
            train: Part { bytes: Arc::new(map), range: HEADER_LEN..HEADER_LEN + train_len },
            held_out: Part { range: 0..held_out.len(), bytes: Arc::new(held_out) },
        })
    }
}

/// A private map of the prepared file, with other bytes at some offsets. Only the patched pages are made writable,
/// since the kernel counts writable private pages against its limit on memory.
#[allow(unsafe_code)]
fn patched_map<'a>(corpus: &Corpus, patches: impl Iterator<Item = (usize, &'a [u8])>) -> io::Result<Mmap> {
    // SAFETY: a prepared file is never changed in place.
    let map = unsafe { MmapOptions::new().map_copy_read_only(corpus.file()) }?;
    // SAFETY: the call takes no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (base, len) = (map.as_ptr().cast_mut(), map.len());
    for (at, patch) in patches {
        assert!(at + patch.len() <= len, "a stripe lies within the corpus");
        let first = at - at % page;
        // SAFETY: the range starts on a page and lies within the map, which nothing borrows. It is private, so the
        // writes reach neither the file nor `patch`, which belongs to another map.
        unsafe {
            if libc::mprotect(base.add(first).cast(), at - first + patch.len(), libc::PROT_READ | libc::PROT_WRITE) != 0
            {
                return Err(io::Error::last_os_error());
            }
            base.add(at).copy_from_nonoverlapping(patch.as_ptr(), patch.len());
        }
    }
    Ok(map)
}
