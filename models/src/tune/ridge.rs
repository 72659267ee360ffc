//! Ridge regression, to tell one set of rows from another.

use super::activations::InputRows;

/// The weight of the vector's squared length, beside rows of length 1. Less forgets less, but fits the sample's accidents.
const PENALTY: f32 = 0.002;
/// The penalty keeps the condition number to about 1,000, and most eigenvalues lie near it.
const ITERATIONS: usize = 24;

/// The `v` with the least `mean (v·one − 1)² + mean (v·zero)² + PENALTY·|v|²`, by conjugate gradients. Its sums have a
/// fixed order, so the same rows give the same bits on any number of threads.
pub(super) fn separate(ones: &InputRows, zeros: &InputRows) -> Vec<f32> {
    let mut solution = vec![0.0; ones.width()];
    let mut residual = solution.clone();
    ones.add_weighted_mean(&solution, 1.0, &mut residual);
    let mut search = residual.clone();
    let mut error = dot(&residual, &residual);
    let close_enough = 1e-8 * error;
    for _ in 0..ITERATIONS {
        if error <= close_enough {
            break;
        }
        let mut curved = Vec::from_iter(search.iter().map(|value| PENALTY * value));
        ones.add_weighted_mean(&search, 0.0, &mut curved);
        zeros.add_weighted_mean(&search, 0.0, &mut curved);
        let step = error / dot(&search, &curved);
        solution.iter_mut().zip(&search).for_each(|(value, search)| *value += step * search);
        residual.iter_mut().zip(&curved).for_each(|(value, curved)| *value -= step * curved);
        let last_error = std::mem::replace(&mut error, dot(&residual, &residual));
        search.iter_mut().zip(&residual).for_each(|(value, residual)| *value = residual + error / last_error * *value);
    }
    solution
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_solves_the_normal_equations() {
        let (mut ones, mut zeros) = (InputRows::new(2), InputRows::new(2));
        ones.push(&[3.0, 4.0]);
        zeros.push(&[7.0, 0.0]);
        // [1.362 0.48; 0.48 0.642] · v = [0.6 0.8]
        let found = separate(&ones, &zeros);
        assert!((found[0] - 0.0019).abs() < 1e-3 && (found[1] - 1.2447).abs() < 1e-3, "{found:?}");
    }
}
