//! `brood serve`, and `brood coordinator` without a run.

use brood_coordinator::{FleetOptions, ServeOptions};
use brood_gateway::{ListenOptions, Listener};
use brood_kernels::{Device, DeviceChoice};

use super::decoders::{Decoders, load_all};
use crate::failure::Result;
use crate::options::{CoordinatorFlags, Serve, ServedModel};
use crate::screen::progress::banner;
use crate::signals::Signals;
use crate::tasks::is_pretrained;

pub fn with_workers(flags: &Serve, signals: &Signals) -> Result<()> {
    let served_models = flags.served.served_models(&flags.device)?;
    let listen = ListenOptions { only_serves: true, has_workers: true, ..flags.listen.options(false)? };
    let listener = Listener::bind(listen)?;
    let devices = devices(flags, &served_models)?;
    let count = flags.workers.map_or(devices.len(), |count| count as usize);
    let load = |worker: usize| load_all(&served_models, devices[worker % devices.len()], &flags.device);
    // The first fills the caches of downloads and kernels for the others.
    let mut loaded = vec![load(0)?];
    std::thread::scope(|scope| {
        let loading: Vec<_> = (1..count).map(|worker| scope.spawn(move || load(worker))).collect();
        let joined = loading.into_iter().map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        joined.collect::<Result<Vec<_>>>().map(|others| loaded.extend(others))
    })?;

    let awaited: Vec<_> = served_models.iter().map(|model| model.name.clone()).collect();
    let stop = signals.stop().child_token();
    let decoders = Decoders::new(&listener);
    decoders.start_all(loaded, &stop);
    announce(&listener);
    banner("models", &awaited.join(", "));
    let usual = ServeOptions::from(&FleetOptions::default());
    brood_coordinator::serve(
        listener,
        &ServeOptions { awaited, drain_timeout: flags.drain.timeout(), ..usual },
        &stop,
        super::dashboard::pages,
    )?;
    decoders.finish()?;
    signals.stopped()
}

pub fn without_workers(flags: &CoordinatorFlags, signals: &Signals) -> Result<()> {
    let listener = Listener::bind(ListenOptions { only_serves: true, ..flags.listen.options(false)? })?;
    let stop = signals.stop();
    announce(&listener);
    banner("run", "none; workers join with --model");
    brood_coordinator::serve(listener, &ServeOptions::from(&flags.fleet.options()), &stop, super::dashboard::pages)?;
    signals.stopped()
}

fn announce(listener: &Listener) {
    banner("server", &format!("listening at {}", listener.address()));
    banner("api", &format!("{}/v1", listener.url()));
    banner("dashboard", &listener.url());
}

/// An EGG model generates on the CPU, so it alone is no reason to open the GPUs.
fn devices(flags: &Serve, served_models: &[ServedModel]) -> Result<Vec<DeviceChoice>> {
    let choice = flags.device.device;
    if matches!(choice, DeviceChoice::Cpu | DeviceChoice::Cuda(Some(_)))
        || !served_models.iter().any(|it| is_pretrained(&it.path))
    {
        return Ok(vec![choice]);
    }
    let devices = Device::open_all(choice, &flags.device.options())?;
    let name = |(ordinal, device): (usize, &Device)| {
        if device.is_gpu() { DeviceChoice::Cuda(Some(ordinal)) } else { DeviceChoice::Cpu }
    };
    Ok(devices.iter().enumerate().map(name).collect())
}
