//! What the dashboard's routes say of run folders, and whom they say it to.

use std::fs;

use serde_json::Value;

use crate::harness::{Sandbox, wait_until};
use crate::server::{Server, endless, wait_for_steps};

fn column(values: &Value, key: &str) -> Vec<Value> {
    values.as_array().unwrap().iter().map(|value| value[key].clone()).collect()
}

#[test]
fn finished_runs_are_shown_as_their_files_have_them() {
    let sandbox = Sandbox::new();
    sandbox.train("sweep/a", "--steps 30 --seed 18446744073709551615");
    sandbox.train("other/a", "--steps 5");
    fs::create_dir_all(sandbox.path("sweep/notes")).unwrap();
    sandbox.write("sweep/b/run.json", "{");
    let intact = fs::read_to_string(sandbox.path("other/a/metrics.jsonl")).unwrap();
    sandbox.write("other/a/metrics.jsonl", intact.replacen("\"step\":2,", "", 1));

    let server = Server::start(&mut sandbox.command("dashboard sweep other/a ./sweep/a"));
    let runs = server.runs();
    assert_eq!(column(&runs.clone().into(), "name"), ["sweep/a", "b", "other/a"]);
    assert_eq!(runs[0]["phase"], "finished");
    assert_eq!(runs[0]["weights_hash"], sandbox.weights_hash("sweep/a"));
    assert!(runs[0]["settings"].to_string().contains(r#"["seed","18446744073709551615"]"#));
    assert!(runs[0]["settings"].to_string().contains(r#"["recipe","2"]"#));
    assert!(runs[1]["problem"].as_str().unwrap().contains("run.json"));
    assert_eq!(runs[2]["problem"], "metrics.jsonl is damaged: 1 of its lines are left out");

    let (curves, metrics) = (server.json("/dashboard/runs/0/curves?axis=tokens"), sandbox.metrics("sweep/a").into());
    let narrow = |values: &[Value]| values.iter().map(|value| value.as_f64().unwrap() as f32).collect::<Vec<_>>();
    for (shown, key) in [("x", "tokens"), ("train", "train_bits_per_byte")] {
        assert_eq!(narrow(curves[shown].as_array().unwrap()), narrow(&column(&metrics, key)));
    }
    assert_eq!(server.fetch("/dashboard/runs/3/curves", &[]).0, 404);
    assert_eq!(server.fetch("/dashboard/runs/0/curves?axis=moons", &[]).0, 400);
    server.stop();
}

#[test]
fn another_processs_run_is_followed_through_a_stop_and_a_resume() {
    let sandbox = Sandbox::new();
    let first = Server::start(&mut sandbox.command(&endless("train")));
    wait_for_steps(&sandbox, 5);
    let server = Server::start(&mut sandbox.command("dashboard run"));
    let seen = server.runs()[0]["step"].as_u64().unwrap();
    wait_until("the dashboard to go on", || server.runs()[0]["step"].as_u64().unwrap() > seen);
    first.stop();
    assert_eq!(server.runs()[0]["phase"], "stopped");

    let second = Server::start(&mut sandbox.command(&endless("train")));
    wait_for_steps(&sandbox, 5);
    second.stop();
    let run = &server.runs()[0];
    assert_eq!((&run["step"], &run["problem"]), (&sandbox.steps("run").into(), &Value::Null));
    let mut events = column(&server.json("/dashboard/runs/0/story")["events"], "event");
    events.retain(|event| event == "started" || event == "stopped");
    assert_eq!(events, ["started", "stopped", "started", "stopped"]);
}

#[test]
fn only_runs_with_the_same_held_out_text_are_scored_alike() {
    let sandbox = Sandbox::new();
    sandbox.write("one.txt", "one text");
    sandbox.write("two.txt", "another");
    for (name, flags) in [("a", ""), ("b", "--seed 2"), ("c", "--valid one.txt"), ("d", "--valid one.txt")] {
        sandbox.train(&format!("runs/{name}"), &format!("--steps 1 {flags}"));
    }
    let server = Server::start(&mut sandbox.command("dashboard runs"));
    let alike =
        || column(&server.runs().into(), "scored_on").windows(2).map(|two| two[0] == two[1]).collect::<Vec<_>>();
    assert_eq!(alike(), [true, false, true]);
    // The held-out text may change at a resume.
    fs::remove_file(sandbox.path("runs/d/summary.json")).unwrap();
    sandbox.train("runs/d", "--steps 1 --valid two.txt");
    assert_eq!(alike(), [true, false, false]);
}

#[test]
fn what_is_no_run_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("empty/notes.txt", "");
    sandbox.run("dashboard lost").exits(2).says("lost: No such file").says("give the --out folder of a run");
    sandbox.run("dashboard text.txt").exits(2).says("give the --out folder of a run");
    sandbox.run("dashboard empty").exits(2).says("neither it nor a folder in it has a run.json");
    (0..65).for_each(|number| sandbox.write(&format!("many/{number}/run.json"), ""));
    sandbox.run("dashboard many").exits(2).says("over 64 runs");
}

#[test]
fn only_the_bare_page_is_open_to_all() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--steps 2");
    let open = Server::start(&mut sandbox.command("dashboard run"));
    let locked = Server::start(sandbox.command("dashboard run").env("BROOD_API_KEY", "plum"));
    for path in ["/dashboard/state", "/dashboard/runs/0/curves", "/dashboard/runs/0/story"] {
        assert_eq!(open.fetch(path, &["origin: http://localhost:1"]).0, 403);
        assert_eq!(locked.fetch(path, &["authorization: Bearer pear"]).0, 401);
        assert_eq!(locked.fetch(path, &["authorization: Bearer plum"]).0, 200);
    }
    assert_eq!(locked.fetch("/", &[]).0, 200);
}
