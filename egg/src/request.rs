//! What a user asks for, and how presets and defaults turn that into settings.

use std::fmt;
use std::str::FromStr;

use brood_es::{Change, MAX_POPULATION, Q16, SettingsError, check_population, within};
use serde::{Deserialize, Serialize};

use crate::auto::{self, Budget, Fleet};
use crate::recipe::Recipe;
use crate::settings::{Rule, Settings};
use crate::shape::Shape;

/// A model size with a population, a window and a budget that suit it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    /// Follows from the budget, the fleet and the corpus.
    Auto,
    /// For a laptop.
    Tiny,
    /// For one GPU.
    #[default]
    Small,
    /// For several GPUs.
    Large,
}

struct Defaults {
    layers: u64,
    hidden: u64,
    population: u64,
    seq_len: u64,
    steps: u64,
}

impl Preset {
    /// For `auto` they are those of the throwaway run that measures so many `workers`.
    fn defaults(self, workers: u32) -> Defaults {
        match self {
            Self::Auto => {
                let population = (65_536 * u64::from(workers)).min(MAX_POPULATION);
                Defaults { layers: 1, hidden: 128, population, seq_len: 32, steps: 1000 }
            }
            Self::Tiny => Defaults { layers: 1, hidden: 64, population: 1024, seq_len: 32, steps: 1000 },
            Self::Small => Defaults { layers: 4, hidden: 128, population: 16_384, seq_len: 64, steps: 10_000 },
            Self::Large => Defaults { layers: 6, hidden: 256, population: 65_536, seq_len: 100, steps: 10_000 },
        }
    }
}

impl FromStr for Preset {
    type Err = SettingsError;

    fn from_str(name: &str) -> Result<Self, SettingsError> {
        let found = [Self::Auto, Self::Tiny, Self::Small, Self::Large].into_iter().find(|it| it.to_string() == name);
        found.ok_or_else(|| SettingsError::new(format!("unknown preset {name:?}; use auto, tiny, small or large")))
    }
}

impl fmt::Display for Preset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Tiny => "tiny",
            Self::Small => "small",
            Self::Large => "large",
        })
    }
}

/// The settings that a user gave. [`Settings`] says what each means; the rest come from the preset.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Request {
    pub preset: Option<Preset>,
    pub hidden: Option<u64>,
    pub layers: Option<u64>,
    pub population: Option<u64>,
    /// Times the workers that a new run waits for, instead of `population`.
    pub population_per_worker: Option<u64>,
    pub seq_len: Option<u64>,
    pub steps: Option<u64>,
    /// Instead of `steps`: as many whole steps as fit.
    pub tokens: Option<u64>,
    /// Instead of `steps`: as many as fit at the speed measured when the run is new.
    pub minutes: Option<Q16>,
    pub recipe: Option<Recipe>,
    pub rule: Option<Rule>,
    pub rate: Option<Q16>,
    pub noise_scale: Option<Q16>,
    pub weight_decay: Option<Q16>,
    pub seed: Option<u64>,
}

/// The trained model that a run starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// Its width and depth, which become the run's.
    pub shape: Shape,
    /// The digest of the first state.
    pub digest: u64,
}

/// What resolving needs to know beyond the request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Context {
    /// The workers that a new run waits for.
    pub workers: u32,
    /// The model to start from, if not a random one.
    pub origin: Option<Origin>,
    /// The measured speed, for a budget in minutes. Without it such a budget resolves to the preset's steps.
    pub tokens_per_second: Option<f64>,
}

impl Default for Context {
    fn default() -> Self {
        Self { workers: 1, origin: None, tokens_per_second: None }
    }
}

/// About 0.0004.
const DEFAULT_WEIGHT_DECAY: Q16 = Q16(26);

/// The budget of `auto` where none is given.
const DEFAULT_MINUTES: Q16 = Q16(5 << 16);

impl Request {
    /// Whether the fleet must be measured, and the request [planned](Self::planned), before it is resolved.
    pub fn is_auto(&self) -> bool {
        self.preset == Some(Preset::Auto)
    }

    /// Gives `auto` its default budget if it has none, to be stored and compared like one that was given.
    pub fn with_budget(mut self) -> Self {
        if self.is_auto() && self.steps.or(self.tokens).is_none() {
            self.minutes.get_or_insert(DEFAULT_MINUTES);
        }
        self
    }

