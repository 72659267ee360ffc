//! `brood status`.

use brood_proto::WorkerStatus;

use crate::failure::Result;
use crate::options::Status;
use crate::screen::output;
use crate::screen::progress::describe_round;
use crate::screen::units::{counted, grouped, score, short};

pub fn run(flags: &Status) -> Result<()> {
    let status = brood_proto::status(&flags.server, &flags.dial.credentials(flags.api_key.secret()?)?)?;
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
