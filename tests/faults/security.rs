//! Tokens, TLS, and peers that break the protocol.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use brood_proto::wire::{
    Chunk, Done, EvaluateResult, Hello, MAX_REPORT_BYTES, PROTOCOL, Ready, Report, done, order, report, work,
};
use brood_proto::{Credentials, Server};
use futures_util::{StreamExt, stream};

use crate::fleet::{Fleet, RUN};
use crate::harness::Process;

const TOKEN: &str = "token-of-the-workers";
const KEY: &str = "key-of-the-clients";

fn start_with(fleet: &Fleet, arguments: &str, variables: &[(&str, &str)]) -> Process {
    Process::start(fleet.sandbox.command(arguments).envs(variables.iter().copied()))
}

#[test]
fn an_address_off_loopback_needs_a_token() {
    let ended = Fleet::new().coordinator("--listen 0.0.0.0:0").wait();
    ended.exits(2).says("set BROOD_TOKEN").says("--insecure");
}

#[test]
fn workers_and_clients_prove_their_own_secrets_and_no_secret_is_kept() {
    let fleet = Fleet::new();
    let coordinator =
        start_with(&fleet, &format!("coordinator {RUN}"), &[("BROOD_TOKEN", TOKEN), ("BROOD_API_KEY", KEY)]);
    let mut health = TcpStream::connect(fleet.address()).unwrap();
    health.write_all(b"GET /health HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").unwrap();
    let mut answer = String::new();
    health.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");

    let (worker, status) = ("worker --coordinator run/address", "status --server run/address --json");
    for wrong in [&[][..], &[("BROOD_TOKEN", "wrong")], &[("BROOD_TOKEN", KEY)]] {
        start_with(&fleet, worker, wrong).wait().exits(2).says("set BROOD_TOKEN");
    }
    for wrong in [&[][..], &[("BROOD_API_KEY", "wrong")]] {
        start_with(&fleet, status, wrong).wait().exits(2).says("set BROOD_API_KEY");
    }
    assert_eq!(start_with(&fleet, status, &[("BROOD_API_KEY", KEY)]).wait().json()["workers"], serde_json::json!([]));

    let worker = start_with(&fleet, worker, &[("BROOD_TOKEN", TOKEN)]);
    let logs = [fleet.finish(coordinator, []).stderr, worker.wait().exits(0).stderr.clone()];
    let files = fs::read_dir(fleet.sandbox.path("run")).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap());
    for text in files.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).chain(logs) {
        assert!(!text.contains(TOKEN) && !text.contains(KEY));
    }
}

#[test]
fn tls_admits_only_those_who_trust_the_certificate() {
    let fleet = Fleet::new();
    for name in ["ours", "theirs"] {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        fleet.sandbox.write(&format!("{name}.pem"), made.cert.pem());
        fleet.sandbox.write(&format!("{name}.key"), made.signing_key.serialize_pem());
    }
    fleet.coordinator("--tls-cert ours.pem --tls-key theirs.key").wait().exits(2).says("ours.pem");
    let coordinator = fleet.coordinator("--tls-cert ours.pem --tls-key ours.key");
    let worker = |flags: &str| fleet.sandbox.start(&format!("worker --coordinator {} {flags}", fleet.address()));
    worker("--connect-timeout 0.2").wait().exits(1).says("--tls-ca");
    worker("--tls-ca theirs.pem").wait().exits(2).says("cannot trust");
    assert_eq!(fleet.sandbox.run("status --server run/address --tls-ca ours.pem --json").json()["step"], 0);
    fleet.finish(coordinator, [worker("--tls-ca ours.pem")]);
    fleet.sandbox.train("local", "--steps 2 --tls-cert ours.pem --tls-key ours.key");
}

