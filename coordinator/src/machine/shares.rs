//! Balances a round's items over workers of different speeds and backlogs.

use brood_es::PairRange;

use super::Seconds;

/// A worker that is not needed still takes part if it would be done by this many times the others' time.
const TOLERANCE: f64 = 1.1;

/// What one worker would take to do a share.
#[derive(Clone, Copy, Debug)]
pub(super) struct Availability {
    /// The time before it can start.
    pub delay: Seconds,
    /// The time of each granule, whole or not. More than 0.
    pub granule_time: Seconds,
    /// The items that it does at once.
    pub granule: u32,
}

impl Availability {
    /// The items, up to `limit`, that it can do by `time`.
    fn capacity(&self, time: Seconds, limit: u32) -> u64 {
        (u64::from(((time - self.delay) / self.granule_time) as u32) * u64::from(self.granule)).min(limit.into())
    }
}

/// Cuts `0..items` into one range for each worker, in order, so that the last to finish does so soonest. A worker that
/// could not start before the others are done gets an empty one.
pub(super) fn shares(items: u32, workers: &[Availability]) -> Vec<PairRange> {
    let alone =
        |worker: &Availability| worker.delay + worker.granule_time * f64::from(items.div_ceil(worker.granule) + 1);
    // Bisects for the earliest time by which the workers together can do all items.
    let mut early = 0.0;
    let mut finish = 2.0 * workers.iter().map(alone).fold(f64::INFINITY, f64::min);
    while finish - early > finish / 4096.0 {
        let middle = (early + finish) / 2.0;
        let enough = workers.iter().map(|worker| worker.capacity(middle, items)).sum::<u64>() >= items.max(1).into();
        if enough { finish = middle } else { early = middle }
    }
    let capacity = |worker: &Availability| {
        worker.capacity(finish, items).max(worker.capacity(finish * TOLERANCE, items.min(worker.granule)))
    };
    let total: u64 = workers.iter().map(capacity).sum();
    // Shares are in proportion to capacity, so that no worker gets more than its own.
    let mut ranges = Vec::with_capacity(workers.len());
    let mut capacity_so_far = 0;
    let mut start = 0;
    for worker in workers {
        capacity_so_far += capacity(worker);
        let end = (u128::from(capacity_so_far) * u128::from(items) / u128::from(total)) as u32;
        ranges.push(PairRange::new(start, end));
        start = end;
    }
    ranges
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
        for (items, workers, expected) in table {
            let workers: Vec<_> = workers
                .iter()
                .map(|&(delay, granule_time, granule)| Availability { delay, granule_time, granule })
                .collect();
            let ranges = shares(items, &workers);
            assert_eq!(ranges.iter().map(|range| range.len()).collect::<Vec<_>>(), expected, "{workers:?}");
            assert!(ranges.windows(2).all(|two| two[0].end == two[1].start));
        }
    }
}
