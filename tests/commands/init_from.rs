//! Training on from a model.

use crate::harness::{QUICK, Sandbox, wait_until};

#[test]
fn a_run_takes_the_shape_and_weights_of_its_source() {
    let sandbox = Sandbox::new();
    sandbox.train("first", "--steps 200 --recipe 1");
    let loss = |out: &str, step: usize| sandbox.metrics(out)[step]["train_bits_per_byte"].as_f64().unwrap();
    for (out, source) in [("folder", "first"), ("file", "first/model.safetensors")] {
        let flags = "--data text.txt --population 256 --seq-len 16 --steps 20 --json";
        let summary = sandbox.run(&format!("train {flags} --out {out} --init-from {source}")).json();
        assert_eq!([&summary["settings"]["layers"], &summary["settings"]["hidden"]], [1, 32]);
        assert_eq!(summary["settings"]["recipe"], 2, "the recipe is the new run's own");
        assert!(summary["settings"].get("prior").is_none(), "a trained head is kept");
        assert!(loss(out, 0) < loss("first", 199) + 0.3 && loss(out, 0) < loss("first", 0) - 1.0);
    }
    assert_ne!(sandbox.weights_hash("folder"), sandbox.weights_hash("file"), "only the folder has master weights");
    sandbox.run(&format!("train {QUICK} --out wide --hidden 64 --init-from first")).exits(2).says("leave out --hidden");
    sandbox.run(&format!("train {QUICK} --out none --init-from absent")).exits(2).says("absent");
}

#[test]
fn a_run_resumes_without_its_source() {
    let sandbox = Sandbox::new();
    sandbox.train("first", "--steps 5");
    let flags = "--steps 200 --init-from first";
    let expected = sandbox.train("undisturbed", flags);

    // The worker is frozen, so that the run cannot end before it is killed.
    let coordinator = sandbox.start(&format!("coordinator {QUICK} --out run {flags}"));
    let mut worker = sandbox.start("worker --coordinator run/address");
    wait_until("a step", || sandbox.steps("run") > 0);
    worker.signal("STOP");
    drop((coordinator, worker));
    std::fs::remove_dir_all(sandbox.path("first")).unwrap();
    assert_eq!(sandbox.train("run", flags), expected);
}

#[test]
fn a_stopped_run_gives_the_same_start_each_time() {
    let sandbox = Sandbox::new();
    let mut first = sandbox.start(&format!("train {QUICK} --out first --steps 1e6 --recipe 1"));
    wait_until("some steps", || sandbox.steps("first") >= 100);
    first.signal("INT");
    first.wait().exits(130);
    assert_eq!(sandbox.train("a", "--steps 2 --init-from first"), sandbox.train("b", "--steps 2 --init-from first"));
    let start = |out| sandbox.metrics(out)[0]["train_bits_per_byte"].as_f64().unwrap();
    assert!(start("a") < start("first") - 0.3, "the steps since the last snapshot count");
    let score = sandbox.run("eval --model first --data text.txt --json");
    assert!(score.says("has not finished").json()["bits_per_byte"].as_f64().unwrap() < start("first") - 0.3);
}

#[test]
fn a_pretrained_model_is_pointed_to_tune() {
    let sandbox = Sandbox::new();
    crate::tiny::write(&sandbox.path("llama"), &crate::tiny::byte_level());
    for source in ["llama", "owner/name"] {
        let refused = sandbox.run(&format!("train {QUICK} --out run --init-from {source}"));
        refused.exits(2).says(&format!("use brood tune --model {source}"));
    }
    assert!(!sandbox.path("run").exists());
}
