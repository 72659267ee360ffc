//! The task of predicting the next byte with EGG.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brood_corpus::{Corpus, Split, Watch};
use brood_egg::loss::SCORE_WINDOW;
use brood_egg::{Settings, State};
use brood_es::{Advantages, Applied, Fitness, PairRange, StepSeed};
use brood_kernels::{Device, Error, Result, Text, Trainer, Votes};
use brood_models::{Prompt, Sampling, internal as models};
use brood_proto::wire::{EvaluateResult, Sample, ScoreResult};

use super::{Position, Sampler, Shard, Snapshot, Speed, SplitUpdate, Task, TaskResult, TaskSpec};
use crate::decode::ModelLoader;
use crate::monitor::Monitor;
use crate::orders::from_device;

const PROMPT_BYTES: usize = 48;
const SAMPLE_BYTES: usize = 96;
const SAMPLE_TEMPERATURE: f64 = 0.7;

/// A shard is long enough to time once it takes this long.
const MIN_TIMED_SHARD: Duration = Duration::from_millis(10);

const _: () = assert!(Split::STRIPE_UNIT.is_multiple_of(SCORE_WINDOW as u64), "a window would span two stripes");

struct Texts {
    train: Text,
    /// To score, and to take prompts from.
    held_out: Text,
    /// Whatever is reported of either text is read through this.
    watch: Watch,
}

/// The same bytes as a text that a device has not seen, so that it does not use the copy that it keeps.
struct Reread(Text);

impl AsRef<[u8]> for Reread {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

fn from_corpus(error: brood_corpus::Error) -> Error {
    Error::Usage(error.to_string())
}

impl Texts {
    /// A run's data sets are its corpus, and its held-out text unless that is split from the corpus.
    fn of(datasets: &[Corpus]) -> Result<Self> {
        match datasets {
            [corpus, valid] => {
                let watch = Watch::default().with(corpus).with(valid);
                Ok(Self { train: Arc::new(corpus.clone()), held_out: Arc::new(valid.clone()), watch })
            }
            [corpus] => {
                let split = corpus.split().map_err(from_corpus)?;
                let watch = Watch::default().with_split(&split);
                Ok(Self { train: Arc::new(split.train), held_out: Arc::new(split.held_out), watch })
            }
            _ => Err(Error::Usage(format!("the run has {} data sets, but EGG takes 1 or 2", datasets.len()))),
        }
    }
}

/// Next-byte loss on EGG.
pub struct EggTask {
    settings: Settings,
    texts: Texts,
    trainer: Box<dyn Trainer>,
    granule: u32,
    /// The first state's digest, until the trainer is restored or updated. A large state takes long to draw again.
    untouched: Option<u64>,
}

impl EggTask {
    pub(super) fn on(device: &Device, spec: &TaskSpec<'_>) -> Result<Self> {
        let granule = if device.is_gpu() { device.granule().max(1) } else { 1 };
        Self::new(spec, granule, |state| device.trainer(state))
    }

    /// `trainer` is given the first state, and runs `granule` pairs at once.
    pub fn new(
        spec: &TaskSpec<'_>,
        granule: u32,
        trainer: impl FnOnce(&State) -> Result<Box<dyn Trainer>>,
    ) -> Result<Self> {
        let settings: Settings = serde_json::from_str(spec.settings)
            .map_err(|error| Error::Usage(format!("cannot use the run's settings: {error}")))?;
        let texts = Texts::of(&spec.datasets)?;
        if (*texts.train).as_ref().len() <= settings.seq_len as usize {
            return Err(Error::Usage("the run's corpus is shorter than a window".into()));
        }
        let first = settings.first_state();
        Ok(Self { trainer: trainer(&first)?, untouched: Some(first.digest()), granule, settings, texts })
    }

    fn run_pairs(&mut self, seed: StepSeed, pairs: PairRange) -> Result<brood_egg::Evaluation> {
        let shard = brood_egg::Shard { seed, ..self.settings.shard(0, pairs) };
        let mut is_repeat = false;
        let evaluate = || {
            if is_repeat {
                self.texts.train = Arc::new(Reread(self.texts.train.clone()));
            }
            is_repeat = true;
            self.trainer.evaluate(&shard, &self.texts.train)
        };
        self.texts.watch.read(evaluate).map_err(from_corpus)?
    }

