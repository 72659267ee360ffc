//! `brood eval`.

use brood_coordinator::Manifest;
use brood_corpus::{Cache, Corpus, Purpose, Sources, Split, Watch};
use brood_kernels::Device;
use brood_models::internal::{check_for_egg, device_name, evaluate, score, weights_hash};
use serde_json::{Value, json};

use super::{eval_reward, load};
use crate::failure::{Failure, Result};
use crate::options::Eval;
use crate::screen::meter::Meter;
use crate::screen::output;
use crate::screen::units::counted;
use crate::tasks::egg::{StoredRun, saved};
use crate::tasks::is_pretrained;

pub fn run(flags: &Eval) -> Result<()> {
    if let Some(scoring) = &flags.scoring.0 {
        return eval_reward::run(flags, scoring);
    }
    let Scored { bits_per_byte, bytes, mut json } =
        if is_pretrained(&flags.model.name) { pretrained(flags)? } else { egg(flags)? };
    json["bits_per_byte"] = bits_per_byte.into();
    json["bytes"] = bytes.into();
    output::result(&flags.output, &json, &format!("{bits_per_byte:.4} bits per byte, over {}", counted(bytes, "byte")))
}

struct Scored {
    bits_per_byte: f64,
    bytes: u64,
    /// What else `--json` tells.
    json: Value,
}

fn egg(flags: &Eval) -> Result<Scored> {
    check_for_egg(&flags.model.options(&flags.device, flags.context))?;
    let device = Device::open(flags.device.device, &flags.device.options())?;
    let model = saved::model(&flags.model.name)?;
    let corpus = if flags.held_out { training_corpus(flags)? } else { corpus(flags)? };
    let split: Option<Split> = flags.held_out.then(|| corpus.split()).transpose()?;
    let (text, mut watch) = match &split {
        Some(split) => (split.held_out.as_ref(), Watch::default().with_split(split)),
        None => (corpus.as_ref(), Watch::default().with(&corpus)),
    };
    let mut show = progress(text.len());
    let score = watch.read(|| score(&model, &device, text, |score| show(score.bytes, score.bits_per_byte())))??;
    let json = json!({ "device": device.name(), "weights_hash": weights_hash(&model), "corpus_hash": corpus.hash() });
    Ok(Scored { bits_per_byte: score.bits_per_byte(), bytes: score.bytes, json })
}

fn pretrained(flags: &Eval) -> Result<Scored> {
    if flags.held_out {
        return Err(Failure::file(&flags.model.name, "has no held-out text; for a tuning run's prompts, add --reward"));
    }
    let corpus = corpus(flags)?;
    let mut model = load::model(&flags.model.name, &flags.model.options(&flags.device, flags.context), &flags.device)?;
    let mut show = progress(corpus.as_ref().len());
    let read =
        || evaluate(&mut model, corpus.as_ref(), flags.context, |score| show(score.bytes, score.bits_per_byte()));
    let score = Watch::default().with(&corpus).read(read)??;
    let json = json!({ "device": device_name(&model), "tokens": score.tokens, "corpus_hash": corpus.hash() });
    Ok(Scored { bits_per_byte: score.bits_per_byte(), bytes: score.bytes, json })
}

fn corpus(flags: &Eval) -> Result<Corpus> {
    let cache = flags.device.cache.dir();
    let sources = flags.text.sources(&flags.text.data, [cache.clone(), flags.model.name.clone()]);
    let corpus = Cache::new(cache).build(&Sources { purpose: Purpose::Evaluation, ..sources })?;
    if corpus.as_ref().len() < 2 {
        return Err(Failure::file(&flags.text.data[0], "one byte is too short to score; pass more text"));
    }
    Ok(corpus)
}

/// The manifest of the run that `--held-out` asks about.
pub fn manifest_for_held_out(flags: &Eval) -> Result<Manifest> {
    let dir = &flags.model.name;
    Manifest::read(dir)?.ok_or_else(|| Failure::file(dir, "is not a run folder, which --held-out needs"))
}

/// Refuses `--held-out` for a run that held nothing out of `--data`.
pub fn check_held_out(flags: &Eval, had_valid: bool, is_same_data: bool) -> Result<()> {
    let problem = if had_valid {
        "was scored on its --valid; give that as --data, without --held-out"
    } else if !is_same_data {
        "was trained on other data; give the run's own --data, with the flags that it was read with"
    } else {
        return Ok(());
    };
    Err(Failure::file(&flags.model.name, problem))
}

/// The corpus of the run in MODEL, built as that run built it.
fn training_corpus(flags: &Eval) -> Result<Corpus> {
    let run = StoredRun::read(&manifest_for_held_out(flags)?)?;
    let cache = flags.device.cache.dir();
    let sources = flags.text.sources(&flags.text.data, [cache.clone(), flags.model.name.clone()]);
    let corpus = Cache::new(cache).build(&Sources { reader: run.reader, ..sources })?;
    check_held_out(flags, !run.held_out, corpus.hash() == run.corpus_hash)?;
    Ok(corpus)
}

fn progress(len: usize) -> impl FnMut(u64, f64) {
    let mut meter = Meter::new(0.0);
    move |bytes, loss| {
        meter.show(bytes as f64 / len as f64, || {
            format!("{loss:.4} bits per byte, over {} so far", counted(bytes, "byte"))
        });
    }
}
