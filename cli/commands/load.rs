//! A MODEL argument of any family, ready to decode.

use std::path::Path;

use brood_kernels::{Device, DeviceChoice};
use brood_models::internal::{from_egg, load};
use brood_models::{Model, Options};

use crate::failure::{Failure, Result};
use crate::options::DeviceFlags;
use crate::screen::downloads::downloads;
use crate::screen::log;
use crate::tasks::{egg, is_pretrained, tune};

pub fn model(name: &Path, options: &Options, device: &DeviceFlags) -> Result<Model> {
    if is_pretrained(name) {
        return with_checkpoint(name, device, |name| Ok(load(name, options, &mut downloads())?));
    }
    if let DeviceChoice::Cuda(_) = device.device {
        Device::open(device.device, &device.options())?;
        log::line("an EGG model generates on the CPU, with the same result as on any device");
    }
    Ok(from_egg(egg::saved::model(name)?, options)?)
}

/// Gives `open` the name of a pretrained model's checkpoint. That of a tuning run may have to be rebuilt first, and then
/// lies in the cache for as long as `open` runs.
pub fn with_checkpoint<T>(name: &Path, device: &DeviceFlags, open: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    if !tune::saved::is_run(name) {
        return open(name);
    }
    if let Some(model) = tune::saved::exported(name) {
        return open(&model);
    }
    let cache = device.cache.dir();
    let scratch = std::fs::create_dir_all(&cache).and_then(|()| tempfile::TempDir::with_prefix_in("rebuilt-", &cache));
    let scratch = scratch.map_err(|cause| Failure::file(&cache, format!("{cause}; choose another --cache-dir")))?;
    open(&tune::saved::checkpoint(name, scratch.path(), &device.model_options())?)
}
