//! Looking at the start of a stream that cannot be rewound.

use std::io::{self, BufRead, Cursor, Read};

/// How much of a file decides what it is taken for.
const HEAD_LEN: u64 = 1 << 16;

pub(crate) type Stream = Box<dyn BufRead>;

/// The first bytes of `stream`, and the whole stream again.
pub(crate) fn peek(mut stream: Stream) -> io::Result<(Vec<u8>, Stream)> {
    let mut head = Vec::new();
    stream.by_ref().take(HEAD_LEN).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(stream))))
}

pub(crate) fn buffered(reader: impl Read + 'static) -> Stream {
    Box::new(io::BufReader::with_capacity(HEAD_LEN as usize, reader))
}
