//! `brood train` and `brood coordinator`, which differ only in whether the workers are local.

use std::path::Path;

use brood_coordinator::{Event, FleetOptions, Outcome, Summary};
use brood_gateway::{ListenOptions, Listener};

use super::decoders::Decoders;
use super::local::Workers;
use super::serve;
use crate::failure::Result;
use crate::options::{Coordinator, CoordinatorFlags, Train};
use crate::screen::progress::{Progress, banner};
use crate::screen::units::{counted, grouped, score, short, time};
use crate::screen::{log, output};
use crate::signals::Signals;
use crate::tasks::{OpenedRun, egg};

pub fn train(flags: &Train, signals: &Signals) -> Result<()> {
    let listen = ListenOptions { has_workers: true, ..flags.coordinator.listen.options(true)? };
    let workers = Workers::open(&flags.device, flags.workers)?;
    let opened = egg::open(&flags.run, workers.count, &flags.device.cache.dir(), workers.devices.first())?;
    coordinate(&flags.coordinator, &flags.run.out, opened, listen, Some(&workers), signals)
}

pub fn coordinator(flags: &Coordinator, signals: &Signals) -> Result<()> {
    let Some(run) = &flags.run.0 else { return serve::without_workers(&flags.coordinator, signals) };
    let listen = flags.coordinator.listen.options(false)?;
    let opened = egg::open(run, flags.workers, &flags.cache.dir(), None)?;
    coordinate(&flags.coordinator, &run.out, opened, listen, None, signals)
}

/// Runs an opened run of any task to its end, with its banner, its progress and its summary.
fn coordinate(
    flags: &CoordinatorFlags,
    out: &Path,
    OpenedRun { run, data, model, announce }: OpenedRun,
    listen: ListenOptions,
    workers: Option<&Workers>,
    signals: &Signals,
) -> Result<()> {
    let mut progress = Progress::new(workers.is_some(), announce);
    let sample_every = flags.fleet.sample_every.or(progress.sample_every());
    let options = FleetOptions { sample_every, ..flags.fleet.options() };
    let mut printed = None;
    if let Some(summary) = run.summary() {
        log::line(&format!("the run in {} has finished", out.display()));
        if !options.keep_serving {
            return print_summary(flags, &model, summary);
        }
        printed = Some(print_summary(flags, &model, summary));
    }
    let listener = Listener::bind(listen)?;
    banner("run", &format!("{}, listening at {}", out.display(), listener.address()));
    banner("dashboard", &listener.url());
    banner("data", &data);
    let decoders = Decoders::new(&listener);
    let keep_serving = |summary: &Summary| {
        if options.keep_serving {
            decoders.start_finished(out, summary.steps);
        }
    };
    if let Some(summary) = run.summary() {
        keep_serving(summary);
    }
    let on_event = |event| match event {
        Event::Finished(summary) => {
            keep_serving(&summary);
            printed.get_or_insert_with(|| print_summary(flags, &model, &summary));
        }
        event => progress.show(event),
    };
    let outcome = match workers {
        Some(workers) => workers.coordinate(run, listener, &options, &signals.stop(), on_event)?,
        None => {
            brood_coordinator::coordinate(run, listener, super::dashboard::pages, &options, &signals.stop(), on_event)?
        }
    };
    drop(progress);
    match outcome {
        Outcome::Finished(summary) => printed.unwrap_or_else(|| print_summary(flags, &model, &summary)),
        Outcome::Stopped { step } => {
            let text = format!("stopped and saved after step {}; the same command resumes the run", grouped(step));
            log::event("stopped", &text, serde_json::json!({ "step": step }));
            signals.stopped()
        }
    }
}

fn print_summary(flags: &CoordinatorFlags, model: &Path, summary: &Summary) -> Result<()> {
    let steps = counted(summary.steps, "step");
    let tokens = short(summary.tokens as f64);
    let seconds = time(summary.seconds);
    let speed = short(summary.tokens_per_second);
    let text = output::fields([
        ("trained", format!("{steps}, {tokens} tokens in {seconds}, at {speed} tokens/s")),
        ("held-out", score(summary.valid, summary.objective.unit)),
        ("model", model.display().to_string()),
        ("weights", summary.weights_hash.clone()),
    ]);
    if log::is_json() {
        log::event("finished", "the run has finished", serde_json::json!(summary));
    }
    output::result(&flags.output, summary, &text)
}
