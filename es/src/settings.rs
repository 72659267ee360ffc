//! Checks of a run's settings that every task needs.

use std::fmt;

/// The largest population, in members.
pub const MAX_POPULATION: u64 = 1 << 26;

/// A setting that cannot be used, in words for its user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SettingsError(String);

impl SettingsError {
    /// From a whole sentence that names the setting.
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

/// Returns `value` if it lies from `min` to `max`. `name` is its flag, without the dashes.
pub fn within<T: PartialOrd + fmt::Display>(name: &str, value: T, min: T, max: T) -> Result<T, SettingsError> {
    if value < min || value > max {
        return Err(SettingsError(format!("{name} is {value}, but must be from {min} to {max}")));
    }
    Ok(value)
}

/// Returns `population` if it is a whole number of antithetic pairs, and not too many.
pub fn check_population(name: &str, population: u64) -> Result<u32, SettingsError> {
    within(name, population, 2, MAX_POPULATION)?;
    if !population.is_multiple_of(2) {
        return Err(SettingsError(format!("{name} is {population}, but must be even: members come in pairs")));
    }
    Ok(population as u32)
}

/// A setting in which a command differs from the run that it would resume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// The setting's flag, without its dashes.
    pub name: &'static str,
    /// The run's value.
    pub was: String,
    /// The command's value.
    pub now: String,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} was {} and is now {}", self.name, self.was, self.now)
    }
}
