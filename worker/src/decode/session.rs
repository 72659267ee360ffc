//! A decode worker's sessions with its coordinator, one after another.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use brood_proto::wire::decoding_client::DecodingClient;
use brood_proto::wire::{
    Assignment, DecodeOrder, DecodeReport, Empty, LookupResult, Offer, Progress, ProgressEntry, decode_order,
    decode_report, progress_entry,
};
use brood_proto::{Error, Stop};
use futures_util::{FutureExt, StreamExt, stream};
use prost::Message;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tonic::Streaming;

use super::handoff::Handoff;
use super::intake::{self, PreparedRequest, Refusal};
use super::weights::Sources;
use crate::link::{SessionEnd, dial, joined};
use crate::session::{Backoff, Exit, Options};

const MAX_QUEUED_REPORTS: usize = 4;

/// A CPU may take minutes over a pass of prefill for a large model.
const MAX_PASS_TIME: Duration = Duration::from_secs(900);

/// The threads that tokenize, and how many of them large requests may take, so that those hold up no small one.
const TOKENIZERS: usize = 4;
const TOKENIZERS_FOR_LARGE: usize = 2;
const LARGE_BYTES: usize = 32 << 10;

/// The least time between two reports of the KV pools' use.
const KV_POOL_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct Sessions {
    pub options: Options,
    pub offer: Offer,
    /// Whether to log a lost coordinator.
    pub logs_reconnects: bool,
    pub sources: Arc<Sources>,
    /// The least time between two reports.
    pub report_interval: Duration,
    pub drain_timeout: Duration,
    pub stop: Stop,
    /// The device's thread gets one for each session.
    pub handoffs: SyncSender<Arc<Handoff>>,
}

struct Session {
    orders: Streaming<DecodeOrder>,
    reports: Reports,
    heartbeat: Duration,
}

struct Reports(mpsc::Sender<DecodeReport>);

impl Reports {
    /// If the stream has broken, reading the orders says why.
    async fn send(&self, kind: decode_report::Kind) {
        let _ = self.0.send(DecodeReport { kind: Some(kind) }).await;
    }

    async fn progress(&self, entries: Vec<ProgressEntry>) {
        for progress in Progress::split(entries) {
            self.send(decode_report::Kind::Progress(progress)).await;
        }
    }
}

/// What has become of an order that needed the tokenizer.
enum Tokenized {
    Request(PreparedRequest),
    Lookup(LookupResult),
}

/// Runs `work` on one of the [`TOKENIZERS`]. For a large request it first waits for one of the `permits`.
async fn tokenize(
    permits: Option<Arc<Semaphore>>,
    work: impl FnOnce() -> Result<Tokenized, Refusal> + Send + 'static,
) -> Result<Tokenized, Refusal> {
    let permit = match permits {
        Some(permits) => permits.acquire_owned().await.ok(),
        None => None,
    };
    let done = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        work()
    });
    done.await.unwrap_or_else(|_| Err(Refusal::new("the prompt cannot be read")))
}

async fn next_order(orders: &mut Streaming<DecodeOrder>) -> Result<decode_order::Kind, SessionEnd> {
    let order = orders.message().await?.ok_or_else(|| SessionEnd::Lost("it ended the session".into()))?;
    order.kind.ok_or_else(|| SessionEnd::malformed("an order of no known kind"))
}

