//! One short run, and the processes that a test starts for it.

use std::sync::LazyLock;

use brood_proto::{Credentials, Server, Status, WorkerStatus};

use crate::harness::{Exited, Process, Sandbox, wait_until};
use crate::proxy::Proxy;

pub const STEPS: u64 = 400;
pub const RUN: &str = "--data text.txt --hidden 32 --layers 1 --population 128 --seq-len 8 --steps 400 --out run";

/// What the undisturbed run, on one worker, ends on: its hash and each step's loss.
static UNDISTURBED: LazyLock<(String, Vec<String>)> = LazyLock::new(|| {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("train {RUN} --threads 1")).exits(0);
    result(&sandbox)
});

fn result(sandbox: &Sandbox) -> (String, Vec<String>) {
    let line =
        |line: &serde_json::Value| format!("{} {} {}", line["step"], line["train_bits_per_byte"], line["moved_up"]);
    (sandbox.weights_hash("run"), sandbox.metrics("run").iter().map(line).collect())
}

pub struct Fleet {
    pub sandbox: Sandbox,
    /// What workers dial unless told otherwise.
    pub proxy: Proxy,
}

impl Fleet {
    pub fn new() -> Self {
        let sandbox = Sandbox::new();
        Self { proxy: Proxy::new(sandbox.path("run/address")), sandbox }
    }

    pub fn coordinator(&self, flags: &str) -> Process {
        self.sandbox.start(&format!("coordinator {RUN} {flags}"))
    }

    pub fn worker(&self, name: &str) -> Process {
        self.worker_at(name, &self.proxy.address)
    }

    pub fn worker_at(&self, name: &str, server: &str) -> Process {
        self.sandbox.start(&format!("worker --coordinator {server} --name {name} --threads 1"))
    }

    pub fn address(&self) -> String {
        wait_until("the address", || self.sandbox.path("run/address").exists());
        Server::File(self.sandbox.path("run/address")).address().unwrap()
    }

    /// Waits until the run has taken this many steps more.
    #[track_caller]
    pub fn wait_for_steps(&self, more: u64) {
        let goal = self.sandbox.steps("run") + more;
        assert!(goal < STEPS, "the run went too fast for the test");
        wait_until("more steps", || self.sandbox.steps("run") >= goal);
    }

    pub fn status(&self) -> Status {
        brood_proto::status(&Server::Address(self.address()), &Credentials::default()).unwrap()
    }

    /// Waits until the status shows a worker as `wanted`.
    #[track_caller]
    pub fn wait_for_worker(&self, name: &str, wanted: impl Fn(&WorkerStatus) -> bool) {
        wait_until(name, || {
            std::thread::sleep(std::time::Duration::from_millis(25));
            self.status().workers.iter().any(|worker| worker.name == name && wanted(worker))
        });
    }

    /// Lets the run finish, and checks that it and the workers end as in an undisturbed one.
    #[track_caller]
    pub fn finish(&self, coordinator: Process, workers: impl IntoIterator<Item = Process>) -> Exited {
        self.proxy.speed_up();
        let ended = coordinator.wait();
        ended.exits(0);
        for worker in workers {
            worker.wait().exits(0);
        }
        assert!(result(&self.sandbox) == *UNDISTURBED, "the run differs from the undisturbed one:\n{}", ended.stderr);
        ended
    }

    /// Finishes the run with `brood train`.
    #[track_caller]
    pub fn resume(&self) -> Exited {
        self.finish(self.sandbox.start(&format!("train {RUN} --threads 1")), [])
    }
}
