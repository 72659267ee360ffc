//! Chooses a token from logits on the host. It is the reference for `sampler.cu`.
//!
//! Probabilities become integers before they are added, so no sum depends on its order.

use multiversion::multiversion;

use super::SamplingParams;
use super::exponential::exp;

/// The weight of the most probable token. A whole vocabulary of them fits in 60 bits.
const FULL_WEIGHT: f32 = (1u64 << 40) as f32;
/// The tokens that are weighed at a time.
const PIECE: usize = 256;

/// The natural log-probability of `id` under `logits`. It is not finite if they are not.
pub fn logprob(logits: &[f32], id: u32) -> f32 {
    let top = greatest(logits);
    let total = logits.chunks(PIECE).map(|logits| mass(&weigh(logits, top, 1.0))).sum::<u64>();
    logits[id as usize] - top - (total as f64 / f64::from(FULL_WEIGHT)).ln() as f32
}

/// The KL divergence of the distribution of `logits` from that of `reference`, in nats.
pub fn kl_divergence(reference: &[f32], logits: &[f32]) -> f64 {
    let [reference_shift, shift] = [reference, logits].map(|logits| logprob(logits, 0) - logits[0]);
    let term = |(&reference, &logit): (&f32, &f32)| {
        f64::from(exp(reference + reference_shift) * (reference - logit + (reference_shift - shift)))
    };
    reference.iter().zip(logits).map(term).sum::<f64>().max(0.0)
}

/// It is NaN if any of them is.
#[multiversion(targets("x86_64+avx2"))]
fn greatest(logits: &[f32]) -> f32 {
    // This makes the bits of floats order as the floats do, and undoes itself.
    let ordered = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let key = |logit: &f32| if logit.is_nan() { i32::MAX } else { ordered(logit.to_bits() as i32) };
    f32::from_bits(ordered(logits.iter().map(key).fold(i32::MIN, i32::max)) as u32)
}

/// Each token's probability times a constant, rounded down. NaN counts as 0.
fn weights(logits: &[f32], top: f32, temperature: f32) -> Vec<u64> {
    let mut weights = Vec::with_capacity(logits.len());
    for logits in logits.chunks(PIECE) {
        weights.extend_from_slice(&weigh(logits, top, temperature)[..logits.len()]);
    }
    weights
}

/// The [`weights`] of one piece, and then zeros.
#[multiversion(targets("x86_64+avx2"))]
fn weigh(logits: &[f32], top: f32, temperature: f32) -> [u64; PIECE] {
    // AVX2 cannot convert to 64-bit integers, but adding this to a whole number leaves it in the low bits.
    const SHIFT: f64 = (1u64 << 52) as f64;
    let (mut wholes, mut weights) = ([0.0; PIECE], [0; PIECE]);
    // In one loop, the 64-bit results would halve the exponentials in a register.
    for (whole, logit) in wholes.iter_mut().zip(logits) {
        *whole = (exp((logit - top) / temperature) * FULL_WEIGHT).floor().max(0.0);
    }
    for (weight, &whole) in weights.iter_mut().zip(&wholes) {
        *weight = (f64::from(whole) + SHIFT).to_bits() - SHIFT.to_bits();
    }
    weights
}

/// Orders tokens: a greater logit ranks higher, and then a lower id.
fn rank(id: usize, logit: f32) -> u64 {
    let bits = (logit + 0.0).to_bits();
    u64::from(if bits >> 31 == 0 { bits | 1 << 31 } else { !bits }) << 32 | u64::from(!(id as u32))
}

fn id_of(rank: u64) -> usize {
    !rank as u32 as usize
}

impl SamplingParams {
    /// The token that a device would sample from `logits`.
    pub fn token(&self, logits: &[f32]) -> u32 {
        let top = greatest(logits);
        if self.temperature == 0.0 {
            return logits.iter().position(|&logit| logit == top).unwrap_or(0) as u32;
        }
        let mut weights = weights(logits, top, self.temperature);
        self.narrow(logits, &mut weights);
        let point = ((u128::from(self.random) * u128::from(mass(&weights))) >> 64) as u64;
        let mut sum = 0;
        let passes_point = |weight: &u64| {
            sum += weight;
            sum > point
        };
        weights.iter().position(passes_point).unwrap_or(0) as u32
    }

