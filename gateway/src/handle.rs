//! Shares the router among the tasks of clients and workers, and carries out its commands.
//!
//! A worker's task hands its tokens straight to the router and wakes their clients, so a token crosses no queue here.

use std::collections::{HashMap, VecDeque};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant, SystemTime};

use brood_proto::wire::{
    GenerateRequest, GenerateResponse, Offer, ServedModel, decode_order, decode_report, lookup, lookup_result,
};
use brood_proto::{Status, Stop};
use futures_util::Stream;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::error::ApiError;
use crate::event::{EventSink, WorkerEvent};
use crate::handshake::send_failure_reason;
use crate::limits::check_lookup;
use crate::router::{Command, Delivery, Polled, RequestId, Router, TICK, Usage, WorkerId};

/// A worker has up to 4,096 slots, and each can cause an assignment and a cancellation before it has read either.
const MAX_ORDERS: usize = 1 << 14;

const KEPT_EVENTS: usize = 100;

const DRAIN_POLL: Duration = Duration::from_millis(10);

/// A handle to the router, which any task may clone and use.
#[derive(Clone)]
pub struct Gateway {
    shared: Arc<Mutex<Shared>>,
    draining: Stop,
    worker_timeout: Duration,
    started: Instant,
}

struct Shared {
    router: Router,
    /// Each worker's orders, and what ends the reading of its reports.
    sessions: HashMap<WorkerId, (mpsc::Sender<decode_order::Kind>, Stop)>,
    waiting: HashMap<RequestId, Waker>,
    sink: EventSink,
    /// The latest events that the sink did not take.
    events: VecDeque<(SystemTime, WorkerEvent)>,
}

impl Shared {
    fn execute_commands(&mut self) {
        while let commands = self.router.commands()
            && !commands.is_empty()
        {
            for command in commands {
                match command {
                    Command::Send(id, order) => {
                        if let Some((orders, _)) = self.sessions.get(&id)
                            && let Err(error) = orders.try_send(order)
                        {
                            self.router.remove_worker(id, send_failure_reason(&error));
                        }
                    }
                    Command::Disconnect(id) => {
                        if let Some((_, ended)) = self.sessions.remove(&id) {
                            ended.cancel();
                        }
                    }
                    Command::Wake(id) => {
                        if let Some(waker) = self.waiting.remove(&id) {
                            waker.wake();
                        }
                    }
                    Command::Emit(line, event) => self.emit(&line, event),
                }
            }
        }
    }

    fn emit(&mut self, line: &str, event: WorkerEvent) {
        match &event {
            WorkerEvent::Joined { name, device } => {
                tracing::info!(event = %"joined", role = %"decode", worker = %name, %device, "{line}");
            }
            WorkerEvent::Left { name, reason } => {
                tracing::info!(event = %"left", role = %"decode", worker = %name, %reason, "{line}");
            }
        }
        if !(self.sink)(&event) {
            self.events.truncate(KEPT_EVENTS - 1);
            self.events.push_front((SystemTime::now(), event));
        }
    }
}

impl Gateway {
    /// A request for one of the `expected` models waits for its first worker.
    pub fn new(worker_timeout: Duration, expected: &[String], sink: EventSink) -> Self {
        let router = Router::new(worker_timeout, expected);
        let shared =
            Shared { router, sessions: HashMap::new(), waiting: HashMap::new(), sink, events: VecDeque::new() };
        Self { shared: Arc::new(Mutex::new(shared)), draining: Stop::new(), worker_timeout, started: Instant::now() }
    }

