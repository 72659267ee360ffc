//! Changes a sequence's logits on the host before its token is sampled, in vLLM's order.

use std::collections::HashMap;
use std::sync::Arc;

use super::ExtraSampling;
use super::grammar::GrammarState;
use crate::error::{Error, Result};
use crate::text::Vocabulary;

/// What the settings of one sequence do to its logits. It must be told every token that is made while it is in use.
pub(super) struct LogitsProcessor {
    settings: ExtraSampling,
    vocabulary: Arc<Vocabulary>,
    /// Those that end the sequence, and that `min_tokens` therefore holds back.
    end_ids: Vec<u32>,
    /// How often each token has been made. Under a repetition penalty the prompt's are here too, from 0.
    counts: HashMap<u32, u32>,
    grammar: Option<GrammarState>,
}

fn ban(logits: &mut [f32], ids: &[u32]) {
    for &id in ids {
        if let Some(logit) = logits.get_mut(id as usize) {
            *logit = f32::NEG_INFINITY;
        }
    }
}

fn greatest(logits: &[f32]) -> f32 {
    logits.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

impl LogitsProcessor {
    pub(super) fn new(settings: &ExtraSampling, prompt: &[u32], end_ids: &[u32], vocabulary: Arc<Vocabulary>) -> Self {
        let penalized = if settings.repetition_penalty == 1.0 { &[] } else { prompt };
        Self {
            settings: settings.clone(),
            vocabulary,
            end_ids: end_ids.into(),
            counts: penalized.iter().map(|&id| (id, 0)).collect(),
            grammar: settings.grammar.as_ref().map(|grammar| grammar.start()),
        }
    }

    /// For the token that follows `made` tokens.
    pub(super) fn apply(&mut self, logits: &mut [f32], made: usize, temperature: f32) -> Result<()> {
        for &(id, bias) in self.settings.logit_bias.iter() {
            logits[id as usize] += bias as f32;
        }
        self.penalize(logits);
        let generation = self.vocabulary.generation();
        ban(logits, &generation.suppressed_ids);
        if made == 0 {
            ban(logits, &generation.suppressed_first_ids);
        }
        if let Some(grammar) = &mut self.grammar {
            grammar.mask(logits, &generation.eos_ids)?;
        }
        // Where the JSON can only end, it does.
        let can_go_on = || (0..).zip(&*logits).any(|(id, logit)| logit.is_finite() && !self.end_ids.contains(&id));
        if made < self.settings.min_tokens && can_go_on() {
            ban(logits, &self.end_ids);
        }
        let greatest = greatest(logits);
        if !greatest.is_finite() {
            return Err(Error::Input("no token is left to choose: all are suppressed, or not finite".into()));
        }
        if self.settings.min_p > 0.0 {
            let least = greatest + temperature * self.settings.min_p.ln() as f32;
            logits.iter_mut().filter(|logit| **logit < least).for_each(|logit| *logit = f32::NEG_INFINITY);
        }
        Ok(())
    }

    fn penalize(&self, logits: &mut [f32]) {
        let ExtraSampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        for (&id, &count) in &self.counts {
            let logit = &mut logits[id as usize];
            *logit = if *logit > 0.0 { *logit / repetition_penalty as f32 } else { *logit * repetition_penalty as f32 };
            if count > 0 {
                *logit -= (presence_penalty + frequency_penalty * f64::from(count)) as f32;
            }
        }
    }

    /// Takes the token that was sampled, and tells whether it completes the JSON.
    pub(super) fn accept(&mut self, id: u32) -> Result<bool> {
        let count = self.counts.entry(id).or_default();
        *count = count.saturating_add(1);
        match &mut self.grammar {
            Some(grammar) => grammar.advance(id, &self.vocabulary.generation().eos_ids),
            None => Ok(false),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEVER: f32 = f32::NEG_INFINITY;

    /// After the prompt `[0, 1]` and the tokens `[1, 1, 2]`, where 3 ends the sequence.
    fn processed(settings: ExtraSampling, temperature: f32) -> [f32; 4] {
        let mut processor = LogitsProcessor::new(&settings, &[0, 1], &[3], Vocabulary::bytes().into());
        for id in [1, 1, 2] {
            processor.accept(id).unwrap();
        }
        let mut logits = [4.0, 2.0, -2.0, 1.0];
        processor.apply(&mut logits, 3, temperature).unwrap();
        logits
    }

    #[test]
    fn each_setting_does_what_it_does_in_vllm() {
        let plain = ExtraSampling::default;
        for (settings, expected) in [
            (ExtraSampling { presence_penalty: 0.5, ..plain() }, [4.0, 1.5, -2.5, 1.0]),
            (ExtraSampling { frequency_penalty: 0.5, ..plain() }, [4.0, 1.0, -2.5, 1.0]),
            (ExtraSampling { repetition_penalty: 2.0, presence_penalty: -1.0, ..plain() }, [2.0, 2.0, -3.0, 1.0]),
            (ExtraSampling { logit_bias: [(2, 10.0)].into(), ..plain() }, [4.0, 2.0, 8.0, 1.0]),
            (ExtraSampling { min_tokens: 4, ..plain() }, [4.0, 2.0, -2.0, NEVER]),
            (ExtraSampling { min_tokens: 3, ..plain() }, [4.0, 2.0, -2.0, 1.0]),
            (ExtraSampling { min_p: 0.1, ..plain() }, [4.0, 2.0, NEVER, NEVER]),
        ] {
            assert_eq!(processed(settings.clone(), 1.0), expected, "{settings:?}");
        }
        assert_eq!(processed(ExtraSampling { min_p: 0.1, ..plain() }, 2.0), [4.0, 2.0, NEVER, 1.0]);
    }
}
