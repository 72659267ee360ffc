//! How well an EGG model predicts a text.

use brood_egg::loss::{SCORE_WINDOW, bits_per_byte};
use brood_egg::{Model, State};
use brood_kernels::Device;

use crate::error::{Error, Result};

/// Bytes between two reports of progress: whole windows, and enough of them to fill a GPU.
const PART: usize = 8192 * SCORE_WINDOW;

/// A model's loss on a text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Score {
    /// In 1/4096 bit.
    pub loss: u64,
    /// The bytes predicted: all but the text's first.
    pub bytes: u64,
}

impl Score {
    /// The mean loss.
    pub fn bits_per_byte(self) -> f64 {
        bits_per_byte(self.loss, self.bytes)
    }
}

/// Scores `text` in windows of 1,024 bytes. `progress` gets the score so far, every 8 MiB and at the end.
pub fn score(model: &Model, device: &Device, text: &[u8], mut progress: impl FnMut(Score)) -> Result<Score> {
    if text.len() < 2 {
        return Err(Error::Input(format!("scoring needs at least 2 bytes of text, and there are {}", text.len())));
    }
    let mut trainer = device.trainer(&State::from_model(model)).map_err(Error::from_device)?;
    let mut score = Score::default();
    for start in (0..text.len() - 1).step_by(PART) {
        let part = &text[start..text.len().min(start + PART + 1)];
        score.loss += trainer.score(part).map_err(Error::from_device)?;
        score.bytes += part.len() as u64 - 1;
        progress(score);
    }
    Ok(score)
}
