//! Says early when a run cannot learn, and what to change.

use brood_coordinator::{Event, Metrics};
use brood_proto::wire::RolloutStats;

use crate::screen::log;
use crate::screen::units::counted;

/// The share of pairs that differ is judged over at least this many, and is too small below this share.
const JUDGED_PAIRS: u64 = 32;
const FEW_DIFFER: f64 = 0.02;

/// Each piece of advice is given once.
#[derive(Default)]
pub struct Advisor {
    max_tokens: usize,
    /// Since they were last judged.
    pairs: u64,
    differing: f64,
    /// Whether enough pairs have ever differed. After that, ties are what a task that has been learned looks like.
    has_signal: bool,
    warned_of_ties: bool,
    warned_of_length: bool,
    warned_of_unscored: bool,
}

impl Advisor {
    /// Logs whatever a run's events call for.
    pub fn start(max_tokens: usize) -> Box<dyn FnMut(&Event)> {
        let mut advisor = Self { max_tokens, ..Self::default() };
        Box::new(move |event| advisor.warnings(event).iter().for_each(|warning| log::warning(warning)))
    }

    fn warnings(&mut self, event: &Event) -> Vec<String> {
        let (stats, ties) = match event {
            Event::BaseScored { rollouts, .. } => (Some(rollouts), None),
            Event::Step(metrics) => (metrics.rollouts.as_ref(), self.of_ties(metrics)),
            _ => return Vec::new(),
        };
        let Some(stats) = stats else { return Vec::new() };
        [self.of_length(stats), self.of_unscored(stats), ties].into_iter().flatten().collect()
    }

    fn of_length(&mut self, stats: &RolloutStats) -> Option<String> {
        let is_due = stats.truncated == stats.rollouts && !self.warned_of_length;
        self.warned_of_length |= is_due;
        is_due.then(|| {
            let length = counted(self.max_tokens as u64, "token");
            format!("every answer was cut off at {length}; if the reward needs an answer's end, raise --max-tokens")
        })
    }

    fn of_unscored(&mut self, stats: &RolloutStats) -> Option<String> {
        let is_due = 2 * stats.scored < stats.rollouts && !self.warned_of_unscored;
        self.warned_of_unscored |= is_due;
        is_due.then(|| {
            let RolloutStats { rollouts, scored, skipped, .. } = stats;
            format!(
                "only {scored} of {rollouts} answers got a reward, since {skipped} were skipped and the rest got None; \
                 a pair with such an answer does not vote, and the mean reward leaves it out"
            )
        })
    }

    fn of_ties(&mut self, metrics: &Metrics) -> Option<String> {
        let pairs = metrics.rollouts.as_ref()?.rollouts / 2;
        self.pairs += pairs;
        self.differing += metrics.non_zero_fitness * pairs as f64;
        if self.has_signal || self.warned_of_ties || (self.pairs < JUDGED_PAIRS && metrics.step < metrics.steps) {
            return None;
        }
        self.has_signal = self.differing >= FEW_DIFFER * self.pairs as f64;
        self.warned_of_ties = !self.has_signal;
        self.warned_of_ties.then(|| {
            let few = if self.differing == 0.0 { "none".to_owned() } else { format!("only {:.0}", self.differing) };
            format!(
                "{few} of {} differed in their reward, and only such pairs teach anything. Read rollouts.jsonl: \
                 if the answers differ, give partial credit or easier prompts, and if not, raise --noise-scale",
                counted(self.pairs, "pair")
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(pairs: u64, differing: f64, truncated: u64, scored: u64) -> Event {
        let rollouts = Some(RolloutStats { rollouts: 2 * pairs, truncated, scored, ..RolloutStats::default() });
        Event::Step(Metrics { step: 1, steps: 9, non_zero_fitness: differing, rollouts, ..Metrics::default() }.into())
    }

    fn advise(events: &[Event]) -> Vec<String> {
        let mut advisor = Advisor { max_tokens: 8, ..Advisor::default() };
        events.iter().map(|event| advisor.warnings(event).concat()).collect()
    }

    #[test]
    fn ties_are_judged_over_enough_pairs_and_only_until_some_differ() {
        let tied = step(16, 0.0, 0, 32);
        let said = advise(&[tied.clone(), tied.clone(), tied.clone(), tied.clone()]);
        assert!(said[1].starts_with("none of 32 pairs differed") && said.concat() == said[1], "{said:?}");
        assert_eq!(advise(&[step(32, 0.5, 0, 64), tied.clone(), tied]).concat(), "");
        assert!(advise(&[step(1000, 0.01, 0, 2000)])[0].starts_with("only 10 of 1,000 pairs"));
    }

    #[test]
    fn cut_off_and_unscored_answers_are_named_once() {
        let said = advise(&[step(4, 0.5, 7, 4), step(4, 0.5, 8, 8), step(4, 0.5, 8, 3), step(4, 0.5, 8, 0)]);
        assert!(said[1].starts_with("every answer was cut off at 8 tokens") && said[2].starts_with("only 3 of 8"));
        assert_eq!([&said[0], &said[3]], [""; 2]);
    }
}
