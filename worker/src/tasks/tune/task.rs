//! One device's part in a tuning run.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brood_es::{Advantages, Applied, Fitness, StepSeed};
use brood_models::tune::{Base, Rollout, Tuner};
use brood_proto::Error;
use brood_proto::wire::{EvaluateResult, Sample, ScoreResult};
use brood_reward::{Pool, Score, TrainerState};

use super::backend::{Node, RunData};
use super::draws::{Draw, Draws};
use super::prompts::{Prompts, TokenizedPrompt};
use super::rollouts::{Batch, Pass, Scored, reward_failure};
use super::settings::{Settings, Setup};
use super::trial::{self, Trial};
use super::{apply_step, max_held_out, shown};
use crate::monitor::{Monitor, Progress};
use crate::tasks::{Position, Sampler, Shard, Snapshot, Speed, SplitUpdate, Task, TaskError, TaskResult, TaskSpec};

const WARN_EVERY: Duration = Duration::from_secs(60);

/// A run as its coordinator describes it.
struct Run {
    setup: Setup,
    /// There are none until the first workers have reported.
    settled: Option<(Settings, Base)>,
    data: Arc<RunData>,
    pool: Arc<Pool>,
}

impl Run {
    fn of(node: &Node, spec: &TaskSpec<'_>) -> TaskResult<Self> {
        let unusable = |error| TaskError::Worker(Error::Usage(format!("cannot use the run's settings: {error}")));
        let setup: Setup = serde_json::from_str(spec.settings).map_err(unusable)?;
        let data = node.data(&spec.datasets)?;
        let mut settled = None;
        if !spec.facts.is_empty() {
            let settings: Settings = serde_json::from_str(spec.settings).map_err(unusable)?;
            settings.check()?;
            let prompts = data.data.examples().len() + data.valid.as_ref().map_or(0, |valid| valid.examples().len());
            if settings.held_out as usize >= prompts {
                return Err(TaskError::Worker(Error::Usage("the run's settings hold out all of its prompts".into())));
            }
            settled = Some((settings, serde_json::from_str(spec.facts).map_err(unusable)?));
        }
        let rewards = node.rewards.load_for(&setup.rewards, &setup.policy, data.data.columns());
        Ok(Self { pool: rewards.map_err(TaskError::Worker)?.pool, setup, settled, data })
    }

    fn base(&self) -> Option<&Base> {
        self.settled.as_ref().map(|(_, base)| base)
    }

    fn settings(&self) -> TaskResult<&Settings> {
        let too_early = || TaskError::Worker(Error::Failure("the coordinator sent work before its settings".into()));
        self.settled.as_ref().map(|(settings, _)| settings).ok_or_else(too_early)
    }
}

pub(super) struct TuneTask {
    node: Arc<Node>,
    run: Run,
    tuner: Tuner,
    prompts: Arc<Prompts>,
    trial: Trial,
    /// There are none before the first step.
    draws: Option<Draws>,
    /// Whether any delta may be other than 0.
    is_tuned: bool,
    /// Which of the trial's prompts the next shard is to answer too.
    wanted_sample: Option<usize>,
    sample: Option<Sample>,
    /// When a skipped answer was last logged.
    warned: Option<Instant>,
}

impl TuneTask {
    pub fn open(node: Arc<Node>, device: &brood_models::Options, spec: &TaskSpec<'_>) -> TaskResult<Self> {
        let run = Run::of(&node, spec)?;
        let mut tuner = node.open(&run.setup, run.base(), device)?;
        // Other workers have read the prompts of a settled run, so then the fault is this one's.
        let blame = |cause| {
            if run.settled.is_some() { TaskError::Worker(Error::Usage(cause)) } else { TaskError::BadInput(cause) }
        };
        let prompts = node.prompts(&run.data, &run.setup, &tuner.reader()).map_err(blame)?;
        let held_out = run.data.valid.as_ref().map_or(max_held_out(prompts.all.len()), |valid| valid.examples().len());
        if run.settled.is_none() {
            let training = Vec::from_iter(prompts.all[held_out..].iter().map(TokenizedPrompt::unperturbed));
            tuner.fit_directions(&training, &run.setup.generation.sampling(0.0), prompts.prefix_tokens)?;
        }
        let trial = Trial::run(&mut tuner, &prompts, held_out.min(trial::MAX_PROMPTS), &run.setup.generation)?;
        if run.settings().is_ok_and(|settings| settings.prefix_tokens != prompts.prefix_tokens) {
            tracing::warn!(
                "the prompts start otherwise than when the run began; has the tokenizer or template changed?"
            );
        }
        Ok(Self {
            node,
            run,
            tuner,
            prompts,
            trial,
            draws: None,
            is_tuned: false,
            wanted_sample: None,
            sample: None,
            warned: None,
        })
    }

