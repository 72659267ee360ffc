//! SIGINT and SIGTERM.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use brood_proto::Stop;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::failure::{Failure, Result};
use crate::screen::log;

/// `timeout` and schedulers may send one signal twice, to the process and to its group.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(1);

/// Ends the process at a signal, with 128 plus its number, until a command has something to save.
pub struct Signals(Arc<Shared>);

#[derive(Default)]
struct Shared {
    stop: OnceLock<Stop>,
    first: OnceLock<(i32, Instant)>,
}

impl Signals {
    /// A container's first process ignores signals that it has no handler for, so every command has these.
    pub fn install() -> Result<Self> {
        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])
            .map_err(|cause| Failure::Other(format!("cannot handle signals: {cause}")))?;
        let shared = Arc::new(Shared::default());
        let this = Self(shared.clone());
        std::thread::spawn(move || signals.forever().for_each(|signal| shared.receive(signal)));
        Ok(this)
    }

    /// From now on a signal cancels the returned stop instead. A second Ctrl-C still ends the process at once.
    pub fn stop(&self) -> Stop {
        self.0.stop.get_or_init(Stop::new).clone()
    }

    /// The failure to end with, if a signal came.
    pub fn stopped(&self) -> Result<()> {
        self.0.first.get().map_or(Ok(()), |&(signal, _)| Err(Failure::Stopped(signal)))
    }
}

impl Shared {
    fn receive(&self, signal: i32) {
        let (_, since) = self.first.get_or_init(|| (signal, Instant::now()));
        match self.stop.get() {
            Some(stop) if signal == SIGTERM || since.elapsed() < DUPLICATE_WINDOW => stop.cancel(),
            _ => {
                log::clear_panel();
                signal_hook::low_level::exit(Failure::Stopped(signal).status().into())
            }
        }
    }
}
