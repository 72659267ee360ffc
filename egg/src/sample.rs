//! Samples of a text, so that a huge corpus costs no more to count than a small one.

/// Evenly spread runs of `run_bytes`, with about `max_bytes` in all. A shorter text is taken whole.
pub(crate) fn even_runs(text: &[u8], run_bytes: usize, max_bytes: usize) -> impl Iterator<Item = &[u8]> {
    text.chunks(run_bytes).step_by(text.len().div_ceil(max_bytes).max(1))
}
