//! Who gets which pairs now?

use brood_es::PairRange;

use super::Seconds;

/// A worker that is not needed still takes part if it would be done by this many times the others' time.
const TOLERANCE: f64 = 1.1;

/// What one worker would take to do a share.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offer {
    /// Before it can start.
    pub delay: Seconds,
    /// For each granule, whole or not. More than 0.
    pub each: Seconds,
    /// The items that it does at once.
    pub granule: u32,
}

impl Offer {
    /// The items, up to `most`, that it can do by `time`.
    fn capacity(&self, time: Seconds, most: u32) -> u64 {
        (u64::from(((time - self.delay) / self.each) as u32) * u64::from(self.granule)).min(most.into())
    }
}

/// Cuts `0..items` into one range for each offer, in order, so that the last to finish does so soonest. A worker that
/// could not start before the others are done gets an empty one.
pub(super) fn shares(items: u32, offers: &[Offer]) -> Vec<PairRange> {
    let alone = |offer: &Offer| offer.delay + offer.each * f64::from(items.div_ceil(offer.granule) + 1);
    let (mut early, mut finish) = (0.0, 2.0 * offers.iter().map(alone).fold(f64::INFINITY, f64::min));
    while finish - early > finish / 4096.0 {
        let middle = (early + finish) / 2.0;
        let enough = offers.iter().map(|offer| offer.capacity(middle, items)).sum::<u64>() >= items.max(1).into();
        *(if enough { &mut finish } else { &mut early }) = middle;
    }
    let capacity =
        |offer: &Offer| offer.capacity(finish, items).max(offer.capacity(finish * TOLERANCE, items.min(offer.granule)));
    let total: u64 = offers.iter().map(capacity).sum();
    // In proportion to capacity, so that none exceeds its own.
    let (mut reached, mut end) = (0, 0);
    let next = |offer: &Offer| {
        reached += capacity(offer);
        let start = std::mem::replace(&mut end, (u128::from(reached) * u128::from(items) / u128::from(total)) as u32);
        PairRange::new(start, end)
    };
    offers.iter().map(next).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_match_speeds_delays_and_granules() {
        type Case = (u32, &'static [(f64, f64, u32)], &'static [usize]);
        let table: [Case; 13] = [
            (100, &[], &[]),
            (100, &[(5.0, 1.0, 1)], &[100]),
            (100, &[(0.0, 1.0, 1), (0.0, 1.0, 1)], &[50, 50]),
            (100, &[(0.0, 1.0, 1), (0.0, 1.0, 1), (0.0, 1.0, 1)], &[33, 33, 34]),
            (110, &[(0.0, 10.0, 1), (0.0, 1.0, 1)], &[10, 100]),
            (100, &[(20.0, 1.0, 1), (0.0, 1.0, 1)], &[40, 60]),
            (100, &[(0.0, 1.0, 1), (120.0, 0.001, 1)], &[100, 0]),
            (100, &[(0.0, 150.0, 1), (0.0, 1.0, 1)], &[0, 100]),
            (1, &[(0.0, 2.0, 1), (0.0, 1.0, 1), (0.0, 3.0, 1)], &[0, 1, 0]),
            (1 << 25, &[(1e6, 1e-12, 1), (1e6, 1e6, 1)], &[1 << 25, 0]),
            // A slightly faster GPU is not pushed into a second granule, and a slightly slower one is not left out.
            (200, &[(0.0, 1.0, 100), (0.0, 1.2, 100)], &[100, 100]),
            (80, &[(0.0, 1.0, 100), (0.0, 1.05, 100)], &[40, 40]),
            (300, &[(0.0, 1.0, 100), (0.0, 2.1, 100)], &[200, 100]),
        ];
        for (items, offers, expected) in table {
            let offers: Vec<_> = offers.iter().map(|&(delay, each, granule)| Offer { delay, each, granule }).collect();
            let ranges = shares(items, &offers);
            assert_eq!(ranges.iter().map(|range| range.len()).collect::<Vec<_>>(), expected, "{offers:?}");
            assert!(ranges.windows(2).all(|two| two[0].end == two[1].start));
        }
    }
}
