//! The library's handle on a model of any family.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::engine::{self, Decoder, Output, Want};
use crate::error::{Error, Result};
use crate::generate::{Completions, Driver, Generation, Held, Reader, Sampling, check_ids};
use crate::open::load;
use crate::options::Options;
use crate::text::{Prompt, Vocabulary};

/// A language model on a device, with a slot for each sequence that it can read at once.
pub struct Model {
    pub(crate) decoder: Box<dyn Decoder>,
    pub(crate) vocabulary: Arc<Vocabulary>,
    pub(crate) device: String,
    pub(crate) is_on_gpu: bool,
}

/// Ids for one slot of a [step](Model::step).
#[derive(Clone, Copy, Debug)]
pub struct Feed<'a>(engine::Feed<'a>);

impl<'a> Feed<'a> {
    /// The slot reads `ids`, and gives the logits that follow the last.
    pub fn with_logits(slot: usize, ids: &'a [u32]) -> Self {
        Self(engine::Feed { slot, ids, want: Want::Logits })
    }

    /// The slot only reads `ids`, which costs less.
    pub fn without_logits(slot: usize, ids: &'a [u32]) -> Self {
        Self(engine::Feed { slot, ids, want: Want::Nothing })
    }
}

impl Model {
    /// Opens an EGG `.safetensors` file, a run folder, a folder in the Hugging Face layout, or a hub id.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(name, &Options::default())
    }

    /// The same, with a choice of device, number format, tokenizer and context.
    pub fn open_with(name: impl AsRef<Path>, options: &Options) -> Result<Self> {
        load(name.as_ref(), options, &mut |_| ())
    }

    /// Ids are below this, and a step gives this many logits.
    pub fn vocabulary_size(&self) -> usize {
        self.decoder.limits().vocabulary
    }

    /// The ids that the model reads for `prompt`. An empty prompt becomes BOS, or for EGG a line feed.
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        self.vocabulary.encode(prompt)
    }

    /// The text that `ids` add to whatever came before them, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.vocabulary.require_text()?;
        check_ids("id", ids, self.decoder.limits())?;
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.vocabulary.token_bytes(id, true)).collect();
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// Starts to continue `prompt`, in an empty slot. Each token is computed when the result is asked for it.
    pub fn generate(&mut self, prompt: &Prompt, sampling: &Sampling) -> Result<Generation<'_>> {
        let ids = prompt_ids(self, prompt)?;
        Generation::new(self.driver(), ids, sampling)
    }

    /// Continues many prompts together, in the empty slots. Each draws as it would alone, and all are checked
    /// before any is run.
    pub fn generate_batch(&mut self, prompts: &[Prompt], sampling: &Sampling) -> Result<Completions<'_>> {
        let encode = |(prompt, number)| {
            prompt_ids(self, prompt).map_err(|cause| Error::Input(format!("prompt {number}: {cause}")))
        };
        let prompts = prompts.iter().zip(1..).map(encode).collect::<Result<_>>()?;
        Completions::new(self.driver(), prompts, sampling)
    }

    /// Feeds ids to some slots as one batch, after what each has read so far. It gives each feed's logits in order,
    /// and an empty vector where none were asked for. After an [`Error::Input`] every slot is as it was.
    pub fn step(&mut self, feeds: &[Feed<'_>]) -> Result<Vec<Vec<f32>>> {
        let feeds: Vec<_> = feeds.iter().map(|feed| feed.0).collect();
        let logits = |output| if let Output::Logits(logits) = output { logits } else { Vec::new() };
        Ok(self.decoder.step(&feeds)?.into_iter().map(logits).collect())
    }

    /// Empties a slot for a new sequence. Slots start empty.
    pub fn clear(&mut self, slot: usize) -> Result<()> {
        let slots = self.decoder.limits().slots;
        if slot >= slots {
            return Err(Error::Input(format!("there is no slot {slot}; the model was opened with {slots}")));
        }
        self.decoder.clear(slot);
        Ok(())
    }

    fn driver(&mut self) -> Driver<'_> {
        Driver::new(Held::Lent(self.decoder.as_mut()), self.vocabulary.clone())
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Model({} tokens, on {})", self.vocabulary_size(), self.device)
    }
}

/// The ids of a prompt that the model can read.
pub fn prompt_ids(model: &Model, prompt: &Prompt) -> Result<Vec<u32>> {
    Reader::of(model).prompt_ids(prompt)
}

/// The name of the device that holds the model.
pub fn device_name(model: &Model) -> &str {
    &model.device
}

/// Whether that device is a GPU. An EGG model is on the CPU, whichever was asked for.
pub fn is_on_gpu(model: &Model) -> bool {
    model.is_on_gpu
}

/// What a server drives a [`Scheduler`](crate::generate::Scheduler) with.
pub fn into_parts(model: Model) -> (Box<dyn Decoder>, Arc<Vocabulary>) {
    (model.decoder, model.vocabulary)
}

/// Starts to continue `prompt` with EGG weights that stay the caller's.
pub fn generate<'a>(model: &'a brood_egg::Model, prompt: &Prompt, sampling: &Sampling) -> Result<Generation<'a>> {
    let (decoder, vocabulary) = (crate::egg::EggDecoder::new(model, 1), Vocabulary::bytes());
    let ids = vocabulary.encode(prompt)?;
    Generation::new(Driver::new(Held::Owned(Box::new(decoder)), vocabulary.into()), ids, sampling)
}
