//! The cost of a byte under a model's logits, from integer tables. A logit is worth 1/16 bit.

use brood_es::fixed;

use crate::shape::VOCABULARY;

/// Losses count in 1/4096 bit.
pub const UNITS_PER_BIT: u32 = 4096;

/// No byte costs as much as this, so the sum over a window fits i32.
pub const MAX_BYTE_LOSS: u32 = 1 << 17;

/// Held-out text is scored in windows that predict this many bytes, each from a zero state.
pub const SCORE_WINDOW: usize = 1024;

/// 2^(−i/16) in Q16: the weight of a logit that is `i` below the top one.
pub const EXP2: [u32; 256] = {
    let mut table = [0; 256];
    let mut i = 0;
    while i < table.len() {
        table[i] = fixed::exp2(-4096 * i as i64) as u32;
        i += 1;
    }
    table
};

/// log2(1 + i/256) in Q16.
pub const LOG2: [u32; 257] = {
    let mut table = [0; 257];
    let mut i = 0;
    while i < table.len() {
        table[i] = (fixed::log2(256 + i as u64) - (8 << 16)) as u32;
        i += 1;
    }
    table
};

/// log2 of a Q16 `sum` from 1 to 256, in loss units, interpolated in [`LOG2`].
#[inline]
pub fn log_sum(sum: u32) -> u32 {
    let whole = sum.ilog2();
    let fraction = (sum >> (whole - 16)) & 0xffff;
    let (index, between) = (fraction as usize >> 8, fraction & 0xff);
    let log = LOG2[index] * (256 - between) + LOG2[index + 1] * between; // Q24
    (whole - 16) * UNITS_PER_BIT + ((log + 2048) >> 12)
}

/// The cost of `byte`, in loss units.
pub fn byte_loss(logits: &[i8; VOCABULARY], byte: u8) -> u32 {
    let top = logits.iter().fold(i8::MIN, |top, &logit| top.max(logit));
    let sum = logits.iter().map(|&logit| EXP2[usize::from(top.abs_diff(logit))]).sum();
    log_sum(sum) + 256 * u32::from(top.abs_diff(logits[usize::from(byte)]))
}

/// The windows in which held-out `text` is scored. They overlap by a byte, so all but its first are predicted once.
pub fn score_windows(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let starts = (0..text.len().saturating_sub(1)).step_by(SCORE_WINDOW);
    starts.map(move |start| &text[start..text.len().min(start + SCORE_WINDOW + 1)])
}

/// The number of [`score_windows`] in a text of `len` bytes.
pub fn score_window_count(len: u64) -> u64 {
    len.saturating_sub(1).div_ceil(SCORE_WINDOW as u64)
}

/// A summed `loss` over `bytes` predictions, for people to read.
pub fn bits_per_byte(loss: u64, bytes: u64) -> f64 {
    loss as f64 / f64::from(UNITS_PER_BIT) / bytes as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_agree_with_floats() {
        for (i, &weight) in EXP2.iter().enumerate() {
            assert_eq!(f64::from(weight), (16.0 - i as f64 / 16.0).exp2().round());
        }
        for sum in (1 << 16..=1 << 24).step_by(61) {
            assert!((f64::from(log_sum(sum)) - (f64::from(sum).log2() - 16.0) * 4096.0).abs() < 0.75, "{sum}");
        }
    }

    #[test]
    fn equal_logits_cost_eight_bits() {
        assert_eq!(byte_loss(&[-128; VOCABULARY], 7), 8 * UNITS_PER_BIT);
    }

    #[test]
    fn score_windows_predict_every_byte_but_the_first_once() {
        for len in [0, 1, 2, 1024, 1025, 1026, 2049, 3000] {
            let predicted: usize = score_windows(&vec![0; len]).map(|window| window.len() - 1).sum();
            assert_eq!(predicted, len.saturating_sub(1));
            assert_eq!(score_windows(&vec![0; len]).count() as u64, score_window_count(len as u64));
        }
    }
}
