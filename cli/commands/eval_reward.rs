//! `brood eval --reward`.

use std::collections::BTreeMap;

use brood_corpus::{Dataset, Purpose};
use brood_models::tune::Tuner;
use brood_worker::tune::{Prompts, score_prompts};
use serde_json::json;

use super::eval::{check_held_out, manifest_for_held_out};
use super::load;
use crate::failure::{Failure, Result};
use crate::options::{Eval, ScoringFlags};
use crate::screen::downloads::downloads;
use crate::screen::meter::Meter;
use crate::screen::units::{counted, grouped};
use crate::screen::{log, output};
use crate::tasks::tune::StoredRun;

pub fn run(flags: &Eval, scoring: &ScoringFlags) -> Result<()> {
    let data = Dataset::read(&flags.text.data, &scoring.prompt_field, Purpose::Evaluation)?;
    let mut held_out = None;
    if flags.held_out {
        let run = StoredRun::read(&manifest_for_held_out(flags)?)?;
        check_held_out(flags, run.valid_hash.is_some(), data.hash() == run.data_hash)?;
        held_out = Some(run.settings.held_out as usize);
    }
    let pool = scoring.rewards.rewards()?.load(&scoring.policy(), data.columns())?.pool;
    let options = flags.model.options(&flags.device, flags.context);
    let open = |name: &std::path::Path| Ok(Tuner::open_for_scoring(name, &options, &mut downloads())?);
    let mut model = load::with_checkpoint(&flags.model.name, &flags.device, open)?;
    let generation = scoring.generation(0.0);
    let prompts = match held_out {
        Some(_) => Prompts::of_run(&data, None, &model.reader(), &generation),
        None => Prompts::tokenize(data.examples(), &model.reader(), &generation),
    };
    let mut prompts = prompts.map_err(Failure::Usage)?;
    prompts.all.truncate(held_out.unwrap_or(usize::MAX));

    let count = prompts.all.len() as u64;
    let mut meter = Meter::new(0.0);
    let scored = score_prompts(&mut model, &pool, &prompts, &generation, &mut |pass| {
        let status = || format!("{} of {}", grouped(pass.finished as u64), counted(count, "prompt"));
        meter.show(pass.finished as f64 / count as f64, status);
        Ok(())
    })?;
    drop(meter);

    let stats = &scored.stats;
    if let Some(warning) = scored.describe_skipped() {
        log::warning(&warning);
    }
    if stats.scored == 0 {
        return Err(Failure::Usage(format!("none of {} got a reward, so there is no mean", counted(count, "answer"))));
    }
    let reward = scored.total() / stats.scored as f64;
    let means = |group: &str| -> BTreeMap<&str, f64> {
        stats.mean_values().filter_map(|(key, mean)| Some((key.strip_prefix(group)?, mean))).collect()
    };
    let rewards = means("rewards/");
    let mut text = format!("{reward:.4} mean reward, over {}", counted(stats.scored, "prompt"));
    if stats.scored < count {
        text += &format!(" of {}; the others got none", grouped(count));
    }
    let length =
        format!("{:.1} tokens on average, {:.0}% cut off", stats.mean_tokens(), 100.0 * stats.truncated_share());
    let each = rewards.iter().filter(|_| rewards.len() > 1).map(|(&name, mean)| (name, format!("{mean:.4}")));
    let text = format!("{text}\n{}", output::fields(each.chain([("answers", length)])));
    let json = json!({
        "reward": reward,
        "prompts": count,
        "scored": stats.scored,
        "skipped": stats.skipped,
        "rewards": rewards,
        "metrics": means("metrics/"),
        "completion_tokens": stats.mean_tokens(),
        "truncated": stats.truncated_share(),
        "device": model.device(),
        "data_hash": data.hash(),
    });
    output::result(&flags.output, &json, &text)
}
