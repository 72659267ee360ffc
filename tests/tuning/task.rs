//! The model, the prompts and the rewards that every test tunes with. The tests of `deploy/` use a part of this too.
#![allow(dead_code)]

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::harness::{Sandbox, wait_until};
use crate::tiny;

/// All but the reward, the budget and the run folder. By default the clock would decide which steps are scored.
pub const TASK: &str = "--model base --data train.jsonl --valid valid.jsonl --max-tokens 6 --eval-every 1000";
pub const STEPS: u64 = 12;

/// The hash that `--reward rewards.py:low --steps 12` ends on with one worker and no fault.
pub static CALM: LazyLock<String> = LazyLock::new(|| sandbox().tune("run", "--threads 1"));

pub fn record(number: u32) -> Value {
    let prompt = json!([{ "role": "user", "content": format!("Count to {}", number * 37 % 1000) }]);
    json!({ "prompt": prompt, "limit": 128, "number": number })
}

pub fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

pub fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    tiny::write(&sandbox.path("base"), &tiny::byte_level());
    sandbox.write("train.jsonl", lines((0..60).map(record)));
    sandbox.write("valid.jsonl", lines((60..80).map(record)));
    sandbox.write("rewards.py", include_str!("rewards.py"));
    sandbox
}

impl Sandbox {
    /// Tunes on `low` for [`STEPS`] steps, with more `flags`, and returns the `weights_hash`.
    #[track_caller]
    pub fn tune(&self, out: &str, flags: &str) -> String {
        self.run(&format!("tune {TASK} --reward rewards.py:low --steps {STEPS} --out {out} {flags}")).exits(0);
        self.weights_hash(out)
    }

    /// `eval --reward` on the held-out prompts.
    #[track_caller]
    pub fn reward_of(&self, model: &str) -> f64 {
        let eval = format!("eval --model {model} --data valid.jsonl --reward rewards.py:low --max-tokens 6 --json");
        self.run(&eval).json()["reward"].as_f64().unwrap()
    }

    /// The hash that `brood export` gives with these `flags`.
    #[track_caller]
    pub fn export(&self, flags: &str) -> String {
        self.run(&format!("export {flags} --json")).json()["weights_hash"].as_str().unwrap().into()
    }

    /// The hash of a checkpoint's tensors, which is that of a run from it with no steps.
    #[track_caller]
    pub fn hash_of(&self, model: &str) -> String {
        let _ = std::fs::remove_dir_all(self.path("no-steps"));
        self.tune("no-steps", &format!("--model {model} --steps 0"))
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        self.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// The reward `gated` lets a test hold a run at a step, so that nothing depends on how fast the machine is.
impl Sandbox {
    /// Once so many steps are done, the reward waits on every worker.
    pub fn hold_at(&self, step: u64) {
        self.write("gate.new", step.to_string());
        std::fs::rename(self.path("gate.new"), self.path("gate")).unwrap();
    }

    pub fn open_gate(&self) {
        std::fs::remove_file(self.path("gate")).unwrap();
    }

    /// Lets the run in `run` go on until it has taken so many steps.
    #[track_caller]
    pub fn advance_to(&self, step: u64) {
        self.hold_at(step);
        wait_until("the step", || self.steps("run") == step);
    }

    /// The step of each call that a worker's reward has had.
    pub fn calls(&self, worker: &str) -> Vec<u64> {
        self.read(&format!("calls-{worker}")).lines().map(|step| step.parse().unwrap()).collect()
    }

    /// Leaves a run of [`STEPS`] steps in `run`, stopped after `step`.
    pub fn stop_at(&self, step: u64) {
        self.hold_at(step);
        let mut run = self.start(&format!("tune {TASK} --reward rewards.py:gated --steps {STEPS} --out run"));
        self.advance_to(step);
        run.signal("TERM");
        run.wait().exits(143);
        self.open_gate();
    }
}
