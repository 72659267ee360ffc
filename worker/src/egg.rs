//! The task of predicting the next byte with EGG.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use brood_egg::loss::SCORE_WINDOW;
use brood_egg::{Evaluation, Settings, Shard, State};
use brood_es::{Applied, Fitness, PairRange, StepSeed};
use brood_kernels::{Device, Error, Group, Result, Trainer, Votes};
use brood_models::internal as models;
use brood_models::{Prompt, Sampling};
use brood_proto::wire::Sample;

use crate::decode::Opener;
use crate::orders::from_device;
use crate::task::{Backend, Sampler, Snapshot, Task};
use crate::texts::Texts;

const PROMPT_BYTES: usize = 48;
const SAMPLE_BYTES: usize = 96;
const SAMPLE_TEMPERATURE: f64 = 0.7;

impl Backend for Device {
    fn name(&self) -> String {
        self.name()
    }

    fn granule(&self) -> u32 {
        if self.is_gpu() { self.granule() } else { 1 }
    }

    fn task(&self, settings: &str, texts: Texts) -> Result<Box<dyn Task>> {
        Ok(Box::new(EggTask::new(settings, texts, |state| self.trainer(state))?))
    }

    fn group_id(&self) -> Result<Vec<u8>> {
        self.group_id()
    }

    fn join_group(&self, id: &[u8], rank: u32, ranks: u32, give_up: &dyn Fn() -> bool) -> Result<Box<dyn Group>> {
        self.join_group(id, rank, ranks, give_up)
    }
}

/// Next-byte loss on EGG.
pub struct EggTask {
    settings: Settings,
    texts: Texts,
    trainer: Box<dyn Trainer>,
    /// The first state's digest, until the trainer is restored or updated. A large state takes long to draw again.
    untouched: Option<u64>,
}

impl EggTask {
    /// From a run's settings in JSON. `trainer` is given the first state.
    pub fn new(settings: &str, texts: Texts, trainer: impl FnOnce(&State) -> Result<Box<dyn Trainer>>) -> Result<Self> {
        let settings: Settings = serde_json::from_str(settings)
            .map_err(|error| Error::Usage(format!("cannot use the run's settings: {error}")))?;
        if (*texts.train).as_ref().len() <= settings.seq_len as usize {
            return Err(Error::Usage("the run's corpus is shorter than a window".into()));
        }
        let first = settings.first_state();
        Ok(Self { trainer: trainer(&first)?, untouched: Some(first.digest()), settings, texts })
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

    fn restore(&mut self, state: Option<&[u8]>) -> Result<u64> {
        if let (Some(digest), None) = (self.untouched.take(), state) {
            return Ok(digest);
        }
        let state = state_of(&self.settings, state)?;
        self.trainer.restore(&state).map(|()| state.digest())
    }

    fn evaluate(&mut self, seed: StepSeed, pairs: PairRange) -> Result<Evaluation> {
        self.trainer.evaluate(&Shard { seed, ..self.settings.shard(0, pairs) }, &self.texts.train)
    }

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

    fn snapshot(&mut self) -> Result<Snapshot> {
        let state = self.trainer.state()?;
        let model = state.model();
        Ok(Snapshot {
            state: state.to_bytes(),
            digest: state.digest(),
            model: models::to_bytes(&model),
            weights_hash: models::weights_hash(&model),
        })
    }

    fn score(&mut self, windows: Range<usize>, stride: usize) -> Result<u64> {
        self.trainer.score(&sampled((*self.texts.held_out).as_ref(), windows, stride))
    }

    fn sampler(&mut self, seed: u64) -> Result<Sampler> {
        let (state, held_out) = (self.trainer.state()?, self.texts.held_out.clone());
        Ok(Box::new(move || {
            let text = (*held_out).as_ref();
            let text = &text[(seed % text.len().saturating_sub(PROMPT_BYTES + SAMPLE_BYTES).max(1) as u64) as usize..];
            let (prompt, truth) = text.split_at(PROMPT_BYTES.min(text.len() / 2));
            let mut sampling = Sampling::default();
            (sampling.max_tokens, sampling.temperature, sampling.seed) = (SAMPLE_BYTES, SAMPLE_TEMPERATURE, Some(seed));
            let ids = Prompt::Ids(prompt.iter().map(|&byte| byte.into()).collect());
            let text = models::generate(&state.model(), &ids, &sampling).ok()?.complete().ok()?.text;
            let [prompt, truth] = [prompt, &truth[..SAMPLE_BYTES.min(truth.len())]].map(String::from_utf8_lossy);
            Some(Sample { step: 0, prompt: prompt.into(), text, truth: truth.into() })
        }))
    }

    fn copy_model(&mut self) -> Result<Opener> {
        Ok(opener(self.trainer.state()?.model()))
    }
}

/// Opens these weights for decoding, without copying them again.
pub fn opener(model: brood_egg::Model) -> Opener {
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
        let (first, planted) = (settings.first_state().digest(), State::initial(settings.shape, 9));
        let is_loaded_after = |history: &dyn Fn(&mut EggTask)| {
            let texts = Texts { train: Arc::new([0; 100]), held_out: Arc::new([0; 100]) };
            let json = serde_json::to_string(&settings).unwrap();
            let mut task = EggTask::new(&json, texts, |_| device.trainer(&planted)).unwrap();
            history(&mut task);
            assert_eq!(task.restore(None), Ok(first));
            task.snapshot().unwrap().digest == first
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
