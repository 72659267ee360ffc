//! A pretrained model that is being fine-tuned by evolution strategies. It is for brood's own crates, and may change.
//!
//! A [`Tuner`] holds the base checkpoint and a delta for each weight of its layers. It generates the rollouts of any
//! members in one batch, applies a step's [`Update`], and exports the result. `kernels/src/llm/tuning.rs` has the
//! arithmetic. Its weights are a function of the [`Base`], the [`Recipe`] and each step's fitness, on any device.

mod activations;
mod base;
mod bench;
mod directions;
mod divergence;
mod export;
mod inspect;
mod recipe;
mod ridge;
mod rollouts;
mod shares;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use brood_es::{Applied, StepSeed};
use brood_kernels::llm::{Dtype, Engine};
pub use brood_kernels::llm::{MAX_PAIRS, Member, Traffic, TunedMatrix, Update};

pub use self::base::{Base, hash_of_checkpoint};
pub use self::bench::{StepTiming, StepWorkload};
pub use self::directions::Directions;
use self::divergence::Probe;
pub use self::inspect::{Inspection, inspect};
pub use self::recipe::{Recipe, default_population};
pub use self::rollouts::{Answer, Queue, Rollout, common_prefix};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::{self, Decoder, LoadOptions, PoolSize};
use crate::error::{Error, Result};
use crate::generate::{Reader, Scheduler};
use crate::hub::Download;
use crate::model::Model;
use crate::open::{Located, is_pretrained, locate};
use crate::options::Options;
use crate::other_formats::{explain_file, explain_folder};
use crate::text::Vocabulary;

/// The most rollouts at once. On a GPU, more would gain no speed.
const GPU_SLOTS: usize = 8192;
const CPU_SLOTS: usize = 256;
/// Rollouts are as fast as their batch is large, so they get more of a GPU than serving does.
const GPU_POOL_SHARE: f64 = 0.8;

/// What a [`Tuner`] is opened for.
#[derive(Clone, Copy, Default)]
pub struct TunerSettings<'a> {
    /// What an earlier opening of this run found. A hub id is then pinned to its commit, and other weights are refused.
    pub stored: Option<&'a Base>,
    /// Slots beside those of the rollouts, for [`Tuner::live_scheduler`].
    pub live_slots: usize,
    /// Raises the default context to this.
    pub least_context: usize,
    /// Whether [`Tuner::kl_from_base`] will be asked, which costs a short prefill now.
    pub measures_divergence: bool,
}

/// A pretrained model on a device, with the deltas of its tuning.
pub struct Tuner {
    engine: Engine,
    vocabulary: Arc<Vocabulary>,
    base: Base,
    /// Random weights have none.
    checkpoint: Option<Checkpoint>,
    folder: PathBuf,
    /// Whether the checkpoint has an adapter merged into it.
    is_merged: bool,
    tokenizer: Option<PathBuf>,
    probe: Option<Probe>,
    live_slots: usize,
    device: String,
    is_on_gpu: bool,
    /// The bytes of each token, once any have been needed.
    token_bytes: Vec<Vec<u8>>,
}

