//! This machine's threads and memory.
#![allow(unsafe_code)]

pub(crate) mod memory;
mod spin_pool;
mod thread_pool;

use std::fmt::Display;
use std::num::NonZeroUsize;

pub(crate) use self::spin_pool::SpinPool;
pub(crate) use self::thread_pool::ThreadPool;
use crate::error::{Error, OptionName, Result};

const MAX_THREADS: usize = 4096;

pub(crate) fn cores() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}

/// Some threads of this machine.
#[derive(Clone)]
pub(crate) struct Cpu {
    pub(crate) threads: NonZeroUsize,
}

impl Cpu {
    /// By default it has a thread for each core.
    pub(crate) fn new(threads: Option<NonZeroUsize>) -> Result<Self> {
        let threads = threads.unwrap_or_else(cores);
        if threads.get() > MAX_THREADS {
            return Err(Error::Usage(format!("threads is {threads}, but must be from 1 to {MAX_THREADS}")));
        }
        Ok(Self { threads })
    }

    pub(crate) fn name(&self) -> String {
        let plural = if self.threads.get() == 1 { "" } else { "s" };
        format!("CPU ({}, {} thread{plural})", self.instruction_set(), self.threads)
    }
}

fn cannot_start(threads: NonZeroUsize, cause: impl Display) -> Error {
    Error::Usage(format!("cannot start {threads} threads ({cause}); lower {}", OptionName("threads")))
}
