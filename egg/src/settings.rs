//! The settings that, with the corpus and the first weights, decide a run's weights.

use std::fmt;
use std::str::FromStr;

use brood_es::noise::split_mix;
use brood_es::{PairRange, Q16, SettingsError, Shaping, StepSeed, check_population, within};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::prior::Prior;
use crate::recipe::{MIN_NOISE, Recipe};
use crate::role::ByRole;
use crate::shape::Shape;
use crate::shard::{Shard, Windows};
use crate::state::State;

/// How votes move the weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rule {
    /// Votes move Q16 master weights, and the int8 weights are their rounding.
    #[default]
    Accumulate,
    /// A weight moves by one when its votes pass a threshold, as in the EGGROLL paper.
    Threshold,
}

impl FromStr for Rule {
    type Err = SettingsError;

    fn from_str(name: &str) -> Result<Self, SettingsError> {
        let found = [Self::Accumulate, Self::Threshold].into_iter().find(|rule| rule.to_string() == name);
        found.ok_or_else(|| SettingsError::new(format!("unknown rule {name:?}; use accumulate or threshold")))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Accumulate => "accumulate",
            Self::Threshold => "threshold",
        })
    }
}

/// Resolved settings. They come from [`Request::resolve`](crate::Request::resolve) or from storage, checked both ways.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
#[non_exhaustive]
pub struct Settings {
    /// The recipe that the run started under.
    pub recipe: Recipe,
    /// The model's width and depth.
    #[serde(flatten)]
    pub shape: Shape,
    /// Members in a step, two to an antithetic pair.
    pub population: u32,
    /// Bytes that each member predicts in a step.
    pub seq_len: u32,
    /// Steps in the run.
    pub steps: u64,
    /// The update rule.
    pub rule: Rule,
    /// The first step's learning rate; 0 under the threshold rule, which has none.
    pub rate: Q16,
    /// The size of perturbations.
    pub noise_scale: Q16,
    /// The share of a matrix's weight that a step at a learning rate of 1 takes away; 0 under the threshold rule.
    pub weight_decay: Q16,
    /// Decides the first weights, the noise and the windows.
    pub seed: u64,
    /// The digest of the first state, if that came from another model. It gives the run noise and windows of its own.
    pub origin: Option<u64>,
    /// The byte frequencies that the first state holds. They are stored, so that a journal replays without the text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prior: Option<Prior>,
}

impl Settings {
    /// The longest window, in predicted bytes.
    pub const MAX_SEQ_LEN: u64 = 4096;
    /// The most steps. With the limits on the window and the population, a run's tokens are counted in 64 bits.
    pub const MAX_STEPS: u64 = 50_000_000;

    /// Pairs in a step.
    pub fn pairs(&self) -> u32 {
        self.population / 2
    }

    /// Bytes predicted in a step.
    pub fn tokens_per_step(&self) -> u64 {
        u64::from(self.population) * u64::from(self.seq_len)
    }

    /// The flags that give these settings on any fleet.
    pub fn flags(&self) -> String {
        let Self { recipe, shape, population, seq_len, steps, rule, rate, noise_scale, weight_decay, seed, .. } = self;
        let update = match rule {
            Rule::Accumulate => format!("--rate {rate} --weight-decay {weight_decay}"),
            Rule::Threshold => format!("--rule {rule}"),
        };
        format!(
            "--layers {} --hidden {} --population {population} --seq-len {seq_len} --steps {steps} --recipe {recipe} \
             {update} --noise-scale {noise_scale} --seed {seed}",
            shape.layers(),
            shape.hidden()
        )
    }

    /// The seed of a step, counted from 0.
    pub fn step_seed(&self, step: u64) -> StepSeed {
        StepSeed::of_step(self.seed_stream(), step)
    }

    pub(crate) fn seed_stream(&self) -> u64 {
        split_mix(self.seed, 2) ^ self.origin.unwrap_or(0)
    }

    /// How advantages become fitness.
    pub fn shaping(&self) -> Shaping {
        match (self.rule, self.recipe.windows()) {
            (Rule::Threshold, _) => Shaping::Sign,
            (Rule::Accumulate, Windows::ByPair) => Shaping::MeanMagnitude,
            (Rule::Accumulate, Windows::ByCohort) => Shaping::WithinCohorts,
        }
    }

    /// The work of some pairs in a step.
    pub fn shard(&self, step: u64, pairs: PairRange) -> Shard {
        let noise = ByRole::new(|role| self.recipe.noise(role, self.noise_scale));
        let windows = self.recipe.windows();
        Shard { seed: self.step_seed(step), pairs, seq_len: self.seq_len as usize, windows, noise }
    }

    /// Whether a new run needs its [`Self::prior`] set, from the text that it trains on.
    pub fn wants_prior(&self) -> bool {
        self.recipe != Recipe::One && self.origin.is_none()
    }

    /// The first state of a run that does not start from another model.
    pub fn first_state(&self) -> State {
        let mut state = State::random(self.recipe, self.shape, self.seed);
        if let Some(prior) = &self.prior {
            prior.write(self.shape, &mut state.master);
        }
        state
    }

    pub(crate) fn checked(self) -> Result<Self, SettingsError> {
        if self.rule == Rule::Threshold && self.recipe != Recipe::One {
            return Err(SettingsError::new("the threshold rule belongs to recipe 1; leave out --recipe or --rule"));
        }
        check_population("population", self.population.into())?;
        if self.recipe.windows() == Windows::ByCohort && self.pairs() < 2 {
            let cause = format!("recipe {} compares pairs with one another", self.recipe);
            return Err(SettingsError::new(format!("{cause}, so the population must be at least 4")));
        }
        within("seq-len", self.seq_len.into(), 1, Self::MAX_SEQ_LEN)?;
        within("steps", self.steps, 1, Self::MAX_STEPS)?;
        within("rate", self.rate, Q16(u32::from(self.rule == Rule::Accumulate)), Q16(16 << 16))?;
        within("noise-scale", self.noise_scale, MIN_NOISE, Q16(8 << 16))?;
        within("weight-decay", self.weight_decay, Q16(0), Q16(3277))?;
        Ok(self)
    }
}

impl Serialize for Settings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::deserialize(deserializer)?.checked().map_err(serde::de::Error::custom)
    }
}
