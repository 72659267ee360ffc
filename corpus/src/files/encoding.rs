//! UTF-16 and UTF-32 read as UTF-8.

use std::io::{self, BufRead, Read};

use super::stream::{Stream, buffered};

/// An encoding whose units are wider than a byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WideEncoding {
    /// Bytes in a unit: 2 or 4.
    width: usize,
    big_endian: bool,
}

/// UTF-32 comes first, because its little-endian BOM starts with that of UTF-16.
const ENCODINGS: [WideEncoding; 4] = [
    WideEncoding { width: 4, big_endian: false },
    WideEncoding { width: 4, big_endian: true },
    WideEncoding { width: 2, big_endian: false },
    WideEncoding { width: 2, big_endian: true },
];

impl WideEncoding {
    /// The encoding that a BOM names, or else the one that the start of the file plainly has.
    pub(crate) fn detect(head: &[u8]) -> Option<Self> {
        let marked = ENCODINGS.into_iter().find(|encoding| encoding.units(head).next() == Some(0xfeff));
        marked.or_else(|| ENCODINGS.into_iter().find(|encoding| encoding.fits(head)))
    }

    fn units(self, bytes: &[u8]) -> impl Iterator<Item = u32> + Clone {
        let push = |unit: u32, byte: &u8| unit << 8 | u32::from(*byte);
        bytes.chunks_exact(self.width).map(move |bytes| match self.big_endian {
            true => bytes.iter().fold(0, push),
            false => bytes.iter().rev().fold(0, push),
        })
    }

    /// Text in any script has some ASCII, if only its line ends, and next to no control codes. In the wrong byte order
    /// that ASCII shows as units whose low byte is zero.
    fn fits(self, head: &[u8]) -> bool {
        let count = |test: fn(u32) -> bool| self.units(head).filter(|&unit| test(unit)).count();
        let all = head.len() / self.width;
        let ascii = count(|unit| matches!(unit, 9..=13 | 0x20..=0x7e));
        let never = count(|unit| unit == 0 || unit > 0x10_ffff);
        let control = count(|unit| matches!(unit, 1..=8 | 14..=0x1f));
        let swapped = count(|unit| unit & 0xff == 0 && matches!(unit >> 8, 9..=13 | 0x20..=0x2f | 0x61..=0x7a));
        ascii >= 2 && ascii > all / 256 && ascii > 2 * swapped && never == 0 && control <= all / 64
    }

    /// As much of `head` as is whole and valid.
    pub(crate) fn decode_head(self, head: &[u8]) -> Vec<u8> {
        let mut text = Vec::new();
        let _ = self.decoder(head).read_to_end(&mut text);
        text
    }

    pub(crate) fn open(self, stream: Stream) -> Stream {
        buffered(self.decoder(stream))
    }

    pub(crate) fn decoder(self, stream: impl BufRead) -> impl Read {
        Decoder { stream, encoding: self, undecoded: Vec::new(), high: None, decoded: Default::default(), line: 1 }
    }
}

/// A small file's text, without its BOM and with plain line ends, whichever Unicode encoding it was saved in.
pub fn clean_text(bytes: Vec<u8>) -> io::Result<String> {
    let text = match WideEncoding::detect(&bytes) {
        Some(encoding) => io::read_to_string(encoding.decoder(&bytes[..]))?,
        None => String::from_utf8(bytes).map_err(|error| {
            let line = 1 + memchr::memchr_iter(b'\n', &error.as_bytes()[..error.utf8_error().valid_up_to()]).count();
            io::Error::other(format!("line {line} is not UTF-8; save the file as UTF-8"))
        })?,
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

struct Decoder<R> {
    stream: R,
    encoding: WideEncoding,
    /// The start of a unit whose end is not read yet.
    undecoded: Vec<u8>,
    /// A high surrogate that waits for its low one.
    high: Option<u32>,
    decoded: io::Cursor<Vec<u8>>,
    line: u64,
}

impl<R: BufRead> Decoder<R> {
    fn invalid(&self) -> io::Error {
        let bits = 8 * self.encoding.width;
        io::Error::other(format!("line {} is not valid UTF-{bits}; save the file as UTF-8", self.line))
    }

    /// Decodes the stream's next bytes, and tells whether it had any.
    fn refill(&mut self) -> io::Result<bool> {
        let read = self.stream.fill_buf()?.len();
        if read == 0 {
            return if self.undecoded.is_empty() && self.high.is_none() { Ok(false) } else { Err(self.invalid()) };
        }
        self.undecoded.extend_from_slice(self.stream.fill_buf()?);
        self.stream.consume(read);
        let mut text = String::with_capacity(self.undecoded.len());
        for unit in self.encoding.units(&self.undecoded) {
            let code = match (self.high.take(), unit) {
                (None, 0xd800..0xdc00) => {
                    self.high = Some(unit);
                    continue;
                }
                (Some(high), 0xdc00..0xe000) => 0x1_0000 + ((high & 0x3ff) << 10 | unit & 0x3ff),
                (Some(_), _) => return Err(self.invalid()),
                (None, _) => unit,
            };
            text.push(char::from_u32(code).ok_or_else(|| self.invalid())?);
            self.line += u64::from(code == u32::from(b'\n'));
        }
        self.undecoded.drain(..self.undecoded.len() / self.encoding.width * self.encoding.width);
        self.decoded = io::Cursor::new(text.into_bytes());
        Ok(true)
    }
}

impl<R: BufRead> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoded.fill_buf()?.is_empty() && self.refill()? {}
        self.decoded.read(buffer)
    }
}
