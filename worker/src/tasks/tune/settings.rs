//! A tuning run's settings, and the run that they describe to a coordinator.

use std::path::PathBuf;

use brood_es::noise::split_mix;
use brood_es::{Advantages, Costs, Direction, HeldOut, Objective, Profile, Q16, Schedule, StepSeed, json_object};
use brood_models::Sampling;
use brood_models::tune::{MAX_PAIRS, Recipe};
use brood_reward::{Identity, OnError};
use serde::{Deserialize, Serialize};

/// The name of this task, in run folders and on the wire.
pub const TASK: &str = "tune";

/// A larger reward counts as this one, so that sums of them stay finite.
pub(super) const MAX_REWARD: f64 = 1e300;

/// How prompts are laid out and answered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    /// A system message for every prompt that has none. It makes a prompt of plain text a user's message.
    pub system: Option<String>,
    /// A JSON object of variables for the chat template.
    pub chat_template_kwargs: Option<String>,
    /// The most new tokens in an answer.
    pub max_tokens: usize,
    /// For the members' answers. Held-out prompts are always answered greedily.
    pub temperature: f64,
    /// An answer ends before any of these.
    pub stop: Vec<String>,
}

impl Generation {
    pub(super) fn sampling(&self, temperature: f64) -> Sampling {
        let mut sampling = Sampling::default();
        sampling.max_tokens = self.max_tokens;
        sampling.temperature = temperature;
        sampling.stop = self.stop.clone();
        sampling
    }
}

/// How the rewards' values are combined, and what their failure does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RewardPolicy {
    /// One for each reward, or none for weights of 1.
    pub reward_weights: Vec<f64>,
    /// In seconds.
    pub reward_timeout: f64,
    /// Whether an answer that a reward fails on stops the run.
    pub on_reward_error: OnError,
}

/// All that a worker needs in order to open a run's model and try it. The rest follows from what it finds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    /// A checkpoint's folder or a hub id. A worker may have its own copy, since the run goes by the base's hash.
    pub model: PathBuf,
    /// In place of the model's own.
    pub tokenizer: Option<PathBuf>,
    /// The format that members run in, if it is not the base's.
    pub dtype: Option<String>,
    #[serde(flatten)]
    #[allow(missing_docs)]
    pub generation: Generation,
    /// What each worker's own rewards must be.
    pub rewards: Vec<Identity>,
    #[serde(flatten)]
    #[allow(missing_docs)]
    pub policy: RewardPolicy,
}

/// A run, with every default resolved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    #[serde(flatten)]
    #[allow(missing_docs)]
    pub setup: Setup,
    /// Members in a step, two to a pair.
    pub population: u32,
    /// With `minutes`, only the first estimate.
    pub steps: u64,
    /// A budget for the steps' time.
    pub minutes: Option<Q16>,
    /// Decides the noise, and each pair's prompt.
    pub seed: u64,
    /// The noise, the learning rate and the decay.
    pub recipe: Recipe,
    /// The tokens that every prompt starts with. They are read without noise.
    pub prefix_tokens: usize,
    /// The prompts that are scored and not trained on.
    pub held_out: u32,
    /// The mean length of a few of the base's answers. It only serves to guess at times.
    pub base_answer_tokens: u64,
    /// Of the weights on a device, with their base and deltas. It serves the same.
    pub weight_bytes: usize,
}

impl Setup {
    /// The throwaway run in which the first workers open the model and report on it. It takes no step.
    pub fn profile(&self) -> Profile {
        Profile {
            task: TASK,
            settings: json_object(self),
            shown_settings: Vec::new(),
            steps: 0,
            time_budget: None,
            pairs: 1,
            seed_stream: 0,
            schedule: Schedule::LinearDecay(Q16::default()),
            advantages: Advantages::Floats,
            objective: Objective {
                name: "reward",
                unit: "",
                key: "reward",
                direction: Direction::Maximize,
                scale: 1.0,
                term_range: -2.0 * MAX_REWARD..=2.0 * MAX_REWARD,
                terms_per_pair: 2,
            },
            costs: Costs { tokens_per_pair: 2, tokens_per_vote: 1, state_bytes: 0 },
            held_out: HeldOut { tokens_per_item: 1, min_sample_items: 1, count_key: "prompts" },
            has_snapshots: false,
            has_all_reduce: false,
            has_rollouts: true,
        }
    }
}

impl Settings {
    /// The antithetic pairs of a step.
    pub fn pairs(&self) -> u32 {
        self.population / 2
    }

    /// Refuses what the arithmetic cannot hold, as an edited file or a newer release may ask.
    pub fn check(&self) -> brood_models::Result<()> {
        if !(1..=MAX_PAIRS).contains(&self.pairs()) || self.held_out == 0 {
            return Err(brood_models::Error::Input("the run's settings are damaged".into()));
        }
        self.recipe.check()
    }

    fn seed_stream(&self) -> u64 {
        split_mix(self.seed, 1)
    }

    /// The seed of a step, counted from 0.
    pub fn step_seed(&self, step: u64) -> StepSeed {
        StepSeed::of_step(self.seed_stream(), step)
    }

    /// The run that these settings describe.
    pub fn profile(&self) -> Profile {
        let usual = self.setup.profile();
        let answer_tokens = self.base_answer_tokens.max(1);
        Profile {
            settings: json_object(self),
            shown_settings: self.shown(),
            steps: self.steps,
            time_budget: self.minutes.map(|minutes| 60.0 * f64::from(minutes)),
            pairs: self.pairs(),
            seed_stream: self.seed_stream(),
            schedule: Schedule::LinearDecay(self.recipe.learning_rate.try_into().unwrap_or_default()),
            costs: Costs { tokens_per_pair: 2 * answer_tokens, state_bytes: self.weight_bytes, ..usual.costs },
            held_out: HeldOut { tokens_per_item: answer_tokens, ..usual.held_out },
            ..usual
        }
    }

    fn shown(&self) -> Vec<(&'static str, String)> {
        let Setup { model, dtype, generation, rewards, .. } = &self.setup;
        let names: Vec<&str> = rewards.iter().map(|reward| reward.name.as_str()).collect();
        let mut shown = vec![
            ("model", model.display().to_string()),
            ("reward", names.join(", ")),
            ("population", self.population.to_string()),
            self.minutes.map_or(("steps", self.steps.to_string()), |minutes| ("minutes", minutes.to_string())),
            ("max-tokens", generation.max_tokens.to_string()),
            ("temperature", generation.temperature.to_string()),
            ("rate", format!("{:.4}", self.recipe.learning_rate)),
            ("noise", format!("{:.4}", self.recipe.noise)),
            ("weight-decay", self.recipe.weight_decay.to_string()),
            ("seed", self.seed.to_string()),
        ];
        shown.extend(dtype.clone().map(|dtype| ("dtype", dtype)));
        shown
    }
}
