//! `brood tune`, and `brood coordinator --reward`, which opens no model and so ends with the journal alone.

use std::sync::Arc;

use brood_coordinator::Summary;
use brood_gateway::ListenOptions;
use brood_worker::tune::{ExportTarget, Node};

use super::coordinate::{Leader, coordinate};
use super::decoders::Decoders;
use super::load;
use super::local::Workers;
use crate::failure::{Failure, Result};
use crate::options::{Coordinator, Tune, TuneFlags};
use crate::screen::downloads::downloads;
use crate::screen::log;
use crate::signals::Signals;
use crate::tasks::tune::saved::{SavedRun, exported, fault_of_export};
use crate::tasks::tune::{MODEL_FOLDER, dry_run, open};

pub fn run(flags: &Tune, signals: &Signals) -> Result<()> {
    let listen = ListenOptions { has_workers: true, ..flags.coordinator.listen.options(true)? };
    let rewards = flags.run.scoring.rewards.rewards()?;
    if flags.run.dry_run {
        return dry_run(&flags.run, flags.workers.workers.unwrap_or(1), &rewards, &flags.coordinator.output);
    }
    let out = &flags.run.out;
    let model = out.join(MODEL_FOLDER);
    let device = &flags.workers.device;
    let mut workers = Workers::open(device, flags.workers.workers)?;
    let opened = open(&flags.run, workers.count, &rewards, &device.model_options())?;
    let mut node = Node::new(rewards, || Box::new(downloads()));
    let dir = opened.run.dir().clone();
    let workers_dir = dir.clone();
    node.export_to = Some(ExportTarget { folder: model.clone(), check: Box::new(move || workers_dir.check()) });
    workers.tune(Arc::new(node), device);

    let has_finished_before = opened.run.summary().is_some();
    let complete = |summary: &Summary| {
        // The worker that takes the last hash exports too, unless it is another process's.
        let mut is_exported = exported(out).is_some();
        if has_finished_before {
            SavedRun::read(out)?.check_journal();
            if is_exported && let Some(fault) = fault_of_export(&model, summary) {
                log::warning(&format!("{fault}; rebuilding it from the journal"));
                is_exported = false;
            }
        }
        if !is_exported {
            dir.check()?;
            SavedRun::read(out)?.export(summary.steps, None, &model, &device.model_options())?;
        }
        Ok(())
    };
    let keep_serving = |decoders: &Decoders, summary: &Summary| {
        let mut options = device.model_options();
        options.dtype = flags.run.model.dtype.clone();
        match load::model(&model, &options, device) {
            Ok(model) => decoders.start_tuned(model, summary.steps),
            Err(Failure::Usage(cause) | Failure::Other(cause)) => {
                log::warning(&format!("the run's model is not served: {cause}"));
            }
            Err(_) => {}
        }
    };
    let workers = Some(&workers);
    let leader =
        Leader { flags: &flags.coordinator, out, listen, workers, complete: &complete, keep_serving: &keep_serving };
    coordinate(leader, opened, signals)
}

pub fn coordinator(flags: &Coordinator, run: &TuneFlags, signals: &Signals) -> Result<()> {
    let listen = flags.coordinator.listen.options(false)?;
    let rewards = run.scoring.rewards.rewards()?;
    if run.dry_run {
        return dry_run(run, flags.workers, &rewards, &flags.coordinator.output);
    }
    let mut on_cpu = brood_models::Options::default();
    on_cpu.device = "cpu".into();
    on_cpu.cache_dir = Some(flags.cache.dir());
    let mut opened = open(run, flags.workers, &rewards, &on_cpu)?;
    // It needed them only for their hashes.
    drop(rewards);
    if opened.run.summary().is_some() {
        SavedRun::read(&run.out)?.check_journal();
    }
    let dir = run.out.display();
    if exported(&run.out).is_none() {
        opened.model = format!("make it with: brood export --model {dir} --out {}", opened.model);
    }
    let keep_serving = |_: &Decoders, _: &Summary| {
        log::line(&format!("live has ended with the run; to serve its model, start a worker with --model NAME={dir}"));
    };
    let leader = Leader {
        flags: &flags.coordinator,
        out: &run.out,
        listen,
        workers: None,
        complete: &|_| Ok(()),
        keep_serving: &keep_serving,
    };
    coordinate(leader, opened, signals)
}
