//! A device that tunes, and what the workers of one process share.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use brood_corpus::{Corpus, Dataset, Hash};
use brood_kernels::{Device, Group};
use brood_models::internal::{Download, Reader};
use brood_models::tune::{Base, Tuner, TunerSettings};
use brood_proto::Error;

use super::prompts::Prompts;
use super::rewards::Rewards;
use super::settings::{Setup, TASK};
use super::task::TuneTask;
use crate::decode::RUN_SLOTS;
use crate::tasks::{Backend, Task, TaskError, TaskResult, TaskSpec};

/// Makes something that shows how far a download is.
pub type Downloads = fn() -> Box<dyn FnMut(Download<'_>)>;

/// A folder inside the run's.
pub struct ExportTarget {
    #[allow(missing_docs)]
    pub folder: PathBuf,
    /// Fails if the run's folder is no longer this process's to write.
    pub check: Box<dyn Fn() -> Result<(), Error> + Send + Sync>,
}

/// What a process's own command says of a run, and what its workers need only once between them.
pub struct Node {
    /// The only rewards that it will run.
    pub rewards: Rewards,
    /// Its own copy of the base, if that is not where the run says.
    pub model: Option<PathBuf>,
    /// The same for a tokenizer.
    pub tokenizer: Option<PathBuf>,
    /// Where the model goes when the run ends.
    pub export_to: Option<ExportTarget>,
    downloads: Downloads,
    data: Mutex<Option<Arc<RunData>>>,
    prompts: Mutex<Option<TokenizedData>>,
    /// The hash of the model that has been exported.
    exported: Mutex<Option<String>>,
}

/// A run's data sets.
pub(super) struct RunData {
    hashes: Vec<Hash>,
    pub data: Dataset,
    /// Without it, some of `data` is held out.
    pub valid: Option<Dataset>,
}

/// Prompts, and what they were made from.
struct TokenizedData {
    data: Arc<RunData>,
    setup: Setup,
    prompts: Arc<Prompts>,
}

fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Node {
    /// One that finds the base where the run says, and exports nothing.
    pub fn new(rewards: Rewards, downloads: Downloads) -> Self {
        Self {
            rewards,
            model: None,
            tokenizer: None,
            export_to: None,
            downloads,
            data: Mutex::default(),
            prompts: Mutex::default(),
            exported: Mutex::default(),
        }
    }

    pub(super) fn data(&self, datasets: &[Corpus]) -> TaskResult<Arc<RunData>> {
        let hashes: Vec<Hash> = datasets.iter().map(Corpus::hash).collect();
        let mut kept = lock(&self.data);
        if let Some(data) = kept.as_ref().filter(|data| data.hashes == hashes) {
            return Ok(data.clone());
        }
        let unusable = |cause: String| TaskError::Worker(Error::Failure(cause));
        let read = |bytes: &Corpus| Dataset::from_bytes(bytes.as_ref()).map_err(|error| unusable(error.to_string()));
        let data = read(datasets.first().ok_or_else(|| unusable("the run has no data".into()))?)?;
        let valid = datasets.get(1).map(read).transpose()?;
        Ok(kept.insert(Arc::new(RunData { hashes, data, valid })).clone())
    }

    /// The error names the first prompt that the model cannot read.
    pub(super) fn prompts(&self, data: &Arc<RunData>, setup: &Setup, reader: &Reader) -> Result<Arc<Prompts>, String> {
        let mut kept = lock(&self.prompts);
        if let Some(kept) = kept.as_ref().filter(|kept| Arc::ptr_eq(&kept.data, data) && kept.setup == *setup) {
            return Ok(kept.prompts.clone());
        }
        let prompts = Arc::new(Prompts::of_run(&data.data, data.valid.as_ref(), reader, &setup.generation)?);
        *kept = Some(TokenizedData { data: data.clone(), setup: setup.clone(), prompts: prompts.clone() });
        Ok(prompts)
    }

    pub(super) fn open(&self, setup: &Setup, base: Option<&Base>, device: &brood_models::Options) -> TaskResult<Tuner> {
        let mut options = device.clone();
        options.dtype = setup.dtype.clone();
        options.tokenizer = self.tokenizer.clone().or(setup.tokenizer.clone());
        let settings =
            TunerSettings { stored: base, live_slots: RUN_SLOTS, measures_divergence: true, ..Default::default() };
        let model = self.model.as_ref().unwrap_or(&setup.model);
        if model.is_absolute() && !model.exists() && self.model.is_none() {
            let problem = format!("the run's base is {}, which is not on this machine", model.display());
            return Err(TaskError::Worker(Error::Usage(format!("{problem}; give this worker a copy with --model"))));
        }
        Ok(Tuner::open(model, &options, settings, &mut *(self.downloads)())?)
    }

    /// The hash of the tuned model, which is exported too if this process is to do that.
    pub(super) fn finish(&self, tuner: &mut Tuner) -> TaskResult<String> {
        let Some(ExportTarget { folder, check }) = &self.export_to else { return Ok(tuner.weights_hash()?) };
        let mut exported = lock(&self.exported);
        if let Some(hash) = exported.clone()
            && tuner.weights_hash()? == hash
        {
            return Ok(hash);
        }
        check().map_err(TaskError::Worker)?;
        let failure = |error| Error::Failure(format!("{error}; make room or fix that, and the same command resumes"));
        Ok(exported.insert(tuner.export(folder).map_err(failure).map_err(TaskError::Worker)?).clone())
    }
}

/// A device for a tuning run.
pub struct TuneBackend {
    /// It gives the name. The model is opened on the same by `options`.
    pub device: Device,
    /// The device, its threads and the size of its KV pool.
    pub options: brood_models::Options,
    #[allow(missing_docs)]
    pub node: Arc<Node>,
}

impl Backend for TuneBackend {
    fn name(&self) -> String {
        self.device.name()
    }

    fn is_gpu(&self) -> bool {
        self.device.is_gpu()
    }

    fn task(&self, spec: &TaskSpec<'_>) -> TaskResult<Box<dyn Task>> {
        if spec.task != TASK {
            let refusal = "the run does not tune on a reward; start this worker without --reward";
            return Err(TaskError::Worker(Error::Usage(refusal.into())));
        }
        Ok(Box::new(TuneTask::open(self.node.clone(), &self.options, spec)?))
    }

    fn group_id(&self) -> brood_kernels::Result<Vec<u8>> {
        self.device.group_id()
    }

    fn join_group(
        &self,
        id: &[u8],
        rank: u32,
        ranks: u32,
        give_up: &dyn Fn() -> bool,
    ) -> brood_kernels::Result<Box<dyn Group>> {
        self.device.join_group(id, rank, ranks, give_up)
    }
}
