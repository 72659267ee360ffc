//! A worker that computes nothing: it waits for an order, and answers at once with made-up values.

use brood_es::Advantages;
use brood_es::noise::split_mix;
use brood_proto::wire::{
    Bytes, Chunk, Done, EvaluateResult, Hello, PROTOCOL, Ready, ScoreResult, SnapshotResult, done, order, report, work,
};
use brood_proto::{Credentials, Error, Server, describe};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

/// What a mock worker claims that its share takes: so long that all get equal shares, and none is ever overdue.
const SHARE_NANOS: u64 = 100_000_000_000;

/// What every mock worker answers with.
pub(super) struct CannedAnswers {
    /// For the whole population, as they are sent.
    advantages: Bytes,
    nanos_per_pair: u64,
}

impl CannedAnswers {
    pub fn new(pairs: u64, workers: u32) -> Self {
        let advantages = Advantages::encode((0..pairs).map(|pair| split_mix(0, pair) as i32 >> 16)).into();
        Self { advantages, nanos_per_pair: SHARE_NANOS * u64::from(workers) / pairs }
    }
}

/// Answers orders until the run ends, and calls `on_step` with each step that it is given pairs of.
pub(super) async fn mock_worker(
    (server, credentials): &(Server, Credentials),
    number: u32,
    canned: &CannedAnswers,
    on_step: impl Fn(u64),
) -> Result<(), Error> {
    let broken = |status: tonic::Status| Error::Failure(format!("a stand-in worker failed: {}", describe(&status)));
    let hello = Hello {
        protocol: PROTOCOL,
        name: format!("stand-in-{number}"),
        device: "none".into(),
        instance: number.into(),
    };
    let (reports, mut outgoing) = mpsc::channel(16);
    let outgoing = stream::iter([report::Kind::Hello(hello)]).chain(stream::poll_fn(move |cx| outgoing.poll_recv(cx)));
    let mut orders =
        credentials.connect(server).await?.join(outgoing.map(Into::into)).await.map_err(broken)?.into_inner();
    while let Some(order) = orders.message().await.map_err(broken)? {
        let report = match order.kind {
            Some(order::Kind::Run(run)) => {
                let seconds_per_pair = canned.nanos_per_pair as f64 / 1e9;
                report::Kind::Ready(Ready { run: run.id, seconds_per_pair, granule: 1, ..Ready::default() })
            }
            Some(order::Kind::Restore(_)) => report::Kind::Done(Done::default()),
            Some(order::Kind::Work(work)) => {
                if let (Some(state), Some(work::Job::Evaluate(_))) = (work.state, &work.job) {
                    on_step(state.step + u64::from(work.update.is_some()));
                }
                if let Some(work::Job::Snapshot(_)) = work.job {
                    let _ = reports
                        .send(report::Kind::Chunk(Chunk { bytes: Bytes::from_static(b"state and model") }))
                        .await;
                }
                report::Kind::Done(answer(work.job, canned))
            }
            _ => continue,
        };
        let _ = reports.send(report).await;
    }
    Ok(())
}

fn answer(job: Option<work::Job>, canned: &CannedAnswers) -> Done {
    let mut job_nanos = 0;
    let result = match job {
        Some(work::Job::Evaluate(shard)) => {
            job_nanos = canned.nanos_per_pair * u64::from(shard.pairs);
            let advantages =
                canned.advantages.slice(4 * shard.first as usize..4 * (shard.first + shard.pairs) as usize);
            Some(done::Result::Evaluation(EvaluateResult { advantages, ..EvaluateResult::default() }))
        }
        Some(work::Job::Score(_)) => Some(done::Result::Score(ScoreResult::default())),
        Some(work::Job::Snapshot(_)) => {
            Some(done::Result::Snapshot(SnapshotResult { state_bytes: 5, weights_hash: "0".repeat(64) }))
        }
        Some(work::Job::Checksum(_)) => Some(done::Result::VotesChecksum(0)),
        Some(work::Job::CreateGroup(_)) => Some(done::Result::GroupId(Bytes::new())),
        Some(work::Job::JoinGroup(_)) | None => None,
    };
    Done { job_nanos, result, ..Done::default() }
}
