//! Pretraining EGG, as a coordinator sees it.

use brood_es::{Advantages, Costs, Direction, HeldOut, Objective, Profile, json_object};

use crate::loss::{MAX_BYTE_LOSS, SCORE_WINDOW, UNITS_PER_BIT};
use crate::settings::{Rule, Settings};

/// The name of this task, in run folders and on the wire.
pub const TASK: &str = "egg";

impl Settings {
    /// The run that these settings describe.
    pub fn profile(&self) -> Profile {
        let bytes_per_pair = 2 * u64::from(self.seq_len);
        Profile {
            task: TASK,
            settings: json_object(self),
            shown_settings: self.shown(),
            steps: self.steps,
            time_budget: None,
            pairs: self.pairs(),
            seed_stream: self.seed_stream(),
            schedule: self.schedule(),
            // An advantage is the difference of two members' losses, so it is no larger than one of them.
            advantages: Advantages::Integers { limit: self.seq_len * MAX_BYTE_LOSS, shaping: self.shaping() },
            objective: Objective {
                name: "loss",
                unit: "bits per byte",
                key: "bits_per_byte",
                direction: Direction::Minimize,
                scale: UNITS_PER_BIT.into(),
                term_range: 0.0..=MAX_BYTE_LOSS.into(),
                terms_per_pair: bytes_per_pair,
            },
            costs: Costs {
                tokens_per_pair: bytes_per_pair,
                // A pair's votes take one multiply-add for each weight, as a token does.
                tokens_per_vote: 1,
                // A weight takes four bytes in the state and one in the model.
                state_bytes: 8 * self.shape.parameters() + (1 << 20),
            },
            held_out: HeldOut { tokens_per_item: SCORE_WINDOW as u64, min_sample_items: 48, count_key: "bytes" },
            has_snapshots: true,
            has_all_reduce: true,
            has_rollouts: false,
        }
    }

    fn shown(&self) -> Vec<(&'static str, String)> {
        let Settings { shape, population, seq_len, steps, recipe, rule, rate, noise_scale, weight_decay, seed, .. } =
            *self;
        let mut shown = vec![
            ("parameters", shape.parameters().to_string()),
            ("layers", shape.layers().to_string()),
            ("hidden", shape.hidden().to_string()),
            ("population", population.to_string()),
            ("seq-len", seq_len.to_string()),
            ("steps", steps.to_string()),
            ("recipe", recipe.to_string()),
            ("rule", rule.to_string()),
        ];
        if rule == Rule::Accumulate {
            shown.extend([("rate", rate.to_string()), ("weight-decay", weight_decay.to_string())]);
        }
        shown.extend([("noise-scale", noise_scale.to_string()), ("seed", seed.to_string())]);
        shown
    }
}
