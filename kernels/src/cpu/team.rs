//! Shares jobs among threads that last as long as their trainer.

use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};

/// The calling thread and its helpers. Each takes the next job when it is free, so cores may differ in speed.
pub struct Team {
    helpers: Option<ThreadPool>,
}

impl Team {
    pub fn new(threads: NonZeroUsize) -> Result<Self> {
        let pool =
            ThreadPoolBuilder::new().num_threads(threads.get() - 1).thread_name(|index| format!("brood-cpu-{index}"));
        let helpers = (threads.get() > 1).then(|| pool.build()).transpose();
        let refused = |error| Error::Usage(format!("cannot start {threads} threads ({error}); lower --threads"));
        Ok(Self { helpers: helpers.map_err(refused)? })
    }

    pub fn len(&self) -> usize {
        1 + self.helpers.as_ref().map_or(0, ThreadPool::current_num_threads)
    }

    pub fn for_each<J: Send>(&self, jobs: Vec<J>, work: &(dyn Fn(J) + Sync)) {
        self.share(&mut vec![(); self.len()], jobs.into_iter(), &|(), job| work(job));
    }

    /// Does all `jobs`. Each thread that takes part has one of `rooms`, of which there must be [`Self::len`].
    pub fn share<R: Send, J>(
        &self,
        rooms: &mut [R],
        jobs: impl ExactSizeIterator<Item = J> + Send,
        work: &(dyn Fn(&mut R, J) + Sync),
    ) {
        let threads = rooms.len().min(jobs.len());
        let (rooms, jobs) = (Mutex::new(rooms.iter_mut()), Mutex::new(jobs));
        self.together(threads, &|| {
            let Some(room) = next(&rooms) else { return };
            while let Some(job) = next(&jobs) {
                work(room, job);
            }
        });
    }

    fn together(&self, threads: usize, work: &(dyn Fn() + Sync)) {
        let Some(pool) = &self.helpers else { return work() };
        pool.in_place_scope(|scope| {
            (1..threads).for_each(|_| scope.spawn(|_| work()));
            work();
        });
    }
}

fn next<T>(queue: &Mutex<impl Iterator<Item = T>>) -> Option<T> {
    queue.lock().unwrap_or_else(PoisonError::into_inner).next()
}
