//! A MODEL argument of any family, ready to decode.

use std::path::Path;

use brood_kernels::{Device, DeviceChoice};
use brood_models::internal::{Download, from_egg, is_pretrained, load};
use brood_models::{Model, Options};

use crate::failure::Result;
use crate::options::DeviceFlags;
use crate::screen::log;
use crate::screen::meter::Meter;
use crate::screen::units::short;
use crate::tasks::egg::saved;

pub fn model(name: &Path, options: &Options, device: &DeviceFlags) -> Result<Model> {
    if is_pretrained(name) {
        return Ok(load(name, options, &mut downloads())?);
    }
    if let DeviceChoice::Cuda(_) = device.device {
        Device::open(device.device, &device.options())?;
        log::line("an EGG model generates on the CPU, with the same result as on any device");
    }
    Ok(from_egg(saved::model(name)?, options)?)
}

/// Names each file that is fetched, and shows how far it is.
pub fn downloads() -> impl FnMut(Download<'_>) {
    let quiet = std::env::var("HF_HUB_DISABLE_PROGRESS_BARS");
    let quiet = quiet.is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
    let mut current = String::new();
    let mut meter = Meter::new(0.0);
    move |Download { file, done, total }| {
        if quiet {
            return;
        }
        let share = total.map_or(0.0, |total| done as f64 / total.max(1) as f64);
        let size = || total.map_or_else(|| "unknown size".into(), |total| format!("{}B", short(total as f64)));
        if current != file {
            current = file.into();
            meter = Meter::new(share);
            log::line(&format!("downloading {file} ({})", size()));
        }
        meter.show(share, || format!("{}B of {}", short(done as f64), size()));
    }
}
