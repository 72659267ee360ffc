//! `events.jsonl`, the JSON log and the dashboard tell the same story.

use serde_json::{Value, json};

use crate::harness::{Sandbox, wait_until};
use crate::logs::entries;
use crate::server::{Server, endless, wait_for_steps};

fn recorded(sandbox: &Sandbox) -> Vec<Value> {
    let text = std::fs::read_to_string(sandbox.path("run/events.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_stop_is_recorded_with_the_step_that_a_resume_starts_from() {
    let sandbox = Sandbox::new();
    let logs = [(); 2].map(|()| {
        let server = Server::start(&mut sandbox.command(&endless("train --log-format json")));
        wait_for_steps(&sandbox, 3);
        entries(&server.stop())
    });
    let steps = |events: &[Value], name: &str| -> Vec<Value> {
        events.iter().filter(|it| it["event"] == name).map(|it| it["step"].clone()).collect()
    };
    let stops = steps(&recorded(&sandbox), "stopped");
    assert_eq!(stops, steps(&logs.concat(), "stopped"));
    assert_eq!(steps(&logs[1], "started"), stops[..1]);
}

/// Has a decode worker join and die.
fn visit(sandbox: &Sandbox, server: &mut Server) {
    let mut worker =
        sandbox.start(&format!("worker --coordinator {} --name guest --model egg --threads 1", server.address));
    server.process.wait_for_log("guest serves egg");
    worker.signal("KILL");
    server.process.wait_for_log("guest left");
}

#[track_caller]
fn assert_tells_of_one_visit(events: &[Value]) {
    let told: Vec<_> = events.iter().filter(|it| it["worker"] == "guest").collect();
    let facts = |it: &&Value| json!([it["event"], it["role"], it["device"].is_string(), it["reason"].is_string()]);
    let facts: Value = told.iter().map(facts).collect();
    assert_eq!(facts, json!([["joined", "decode", true, false], ["left", "decode", false, true]]), "{events:?}");
}

/// All that the page lists.
fn shown(server: &Server) -> Vec<Value> {
    let lists = [&server.json("/dashboard/runs/0/story"), &server.json("/dashboard/state")["fleet"]];
    lists.iter().flat_map(|list| list["events"].as_array().unwrap().clone()).collect()
}

#[test]
fn decode_workers_are_part_of_a_runs_history() {
    let sandbox = Sandbox::new();
    sandbox.train("egg", "--steps 2");
    let command = endless("coordinator --log-format json");
    let mut server = Server::start(&mut sandbox.command(&command));
    visit(&sandbox, &mut server);
    wait_until("the loss to be shown", || shown(&server).iter().any(|it| it["event"] == "left"));
    assert_tells_of_one_visit(&shown(&server));
    let (_, metrics) = server.fetch("/metrics", &[]);
    assert!(metrics.contains("\nbrood_run_worker_losses_total 0\n"), "{metrics}");
    assert_tells_of_one_visit(&entries(&server.stop()));
    assert_tells_of_one_visit(&recorded(&sandbox));

    let again = Server::start(&mut sandbox.command(&command));
    wait_until("the history to be read", || shown(&again).iter().any(|it| it["event"] == "left"));
    assert_tells_of_one_visit(&shown(&again));
}

#[test]
fn a_server_without_a_run_logs_and_shows_its_workers() {
    let sandbox = Sandbox::new();
    sandbox.train("egg", "--steps 2");
    let mut server = Server::start(&mut sandbox.command("coordinator --log-format json --worker-timeout 600"));
    visit(&sandbox, &mut server);
    assert_tells_of_one_visit(server.json("/dashboard/state")["fleet"]["events"].as_array().unwrap());
    assert_tells_of_one_visit(&entries(&server.stop()));
}
