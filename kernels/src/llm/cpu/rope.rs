//! Rotary position embeddings (RoPE).

use crate::llm::Rope;
use crate::llm::pass::Row;

/// The sines and cosines of one rope for the rows of a pass. All the layers share them.
pub(super) struct RopeTable {
    pairs: usize,
    /// `[rows + 1][sines, cosines][pairs]`, times the gain. The last is for the context's last position.
    table: Vec<f32>,
}

impl RopeTable {
    pub(super) fn new(rope: &Rope, rows: &[Row], context: usize) -> Self {
        const RADIANS: f64 = std::f64::consts::TAU / (1u128 << 64) as f64;
        let mut table = Vec::with_capacity((rows.len() + 1) * 2 * rope.frequencies.len());
        for position in rows.iter().map(|row| row.position).chain([context as u64 - 1]) {
            let angles =
                rope.frequencies.iter().map(|turns| (turns.wrapping_mul(position) as i64 as f64 * RADIANS) as f32);
            table.extend(angles.clone().map(f32::sin).chain(angles.map(f32::cos)).map(|part| part * rope.gain));
        }
        Self { pairs: rope.frequencies.len(), table }
    }

    /// Rotates each of `heads` to the position of a row, or without one to the context's last.
    pub(super) fn rotate(&self, row: Option<usize>, heads: &mut [f32], head_dim: usize) {
        let start = row.map_or(self.table.len() - 2 * self.pairs, |row| row * 2 * self.pairs);
        let (sines, cosines) = self.table[start..].split_at(self.pairs);
        for head in heads.chunks_mut(head_dim) {
            let (firsts, seconds) = head.split_at_mut(self.pairs);
            for (((a, b), sin), cos) in firsts.iter_mut().zip(seconds).zip(sines).zip(cosines) {
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
    }
}
