//! Holds a text to a JSON schema, with the token masks of `llguidance`.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use llguidance::api::TopLevelGrammar;
use llguidance::earley::SlicedBiasComputer;
use llguidance::toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::text::Vocabulary;

/// `llguidance` recurses along a schema's references and properties, and an overflow would end the process. This is
/// several times what the largest schema that a server takes can use, and only the pages that are touched cost memory.
const COMPILER_STACK_BYTES: usize = 1 << 30;

/// A model's tokens, arranged for working out masks. That takes up to a second for a large vocabulary.
pub(super) struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    /// A model may have several EOS tokens or none, so `llguidance` is given one past the vocabulary, and the real
    /// ones are allowed wherever the JSON may end.
    pub(super) fn new(vocabulary: &Vocabulary, size: usize) -> Result<Self> {
        vocabulary.require_text()?;
        let bytes_of = |id| {
            let bytes = vocabulary.token_bytes(id, true);
            let is_eos = vocabulary.generation().eos_ids.contains(&id);
            // A token with no bytes is never allowed. The marker is no byte of UTF-8.
            if is_eos || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) { Vec::new() } else { bytes }
        };
        let words: Vec<_> = (0..size as u32).map(bytes_of).chain([b"\xff<end>".into()]).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, size as u32), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let factory = ParserFactory::new(&tokens, InferenceCapabilities::default(), &SlicedBiasComputer::json_slices());
        let mut factory = factory.map_err(unusable)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub(super) fn compile(&self, schema: &str) -> Result<Grammar> {
        std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().name("grammar".into()).stack_size(COMPILER_STACK_BYTES);
            let thread = builder.spawn_scoped(scope, || self.compile_here(schema)).map_err(unusable)?;
            thread.join().unwrap_or_else(|_| Err(unusable("its compiler failed")))
        })
    }

    fn compile_here(&self, schema: &str) -> Result<Grammar> {
        let mut schema = match serde_json::from_str(schema).map_err(unusable)? {
            Value::Bool(true) => json!({}),
            object @ Value::Object(_) => object,
            _ => return Err(unusable("it must be an object")),
        };
        super::schema::check(&schema).map_err(unusable)?;
        // Given the choice of more whitespace, a small model may write nothing else.
        schema["x-guidance"] = json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
        let parser = self.0.create_parser(TopLevelGrammar::from_json_schema(schema)).map_err(unusable)?;
        let mut matcher = Matcher::new(Ok(parser));
        matcher.compute_mask().map_err(unusable)?;
        Ok(Grammar(Arc::new(Mutex::new(matcher))))
    }
}

fn unusable(cause: impl fmt::Display) -> Error {
    Error::Input(format!("the JSON schema cannot be followed: {:.500}", cause.to_string().trim_end()))
}

/// A JSON schema that has been compiled for one model.
#[derive(Clone)]
pub struct Grammar(Arc<Mutex<Matcher>>);

impl Grammar {
    pub(super) fn start(&self) -> GrammarState {
        GrammarState(self.0.lock().unwrap_or_else(PoisonError::into_inner).clone())
    }
}

impl PartialEq for Grammar {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Grammar")
    }
}

/// Where one sequence is within its JSON.
pub(super) struct GrammarState(Matcher);

impl GrammarState {
    /// Takes all probability from the tokens that cannot come next.
    pub(super) fn mask(&mut self, logits: &mut [f32], eos_ids: &[u32]) -> Result<()> {
        let mut allowed = self.0.compute_mask().map_err(unusable)?;
        if self.0.is_accepting().map_err(unusable)? {
            eos_ids.iter().filter(|&&id| (id as usize) < logits.len()).for_each(|&id| allowed.allow_token(id));
        }
        for (logits, &bits) in logits.chunks_mut(32).zip(allowed.as_slice()) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if bits >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    /// Moves past a token that the mask allowed, and tells whether the JSON is complete.
    pub(super) fn advance(&mut self, id: u32, eos_ids: &[u32]) -> Result<bool> {
        if eos_ids.contains(&id) {
            return Ok(true);
        }
        self.0.consume_token(id).map_err(unusable)?;
        Ok(self.0.is_stopped())
    }
}
