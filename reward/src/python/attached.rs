//! The Python process that started brood through `ESTrainer`. It names its socket in place of an interpreter, and runs
//! the rewards itself, since they may be closures.

use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use super::channel::{Channel, Exchange, Host, NoReply};
use crate::call::Wait;
use crate::error::{Error, Result};

pub(super) struct Attached(Channel);

impl Attached {
    pub(super) fn listens_at(python: &Path) -> bool {
        python.metadata().is_ok_and(|metadata| metadata.file_type().is_socket())
    }

    pub(super) fn connect(socket: &Path) -> Result<Self> {
        let channel = UnixStream::connect(socket).and_then(Channel::new);
        channel.map(Self).map_err(|cause| Error::system(format!("cannot reach the Python that started brood: {cause}")))
    }
}

impl Host for Attached {
    fn has_ended(&mut self) -> bool {
        false
    }

    /// There is no timeout, since the user's own process cannot be killed and started again.
    fn request(
        &mut self,
        line: &[u8],
        _: Duration,
        wait: &mut dyn FnMut() -> Wait,
    ) -> std::result::Result<Vec<u8>, NoReply> {
        let mut exchange = Exchange::new(line);
        while self.0.advance(&mut exchange) {
            if let Some(reply) = exchange.take_reply() {
                return Ok(reply);
            }
            if wait() == Wait::GiveUp {
                return Err(NoReply::GaveUp);
            }
        }
        Err(NoReply::Lost(Error::system("the Python that started brood has ended")))
    }
}
