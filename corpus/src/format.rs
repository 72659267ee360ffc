//! What a file is, from its name and its first bytes.

use std::fs::File;
use std::io;
use std::path::Path;

use crate::compression::Compression;
use crate::documents::BOM;
use crate::encoding::Wide;
use crate::head::{Stream, buffered, peek};
use crate::sources::Sources;
use crate::{jsonl, prepared};

/// A file, ready to be read as what it is. Text comes as UTF-8 unless it is wanted raw.
pub(crate) enum Content {
    Text(Stream),
    Binary(Stream),
    JsonLines(Stream),
    /// The stream is needed where the file cannot be read in place: from a pipe, or through a compression.
    Parquet(Option<Stream>),
    Prepared,
    /// A format that brood does not read: what it is, and what to do about it.
    Foreign(&'static str),
}

/// A download may be compressed once more on its way. No real file has more layers than this.
const MOST_LAYERS: usize = 3;

pub(crate) fn open(path: &Path, sources: &Sources) -> io::Result<Content> {
    let file = File::open(path)?;
    let mut in_place = file.metadata()?.is_file();
    let mut name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let (mut head, mut stream) = peek(buffered(file))?;
    if head.starts_with(LFS_POINTER) && !sources.raw {
        return Err(io::Error::other("a Git LFS pointer, not the data; run `git lfs pull`"));
    }
    for layer in 0.. {
        // `.parquet.gzip` names the codec inside the file.
        let by_name = extension(&name).and_then(Compression::from_extension).filter(|_| !head.starts_with(PARQUET));
        let by_head = Compression::from_head(&head).filter(|_| by_name.is_some() || !sources.raw);
        let Some(compression) = by_head.or(by_name) else { break };
        if layer == MOST_LAYERS {
            return Err(io::Error::other(format!("compressed more than {MOST_LAYERS} times over; unpack it first")));
        }
        if by_name.is_some() {
            name.truncate(name.rfind('.').unwrap_or_default());
        }
        (head, stream) = peek(compression.open(stream)?)?;
        in_place = false;
    }
    let extension = extension(&name);
    if head.starts_with(prepared::MAGIC) {
        return Ok(if in_place { Content::Prepared } else { Content::Foreign(PACKED_CORPUS) });
    }
    if matches!(extension, Some("parquet" | "pq")) || head.starts_with(PARQUET) {
        return Ok(Content::Parquet((!in_place).then_some(stream)));
    }
    let json_lines = matches!(extension, Some("jsonl" | "ndjson" | "jsonlines"));
    if sources.raw && !json_lines && extension != Some("json") {
        return Ok(Content::Text(stream));
    }
    if let Some(what) = foreign(&head) {
        return Ok(Content::Foreign(what));
    }
    let wide = Wide::detect(&head);
    let decoded = wide.map(|wide| wide.decode_head(&head));
    let text = decoded.as_deref().unwrap_or(&head);
    let text = text.strip_prefix(BOM).unwrap_or(text);
    let json_lines = json_lines || (may_be_json(extension) && jsonl::detect(text, &sources.text_field)?);
    if let Some(wide) = wide.filter(|_| json_lines || !sources.raw) {
        stream = peek(wide.open(stream))?.1;
    }
    Ok(match json_lines {
        true => Content::JsonLines(stream),
        false if !sources.raw && is_binary(text) => Content::Binary(stream),
        false => Content::Text(stream),
    })
}

const PARQUET: &[u8] = b"PAR1\x15";
const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";
const PACKED_CORPUS: &str = "a prepared corpus that is compressed or piped; unpack it to a file";

fn extension(name: &str) -> Option<&str> {
    name.rsplit_once('.').map(|(_, extension)| extension)
}

/// Data sets often ship JSON lines as `.json`, and pipes and numbered shards have no telling name.
fn may_be_json(extension: Option<&str>) -> bool {
    extension.is_none_or(|extension| extension.starts_with("json") || extension.starts_with(|c: char| c.is_numeric()))
}

/// Text may have a stray NUL, but not among many control codes, or bytes that are not UTF-8.
fn is_binary(head: &[u8]) -> bool {
    let head = &head[..head.len().min(8192)];
    let controls = || head.iter().filter(|byte| matches!(byte, 0..=8 | 14..=26)).count();
    let is_utf8 = || std::str::from_utf8(head).err().is_none_or(|error| error.error_len().is_none());
    memchr::memchr(0, head).is_some() && (controls() > 1 + head.len() / 32 || !is_utf8())
}

fn foreign(head: &[u8]) -> Option<&'static str> {
    let at = |offset: usize, magic: &[u8]| head.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    Some(match head {
        _ if at(257, b"ustar\0") || at(257, b"ustar  \0") => "a tar archive; unpack it and pass the folder",
        [b'P', b'K', 3, 4, ..] => "a zip archive or an office document; unpack it, or save it as plain text",
        [b'7', b'z', 0xbc, 0xaf, ..] | [b'R', b'a', b'r', b'!', 0x1a, ..] => {
            "an archive; unpack it and pass the folder"
        }
        [b'B', b'Z', b'h', ..] if at(4, b"1AY&SY") => "a bzip2 file; unpack it, or compress it with gzip, zstd or xz",
        [4, 0x22, 0x4d, 0x18, ..] => "an LZ4 file; unpack it, or compress it with gzip, zstd or xz",
        [b'%', b'P', b'D', b'F', b'-', ..] => "a PDF document; extract its text first",
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] | [0xff, 0xff, 0xff, 0xff, _, _, _, 0, ..] => {
            "an Arrow file; export it as Parquet or JSON lines"
        }
        _ => return None,
    })
}
