//! Looking at the start of a stream that cannot be rewound.

use std::io::{self, BufRead, BufReader, Cursor, Read};

/// How much of a file decides its compression, its encoding and most of its format.
const HEAD_LEN: usize = 1 << 16;

pub(crate) type Stream = Box<dyn BufRead>;

/// The first bytes of `stream`, and the whole stream again.
pub(crate) fn peek(mut stream: Stream) -> io::Result<(Vec<u8>, Stream)> {
    let mut head = Vec::new();
    stream.by_ref().take(HEAD_LEN as u64).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(stream))))
}

pub(crate) fn buffered(reader: impl Read + 'static) -> Stream {
    Box::new(BufReader::with_capacity(HEAD_LEN, reader))
}

/// Keeps all that is read through it, so that the stream can be read from its start once more.
pub(crate) struct Recorder {
    stream: Stream,
    recorded: Vec<u8>,
    /// A decoder need not repeat its error, and may seem to end well after one.
    failure: Option<io::Error>,
}

impl Recorder {
    pub(crate) fn new(stream: Stream) -> Self {
        Self { stream, recorded: Vec::new(), failure: None }
    }

    /// The whole stream again, unless reading it failed.
    pub(crate) fn rewind(self) -> io::Result<Stream> {
        match self.failure {
            Some(failure) => Err(failure),
            None => Ok(Box::new(Cursor::new(self.recorded).chain(self.stream))),
        }
    }
}

impl Read for Recorder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.stream.read(buffer) {
            Ok(len) => {
                self.recorded.extend_from_slice(&buffer[..len]);
                Ok(len)
            }
            Err(failure) => {
                let kind = failure.kind();
                self.failure = Some(failure);
                Err(kind.into())
            }
        }
    }
}
