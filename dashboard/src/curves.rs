//! A run's metrics in a bounded number of bins, however long it is, and any stretch of them at a chart's resolution.

mod line;

use brood_proto::Error;
use serde::{Deserialize, Serialize};

use self::line::Line;
pub(crate) use self::line::LineParser;
use crate::tail::{LineSink, Tail};

/// The bins kept of a whole run: about 1 MiB.
const KEPT_BINS: usize = 8192;

/// A stretch that has too few bins for a chart is read from the file again, if it has no more steps than this.
const MAX_REREAD_STEPS: u64 = 1 << 16;

/// The speed that the time left is judged by is that of this many seconds.
const RECENT_SECONDS: f64 = 20.0;

/// What a chart has on its horizontal axis.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Axis {
    #[default]
    Steps,
    Tokens,
    Seconds,
}

/// Where a step lies on each [`Axis`]. A run's tokens may pass 2⁵³, but a chart does not show their last digits.
#[derive(Clone, Copy, Debug)]
struct Coordinates([f64; 3]);

impl Coordinates {
    fn on(self, axis: Axis) -> f64 {
        self.0[axis as usize]
    }
}

/// Some steps in a row.
#[derive(Clone, Copy, Debug)]
struct Bin {
    /// Where its first line starts in the file.
    at: u64,
    steps: u64,
    last_step: u64,
    end: Coordinates,
    train_sum: f64,
    lowest: f32,
    highest: f32,
    /// The sum of each step's seconds per token. Steps have equal tokens, so this gives the true mean speed.
    seconds_per_token: f64,
    /// The last held-out score.
    valid: Option<(Coordinates, f32)>,
}

impl Bin {
    fn of(line: &Line, at: u64) -> Self {
        let end = Coordinates([line.step as f64, line.tokens as f64, line.seconds]);
        Self {
            at,
            steps: 1,
            last_step: line.step,
            end,
            train_sum: line.train,
            lowest: line.train as f32,
            highest: line.train as f32,
            seconds_per_token: line.tokens_per_second.recip(),
            valid: line.valid.map(|score| (end, score as f32)),
        }
    }

    fn merge(&mut self, next: &Self) {
        self.steps += next.steps;
        self.last_step = next.last_step;
        self.end = next.end;
        self.train_sum += next.train_sum;
        self.lowest = self.lowest.min(next.lowest);
        self.highest = self.highest.max(next.highest);
        self.seconds_per_token += next.seconds_per_token;
        self.valid = next.valid.or(self.valid);
    }

    fn tokens_per_second(&self) -> f64 {
        self.steps as f64 / self.seconds_per_token
    }
}

/// At most `limit` bins of 2^`shift` steps each. Their edges are multiples of that, so a growing curve does not
/// shimmer.
#[derive(Clone)]
struct Bins {
    bins: Vec<Bin>,
    shift: u32,
    limit: usize,
}

impl Bins {
    /// With `limit` of 2 or more, a shift of 63 fits any steps.
    fn new(limit: usize, shift: u32) -> Self {
        Self { bins: Vec::new(), shift, limit: limit.max(2) }
    }

    fn push(&mut self, bin: Bin) {
        let slot = |bin: &Bin| bin.last_step.saturating_sub(1) >> self.shift;
        match self.bins.last_mut() {
            Some(last) if slot(last) == slot(&bin) => last.merge(&bin),
            _ => self.bins.push(bin),
        }
        while self.bins.len() > self.limit {
            self.shift += 1;
            let slot = |bin: &Bin| bin.last_step.saturating_sub(1) >> self.shift;
            self.bins.dedup_by(|next, last| {
                let same = slot(next) == slot(last);
                if same {
                    last.merge(next);
                }
                same
            });
        }
    }
}

#[derive(Clone)]
pub(super) struct Curves {
    pub parser: LineParser,
    whole: Bins,
    pub latest: Option<Line>,
    pub latest_valid: Option<f64>,
}

