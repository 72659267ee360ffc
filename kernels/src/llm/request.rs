//! What a step is given, and what it gives back.

/// Tokens for one sequence of a ragged batch.
#[derive(Clone, Copy, Debug)]
pub struct Feed<'a> {
    /// The slot that holds the sequence. A step names each slot at most once.
    pub slot: usize,
    /// At least one id. They follow those that the slot has read, and are run as a batch.
    pub ids: &'a [u32],
    /// What to compute from them.
    pub want: Want<'a>,
}

/// What to compute for a sequence.
#[derive(Clone, Copy, Debug)]
pub enum Want<'a> {
    /// Only its cache is filled.
    Nothing,
    /// The logits that follow its last id.
    Logits,
    /// The logits that follow each of its ids, one row after another.
    AllLogits,
    /// A token sampled from the last id's logits.
    Token(SamplingParams),
    /// The log-probability of each target after the id at the same place. There is a target for each id.
    Logprobs(&'a [u32]),
}

/// How to sample one token: temperature, then top-k, then top-p. Among equal logits the lower id ranks first.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct SamplingParams {
    /// Divides the logits. At 0 the most probable token is taken.
    pub temperature: f32,
    /// Keeps only this many of the most probable tokens; 0 keeps all.
    pub top_k: u32,
    /// Then keeps the fewest of the most probable tokens that hold this share of what is left.
    pub top_p: f32,
    /// Uniform random bits, fresh for each token. The token depends on nothing else but the logits.
    pub random: u64,
}

impl SamplingParams {
    /// Takes the most probable token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, random: 0 };
}

/// The answer to a [`Want`]. Log-probabilities are natural, and taken before temperature.
#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// Nothing was wanted.
    Nothing,
    /// A logit for each id of the vocabulary.
    Logits(Vec<f32>),
    /// The token that was sampled. The sequence has not read it yet.
    Token {
        /// Its id.
        id: u32,
        /// Its log-probability.
        logprob: f32,
    },
    /// A log-probability for each target.
    Logprobs(Vec<f32>),
}