impl Tuner {
    /// Loads a base with all its deltas at 0. `options.slots` and `options.sinks` are not used.
    pub fn open(
        name: &Path,
        options: &Options,
        settings: TunerSettings<'_>,
        progress: &mut dyn FnMut(Download<'_>),
    ) -> Result<Self> {
        Self::load(name, options, Some(settings), progress)
    }

    /// Loads a model only to [generate](Self::generate) with, as batch-invariantly as in tuning. It has no deltas.
    pub fn open_for_scoring(name: &Path, options: &Options, progress: &mut dyn FnMut(Download<'_>)) -> Result<Self> {
        Self::load(name, options, None, progress)
    }

    fn load(
        name: &Path,
        options: &Options,
        tuning: Option<TunerSettings<'_>>,
        progress: &mut dyn FnMut(Download<'_>),
    ) -> Result<Self> {
        if !is_pretrained(name) {
            let problem =
                "this is no pretrained model; give a folder with a config.json, or a hub id such as OWNER/NAME";
            let other_format = explain_file(name).or_else(|| explain_folder(name));
            return Err(Error::file(name, other_format.as_deref().unwrap_or(problem)));
        }
        let settings = tuning.unwrap_or_default();
        let Located { path, adapter, tokenizer, vocabulary, device } =
            locate(&base::pinned(name, settings.stored), options, progress)?;
        let mut load_options = LoadOptions {
            slots: settings.live_slots + if device.is_gpu() { GPU_SLOTS } else { CPU_SLOTS },
            sinks: None,
            least_context: settings.least_context,
            is_batch_invariant: true,
            adapter: adapter.clone(),
            always_rounds_adapter: true,
            ..options.for_checkpoint()?
        };
        if device.is_gpu() && options.kv_cache_bytes.is_none() {
            load_options.kv_pool = PoolSize::Share(GPU_POOL_SHARE);
        }
        let (mut program, capacity) = engine::wire(&path, &load_options)?;
        let checkpoint = (!options.random_weights).then(|| Checkpoint::open(&path, adapter.as_deref())).transpose()?;
        let mut base = Base::default();
        if tuning.is_some() {
            let layers = base::layer_matrices(&program);
            // In f32 a delta must not be rounded away, although the base's own format would do for the base.
            let running =
                |own: Dtype| if capacity.kv_dtype == Dtype::F32 && own != Dtype::Int8 { Dtype::F32 } else { own };
            // Reading a large base takes a while, so its size is checked first.
            layers.iter().for_each(|(id, matrix)| program.tune(*id, 0.0, running(matrix.dtype)));
            device.check_weights_fit(&program).map_err(Error::from_device)?;
            base =
                Base::identify(name, adapter.as_ref().unwrap_or(&path), checkpoint.as_ref(), &layers, settings.stored)?;
            for ((id, matrix), &scale) in layers.iter().zip(&base.scales) {
                program.tune(*id, scale, running(matrix.dtype));
            }
        }
        let mut engine = device.engine(program, capacity).map_err(Error::from_device)?;
        engine.set_directions(&base.directions.0).map_err(Error::from_device)?;
        let probe = if settings.measures_divergence {
            Probe::new(&mut engine, &vocabulary, settings.live_slots)?
        } else {
            None
        };
        Ok(Self {
            engine,
            vocabulary,
            base,
            checkpoint,
            folder: path,
            is_merged: adapter.is_some(),
            tokenizer,
            probe,
            live_slots: settings.live_slots,
            device: device.name(),
            is_on_gpu: device.is_gpu(),
            token_bytes: Vec::new(),
        })
    }

    /// What a run must store of its base.
    pub fn base(&self) -> &Base {
        &self.base
    }

    /// The name of its device.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// Whether that is a GPU.
    pub fn is_on_gpu(&self) -> bool {
        self.is_on_gpu
    }

    /// Tokenizes prompts and checks them, on any thread.
    pub fn reader(&self) -> Reader {
        Reader::new(self.vocabulary.clone(), self.engine.limits())
    }

    /// Its tokens.
    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    /// The engine, whose first [`TunerSettings::live_slots`] are the caller's.
    pub fn engine(&mut self) -> &mut Engine {
        &mut self.engine
    }

    /// A scheduler for requests to the model as it stands. Step it on [`Self::engine`], or on the decoder that
    /// [`Self::generate`] lends between passes. It changes no rollout's bits.
    pub fn live_scheduler(&self) -> Scheduler {
        Scheduler::with_slots(&self.engine, self.vocabulary.clone(), 0..self.live_slots)
    }

    /// Moves the weights by one step's votes.
    pub fn apply(&mut self, update: &Update) -> Result<Applied> {
        self.engine.update(update).map_err(Error::from_device)
    }

    /// Goes back to the base, whose digest is 0.
    pub fn reset(&mut self) -> Result<()> {
        self.apply(&Update { seed: StepSeed(0), voters: Vec::new(), learning_rate: 0.0, decay: 1.0 }).map(drop)
    }

    /// The mean KL divergence of its next-token distribution from the base's, in nats, on a fixed text that has nothing
    /// to do with any task. There is none without a tokenizer, or unless it [was asked for](TunerSettings).
    pub fn kl_from_base(&mut self) -> Result<Option<f64>> {
        self.probe.as_ref().map(|probe| probe.divergence(&mut self.engine, self.live_slots)).transpose()
    }

    /// The model as it stands, to generate and serve with.
    pub fn into_model(self) -> Model {
        Model {
            decoder: Box::new(self.engine),
            vocabulary: self.vocabulary,
            device: self.device,
            is_on_gpu: self.is_on_gpu,
        }
    }
}
