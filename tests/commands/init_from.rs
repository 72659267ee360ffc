//! Training on from a model.

use crate::harness::{Desk, QUICK, wait_until};

#[test]
fn a_run_takes_the_shape_and_weights_of_its_source() {
    let desk = Desk::new();
    desk.train("first", "--steps 200 --recipe 1");
    let loss = |out: &str, step: usize| desk.metrics(out)[step]["train_bits_per_byte"].as_f64().unwrap();
    for (out, source) in [("folder", "first"), ("file", "first/model.safetensors")] {
        let flags = "--data text.txt --population 256 --seq-len 16 --steps 20 --json";
        let summary = desk.run(&format!("train {flags} --out {out} --init-from {source}")).json();
        assert_eq!([&summary["settings"]["layers"], &summary["settings"]["hidden"]], [1, 32]);
        assert_eq!(summary["settings"]["recipe"], 2, "the recipe is the new run's own");
        assert!(summary["settings"].get("prior").is_none(), "a trained head is kept");
        assert!(loss(out, 0) < loss("first", 199) + 0.3 && loss(out, 0) < loss("first", 0) - 1.0);
    }
    assert_ne!(desk.weights_hash("folder"), desk.weights_hash("file"), "only the folder has master weights");
    desk.run(&format!("train {QUICK} --out wide --hidden 64 --init-from first")).exits(2).says("leave out --hidden");
    desk.run(&format!("train {QUICK} --out none --init-from absent")).exits(2).says("absent");
}

#[test]
fn a_run_resumes_without_its_source() {
    let desk = Desk::new();
    desk.train("first", "--steps 5");
    let flags = "--steps 200 --init-from first";
    let expected = desk.train("undisturbed", flags);

    // The worker is frozen, so that the run cannot end before it is killed.
    let coordinator = desk.start(&format!("coordinator {QUICK} --out run {flags}"));
    let mut worker = desk.start("worker --coordinator run/address");
    wait_until("a step", || desk.steps("run") > 0);
    worker.signal("STOP");
    drop((coordinator, worker));
    std::fs::remove_dir_all(desk.path("first")).unwrap();
    assert_eq!(desk.train("run", flags), expected);
}

#[test]
fn a_stopped_run_gives_the_same_start_each_time() {
    let desk = Desk::new();
    let mut first = desk.start(&format!("train {QUICK} --out first --steps 1e6 --recipe 1"));
    wait_until("some steps", || desk.steps("first") >= 100);
    first.signal("INT");
    first.wait().exits(130);
    assert_eq!(desk.train("a", "--steps 2 --init-from first"), desk.train("b", "--steps 2 --init-from first"));
    let start = |out| desk.metrics(out)[0]["train_bits_per_byte"].as_f64().unwrap();
    assert!(start("a") < start("first") - 0.3, "the steps since the last snapshot count");
    let score = desk.run("eval --model first --data text.txt --json");
    assert!(score.says("has not finished").json()["bits_per_byte"].as_f64().unwrap() < start("first") - 0.3);
}
