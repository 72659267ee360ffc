//! What the user asked of a tuning run, and the defaults for the rest.

use std::fmt::Display;
use std::path::PathBuf;

use brood_es::{Change, Q16, SettingsError, check_population, within};
use brood_models::tune::{MAX_PAIRS, Recipe, default_population};
use brood_worker::tune::{Facts, Generation, Settings, Setup, max_held_out};
use serde::{Deserialize, Serialize};

use crate::options::TuneFlags;

pub const DEFAULT_STEPS: u64 = 100;
const MAX_STEPS: u64 = 1 << 32;

/// Without `--valid`, the held-out prompts are about one for every so many of the run's rollouts, within these limits.
const ROLLOUTS_PER_HELD_OUT: u64 = 4;
const MIN_HELD_OUT: u64 = 32;
const MAX_HELD_OUT: u64 = 512;

/// The flags that reach the journal, as they were given. A resumed run is compared with these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub model: PathBuf,
    tokenizer: Option<PathBuf>,
    pub steps: Option<u64>,
    pub minutes: Option<Q16>,
    population: Option<u64>,
    population_per_worker: Option<u64>,
    rate: Option<Q16>,
    noise_scale: Option<Q16>,
    weight_decay: Option<Q16>,
    seed: u64,
}

/// The numbers of prompts in `--data` and `--valid`.
#[derive(Clone, Copy)]
pub struct DataSizes {
    pub data: usize,
    pub valid: Option<usize>,
}

impl DataSizes {
    fn held_out(self, rollouts: u64) -> u32 {
        let warranted = (rollouts / ROLLOUTS_PER_HELD_OUT).clamp(MIN_HELD_OUT, MAX_HELD_OUT) as usize;
        self.valid.unwrap_or(warranted.min(max_held_out(self.data))) as u32
    }
}

impl Request {
    /// Refuses at once whatever would be refused on any fleet of so many `workers`.
    pub fn of(flags: &TuneFlags, workers: u32) -> Result<Self, SettingsError> {
        let &TuneFlags { steps, minutes, population, population_per_worker, rate, noise_scale, weight_decay, .. } =
            flags;
        let request = Self {
            model: flags.model.name.components().collect(),
            tokenizer: flags.model.tokenizer.clone(),
            steps,
            minutes,
            population,
            population_per_worker,
            rate,
            noise_scale,
            weight_decay,
            seed: flags.seed.unwrap_or(0),
        };
        within("steps", steps.unwrap_or(DEFAULT_STEPS), 0, MAX_STEPS)?;
        if minutes == Some(Q16(0)) {
            return Err(SettingsError::new("minutes is 0, but must be more"));
        }
        request.recipe(request.population(workers)?.unwrap_or(2), steps.unwrap_or(DEFAULT_STEPS))?;
        Ok(request)
    }

    /// The one that was asked for, if any.
    pub fn population(&self, workers: u32) -> Result<Option<u32>, SettingsError> {
        if let Some(each) = self.population_per_worker {
            check_population("population-per-worker", each)?;
        }
        let Some(population) = self.population.or(self.population_per_worker.map(|each| each * u64::from(workers)))
        else {
            return Ok(None);
        };
        within("population", population, 2, 2 * u64::from(MAX_PAIRS))?;
        check_population("population", population).map(Some)
    }

    pub fn recipe(&self, population: u32, steps: u64) -> Result<Recipe, SettingsError> {
        let mut recipe = Recipe::new(population / 2, steps);
        recipe.learning_rate = self.rate.map_or(recipe.learning_rate, f64::from);
        recipe.noise *= self.noise_scale.map_or(1.0, f64::from);
        // A step can take away no more than all of a delta.
        let usual_decay = recipe.weight_decay.min(1.0 / recipe.learning_rate);
        recipe.weight_decay = self.weight_decay.map_or(usual_decay, f64::from);
        recipe.check().map_err(|error| SettingsError::new(error.to_string()))?;
        Ok(recipe)
    }

    /// Settles every default by what the workers have found, of whom there is at least one.
    pub fn resolve(
        &self,
        setup: Setup,
        sizes: DataSizes,
        workers: u32,
        fleet: &[Facts],
    ) -> Result<Settings, SettingsError> {
        let seconds = self.minutes.map(|minutes| 60.0 * f64::from(minutes));
        let population = self.population(workers)?.unwrap_or_else(|| fleet_population(fleet, seconds));
        let steps = match seconds {
            Some(seconds) => ((seconds / step_seconds(fleet, population)).round() as u64).clamp(1, MAX_STEPS),
            None => self.steps.unwrap_or(DEFAULT_STEPS),
        };
        Ok(Settings {
            setup,
            population,
            steps,
            minutes: self.minutes,
            seed: self.seed,
            recipe: self.recipe(population, steps)?,
            prefix_tokens: fleet[0].prefix_tokens,
            held_out: sizes.held_out(steps * u64::from(population)),
            base_answer_tokens: fleet[0].answer_tokens,
            weight_bytes: fleet[0].weight_bytes,
        })
    }

