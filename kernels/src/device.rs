//! Choosing a device, and what can be asked of one.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use brood_egg::State;

use crate::cpu::Cpu;
use crate::cuda::{self, Gpu};
use crate::decode::plan::Plan;
use crate::decode::{Capacity, Engine, Program};
use crate::error::{Error, Result};
use crate::group::{self, Group};
use crate::trainer::Trainer;

/// What `--device` asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// GPUs if the machine has any, even ones that then prove unusable, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// Any GPU, or the one of this number.
    Cuda(Option<usize>),
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(None)),
            _ => text.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(|n| Self::Cuda(Some(n))),
        }
        .ok_or_else(|| Error::Usage(format!("unknown device {text:?}; use auto, cpu, cuda or cuda:N")))
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(None) => f.write_str("cuda"),
            Self::Cuda(Some(ordinal)) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// How to use a device. None of this changes a result.
#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    /// CPU threads; by default one for each core.
    pub threads: Option<NonZeroUsize>,
    /// Compiled kernels are kept under this folder, if there is one.
    pub cache_dir: Option<PathBuf>,
}

/// The CPU, or one GPU.
#[derive(Clone)]
pub struct Device(Kind);

#[derive(Clone)]
enum Kind {
    Cpu(Cpu),
    Gpu(Gpu),
}

/// The GPUs that a choice stands for; none means the CPU.
fn ordinals(choice: DeviceChoice) -> Result<Vec<usize>> {
    let count = if choice == DeviceChoice::Cpu { 0 } else { cuda::count()? };
    match choice {
        DeviceChoice::Cuda(_) if count == 0 => {
            Err(Error::Usage(format!("--device {choice} needs an NVIDIA GPU, and none is visible; use --device cpu")))
        }
        DeviceChoice::Cuda(Some(ordinal)) if ordinal >= count => {
            Err(Error::Usage(format!("there is no GPU {choice}; the last visible one is cuda:{}", count - 1)))
        }
        DeviceChoice::Cuda(Some(ordinal)) => Ok(vec![ordinal]),
        _ => Ok((0..count).collect()),
    }
}

impl Device {
    /// The first device that fits the choice.
    pub fn open(choice: DeviceChoice, options: &DeviceOptions) -> Result<Self> {
        Self::numbered(ordinals(choice)?.first().copied(), options)
    }

    /// Every GPU that fits the choice, or else the CPU.
    pub fn open_all(choice: DeviceChoice, options: &DeviceOptions) -> Result<Vec<Self>> {
        match ordinals(choice)?.as_slice() {
            [] => Ok(vec![Self::numbered(None, options)?]),
            ordinals => ordinals.iter().map(|&ordinal| Self::numbered(Some(ordinal), options)).collect(),
        }
    }

    fn numbered(ordinal: Option<usize>, options: &DeviceOptions) -> Result<Self> {
        Ok(Self(match ordinal {
            None => Kind::Cpu(Cpu::new(options.threads)?),
            Some(ordinal) => Kind::Gpu(Gpu::open(ordinal, options.cache_dir.as_deref())?),
        }))
    }

    /// A name for people.
    pub fn name(&self) -> String {
        match &self.0 {
            Kind::Cpu(cpu) => cpu.name(),
            Kind::Gpu(gpu) => gpu.name(),
        }
    }

    /// Whether it is a GPU.
    pub fn is_gpu(&self) -> bool {
        matches!(self.0, Kind::Gpu(_))
    }

    /// The pairs that fill the device once. Smaller shards leave part of it idle.
    pub fn granule(&self) -> u32 {
        match &self.0 {
            Kind::Cpu(cpu) => cpu.granule(),
            Kind::Gpu(gpu) => gpu.granule(),
        }
    }

    /// Puts a state on the device. A GPU first compiles kernels for its shape, unless they are cached.
    pub fn trainer(&self, state: &State) -> Result<Box<dyn Trainer>> {
        match &self.0 {
            Kind::Cpu(cpu) => cpu.trainer(state),
            Kind::Gpu(gpu) => gpu.trainer(state),
        }
    }

    /// Puts a floating-point model on the device, to decode with.
    pub fn engine(&self, program: Program, capacity: Capacity) -> Result<Engine> {
        let plan = Plan::new(program, capacity)?;
        match &self.0 {
            Kind::Cpu(cpu) => cpu.engine(plan),
            Kind::Gpu(gpu) => gpu.engine(plan),
        }
    }

    /// Measures the most int8 operations that the device does in a second, at two to a multiply-add.
    pub fn int8_limit(&self) -> Result<f64> {
        match &self.0 {
            Kind::Cpu(cpu) => cpu.int8_limit(),
            Kind::Gpu(gpu) => gpu.int8_limit(),
        }
    }

    /// Measures its memory in bytes per second: a GPU by the bytes that a large copy reads and writes, and the CPU by
    /// those that its threads read.
    pub fn bandwidth(&self) -> Result<f64> {
        match &self.0 {
            Kind::Cpu(cpu) => cpu.bandwidth(),
            Kind::Gpu(gpu) => gpu.bandwidth(),
        }
    }

    /// A name for a new all-reduce group, which rank 0 makes and every rank joins with.
    pub fn group_id(&self) -> Result<Vec<u8>> {
        match &self.0 {
            Kind::Cpu(_) => Ok(group::new_id()),
            Kind::Gpu(gpu) => gpu.group_id(),
        }
    }

    /// Joins a group, waiting for its other ranks until `give_up` says so. GPUs join through NCCL, and CPUs only
    /// within one process.
    pub fn join_group(&self, id: &[u8], rank: u32, ranks: u32, give_up: &dyn Fn() -> bool) -> Result<Box<dyn Group>> {
        match &self.0 {
            Kind::Cpu(_) => group::join(id, ranks, give_up),
            Kind::Gpu(gpu) => gpu.join_group(id, rank, ranks, give_up),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choices_read_back_and_others_are_refused() {
        for text in ["auto", "cpu", "cuda", "cuda:3"] {
            assert_eq!(text.parse::<DeviceChoice>().unwrap().to_string(), text);
        }
        for text in ["", "gpu", "cuda:", "cuda:-1", "cuda:x"] {
            assert!(matches!(text.parse::<DeviceChoice>(), Err(Error::Usage(_))), "{text}");
        }
    }
}