    /// This request, with the choices of `auto` for what it leaves open. `--steps` does not say how large a step should
    /// be, so it gets those of the default budget.
    pub fn planned(&self, fleet: &Fleet, corpus_bytes: u64, context: &Context) -> Result<Self, SettingsError> {
        let minutes = self.minutes.unwrap_or(DEFAULT_MINUTES);
        let budget = self.tokens.map_or(Budget::Seconds(60.0 * f64::from(minutes)), Budget::Tokens);
        let suited = fleet.shape(budget, corpus_bytes);
        let defaults = Defaults { hidden: suited.hidden() as u64, ..Preset::Auto.defaults(context.workers) };
        let shape = self.resolve_shape(&defaults, context.origin)?;
        let seq_len = self.seq_len.unwrap_or(fleet.window(corpus_bytes));
        let mut planned = Self {
            hidden: Some(shape.hidden() as u64),
            layers: Some(shape.layers() as u64),
            seq_len: Some(seq_len),
            ..self.clone()
        };
        if self.population.or(self.population_per_worker).is_none() {
            planned.population = Some(fleet.population(fleet.tokens(budget, shape), seq_len));
        }
        Ok(planned)
    }

    /// The throwaway run on which `auto` measures the fleet. Its population may be too large for a budget in tokens.
    pub fn probe(&self) -> Self {
        Self { tokens: None, ..self.clone() }
    }

    /// Fills in what was not asked for, and checks the result.
    pub fn resolve(&self, context: &Context) -> Result<Settings, SettingsError> {
        let defaults = self.preset.unwrap_or_default().defaults(context.workers);
        let population = self.resolve_population(&defaults, context.workers)?;
        let seq_len = within("seq-len", self.seq_len.unwrap_or(defaults.seq_len), 1, Settings::MAX_SEQ_LEN)?;
        let steps = self.resolve_steps(&defaults, u64::from(population) * seq_len, context.tokens_per_second)?;
        let rule = self.rule.unwrap_or_default();
        let recipe = self.recipe.unwrap_or(match rule {
            Rule::Threshold => Recipe::One,
            Rule::Accumulate if self.is_auto() => Recipe::Three,
            Rule::Accumulate => Recipe::default(),
        });
        let shape = self.resolve_shape(&defaults, context.origin)?;
        let (rate, weight_decay) = match rule {
            Rule::Accumulate => {
                let fresh = recipe.default_rate(shape, steps, population, seq_len);
                // A trained model has less far to go, and more to lose.
                let suited = if context.origin.is_some() { Q16(fresh.0 / 2) } else { fresh };
                let decay = if self.is_auto() { auto::weight_decay(steps) } else { DEFAULT_WEIGHT_DECAY };
                (self.rate.unwrap_or(suited), self.weight_decay.unwrap_or(decay))
            }
            Rule::Threshold if self.rate.or(self.weight_decay).is_none() => (Q16(0), Q16(0)),
            Rule::Threshold => return Err(SettingsError::new("the threshold rule takes no rate and no weight-decay")),
        };
        let settings = Settings {
            recipe,
            shape,
            population,
            seq_len: seq_len as u32,
            steps,
            rule,
            rate,
            noise_scale: self.noise_scale.unwrap_or(Q16::ONE),
            weight_decay,
            seed: self.seed.unwrap_or(0),
            origin: context.origin.map(|origin| origin.digest),
            prior: None,
        };
        settings.checked()
    }