    fn time_shard(&mut self, pairs: u32) -> Result<Duration> {
        let began = Instant::now();
        self.run_pairs(StepSeed(0), PairRange::new(0, pairs))?;
        Ok(began.elapsed())
    }
}

fn state_of(settings: &Settings, snapshot: Option<&[u8]>) -> Result<State> {
    let Some(bytes) = snapshot else { return Ok(settings.first_state()) };
    let unusable = |cause: String| Error::Device(format!("cannot use the snapshot: {cause}"));
    match State::from_bytes(bytes).map_err(|error| unusable(error.to_string()))? {
        state if state.shape() == settings.shape => Ok(state),
        state => Err(unusable(format!("its model is {}, and the run's is {}", state.shape(), settings.shape))),
    }
}

/// The bytes that some windows read, out of the text that every `stride`th window of `text` makes. A window's last
/// byte is the next one's first, so the loss does not depend on how windows are shared out.
fn sampled(text: &[u8], windows: Range<usize>, stride: usize) -> Cow<'_, [u8]> {
    let length = windows.len() * SCORE_WINDOW + 1;
    let rest = text.get(windows.start.saturating_mul(stride).saturating_mul(SCORE_WINDOW)..).unwrap_or_default();
    if stride == 1 {
        return rest[..length.min(rest.len())].into();
    }
    rest.chunks(SCORE_WINDOW).step_by(stride).flatten().copied().take(length).collect()
}

impl Task for EggTask {
    fn pairs(&self) -> u32 {
        self.settings.pairs()
    }

    /// Times ever larger shards. That also warms the device up, so its first real shard is not taken for overdue.
    fn measure_speed(&mut self) -> TaskResult<Speed> {
        let granule = self.granule;
        let all = self.pairs();
        self.time_shard(1)?;
        // A CPU needs some pairs for each of its threads, however long one takes.
        let threads = std::thread::available_parallelism().map_or(1, usize::from) as u32;
        let enough = if granule > 1 { granule } else { 16 * threads };
        let mut pairs = granule.max(4).min(all);
        loop {
            let mut took = self.time_shard(pairs)?;
            if pairs == all || (took >= MIN_TIMED_SHARD && pairs >= enough) || took >= 50 * MIN_TIMED_SHARD {
                // A short timing is easily disturbed, and cheap to repeat.
                if took < 10 * MIN_TIMED_SHARD {
                    took = took.min(self.time_shard(pairs)?);
                }
                let seconds_per_pair = took.as_secs_f64().max(1e-9) / f64::from(pairs.next_multiple_of(granule));
                return Ok(Speed { seconds_per_pair, granule, overhead_pairs: 0.0 });
            }
            pairs = all.min(4 * pairs);
        }
    }

    fn restore(&mut self, state: Option<&[u8]>) -> TaskResult<u64> {
        if let (Some(digest), None) = (self.untouched.take(), state) {
            return Ok(digest);
        }
        let state = state_of(&self.settings, state)?;
        self.trainer.restore(&state)?;
        Ok(state.digest())
    }

    fn evaluate(&mut self, _: Position, shard: Shard, _: &mut Monitor<'_>) -> TaskResult<EvaluateResult> {
        let result = self.run_pairs(shard.seed, shard.pairs)?;
        let advantages = Advantages::encode(result.advantages).into();
        Ok(EvaluateResult { advantages, objective_sum: result.loss as f64, ..EvaluateResult::default() })
    }

    fn update(&mut self, at: Position, seed: StepSeed, fitness: &Fitness) -> TaskResult<Applied> {
        self.sum_votes(seed, 0, &fitness.values())?;
        Ok(self.apply(at.step, fitness.energy())?)
    }

    fn split_update(&mut self) -> Option<&mut dyn SplitUpdate> {
        Some(self)
    }

    fn snapshot(&mut self) -> TaskResult<Snapshot> {
        let state = self.trainer.state()?;
        let model = state.model();
        Ok(Snapshot {
            state: state.to_bytes(),
            digest: Some(state.digest()),
            model: models::to_bytes(&model),
            weights_hash: models::weights_hash(&model),
        })
    }

    fn score(
        &mut self,
        _: Position,
        windows: Range<usize>,
        stride: usize,
        _: &mut Monitor<'_>,
    ) -> TaskResult<ScoreResult> {
        let score = || {
            let text = sampled((*self.texts.held_out).as_ref(), windows.clone(), stride);
            let objective_sum = self.trainer.score(&text)? as f64;
            Ok(ScoreResult { objective_sum, terms: text.len().saturating_sub(1) as u64, ..ScoreResult::default() })
        };
        self.texts.watch.read(score).map_err(from_corpus)?
    }

    fn sampler(&mut self, seed: u64) -> TaskResult<Option<Sampler>> {
        let state = self.trainer.state()?;
        let held_out = self.texts.held_out.clone();
        Ok(Some(Box::new(move || {
            let text = (*held_out).as_ref();
            let text = &text[(seed % text.len().saturating_sub(PROMPT_BYTES + SAMPLE_BYTES).max(1) as u64) as usize..];
            let (prompt, truth) = text.split_at(PROMPT_BYTES.min(text.len() / 2));
            let mut sampling = Sampling::default();
            sampling.max_tokens = SAMPLE_BYTES;
            sampling.temperature = SAMPLE_TEMPERATURE;
            sampling.seed = Some(seed);
            let ids = Prompt::Ids(prompt.iter().map(|&byte| byte.into()).collect());
            let text = models::generate(&state.model(), &ids, &sampling).ok()?.complete().ok()?.text;
            let [prompt, truth] = [prompt, &truth[..SAMPLE_BYTES.min(truth.len())]].map(String::from_utf8_lossy);
            Some(Sample { step: 0, prompt: prompt.into(), text, truth: truth.into() })
        })))
    }

