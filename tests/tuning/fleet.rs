//! A tuning run's coordinator and workers, each a process of its own.

use std::time::Duration;

use brood_proto::{Credentials, Server, Status};

use crate::harness::{Process, Sandbox, wait_until};
use crate::task::{STEPS, TASK, sandbox};

/// Its run is in `run`, and is held at step 1 to begin with.
pub struct Fleet {
    pub sandbox: Sandbox,
    /// A function of `rewards.py` that has a gate.
    reward: &'static str,
}

impl Fleet {
    pub fn new(reward: &'static str) -> Self {
        let sandbox = sandbox();
        sandbox.hold_at(1);
        Self { sandbox, reward }
    }

    pub fn coordinator(&self, flags: &str) -> Process {
        let reward = self.reward;
        self.sandbox
            .start(&format!("coordinator {TASK} --reward rewards.py:{reward} --steps {STEPS} --out run {flags}"))
    }

    pub fn worker(&self, name: &str) -> Process {
        let reward = self.reward;
        let command =
            format!("worker --coordinator run/address --reward rewards.py:{reward} --name {name} --threads 1");
        Process::start(self.sandbox.command(&command).env("WORKER", name))
    }

    #[track_caller]
    pub fn wait_for_status(&self, what: &str, wanted: impl Fn(&Status) -> bool) {
        let server = Server::File(self.sandbox.path("run/address"));
        wait_until(what, || {
            std::thread::sleep(Duration::from_millis(25));
            brood_proto::status(&server, &Credentials::default()).is_ok_and(|status| wanted(&status))
        });
    }

    /// Waits until a worker is at the run's step.
    #[track_caller]
    pub fn wait_for_worker(&self, name: &str) {
        let is_there = |health: &str| ["healthy", "overdue"].contains(&health);
        self.wait_for_status(name, |status| status.workers.iter().any(|it| it.name == name && is_there(&it.health)));
    }

    /// Lets the run end, and returns the coordinator's log and the hash, which a replay of the journal must give too.
    #[track_caller]
    pub fn finish(&self, coordinator: Process, workers: impl IntoIterator<Item = Process>) -> (String, String) {
        self.sandbox.open_gate();
        let log = coordinator.wait().exits(0).stderr.clone();
        for worker in workers {
            worker.wait().exits(0);
        }
        let hash = self.sandbox.export("--model run --out run/model");
        assert_eq!(hash, self.sandbox.weights_hash("run"));
        (log, hash)
    }
}
