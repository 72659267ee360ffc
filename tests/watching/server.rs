//! A `brood` that listens, and what can be fetched from it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::Value;

use crate::harness::{Process, QUICK, Sandbox, wait_until};

/// A name that breaks out of markup and of a Prometheus label.
pub const ODD_NAME: &str = r#"<img/src=x/onerror=alert(1)>"}\"#;

/// A run in `run` that only a signal ends, and that drops no worker for being slow.
pub fn endless(command: &str) -> String {
    format!("{command} {QUICK} --out run --steps 50000000 --worker-timeout 600")
}

/// Waits until that run has taken `more` steps than it has now.
pub fn wait_for_steps(sandbox: &Sandbox, more: u64) {
    let goal = sandbox.steps("run") + more;
    wait_until("more steps", || sandbox.steps("run") >= goal);
}

pub fn start_worker(sandbox: &Sandbox, name: &str) -> Process {
    sandbox.start(&format!("worker --coordinator run/address --threads 1 --name {name}"))
}

pub struct Server {
    pub process: Process,
    pub address: String,
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let mut process = Process::start(command);
        let mut port = None;
        wait_until("the address", || {
            let (ended, log) = (process.has_ended(), process.log());
            let rest = log.split_once("127.0.0.1:").map(|(_, rest)| rest);
            port = rest.and_then(|rest| Some(rest[..rest.find(|c: char| !c.is_ascii_digit())?].to_owned()));
            ended || port.is_some()
        });
        Self { process, address: format!("127.0.0.1:{}", port.expect("it ended without listening")) }
    }

    /// The status and the body of a GET with these header lines.
    pub fn fetch(&self, path: &str, headers: &[&str]) -> (u16, String) {
        let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
        let (mut socket, mut answer) = (TcpStream::connect(&self.address).unwrap(), String::new());
        write!(socket, "GET {path} HTTP/1.0\r\nhost: {}\r\n{headers}\r\n", self.address).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    #[track_caller]
    pub fn json(&self, path: &str) -> Value {
        let (status, body) = self.fetch(path, &[]);
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }

    /// The runs of the dashboard's state, once their files are read.
    pub fn runs(&self) -> Vec<Value> {
        let mut runs = Vec::new();
        wait_until("the runs to be read", || {
            runs = self.json("/dashboard/state")["runs"].as_array().unwrap().clone();
            runs.iter().all(|run| run["read"] == 1.0)
        });
        runs
    }

    /// Stops it as a scheduler would, and returns its log.
    pub fn stop(mut self) -> String {
        self.process.signal("TERM");
        self.process.wait().exits(143).stderr.clone()
    }
}
