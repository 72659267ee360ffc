//! `brood generate`.

use std::io::IsTerminal;
use std::path::Path;

use brood_models::internal::prompt_ids;
use brood_models::{Completion, Model, Prompt};
use serde::Serialize;
use serde_json::Value;

use super::load;
use crate::failure::Result;
use crate::options::Generate;
use crate::prompts;
use crate::screen::meter::Meter;
use crate::screen::output;
use crate::screen::units::{counted, grouped};

pub fn run(flags: &Generate) -> Result<()> {
    if let Some(path) = &flags.start.prompts {
        return many(flags, path);
    }
    let mut model = open(flags, 1)?;
    let has_text = model.decode(&[]).is_ok();
    let generation = model.generate(&flags.start.prompt(), &flags.sampling.sampling())?;
    if flags.output.json {
        return output::json_line(&generation.complete()?);
    }
    for (index, token) in generation.enumerate() {
        let (token, comma) = (token?, if index == 0 { "" } else { "," });
        output::write(&if has_text { token.text } else { format!("{comma}{}", token.id) })?;
    }
    output::write(if std::io::stdout().is_terminal() || !has_text { "\n" } else { "" })
}

fn open(flags: &Generate, slots: usize) -> Result<Model> {
    let mut options = flags.model.options(&flags.device, flags.context);
    (options.sinks, options.slots) = (flags.sinks, slots);
    load::model(&flags.model.name, &options, &flags.device)
}

#[derive(Serialize)]
struct Answer {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Value>,
    #[serde(flatten)]
    completion: Completion,
}

/// Every prompt is checked before any is run, so that a bad line costs no work and leaves no half of a result.
fn many(flags: &Generate, path: &Path) -> Result<()> {
    let entries = prompts::read(path, flags.start.prompt_field.as_deref())?;
    let total = entries.len();
    let mut model = open(flags, total.min(flags.start.batch as usize))?;
    let encode = |entry: prompts::Entry| match prompt_ids(&model, &entry.prompt) {
        Ok(ids) => Ok((entry.id, Prompt::Ids(ids))),
        Err(cause) => Err(entry.place.failure(path, cause)),
    };
    let (ids, prompts): (Vec<_>, Vec<_>) = entries.into_iter().map(encode).collect::<Result<_>>()?;
    let mut meter = Meter::new(0.0);
    for ((completion, id), done) in model.generate_batch(&prompts, &flags.sampling.sampling())?.zip(ids).zip(1..) {
        output::json_line(&Answer { id, completion: completion? })?;
        meter.show(done as f64 / total as f64, || format!("{} of {}", grouped(done), counted(total as u64, "prompt")));
    }
    Ok(())
}