    pub(crate) fn worker_timeout(&self) -> Duration {
        self.worker_timeout
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn route<T>(&self, call: impl FnOnce(&mut Router) -> T) -> T {
        let mut shared = self.lock();
        shared.router.now = self.started.elapsed();
        let result = call(&mut shared.router);
        shared.execute_commands();
        result
    }

    pub(crate) fn submit(&self, request: GenerateRequest, delivery: Delivery) -> Result<ResponseStream, ApiError> {
        let id = self.route(|router| router.submit(request, delivery))?;
        Ok(ResponseStream { open: OpenRequest { gateway: self.clone(), id }, ended: false })
    }

    /// Asks the tokenizer of one of the model's workers.
    pub(crate) async fn look_up(&self, mut kind: lookup::Kind) -> Result<lookup_result::Kind, ApiError> {
        check_lookup(&kind)?;
        let model = std::mem::take(match &mut kind {
            lookup::Kind::Tokenize(request) => &mut request.model,
            lookup::Kind::Detokenize(request) => &mut request.model,
            lookup::Kind::Info(request) => &mut request.model,
        });
        let open = OpenRequest { gateway: self.clone(), id: self.route(|router| router.look_up(model, kind))? };
        std::future::poll_fn(|context| {
            let mut shared = self.lock();
            let result = shared.router.take_lookup(open.id);
            shared.waiting.insert(open.id, context.waker().clone());
            result.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    pub(crate) fn models(&self) -> Vec<ServedModel> {
        self.lock().router.served()
    }

    pub(crate) fn model(&self, name: &str) -> Result<ServedModel, ApiError> {
        let router = &self.lock().router;
        router.served().into_iter().find(|model| model.name == name).ok_or_else(|| router.unknown(name))
    }

    /// For each model that is served, expected, or was served.
    pub fn usage(&self) -> Vec<(String, Usage)> {
        self.lock().router.usage()
    }

    /// The latest joins and losses of decode workers that the sink did not take, newest first.
    pub fn events(&self) -> Vec<(SystemTime, WorkerEvent)> {
        self.lock().events.iter().cloned().collect()
    }

    /// Adds the served models and the decode workers to a run's status.
    pub fn describe(&self, status: &mut Status) {
        self.lock().router.describe(status);
    }

    /// Opens a worker's session. The stop is cancelled when the session is over.
    pub(super) fn admit(&self, offer: Offer) -> Result<(WorkerId, mpsc::Receiver<decode_order::Kind>, Stop), String> {
        let (orders, outgoing) = mpsc::channel(MAX_ORDERS);
        let ended = Stop::new();
        let mut shared = self.lock();
        let admitted = shared.router.admit(offer);
        if let Ok(id) = admitted {
            shared.sessions.insert(id, (orders, ended.clone()));
        }
        shared.execute_commands();
        Ok((admitted?, outgoing, ended))
    }

    pub(super) fn on_report(&self, id: WorkerId, report: Option<decode_report::Kind>) {
        self.route(|router| router.on_report(id, report));
    }

    pub(super) fn remove_worker(&self, id: WorkerId, reason: &str) {
        self.route(|router| router.remove_worker(id, reason));
    }

    /// Ticks the router for as long as the runtime lives.
    pub(crate) async fn run_ticker(self) {
        loop {
            sleep(TICK).await;
            self.route(Router::tick);
        }
    }

    /// Cancelled once new requests are refused.
    pub(crate) fn draining(&self) -> &Stop {
        &self.draining
    }

    /// Refuses new requests, gives the open ones `limit` to end, and then ends them and the workers' sessions. If the
    /// fleet is `finished`, its workers are told not to come back. Returns whether any request was open.
    pub async fn drain(&self, limit: Duration, finished: bool) -> bool {
        self.route(Router::drain);
        self.draining.cancel();
        let open = || self.lock().router.open_requests();
        let at_first = open();
        if at_first > 0 {
            tracing::info!("draining: open requests ({at_first}) have {} s to finish", limit.as_secs_f64());
        }
        let emptied = async {
            while open() > 0 {
                sleep(DRAIN_POLL).await;
            }
        };
        let _ = timeout(limit, emptied).await;
        self.route(|router| router.dismiss_workers(finished));
        at_first > 0
    }
}

/// A request's responses, as many at a time as have come. It ends without an error only if every choice has finished.
/// Dropping it cancels the request.
pub(crate) struct ResponseStream {
    open: OpenRequest,
    ended: bool,
}

/// Closes a request or a lookup when it is dropped.
struct OpenRequest {
    gateway: Gateway,
    id: RequestId,
}

impl Stream for ResponseStream {
    type Item = Result<Vec<GenerateResponse>, ApiError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { open: OpenRequest { gateway, id }, ended } = &mut *self;
        if *ended {
            return Poll::Ready(None);
        }
        let mut shared = gateway.lock();
        match shared.router.take(*id) {
            Polled::Responses(responses) => Poll::Ready(Some(Ok(responses))),
            Polled::End(result) => {
                *ended = true;
                Poll::Ready(result.err().map(Err))
            }
            Polled::Nothing => {
                shared.waiting.insert(*id, context.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.gateway.route(|router| router.close(self.id));
        self.gateway.lock().waiting.remove(&self.id);
    }
}
