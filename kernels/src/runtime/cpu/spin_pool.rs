//! Threads that stay awake between operations.
//!
//! One token is hundreds of operations of a few microseconds each, which is less than it takes to wake a thread. The
//! caller works too, and waits only for jobs that have begun, so a helper that has lost its core holds up little.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, RwLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::cannot_start;
use crate::error::Result;

/// A thread that has waited this long offers its core to others.
const SPIN: Duration = Duration::from_micros(30);
/// A helper that has waited this long sleeps. It outlasts the gap between two tokens.
const WAKE: Duration = Duration::from_millis(1);

type Work<'a> = &'a (dyn Fn() + Sync);

pub(crate) struct SpinPool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    /// A helper holds the lock for as long as it uses the work.
    work: RwLock<Option<Work<'static>>>,
    call: Call,
    has_panicked: AtomicBool,
}

/// Counts the calls in its high half, and has the number of helpers wanted in its low half. Helpers spin on it, so it
/// has cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Call(AtomicU64);

impl Call {
    const DISMISSED: u32 = u32::MAX;
}

impl SpinPool {
    pub(crate) fn new(threads: NonZeroUsize) -> Result<Self> {
        let mut pool = Self { shared: Arc::default(), helpers: Vec::new() };
        for number in 1..threads.get() as u32 {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name(format!("brood-decode-{number}"));
            pool.helpers
                .push(builder.spawn(move || shared.help(number)).map_err(|error| cannot_start(threads, error))?);
        }
        Ok(pool)
    }

    pub(crate) fn len(&self) -> usize {
        1 + self.helpers.len()
    }

    /// Does all `jobs`, which are begun in their order. A job must not call this.
    pub(crate) fn each<J: Send>(&self, jobs: Vec<J>, job: &(dyn Fn(J) + Sync)) {
        let helpers = self.helpers.len().min(jobs.len().saturating_sub(1));
        if helpers == 0 {
            return jobs.into_iter().for_each(job);
        }
        let jobs: Vec<_> = jobs.into_iter().map(|job| Mutex::new(Some(job))).collect();
        let next = AtomicUsize::new(0);
        self.together(helpers, &|| {
            while let Some(taken) = jobs.get(next.fetch_add(1, Ordering::Relaxed)) {
                if let Some(own) = taken.lock().ok().and_then(|mut taken| taken.take()) {
                    job(own);
                }
            }
        });
    }

    fn together(&self, helpers: usize, work: Work<'_>) {
        // SAFETY: the work is withdrawn before this returns or unwinds, and that waits for every helper that uses it.
        self.shared.offer(Some(unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) }));
        self.call(helpers as u32);
        self.shared.attempt(work);
        self.shared.offer(None);
        assert!(!self.shared.has_panicked.swap(false, Ordering::Relaxed), "a decoding thread panicked");
    }

    fn call(&self, helpers: u32) {
        let Call(call) = &self.shared.call;
        call.store(
            (call.load(Ordering::Relaxed) | u64::from(u32::MAX)).wrapping_add(1) | u64::from(helpers),
            Ordering::Release,
        );
        self.helpers.iter().take(helpers as usize).for_each(|helper| helper.thread().unpark());
    }
}

impl Drop for SpinPool {
    fn drop(&mut self) {
        self.call(Call::DISMISSED);
        self.helpers.drain(..).for_each(|helper| _ = helper.join());
    }
}

impl Shared {
    fn offer(&self, work: Option<Work<'static>>) {
        *wait(thread::yield_now, || self.work.try_write().ok()) = work;
    }

    fn attempt(&self, work: Work<'_>) {
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.has_panicked.store(true, Ordering::Relaxed);
        }
    }

    fn help(&self, number: u32) {
        let mut answered = 0;
        loop {
            let is_new = |&call: &u64| call != answered && call as u32 >= number;
            answered = wait(thread::park, || Some(self.call.0.load(Ordering::Acquire)).filter(is_new));
            if answered as u32 == Call::DISMISSED {
                return;
            }
            // While the caller has the lock, this call is over.
            if let Ok(Some(work)) = self.work.try_read().as_deref() {
                self.attempt(work);
            }
        }
    }
}

/// Tries until there is a result. After [`WAKE`], it calls `rest` between tries.
fn wait<T>(rest: fn(), mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut start = None;
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < SPIN => std::hint::spin_loop(),
            waited if waited < WAKE => thread::yield_now(),
            _ => rest(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn pool() -> SpinPool {
        SpinPool::new(4.try_into().unwrap()).unwrap()
    }

    #[test]
    fn every_job_is_done_once_before_the_call_returns() {
        let (pool, mut counts) = (pool(), [0; 9]);
        for call in 0..2000 {
            pool.each(counts[..call % 10].iter_mut().collect(), &|count| *count += 1);
        }
        assert_eq!(counts, [1800, 1600, 1400, 1200, 1000, 800, 600, 400, 200]);
    }

    /// The barrier makes each thread take one job, so every helper has to wake, and to outlive its panic.
    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let (pool, barrier) = (pool(), Barrier::new(4));
        let meet = |fails: bool| {
            barrier.wait();
            if fails && thread::current().name().is_some_and(|name| name.starts_with("brood-decode")) {
                std::panic::resume_unwind(Box::new(()));
            }
        };
        assert!(catch_unwind(AssertUnwindSafe(|| pool.each(vec![true; 4], &meet))).is_err());
        thread::sleep(10 * WAKE);
        pool.each(vec![false; 4], &meet);
    }
}
