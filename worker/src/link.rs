//! One session's stream to the coordinator, as blocking calls for the device's thread.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use brood_proto::wire::coordinator_client::CoordinatorClient;
use brood_proto::wire::{
    self, Empty, Hello, MAX_ORDER_BYTES, MAX_QUEUED_ORDERS, Order, Report, Shorten, order, report,
};
use brood_proto::{Client, Connection, Credentials, Error, Server, Stop, describe, escape};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, yield_now};
use tonic::{Code, Response, Status, Streaming};

use crate::reactor::Reactor;

const MAX_QUEUED_REPORTS: usize = 16;
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);

/// The state of the largest model that the format allows.
const MAX_SNAPSHOT_BYTES: u64 = 9 << 30;

/// Why a session is over.
#[derive(Clone, Debug)]
pub(crate) enum SessionEnd {
    Finished,
    Stopped,
    /// Another session may work.
    Lost(String),
    Fatal(Error),
    /// This worker has met input that no worker could use, and so stops the run.
    BadInput(String),
    /// Another has.
    Aborted(String),
}

impl SessionEnd {
    pub fn malformed(fault: &str) -> Self {
        Self::Fatal(Error::Failure(format!("the coordinator sent a malformed message: {fault}")))
    }
}

impl From<Status> for SessionEnd {
    fn from(status: Status) -> Self {
        let refused = format!("refused by the coordinator: {}", escape::line(status.message()));
        match status.code() {
            Code::Unauthenticated | Code::FailedPrecondition => Self::Fatal(Error::Usage(refused)),
            _ => Self::Lost(describe(&status)),
        }
    }
}

pub(crate) async fn dial(server: &Server, credentials: &Credentials) -> Result<Connection, SessionEnd> {
    credentials.dial(server).await.map_err(|error| match error {
        Error::Failure(cause) => SessionEnd::Lost(cause),
        usage => SessionEnd::Fatal(usage),
    })
}

/// The orders of a session, once the coordinator has accepted it.
pub(crate) async fn joined<T>(
    joining: impl Future<Output = Result<Response<T>, Status>>,
    credentials: &Credentials,
) -> Result<T, SessionEnd> {
    let answer = tokio::time::timeout(JOIN_TIMEOUT, joining).await.map_err(|_| SessionEnd::Lost("no answer".into()))?;
    answer.map(Response::into_inner).map_err(|status| match status.into() {
        SessionEnd::Lost(cause) if credentials.tls_ca.is_none() => {
            SessionEnd::Lost(format!("{cause} (if the coordinator uses TLS, pass --tls-ca)"))
        }
        end => end,
    })
}

/// An order for the device's thread, and the chunks that came before it.
pub(crate) type ReceivedOrder = (order::Kind, Vec<u8>);

/// What the stream has said that must not wait behind queued orders.
#[derive(Default)]
struct Signals {
    end: OnceLock<SessionEnd>,
    aborted_group: AtomicU64,
    live_drain: OnceLock<Duration>,
    jobs: Mutex<JobSignals>,
}

#[derive(Default)]
struct JobSignals {
    /// By the numbers of their orders.
    cancelled: BTreeSet<u64>,
    shorten: Option<Shorten>,
}