    /// Takes the weight from the tokens that top-k and top-p leave out.
    fn narrow(&self, logits: &[f32], weights: &mut [u64]) {
        let top_k = Some(self.top_k as usize).filter(|top_k| (1..logits.len()).contains(top_k));
        if top_k.is_none() && self.top_p >= 1.0 {
            return;
        }
        let mut ranks: Vec<_> = logits.iter().enumerate().map(|(id, &logit)| rank(id, logit)).collect();
        let mut kept = top_k.unwrap_or(ranks.len());
        if kept < ranks.len() {
            ranks.select_nth_unstable_by_key(kept, |rank| !rank);
        }
        if self.top_p < 1.0 {
            kept = nucleus(&mut ranks[..kept], weights, self.top_p);
        }
        ranks[kept..].iter().for_each(|&rank| weights[id_of(rank)] = 0);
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

fn mass(weights: &[u64]) -> u64 {
    weights.iter().sum()
}

/// Brings to the front the fewest of the most probable tokens that hold `share` of the weight, and counts them. It
/// halves the undecided tokens again and again, which takes less than to sort them.
fn nucleus(ranks: &mut [u64], weights: &[u64], share: f32) -> usize {
    let mass = |ranks: &[u64]| ranks.iter().map(|&rank| weights[id_of(rank)]).sum::<u64>();
    let mut lacking = ((f64::from(share) * mass(ranks) as f64) as u64).max(1);
    let (mut too_few, mut enough) = (0, ranks.len());
    while enough - too_few > 1 {
        let middle = too_few.midpoint(enough);
        ranks[too_few..enough].select_nth_unstable_by_key(middle - too_few, |rank| !rank);
        match mass(&ranks[too_few..middle]) {
            more if more < lacking => (too_few, lacking) = (middle, lacking - more),
            _ => enough = middle,
        }
    }
    enough
}

#[cfg(test)]
mod tests {
    use brood_es::noise::split_mix;

    use super::*;

    #[test]
    fn a_nucleus_is_the_start_of_a_full_sort() {
        for seed in 0..200 {
            let logits: Vec<_> = (0..=seed).map(|id| f32::from(split_mix(seed, id) as i8) / 16.0).collect();
            let (weights, share) = (weights(&logits, greatest(&logits), 1.0), (seed % 10) as f32 / 10.0);
            let mut ranks: Vec<_> = logits.iter().enumerate().map(|(id, &logit)| rank(id, logit)).collect();
            let kept = nucleus(&mut ranks, &weights, share);
            assert!(ranks[..kept].iter().min() > ranks[kept..].iter().max());
            ranks.sort_by_key(|rank| !rank);
            let held = |count: usize| ranks[..count].iter().map(|&rank| weights[id_of(rank)]).sum::<u64>();
            let goal = ((f64::from(share) * mass(&weights) as f64) as u64).max(1);
            assert!(held(kept - 1) < goal && goal <= held(kept), "{seed}");
        }
    }

    #[test]
    fn the_divergence_is_that_of_its_formula() {
        let [reference, other] =
            [[0.5f32, 0.25, 0.25], [0.125, 0.125, 0.75]].map(|shares| shares.map(|share| share.ln() + 3.0));
        let expected = 0.5 * 4f64.ln() + 0.25 * 2f64.ln() - 0.25 * 3f64.ln();
        assert!((kl_divergence(&reference, &other) - expected).abs() < 1e-6);
        assert_eq!(kl_divergence(&other, &other), 0.0);
    }

    #[test]
    fn damaged_logits_give_a_token_whose_logprob_is_not_finite() {
        for damage in [f32::NAN, -f32::NAN, f32::INFINITY] {
            let logits = [1.0, -2.0, damage, 3.0];
            for sampling in
                [SamplingParams::GREEDY, SamplingParams { temperature: 1.0, top_k: 3, top_p: 0.5, random: u64::MAX }]
            {
                assert!(!logprob(&logits, sampling.token(&logits)).is_finite(), "{damage}");
            }
        }
        assert_eq!(logprob(&[f32::NEG_INFINITY, -3.0], 1), 0.0);
    }
}
