//! The pretrained families against their references. With `BROOD_TEST_GPU=1`, a missing GPU fails instead of skipping.
//!
//! The checkpoints are in `tests/fixtures`, or in the folder that `BROOD_FIXTURES` names.

mod backends;
mod fixture;
mod memory;
mod real_widths;
mod refusals;

use brood_kernels::{Device, DeviceChoice, DeviceOptions};

fn cpu() -> Device {
    Device::open(DeviceChoice::Cpu, &DeviceOptions::default()).unwrap()
}

/// An emulated GPU is so slow that checks give it shorter texts.
fn is_emulated(device: &Device) -> bool {
    device.name().contains("emulated")
}

/// Runs a check on the GPU, if there is one. Its kernels are compiled once for the whole check.
fn on_gpu(check: impl FnOnce(&Device)) {
    use std::io::Write;
    let cache = tempfile::tempdir().unwrap();
    let options = DeviceOptions { cache_dir: Some(cache.path().into()), ..DeviceOptions::default() };
    match Device::open(DeviceChoice::Cuda(None), &options) {
        Ok(gpu) => check(&gpu),
        Err(cause) => {
            assert!(std::env::var_os("BROOD_TEST_GPU").is_none(), "{cause}");
            // Straight to stderr, which the harness does not capture.
            let (test, mut stderr) = (std::thread::current(), std::io::stderr());
            writeln!(stderr, "SKIPPED {}: no GPU", test.name().unwrap_or_default()).unwrap();
        }
    }
}

macro_rules! on_each_device {
    ($($check:ident),+) => {
        mod cpu {
            $(#[test]
            fn $check() {
                crate::backends::$check(&crate::cpu());
            })+
        }

        mod cuda {
            $(#[test]
            fn $check() {
                crate::on_gpu(crate::backends::$check);
            })+
        }
    };
}

on_each_device!(
    fixtures_agree_as_stored,
    fixtures_agree_in_f32,
    converted_fixtures_stay_close,
    a_batch_changes_no_token,
    sinks_agree_with_recomputed_positions_in_flat_memory,
    a_model_too_large_is_refused
);