impl Signals {
    fn jobs(&self) -> MutexGuard<'_, JobSignals> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Link<'a> {
    reactor: &'a Reactor,
    stop: &'a Stop,
    client: Client,
    orders: mpsc::Receiver<ReceivedOrder>,
    /// Taken from `orders` already.
    next_order: Option<ReceivedOrder>,
    reports: mpsc::Sender<Report>,
    signals: Arc<Signals>,
    /// Aborted with the link.
    tasks: JoinSet<()>,
}

impl<'a> Link<'a> {
    pub fn open(
        reactor: &'a Reactor,
        stop: &'a Stop,
        server: &Server,
        credentials: &Credentials,
        hello: Hello,
    ) -> Result<Self, SessionEnd> {
        let opening = async {
            let mut client =
                CoordinatorClient::new(dial(server, credentials).await?).max_decoding_message_size(MAX_ORDER_BYTES);
            let (reports, mut outgoing) = mpsc::channel(MAX_QUEUED_REPORTS);
            let hello = stream::iter([report::Kind::Hello(hello).into()]);
            let joining = client.join(hello.chain(stream::poll_fn(move |context| outgoing.poll_recv(context))));
            let incoming = joined(joining, credentials).await?;
            let (received_orders, orders) = mpsc::channel(MAX_QUEUED_ORDERS);
            let signals = Arc::<Signals>::default();
            let reader = Reader { received_orders, reports: reports.clone(), signals: signals.clone() };
            let mut tasks = JoinSet::new();
            tasks.spawn(reader.run(incoming));
            Ok(Self { reactor, stop, client, orders, next_order: None, reports, signals, tasks })
        };
        reactor.wait(stop.run_until_cancelled(opening)).unwrap_or(Err(SessionEnd::Stopped))
    }

    pub fn ended(&self) -> Option<SessionEnd> {
        if self.stop.is_cancelled() { Some(SessionEnd::Stopped) } else { self.signals.end.get().cloned() }
    }

    /// Waits for the next order or the session's end, up to `limit`, and returns whether either has come.
    pub fn wait_for_order(&mut self, limit: Duration) -> bool {
        if self.next_order.is_none() {
            let orders = &mut self.orders;
            self.next_order = self.reactor.wait(async { tokio::time::timeout(limit, orders.recv()).await.ok()? });
        }
        self.next_order.is_some() || self.orders.is_closed() || self.ended().is_some()
    }

    /// The next order. For `spin` it polls the socket instead of sleeping, which spares a short step the wake-up.
    pub fn receive(&mut self, spin: Duration) -> Result<ReceivedOrder, SessionEnd> {
        let orders = &mut self.orders;
        let next_order = self.next_order.take();
        let began = Instant::now();
        let received = self.reactor.wait(self.stop.run_until_cancelled(async {
            if next_order.is_some() {
                return next_order;
            }
            while orders.is_empty() && began.elapsed() < spin {
                yield_now().await;
            }
            orders.recv().await
        }));
        match (self.ended(), received.flatten()) {
            (None, Some(received)) => Ok(received),
            (end, _) => Err(end.unwrap_or(SessionEnd::Stopped)),
        }
    }

    /// If the stream has broken, the next [`Self::receive`] says so.
    pub fn send(&self, report: report::Kind) {
        self.reactor.wait(self.stop.run_until_cancelled(async {
            let _ = self.reports.send(report.into()).await;
            // Lets the connection's tasks write it before the device takes this thread again.
            yield_now().await;
        }));
    }

    /// Sends what another thread has made, unless the stream is busy or gone.
    pub fn sender(&self) -> impl FnOnce(report::Kind) + Send + use<> {
        let reports = self.reports.downgrade();
        move |report| {
            if let Some(reports) = reports.upgrade() {
                let _ = reports.try_send(report.into());
            }
        }
    }

    /// Whether to stop waiting for the other ranks of `group`.
    pub fn should_abort(&self, group: u64) -> bool {
        self.ended().is_some() || group <= self.signals.aborted_group.load(Relaxed)
    }

    /// Whether the job of the order numbered `work` is no longer wanted.
    pub fn is_cancelled(&self, work: u64) -> bool {
        let mut jobs = self.signals.jobs();
        jobs.cancelled.retain(|&number| number >= work);
        jobs.cancelled.contains(&work) || self.ended().is_some()
    }

    /// The pairs that the coordinator has just asked that job to keep.
    pub fn take_shortening(&self, work: u64) -> Option<u32> {
        self.signals.jobs().shorten.take_if(|shorten| shorten.work == work).map(|shorten| shorten.pairs)
    }

    /// If the coordinator wants the run's model served from here: the time that open requests get at the run's end.
    pub fn live_drain(&self) -> Option<Duration> {
        self.signals.live_drain.get().copied()
    }

