//! The direction of each tuned input: the part of `b` that is the same for every member of a run.
//!
//! With `b` all noise, every move changes what a matrix does to any text, and so the model forgets. Yet nearly all that
//! it learns comes through one direction, that of the task's mean input. So most of `b` is a fixed vector whose product
//! with the input is about constant on the task's tokens, and near 0 on other text. The noise that remains keeps the
//! update's rank full.

use base64::prelude::{BASE64_STANDARD, Engine};
use brood_es::noise::VARIANCE;
use brood_kernels::llm::MAX_DIRECTION;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::activations::{Activations, InputRows};
use super::base::in_parallel;
use super::{Answer, Rollout, Tuner, ridge};
use crate::error::{Error, Result};
use crate::generate::Sampling;

/// On the task's tokens, a direction gives `b·x` this many times the power that the noise does. So the two together
/// have four times the noise's deviation there.
const POWER_OVER_NOISE: f32 = 15.0;

/// The fit reads so many prompts, and so much of the base's answer to each.
const PROMPTS: usize = 16;
const MAX_ANSWER_TOKENS: usize = 64;

/// One for each tuned input in the engine's order, or none at all. Each is stored as its signed bytes in base64.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Directions(pub Vec<Vec<i8>>);

impl Serialize for Directions {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|direction| BASE64_STANDARD.encode(bytemuck::cast_slice(direction))))
    }
}

impl<'de> Deserialize<'de> for Directions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let decode = |text: String| match BASE64_STANDARD.decode(text) {
            Ok(bytes) => Ok(bytemuck::cast_slice(&bytes).to_vec()),
            Err(error) => Err(serde::de::Error::custom(format!("a direction is not base64: {error}"))),
        };
        Vec::deserialize(deserializer)?.into_iter().map(decode).collect::<std::result::Result<_, _>>().map(Self)
    }
}

impl Tuner {
    /// Fits the directions to some of a run's training `prompts`, and to the model's answers to those.
    /// They become part of [`Self::base`]. The other arguments are those of [`Self::generate`].
    pub fn fit_directions(&mut self, prompts: &[Rollout], sampling: &Sampling, prefix_tokens: usize) -> Result<()> {
        if prompts.is_empty() {
            return Err(Error::Input("there are no prompts to train on".into()));
        }
        let count = prompts.len().min(PROMPTS);
        let rollouts = Vec::from_iter((0..count).map(|index| prompts[index * prompts.len() / count].clone()));
        let sampling = Sampling { max_tokens: sampling.max_tokens.min(MAX_ANSWER_TOKENS), ..sampling.clone() };
        let answers = self.answers(&rollouts, &sampling, prefix_tokens)?;
        // A rollout never reads its last token.
        let sequences = Vec::from_iter(rollouts.iter().zip(&answers).map(|(rollout, Answer { token_ids, .. })| {
            [&rollout.prompt, &token_ids[..token_ids.len().saturating_sub(1)]].concat()
        }));
        let activations =
            Activations::read(&mut self.engine, &self.vocabulary, self.live_slots, &sequences, prefix_tokens)?;
        let inputs = Vec::from_iter(activations.on_task.iter().zip(&activations.elsewhere));
        let directions = in_parallel(&inputs, |(on_task, elsewhere)| Ok(direction(on_task, elsewhere)))?;
        self.set_directions(Directions(directions))
    }

    /// Takes the directions that a run has settled on, which another worker may have fitted.
    pub fn set_directions(&mut self, directions: Directions) -> Result<()> {
        self.engine.set_directions(&directions.0).map_err(Error::from_device)?;
        self.base.directions = directions;
        Ok(())
    }
}

fn direction(on_task: &InputRows, elsewhere: &InputRows) -> Vec<i8> {
    let fitted = ridge::separate(on_task, elsewhere);
    let task_power = on_task.mean_square_product(&fitted);
    // Where the task's rows have little in common, it must not grow so long that it does more harm than noise would.
    let power_anywhere = fitted.iter().map(|value| value * value).sum::<f32>() / fitted.len() as f32;
    let gain = (POWER_OVER_NOISE * VARIANCE as f32 / task_power.max(power_anywhere).max(1e-12)).sqrt();
    let limit = f32::from(MAX_DIRECTION);
    fitted.iter().map(|value| (gain * value).round().clamp(-limit, limit) as i8).collect()
}

#[cfg(test)]
mod tests {
    use brood_es::noise::split_mix;

    use super::*;

    const WIDTH: usize = 200;

    /// Noise within ±1, with 6 added to column 0 and `shift` to columns 1 to 8.
    fn rows(seed: u64, count: u64, shift: f32) -> InputRows {
        let mut rows = InputRows::new(WIDTH);
        for row in 0..count {
            let noise = |column: usize| f32::from(split_mix(seed + row, column as u64) as i8) / 128.0;
            let mut numbers = Vec::from_iter((0..WIDTH).map(noise));
            numbers[0] += 6.0;
            numbers[1..9].iter_mut().for_each(|number| *number += shift);
            rows.push(&numbers);
        }
        rows
    }

    #[test]
    fn a_direction_responds_to_fresh_rows_of_its_task_and_hardly_to_others() {
        let found = direction(&rows(0, 250, 2.0), &rows(1000, 350, 0.0));
        let found = Vec::from_iter(found.into_iter().map(f32::from));
        let over_noise = |rows: InputRows| rows.mean_square_product(&found) / VARIANCE as f32;
        let [on_task, elsewhere] = [rows(2000, 250, 2.0), rows(3000, 250, 0.0)].map(over_noise);
        assert!((13.0..16.0).contains(&on_task) && elsewhere < 0.8, "{on_task}, {elsewhere}");
    }

    #[test]
    fn rows_of_zeros_give_no_direction() {
        let mut zeros = InputRows::new(WIDTH);
        zeros.push(&[0.0; WIDTH]);
        assert_eq!(direction(&zeros, &InputRows::new(WIDTH)), [0; WIDTH]);
    }

    #[test]
    fn they_are_stored_as_base64() {
        let directions = Directions(vec![vec![-96, 0, 96], vec![1]]);
        let json = r#"["oABg","AQ=="]"#;
        assert_eq!(serde_json::to_string(&directions).unwrap(), json);
        assert_eq!(serde_json::from_str::<Directions>(json).unwrap(), directions);
        assert!(serde_json::from_str::<Directions>(r#"["o!"]"#).unwrap_err().to_string().contains("not base64"));
    }
}
