//! What a run of EGG says of itself as it starts.

use brood_coordinator::{Start, Summary};
use brood_egg::{Rule, Settings};

use super::advice::{self, FleetSize};
use crate::screen::log;
use crate::screen::progress::{banner, count_devices};
use crate::screen::units::{counted, grouped, score, short, time};

/// The keys in a summary of what n-grams achieve on its held-out text.
pub const BIGRAM_KEY: &str = "bigram_bits_per_byte";
pub const TRIGRAM_KEY: &str = "trigram_bits_per_byte";

/// The model's size, and the size of a step.
pub fn describe(settings: &Settings) -> [(&'static str, String); 2] {
    let Settings { shape, population, seq_len, .. } = *settings;
    let layers = counted(shape.layers() as u64, "layer");
    let parameters = grouped(shape.parameters() as u64);
    let population = grouped(population.into());
    let tokens = grouped(settings.tokens_per_step());
    [
        ("model", format!("EGG, {layers} × {} hidden, {parameters} parameters", shape.hidden())),
        ("step", format!("population {population} × seq-len {seq_len} = {tokens} tokens")),
    ]
}

pub fn announce(start: &Start) {
    let (settings, fleet) = print_settings(start);
    let mut warnings = advice::warnings(&settings, &fleet);
    warnings.extend(advice::cure(&settings, &fleet, !warnings.is_empty()));
    warnings.iter().for_each(|warning| log::warning(warning));
}

/// For a run that `auto` has planned.
pub fn announce_plan(start: &Start) {
    let (settings, fleet) = print_settings(start);
    banner("flags", &settings.flags());
    advice::warnings(&settings, &fleet).iter().for_each(|warning| log::warning(warning));
}

fn print_settings(start: &Start) -> (Settings, FleetSize) {
    let settings = serde_json::from_value(serde_json::json!(start.profile.settings));
    let settings: Settings = settings.expect("the profile was made from EGG's settings");
    let Settings { steps, recipe, rule, rate, noise_scale, weight_decay, seed, .. } = settings;
    for (name, value) in describe(&settings) {
        banner(name, &value);
    }
    let tokens = short((steps * settings.tokens_per_step()) as f64);
    let resumed = if start.step > 0 { format!("; resuming after step {}", grouped(start.step)) } else { String::new() };
    banner("budget", &format!("{}, {tokens} tokens{resumed}", counted(steps, "step")));
    let rate = if rule == Rule::Accumulate { format!(", rate {rate}, weight-decay {weight_decay}") } else { "".into() };
    banner("recipe", &format!("{recipe}, rule {rule}{rate}, noise-scale {noise_scale}, seed {seed}"));
    banner("devices", &count_devices(&start.devices));
    let expected_seconds = ((steps - start.step) * settings.tokens_per_step()) as f64 / start.tokens_per_second;
    if expected_seconds.is_finite() {
        banner("expected", &format!("about {} at {} tokens/s", time(expected_seconds), short(start.tokens_per_second)));
    }
    (settings, FleetSize { workers: start.devices.len() as u64, granule: start.granule, expected_seconds })
}

pub fn summarize(summary: &Summary) -> Vec<(&'static str, String)> {
    let steps = counted(summary.steps, "step");
    let tokens = short(summary.tokens as f64);
    let seconds = time(summary.seconds);
    let speed = short(summary.tokens_per_second);
    let mut fields = vec![
        ("trained", format!("{steps}, {tokens} tokens in {seconds}, at {speed} tokens/s")),
        ("held-out", score(summary.valid, summary.objective.unit)),
    ];
    let [bigram, trigram] = [BIGRAM_KEY, TRIGRAM_KEY].map(|key| summary.facts.get(key)?.as_f64());
    if let (Some(bigram), Some(trigram)) = (bigram, trigram) {
        fields.push(("n-grams", format!("counting gives {bigram:.3} with bigrams, and {trigram:.3} with trigrams")));
    }
    fields
}
