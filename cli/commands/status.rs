//! `brood status`.

use std::time::Duration;

use brood_coordinator::folder::last_sign_of_life;
use brood_proto::WorkerStatus;

use crate::failure::Result;
use crate::options::Status;
use crate::screen::output;
use crate::screen::progress::describe_round;
use crate::screen::units::{counted, grouped, score, short};
use crate::tasks::summary_of;

/// A finished run's coordinator that has given no sign of life for this long is not worth dialling.
const GONE_AFTER: Duration = Duration::from_secs(60);

/// A finished run is answered from its folder, unless its coordinator still serves it.
fn fetch(flags: &Status) -> Result<brood_proto::Status> {
    let credentials = flags.dial.credentials(flags.api_key.secret()?)?;
    let finished = flags.server.run_folder().and_then(|dir| Some((dir, summary_of(dir)?)));
    let Some((dir, summary)) = finished else { return Ok(brood_proto::status(&flags.server, &credentials)?) };
    let may_be_serving = last_sign_of_life(dir).is_some_and(|time| time.elapsed().unwrap_or_default() < GONE_AFTER);
    let stored = summary.status();
    // Another run may have taken its port since.
    let is_this_run = |status: &brood_proto::Status| {
        (&status.phase, status.step, status.any_objective().valid) == (&stored.phase, stored.step, Some(summary.valid))
    };
    if may_be_serving && let Some(status) = brood_proto::status(&flags.server, &credentials).ok().filter(is_this_run) {
        return Ok(status);
    }
    Ok(stored)
}

pub fn run(flags: &Status) -> Result<()> {
    let status = fetch(flags)?;
    let mut fields = Vec::new();
    let objective = status.any_objective();
    if status.phase != "serving" {
        fields.push(("run", format!("{}, step {} of {}", status.phase, grouped(status.step), grouped(status.steps))));
        fields.extend(status.round.as_ref().map(|round| ("now", describe_round(round, status.step))));
        fields.push(("speed", format!("{} tokens/s, update by {}", short(status.tokens_per_second), status.update)));
        if let Some(train) = objective.train {
            fields.push((&objective.name, score(train, &objective.unit)));
        }
        if let Some(valid) = objective.valid {
            fields.push(("held-out", score(valid, &objective.unit)));
        }
    }
    fields.push(("models", if status.models.is_empty() { "none".into() } else { status.models.join(", ") }));
    let text = format!("{}\n{}", output::fields(fields), workers(&status.workers));
    output::result(&flags.output, &status, &text)
}

fn workers(workers: &[WorkerStatus]) -> String {
    if workers.is_empty() {
        return "no workers".to_owned();
    }
    let row = |worker: &WorkerStatus| {
        let speed = short(worker.tokens_per_second);
        let share = format!("{:.1}%", 100.0 * worker.share);
        // Only a training worker has a speed, and only one that serves has models.
        let [speed, share] = [speed, share].map(|cell| if worker.tokens_per_second > 0.0 { cell } else { "-".into() });
        let serves = format!("{} ({})", worker.models.join(", "), counted(worker.sequences.into(), "sequence"));
        let serves = if worker.models.is_empty() { "-".into() } else { serves };
        [worker.name.clone(), worker.device.clone(), speed, share, worker.health.clone(), serves]
    };
    let heading = ["WORKER", "DEVICE", "TOKENS/S", "SHARE", "HEALTH", "SERVES"].map(String::from);
    output::table([heading].into_iter().chain(workers.iter().map(row)))
}