    /// All that differs from a stored run. To name the value that a default came to is no difference.
    pub fn changes(&self, setup: &Setup, was: &Self, settings: &Settings) -> Vec<Change> {
        let resolved_q16 = |value: f64| Q16::try_from(value).ok();
        let resolved_steps = settings.minutes.is_none().then_some(settings.steps);
        let [generation, stored] = [&setup.generation, &settings.setup.generation];
        let shown = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        let stops = |it: &Generation| Some(format!("{:?}", it.stop)).filter(|_| !it.stop.is_empty());
        let changes = [
            change("steps", was.steps, self.steps, resolved_steps),
            change("minutes", was.minutes, self.minutes, None),
            change("population", was.population, self.population, Some(settings.population.into())),
            change("population-per-worker", was.population_per_worker, self.population_per_worker, None),
            change("rate", was.rate, self.rate, resolved_q16(settings.recipe.learning_rate)),
            change("noise-scale", was.noise_scale, self.noise_scale, was.noise_scale.or(Some(Q16::ONE))),
            change("weight-decay", was.weight_decay, self.weight_decay, resolved_q16(settings.recipe.weight_decay)),
            change("seed", Some(was.seed), Some(self.seed), None),
            change("dtype", settings.setup.dtype.as_ref(), setup.dtype.as_ref(), None),
            change("tokenizer", shown(&was.tokenizer), shown(&self.tokenizer), None),
            change("max-tokens", Some(stored.max_tokens), Some(generation.max_tokens), None),
            change("temperature", Some(stored.temperature), Some(generation.temperature), None),
            change("stop", stops(stored), stops(generation), None),
            change("system", stored.system.as_ref(), generation.system.as_ref(), None),
            change(
                "chat-template-kwargs",
                stored.chat_template_kwargs.as_ref(),
                generation.chat_template_kwargs.as_ref(),
                None,
            ),
        ];
        changes.into_iter().flatten().collect()
    }
}

fn change<T: PartialEq + Display>(
    name: &'static str,
    was: Option<T>,
    now: Option<T>,
    resolved: Option<T>,
) -> Option<Change> {
    let shown = |value: &Option<T>| value.as_ref().map_or("not set".to_owned(), T::to_string);
    (now != was && (now.is_none() || now != resolved)).then(|| Change { name, was: shown(&was), now: shown(&now) })
}

/// Each GPU adds its own share. CPUs have one population however many they are, so that a laptop's run is the same with
/// any number of workers.
fn fleet_population(fleet: &[Facts], seconds: Option<f64>) -> u32 {
    let share = |facts: &Facts| {
        let rollouts = seconds.map(|seconds| 2.0 * seconds / facts.seconds_per_pair);
        u64::from(default_population(facts.is_on_gpu, rollouts, facts.rollouts_at_once))
    };
    let on_gpus: u64 = fleet.iter().filter(|facts| facts.is_on_gpu).map(share).sum();
    let population = if on_gpus > 0 { on_gpus } else { share(&fleet[0]) };
    population.min(2 * u64::from(MAX_PAIRS)) as u32
}

/// The time in which the workers together get through the pairs.
fn step_seconds(fleet: &[Facts], population: u32) -> f64 {
    let pairs_per_second: f64 = fleet.iter().map(|facts| facts.seconds_per_pair.recip()).sum();
    let overhead_pairs: f64 = fleet.iter().map(|facts| facts.seconds_per_shard / facts.seconds_per_pair).sum();
    (f64::from(population / 2) + overhead_pairs) / pairs_per_second
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts(is_on_gpu: bool, seconds_per_pair: f64) -> Facts {
        Facts {
            base: Default::default(),
            prefix_tokens: 0,
            answer_tokens: 1,
            weight_bytes: 1,
            is_on_gpu,
            rollouts_at_once: 8192,
            seconds_per_pair,
            seconds_per_shard: 0.5,
        }
    }

    #[test]
    fn the_population_grows_with_gpus_but_not_with_cpus_or_their_speed() {
        let [gpu, cpu] = [facts(true, 1e-4), facts(false, 0.4)];
        let one_gpu = fleet_population(std::slice::from_ref(&gpu), None);
        assert_eq!(fleet_population(&[cpu.clone(), gpu, facts(true, 3e-4)], None), 2 * one_gpu);
        assert_eq!(fleet_population(&[facts(false, 0.01), cpu.clone()], None), fleet_population(&[cpu], None));
        assert_eq!(fleet_population(&vec![facts(true, 1e-4); 4096], None), 2 * MAX_PAIRS);
    }

    #[test]
    fn a_step_takes_one_overhead_however_many_workers_share_it() {
        assert!((step_seconds(&vec![facts(true, 0.01); 4], 800) - 1.5).abs() < 1e-9);
    }

    #[test]
    fn a_short_run_holds_out_less() {
        let held_out = |data, rollouts| DataSizes { data, valid: None }.held_out(rollouts);
        assert_eq!(
            [(8192, 384), (8192, 8), (8192, 1 << 20), (100, 384), (2, 384)].map(|it| held_out(it.0, it.1)),
            [96, 32, 512, 10, 1]
        );
    }
}
