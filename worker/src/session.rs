//! A worker's life: one session after another, until the run ends or the coordinator stays away.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use brood_corpus::Cache;
use brood_proto::wire::{Hello, PROTOCOL};
use brood_proto::{Credentials, Error, Server, Stop};

use crate::link::{End, Link};
use crate::orders::Worker;
use crate::reactor::Reactor;
use crate::task::Backend;

/// The default of [`Options::give_up_after`]. A scheduler may take minutes to restart a coordinator.
pub const GIVE_UP_AFTER: Duration = Duration::from_secs(600);

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

/// How long a GPU's thread polls for its next order before it sleeps. A CPU's cores have better things to do.
const SPIN: Duration = Duration::from_micros(500);

/// The choices of [`run`].
#[derive(Clone, Debug)]
pub struct Options {
    /// The coordinator.
    pub server: Server,
    /// The token, and whom to trust.
    pub credentials: Credentials,
    /// Where the node's workers keep text that they have fetched.
    pub cache_dir: PathBuf,
    /// In logs and in the status. By default the host, the process and a count.
    pub name: Option<String>,
    /// How long to go on trying without reaching the coordinator.
    pub give_up_after: Duration,
}

/// How a worker ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The run is finished.
    Finished,
    /// Its `stop` was cancelled.
    Stopped,
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}

fn default_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let (system, count) = (rustix::system::uname(), COUNT.fetch_add(1, Ordering::Relaxed));
    format!("{}-{}-{count}", system.nodename().to_string_lossy(), std::process::id())
}

/// Trains on `backend` for a coordinator, reconnecting as needed. It notices `stop` between orders.
pub fn run(backend: impl Backend, options: &Options, stop: &Stop) -> Result<Exit, Error> {
    let reactor = Reactor::new().map_err(|error| Error::Failure(format!("cannot start a worker: {error}")))?;
    let (name, server) = (options.name.clone().unwrap_or_else(default_name), &options.server);
    let hello = Hello { protocol: PROTOCOL, name: name.clone(), device: backend.name(), instance: random() };
    let mut worker = Worker { backend, cache: Cache::new(&options.cache_dir), post: None };
    let (mut lost_at, mut backoff) = (Instant::now(), FIRST_BACKOFF);
    loop {
        let end = match Link::open(&reactor, stop, server, &options.credentials, hello.clone()) {
            Ok(link) => {
                tracing::debug!("{name} has joined {server}");
                let end = serve(&mut worker, link);
                (lost_at, backoff) = (Instant::now(), FIRST_BACKOFF);
                end
            }
            Err(end) => end,
        };
        let cause = match end {
            End::Lost(cause) if !server.has_finished() => cause,
            End::Finished | End::Lost(_) => return Ok(Exit::Finished),
            End::Stopped => return Ok(Exit::Stopped),
            End::Fatal(error) => return Err(error),
        };
        let limit = options.give_up_after.as_secs_f64();
        if lost_at.elapsed() > options.give_up_after {
            return Err(Error::Failure(format!("gave up on the coordinator at {server} after {limit} s: {cause}")));
        }
        if backoff == FIRST_BACKOFF {
            tracing::warn!("{name} has no coordinator at {server}, and keeps trying for {limit} s: {cause}");
        }
        // Jitter keeps a fleet from dialling all at once.
        let pause = backoff.mul_f64(0.5 + (random() % 512) as f64 / 1024.0);
        reactor.wait(stop.run_until_cancelled(async { tokio::time::sleep(pause).await }));
        backoff = LONGEST_BACKOFF.min(2 * backoff);
    }
}

fn serve(worker: &mut Worker<impl Backend>, mut link: Link) -> End {
    let spin = if worker.backend.granule() > 1 { SPIN } else { Duration::ZERO };
    let end = loop {
        if let Err(end) = link.receive(spin).and_then(|delivery| worker.obey(delivery, &mut link)) {
            break end;
        }
    };
    worker.leave_group();
    if let End::Fatal(error) = &end {
        link.leave(error.to_string());
    }
    end
}
