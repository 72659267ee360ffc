//! Finds out whether the machine has GPUs, and why they cannot be used if so.

use std::fs;
use std::path::Path;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, DriverError};

use crate::error::{Error, OptionName, Result};

/// The number of visible GPUs. A GPU that is there but that the driver does not offer is an error, not a 0.
pub(crate) fn count() -> Result<usize> {
    // SAFETY: this loads the driver's library, whose initialisers are sound to run.
    let driver = unsafe { sys::is_culib_present() }.then(CudaContext::device_count);
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    judge(driver, visible.as_deref(), has_hardware(Path::new("/")))
}

/// The newest CUDA that the driver runs, such as 12030 for 12.3.
pub(super) fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(version)
}

pub(super) fn driver_major() -> Result<i32> {
    match driver_version()? / 1000 {
        major @ ..12 => Err(Error::Device(format!("its driver runs only CUDA {major}; install driver 525 or later"))),
        major => Ok(major),
    }
}

/// `driver` is what the driver counted, if it is installed, and `visible` is `CUDA_VISIBLE_DEVICES`.
fn judge(
    driver: Option<std::result::Result<i32, DriverError>>,
    visible: Option<&str>,
    hardware: bool,
) -> Result<usize> {
    let hidden = visible.is_some_and(|list| ["", "-1", "none", "NoDevFiles"].contains(&list.trim()));
    let cause = match (driver, visible) {
        (Some(Ok(count @ 1..)), _) => return Ok(count as usize),
        _ if hidden || !hardware => return Ok(0),
        (None, _) => "libcuda.so.1 is missing; install NVIDIA's driver, or start the container with the GPU".into(),
        (Some(Ok(_) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE))), Some(list)) => {
            format!("the driver offers none under CUDA_VISIBLE_DEVICES={list}; correct that variable")
        }
        (Some(Ok(_) | Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE))), None) => {
            "the driver offers none to this process; give the job or container a GPU".into()
        }
        (Some(Err(DriverError(code))), _) => {
            format!("its driver fails with {code:?}; check nvidia-smi, and reboot if the driver was just updated")
        }
    };
    let cpu = OptionName("device").set_to("cpu");
    Err(Error::Device(format!("this machine has an NVIDIA GPU, but {cause}; or pass {cpu}")))
}

/// Looks for the driver's device file, and on the PCI bus for a display or 3D controller from NVIDIA.
fn has_hardware(root: &Path) -> bool {
    let is_gpu = |device: fs::DirEntry| {
        let reads =
            |name, start| fs::read_to_string(device.path().join(name)).is_ok_and(|text| text.starts_with(start));
        reads("vendor", "0x10de") && reads("class", "0x03")
    };
    root.join("dev/nvidiactl").exists()
        || fs::read_dir(root.join("sys/bus/pci/devices")).is_ok_and(|devices| devices.flatten().any(is_gpu))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_that_is_there_is_never_passed_over() {
        let failing = |code| Some(Err(DriverError(code)));
        let none = failing(CUresult::CUDA_ERROR_NO_DEVICE);
        assert_eq!(judge(Some(Ok(2)), None, false), Ok(2));
        assert_eq!(judge(None, None, false), Ok(0));
        assert_eq!(judge(failing(CUresult::CUDA_ERROR_STUB_LIBRARY), None, false), Ok(0));
        assert_eq!(judge(none, Some(""), true), Ok(0));
        for (driver, visible, cause) in [
            (None, None, "libcuda.so.1 is missing"),
            (none, Some("7"), "CUDA_VISIBLE_DEVICES=7"),
            (none, None, "give the job or container a GPU"),
            (failing(CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH), None, "SYSTEM_DRIVER_MISMATCH"),
        ] {
            let message = judge(driver, visible, true).unwrap_err().to_string();
            assert!(message.contains(cause) && message.contains("`device = \"cpu\"`"), "{message}");
        }
    }

    #[test]
    fn only_nvidia_graphics_on_the_bus_count_as_hardware() {
        let root = tempfile::tempdir().unwrap();
        for (slot, vendor, class) in [(0, "0x8086", "0x030000"), (1, "0x10de", "0x040300"), (2, "0x10de", "0x030200")] {
            let device = root.path().join(format!("sys/bus/pci/devices/{slot}"));
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("vendor"), vendor).unwrap();
            fs::write(device.join("class"), class).unwrap();
            assert_eq!(has_hardware(root.path()), slot == 2);
        }
    }
}
