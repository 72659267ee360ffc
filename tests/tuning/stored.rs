//! A tuning run that a release stored opens, whole, in every later one. If a test here fails, change the code: never the
//! files in `stored/` or these hashes. A new format or recipe adds a folder.
//!
//! `steps` was stopped after 5 of its 12 steps. `minutes` ran in int8 to the end of a time budget, so each entry of its
//! journal has the steps that its learning rate went by. Only `directed` has directions and a checksum. All have
//! lost the files that they can do without.

use std::fs;
use std::path::Path;

use crate::harness::Sandbox;
use crate::task::sandbox;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tuning/stored/recipe-1");
const FLAGS: &str = "--model base --data train.jsonl --valid valid.jsonl --max-tokens 6 --reward rewards.py:low";

const AFTER_5_STEPS: &str = "11f259a3a5cf4349c58d911ca6f5934aba939b3ff018244882c83c840bb51db1";
const AFTER_THE_MINUTES: &str = "d54e3833157c3f4d72a0868a81f4b1be2bfc43c3820e970bfba54bdf514cdf6a";
const WITH_DIRECTIONS: &str = "30579796de0c45cab4ad85346755f713386f7577b0595ba01d0ab626ded295c6";

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy(&entry.path(), &target);
        } else {
            fs::copy(entry.path(), target).unwrap();
        }
    }
}

fn stored() -> Sandbox {
    let sandbox = Sandbox::new();
    copy(Path::new(STORED), &sandbox.path(""));
    sandbox.write("rewards.py", include_str!("rewards.py"));
    sandbox
}

#[test]
fn journals_replay_to_the_weights_that_they_did() {
    let sandbox = stored();
    assert_eq!(sandbox.export("--model steps --base base --out a"), AFTER_5_STEPS);
    assert_eq!(sandbox.export("--model minutes --base base --out b"), AFTER_THE_MINUTES);
    assert_eq!(sandbox.export("--model directed --base base --out c"), WITH_DIRECTIONS);
}

/// Its later steps are not pinned, since rollouts may differ between processors.
#[test]
fn a_stopped_run_resumes_and_a_finished_one_gives_its_summary() {
    let sandbox = stored();
    let before = sandbox.metrics("steps");
    sandbox.run(&format!("tune {FLAGS} --steps 12 --out steps")).exits(0).says("resuming after step 5");
    assert_eq!((before.len(), sandbox.steps("steps")), (5, 12));
    assert_eq!(sandbox.metrics("steps")[..5], before);
    assert_eq!(sandbox.export("--model steps --step 5 --out a"), AFTER_5_STEPS);

    sandbox.export("--model minutes --base base --out minutes/model");
    let summary = sandbox.run(&format!("tune {FLAGS} --minutes 0.002 --dtype int8 --out minutes --json")).json();
    assert_eq!(summary, sandbox.summary("minutes"));
}

#[test]
#[ignore = "it only makes a new folder for stored/, under target/tmp"]
fn store_runs() {
    let sandbox = sandbox();
    sandbox.stop_at(5);
    fs::rename(sandbox.path("run"), sandbox.path("steps")).unwrap();
    sandbox.run(&format!("tune {FLAGS} --minutes 0.002 --dtype int8 --out minutes")).exits(0);
    let out = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stored");
    copy(&sandbox.path("base"), &out.join("base"));
    let of_runs = ["steps", "minutes"]
        .into_iter()
        .flat_map(|run| ["run.json", "journal-00000000", "metrics.jsonl"].map(|file| format!("{run}/{file}")));
    for name in of_runs.chain(["minutes/summary.json", "train.jsonl", "valid.jsonl"].map(String::from)) {
        fs::create_dir_all(out.join(&name).parent().unwrap()).unwrap();
        fs::copy(sandbox.path(&name), out.join(&name)).unwrap();
        if name.ends_with(".json") {
            let moved = sandbox.read(&name).replace(sandbox.path("base").to_str().unwrap(), "/models/base");
            fs::write(out.join(&name), moved).unwrap();
        }
    }
}
