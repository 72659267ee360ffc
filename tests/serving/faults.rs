//! Workers and coordinators that die or are told to stop. A stopped process holds a request in place for the test.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::json;

use crate::fleet::{Answer, coordinator, endless, question, sandbox, serve};
use crate::harness::wait_until;

#[test]
fn when_a_worker_dies_a_request_moves_unless_it_has_sent_something() {
    let sandbox = sandbox();
    let (_coordinator, api) = coordinator(&sandbox, "");
    let mut first = api.worker(&sandbox, "a", "");
    let expected = api.complete(&question(json!({}))).text();
    let begun = api.follow(&endless("egg"));
    let printing = sandbox.start(&format!("generate --server {} --model egg --prompt a --max-tokens 4e9", api.address));
    wait_until("text", || !printing.output().is_empty());
    first.freeze();
    let unanswered = [false, true].map(|stream| api.send(&question(json!({ "stream": stream }))));
    api.wait_for("a", |worker| worker.sequences == 4);
    let _second = api.worker(&sandbox, "b", "");
    first.signal("KILL");
    begun.fails("the worker was lost");
    printing.wait().exits(1).says("the worker was lost");
    unanswered.into_iter().for_each(|socket| assert_eq!(Answer::read(socket).text(), expected));
}

#[test]
fn five_hundred_clients_end_in_whole_answers_or_errors_when_a_worker_is_killed_halfway() {
    brood_gateway::allow_many_connections();
    let sandbox = sandbox();
    let (_coordinator, api) = coordinator(&sandbox, "");
    let mut workers = ["a", "b"].map(|name| api.worker(&sandbox, name, "--batch 16"));
    let (expected, ended) = (api.complete(&question(json!({}))).text(), AtomicUsize::new(0));
    let answers = std::thread::scope(|scope| {
        let ask = |number: usize| {
            let (api, ended) = (&api, &ended);
            scope.spawn(move || {
                (api.complete(&question(json!({ "stream": number % 2 == 1 }))), ended.fetch_add(1, SeqCst)).0
            })
        };
        let clients: Vec<_> = (0..500).map(ask).collect();
        wait_until("half of the answers", || ended.load(SeqCst) >= 250);
        workers[0].signal("KILL");
        clients.into_iter().map(|client| client.join().unwrap()).collect::<Vec<_>>()
    });
    let (failed, whole): (Vec<_>, Vec<_>) =
        answers.iter().partition(|answer| answer.body.contains("the worker was lost"));
    assert!(failed.len() <= 16 && failed.iter().all(|it| it.body.starts_with("data: ") && !it.body.contains("[DONE]")));
    whole.iter().for_each(|answer| assert_eq!(answer.text(), expected));
    api.wait_for("b", |worker| worker.sequences == 0);
}

#[test]
fn a_stopped_worker_finishes_its_requests_and_takes_no_more() {
    let sandbox = sandbox();
    let (_coordinator, api) = coordinator(&sandbox, "");
    let mut first = api.worker(&sandbox, "a", "--drain-timeout 1000");
    let held = api.follow(&endless("egg"));
    first.signal("TERM");
    api.wait_for("a", |worker| worker.health == "draining");
    let mut second = api.worker(&sandbox, "b", "--drain-timeout 0.05");
    let later = [(); 2].map(|()| api.follow(&endless("egg")));
    api.wait_for("b", |worker| worker.sequences == 2);
    held.goes_on();
    held.leave();
    first.wait().exits(143);
    second.signal("TERM");
    later.into_iter().for_each(|stream| stream.fails("the worker was lost"));
    second.wait().exits(143);
}

#[test]
fn a_stopped_coordinator_finishes_its_requests_and_its_workers_join_the_next() {
    let sandbox = sandbox();
    let [(mut first, api), (_second, next)] = [(); 2].map(|()| coordinator(&sandbox, ""));
    sandbox.write("address", &api.address);
    let mut worker = sandbox.start("worker --coordinator ./address --name a --model egg");
    api.wait_for("a", |_| true);
    let expected = api.complete(&question(json!({}))).text();
    worker.freeze();
    let open = api.send(&question(json!({})));
    api.wait_for("a", |worker| worker.sequences == 1);
    first.signal("TERM");
    wait_until("the drain", || api.get("/health").status == 503);
    api.complete(&question(json!({}))).refuses(503, "stopping");
    // The file names the next coordinator before the first one's port is free for a stranger to take.
    sandbox.write("address", &next.address);
    worker.signal("CONT");
    assert_eq!(Answer::read(open).text(), expected);
    first.wait().exits(143);
    next.wait_for("a", |_| true);
    assert_eq!(next.complete(&question(json!({}))).text(), expected);
}

#[test]
fn a_request_that_outlasts_the_drain_ends_in_an_error() {
    let (mut server, api) = serve(&sandbox(), "--model egg --drain-timeout 0.05");
    let held = api.follow(&endless("egg"));
    server.signal("TERM");
    held.fails("the server is stopping");
    assert!(!server.wait().exits(143).stderr.contains("warning"));
}

#[test]
fn a_worker_with_another_model_under_a_served_name_is_refused() {
    let sandbox = sandbox();
    let (_server, api) = serve(&sandbox, "--model egg");
    let refused = sandbox.run(&format!("worker --coordinator {} --model egg=llama", api.address));
    refused.exits(2).says("a different model").says("tokens, not 256");
    assert_eq!(api.get("/v1/models/egg").json()["chat"], false);
}