impl LineSink for Curves {
    fn add(&mut self, line: &[u8], at: u64) -> bool {
        let Some(line) = self.parser.parse(line, self.latest.map_or(0, |latest| latest.step)) else { return false };
        self.whole.push(Bin::of(&line, at));
        self.latest = Some(line);
        self.latest_valid = line.valid.or(self.latest_valid);
        true
    }
}

impl Curves {
    pub fn new(parser: LineParser) -> Self {
        Self { parser, whole: Bins::new(KEPT_BINS, 0), latest: None, latest_valid: None }
    }

    /// Tokens a second, of late.
    pub fn recent_speed(&self) -> Option<f64> {
        let (last, earlier) = self.whole.bins.split_last()?;
        let is_recent = |bin: &&Bin| last.end.on(Axis::Seconds) - bin.end.on(Axis::Seconds) < RECENT_SECONDS;
        let mut recent = *last;
        earlier.iter().rev().take_while(is_recent).for_each(|bin| recent.merge(bin));
        Some(recent.tokens_per_second())
    }
}

/// The stretch of a run that a chart shows.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default)]
pub(super) struct Window {
    axis: Axis,
    from: f64,
    to: f64,
    /// The most points wanted.
    points: usize,
}

impl Window {
    const MAX_POINTS: usize = 2048;

    /// The bins that reach into it, and one more on each side, so that a line runs to the chart's edges.
    fn select(&self, bins: &[Bin]) -> std::ops::Range<usize> {
        let first = bins.partition_point(|bin| bin.end.on(self.axis) < self.from).saturating_sub(1);
        first..(bins.partition_point(|bin| bin.end.on(self.axis) <= self.to) + 1).clamp(first, bins.len())
    }
}

impl Default for Window {
    fn default() -> Self {
        Self { axis: Axis::default(), from: f64::NEG_INFINITY, to: f64::INFINITY, points: 1024 }
    }
}

/// Columns with a value for each bin. Held-out scores have positions of its own.
#[derive(Debug, Default, Serialize)]
pub(super) struct Points {
    steps_per_point: u64,
    x: Vec<f64>,
    step: Vec<u64>,
    train: Vec<f32>,
    lowest: Vec<f32>,
    highest: Vec<f32>,
    tokens_per_second: Vec<f32>,
    valid_x: Vec<f64>,
    valid: Vec<f32>,
}

pub(super) fn points(tail: &Tail<Curves>, window: Window) -> Result<Points, Error> {
    let Bins { bins, shift, .. } = &tail.lines.whole;
    let range = window.select(bins);
    let limit = window.points.min(Window::MAX_POINTS);
    let steps: u64 = bins[range.clone()].iter().map(|bin| bin.steps).sum();
    let mut shown = Bins::new(limit, *shift);
    if *shift > 0 && !range.is_empty() && range.len() < limit / 2 && steps <= MAX_REREAD_STEPS {
        let mut lines = Vec::<Bin>::new();
        let end = bins.get(range.end).map_or(u64::MAX, |next| next.at);
        tail.reread(bins[range.start].at..end, |line| {
            let previous_step = lines.last().map_or(0, |last| last.last_step);
            if let Some(line) = tail.lines.parser.parse(line, previous_step) {
                lines.push(Bin::of(&line, 0));
            }
        })?;
        shown.shift = 0;
        lines[window.select(&lines)].iter().for_each(|&bin| shown.push(bin));
    } else {
        bins[range].iter().for_each(|&bin| shown.push(bin));
    }
    Ok(Points::of(&shown, window.axis))
}

impl Points {
    fn of(shown: &Bins, axis: Axis) -> Self {
        let mut points = Self { steps_per_point: 1 << shown.shift, ..Self::default() };
        for bin in &shown.bins {
            points.x.push(bin.end.on(axis));
            points.step.push(bin.last_step);
            points.train.push((bin.train_sum / bin.steps as f64) as f32);
            points.lowest.push(bin.lowest);
            points.highest.push(bin.highest);
            points.tokens_per_second.push(bin.tokens_per_second() as f32);
            points.valid_x.extend(bin.valid.map(|(coordinates, _)| coordinates.on(axis)));
            points.valid.extend(bin.valid.map(|(_, score)| score));
        }
        points
    }
}

#[cfg(test)]
mod tests;
