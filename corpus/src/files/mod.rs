//! Users' files, found, unpacked and decoded, before they are read as text or as records.

mod compression;
mod encoding;
mod listing;
mod saved_dataset;
mod stream;

use std::fs::File;
use std::io::{self, BufRead};
use std::path::Path;
use std::sync::Arc;

use compression::Compression;
use encoding::WideEncoding;
pub use encoding::clean_text;
pub(crate) use listing::{CACHE_TAG, Entry, Listing, ListingOptions};
pub use saved_dataset::{Purpose, saved_dataset_files};
pub(crate) use stream::Stream;
use stream::{Recorder, buffered, peek};

use crate::error::{Error, Result};

pub(crate) const BOM: &[u8] = b"\xef\xbb\xbf";
pub(crate) const PARQUET_MAGIC: &[u8] = b"PAR1\x15";
const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";
/// A download may be compressed once more on its way. No real file has more layers than this.
const MAX_LAYERS: usize = 3;

/// An open file or pipe, with its compression undone.
pub struct DataFile {
    pub(crate) path: Arc<Path>,
    /// In lower case, and under those of the compression: `jsonl` for `A.JSONL.gz`.
    pub(crate) extension: Option<String>,
    /// The first bytes of `stream`.
    pub(crate) head: Vec<u8>,
    pub(crate) stream: Stream,
    /// The bytes at `path` are those of `stream`, so they can be read in any order.
    pub(crate) in_place: bool,
}

impl DataFile {
    /// Opens a file or a pipe. `-` is standard input.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, false)
    }

    /// Where the file is wanted `raw`, its first bytes alone do not make it a compressed file or a Git LFS pointer.
    pub(crate) fn open_with(path: &Path, raw: bool) -> Result<Self> {
        Self::unpack(path, raw).map_err(|cause| Error::input(path, cause))
    }

    fn unpack(path: &Path, raw: bool) -> io::Result<Self> {
        let (source, mut in_place) = if path == "-" {
            (buffered(io::stdin()), false)
        } else {
            let file = File::open(path)?;
            let is_regular = file.metadata()?.is_file();
            (buffered(file), is_regular)
        };
        let (mut head, mut stream) = peek(source)?;
        if head.starts_with(LFS_POINTER) && !raw {
            return Err(io::Error::other("a Git LFS pointer, not the data; run `git lfs pull`"));
        }
        let mut name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let mut layers = 0;
        // `.parquet.gzip` names the codec inside the file, and no layer around it.
        while !head.starts_with(PARQUET_MAGIC) {
            let by_name = extension(&name).and_then(Compression::from_extension);
            let by_head = if raw && by_name.is_none() { None } else { Compression::from_head(&head) };
            let Some(compression) = by_head.or(by_name) else { break };
            layers += 1;
            if layers > MAX_LAYERS {
                let cause = format!("compressed more than {MAX_LAYERS} times over; unpack it first");
                return Err(io::Error::other(cause));
            }
            if by_name.is_some() {
                name.truncate(name.rfind('.').unwrap_or_default());
            }
            (head, stream) = peek(compression.open(stream)?)?;
            in_place = false;
        }
        Ok(Self { path: path.into(), extension: extension(&name).map(str::to_owned), head, stream, in_place })
    }

    /// Text that is in memory already, under the name of the file that it came from.
    pub fn from_text(path: &Path, text: String) -> Self {
        let stream = Box::new(io::Cursor::new(text.into_bytes()));
        Self { path: path.into(), extension: None, head: Vec::new(), stream, in_place: false }
    }

    /// The last extension under those of the compression, in lower case.
    pub fn extension(&self) -> Option<&str> {
        self.extension.as_deref()
    }

    /// The unpacked bytes.
    pub fn into_bytes(self) -> impl BufRead {
        self.stream
    }

    /// The start of the file as UTF-8, without a BOM.
    pub(crate) fn text_head(&self) -> Vec<u8> {
        let text = match WideEncoding::detect(&self.head) {
            Some(encoding) => encoding.decode_head(&self.head),
            None => self.head.clone(),
        };
        text.strip_prefix(BOM).unwrap_or(&text).to_vec()
    }

    /// The bytes as UTF-8, whichever Unicode encoding they were saved in.
    pub(crate) fn into_utf8(self) -> Result<Stream> {
        let Some(encoding) = WideEncoding::detect(&self.head) else { return Ok(self.stream) };
        // Peeking puts the whole of the BOM into the first piece that is read.
        let (_, stream) = peek(encoding.open(self.stream)).map_err(|cause| Error::input(&self.path, cause))?;
        Ok(stream)
    }

    /// Lets `read` take as much of the file as it needs, as UTF-8, and gives the file back unread.
    pub(crate) fn look_ahead<T>(self, read: impl FnOnce(&mut dyn BufRead) -> T) -> Result<(T, Self)> {
        let mut recorder = Recorder::new(self.stream);
        let mut bytes = io::BufReader::new(&mut recorder);
        let found = match WideEncoding::detect(&self.head) {
            Some(encoding) => read(&mut io::BufReader::new(encoding.decoder(bytes))),
            None => read(&mut bytes),
        };
        let stream = recorder.rewind().map_err(|cause| Error::input(&self.path, cause))?;
        Ok((found, Self { stream, ..self }))
    }

    /// If this is a format that brood does not read: what it is, and what to do about it.
    pub fn unsupported_format(&self) -> Option<&'static str> {
        let at = |offset: usize, magic: &[u8]| self.head.get(offset..).is_some_and(|rest| rest.starts_with(magic));
        Some(match self.head[..] {
            _ if at(257, b"ustar\0") || at(257, b"ustar  \0") => "a tar archive; unpack it and pass the folder",
            [b'P', b'K', 3, 4, ..] => "a zip archive or an office document; unpack it, or save it as text or CSV",
            [b'7', b'z', 0xbc, 0xaf, ..] | [b'R', b'a', b'r', b'!', 0x1a, ..] => {
                "an archive; unpack it and pass the folder"
            }
            [b'B', b'Z', b'h', ..] if at(4, b"1AY&SY") => {
                "a bzip2 file; unpack it, or compress it with gzip, zstd or xz"
            }
            [4, 0x22, 0x4d, 0x18, ..] => "an LZ4 file; unpack it, or compress it with gzip, zstd or xz",
            [b'%', b'P', b'D', b'F', b'-', ..] => "a PDF document; extract its text first",
            _ => return None,
        })
    }
}

fn extension(name: &str) -> Option<&str> {
    name.rsplit_once('.').map(|(_, extension)| extension)
}
