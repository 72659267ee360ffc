//! The event files, as TensorBoard reads them.

use std::collections::HashMap;
use std::fs;
use std::process::Command;

use crate::clients::{has_python_package, output_of};
use crate::harness::Sandbox;
use crate::server::{Server, endless, wait_for_steps};

/// Checks that TensorBoard has the steps and the values of `metrics.jsonl`, as far as it is meant to have every step.
#[track_caller]
fn check(sandbox: &Sandbox) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/watching/scalars.py");
    let read = output_of(Command::new("python3").arg(script).arg(sandbox.path("run")));
    let mut scalars: HashMap<String, Vec<(u64, f32)>> = serde_json::from_str(&read).unwrap();
    let metrics = sandbox.metrics("run");
    for tag in ["loss/train_bits_per_byte", "loss/valid_bits_per_byte", "speed/workers", "update/moved_up"] {
        let (key, mut found) = (tag.split_once('/').unwrap().1, scalars.remove(tag).unwrap());
        found.retain(|&(step, _)| step <= 10_000);
        let lines = (1..=10_000).zip(&metrics);
        let expected: Vec<_> = lines.filter_map(|(step, line)| Some((step, line[key].as_f64()? as f32))).collect();
        assert_eq!(found, expected, "{tag}");
    }
}

#[test]
fn it_has_each_step_once_right_after_a_resume_and_later() {
    if !has_python_package("tensorboard") {
        return;
    }
    let sandbox = Sandbox::new();
    let command = |name| sandbox.command(&format!("{} --eval-every 7 --snapshot-every 3600", endless(name)));
    let killed = Server::start(&mut command("train"));
    wait_for_steps(&sandbox, 40);
    drop(killed);

    // As after a power cut, half of the steps that TensorBoard has are lost, and have to be taken again.
    let (before, metrics) = (sandbox.steps("run"), fs::read(sandbox.path("run/metrics.jsonl")).unwrap());
    sandbox.write("run/metrics.jsonl", &metrics[..metrics.len() / 2]);
    let resumed = Server::start(&mut command("coordinator"));
    assert!(sandbox.steps("run") < before);
    check(&sandbox);
    drop(resumed);

    let again = Server::start(&mut command("train"));
    wait_for_steps(&sandbox, before);
    again.stop();
    check(&sandbox);
}
