//! A worker that computes nothing: it waits for an order, and answers at once with made-up values.

use brood_es::noise::split_mix;
use brood_proto::wire::{Bytes, Done, Hello, PROTOCOL, Ready, order, report, work};
use brood_proto::{Credentials, Error, Server, describe};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

/// What a stand-in claims that its share takes: so long that all get equal shares, and none is ever overdue.
const SHARE_NANOS: u64 = 100_000_000_000;

/// What every stand-in answers with.
pub(super) struct Script {
    /// For the whole population, as they are sent.
    advantages: Bytes,
    nanos_per_pair: u64,
}

impl Script {
    pub fn new(pairs: u64, workers: u32) -> Self {
        let advantages = (0..pairs).flat_map(|pair| (split_mix(0, pair) as i32 >> 16).to_le_bytes()).collect();
        Self { advantages, nanos_per_pair: SHARE_NANOS * u64::from(workers) / pairs }
    }
}

/// Answers orders until the run ends, and calls `on_step` with each step that it is given pairs of.
pub(super) async fn stand_in(
    (server, credentials): &(Server, Credentials),
    number: u32,
    script: &Script,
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
                let seconds_per_pair = script.nanos_per_pair as f64 / 1e9;
                report::Kind::Ready(Ready { run: run.id, seconds_per_pair, granule: 1, ..Ready::default() })
            }
            Some(order::Kind::Restore(_)) => report::Kind::Done(Done::default()),
            Some(order::Kind::Work(work)) => {
                if let (Some(state), Some(work::Job::Evaluate(_))) = (work.state, &work.job) {
                    on_step(state.step + u64::from(work.update.is_some()));
                }
                report::Kind::Done(answer(work.job, script))
            }
            _ => continue,
        };
        let _ = reports.send(report).await;
    }
    Ok(())
}

fn answer(job: Option<work::Job>, script: &Script) -> Done {
    match job {
        Some(work::Job::Evaluate(shard)) => Done {
            values: script.advantages.slice(4 * shard.first as usize..4 * (shard.first + shard.pairs) as usize),
            job_nanos: script.nanos_per_pair * u64::from(shard.pairs),
            ..Done::default()
        },
        Some(work::Job::Snapshot(_)) => Done {
            values: Bytes::from_static(b"state and model"),
            sum: 5,
            weights_hash: "0".repeat(64),
            ..Done::default()
        },
        _ => Done::default(),
    }
}
