//! Shares the router among the tasks of clients and workers, and carries out its commands.
//!
//! A worker's task hands its tokens straight to the router and wakes their clients, so a token crosses no queue here.

use std::collections::{HashMap, VecDeque};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use brood_proto::wire::{GenerateRequest, GenerateResponse, Offer, ServedModel, decode_order, decode_report};
use brood_proto::{Status, Stop};
use futures_util::Stream;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::Refusal;
use super::router::{Command, Delivery, RequestId, Router, TICK, Taken, Usage, WorkerId};
use crate::event::Event;
use crate::greeting::why_unsent;
use crate::recorder::{Item, Queue};

/// A worker has up to 4,096 slots, and each can cause an assignment and a cancellation before it has read either.
const ORDERS: usize = 1 << 14;

const KEPT_EVENTS: usize = 100;

const DRAIN_POLL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(crate) struct Hub {
    shared: Arc<Mutex<Shared>>,
    draining: Stop,
}

struct Shared {
    router: Router,
    /// Each worker's orders, and what ends the reading of its reports.
    sessions: HashMap<WorkerId, (mpsc::Sender<decode_order::Kind>, Stop)>,
    waiting: HashMap<RequestId, Waker>,
    /// The way to the run's `events.jsonl`. It is weak, so that a run is saved without waiting for the drain.
    recorder: Weak<Queue>,
    /// Those that no recorder took.
    events: VecDeque<(SystemTime, Event)>,
}

impl Shared {
    fn obey(&mut self) {
        while let commands = self.router.commands()
            && !commands.is_empty()
        {
            for command in commands {
                match command {
                    Command::Send(id, order) => {
                        if let Some((orders, _)) = self.sessions.get(&id)
                            && let Err(error) = orders.try_send(order)
                        {
                            self.router.lose(id, why_unsent(&error));
                        }
                    }
                    Command::Disconnect(id) => self.sessions.remove(&id).iter().for_each(|(_, ended)| ended.cancel()),
                    Command::Wake(id) => self.waiting.remove(&id).into_iter().for_each(Waker::wake),
                    Command::Tell(line, event) => self.tell(&line, event),
                }
            }
        }
    }

    fn tell(&mut self, line: &str, event: Event) {
        match &event {
            Event::Joined { name, device } => {
                tracing::info!(event = %"joined", role = %"decode", worker = %name, %device, "{line}");
            }
            Event::Left { name, reason } => {
                tracing::info!(event = %"left", role = %"decode", worker = %name, %reason, "{line}");
            }
            _ => tracing::info!("{line}"),
        }
        if !self.recorder.upgrade().is_some_and(|queue| queue.offer(Item::OfDecoder(event.clone()))) {
            self.events.truncate(KEPT_EVENTS - 1);
            self.events.push_front((SystemTime::now(), event));
        }
    }
}

impl Hub {
    /// A request for one of the `expected` models waits for its first worker.
    pub fn new(worker_timeout: Duration, expected: &[String], recorder: Weak<Queue>) -> Self {
        let router = Router::new(worker_timeout, expected);
        let (sessions, waiting, events) = Default::default();
        let shared = Shared { router, sessions, waiting, recorder, events };
        Self { shared: Arc::new(Mutex::new(shared)), draining: Stop::new() }
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn route<T>(&self, call: impl FnOnce(&mut Router) -> T) -> T {
        let mut shared = self.lock();
        let result = call(&mut shared.router);
        shared.obey();
        result
    }

    pub fn submit(&self, request: GenerateRequest, delivery: Delivery) -> Result<Reply, Refusal> {
        let id = self.route(|router| router.submit(request, delivery))?;
        Ok(Reply { hub: self.clone(), id, ended: false })
    }

    pub fn models(&self) -> Vec<ServedModel> {
        self.lock().router.served()
    }

    pub fn model(&self, name: &str) -> Result<ServedModel, Refusal> {
        let router = &self.lock().router;
        router.served().into_iter().find(|model| model.name == name).ok_or_else(|| router.unknown(name))
    }

    /// For each model that is served, expected, or was served.
    pub fn usage(&self) -> Vec<(String, Usage)> {
        self.lock().router.usage()
    }

    /// The latest joins and losses of decode workers that are in no run's folder, newest first.
    pub fn events(&self) -> Vec<(SystemTime, Event)> {
        self.lock().events.iter().cloned().collect()
    }

    /// Adds the served models and the decode workers to a run's status.
    pub fn describe(&self, status: &mut Status) {
        self.lock().router.describe(status);
    }

    /// Opens a worker's session. The stop is cancelled when the session is over.
    pub(super) fn admit(&self, offer: Offer) -> Result<(WorkerId, mpsc::Receiver<decode_order::Kind>, Stop), String> {
        let ((orders, outgoing), ended, mut shared) = (mpsc::channel(ORDERS), Stop::new(), self.lock());
        let admitted = shared.router.admit(offer);
        shared.sessions.extend(admitted.iter().map(|&id| (id, (orders.clone(), ended.clone()))));
        shared.obey();
        Ok((admitted?, outgoing, ended))
    }

    pub(super) fn hear(&self, id: WorkerId, report: Option<decode_report::Kind>) {
        self.route(|router| router.hear(id, report));
    }

    pub(super) fn lose(&self, id: WorkerId, reason: &str) {
        self.route(|router| router.lose(id, reason));
    }

    /// Never ends.
    pub async fn keep_time(self) {
        loop {
            sleep(TICK).await;
            self.route(Router::tick);
        }
    }

    /// Cancelled once new requests are refused.
    pub fn draining(&self) -> &Stop {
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
pub(crate) struct Reply {
    hub: Hub,
    id: RequestId,
    ended: bool,
}

impl Stream for Reply {
    type Item = Result<Vec<GenerateResponse>, Refusal>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { hub, id, ended } = &mut *self;
        if *ended {
            return Poll::Ready(None);
        }
        let mut shared = hub.lock();
        match shared.router.take(*id) {
            Taken::Responses(responses) => Poll::Ready(Some(Ok(responses))),
            Taken::End(result) => {
                *ended = true;
                Poll::Ready(result.err().map(Err))
            }
            Taken::Nothing => {
                shared.waiting.insert(*id, context.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.hub.route(|router| router.close(self.id));
        self.hub.lock().waiting.remove(&self.id);
    }
}
