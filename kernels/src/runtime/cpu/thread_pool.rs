//! Shares jobs among threads that last as long as their owner, and sleep between calls.

use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};

use rayon_core::ThreadPoolBuilder;

use super::cannot_start;
use crate::error::Result;

/// The calling thread and its helpers. Each takes the next job when it is free, so cores may differ in speed.
pub struct ThreadPool {
    helpers: Option<rayon_core::ThreadPool>,
}

impl ThreadPool {
    pub fn new(threads: NonZeroUsize) -> Result<Self> {
        let pool =
            ThreadPoolBuilder::new().num_threads(threads.get() - 1).thread_name(|index| format!("brood-cpu-{index}"));
        let helpers = (threads.get() > 1).then(|| pool.build()).transpose();
        Ok(Self { helpers: helpers.map_err(|error| cannot_start(threads, error))? })
    }

    pub fn len(&self) -> usize {
        1 + self.helpers.as_ref().map_or(0, rayon_core::ThreadPool::current_num_threads)
    }

    pub fn for_each<J: Send>(&self, jobs: Vec<J>, work: &(dyn Fn(J) + Sync)) {
        self.share(&mut vec![(); self.len()], jobs.into_iter(), &|(), job| work(job));
    }

    /// Does all `jobs`. Each thread that takes part has one of `scratches`, of which there must be [`Self::len`].
    pub fn share<R: Send, J>(
        &self,
        scratches: &mut [R],
        jobs: impl ExactSizeIterator<Item = J> + Send,
        work: &(dyn Fn(&mut R, J) + Sync),
    ) {
        let threads = scratches.len().min(jobs.len());
        let (scratches, jobs) = (Mutex::new(scratches.iter_mut()), Mutex::new(jobs));
        self.together(threads, &|| {
            let Some(scratch) = next(&scratches) else { return };
            while let Some(job) = next(&jobs) {
                work(scratch, job);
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
