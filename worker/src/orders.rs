//! Carries out orders on a task, and knows which state the task is in.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use brood_corpus::Cache;
use brood_es::{Applied, Fitness, PairRange, StepSeed};
use brood_kernels::Group;
use brood_proto::Error;
use brood_proto::wire::{self, Done, Ready, Restore, StateName, Update, Votes, Work, order, report, work};

use crate::link::{Delivery, End, Link};
use crate::task::{Backend, Task};
use crate::texts::Texts;

/// A trial shard is long enough to time once it takes this long.
const TRIAL: Duration = Duration::from_millis(10);

pub(crate) fn from_device(error: brood_kernels::Error) -> Error {
    match error {
        brood_kernels::Error::Usage(message) => Error::Usage(message),
        other => Error::Failure(other.to_string()),
    }
}

impl From<brood_kernels::Error> for End {
    fn from(error: brood_kernels::Error) -> Self {
        Self::Fatal(from_device(error))
    }
}

/// What a worker holds of a run. It outlives a session, so a worker that reconnects need not restore.
pub(crate) struct Post {
    run: wire::Run,
    task: Box<dyn Task>,
    seconds_per_pair: f64,
    state: Option<StateName>,
    /// Whether it has had a shard since it last joined or restored. Until then it may be replaying old steps.
    caught_up: bool,
    /// The state's digest, and what the update that led to it moved.
    applied: Applied,
    group: Option<(u64, Box<dyn Group>)>,
    sampling: Option<JoinHandle<()>>,
}

pub(crate) struct Worker<B> {
    pub backend: B,
    pub cache: Cache,
    pub post: Option<Post>,
}

impl<B: Backend> Worker<B> {
    pub fn obey(&mut self, (order, chunks): Delivery, link: &mut Link) -> Result<(), End> {
        let done = match (order, &mut self.post) {
            (order::Kind::Run(run), _) => return self.prepare(run, link),
            (order::Kind::Sample(request), Some(post)) => return post.sample(request.seed, link),
            (order::Kind::Restore(restore), Some(post)) => post.restore(restore, &chunks)?,
            (order::Kind::Work(work), Some(post)) => post.work(work, &self.backend, link)?,
            _ => return Err(End::malformed("an order before the run")),
        };
        link.send(report::Kind::Done(done));
        Ok(())
    }

    /// The task and its step, once it has reached the run's.
    pub fn trained(&mut self) -> Option<(&mut dyn Task, u64)> {
        let post = self.post.as_mut().filter(|post| post.caught_up)?;
        Some((&mut *post.task, post.state?.step))
    }

    /// A group belongs to the session in which it was formed.
    pub fn leave_group(&mut self) {
        if let Some(post) = &mut self.post {
            post.group = None;
        }
    }

    fn prepare(&mut self, run: wire::Run, link: &mut Link) -> Result<(), End> {
        let valid = |run: &wire::Run| run.valid.as_ref().map(|text| text.hash.clone());
        let granule = self.backend.granule().max(1);
        // The old task goes first, as the device may have no room for two.
        let kept = self.post.take().filter(|post| post.run.id == run.id && valid(&post.run) == valid(&run));
        let post = match kept {
            Some(post) => Post { caught_up: false, ..post },
            None => {
                let mut task = self.backend.task(&run.settings, Texts::obtain(&run, &self.cache, link)?)?;
                let seconds_per_pair = time_a_pair(&mut *task, granule)?;
                Post {
                    run,
                    task,
                    seconds_per_pair,
                    state: None,
                    caught_up: false,
                    applied: Applied::default(),
                    group: None,
                    sampling: None,
                }
            }
        };
        let Post { state, seconds_per_pair, applied, .. } = post;
        let ready = Ready { run: post.run.id, state, digest: applied.digest, seconds_per_pair, granule };
        self.post = Some(post);
        link.send(report::Kind::Ready(ready));
        Ok(())
    }
}

/// Times ever larger trial shards. That also warms the device up, so its first real shard is not taken for overdue.
fn time_a_pair(task: &mut dyn Task, granule: u32) -> Result<f64, End> {
    let most = task.pairs();
    let mut time = |pairs: u32| {
        let began = Instant::now();
        task.evaluate(StepSeed(0), PairRange::new(0, pairs)).map(|_| began.elapsed())
    };
    time(1)?;
    // A CPU needs some pairs for each of its threads, however long one takes.
    let least =
        if granule > 1 { granule } else { 16 * std::thread::available_parallelism().map_or(1, usize::from) as u32 };
    let mut pairs = granule.max(4).min(most);
    loop {
        let took = time(pairs)?;
        if pairs == most || (took >= TRIAL && pairs >= least) || took >= 50 * TRIAL {
            let took = if took < 10 * TRIAL { took.min(time(pairs)?) } else { took };
            return Ok(took.as_secs_f64().max(1e-9) / f64::from(pairs.next_multiple_of(granule)));
        }
        pairs = most.min(4 * pairs);
    }
}

fn skipped(reason: impl ToString) -> Done {
    Done { skipped: Some(reason.to_string()), ..Done::default() }
}

impl Post {
    fn restore(&mut self, restore: Restore, bytes: &[u8]) -> Result<Done, End> {
        let digest = self.task.restore((!restore.initial).then_some(bytes))?;
        (self.state, self.applied) = (restore.state, Applied { digest, ..Applied::default() });
        self.caught_up = false;
        Ok(Done { digest, ..Done::default() })
    }

