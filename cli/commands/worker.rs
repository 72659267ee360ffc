//! `brood worker`.

use std::path::Path;

use brood_kernels::Device;
use brood_proto::Stop;
use brood_proto::wire::LIVE;
use brood_worker::tune::{Node, TuneBackend};
use brood_worker::{Exit, GIVE_UP_AFTER, Options, Served};

use super::decoders::load_all;
use super::load::with_checkpoint;
use crate::failure::{Failure, Result};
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
    let device = Device::open(flags.device.device, &flags.device.options())?;
    let run = |model: Option<&Path>| {
        node.model = model.map(Into::into);
        let backend = TuneBackend { device, options: flags.device.model_options(), node: node.into() };
        match brood_worker::run(backend, options, &Stop::new())? {
            Exit::BadInput(reason) => Err(Failure::Usage(reason)),
            Exit::Finished | Exit::Stopped => Ok(()),
        }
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
    brood_worker::run(Device::open(flags.device.device, &flags.device.options())?, options, &Stop::new())?;
    Ok(())
}

fn decode(flags: &Worker, options: &Options, signals: &Signals) -> Result<()> {
    let served_models = flags.served.served_models(&flags.device)?;
    if served_models.iter().any(|model| model.name == LIVE) {
        return Err(Failure::Usage(format!("{LIVE} names the coordinator's own run; choose another NAME=MODEL")));
    }
    let models = load_all(&served_models, flags.device.device, &flags.device)?;
    brood_worker::decode(Served::Models { models, local: false }, options, flags.drain.timeout(), &signals.stop())?;
    signals.stopped()
}
