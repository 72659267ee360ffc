//! Rollouts as people read them: the lines of `rollouts.jsonl`, and the samples on the terminal and the dashboard.

use std::borrow::Cow;

use brood_corpus::{Example, Prompt};
use brood_es::JsonObject;
use brood_proto::wire::{MAX_SHOWN_BYTES, Sample};
use brood_reward::{Reward, Score};
use serde_json::{Value, json};

/// Of each text. Two of them fit a line even if every byte needs an escape of six.
const LINE_TEXT_BYTES: usize = 3500;
const SAMPLE_TEXT_BYTES: usize = 2000;

/// Both ends of a long text, since a question or a result comes last.
fn excerpt(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return text.into();
    }
    let start = &text[..text.floor_char_boundary(max_bytes / 2)];
    let end = &text[text.ceil_char_boundary(text.len() - max_bytes / 2)..];
    format!("{start} … {end}").into()
}

/// The keys of a member's line. What its rewards have logged is left out if that makes it too long.
pub(super) fn line(member: usize, example: &Example, text: &str, score: &Score, rewards: &[Reward]) -> Option<String> {
    let whole_prompt = example.prompt_json().as_json();
    let prompt = serde_json::from_str(whole_prompt).ok().filter(|_| whole_prompt.len() <= LINE_TEXT_BYTES);
    let values = rewards.iter().zip(&score.values).map(|(reward, value)| (reward.name.clone(), json!(value)));
    let mut keys = JsonObject::from([
        ("pair".into(), (member / 2).into()),
        ("prompt".into(), prompt.unwrap_or_else(|| excerpt(&question(example), LINE_TEXT_BYTES).into())),
        ("completion".into(), excerpt(text, LINE_TEXT_BYTES).into()),
        ("reward".into(), score.total.into()),
        ("rewards".into(), Value::Object(values.collect())),
    ]);
    if !score.extras.is_empty() {
        keys.insert("extras".into(), Value::Object(score.extras.iter().cloned().collect()));
    }
    if let Some(failure) = &score.skipped {
        keys.insert("skipped".into(), excerpt(&failure.fault.to_string(), 200).into());
    }
    let fitting = |keys: &JsonObject| serde_json::to_string(keys).ok().filter(|json| json.len() <= MAX_SHOWN_BYTES);
    fitting(&keys).or_else(|| {
        keys.shift_remove("extras");
        fitting(&keys)
    })
}

/// A prompt's text, or that of its last message.
fn question(example: &Example) -> String {
    match example.prompt() {
        Prompt::Text(text) => text,
        Prompt::Chat(mut messages) => messages.pop().map(|message| message.content).unwrap_or_default(),
    }
}

/// The tuned model's answer beside the base's.
pub(super) fn sample(example: &Example, tuned: &str, base: &str) -> Sample {
    let [prompt, text, truth] = [&question(example), tuned, base].map(|text| excerpt(text, SAMPLE_TEXT_BYTES).into());
    Sample { step: 0, prompt, text, truth }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_text_keeps_both_ends_whole() {
        assert_eq!(excerpt("道道道道道", 15), "道道道道道");
        assert_eq!(excerpt("a道道道道b", 10), "a道 … 道b");
    }
}
