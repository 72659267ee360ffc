//! How much of the noise and of the learning rate each matrix gets.
//!
//! Every matrix that is perturbed blurs the others' votes, and its moves make the model forget. For that price,
//! attention in the middle layers learns the most. The first and last layers and the MLPs' down projections learn
//! little, and other text depends on them most.

use brood_kernels::llm::Matrix;

use crate::engine::names::split_prefix;

/// The depth that gets the most, from 0 before the first layer to 1 after the last.
const BEST_DEPTH: f32 = 0.53;
const MIN_DEPTH_SHARE: f32 = 0.05;

/// The number of the layer that a matrix belongs to, if any.
pub(super) fn layer_of(matrix: &Matrix) -> Option<usize> {
    split_prefix(&matrix.name).1.strip_prefix("layers.")?.split('.').next()?.parse().ok()
}

/// The share of a matrix in one of so many `layers`, which is at most 1.
pub(super) fn share(matrix: &Matrix, layers: usize) -> f32 {
    let is_attention = matrix.name.contains("attn.");
    let projects_down = matrix.rows < matrix.columns;
    let kind_share = match (is_attention, projects_down) {
        (true, _) => 1.0,
        (false, false) => 0.5,
        (false, true) => 0.25,
    };
    kind_share * depth_share(layer_of(matrix).unwrap_or(0), layers)
}

/// A bell around the best depth. It uses only exactly rounded operations, so every machine gets the same bits.
fn depth_share(layer: usize, layers: usize) -> f32 {
    let distance = 2.0 * ((layer as f32 + 0.5) / layers as f32 - BEST_DEPTH);
    let arch = 1.0 - distance * distance;
    (arch * arch * arch).max(MIN_DEPTH_SHARE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_middle_layers_get_the_most_and_none_gets_nothing() {
        let percent = |layer, layers| (100.0 * depth_share(layer, layers)).round();
        assert_eq!([0, 7, 15, 22, 29].map(|layer| percent(layer, 30)), [5.0, 32.0, 100.0, 52.0, 5.0]);
        assert_eq!(percent(0, 1), 99.0);
    }
}
