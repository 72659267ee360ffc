//! Random numbers that no peer can guess. None of them reaches the weights.

/// From the operating system's generator.
pub fn random_u64() -> u64 {
    getrandom::u64().expect("the operating system has a random number generator")
}
