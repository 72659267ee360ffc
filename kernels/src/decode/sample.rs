//! Chooses a token from logits on the host. `sample.cu` is its twin.
//!
//! Probabilities become integers before they are added, so no sum depends on its order.

use super::Draw;

/// The weight of the likeliest token. A whole vocabulary of them fits in 60 bits.
const FULL_WEIGHT: f32 = (1u64 << 40) as f32;

/// The natural log-probability of `id` under `logits`. It is not finite if they are not.
pub fn logprob(logits: &[f32], id: u32) -> f32 {
    let top = greatest(logits);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - top).exp())).sum();
    logits[id as usize] - top - total.ln() as f32
}

fn greatest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// Orders tokens: a greater logit ranks higher, and then a lower id.
fn rank(id: usize, logit: f32) -> u64 {
    let bits = (logit + 0.0).to_bits();
    u64::from(if bits >> 31 == 0 { bits | 1 << 31 } else { !bits }) << 32 | u64::from(!(id as u32))
}

impl Draw {
    /// The token that a device would draw from `logits`.
    pub fn token(&self, logits: &[f32]) -> u32 {
        let ranks = || logits.iter().enumerate().map(|(id, &logit)| rank(id, logit));
        if self.temperature == 0.0 {
            return ranks().max().map_or(0, |rank| !rank as u32);
        }
        let top = greatest(logits);
        let weight = |logit: &f32| (((logit - top) / self.temperature).exp() * FULL_WEIGHT) as u64;
        let mut kept: Vec<(u64, u64)> = ranks().zip(logits.iter().map(weight)).collect();
        self.narrow(&mut kept);
        let point = (u128::from(self.random) * u128::from(mass(&kept))) >> 64;
        kept.get(reaching(&kept, point as u64 + 1)).map_or(0, |&(rank, _)| !rank as u32)
    }

    /// Applies top-k and top-p to tokens' ranks and weights, and leaves those that stay in the order of their ids.
    fn narrow(&self, kept: &mut Vec<(u64, u64)>) {
        let (top_k, likeliest_first) = (self.top_k as usize, |&(rank, _): &(u64, u64)| !rank);
        if (1..kept.len()).contains(&top_k) {
            kept.select_nth_unstable_by_key(top_k, likeliest_first);
            kept.truncate(top_k);
        }
        if self.top_p < 1.0 {
            kept.sort_unstable_by_key(likeliest_first);
            let goal = (f64::from(self.top_p) * mass(kept) as f64) as u64;
            kept.truncate(reaching(kept, goal.max(1)) + 1);
        }
        kept.sort_unstable_by_key(|&(rank, _)| !rank as u32);
    }

    pub(super) fn check(&self) -> Result<(), String> {
        if self.temperature.is_nan() || self.temperature < 0.0 {
            Err(format!("temperature is {}, but must be 0 or more", self.temperature))
        } else if !(0.0..=1.0).contains(&self.top_p) {
            Err(format!("top-p is {}, but must be from 0 to 1", self.top_p))
        } else {
            Ok(())
        }
    }
}

fn mass(tokens: &[(u64, u64)]) -> u64 {
    tokens.iter().map(|&(_, weight)| weight).sum()
}

/// The index at which the running sum of weights reaches `goal`.
fn reaching(tokens: &[(u64, u64)], goal: u64) -> usize {
    let mut sum = 0;
    let falls_short = |&&(_, weight): &&(u64, u64)| {
        sum += weight;
        sum < goal
    };
    tokens.iter().take_while(falls_short).count()
}
