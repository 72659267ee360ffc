//! The socket to a Python that holds rewards. It carries a line of JSON each way for each request.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::call::Wait;
use crate::error::{Error, Fault};
use crate::pool::POLL;

/// A Python that answers the requests of `host.py`.
pub(super) trait Host {
    fn has_ended(&mut self) -> bool;

    /// Sends one line, and returns the line that comes back.
    fn request(&mut self, line: &[u8], timeout: Duration, wait: &mut dyn FnMut() -> Wait) -> Result<Vec<u8>, NoReply>;
}

/// Why a request got no reply. The host is of no use after it.
pub(super) enum NoReply {
    Fault(Fault),
    /// No answer is at fault, and no other host can take its place.
    Lost(Error),
    GaveUp,
}

/// A request under way.
pub(super) struct Exchange<'a> {
    unsent: &'a [u8],
    reply: Vec<u8>,
}

impl<'a> Exchange<'a> {
    pub(super) fn new(line: &'a [u8]) -> Self {
        Self { unsent: line, reply: Vec::new() }
    }

    /// The reply, once it is whole.
    pub(super) fn take_reply(&mut self) -> Option<Vec<u8>> {
        self.reply.ends_with(b"\n").then(|| std::mem::take(&mut self.reply))
    }
}

pub(super) struct Channel(BufReader<UnixStream>);

impl Channel {
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_read_timeout(Some(POLL))?;
        socket.set_write_timeout(Some(POLL))?;
        Ok(Self(BufReader::new(socket)))
    }

    /// Moves some bytes, for at most [`POLL`] without any, and tells whether the other end is still there.
    pub(super) fn advance(&mut self, exchange: &mut Exchange<'_>) -> bool {
        let moved = if exchange.unsent.is_empty() {
            self.0.read_until(b'\n', &mut exchange.reply)
        } else {
            self.0.get_mut().write(exchange.unsent).inspect(|&len| exchange.unsent = &exchange.unsent[len..])
        };
        match moved {
            Ok(len) => len > 0,
            Err(cause) => matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
    }

    pub(super) fn close(&self) -> io::Result<()> {
        self.0.get_ref().shutdown(Shutdown::Both)
    }
}
