//! `brood status`.

use brood_proto::WorkerStatus;

use crate::failure::Result;
use crate::options::Status;
use crate::screen::output;
use crate::screen::units::{grouped, short};

pub fn run(flags: &Status) -> Result<()> {
    let status = brood_proto::status(&flags.server, &flags.dial.credentials(flags.api_key.secret()?)?)?;
    let loss = |name, loss: Option<f64>| loss.map(|loss| (name, format!("{loss:.4} bits per byte")));
    let fields = [
        Some(("run", format!("{}, step {} of {}", status.phase, grouped(status.step), grouped(status.steps)))),
        Some(("speed", format!("{} tokens/s, update by {}", short(status.tokens_per_second), status.update))),
        loss("loss", status.train_bits_per_byte),
        loss("held-out", status.valid_bits_per_byte),
        (!status.models.is_empty()).then(|| ("models", status.models.join(", "))),
    ];
    let text = format!("{}\n{}", output::fields(fields.into_iter().flatten()), workers(&status.workers));
    output::result(&flags.output, &status, &text)
}

fn workers(workers: &[WorkerStatus]) -> String {
    if workers.is_empty() {
        return "no workers".to_owned();
    }
    let row = |worker: &WorkerStatus| {
        let (speed, share) = (short(worker.tokens_per_second), format!("{:.1}%", 100.0 * worker.share));
        [worker.name.clone(), worker.device.clone(), speed, share, worker.health.clone()]
    };
    let heading = ["WORKER", "DEVICE", "TOKENS/S", "SHARE", "HEALTH"].map(String::from);
    output::table([heading].into_iter().chain(workers.iter().map(row)))
}
