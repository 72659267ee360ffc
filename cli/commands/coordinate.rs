//! Runs an opened run of any task to its end, with its banner, its progress and its summary.

use std::path::Path;

use brood_coordinator::{Event, FleetOptions, Outcome, Summary};
use brood_gateway::{ListenOptions, Listener};

use super::decoders::Decoders;
use super::local::Workers;
use crate::failure::Result;
use crate::options::CoordinatorFlags;
use crate::screen::progress::{Progress, banner};
use crate::screen::units::grouped;
use crate::screen::{log, output};
use crate::signals::Signals;
use crate::tasks::OpenedRun;

/// What differs between the commands that lead a run.
pub struct Leader<'a> {
    pub flags: &'a CoordinatorFlags,
    pub out: &'a Path,
    pub listen: ListenOptions,
    /// Those of this process, if it has any.
    pub workers: Option<&'a Workers>,
    /// Whatever is left to do for a finished run before its result is printed.
    pub complete: &'a dyn Fn(&Summary) -> Result<()>,
    /// Serves a finished run's model as `live`, since its workers have left.
    pub keep_serving: &'a dyn Fn(&Decoders, &Summary),
}

pub fn coordinate(leader: Leader<'_>, opened: OpenedRun, signals: &Signals) -> Result<()> {
    let Leader { flags, out, listen, workers, complete, keep_serving } = leader;
    let OpenedRun { run, data, model, announce, mut advise, summarize } = opened;
    let mut progress = Progress::new(workers.is_some(), announce);
    let sample_every = flags.fleet.sample_every.or(progress.sample_every());
    let options = FleetOptions { sample_every, ..flags.fleet.options() };
    let finish = |summary: &Summary| {
        complete(summary)?;
        let last_fields = [("model", model.clone()), ("weights", summary.weights_hash.clone())];
        if log::is_json() {
            log::event("finished", "the run has finished", serde_json::json!(summary));
        }
        output::result(&flags.output, summary, &output::fields(summarize(summary).into_iter().chain(last_fields)))
    };
    let mut finished = None;
    if let Some(summary) = run.summary() {
        log::line(&format!("the run in {} has finished", out.display()));
        if !options.keep_serving {
            return finish(summary);
        }
        finished = Some(finish(summary));
    }
    let listener = Listener::bind(listen)?;
    banner("run", &format!("{}, listening at {}", out.display(), listener.address()));
    banner("dashboard", &listener.url());
    banner("data", &data);
    let decoders = Decoders::new(&listener);
    if let Some(summary) = run.summary() {
        keep_serving(&decoders, summary);
    }
    let on_event = |event| {
        advise(&event);
        let Event::Finished(summary) = event else { return progress.show(event) };
        finished.get_or_insert_with(|| finish(&summary));
        if options.keep_serving {
            keep_serving(&decoders, &summary);
        }
    };
    let outcome = match workers {
        Some(workers) => workers.coordinate(run, listener, &options, &signals.stop(), on_event)?,
        None => {
            brood_coordinator::coordinate(run, listener, super::dashboard::pages, &options, &signals.stop(), on_event)?
        }
    };
    drop(progress);
    match outcome {
        Outcome::Finished(summary) => finished.unwrap_or_else(|| finish(&summary)),
        Outcome::Stopped { step } => {
            let text = format!("stopped and saved after step {}; the same command resumes the run", grouped(step));
            log::event("stopped", &text, serde_json::json!({ "step": step }));
            signals.stopped()
        }
    }
}
