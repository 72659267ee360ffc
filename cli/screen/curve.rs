//! A loss curve of a few lines, drawn in braille dots.

/// Losses are merged so that no more means than this are kept, however long the run.
const MOST_POINTS: usize = 256;
const ROWS: usize = 5;

#[derive(Default)]
pub struct Curve {
    /// The mean loss of each 2^`merges` steps.
    points: Vec<f64>,
    merges: u32,
    /// The sum and the number of the losses since the last point.
    rest: (f64, u64),
}

impl Curve {
    pub fn push(&mut self, loss: f64) {
        self.rest = (self.rest.0 + loss, self.rest.1 + 1);
        let stride = 1 << self.merges;
        if self.rest.1 == stride {
            self.points.push(std::mem::take(&mut self.rest).0 / stride as f64);
        }
        if self.points.len() == MOST_POINTS {
            self.points = self.points.chunks(2).map(mean).collect();
            self.merges += 1;
        }
    }

    /// Lines of `columns` cells, after the labels of the axis. A cell has two dots across and four down.
    pub fn draw(&self, columns: usize) -> Vec<String> {
        let (len, dots) = (self.points.len(), 2 * columns);
        if len < 2 || columns == 0 {
            return Vec::new();
        }
        let at = |x: usize| mean(&self.points[x * len / dots..((x + 1) * len).div_ceil(dots)]);
        let losses: Vec<f64> = (0..dots).map(at).collect();
        // The first steps' plunge would flatten the rest, so it may run off the top.
        let high = losses[dots / 20..].iter().copied().fold(f64::MIN, f64::max);
        let low = losses.iter().copied().fold(f64::MAX, f64::min);
        let mut cells = vec![vec![0; columns]; ROWS];
        for (x, loss) in losses.into_iter().enumerate().filter(|&(_, loss)| loss <= high) {
            let y = ((high - loss) / (high - low) * (4 * ROWS - 1) as f64).round() as usize;
            cells[y / 4][x / 2] |= [[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]][y % 4][x % 2];
        }
        let line = |(row, cells): (usize, &Vec<u32>)| {
            let label = [(0, high), (ROWS - 1, low)].into_iter().find(|&(labelled, _)| labelled == row);
            let axis = label.map_or_else(|| "       │".to_owned(), |(_, loss)| format!("{loss:6.2} ┤"));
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
        let mut curve = Curve::default();
        (0..10).for_each(|step| curve.push(8.0 - f64::from(step) / 2.0));
        let lines = ["  8.00 ┤⠡⠀⠀⠀⠀", "       │⠀⠡⠀⠀⠀", "       │⠀⠀⢁⠀⠀", "       │⠀⠀⠀⢂⠀", "  3.50 ┤⠀⠀⠀⠀⢂"];
        assert_eq!(curve.draw(5), lines);
    }

    #[test]
    fn a_long_flat_run_takes_no_more_memory() {
        let mut curve = Curve::default();
        (0..100_000).for_each(|_| curve.push(4.0));
        assert!(curve.points.len() < MOST_POINTS);
        assert_eq!(curve.draw(3)[0], "  4.00 ┤⠉⠉⠉");
    }
}
