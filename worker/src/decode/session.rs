//! A decode worker's sessions with its coordinator, one after another.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use brood_proto::wire::decoding_client::DecodingClient;
use brood_proto::wire::{
    Assignment, DecodeOrder, DecodeReport, Empty, Offer, Progress, ProgressEntry, decode_order, decode_report,
    progress_entry,
};
use brood_proto::{Error, Stop};
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tonic::Streaming;

use super::exchange::Exchange;
use super::intake;
use super::shelf::Sources;
use crate::link::{End, dial, joined};
use crate::session::{Backoff, Exit, Options};

const REPORTS: usize = 4;

/// A CPU may take minutes over a step of prompts for a large model.
const LONGEST_STEP: Duration = Duration::from_secs(900);

/// The threads that tokenize. With two, one long prompt holds up no other.
const TOKENIZERS: usize = 2;

pub(super) struct Sessions {
    pub options: Options,
    pub offer: Offer,
    /// Whether to log a lost coordinator.
    pub speaks: bool,
    pub sources: Arc<Sources>,
    /// The least time between two reports.
    pub pace: Duration,
    pub drain_timeout: Duration,
    pub stop: Stop,
    /// The device's thread gets one for each session.
    pub exchanges: SyncSender<Arc<Exchange>>,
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

async fn next_order(orders: &mut Streaming<DecodeOrder>) -> Result<decode_order::Kind, End> {
    let order = orders.message().await?.ok_or_else(|| End::Lost("it ended the session".into()))?;
    order.kind.ok_or_else(|| End::malformed("an order of no known kind"))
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
        let speaker = self.offer.hello.as_ref().filter(|_| self.speaks).map(|hello| hello.name.as_str());
        let mut backoff = Backoff::new();
        loop {
            let end = match self.stop.run_until_cancelled(self.open()).await {
                Some(Ok(session)) => {
                    let end = self.hold(session).await;
                    backoff = Backoff::new();
                    end
                }
                Some(Err(end)) => end,
                None => End::Stopped,
            };
            let pause = match end {
                End::Finished => return Ok(Exit::Finished),
                End::Fatal(error) => return Err(error),
                End::Lost(cause) if !self.stop.is_cancelled() => backoff.pause(&self.options, speaker, &cause)?,
                End::Lost(_) | End::Stopped => return Ok(Exit::Stopped),
            };
            self.stop.run_until_cancelled(sleep(pause)).await;
        }
    }

    async fn open(&self) -> Result<Session, End> {
        let Options { server, credentials, .. } = &self.options;
        let mut client = DecodingClient::new(dial(server, credentials).await?);
        let (reports, mut outgoing) = mpsc::channel(REPORTS);
        let offer = stream::iter([DecodeReport { kind: Some(decode_report::Kind::Offer(self.offer.clone())) }]);
        let joining = client.join(offer.chain(stream::poll_fn(move |context| outgoing.poll_recv(context))));
        let mut orders = joined(joining, credentials).await?;
        let decode_order::Kind::HeartbeatMillis(millis) = next_order(&mut orders).await? else {
            return Err(End::malformed("an order before the time between heartbeats"));
        };
        Ok(Session { orders, reports: Reports(reports), heartbeat: Duration::from_millis(millis.max(10).into()) })
    }

    async fn hold(&self, Session { orders, reports, heartbeat }: Session) -> End {
        let exchange = Arc::new(Exchange::default());
        if self.exchanges.send(exchange.clone()).is_err() {
            return End::Stopped;
        }
        let end = tokio::select! {
            Err(end) = self.listen(orders, &reports, &exchange) => end,
            end = self.report(&reports, &exchange, heartbeat) => end,
            () = self.drain(&reports) => End::Stopped,
        };
        exchange.close();
        end
    }

    async fn listen(
        &self,
        mut orders: Streaming<DecodeOrder>,
        reports: &Reports,
        exchange: &Exchange,
    ) -> Result<Infallible, End> {
        let (mut tokenizing, mut wanted) = (JoinSet::new(), HashMap::<u64, AbortHandle>::new());
        loop {
            tokio::select! {
                order = next_order(&mut orders) => match order? {
                    decode_order::Kind::Assignment(Assignment { id, request }) => {
                        let (request, sources) = (request.unwrap_or_default(), self.sources.clone());
                        wanted.insert(id, tokenizing.spawn_blocking(move || intake::prepare(id, request, &sources)));
                    }
                    decode_order::Kind::Cancel(id) => {
                        wanted.remove(&id).map_or_else(|| exchange.cancel(id), |task| task.abort());
                    }
                    decode_order::Kind::Finish(_) => return Err(End::Finished),
                    decode_order::Kind::HeartbeatMillis(_) => {}
                },
                Some(done) = tokenizing.join_next_with_id() => {
                    let (task, job) = done.unwrap_or_else(|error| (error.id(), Err("the prompt cannot be read".into())));
                    let Some((id, _)) = wanted.extract_if(|_, handle| handle.id() == task).next() else { continue };
                    match job.map_err(progress_entry::Kind::Refused) {
                        Ok(job) => exchange.assign(job),
                        Err(refusal) => reports.progress(vec![ProgressEntry { id, kind: Some(refusal) }]).await,
                    }
                }
            }
        }
    }

    /// Ends if the device has failed or hangs.
    async fn report(&self, reports: &Reports, exchange: &Exchange, heartbeat: Duration) -> End {
        loop {
            match timeout(heartbeat, exchange.unsent()).await {
                Ok(Some(entries)) => reports.progress(entries).await,
                Ok(None) => return End::Stopped,
                Err(_) if exchange.count_quiet(heartbeat) < LONGEST_STEP => reports.progress(Vec::new()).await,
                Err(_) => {
                    let hung = format!("the device has not finished a step in {} s", LONGEST_STEP.as_secs());
                    // The error itself is told by the device's thread, which may never come back.
                    tracing::warn!("{hung}, so this worker has left the fleet; restart it");
                    return End::Fatal(Error::Failure(hung));
                }
            }
            sleep(self.pace).await;
        }
    }

    /// Ends if the worker is to stop, and has not been let go in time.
    async fn drain(&self, reports: &Reports) {
        self.stop.cancelled().await;
        let leaving = reports.send(decode_report::Kind::Leaving(Empty {}));
        let _ = timeout(self.drain_timeout, leaving.then(|()| std::future::pending::<()>())).await;
    }
}