/// Joins as a worker that sends `first` after its Hello, and `answer` for each shard. Returns how it was sent away.
fn misbehave(fleet: &Fleet, hello: Hello, first: Option<Report>, answer: fn(usize) -> Done) -> String {
    let session = async {
        let mut client = Credentials::default().connect(&Server::Address(fleet.address())).await.unwrap();
        let (reports, mut outgoing) = tokio::sync::mpsc::channel(64);
        let speaks_first = first.is_some();
        let opening = stream::iter([report::Kind::Hello(hello).into()].into_iter().chain(first));
        let mut orders = match client.join(opening.chain(stream::poll_fn(move |cx| outgoing.poll_recv(cx)))).await {
            Ok(orders) => orders.into_inner(),
            Err(refusal) => return refusal.message().to_owned(),
        };
        while let Ok(Some(order)) = orders.message().await {
            let report = match order.kind.unwrap() {
                order::Kind::Dismiss(reason) => return reason,
                _ if speaks_first => continue,
                order::Kind::Run(run) => {
                    report::Kind::Ready(Ready { run: run.id, seconds_per_pair: 1e-4, granule: 1, ..Ready::default() })
                }
                order::Kind::Restore(_) => report::Kind::Done(Done::default()),
                order::Kind::Work(work) => match work.job {
                    Some(work::Job::Evaluate(shard)) => report::Kind::Done(answer(shard.pairs as usize)),
                    other => panic!("its answer was accepted, and then came {other:?}"),
                },
                _ => continue,
            };
            let _ = reports.send(report.into()).await;
        }
        "disconnected".to_owned()
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(60), session).await }).unwrap()
}

fn hello(name: &str, instance: u64) -> Hello {
    Hello { protocol: PROTOCOL, name: name.into(), device: "none".into(), instance }
}

#[test]
fn a_worker_of_another_protocol_version_is_refused_by_name() {
    let fleet = Fleet::new();
    let mut coordinator = fleet.coordinator("");
    let refusal = misbehave(&fleet, Hello { protocol: 99, ..hello("stranger", 1) }, None, |_| Done::default());
    assert!(refusal.contains("stranger speaks protocol version 99"), "{refusal}");
    coordinator.wait_for_log("stranger speaks protocol version 99");
    fleet.finish(coordinator, [fleet.worker("a")]);
}

#[test]
fn a_malformed_message_drops_that_peer_and_not_the_run() {
    let fleet = Fleet::new();
    let coordinator = fleet.coordinator("--worker-timeout 1000");
    let chunk = |length| report::Kind::Chunk(Chunk { bytes: vec![0; length].into() }).into();
    let openings: [(Report, &str); 5] = [
        (Report { kind: None }, "disconnected"),
        (chunk(MAX_REPORT_BYTES + 1), "disconnected"),
        (chunk(1), "not asked for"),
        (report::Kind::Done(Done::default()).into(), "an answer to no order"),
        (report::Kind::Hello(hello("again", 0)).into(), "hello twice"),
    ];
    for (instance, (first, reason)) in (0..).zip(openings) {
        let reason_given = misbehave(&fleet, hello("\x1b[2Jrude", instance), Some(first), |_| Done::default());
        assert!(reason_given.contains(reason), "{reason_given}");
    }
    fn evaluation(advantages: Vec<u8>, objective_sum: f64) -> Done {
        let result = done::Result::Evaluation(EvaluateResult {
            advantages: advantages.into(),
            objective_sum,
            ..Default::default()
        });
        Done { result: Some(result), ..Done::default() }
    }
    let answers: [fn(usize) -> Done; 8] = [
        |pairs| evaluation(vec![0; 4 * pairs - 1], 0.0),
        |pairs| evaluation(vec![0x80; 4 * pairs], 0.0),
        |pairs| evaluation(vec![0; 4 * pairs], 1e19),
        |pairs| evaluation(vec![0; 4 * pairs], -1.0),
        |pairs| evaluation(vec![0; 4 * pairs], f64::NAN),
        |_| Done::default(),
        |_| Done { result: Some(done::Result::VotesChecksum(0)), ..Done::default() },
        |_| Done { result: Some(done::Result::Skipped("no".into())), ..Done::default() },
    ];
    for (instance, answer) in (10..).zip(answers) {
        let reason_given = misbehave(&fleet, hello("rude", instance), None, answer);
        assert!(reason_given.contains("malformed"), "{reason_given}");
    }
    TcpStream::connect(fleet.address()).unwrap().write_all(&[0xff; 100]).unwrap();
    let ended = fleet.finish(coordinator, [fleet.worker("a")]);
    assert_eq!(ended.stderr.matches("malformed message").count(), 13, "{}", ended.stderr);
    assert!(!ended.stderr.contains('\x1b'));
}