impl Sessions {
    pub fn run(self) -> Result<Exit, Error> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().max_blocking_threads(TOKENIZERS).build();
        let runtime = runtime.map_err(|error| Error::Failure(format!("cannot start a worker: {error}")))?;
        let exit = runtime.block_on(self.reconnect());
        runtime.shutdown_background();
        exit
    }

    async fn reconnect(&self) -> Result<Exit, Error> {
        let log_as = self.offer.hello.as_ref().filter(|_| self.logs_reconnects).map(|hello| hello.name.as_str());
        let mut backoff = Backoff::new();
        loop {
            let end = match self.stop.run_until_cancelled(self.open()).await {
                Some(Ok(session)) => {
                    let end = self.serve_session(session).await;
                    backoff = Backoff::new();
                    end
                }
                Some(Err(end)) => end,
                None => SessionEnd::Stopped,
            };
            let pause = match end {
                SessionEnd::Finished => return Ok(Exit::Finished),
                SessionEnd::Fatal(error) => return Err(error),
                SessionEnd::BadInput(reason) | SessionEnd::Aborted(reason) => return Ok(Exit::BadInput(reason)),
                SessionEnd::Lost(cause) if !self.stop.is_cancelled() => backoff.pause(&self.options, log_as, &cause)?,
                SessionEnd::Lost(_) | SessionEnd::Stopped => return Ok(Exit::Stopped),
            };
            self.stop.run_until_cancelled(sleep(pause)).await;
        }
    }

    async fn open(&self) -> Result<Session, SessionEnd> {
        let Options { server, credentials, .. } = &self.options;
        let mut client = DecodingClient::new(dial(server, credentials).await?);
        let (reports, mut outgoing) = mpsc::channel(MAX_QUEUED_REPORTS);
        let offer = stream::iter([DecodeReport { kind: Some(decode_report::Kind::Offer(self.offer.clone())) }]);
        let joining = client.join(offer.chain(stream::poll_fn(move |context| outgoing.poll_recv(context))));
        let mut orders = joined(joining, credentials).await?;
        let decode_order::Kind::HeartbeatMillis(millis) = next_order(&mut orders).await? else {
            return Err(SessionEnd::malformed("an order before the time between heartbeats"));
        };
        Ok(Session { orders, reports: Reports(reports), heartbeat: Duration::from_millis(millis.max(10).into()) })
    }

    async fn serve_session(&self, Session { orders, reports, heartbeat }: Session) -> SessionEnd {
        let handoff = Arc::new(Handoff::default());
        if self.handoffs.send(handoff.clone()).is_err() {
            return SessionEnd::Stopped;
        }
        let end = tokio::select! {
            Err(end) = self.listen(orders, &reports, &handoff) => end,
            end = self.report(&reports, &handoff, heartbeat) => end,
            () = self.drain(&reports) => SessionEnd::Stopped,
        };
        handoff.close();
        end
    }

    async fn listen(
        &self,
        mut orders: Streaming<DecodeOrder>,
        reports: &Reports,
        handoff: &Handoff,
    ) -> Result<Infallible, SessionEnd> {
        let mut tokenizing = JoinSet::new();
        let permits = Arc::new(Semaphore::new(TOKENIZERS_FOR_LARGE));
        let mut wanted = HashMap::<u64, AbortHandle>::new();
        loop {
            tokio::select! {
                order = next_order(&mut orders) => match order? {
                    decode_order::Kind::Assignment(Assignment { id, request }) => {
                        let request = request.unwrap_or_default();
                        let sources = self.sources.clone();
                        let is_large = request.encoded_len() > LARGE_BYTES || request.json_schema.is_some();
                        let work = move || intake::prepare(id, request, &sources).map(Tokenized::Request);
                        wanted.insert(id, tokenizing.spawn(tokenize(is_large.then(|| permits.clone()), work)));
                    }
                    decode_order::Kind::Lookup(lookup) => {
                        let id = lookup.id;
                        let sources = self.sources.clone();
                        let is_large = lookup.encoded_len() > LARGE_BYTES;
                        let work = move || intake::look_up(lookup, &sources).map(Tokenized::Lookup);
                        wanted.insert(id, tokenizing.spawn(tokenize(is_large.then(|| permits.clone()), work)));
                    }
                    decode_order::Kind::Cancel(id) => {
                        match wanted.remove(&id) {
                            Some(task) => task.abort(),
                            None => handoff.cancel(id),
                        }
                    }
                    decode_order::Kind::Finish(_) => return Err(SessionEnd::Finished),
                    decode_order::Kind::HeartbeatMillis(_) => {}
                },
                Some(done) = tokenizing.join_next_with_id() => {
                    // A task fails only if it was aborted, and is then no longer wanted.
                    let Ok((task, tokenized)) = done else { continue };
                    let Some((id, _)) = wanted.extract_if(|_, handle| handle.id() == task).next() else { continue };
                    let kind = match tokenized {
                        Ok(Tokenized::Request(prepared)) => {
                            handoff.assign(prepared);
                            continue;
                        }
                        Ok(Tokenized::Lookup(result)) => progress_entry::Kind::LookedUp(result),
                        Err(refusal) => refusal.into(),
                    };
                    reports.progress(vec![ProgressEntry { id, kind: Some(kind) }]).await;
                }
            }
        }
    }

    /// Ends if the device has failed or hangs.
    async fn report(&self, reports: &Reports, handoff: &Handoff, heartbeat: Duration) -> SessionEnd {
        let mut pools_sent = Instant::now();
        loop {
            match timeout(heartbeat, handoff.unsent()).await {
                Ok(Some(entries)) => reports.progress(entries).await,
                Ok(None) => return SessionEnd::Stopped,
                Err(_) if handoff.count_quiet(heartbeat) < MAX_PASS_TIME => reports.progress(Vec::new()).await,
                Err(_) => {
                    let hung = format!("the device has not finished a step in {} s", MAX_PASS_TIME.as_secs());
                    // The error itself is told by the device's thread, which may never come back.
                    tracing::warn!("{hung}, so this worker has left the fleet; restart it");
                    return SessionEnd::Fatal(Error::Failure(hung));
                }
            }
            if pools_sent.elapsed() >= KV_POOL_INTERVAL {
                pools_sent = Instant::now();
                for pool in handoff.take_kv_pools() {
                    reports.send(decode_report::Kind::KvPool(pool)).await;
                }
            }
            sleep(self.report_interval).await;
        }
    }

    /// Ends if the worker is to stop, and has not been let go in time.
    async fn drain(&self, reports: &Reports) {
        self.stop.cancelled().await;
        let leaving = reports.send(decode_report::Kind::Leaving(Empty {}));
        let _ = timeout(self.drain_timeout, leaving.then(|()| std::future::pending::<()>())).await;
    }
}
