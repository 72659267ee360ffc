//! `brood worker`.

use std::path::Path;
use std::sync::{Arc, mpsc};

use brood_kernels::{Device, DeviceChoice};
use brood_proto::Stop;
use brood_proto::wire::LIVE;
use brood_worker::tune::{Node, TuneBackend};
use brood_worker::{Backend, Exit, GIVE_UP_AFTER, Options, Served};

use super::decoders::load_all;
use super::load::with_checkpoint;
use crate::failure::{Failure, Result, catch_worker_panic};
use crate::options::{RewardFlags, Worker};
use crate::screen::downloads::downloads;
use crate::screen::log;
use crate::signals::Signals;

pub fn run(flags: &Worker, signals: &Signals) -> Result<()> {
    let options = Options {
        server: flags.coordinator.clone(),
        credentials: flags.dial.credentials(None)?,
        cache_dir: flags.device.cache.dir(),
        name: flags.name.clone(),
        give_up_after: flags.connect_timeout.unwrap_or(GIVE_UP_AFTER),
    };
    match &flags.tuning.0 {
        Some(rewards) => tune(flags, rewards, &options),
        None if flags.served.models.is_empty() => train(flags, &options),
        None => decode(flags, &options, signals),
    }
}

fn tune(flags: &Worker, rewards: &RewardFlags, options: &Options) -> Result<()> {
    let mut node = Node::new(rewards.rewards()?, || Box::new(downloads()));
    let [model, tokenizer] = flags.served.local_copies()?;
    node.tokenizer = tokenizer;
    let devices = open_devices(flags)?;
    let run = |model: Option<&Path>| {
        node.model = model.map(Into::into);
        let node = Arc::new(node);
        let backend = |(choice, device): (DeviceChoice, Device)| {
            let mut options = flags.device.model_options();
            options.device = choice.to_string();
            TuneBackend { device, options, node: node.clone() }
        };
        run_all(devices.into_iter().map(backend).collect(), options)
    };
    match model {
        Some(model) => with_checkpoint(&model, &flags.device, |model| run(Some(model))),
        None => run(None),
    }
}

/// A training worker holds nothing that the run needs, so a signal simply ends its process.
fn train(flags: &Worker, options: &Options) -> Result<()> {
    if flags.served.has_settings() {
        log::warning("there is no --model, so this worker trains, and the settings of served models are not used");
    }
    run_all(open_devices(flags)?.into_iter().map(|(_, device)| device).collect(), options)
}

/// The devices of this process's workers, each with the choice that names it.
fn open_devices(flags: &Worker) -> Result<Vec<(DeviceChoice, Device)>> {
    let choices = match (flags.gpus, flags.device.device) {
        (None, choice) => vec![choice],
        (Some(gpus), DeviceChoice::Auto | DeviceChoice::Cuda(None)) => {
            (0..gpus as usize).map(|ordinal| DeviceChoice::Cuda(Some(ordinal))).collect()
        }
        (Some(gpus), choice) => {
            return Err(Failure::Usage(format!("--gpus {gpus} and --device {choice} both choose devices; give one")));
        }
    };
    let mut devices = Vec::new();
    for choice in choices {
        devices.push((choice, Device::open(choice, &flags.device.options())?));
    }
    Ok(devices)
}

/// Runs a worker on each backend. The first failure ends the process, since a scheduler replaces only whole processes.
fn run_all(backends: Vec<impl Backend + Send + 'static>, options: &Options) -> Result<()> {
    let are_several = backends.len() > 1;
    let (report_exit, exits) = mpsc::sync_channel(backends.len());
    for (index, backend) in backends.into_iter().enumerate() {
        let mut options = options.clone();
        if are_several {
            options.name = options.name.map(|name| format!("{name}-{index}"));
        }
        let report_exit = report_exit.clone();
        std::thread::spawn(move || {
            let _ = report_exit.send(catch_worker_panic(|| brood_worker::run(backend, &options, &Stop::new())));
        });
    }
    drop(report_exit);
    for exit in exits {
        if let Exit::BadInput(reason) = exit? {
            return Err(Failure::Usage(reason));
        }
    }
    Ok(())
}

fn decode(flags: &Worker, options: &Options, signals: &Signals) -> Result<()> {
    if flags.gpus.is_some() {
        return Err(Failure::Usage("--gpus is for training and tuning; start a decode worker for each GPU".into()));
    }
    let served_models = flags.served.served_models(&flags.device)?;
    if served_models.iter().any(|model| model.name == LIVE) {
        return Err(Failure::Usage(format!("{LIVE} names the coordinator's own run; choose another NAME=MODEL")));
    }
    let models = load_all(&served_models, flags.device.device, &flags.device)?;
    brood_worker::decode(Served::Models { models, local: false }, options, flags.drain.timeout(), &signals.stop())?;
    signals.stopped()
}
