//! How the size of the update changes over a run.

use crate::fixed::Q16;

/// Entry `i` is the number of deviations, in Q12, that a normal variable passes on either side with probability
/// 1/(1 + i/4).
const QUANTILES: [u64; 61] = [
    0, 1038, 1764, 2318, 2763, 3132, 3447, 3721, 3963, 4178, 4373, 4550, 4712, 4861, 5000, 5129, 5249, 5362, 5469,
    5569, 5665, 5755, 5841, 5923, 6002, 6077, 6148, 6217, 6284, 6348, 6409, 6468, 6526, 6581, 6635, 6687, 6737, 6786,
    6834, 6880, 6925, 6968, 7011, 7052, 7093, 7132, 7171, 7208, 7245, 7281, 7316, 7350, 7384, 7417, 7449, 7481, 7512,
    7542, 7572, 7601, 7630,
];

/// A number that scales each step's update.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    /// A learning rate that falls linearly from this one to 0. It is the standard deviation of a weight's move.
    LinearDecay(Q16),
    /// A threshold on votes, in standard deviations of a vote of pure noise. Such a vote passes it with probability
    /// 1/(1 + 15·progress).
    RisingThreshold,
}

impl Schedule {
    /// Its value at `step`, counted from 0, of a run of so many `steps`.
    pub fn at(self, step: u64, steps: u64) -> Q16 {
        let step = step.min(steps - 1);
        let value = match self {
            Self::LinearDecay(first) => u64::from(first.0) * (steps - step) / steps,
            Self::RisingThreshold => {
                let sixteenths = step * 60 * 16 / steps;
                let (index, between) = (sixteenths as usize / 16, sixteenths % 16);
                QUANTILES[index] * (16 - between) + QUANTILES[index + 1] * between
            }
        };
        Q16(value as u32)
    }
}
