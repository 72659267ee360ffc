//! The CPU back end.

use std::num::NonZeroUsize;

use brood_es::State;

use crate::error::{Error, Result};
use crate::scalar::ScalarTrainer;
use crate::trainer::Trainer;

#[derive(Clone)]
pub(crate) struct Cpu;

impl Cpu {
    pub(crate) fn new(_threads: Option<NonZeroUsize>) -> Result<Self> {
        Ok(Self)
    }

    pub(crate) fn name(&self) -> String {
        "CPU (scalar)".into()
    }

    pub(crate) fn granule(&self) -> u32 {
        1
    }

    pub(crate) fn trainer(&self, state: &State) -> Result<Box<dyn Trainer>> {
        Ok(Box::new(ScalarTrainer::new(state)))
    }

    pub(crate) fn int8_limit(&self) -> Result<f64> {
        Err(Error::Usage("the scalar back end has no int8 instruction to measure".into()))
    }
}
