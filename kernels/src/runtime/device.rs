//! Choosing a device, and what can be asked of one.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use super::all_reduce::{self, Group};
use super::cpu::Cpu;
use super::cuda::{self, Gpu};
use crate::error::{Error, OptionName, Result};

/// The device that a user asks for.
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
        if let Some(Ok(ordinal)) = text.strip_prefix("cuda:").map(str::parse) {
            return Ok(Self::Cuda(Some(ordinal)));
        }
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(None)),
            _ => Err(Error::Usage(format!("unknown device {text:?}; use auto, cpu, cuda or cuda:N"))),
        }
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
pub struct Device(pub(crate) Hardware);

#[derive(Clone)]
pub(crate) enum Hardware {
    Cpu(Cpu),
    Gpu(Gpu),
}

/// The GPUs that a choice stands for; none means the CPU.
fn ordinals(choice: DeviceChoice) -> Result<Vec<usize>> {
    let count = if choice == DeviceChoice::Cpu { 0 } else { cuda::count()? };
    match choice {
        DeviceChoice::Cuda(_) if count == 0 => {
            let [chosen, cpu] = [choice, DeviceChoice::Cpu].map(|choice| OptionName("device").set_to(choice));
            Err(Error::Usage(format!("{chosen} needs an NVIDIA GPU, and none is visible; use {cpu}")))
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
            None => Hardware::Cpu(Cpu::new(options.threads)?),
            Some(ordinal) => Hardware::Gpu(Gpu::open(ordinal, options.cache_dir.as_deref())?),
        }))
    }

    /// A name for people.
    pub fn name(&self) -> String {
        match &self.0 {
            Hardware::Cpu(cpu) => cpu.name(),
            Hardware::Gpu(gpu) => gpu.name(),
        }
    }

    /// Whether it is a GPU.
    pub fn is_gpu(&self) -> bool {
        matches!(self.0, Hardware::Gpu(_))
    }

    /// Measures its memory in bytes per second: a GPU by the bytes that a large copy reads and writes, and the CPU by
    /// those that its threads read.
    pub fn bandwidth(&self) -> Result<f64> {
        match &self.0 {
            Hardware::Cpu(cpu) => cpu.bandwidth(),
            Hardware::Gpu(gpu) => gpu.bandwidth(),
        }
    }

    /// Fails if leaving a group has hung. Any call on the device may then block for ever, even one that frees memory.
    pub fn check_not_stuck(&self) -> Result<()> {
        match &self.0 {
            Hardware::Cpu(_) => Ok(()),
            Hardware::Gpu(gpu) => gpu.check_not_stuck(),
        }
    }

    /// A name for a new all-reduce group, which rank 0 makes and every rank joins with.
    pub fn group_id(&self) -> Result<Vec<u8>> {
        match &self.0 {
            Hardware::Cpu(_) => Ok(all_reduce::new_id()),
            Hardware::Gpu(gpu) => gpu.group_id(),
        }
    }

    /// Joins a group, waiting for its other ranks until `give_up` says so. GPUs join through NCCL, and CPUs only
    /// within one process.
    pub fn join_group(&self, id: &[u8], rank: u32, ranks: u32, give_up: &dyn Fn() -> bool) -> Result<Box<dyn Group>> {
        match &self.0 {
            Hardware::Cpu(_) => all_reduce::join(id, ranks, give_up),
            Hardware::Gpu(gpu) => gpu.join_group(id, rank, ranks, give_up),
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
