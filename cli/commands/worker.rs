//! `brood worker`.

use brood_kernels::Device;
use brood_proto::Stop;
use brood_worker::{GIVE_UP_AFTER, Options};

use crate::failure::Result;
use crate::options::Worker;

/// A worker holds nothing that the run needs, so a signal simply ends its process.
pub fn run(flags: &Worker) -> Result<()> {
    let options = Options {
        server: flags.coordinator.clone(),
        credentials: flags.dial.credentials(None)?,
        cache_dir: flags.device.cache.dir(),
        name: flags.name.clone(),
        give_up_after: flags.connect_timeout.unwrap_or(GIVE_UP_AFTER),
    };
    brood_worker::run(Device::open(flags.device.device, &flags.device.options())?, &options, &Stop::new())?;
    Ok(())
}
