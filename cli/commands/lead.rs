//! `brood train` and `brood coordinator`, which differ only in whether the workers are local.

use std::path::Path;

use brood_coordinator::{Event, FleetOptions, Outcome, Summary};
use brood_gateway::{ListenOptions, Listener};
use brood_models::internal::MODEL_FILE;

use super::decoders::Decoders;
use super::local::Workers;
use super::open::{Opened, open};
use super::serve;
use crate::failure::Result;
use crate::options::{Coordinator, LeadFlags, Train};
use crate::screen::progress::{Progress, banner};
use crate::screen::units::{counted, grouped, short, time};
use crate::screen::{log, output};
use crate::signals::Signals;

pub fn train(flags: &Train, signals: &Signals) -> Result<()> {
    let listen = ListenOptions { has_workers: true, ..flags.lead.listen.options(true)? };
    let workers = Workers::open(&flags.device, flags.workers)?;
    let opened = open(&flags.run, workers.count, &flags.device.cache.dir(), workers.devices.first())?;
    lead(&flags.lead, &flags.run.out, opened, listen, Some(&workers), signals)
}

pub fn coordinator(flags: &Coordinator, signals: &Signals) -> Result<()> {
    let Some(run) = &flags.run.0 else { return serve::without_workers(&flags.lead, signals) };
    let listen = flags.lead.listen.options(false)?;
    lead(&flags.lead, &run.out, open(run, flags.workers, &flags.cache.dir(), None)?, listen, None, signals)
}

fn lead(
    flags: &LeadFlags,
    out: &Path,
    Opened { run, data }: Opened,
    listen: ListenOptions,
    workers: Option<&Workers>,
    signals: &Signals,
) -> Result<()> {
    let mut progress = Progress::new(workers.is_some());
    let sample_every = flags.fleet.sample_every.or(progress.sample_every());
    let options = FleetOptions { sample_every, ..flags.fleet.options() };
    let mut printed = None;
    if let Some(summary) = run.summary() {
        log::line(&format!("the run in {} has finished", out.display()));
        if !options.keep_serving {
            return print_summary(flags, out, summary);
        }
        printed = Some(print_summary(flags, out, summary));
    }
    let listener = Listener::bind(listen)?;
    banner("run", &format!("{}, listening at {}", out.display(), listener.address()));
    banner("dashboard", &listener.url());
    banner("data", &data);
    let decoders = Decoders::new(&listener);
    let keep_serving = |summary: &Summary| options.keep_serving.then(|| decoders.start_finished(out, summary.steps));
    run.summary().map(keep_serving);
    let on_event = |event| match event {
        Event::Finished(summary) => {
            keep_serving(&summary);
            printed.get_or_insert_with(|| print_summary(flags, out, &summary));
        }
        event => progress.show(event),
    };
    let outcome = match workers {
        Some(workers) => workers.coordinate(run, listener, &options, &signals.stop(), on_event)?,
        None => {
            brood_coordinator::coordinate(run, listener, brood_dashboard::pages, &options, &signals.stop(), on_event)?
        }
    };
    drop(progress);
    match outcome {
        Outcome::Finished(summary) => printed.unwrap_or_else(|| print_summary(flags, out, &summary)),
        Outcome::Stopped { step } => {
            let text = format!("stopped and saved after step {}; the same command resumes the run", grouped(step));
            log::event("stopped", &text, serde_json::json!({ "step": step }));
            signals.stopped()
        }
    }
}

fn print_summary(flags: &LeadFlags, out: &Path, summary: &Summary) -> Result<()> {
    let (steps, tokens) = (counted(summary.steps, "step"), short(summary.tokens as f64));
    let (seconds, speed) = (time(summary.seconds), short(summary.tokens_per_second));
    let text = output::fields([
        ("trained", format!("{steps}, {tokens} tokens in {seconds}, at {speed} tokens/s")),
        ("held-out", format!("{:.4} bits per byte", summary.valid_bits_per_byte)),
        ("model", out.join(MODEL_FILE).display().to_string()),
        ("weights", summary.weights_hash.clone()),
    ]);
    if log::is_json() {
        log::event("finished", "the run has finished", serde_json::json!(summary));
    }
    output::result(&flags.output, summary, &text)
}
