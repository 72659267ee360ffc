//! Numbers as people type them.

use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

/// A whole number such as `65536`, `65_536` or `1.5e9`, read exactly.
pub fn count(text: &str) -> Result<u64, String> {
    let wrong = || "expected a whole number such as 65536, 65_536 or 1e9".to_owned();
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let (number, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    // In much of the world 1.000 is a thousand.
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.len() == 3 && number == text {
        return Err(wrong());
    }
    let fraction = fraction.trim_end_matches('0');
    let digits = format!("{}{fraction}", whole.strip_prefix('+').unwrap_or(whole));
    let zeros = exponent.parse::<u32>().ok().and_then(|exponent| exponent.checked_sub(fraction.len() as u32));
    let zeros = zeros.filter(|_| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()));
    let scale = 10u64.checked_pow(zeros.ok_or_else(wrong)?);
    let value = digits.parse::<u64>().ok().zip(scale).and_then(|(digits, scale)| digits.checked_mul(scale));
    value.ok_or_else(|| "the number does not fit in 64 bits".to_owned())
}

fn count_within(text: &str, min: u64, max: u64) -> Result<u64, String> {
    Some(count(text)?).filter(|value| (min..=max).contains(value)).ok_or(format!("must be from {min} to {max}"))
}

pub fn positive(text: &str) -> Result<NonZeroU64, String> {
    NonZeroU64::new(count(text)?).ok_or_else(|| "must be 1 or more".to_owned())
}

pub fn size(text: &str) -> Result<usize, String> {
    count_within(text, 0, u32::MAX.into()).map(|size| size as usize)
}

pub fn bytes(text: &str) -> Result<usize, String> {
    count_within(text, 0, isize::MAX as u64).map(|bytes| bytes as usize)
}

/// The length of a prompt or an answer.
pub fn tokens(text: &str) -> Result<usize, String> {
    count_within(text, 1, 1 << 20).map(|tokens| tokens as usize)
}

pub fn token_id(text: &str) -> Result<u32, String> {
    count_within(text, 0, u32::MAX.into()).map(|id| id as u32)
}

pub fn workers(text: &str) -> Result<u32, String> {
    count_within(text, 1, 4096).map(|workers| workers as u32)
}

pub fn threads(text: &str) -> Result<NonZeroUsize, String> {
    count_within(text, 1, 1024).map(|threads| NonZeroUsize::MIN.saturating_add(threads as usize - 1))
}

/// At most a year, so that no deadline overflows.
pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse::<f64>().ok().filter(|seconds| (0.001..=31_536_000.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "expected seconds, from 0.001 to 31536000".to_owned())
}

pub fn number(text: &str) -> Result<f64, String> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite()).ok_or_else(|| "expected a number".to_owned())
}

pub fn non_negative(text: &str) -> Result<f64, String> {
    Some(number(text)?).filter(|&number| number >= 0.0).ok_or_else(|| "must be 0 or more".to_owned())
}

pub fn share(text: &str) -> Result<f64, String> {
    let share = text.trim().parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| "expected a share from 0 to 1".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_exact() {
        let cases = [
            ("0", 0),
            ("65_536", 65_536),
            ("1e9", 1_000_000_000),
            ("2.5E+3", 2500),
            ("1.000e3", 1000),
            ("64.0", 64),
            ("18446744073709551615", u64::MAX),
            ("9.007199254740993e15", (1 << 53) + 1),
        ];
        for (text, value) in cases {
            assert_eq!(count(text), Ok(value), "{text}");
        }
    }

    #[test]
    fn bytes_may_pass_32_bits() {
        assert_eq!(bytes("8e9"), Ok(8_000_000_000));
    }

    #[test]
    fn what_is_not_plainly_a_count_is_refused() {
        for text in ["", "-2", "1.5", "1.000", "1,000", "1e-3", "1.25e1", "e9", "1e", "1e20", "nan", "0x10", "10k"] {
            assert!(count(text).is_err(), "{text}");
        }
    }
}
