//! The pretrained families against their references. With `BROOD_TEST_GPU=1`, a missing GPU fails instead of skipping.
//!
//! The checkpoints are in `tests/fixtures`, or in the folder that `BROOD_FIXTURES` names.

mod adapters;
mod backends;
mod fixture;
mod host_logits;
mod memory;
mod real_widths;
mod refusals;
mod scheduling;
mod tuning;

use brood_kernels::{Device, DeviceChoice, DeviceOptions};

fn cpu() -> Device {
    Device::open(DeviceChoice::Cpu, &DeviceOptions::default()).unwrap()
}

/// An emulated GPU is so slow that checks give it shorter texts.
fn is_emulated(device: &Device) -> bool {
    device.name().contains("emulated")
}

/// Kernels are compiled once for all the checks. An emulator's are kept apart, since it passes for the same NVRTC.
fn kernel_cache() -> std::path::PathBuf {
    let toolkit = std::env::var_os("CUDA_HOME").unwrap_or_default();
    std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(&blake3::hash(toolkit.as_encoded_bytes()).to_hex()[..16])
}

/// Runs a check on the GPU, if there is one.
fn on_gpu(check: impl FnOnce(&Device)) {
    use std::io::Write;
    let options = DeviceOptions { cache_dir: Some(kernel_cache()), ..DeviceOptions::default() };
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
    ($($module:ident::$check:ident),+) => {
        mod cpu {
            $(#[test]
            fn $check() {
                crate::$module::$check(&crate::cpu());
            })+
        }

        mod cuda {
            $(#[test]
            fn $check() {
                crate::on_gpu(crate::$module::$check);
            })+
        }
    };
}

on_each_device!(
    backends::fixtures_agree_as_stored,
    backends::fixtures_agree_in_f32,
    backends::converted_fixtures_stay_close,
    backends::a_batch_changes_no_token,
    backends::sinks_agree_with_recomputed_positions_in_flat_memory,
    backends::a_model_too_large_is_refused,
    host_logits::host_work_changes_no_neighbour_on_any_thread,
    host_logits::json_follows_its_schema_on_host_threads,
    host_logits::suppressed_tokens_are_never_made,
    scheduling::a_common_start_is_read_once,
    tuning::a_member_is_its_checkpoint_written_out,
    tuning::updates_equal_the_scalar_ones,
    tuning::inputs_and_directions_agree,
    tuning::no_bit_depends_on_the_batch,
    tuning::rollouts_share_their_prefix_and_run_in_waves
);