    /// Scores the trial's answers, so that a broken reward stops a new run before it has started.
    fn try_rewards(&mut self) -> TaskResult<()> {
        let answers = self.trial.answers.iter().zip(&self.prompts.all).map(|(answer, prompt)| brood_reward::Answer {
            example: prompt.example.clone(),
            completion: answer.text.clone(),
            token_ids: answer.token_ids.clone(),
        });
        let mut job = self.run.pool.job(TrainerState { max_steps: 1, ..TrainerState::default() });
        job.submit(answers).and_then(|()| job.collect(|| false)).map(drop).map_err(reward_failure)
    }

    /// A chat template that writes today's date may have made it shorter than the run's.
    fn prefix_tokens(&self, settings: &Settings) -> usize {
        settings.prefix_tokens.min(self.prompts.prefix_tokens)
    }

    fn trainer_state(&self, settings: &Settings, at: Position) -> TrainerState {
        let drawn = at.step as f64 * f64::from(settings.pairs());
        let epoch = drawn / self.prompts.training(settings).len() as f64;
        TrainerState { global_step: at.step, max_steps: at.steps, epoch }
    }

    /// The sample that is wanted, unless one more rollout beside so many `members` would start another wave.
    fn take_wanted_sample(&mut self, members: usize) -> Option<usize> {
        self.wanted_sample.take_if(|_| !members.is_multiple_of(self.trial.facts.rollouts_at_once))
    }

    fn set_sample(&mut self, index: usize, text: &str) {
        self.sample = Some(shown::sample(&self.prompts.all[index].example, text, &self.trial.answers[index].text));
    }

    fn warn_of_skipped(&mut self, scored: &Scored) {
        if self.warned.is_none_or(|at| at.elapsed() > WARN_EVERY)
            && let Some(warning) = scored.describe_skipped()
        {
            self.warned = Some(Instant::now());
            tracing::warn!("{warning}");
        }
    }
}

/// A pair with an answer that got no reward does not vote.
fn advantage([first, second]: &[Score; 2]) -> f64 {
    first.total.zip(second.total).map_or(0.0, |(first, second)| first - second)
}

impl Task for TuneTask {
    fn pairs(&self) -> u32 {
        self.run.settings().map_or(0, Settings::pairs)
    }

    /// A worker that joins a settled run calls no reward for that.
    fn measure_speed(&mut self) -> TaskResult<Speed> {
        if self.run.settled.is_none() {
            self.try_rewards()?;
        }
        Ok(self.trial.facts.speed())
    }

    fn facts(&self) -> String {
        let facts = self.run.settled.is_none().then_some(&self.trial.facts);
        facts.and_then(|facts| serde_json::to_string(facts).ok()).unwrap_or_default()
    }

    fn adopt(&mut self, spec: &TaskSpec<'_>) -> TaskResult<bool> {
        if spec.task != super::TASK {
            return Ok(false);
        }
        let run = Run::of(&self.node, spec)?;
        let but_for_rewards =
            Setup { rewards: run.setup.rewards.clone(), policy: run.setup.policy.clone(), ..self.run.setup.clone() };
        let own = self.tuner.base();
        let has_base = match run.base() {
            Some(base) => base.hash == own.hash && base.scales == own.scales,
            // The facts that it would report must be of a new run too.
            None => self.run.settled.is_none(),
        };
        if but_for_rewards != run.setup || !Arc::ptr_eq(&run.data, &self.run.data) || !has_base {
            return Ok(false);
        }
        if let Some(base) = run.base() {
            self.tuner.set_directions(base.directions.clone())?;
        }
        self.run = run;
        Ok(true)
    }

    fn restore(&mut self, _: Option<&[u8]>) -> TaskResult<u64> {
        self.draws = None;
        if std::mem::take(&mut self.is_tuned) {
            self.tuner.reset()?;
        }
        Ok(0)
    }

