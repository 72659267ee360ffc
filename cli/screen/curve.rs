//! A curve of a run's objective, a few lines high, drawn in braille dots.

use brood_es::Direction;

/// Values are merged so that no more means than this are kept, however long the run.
const MAX_POINTS: usize = 256;
const ROWS: usize = 5;

pub struct Curve {
    direction: Direction,
    /// The mean value of each 2^`merges` steps.
    points: Vec<f64>,
    merges: u32,
    /// Of the values since the last point.
    pending_sum: f64,
    pending_count: u64,
}

impl Curve {
    pub fn new(direction: Direction) -> Self {
        Self { direction, points: Vec::new(), merges: 0, pending_sum: 0.0, pending_count: 0 }
    }

    pub fn push(&mut self, value: f64) {
        self.pending_sum += value;
        self.pending_count += 1;
        let stride = 1 << self.merges;
        if self.pending_count == stride {
            self.points.push(self.pending_sum / stride as f64);
            self.pending_sum = 0.0;
            self.pending_count = 0;
        }
        if self.points.len() == MAX_POINTS {
            self.points = self.points.chunks(2).map(mean).collect();
            self.merges += 1;
        }
    }

    /// Lines of `columns` cells, after the labels of the axis. A cell has two dots across and four down.
    pub fn draw(&self, columns: usize) -> Vec<String> {
        let len = self.points.len();
        let dots = 2 * columns;
        if len < 2 || columns == 0 {
            return Vec::new();
        }
        let at = |x: usize| mean(&self.points[x * len / dots..((x + 1) * len).div_ceil(dots)]);
        let values: Vec<f64> = (0..dots).map(at).collect();
        // The first steps are so much worse that they would flatten the rest, so they may run off the chart.
        let settled = &values[dots / 20..];
        let (for_high, for_low) = match self.direction {
            Direction::Minimize => (settled, &values[..]),
            Direction::Maximize => (&values[..], settled),
        };
        let high = for_high.iter().copied().fold(f64::MIN, f64::max);
        let low = for_low.iter().copied().fold(f64::MAX, f64::min);
        let mut cells = vec![vec![0; columns]; ROWS];
        for (x, value) in values.into_iter().enumerate().filter(|&(_, value)| (low..=high).contains(&value)) {
            let y = ((high - value) / (high - low) * (4 * ROWS - 1) as f64).round() as usize;
            cells[y / 4][x / 2] |= [[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]][y % 4][x % 2];
        }
        let line = |(row, cells): (usize, &Vec<u32>)| {
            let label = [(0, high), (ROWS - 1, low)].into_iter().find(|&(labelled, _)| labelled == row);
            let axis = label.map_or_else(|| "       │".to_owned(), |(_, value)| format!("{value:6.2} ┤"));
            axis.chars().chain(cells.iter().filter_map(|dots| char::from_u32(0x2800 + dots))).collect()
        };
        cells.iter().enumerate().map(line).collect()
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_falling_loss_is_drawn_from_corner_to_corner() {
        let mut curve = Curve::new(Direction::Minimize);
        (0..10).for_each(|step| curve.push(8.0 - f64::from(step) / 2.0));
        let lines = ["  8.00 ┤⠡⠀⠀⠀⠀", "       │⠀⠡⠀⠀⠀", "       │⠀⠀⢁⠀⠀", "       │⠀⠀⠀⢂⠀", "  3.50 ┤⠀⠀⠀⠀⢂"];
        assert_eq!(curve.draw(5), lines);
    }

    #[test]
    fn only_a_bad_start_runs_off_the_chart() {
        let axis = |direction, first| {
            let mut curve = Curve::new(direction);
            [first].into_iter().chain([-1.0; 39]).for_each(|value| curve.push(value));
            let lines = curve.draw(20);
            [0, ROWS - 1].map(|row| lines[row][..6].trim().to_owned())
        };
        assert_eq!(axis(Direction::Maximize, -9.0), ["-1.00", "-1.00"]);
        assert_eq!(axis(Direction::Maximize, 9.0), ["9.00", "-1.00"]);
        assert_eq!(axis(Direction::Minimize, 9.0), ["-1.00", "-1.00"]);
    }

    #[test]
    fn a_long_flat_run_takes_no_more_memory() {
        let mut curve = Curve::new(Direction::Minimize);
        (0..100_000).for_each(|_| curve.push(4.0));
        assert!(curve.points.len() < MAX_POINTS);
        assert_eq!(curve.draw(3)[0], "  4.00 ┤⠉⠉⠉");
    }
}