    pub fn fetch(
        &mut self,
        dataset: &wire::Dataset,
        mut write: impl FnMut(&[u8]) -> Result<(), SessionEnd>,
    ) -> Result<(), SessionEnd> {
        let reactor = self.reactor;
        let stop = self.stop;
        let opened =
            reactor.wait(stop.run_until_cancelled(self.client.fetch(dataset.clone()))).ok_or(SessionEnd::Stopped)?;
        let lost = |status: Status| self.ended().unwrap_or(status.into());
        let mut chunks = opened.map_err(lost)?.into_inner();
        let mut length = 0;
        while let Some(chunk) =
            reactor.wait(stop.run_until_cancelled(chunks.message())).ok_or(SessionEnd::Stopped)?.map_err(lost)?
        {
            write(&chunk.bytes)?;
            length += chunk.bytes.len() as u64;
            if let Some(end) = self.ended() {
                return Err(end);
            }
        }
        if length < dataset.length { Err(SessionEnd::Lost("the text was cut short".into())) } else { Ok(()) }
    }

    /// Tells the coordinator why this worker is leaving, and gives that a moment to arrive.
    pub fn leave(mut self, reason: report::Kind) {
        self.reactor.wait(async {
            let _ = self.reports.try_send(reason.into());
            let _ = tokio::time::timeout(Duration::from_secs(1), self.tasks.join_next()).await;
        });
    }
}

/// Reads the stream, and sends heartbeats while it lasts.
struct Reader {
    received_orders: mpsc::Sender<ReceivedOrder>,
    reports: mpsc::Sender<Report>,
    signals: Arc<Signals>,
}

impl Reader {
    async fn run(self, incoming: Streaming<Order>) {
        let Err(end) = self.read(incoming).await;
        let _ = self.signals.end.set(end);
    }

    async fn read(&self, mut incoming: Streaming<Order>) -> Result<std::convert::Infallible, SessionEnd> {
        let mut chunks = Vec::new();
        let mut heartbeats = JoinSet::new();
        loop {
            let order = incoming.message().await?.ok_or_else(|| SessionEnd::Lost("it ended the session".into()))?;
            match order.kind.ok_or_else(|| SessionEnd::malformed("an order of no known kind"))? {
                order::Kind::Finish(_) => return Err(SessionEnd::Finished),
                order::Kind::Dismiss(reason) => {
                    let reason = escape::line(&reason);
                    return Err(SessionEnd::Fatal(Error::Failure(format!("sent away by the coordinator: {reason}"))));
                }
                order::Kind::Abort(reason) => return Err(SessionEnd::Aborted(escape::lines(&reason))),
                order::Kind::Cancel(work) => _ = self.signals.jobs().cancelled.insert(work),
                order::Kind::Shorten(shorten) => self.signals.jobs().shorten = Some(shorten),
                order::Kind::AbortGroup(group) => drop(self.signals.aborted_group.fetch_max(group, Relaxed)),
                order::Kind::ServeLive(millis) => _ = self.signals.live_drain.set(Duration::from_millis(millis)),
                order::Kind::Chunk(_) if chunks.len() as u64 > MAX_SNAPSHOT_BYTES => {
                    return Err(SessionEnd::malformed("an oversized snapshot"));
                }
                order::Kind::Chunk(chunk) => chunks.extend_from_slice(&chunk.bytes),
                order => {
                    if let order::Kind::Run(run) = &order
                        && heartbeats.is_empty()
                    {
                        heartbeats.spawn(send_heartbeats(
                            self.reports.clone(),
                            Duration::from_millis(run.heartbeat_millis.max(10).into()),
                        ));
                    }
                    self.received_orders
                        .send((order, std::mem::take(&mut chunks)))
                        .await
                        .map_err(|_| SessionEnd::Stopped)?;
                }
            }
        }
    }
}

async fn send_heartbeats(reports: mpsc::Sender<Report>, every: Duration) {
    while reports.send(report::Kind::Heartbeat(Empty {}).into()).await.is_ok() {
        tokio::time::sleep(every).await;
    }
}
