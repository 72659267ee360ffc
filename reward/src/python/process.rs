//! One process of the user's Python that runs the host script, and is sure to end.
//!
//! It runs in a process group of its own, so Ctrl-C in a terminal reaches brood alone. The group's leader is a shell, the
//! *guard*, that waits on a pipe from brood and then kills the group. The kernel closes that pipe however brood ends, so
//! this also holds after a SIGKILL, for a reward that is stuck in C, and for the processes that a reward started.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::channel::{Channel, Exchange, Host, NoReply};
use crate::call::Wait;
use crate::error::{Error, Fault, Result};
use crate::pool::POLL;

const HOST_SCRIPT: &str = include_str!("host.py");
/// The script travels in a variable, to keep it out of `ps`. `-c` puts the working folder first on the path, where a
/// user's `json.py` would stand in for the script's own imports.
const BOOTSTRAP: &str = "import os, sys; sys.path = [path for path in sys.path if path]; \
                         exec(compile(os.environ.pop('BROOD_REWARD_HOST'), '<brood>', 'exec'))";
const GUARD_SCRIPT: &str = "trap '' HUP INT TERM; read line; kill -s KILL 0";
/// Unless the user has set them. With the first, every process iterates a set of strings in the same order. With the
/// second, the processes do not each start a thread for every core.
const DEFAULT_VARIABLES: [(&str, &str); 2] = [("PYTHONHASHSEED", "0"), ("OMP_NUM_THREADS", "1")];
/// How long a process has to write its traceback, or to run its `atexit` and flush its files.
const EXIT_GRACE: Duration = Duration::from_secs(1);
const MAX_TRACEBACK_BYTES: usize = 8 << 10;

pub(super) struct Process {
    child: Child,
    /// Its standard input is the pipe.
    guard: Child,
    /// The child's standard input.
    channel: Channel,
    /// The child's first standard output, where it writes its stack when it crashes or is told to.
    stack_dump: File,
    /// It has replied to the last request.
    is_idle: bool,
}

impl Process {
    pub(super) fn spawn(python: &Path) -> Result<Self> {
        let (socket, childs_socket) = UnixStream::pair().map_err(Error::system)?;
        let channel = Channel::new(socket).map_err(Error::system)?;
        let stack_dump = tempfile::tempfile().map_err(|cause| Error::system(format!("no temporary file: {cause}")))?;
        let childs_stack_dump = stack_dump.try_clone().map_err(Error::system)?;
        let mut guard = Command::new("/bin/sh")
            .args(["-c", GUARD_SCRIPT])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map_err(|cause| Error::system(format!("/bin/sh: {cause}")))?;
        let spawned = Command::new(python)
            .args(["-c", BOOTSTRAP])
            .env("BROOD_REWARD_HOST", HOST_SCRIPT)
            .envs(DEFAULT_VARIABLES.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()))
            .stdin(OwnedFd::from(childs_socket))
            .stdout(childs_stack_dump)
            .process_group(guard.id() as i32)
            .spawn();
        match spawned {
            Ok(child) => Ok(Self { child, guard, channel, stack_dump, is_idle: false }),
            Err(cause) => {
                // Waiting closes the pipe first.
                let _ = guard.wait();
                let advice = "activate the environment that the reward needs, or pass --python with its interpreter";
                Err(Error::Usage(format!("cannot start {}: {cause}; {advice}", python.display())))
            }
        }
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    fn await_exit(&mut self) -> Option<ExitStatus> {
        let start = Instant::now();
        while !self.has_ended() && start.elapsed() < EXIT_GRACE {
            std::thread::sleep(POLL);
        }
        self.exit_status()
    }

    /// What was dumped from `offset` on, without the host script's own frames.
    fn traceback(&self, offset: u64) -> String {
        let mut dump = vec![0; MAX_TRACEBACK_BYTES];
        let len = self.stack_dump.read_at(&mut dump, offset).unwrap_or(0);
        let dump = String::from_utf8_lossy(&dump[..len]);
        let is_noise = |line: &str| line.contains("File \"<brood>\"") || line.contains("File \"<string>\", line 1 ");
        dump.lines().filter(|line| !is_noise(line)).collect::<Vec<_>>().join("\n")
    }
}

impl Host for Process {
    fn has_ended(&mut self) -> bool {
        self.exit_status().is_some()
    }

    fn request(
        &mut self,
        line: &[u8],
        timeout: Duration,
        wait: &mut dyn FnMut() -> Wait,
    ) -> std::result::Result<Vec<u8>, NoReply> {
        self.is_idle = false;
        let start = Instant::now();
        let old_dump_len = self.stack_dump.metadata().map_or(0, |metadata| metadata.len());
        let mut exchange = Exchange::new(line);
        loop {
            let is_connected = self.channel.advance(&mut exchange);
            if let Some(reply) = exchange.take_reply() {
                self.is_idle = true;
                return Ok(reply);
            }
            // A child that the reward forked may keep the socket open.
            if !is_connected || self.has_ended() {
                let status =
                    self.await_exit().map_or("it closed its pipe to brood".into(), |status| status.to_string());
                return Err(NoReply::Fault(Fault::Died { status, traceback: self.traceback(old_dump_len) }));
            }
            if start.elapsed() >= timeout {
                // The script writes its stack on this signal, and then dies of it.
                let _ = kill_process(Pid::from_child(&self.child), Signal::USR2);
                self.await_exit();
                return Err(NoReply::Fault(Fault::TimedOut {
                    after: timeout,
                    traceback: self.traceback(old_dump_len),
                }));
            }
            if wait() == Wait::GiveUp {
                return Err(NoReply::GaveUp);
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_idle && self.channel.close().is_ok() {
            self.await_exit();
        }
        // The child may have left the group, or the guard may have been killed.
        let _ = self.child.kill();
        let _ = self.guard.wait();
        let _ = self.child.wait();
    }
}
