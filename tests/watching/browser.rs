//! The dashboard in Chromium. These tests set the scene, and `browser.py` plays the user.

use std::process::Command;

use crate::clients::{has_program, has_python_package, output_of};
use crate::harness::{BROOD, QUICK, Sandbox, wait_until};
use crate::server::{ODD_NAME, Server, endless, start_worker, wait_for_steps};

pub fn has_browser() -> bool {
    has_program("chromium") && has_python_package("playwright")
}

pub fn play(scene: &str, server: &Server, facts: &[&str]) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/watching/browser.py");
    output_of(Command::new("python3").args([script, scene, &format!("http://{}/", server.address)]).args(facts));
}

#[test]
fn a_restarted_run_shows_its_history_goes_on_and_answers_a_prompt() {
    if !has_browser() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("markup.txt", "<script>alert(1)</script>".repeat(40));
    let command =
        |every| sandbox.command(&format!("{} --valid markup.txt --sample-every {every}", endless("coordinator")));
    let first = Server::start(&mut command("0.05"));
    let lost = start_worker(&sandbox, "lost");
    let logged = |text| std::fs::read_to_string(sandbox.path("run/events.jsonl")).is_ok_and(|log| log.contains(text));
    wait_until("a sample", || logged("\"sample\""));
    wait_for_steps(&sandbox, 20);
    drop(lost);
    wait_until("the loss", || logged("\"left\""));
    first.stop();
    // That port may be another test's by now.
    std::fs::remove_file(sandbox.path("run/address")).unwrap();

    let second = Server::start(command("3600").env("BROOD_API_KEY", "plum"));
    let _worker = start_worker(&sandbox, ODD_NAME);
    wait_for_steps(&sandbox, 1);
    play("live", &second, &["plum", ODD_NAME]);
}

#[test]
fn finished_runs_are_overlaid() {
    if !has_browser() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.train("runs/<b>one", "--steps 40 --seed 1");
    sandbox.train("runs/two", "--steps 40 --seed 2");
    let loss = format!("{:.4}", sandbox.summary("runs/two")["valid_bits_per_byte"].as_f64().unwrap());
    play(
        "overlaid",
        &Server::start(&mut sandbox.command("dashboard runs")),
        &[&loss, &sandbox.weights_hash("runs/two")],
    );
}

/// `changes.py` starts and stops the processes itself, between the user's actions.
fn play_changes(scene: &str) {
    if !has_browser() {
        return;
    }
    let sandbox = Sandbox::new();
    crate::tiny::write(&sandbox.path("llama"), &crate::tiny::byte_level());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/watching/changes.py");
    output_of(sandbox.command_as("python3".as_ref(), "-B").args([script, scene, BROOD, QUICK]));
}

#[test]
fn a_stop_a_kill_and_a_finish_are_shown_as_such_and_the_next_run_starts_afresh() {
    play_changes("endings");
}

#[test]
fn a_sweep_shows_what_differs_ranks_only_like_with_like_and_follows_its_folder() {
    play_changes("sweep");
}

#[test]
fn a_conversation_outlasts_double_clicks_and_its_workers_restart() {
    play_changes("chat");
}
