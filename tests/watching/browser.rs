//! The dashboard in Chromium. These tests set the scene, and `browser.py` plays the user.

use std::process::Command;

use crate::clients::{has_program, has_python_package, output_of};
use crate::harness::{Desk, wait_until};
use crate::server::{ODD_NAME, Server, endless, start_worker, wait_for_steps};

fn has_browser() -> bool {
    has_program("chromium") && has_python_package("playwright")
}

fn play(scene: &str, server: &Server, facts: &[&str]) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/watching/browser.py");
    output_of(Command::new("python3").args([script, scene, &format!("http://{}/", server.address)]).args(facts));
}

#[test]
fn a_restarted_run_shows_its_history_goes_on_and_answers_a_prompt() {
    if !has_browser() {
        return;
    }
    let desk = Desk::new();
    desk.write("markup.txt", "<script>alert(1)</script>".repeat(40));
    let command =
        |every| desk.command(&format!("{} --valid markup.txt --sample-every {every}", endless("coordinator")));
    let first = Server::start(&mut command("0.05"));
    let lost = start_worker(&desk, "lost");
    let logged = |text| std::fs::read_to_string(desk.path("run/events.jsonl")).is_ok_and(|log| log.contains(text));
    wait_until("a sample", || logged("\"sample\""));
    wait_for_steps(&desk, 20);
    drop(lost);
    wait_until("the loss", || logged("\"left\""));
    first.stop();
    // That port may be another test's by now.
    std::fs::remove_file(desk.path("run/address")).unwrap();

    let second = Server::start(command("3600").env("BROOD_API_KEY", "plum"));
    let _worker = start_worker(&desk, ODD_NAME);
    wait_for_steps(&desk, 1);
    play("live", &second, &["plum", ODD_NAME]);
}

#[test]
fn finished_runs_are_overlaid() {
    if !has_browser() {
        return;
    }
    let desk = Desk::new();
    desk.train("runs/<b>one", "--steps 40 --seed 1");
    desk.train("runs/two", "--steps 40 --seed 2");
    let loss = format!("{:.4}", desk.summary("runs/two")["valid_bits_per_byte"].as_f64().unwrap());
    play("overlaid", &Server::start(&mut desk.command("dashboard runs")), &[&loss, &desk.weights_hash("runs/two")]);
}
