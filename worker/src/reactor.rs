//! Drives the connection from the device's own thread, and from a second one only while the device is busy for long.
//!
//! A short step then crosses no thread between the socket and the device, and heartbeats still flow during a kernel
//! compile or a long shard. It rests on tokio's single-threaded runtime, whose tasks run on whichever thread is in
//! `block_on`.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;

/// The second thread steps in when the first has been away for one to two of these.
const WATCH_INTERVAL: Duration = Duration::from_millis(10);

struct Shared {
    runtime: Runtime,
    /// Counts the device thread's comings and goings, so it is odd while that thread is waiting.
    turns: AtomicU64,
    came_back: Notify,
}

pub(crate) struct Reactor(Arc<Shared>);

impl Reactor {
    pub fn new() -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let shared = Arc::new(Shared { runtime, turns: AtomicU64::new(0), came_back: Notify::new() });
        let weak = Arc::downgrade(&shared);
        std::thread::Builder::new().name("link".into()).spawn(move || {
            let mut seen = 0;
            while let Some(shared) = weak.upgrade() {
                shared.take_over(seen);
                seen = shared.turns.load(SeqCst);
                drop(shared);
                std::thread::sleep(WATCH_INTERVAL);
            }
        })?;
        Ok(Self(shared))
    }

    /// Runs the connection's tasks on this thread until `future` is done.
    pub fn wait<F: Future>(&self, future: F) -> F::Output {
        self.0.come_back();
        let output = self.0.runtime.block_on(future);
        self.0.turns.fetch_add(1, SeqCst);
        output
    }
}

impl Shared {
    fn come_back(&self) {
        self.turns.fetch_add(1, SeqCst);
        self.came_back.notify_waiters();
    }

    /// If the device thread has been away since turn `seen`, runs the tasks until it is back.
    fn take_over(&self, seen: u64) {
        let back = self.came_back.notified();
        if seen.is_multiple_of(2) && self.turns.load(SeqCst) == seen {
            self.runtime.block_on(back);
        }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.0.come_back();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_run_while_the_device_thread_is_away() {
        let reactor = Reactor::new().unwrap();
        for _ in 0..3 {
            let (ring, rung) = std::sync::mpsc::sync_channel(1);
            let alarm = async move {
                tokio::time::sleep(5 * WATCH_INTERVAL).await;
                ring.send(())
            };
            reactor.wait(async { drop(tokio::spawn(alarm)) });
            assert_eq!(rung.recv_timeout(Duration::from_secs(60)), Ok(()));
        }
    }
}
