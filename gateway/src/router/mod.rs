//! Who decodes which request, as a state machine without I/O: calls in, commands out.
//!
//! A request waits in its model's queue until a worker has a free slot. Its responses gather here until the client
//! takes them, so no worker waits for a client. As long as the client has taken none, a lost worker costs nothing but
//! time: the responses are thrown away, and the request starts again on another.

mod histogram;
mod lookups;
mod requests;
#[cfg(test)]
mod tests;
mod workers;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use brood_proto::wire::{GenerateRequest, GenerateResponse, KvPoolUse, LIVE, ServedModel, decode_order};

pub use self::histogram::Histogram;
use self::lookups::OpenLookup;
use crate::error::ApiError;
use crate::event::WorkerEvent;
use crate::limits::WORKER_GRACE;

/// How often the router wants [`Router::tick`]. It counts ticks and reads no clock, so time in which the coordinator
/// itself stood still is held against no worker.
pub(super) const TICK: Duration = Duration::from_millis(250);

const STOPPING: &str = "the server is stopping";

/// Names one session of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct WorkerId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct RequestId(u64);

/// When a client takes its responses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    /// As they come.
    Stream,
    /// All at the end.
    Whole,
}

#[derive(Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a command lives only until the end of the call that made it")]
pub(super) enum Command {
    Send(WorkerId, decode_order::Kind),
    /// End the session once its orders are sent.
    Disconnect(WorkerId),
    /// [`Router::take`] has something for this request.
    Wake(RequestId),
    /// Worth a line in the log, and a place on the dashboard.
    Emit(String, WorkerEvent),
}

/// What a client gets next.
#[derive(Debug, PartialEq)]
pub(super) enum Polled {
    Nothing,
    Responses(Vec<GenerateResponse>),
    End(Result<(), ApiError>),
}

/// What has been asked of one model since the coordinator started, and what is being asked now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[allow(missing_docs)]
pub struct Usage {
    /// Requests, by how they ended. One that is refused was at fault itself, or found the queue full.
    pub completed: u64,
    pub refused: u64,
    pub failed: u64,
    pub cancelled: u64,
    /// The times that a request started again because its worker was lost.
    pub moved: u64,
    pub prompt_tokens: u64,
    pub tokens: u64,
    /// Requests now in the queue, and now on a worker.
    pub waiting: u64,
    pub running: u64,
    /// Those that now take requests for it.
    pub workers: u64,
    /// Over those workers' KV pools: what sequences and cached prefixes hold, and the most that they may.
    pub kv_pool_used_bytes: u64,
    pub kv_pool_capacity_bytes: u64,
    /// For each choice, from its request's arrival.
    #[serde(skip)]
    pub time_to_first_token: Histogram,
    #[serde(skip)]
    pub time_between_tokens: Histogram,
}

#[derive(Default)]
struct Model {
    /// How its workers describe it.
    offered: ServedModel,
    /// Those that take requests for it.
    workers: BTreeSet<WorkerId>,
    queue: VecDeque<RequestId>,
    usage: Usage,
}

struct Worker {
    name: String,
    device: String,
    instance: u64,
    serves_run: bool,
    slots: usize,
    /// The unfinished choices that it holds of each of its models.
    loads: BTreeMap<String, usize>,
    requests: BTreeSet<RequestId>,
    /// By the model's name.
    kv_pools: BTreeMap<String, KvPoolUse>,
    silence: Duration,
    leaving: bool,
}

struct Request {
    asked: GenerateRequest,
    bytes: usize,
    delivery: Delivery,
    stage: Stage,
    attempts: u32,
    unread: Vec<GenerateResponse>,
    /// The tokens, candidates and finish reasons among `unread`.
    unread_tokens: usize,
    /// Whether the client has taken anything.
    begun: bool,
    /// By [`Router::now`].
    arrival: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Starting,
    /// With the time of its latest token.
    Decoding(Duration),
    Finished,
}

/// The choices of a request that is on a worker.
struct Choices {
    states: Vec<Choice>,
    unfinished: usize,
}

enum Stage {
    /// With the time that its model has had no worker.
    Waiting(Duration),
    Running(WorkerId, Choices),
    Ended(Result<(), ApiError>),
}

#[derive(Default)]
pub(super) struct Router {
    worker_timeout: Duration,
    /// All that are served or expected, and some that were.
    models: BTreeMap<String, Model>,
    workers: BTreeMap<WorkerId, Worker>,
    /// Each stays until its client closes it.
    requests: HashMap<RequestId, Request>,
    lookups: HashMap<RequestId, OpenLookup>,
    /// The time since the start, as its owner last set it. It is only measured with, and decides nothing.
    pub now: Duration,
    /// Over all models' queues.
    queued_requests: usize,
    queued_bytes: usize,
    last_id: u64,
    /// The time for which the workers of an earlier coordinator may still be on their way, with any model.
    starting: Duration,
    draining: bool,
    commands: Vec<Command>,
}

impl Router {
    /// A request for one of the `expected` models waits for its first worker.
    pub fn new(worker_timeout: Duration, expected: &[String]) -> Self {
        let models = expected.iter().map(|name| (name.clone(), Model::default())).collect();
        let has_own_models = expected.iter().any(|name| name != LIVE);
        let starting = if has_own_models { Duration::ZERO } else { WORKER_GRACE };
        Self { worker_timeout, models, starting, ..Self::default() }
    }

    /// What is to be done, in order.
    pub fn commands(&mut self) -> Vec<Command> {
        std::mem::take(&mut self.commands)
    }

    pub fn tick(&mut self) {
        self.starting = self.starting.saturating_sub(TICK);
        self.drop_silent_workers();
        self.fail_requests_without_workers();
    }

    /// Refuses new requests from now on.
    pub fn drain(&mut self) {
        self.draining = true;
    }

    /// The requests whose clients are still connected.
    pub fn open_requests(&self) -> usize {
        self.requests.len() + self.lookups.len()
    }

    pub fn served(&self) -> Vec<ServedModel> {
        let served = self.models.values().filter(|model| !model.workers.is_empty());
        served.map(|model| model.offered.clone()).collect()
    }

    pub fn usage(&self) -> Vec<(String, Usage)> {
        let present = |(name, model): (&String, &Model)| {
            let pools = || model.workers.iter().filter_map(|id| self.workers[id].kv_pools.get(name));
            let usage = Usage {
                waiting: model.queue.len() as u64,
                workers: model.workers.len() as u64,
                kv_pool_used_bytes: pools().map(|pool| pool.used_bytes).fold(0, u64::saturating_add),
                kv_pool_capacity_bytes: pools().map(|pool| pool.capacity_bytes).fold(0, u64::saturating_add),
                ..model.usage
            };
            (name.clone(), usage)
        };
        self.models.iter().map(present).collect()
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}
