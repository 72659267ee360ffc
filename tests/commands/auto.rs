//! `--preset auto`.

use serde_json::json;

use crate::harness::Sandbox;

const AUTO: &str = "train --data text.txt --preset auto --device cpu";

#[test]
fn the_printed_flags_repeat_a_run_and_its_own_command_resumes_it() {
    let sandbox = Sandbox::new();
    let command = format!("{AUTO} --minutes 0.01 --out run --json");
    let run = sandbox.run(&command);
    let summary = run.json();
    assert_eq!((&summary["settings"]["layers"], &summary["settings"]["hidden"]), (&json!(1), &json!(32)));
    assert!(!run.stderr.contains("--preset auto"), "{}", run.stderr);
    let [bigram, trigram] = ["bigram_bits_per_byte", "trigram_bits_per_byte"].map(|key| summary[key].as_f64().unwrap());
    assert!(0.0 < trigram && trigram < bigram && bigram < 5.0, "{summary}");

    let flags = run.stderr.lines().find_map(|line| line.strip_prefix("flags")).unwrap().trim();
    assert!(std::fs::read_to_string(sandbox.path("run/run.json")).unwrap().contains(flags));
    let repeated = sandbox.run(&format!("train --data text.txt {flags} --workers 2 --out repeated --json"));
    assert_eq!(repeated.json()["weights_hash"], summary["weights_hash"]);

    assert_eq!(sandbox.run(&format!("{command} --workers 3")).says("has finished").json(), summary);
    sandbox.run(&format!("train --data text.txt {flags} --out run")).exits(0).says("has finished");
    sandbox.run(&format!("{command} --hidden 64")).exits(2).says("hidden was 32 and is now 64");
    sandbox.run(&format!("{AUTO} --out run")).exits(2).says("and is now 5");
    sandbox.run(&format!("{AUTO} --minutes 0.01 --out repeated")).exits(2).says("preset was small and is now auto");
}

#[test]
fn flags_that_are_given_are_kept() {
    let sandbox = Sandbox::new();
    let given = "--layers 2 --seq-len 5 --population-per-worker 6 --workers 2 --rate 1 --weight-decay 0";
    let run = sandbox.run(&format!("{AUTO} {given} --tokens 600 --out run --json"));
    let settings = &run.json()["settings"];
    let found = ["layers", "seq_len", "population", "steps", "rate", "weight_decay"].map(|key| settings[key].as_f64());
    assert_eq!(found, [2.0, 5.0, 12.0, 10.0, 1.0, 0.0].map(Some));

    let continued = sandbox.run(&format!("{AUTO} --init-from run --steps 1 --population 8 --out next --json"));
    assert_eq!(continued.json()["settings"]["layers"], 2);
}

#[test]
fn a_preset_that_suits_its_budget_badly_points_to_auto() {
    let sandbox = Sandbox::new();
    let run = sandbox.run("train --data text.txt --preset tiny --steps 3 --out run");
    assert!(run.exits(0).says("--preset auto").stdout.contains("with bigrams"));
    sandbox.run("bench train --preset auto").exits(2).says("needs a budget");
}
