//! Draws a byte from EGG's logits, on the host.

use crate::engine::SamplingParams;

pub(super) fn draw(logits: &[f32], draw: SamplingParams) -> u32 {
    let mut ids: Vec<usize> = (0..logits.len()).collect();
    ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    if draw.temperature == 0.0 {
        return ids[0] as u32;
    }
    if draw.top_k > 0 {
        ids.truncate(draw.top_k as usize);
    }
    let running_sum = |sum: &mut f64, &id: &usize| {
        *sum += (f64::from(logits[id] - logits[ids[0]]) / f64::from(draw.temperature)).exp();
        Some(*sum)
    };
    let sums: Vec<f64> = ids.iter().scan(0.0, running_sum).collect();
    let wanted = f64::from(draw.top_p) * sums[sums.len() - 1];
    let last = sums.partition_point(|&sum| sum < wanted);
    let uniform = (draw.random >> 11) as f64 / (1u64 << 53) as f64;
    ids[sums[..last].partition_point(|&sum| sum <= uniform * sums[last])] as u32
}

/// EGG's logits lie within 6 nats of zero, so the sum needs no shift.
pub(super) fn logprob(logits: &[f32], id: u32) -> f32 {
    let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
    (f64::from(logits[id as usize]) - total.ln()) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

    fn assert_shares(temperature: f32, top_k: u32, top_p: f32, weights: [u32; 4]) {
        const DRAWS: u32 = 10_000;
        let (logits, mut counts) = (PROBABILITIES.map(|p| p.ln() + 3.0), [0; 4]);
        for number in 0..DRAWS {
            let random = brood_es::noise::split_mix(1, number.into());
            let id = draw(&logits, SamplingParams { temperature, top_k, top_p, random });
            assert!((logprob(&logits, id) - PROBABILITIES[id as usize].ln()).abs() < 1e-6);
            counts[id as usize] += 1;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = DRAWS * weight / weights.iter().sum::<u32>();
            assert!(expected.abs_diff(count) <= 4 * expected.isqrt(), "{counts:?} against {weights:?}");
        }
    }

    #[test]
    fn draws_follow_temperature_then_top_k_then_top_p() {
        assert_shares(1.0, 0, 1.0, [1, 4, 2, 3]);
        assert_shares(0.5, 9, 1.0, [1, 16, 4, 9]);
        assert_shares(1.0, 3, 1.0, [0, 4, 2, 3]);
        assert_shares(1.0, 0, 0.75, [0, 4, 2, 3]);
        assert_shares(1.0, 3, 0.75, [0, 4, 0, 3]);
        assert_shares(1.0, 0, 0.0, [0, 1, 0, 0]);
        assert_shares(1e-44, 0, 1.0, [0, 1, 0, 0]);
        assert_shares(f32::MAX, 0, 1.0, [1, 1, 1, 1]);
    }

    #[test]
    fn greedy_takes_the_lowest_of_equal_tokens() {
        assert_eq!(draw(&[0.0, 2.0, 2.0, 1.0, 2.0], SamplingParams::GREEDY), 1);
    }
}