    fn work(&mut self, work: Work, backend: &impl Backend, link: &Link) -> Result<Done, End> {
        self.group.take_if(|(number, _)| link.gives_up(*number));
        let Some(state) = self.state.filter(|&state| Some(state) == work.state) else {
            return Ok(skipped("it is in another state"));
        };
        let mut done = Done::default();
        if let Some(update) = work.update {
            let began = Instant::now();
            done = self.update(state, update, link)?;
            if done.skipped.is_some() {
                return Ok(done);
            }
            done.update_nanos = began.elapsed().as_nanos() as u64;
        }
        (done.digest, done.moved_up, done.moved_down) = (self.applied.digest, self.applied.up, self.applied.down);
        if let Some(job) = work.job {
            self.caught_up |= matches!(job, work::Job::Evaluate(_) | work::Job::Score(_));
            let began = Instant::now();
            self.job(job, &mut done, backend, link)?;
            done.job_nanos = began.elapsed().as_nanos() as u64;
        }
        Ok(done)
    }

    fn update(&mut self, state: StateName, update: Update, link: &Link) -> Result<Done, End> {
        let mut done = Done::default();
        let rank = self.group.take_if(|(number, _)| *number == update.group);
        if update.group != 0 && rank.is_none() {
            return Ok(skipped("it has left the group"));
        }
        if update.energy > 16 * u64::from(self.task.pairs()) {
            return Err(End::malformed("an energy out of range"));
        }
        self.sum_votes(update.votes.unwrap_or_default())?;
        if let Some((number, mut group)) = rank {
            done.own_votes = self.task.votes_checksum()?;
            if let Err(error) = group.all_reduce(self.task.votes(), &|| link.gives_up(number)) {
                return Ok(skipped(error));
            }
            done.total_votes = self.task.votes_checksum()?;
            self.group = Some((number, group));
        }
        self.applied = self.task.apply(state.step, update.energy)?;
        self.state = Some(StateName { run: state.run, step: state.step.wrapping_add(1), chain: update.chain });
        Ok(done)
    }

    fn pairs(&self, first: u32, count: u32) -> Result<PairRange, End> {
        let end = first.checked_add(count).filter(|&end| end <= self.task.pairs());
        end.map(|end| PairRange::new(first, end)).ok_or_else(|| End::malformed("pairs outside the population"))
    }

    fn sum_votes(&mut self, votes: Votes) -> Result<(), End> {
        let pairs = self.pairs(votes.first, votes.pairs)?;
        let fitness = Fitness::from_packed(votes.fitness.into(), pairs.len());
        let fitness = fitness.ok_or_else(|| End::malformed("fitness out of range"))?;
        Ok(self.task.sum_votes(StepSeed(votes.seed), pairs.start, &fitness.values())?)
    }

    fn job(&mut self, job: work::Job, done: &mut Done, backend: &impl Backend, link: &Link) -> Result<(), End> {
        match job {
            work::Job::Evaluate(shard) => {
                let evaluation = self.task.evaluate(StepSeed(shard.seed), self.pairs(shard.first, shard.pairs)?)?;
                let advantages: Vec<[u8; 4]> = evaluation.advantages.into_iter().map(i32::to_le_bytes).collect();
                (done.values, done.sum) = (advantages.into_flattened().into(), evaluation.loss);
            }
            work::Job::Score(score) => {
                let first = score.first as usize;
                done.sum = self.task.score(first..first + score.windows as usize, score.stride.max(1) as usize)?;
            }
            work::Job::Snapshot(_) => {
                let snapshot = self.task.snapshot()?;
                (done.digest, done.sum, done.weights_hash) =
                    (snapshot.digest, snapshot.state.len() as u64, snapshot.weights_hash);
                let chunks = wire::chunks(snapshot.state.into()).chain(wire::chunks(snapshot.model.into()));
                chunks.for_each(|chunk| link.send(report::Kind::Chunk(chunk)));
            }
            work::Job::Checksum(votes) => {
                self.sum_votes(votes)?;
                done.sum = self.task.votes_checksum()?;
            }
            work::Job::NameGroup(_) => match backend.group_id() {
                Ok(id) => done.values = id.into(),
                Err(error) => *done = skipped(error),
            },
            work::Job::JoinGroup(join) => {
                self.group = None;
                match backend.join_group(&join.id, join.rank, join.ranks, &|| link.gives_up(join.group)) {
                    Ok(group) => self.group = Some((join.group, group)),
                    Err(error) => *done = skipped(error),
                }
            }
        }
        Ok(())
    }

    /// Copies the model and generates from it on another thread, unless the last sample is still being made.
    fn sample(&mut self, seed: u64, link: &Link) -> Result<(), End> {
        let free = self.sampling.as_ref().is_none_or(JoinHandle::is_finished);
        if let Some(StateName { step, .. }) = self.state.filter(|_| free) {
            let (sampler, send) = (self.task.sampler(seed)?, link.sender());
            let generate =
                move || sampler().map_or((), |sample| send(report::Kind::Sample(wire::Sample { step, ..sample })));
            self.sampling = std::thread::Builder::new().name("sample".into()).spawn(generate).ok();
        }
        Ok(())
    }
}
