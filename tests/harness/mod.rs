//! Runs the real `brood` binary in a scratch folder. Each test binary includes this with `#[path]`, and uses a part.
#![allow(dead_code)]

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

pub const BROOD: &str = env!("CARGO_BIN_EXE_brood");
/// A model and a population whose steps take a few milliseconds, on the text that every [`Sandbox`] has.
pub const QUICK: &str = "--data text.txt --hidden 32 --layers 1 --population 256 --seq-len 16";
/// Long enough for a loaded machine. Only a test that is about to fail waits this long.
const TIMEOUT: Duration = Duration::from_secs(120);

/// A scratch folder with `text.txt` in it. Commands run there, on the CPU, with their own cache and loopback port.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(tempfile::tempdir().unwrap());
        sandbox.write("text.txt", prose(60_000));
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    /// `brood` with `arguments`, which are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        self.command_as(Path::new(BROOD), arguments)
    }

    pub fn command_as(&self, program: &Path, arguments: &str) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"BROOD_")) {
            command.env_remove(name);
        }
        command.env_remove("RUST_LOG");
        command.envs([("BROOD_DEVICE", "cpu"), ("BROOD_LISTEN", "127.0.0.1:0"), ("BROOD_CACHE_DIR", "cache")]);
        command.envs([("HF_HUB_OFFLINE", "1"), ("HF_HUB_CACHE", "hub"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]);
        command.args(arguments.split_whitespace()).current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    pub fn start(&self, arguments: &str) -> Process {
        Process::start(&mut self.command(arguments))
    }

    pub fn run(&self, arguments: &str) -> Exited {
        self.start(arguments).wait()
    }

    /// Trains a [`QUICK`] run in `out` to its end, with more `flags`, and returns its `weights_hash`.
    #[track_caller]
    pub fn train(&self, out: &str, flags: &str) -> String {
        self.run(&format!("train {QUICK} --out {out} {flags}")).exits(0);
        self.weights_hash(out)
    }

    pub fn summary(&self, out: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(out).join("summary.json")).unwrap()).unwrap()
    }

    pub fn weights_hash(&self, out: &str) -> String {
        self.summary(out)["weights_hash"].as_str().unwrap().to_owned()
    }

    /// The whole lines of a run's `metrics.jsonl` so far.
    pub fn metrics(&self, out: &str) -> Vec<Value> {
        self.metrics_lines(out).iter().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The steps that a run has written metrics for.
    pub fn steps(&self, out: &str) -> u64 {
        self.metrics_lines(out).len() as u64
    }

    fn metrics_lines(&self, out: &str) -> Vec<String> {
        let text = fs::read_to_string(self.path(out).join("metrics.jsonl")).unwrap_or_default();
        text.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(String::from).collect()
    }
}

/// A running command. It is killed when dropped, and a failing test prints its log.
pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let writer = |file: &NamedTempFile| File::options().append(true).open(file).unwrap();
        Self { child: command.stdout(writer(&stdout)).stderr(writer(&stderr)).spawn().unwrap(), stdout, stderr }
    }

    /// Sends a signal such as `KILL` or `STOP`, unless the process has ended.
    pub fn signal(&mut self, name: &str) {
        if !self.has_ended() {
            let kill = format!("kill -s {name} {}", self.child.id());
            assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        }
    }

    /// Sends `STOP`, and on Linux waits for it to act: until then, the process's threads run on.
    pub fn freeze(&mut self) {
        self.signal("STOP");
        let stat = format!("/proc/{}/stat", self.id());
        wait_until("the stop", || fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") T ")));
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Its standard output so far.
    pub fn output(&self) -> String {
        read(&self.stdout)
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        read(&self.stderr)
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        wait_until(text, || self.has_ended() || self.log().contains(text));
        assert!(self.log().contains(text), "it ended without saying {text:?}");
    }

    #[track_caller]
    pub fn wait(mut self) -> Exited {
        wait_until("the process to end", || self.has_ended());
        let status = self.child.wait().unwrap();
        let status = status.code().unwrap_or_else(|| -status.signal().unwrap());
        Exited { status, stdout: read(&self.stdout), stderr: self.log() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            eprintln!("--- the log of process {} ---\n{}", self.child.id(), self.log());
        }
    }
}

fn read(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}

#[derive(Debug)]
pub struct Exited {
    /// The exit status, or minus the signal that killed the process.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Exited {
    #[track_caller]
    pub fn exits(&self, status: i32) -> &Self {
        assert_eq!(self.status, status, "its log:\n{}", self.stderr);
        self
    }

    /// Checks that standard error has `text`.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "no {text:?} in:\n{}", self.stderr);
        self
    }

    /// All of standard output, as one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.exits(0).stdout).unwrap()
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut happened: impl FnMut() -> bool) {
    let started = Instant::now();
    while !happened() {
        assert!(started.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// `len` bytes of words in an order that never repeats, the same every time. The stored runs train on it.
pub fn prose(len: usize) -> String {
    const WORDS: &str = "the the a of and bird egg nest sings flies over under green small river morning.\n";
    let words: Vec<&str> = WORDS.split_inclusive(' ').collect();
    let mut state = 1u64;
    let next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        words[(state >> 33) as usize % words.len()]
    };
    std::iter::repeat_with(next).flat_map(str::chars).take(len).collect()
}
