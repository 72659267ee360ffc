//! `brood generate`.

use std::io::IsTerminal;
use std::path::Path;

use brood_corpus::records::Json;
use brood_models::internal::{Reader, prompt_ids};
use brood_models::{Model, Prompt, Sampling};
use serde::Serialize;

use super::{generate_remote, load};
use crate::failure::Result;
use crate::options::Generate;
use crate::prompts;
use crate::screen::meter::Meter;
use crate::screen::output;
use crate::screen::units::{counted, grouped};

pub fn run(flags: &Generate) -> Result<()> {
    if let Some(server) = &flags.server {
        return generate_remote::run(flags, server);
    }
    if let Some(path) = &flags.start.prompts {
        return many(flags, path);
    }
    let mut model = open(flags, 1)?;
    let reader = Reader::of(&model);
    let prompt = flags.start.prompt();
    let ids = reader.prompt_ids(&prompt)?;
    let sampling = sampling(flags, &model)?;
    let generation = model.generate(&Prompt::Ids(ids.clone()), &sampling)?;
    if flags.output.json {
        return output::json_line(&generation.complete()?);
    }
    let mut printer = Printer::new(reader.has_text());
    if flags.sampling.echo {
        printer.print_prompt(&ids, &reader.prompt_text(&prompt, &ids)?)?;
    }
    for token in generation {
        let token = token?;
        printer.print(token.id, &token.text)?;
    }
    printer.finish()
}

/// Writes one generation as it comes: its text, or without a tokenizer its ids.
pub struct Printer {
    has_text: bool,
    comma: &'static str,
}

impl Printer {
    pub fn new(has_text: bool) -> Self {
        Self { has_text, comma: "" }
    }

    pub fn print(&mut self, id: u32, text: &str) -> Result<()> {
        let comma = std::mem::replace(&mut self.comma, ",");
        if self.has_text { output::write(text) } else { output::write(&format!("{comma}{id}")) }
    }

    pub fn print_prompt(&mut self, ids: &[u32], text: &str) -> Result<()> {
        if self.has_text { output::write(text) } else { ids.iter().try_for_each(|&id| self.print(id, "")) }
    }

    pub fn finish(self) -> Result<()> {
        output::write(if std::io::stdout().is_terminal() || !self.has_text { "\n" } else { "" })
    }
}

fn sampling(flags: &Generate, model: &Model) -> Result<Sampling> {
    let mut sampling = flags.sampling.sampling();
    sampling.extra.scores_prompt = flags.scores_prompt();
    if let Some(schema) = &flags.sampling.json_schema {
        sampling.extra.grammar = Some(Reader::of(model).grammar(schema)?);
    }
    Ok(sampling)
}

fn open(flags: &Generate, slots: usize) -> Result<Model> {
    let mut options = flags.model.options(&flags.device, flags.context);
    options.sinks = flags.sinks;
    options.slots = slots;
    load::model(&flags.model.name, &options, &flags.device)
}

#[derive(Serialize)]
struct Answer<C> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Json>,
    #[serde(flatten)]
    completion: C,
}

/// Writes a line of JSON for each of many prompts, and shows how many are done.
pub struct CompletionWriter {
    meter: Meter,
    done: u64,
    total: u64,
}

impl CompletionWriter {
    pub fn new(total: usize) -> Self {
        Self { meter: Meter::new(0.0), done: 0, total: total as u64 }
    }

    pub fn print(&mut self, id: Option<Json>, completion: impl Serialize) -> Result<()> {
        output::json_line(&Answer { id, completion })?;
        self.done += 1;
        let done = self.done;
        let total = self.total;
        self.meter.show(done as f64 / total as f64, || format!("{} of {}", grouped(done), counted(total, "prompt")));
        Ok(())
    }
}

/// Every prompt is checked before any is run, so that a bad line costs no work and leaves no half of a result.
fn many(flags: &Generate, path: &Path) -> Result<()> {
    let entries = prompts::read(path, flags.start.prompt_field.as_deref())?;
    let total = entries.len();
    let mut model = open(flags, total.min(flags.start.batch as usize))?;
    let encode = |entry: prompts::Entry| match prompt_ids(&model, &flags.start.with_chat_options(entry.prompt)) {
        Ok(ids) => Ok((entry.id, Prompt::Ids(ids))),
        Err(cause) => Err(entry.place.error(cause).into()),
    };
    let (ids, prompts): (Vec<_>, Vec<_>) = entries.into_iter().map(encode).collect::<Result<_>>()?;
    let sampling = sampling(flags, &model)?;
    let mut answers = CompletionWriter::new(total);
    for (completion, id) in model.generate_batch(&prompts, &sampling)?.zip(ids) {
        answers.print(id, completion?)?;
    }
    Ok(())
}
