//! The versions of the recipe, and how each treats a tensor.

use std::fmt;
use std::str::FromStr;

use brood_es::fixed::{exp2, log2};
use brood_es::{Q16, SettingsError};
use serde::{Deserialize, Serialize};

use crate::role::Role;
use crate::shape::Shape;
use crate::shard::Windows;

/// A version of the first weights, noise, shaping, update and schedule. Any change to a run's bits is a new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub enum Recipe {
    /// All matrices are alike, as are all gains and all biases.
    One = 1,
    /// Each role has its own treatment, and the head starts from the text's byte frequencies.
    #[default]
    Two = 2,
    /// As recipe 2, but a pair's members read different windows, and each GRU starts with four times its input.
    Three = 3,
}

/// How a recipe treats the tensors of one role.
#[derive(Clone, Copy)]
pub(crate) struct RoleSettings {
    /// A matrix starts uniform within plus and minus this, and a gain or a bias starts at it.
    pub init: i32,
    /// In percent of the run's noise scale. Matrices that share their `a` must have the same.
    pub noise: u32,
    /// In percent of the run's learning rate.
    pub rate: i64,
    /// In percent of the run's weight decay.
    pub decay: i64,
}

/// Below 0.3 the perturbation of a gain or a bias rounds to nothing.
pub(crate) const MIN_NOISE: Q16 = Q16(19661);

impl Recipe {
    pub(crate) const fn for_role(self, role: Role) -> RoleSettings {
        use Role::*;
        let (init, noise, rate, decay) = match (self, role) {
            // A move of the input's weights then does four times as much. Without that they lag the rest of the model.
            (Self::Three, GruNorm) => (64, 50, 20, 0),
            // Each byte stands out from what the layers add to it.
            (Self::Two | Self::Three, Embedding) => (64, 100, 100, 100),
            // At the full rate gains shrink to mute the early noise, and the layers behind them stop learning.
            (Self::Two | Self::Three, HeadNorm | GruNorm) => (16, 50, 20, 0),
            // Gates start three quarters open.
            (Self::Two | Self::Three, Bf) => (64, 100, 100, 0),
            // At the full rate noise alone grows these until the state is chaotic, which drowns every vote.
            (Self::Two | Self::Three, Uf | Uh) => (15, 100, 50, 100),
            // Saturation is all that makes the MLP more than a linear map. `down` is small to match its input.
            (Self::Two | Self::Three, MlpNorm) => (100, 50, 20, 0),
            (Self::Two | Self::Three, Down) => (3, 30, 20, 100),
            (_, HeadNorm | GruNorm | MlpNorm) => (16, 100, 100, 0),
            (_, Bf | Bh) => (0, 100, 100, 0),
            _ => (15, 100, 100, 100),
        };
        // What noise does to a loss beyond first order cancels only on one window, so cohorts want less of it.
        let noise = if matches!(self.windows(), Windows::ByCohort) { noise * 7 / 10 } else { noise };
        RoleSettings { init, noise, rate, decay }
    }

    /// 1.8·(steps/1000)^−0.3·(population/16384)^0.18: longer runs and noisier votes want smaller moves. Recipe 3 has
    /// 1.4 and 0.08 in place of 1.8 and 0.18.
    ///
    /// The part of a move that is not noise grows with rate·√(tokens in a step), and training diverges when that is
    /// large. So the rate stops at S·√(2²⁰/tokens), where S is 2.25 under recipe 1 and 12 under later ones, and at 2.5. A
    /// window counts up to 64 bytes: longer ones added less.
    ///
    /// Linear layers shift by whole bits, so at a width of 128 a weight does √2 less than at 64 or 256. Later recipes then
    /// move it that much further.
    pub(crate) fn default_rate(self, shape: Shape, steps: u64, population: u32, seq_len: u64) -> Q16 {
        // The slack is in Q32, from 1 up to 4.
        let (stable_quarters, slack) = match self {
            Self::One => (9, 1 << 32),
            Self::Two | Self::Three => (48, (1 << (2 * (shape.head().shift() - 4) + 32)) / shape.hidden() as u64),
        };
        let (tenths, population_percent) = match self {
            Self::One | Self::Two => (18, 18),
            Self::Three => (14, 8),
        };
        let exponent =
            (population_percent * (log2(population.into()) - log2(16_384)) - 30 * (log2(steps) - log2(1000))) / 100;
        let stable = exp2((log2(1 << 20) - log2(u64::from(population) * seq_len.min(64))) / 2) * stable_quarters / 4;
        let rate = (exp2(exponent) * tenths / 10).min(stable).min(5 << 15);
        Q16(((rate * u64::isqrt(slack)) >> 16) as u32)
    }

    pub(crate) const fn windows(self) -> Windows {
        match self {
            Self::One | Self::Two => Windows::ByPair,
            Self::Three => Windows::ByCohort,
        }
    }

    /// One role's noise scale, given the run's.
    pub(crate) fn noise(self, role: Role, run: Q16) -> Q16 {
        let scale = Q16(run.0 * self.for_role(role).noise / 100);
        if role.is_matrix() { scale } else { scale.max(MIN_NOISE) }
    }
}

impl TryFrom<u32> for Recipe {
    type Error = SettingsError;

    fn try_from(version: u32) -> Result<Self, SettingsError> {
        let found = [Self::One, Self::Two, Self::Three].into_iter().find(|&recipe| recipe as u32 == version);
        found.ok_or_else(|| SettingsError::new(format!("the run uses recipe {version}, which needs a newer brood")))
    }
}

impl From<Recipe> for u32 {
    fn from(recipe: Recipe) -> u32 {
        recipe as u32
    }
}

impl FromStr for Recipe {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, SettingsError> {
        let found = text.parse::<u32>().ok().and_then(|version| version.try_into().ok());
        found.ok_or_else(|| SettingsError::new(format!("unknown recipe {text:?}; use 1, 2 or 3")))
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        u32::from(*self).fmt(f)
    }
}