    fn copy_model(&mut self) -> TaskResult<Option<ModelLoader>> {
        Ok(Some(loader(self.trainer.state()?.model())))
    }
}

impl SplitUpdate for EggTask {
    fn sum_votes(&mut self, seed: StepSeed, first: u32, fitness: &[i8]) -> Result<()> {
        self.trainer.sum_votes(seed, first, fitness)
    }

    fn votes(&mut self) -> Votes<'_> {
        self.trainer.votes()
    }

    fn votes_checksum(&mut self) -> Result<u64> {
        self.trainer.votes_checksum()
    }

    fn apply(&mut self, step: u64, energy: u64) -> Result<Applied> {
        self.untouched = None;
        self.trainer.apply(self.settings.update(step, energy))
    }
}

/// Opens these weights for decoding, without copying them again.
pub fn loader(model: brood_egg::Model) -> ModelLoader {
    let model = Arc::new(model);
    Arc::new(move |slots| {
        let mut options = brood_models::Options::default();
        options.slots = slots;
        models::from_egg(model.clone(), &options)
    })
}

/// The state that a snapshot of `step` leads to, given the fitness of each step since. `None` is the first state.
pub fn replay(
    device: &Device,
    settings: &Settings,
    state: Option<&[u8]>,
    step: u64,
    fitness: &[Fitness],
) -> std::result::Result<State, brood_proto::Error> {
    let replayed = state_of(settings, state).and_then(|state| {
        if fitness.is_empty() {
            return Ok(state);
        }
        let mut trainer = device.trainer(&state)?;
        for (step, fitness) in (step..).zip(fitness) {
            trainer.sum_votes(settings.step_seed(step), 0, &fitness.values())?;
            trainer.apply(settings.update(step, fitness.energy()))?;
        }
        trainer.state()
    });
    replayed.map_err(from_device)
}

#[cfg(test)]
mod tests {
    use brood_egg::loss::score_windows;
    use brood_egg::{Context, Request};
    use brood_kernels::{DeviceChoice, DeviceOptions};

    use super::*;

    #[test]
    fn the_first_state_is_loaded_again_only_once_the_trainer_has_left_it() {
        let request = Request { hidden: Some(32), layers: Some(1), ..Request::default() };
        let settings = request.resolve(&Context::default()).unwrap();
        let device = Device::open(DeviceChoice::Cpu, &DeviceOptions::default()).unwrap();
        // The trainer holds another state than it was given, which shows whether it is loaded again.
        let first = settings.first_state().digest();
        let planted = State::initial(settings.shape, 9);
        let cache = tempfile::tempdir().unwrap();
        let corpus = brood_corpus::Cache::new(cache.path()).store(&[0; 100]).unwrap();
        let is_loaded_after = |history: &dyn Fn(&mut EggTask)| {
            let json = serde_json::to_string(&settings).unwrap();
            let spec =
                TaskSpec { task: brood_egg::TASK, settings: &json, facts: "", datasets: vec![corpus.clone(); 2] };
            let mut task = EggTask::new(&spec, 1, |_| device.trainer(&planted)).unwrap();
            history(&mut task);
            assert_eq!(task.restore(None), Ok(first));
            task.snapshot().unwrap().digest == Some(first)
        };
        assert!(!is_loaded_after(&|_| {}));
        assert!(is_loaded_after(&|task| assert!(task.apply(0, 1).is_ok())));
        assert!(is_loaded_after(&|task| assert_eq!(task.restore(Some(&planted.to_bytes())), Ok(planted.digest()))));
    }

    #[test]
    fn held_out_windows_are_the_same_however_they_are_shared_out() {
        let text: Vec<u8> = (0..7 * SCORE_WINDOW + 100).map(|at| (at % 251) as u8).collect();
        for (stride, count) in [(1, 8), (3, 3), (7, 2), (8, 1)] {
            let whole = sampled(&text, 0..count, stride);
            let one_by_one: Vec<_> = (0..count).map(|window| sampled(&text, window..window + 1, stride)).collect();
            assert_eq!(one_by_one, score_windows(&whole).collect::<Vec<_>>());
            assert_eq!(one_by_one[count - 1][0], text[(count - 1) * stride * SCORE_WINDOW]);
        }
        assert_eq!(sampled(&text, 0..8, 1), text);
    }
}
