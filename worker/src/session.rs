//! A worker's life: one session after another, until the run ends or the coordinator stays away.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use brood_corpus::Cache;
use brood_proto::wire::{Hello, PROTOCOL, order, report};
use brood_proto::{Credentials, Error, Server, Stop, random_u64};

use crate::link::{Link, SessionEnd};
use crate::live::{IDLE_POLL, Live};
use crate::orders::{Worker, from_device};
use crate::reactor::Reactor;
use crate::tasks::Backend;

/// The default of [`Options::give_up_after`]. A scheduler may take minutes to restart a coordinator.
pub const GIVE_UP_AFTER: Duration = Duration::from_secs(600);

const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// How long a GPU's thread polls for its next order before it sleeps. A CPU's cores have better things to do.
const SPIN: Duration = Duration::from_micros(500);

/// The choices of [`run`] and [`decode`](crate::decode).
#[derive(Clone, Debug)]
pub struct Options {
    /// The coordinator.
    pub server: Server,
    /// The token, and whom to trust.
    pub credentials: Credentials,
    /// Where the node's workers keep data that they have fetched.
    pub cache_dir: PathBuf,
    /// In logs and in the status. By default the host, the process and a count.
    pub name: Option<String>,
    /// How long to go on trying without reaching the coordinator.
    pub give_up_after: Duration,
}

/// How a worker ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The run is finished.
    Finished,
    /// Its `stop` was cancelled.
    Stopped,
    /// The whole run has stopped because of this input, such as a reward that raises. The coordinator reports it too.
    BadInput(String),
}

fn default_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let system = rustix::system::uname();
    let count = COUNT.fetch_add(1, Ordering::Relaxed);
    format!("{}-{}-{count}", system.nodename().to_string_lossy(), std::process::id())
}

impl Options {
    pub(crate) fn hello(&self, device: String) -> Hello {
        Hello {
            protocol: PROTOCOL,
            name: self.name.clone().unwrap_or_else(default_name),
            device,
            instance: random_u64(),
        }
    }
}

/// The pauses between tries to reach a coordinator, from the moment that it was lost.
pub(crate) struct Backoff {
    lost_at: Instant,
    next: Duration,
}

impl Backoff {
    pub fn new() -> Self {
        Self { lost_at: Instant::now(), next: FIRST_BACKOFF }
    }

    /// The next pause, unless it is time to give up. Given a name to `log_as`, it logs the first failure under that.
    pub fn pause(&mut self, options: &Options, log_as: Option<&str>, cause: &str) -> Result<Duration, Error> {
        let server = &options.server;
        let limit = options.give_up_after.as_secs_f64();
        if self.lost_at.elapsed() > options.give_up_after {
            return Err(Error::Failure(format!("gave up on the coordinator at {server} after {limit} s: {cause}")));
        }
        if let Some(name) = log_as.filter(|_| self.next == FIRST_BACKOFF) {
            tracing::warn!("{name} has no coordinator at {server}, and keeps trying for {limit} s: {cause}");
        }
        // Jitter keeps a fleet from dialling all at once.
        let pause = self.next.mul_f64(0.5 + (random_u64() % 512) as f64 / 1024.0);
        self.next = MAX_BACKOFF.min(2 * self.next);
        Ok(pause)
    }
}

/// Trains on `backend` for a coordinator, reconnecting as needed. It notices `stop` between orders, and
/// between the forward passes of rollouts.
pub fn run(backend: impl Backend, options: &Options, stop: &Stop) -> Result<Exit, Error> {
    let reactor = Reactor::new().map_err(|error| Error::Failure(format!("cannot start a worker: {error}")))?;
    let hello = options.hello(backend.name());
    let name = &hello.name;
    let server = &options.server;
    let options = &Options { name: Some(name.clone()), ..options.clone() };
    let mut worker = Worker { backend, cache: Cache::new(&options.cache_dir), current: None };
    let mut backoff = Backoff::new();
    loop {
        let end = match Link::open(&reactor, stop, server, &options.credentials, hello.clone()) {
            Ok(link) => {
                tracing::debug!("{name} has joined {server}");
                let end = serve(&mut worker, link, options);
                backoff = Backoff::new();
                end
            }
            Err(end) => end,
        };
        if let Err(stuck) = worker.backend.check_not_stuck() {
            // Freeing the device's memory would wait for it too.
            std::mem::forget(worker);
            return if matches!(end, SessionEnd::Finished) { Ok(Exit::Finished) } else { Err(from_device(stuck)) };
        }
        let cause = match end {
            SessionEnd::Lost(cause) if !server.has_finished() => cause,
            SessionEnd::Finished | SessionEnd::Lost(_) => return Ok(Exit::Finished),
            SessionEnd::Stopped => return Ok(Exit::Stopped),
            SessionEnd::Fatal(error) => return Err(error),
            SessionEnd::BadInput(reason) | SessionEnd::Aborted(reason) => return Ok(Exit::BadInput(reason)),
        };
        let pause = backoff.pause(options, Some(name), &cause)?;
        reactor.wait(stop.run_until_cancelled(async { tokio::time::sleep(pause).await }));
    }
}

fn serve(worker: &mut Worker<impl Backend>, mut link: Link, options: &Options) -> SessionEnd {
    let mut live = Live::default();
    let Err(end) = execute_orders(worker, &mut link, &mut live, options);
    worker.leave_group();
    let mut drain_timeout = Duration::ZERO;
    match &end {
        SessionEnd::Fatal(error) => link.leave(report::Kind::Failed(error.to_string())),
        SessionEnd::BadInput(reason) => link.leave(report::Kind::BadInput(reason.clone())),
        SessionEnd::Finished => {
            drain_timeout = link.live_drain().unwrap_or_default();
            drop(link);
        }
        _ => {}
    }
    live.finish(worker.task(), drain_timeout);
    end
}

fn execute_orders(
    worker: &mut Worker<impl Backend>,
    link: &mut Link,
    live: &mut Live,
    options: &Options,
) -> Result<Infallible, SessionEnd> {
    let is_gpu = worker.backend.is_gpu();
    let follow = |worker: &mut Worker<_>, link: &Link, live: &mut Live, next: Option<&order::Kind>| {
        let is_wanted = link.live_drain().is_some() && worker.can_serve(next);
        // A GPU's thread may have only one core, and must not wait for it.
        worker.task().filter(|_| is_wanted).map_or(Ok(()), |(task, step)| live.follow(task, step, options, is_gpu))
    };
    loop {
        serve_until_ordered(worker, link, live)?;
        let received = link.receive(if is_gpu { SPIN } else { Duration::ZERO })?;
        if !live.is_started() {
            follow(worker, link, live, Some(&received.0))?;
        }
        worker.execute(received, link, live)?;
        follow(worker, link, live, None)?;
    }
}

/// Gives the time between orders to requests for a model that is served on this thread.
fn serve_until_ordered(worker: &mut Worker<impl Backend>, link: &mut Link, live: &mut Live) -> Result<(), SessionEnd> {
    let Some((task, step)) = worker.task().filter(|_| live.needs_turns()) else { return Ok(()) };
    let Some(tuner) = task.tuner() else { return Ok(()) };
    let mut pause = IDLE_POLL;
    while !link.wait_for_order(pause) {
        let has_decoded = live.take_turn(tuner.engine(), step, false).map_err(SessionEnd::Fatal)?;
        pause = if has_decoded { Duration::ZERO } else { IDLE_POLL };
    }
    Ok(())
}
