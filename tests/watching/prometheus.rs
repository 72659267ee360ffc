//! `/metrics`.

use std::fs::File;
use std::process::Command;

use crate::clients::{has_program, output_of};
use crate::harness::{QUICK, Sandbox, wait_until};
use crate::server::{ODD_NAME, Server, endless, start_worker, wait_for_steps};

/// The page, once it has all of `lines`.
#[track_caller]
fn scrape_until(server: &Server, lines: &[&str]) -> String {
    let mut page = String::new();
    wait_until(&lines.join(" and "), || {
        page = server.fetch("/metrics", &[]).1;
        lines.iter().all(|wanted| page.lines().any(|line| line == *wanted))
    });
    page
}

#[test]
fn promtool_accepts_the_page_of_a_waiting_and_of_a_training_fleet() {
    if !has_program("promtool") {
        return;
    }
    let sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox.command(&endless("coordinator --workers 2")));
    let waiting = scrape_until(&server, &[r#"brood_run_phase{phase="waiting"} 1"#, "brood_run_step 0"]);
    let [_stays, goes] = [ODD_NAME; 2].map(|name| start_worker(&sandbox, name));
    wait_for_steps(&sandbox, 3);
    let training = scrape_until(&server, &[r#"brood_run_phase{phase="training"} 1"#, "brood_run_worker_joins_total 2"]);
    assert_eq!(training.matches("brood_worker_pairs_total{").count(), 2);
    drop(goes);
    let bereaved = scrape_until(&server, &["brood_run_worker_losses_total 1"]);
    for page in [waiting, training, bereaved] {
        sandbox.write("page", page);
        output_of(Command::new("promtool").args(["check", "metrics"]).stdin(File::open(sandbox.path("page")).unwrap()));
    }
}

#[test]
fn a_finished_runs_figures_are_those_of_its_summary() {
    let sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox.command(&format!("train {QUICK} --out run --steps 12 --keep-serving")));
    let tokens = format!("brood_run_tokens_total {}", 12 * 256 * 16);
    let page = scrape_until(&server, &[r#"brood_run_phase{phase="finished"} 1"#, "brood_run_step 12", &tokens]);
    let loss = page.lines().find_map(|line| line.strip_prefix("brood_run_valid_loss ")).unwrap();
    assert!(
        (loss.parse::<f64>().unwrap() - sandbox.summary("run")["valid_bits_per_byte"].as_f64().unwrap()).abs() < 1e-12
    );
    assert!(!page.contains("brood_run_remaining_seconds"));
}