    /// How this request differs from a run that `first` started and that resolved to `run`. What came from the number
    /// of workers, a measured speed, or a default rate or recipe is reused, so the same command always resumes.
    pub fn changes(&self, first: &Self, run: &Settings) -> Result<Vec<Change>, SettingsError> {
        let origin = run.origin.map(|digest| Origin { shape: run.shape, digest });
        let context = Context { origin, ..Context::default() };
        let mut changes = Vec::new();
        let mut compare = |name, was: String, now: String| {
            if was != now {
                changes.push(Change { name, was, now });
            }
        };
        let unset = || "not set".to_owned();

        // The run's recipe may lack another rule, and then the change of rule is what to report.
        let reused = (self.rule.unwrap_or(run.rule) == run.rule).then_some(run.recipe);
        let mut pinned = Self { recipe: self.recipe.or(reused), ..self.clone() };
        if self.is_auto() {
            compare("preset", first.preset.unwrap_or_default().to_string(), Preset::Auto.to_string());
            pinned.reuse_plan(run);
        }
        if let (Some(now), None) = (self.population_per_worker, self.population) {
            compare(
                "population-per-worker",
                first.population_per_worker.map_or_else(unset, |n| n.to_string()),
                now.to_string(),
            );
            pinned.population_per_worker = None;
            pinned.population = Some(run.population.into());
        }
        if let (Some(now), None) = (self.minutes, self.steps) {
            compare("minutes", first.minutes.map_or_else(unset, |minutes| minutes.to_string()), now.to_string());
            pinned.minutes = None;
            pinned.steps = Some(run.steps);
        }
        let now = pinned.resolve(&context)?;
        compare("layers", run.shape.layers().to_string(), now.shape.layers().to_string());
        compare("hidden", run.shape.hidden().to_string(), now.shape.hidden().to_string());
        compare("population", run.population.to_string(), now.population.to_string());
        compare("seq-len", run.seq_len.to_string(), now.seq_len.to_string());
        compare("steps", run.steps.to_string(), now.steps.to_string());
        compare("recipe", run.recipe.to_string(), now.recipe.to_string());
        compare("rule", run.rule.to_string(), now.rule.to_string());
        if self.rate.or(first.rate).is_some() {
            compare("rate", run.rate.to_string(), now.rate.to_string());
        }
        if self.weight_decay.or(first.weight_decay).is_some() || (first.is_auto() && !self.is_auto()) {
            compare("weight-decay", run.weight_decay.to_string(), now.weight_decay.to_string());
        }
        compare("noise-scale", run.noise_scale.to_string(), now.noise_scale.to_string());
        compare("seed", run.seed.to_string(), now.seed.to_string());
        Ok(changes)
    }

    /// Takes from a `run` whatever `auto` chose for it.
    fn reuse_plan(&mut self, run: &Settings) {
        self.hidden.get_or_insert(run.shape.hidden() as u64);
        self.layers.get_or_insert(run.shape.layers() as u64);
        self.seq_len.get_or_insert(run.seq_len.into());
        if self.population_per_worker.is_none() {
            self.population.get_or_insert(run.population.into());
        }
    }

    fn resolve_shape(&self, defaults: &Defaults, origin: Option<Origin>) -> Result<Shape, SettingsError> {
        let Some(Origin { shape, .. }) = origin else {
            return Shape::new(self.hidden.unwrap_or(defaults.hidden), self.layers.unwrap_or(defaults.layers));
        };
        for (name, asked, found) in [("hidden", self.hidden, shape.hidden()), ("layers", self.layers, shape.layers())] {
            if let Some(asked) = asked.filter(|&asked| asked != found as u64) {
                let message = format!("{name} is {asked}, but the model of --init-from is {shape}; leave out --{name}");
                return Err(SettingsError::new(message));
            }
        }
        Ok(shape)
    }

    fn resolve_population(&self, defaults: &Defaults, workers: u32) -> Result<u32, SettingsError> {
        match (self.population, self.population_per_worker) {
            (Some(_), Some(_)) => Err(SettingsError::new("give population or population-per-worker, not both")),
            (None, Some(each)) => {
                let each = check_population("population-per-worker", each)?;
                check_population("population-per-worker times workers", u64::from(each) * u64::from(workers))
            }
            (whole, None) => check_population("population", whole.unwrap_or(defaults.population)),
        }
    }

    fn resolve_steps(&self, defaults: &Defaults, per_step: u64, speed: Option<f64>) -> Result<u64, SettingsError> {
        let steps = match (self.steps, self.tokens, self.minutes) {
            (steps, None, None) => steps.unwrap_or(defaults.steps),
            (None, Some(tokens), None) if tokens < per_step => {
                let message = format!("tokens is {tokens}, but one step takes {per_step} (population × seq-len)");
                return Err(SettingsError::new(message));
            }
            (None, Some(tokens), None) => tokens / per_step,
            (None, None, Some(Q16(0))) => return Err(SettingsError::new("minutes must be more than 0")),
            (None, None, Some(minutes)) => speed.map_or(defaults.steps, |speed| {
                ((f64::from(minutes) * 60.0 * speed) as u64 / per_step).clamp(1, Settings::MAX_STEPS)
            }),
            _ => return Err(SettingsError::new("give only one of steps, tokens and minutes")),
        };
        within("steps", steps, 1, Settings::MAX_STEPS)
    }
}