    fn evaluate(&mut self, at: Position, shard: Shard, monitor: &mut Monitor<'_>) -> TaskResult<EvaluateResult> {
        let sample = self.take_wanted_sample(2 * shard.pairs.len());
        let settings = self.run.settings()?;
        let prompts = self.prompts.clone();
        let training = prompts.training(settings);
        let generation = &settings.setup.generation;
        let mut batch = Batch {
            rollouts: Vec::from_iter(sample.map(|index| prompts.all[index].unperturbed())),
            examples: Vec::with_capacity(2 * shard.pairs.len()),
            sampling: generation.sampling(generation.temperature),
            prefix_tokens: self.prefix_tokens(settings),
            kept_texts: 2 * shard.shown_pairs.saturating_sub(shard.pairs.start) as usize,
            trainer_state: self.trainer_state(settings, at),
        };
        let draws = self.draws.get_or_insert_with(|| Draws::new(training.len()));
        for pair in shard.pairs.iter() {
            let Draw { prompt, seed } = draws.draw(shard.seed, pair);
            let prompt = &training[prompt];
            for is_second in [false, true] {
                let member = Some(settings.recipe.member(shard.seed, pair, is_second));
                batch.rollouts.push(Rollout { prompt: prompt.ids.clone(), member, seed });
                batch.examples.push(&prompt.example);
            }
        }
        let scored = batch.run(
            &mut self.tuner,
            &self.run.pool,
            &mut |Pass { started, finished, tokens, wanted, decoder }| {
                let progress = Progress { started: started.div_ceil(2), finished: finished / 2, tokens };
                *wanted = 2 * monitor.pairs_to_keep(*wanted / 2, progress);
                monitor.serve_live(decoder, finished < *wanted)?;
                monitor.poll(progress)
            },
        )?;
        self.warn_of_skipped(&scored);
        if let Some((index, text)) = sample.zip(scored.sample.as_ref()) {
            self.set_sample(index, text);
        }
        let line = |(index, text): (usize, &String)| {
            let member = 2 * shard.pairs.start as usize + index;
            shown::line(member, batch.examples[index], text, &scored.scores[index], self.run.pool.rewards())
        };
        Ok(EvaluateResult {
            advantages: Advantages::encode_floats(scored.scores.as_chunks().0.iter().map(advantage)).into(),
            objective_sum: scored.total(),
            shown: scored.texts.iter().enumerate().filter_map(line).collect(),
            stats: Some(scored.stats),
        })
    }

    fn update(&mut self, at: Position, seed: StepSeed, fitness: &Fitness) -> TaskResult<Applied> {
        let settings = self.run.settings()?;
        let training = self.prompts.training(settings);
        self.draws.get_or_insert_with(|| Draws::new(training.len())).record(seed, fitness);
        self.is_tuned = true;
        Ok(apply_step(&mut self.tuner, settings, at, fitness)?)
    }

    fn split_update(&mut self) -> Option<&mut dyn SplitUpdate> {
        None
    }

    fn snapshot(&mut self) -> TaskResult<Snapshot> {
        let weights_hash = self.node.finish(&mut self.tuner)?;
        Ok(Snapshot { state: Vec::new(), digest: None, model: Vec::new(), weights_hash })
    }

    fn score(
        &mut self,
        at: Position,
        items: Range<usize>,
        _: usize,
        monitor: &mut Monitor<'_>,
    ) -> TaskResult<ScoreResult> {
        let settings = self.run.settings()?;
        let prompts = self.prompts.clone();
        let out_of_range = || TaskError::Worker(Error::Failure("the coordinator sent prompts out of range".into()));
        let held_out = prompts.all[..settings.held_out as usize].get(items.clone()).ok_or_else(out_of_range)?;
        let is_first = items.start == 0;
        let batch = Batch {
            kept_texts: usize::from(is_first),
            trainer_state: self.trainer_state(settings, at),
            ..Batch::greedy(held_out, settings.setup.generation.sampling(0.0), self.prefix_tokens(settings))
        };
        let scored = batch.run(&mut self.tuner, &self.run.pool, &mut |pass| {
            monitor.serve_live(pass.decoder, pass.finished < *pass.wanted)?;
            monitor.poll(Progress { started: pass.started, finished: pass.finished, tokens: pass.tokens })
        })?;
        self.warn_of_skipped(&scored);
        if let Some(text) = scored.texts.first() {
            self.set_sample(0, text);
        }
        let kl_from_base = match (is_first, self.is_tuned) {
            (true, true) => self.tuner.kl_from_base()?,
            (true, false) => Some(0.0),
            (false, _) => None,
        };
        Ok(ScoreResult {
            objective_sum: scored.total(),
            terms: scored.stats.scored,
            stats: Some(scored.stats),
            kl_from_base,
        })
    }

    fn sampler(&mut self, seed: u64) -> TaskResult<Option<Sampler>> {
        self.wanted_sample = Some((seed % self.trial.answers.len() as u64) as usize);
        Ok(None)
    }

    fn take_sample(&mut self) -> Option<Sample> {
        self.sample.take()
    }

    fn tuner(&mut self) -> Option<&mut Tuner> {
        Some(&mut self.tuner)
    }
}
