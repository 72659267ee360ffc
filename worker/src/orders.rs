//! Carries out orders on a task, and knows which state the task is in.

use std::thread::JoinHandle;
use std::time::Instant;

use brood_corpus::Cache;
use brood_es::{Applied, Fitness, PairRange, StepSeed};
use brood_kernels::Group;
use brood_proto::Error;
use brood_proto::wire::{
    self, Done, Empty, Ready, Restore, SnapshotResult, StateId, Update, Votes, Work, done, order, report, work,
};

use crate::datasets;
use crate::link::{Link, ReceivedOrder, SessionEnd};
use crate::live::Live;
use crate::monitor::Monitor;
use crate::tasks::{Backend, Position, Shard, Speed, SplitUpdate, Task, TaskError, TaskResult, TaskSpec};

pub(crate) fn from_device(error: brood_kernels::Error) -> Error {
    match error {
        brood_kernels::Error::Usage(message) => Error::Usage(message),
        other => Error::Failure(other.to_string()),
    }
}

impl From<brood_kernels::Error> for SessionEnd {
    fn from(error: brood_kernels::Error) -> Self {
        Self::Fatal(from_device(error))
    }
}

impl From<TaskError> for SessionEnd {
    fn from(error: TaskError) -> Self {
        match error {
            TaskError::Worker(error) => Self::Fatal(error),
            TaskError::BadInput(reason) => Self::BadInput(reason),
            TaskError::Cancelled => Self::Stopped,
        }
    }
}

/// What a worker holds of a run. It outlives a session, so a worker that reconnects need not restore.
pub(crate) struct WorkerState {
    run: wire::Run,
    task: Box<dyn Task>,
    speed: Speed,
    state: Option<StateId>,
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
    pub current: Option<WorkerState>,
}

impl<B: Backend> Worker<B> {
    pub fn execute(
        &mut self,
        (order, chunks): ReceivedOrder,
        link: &mut Link,
        live: &mut Live,
    ) -> Result<(), SessionEnd> {
        if let Some(current) = &mut self.current {
            current.group.take_if(|(number, _)| link.should_abort(*number));
        }
        // Leaving a group may hang the device, both here and where an all-reduce of this order fails.
        self.backend.check_not_stuck()?;
        let done = match (order, &mut self.current) {
            (order::Kind::Run(run), _) => return self.prepare(run, link),
            (order::Kind::Sample(request), Some(current)) => return current.sample(request.seed, link),
            (order::Kind::Restore(restore), Some(current)) => current.restore(restore, &chunks)?,
            (order::Kind::Work(work), Some(current)) => current.work(work, &self.backend, link, live)?,
            _ => return Err(SessionEnd::malformed("an order before the run")),
        };
        self.backend.check_not_stuck()?;
        link.send(report::Kind::Done(done));
        Ok(())
    }

    /// The task and its step.
    pub fn task(&mut self) -> Option<(&mut dyn Task, u64)> {
        let current = self.current.as_mut()?;
        Some((&mut *current.task, current.state?.step))
    }

    /// Whether the task can be served, as it has reached the run's step. One that is served between the passes of its jobs
    /// can be from the `next` order on, if that has such a job.
    pub fn can_serve(&mut self, next: Option<&order::Kind>) -> bool {
        let Some(current) = &mut self.current else { return false };
        let has_shard = matches!(next, Some(order::Kind::Work(work)) if work.job.as_ref().is_some_and(is_shard));
        current.caught_up || (has_shard && current.task.tuner().is_some())
    }

    /// A group belongs to the session in which it was formed.
    pub fn leave_group(&mut self) {
        if let Some(current) = &mut self.current {
            current.group = None;
        }
    }

    fn prepare(&mut self, run: wire::Run, link: &mut Link) -> Result<(), SessionEnd> {
        let current = match self.current.take() {
            Some(current) if is_same_run(&current.run, &run) => WorkerState { caught_up: false, ..current },
            earlier => self.open(run, earlier.map(|earlier| earlier.task), link)?,
        };
        let ready = Ready {
            run: current.run.id,
            state: current.state,
            digest: current.applied.digest,
            seconds_per_pair: current.speed.seconds_per_pair,
            granule: current.speed.granule,
            overhead_pairs: current.speed.overhead_pairs,
            facts: current.task.facts(),
        };
        self.current = Some(current);
        link.send(report::Kind::Ready(ready));
        Ok(())
    }

    fn open(
        &self,
        run: wire::Run,
        mut earlier: Option<Box<dyn Task>>,
        link: &mut Link,
    ) -> Result<WorkerState, SessionEnd> {
        let mut datasets = Vec::new();
        for dataset in &run.datasets {
            datasets.push(datasets::obtain(dataset, &self.cache, link)?);
        }
        let spec = TaskSpec { task: &run.task, settings: &run.settings, facts: &run.facts, datasets };
        // The old task goes before a new one is made, as the device may have no room for two.
        if let Some(task) = &mut earlier
            && !task.adopt(&spec)?
        {
            earlier = None;
        }
        let mut task = earlier.map_or_else(|| self.backend.task(&spec), Ok)?;
        let speed = task.measure_speed()?;
        Ok(WorkerState {
            run,
            task,
            speed,
            state: None,
            caught_up: false,
            applied: Applied::default(),
            group: None,
            sampling: None,
        })
    }
}

/// A run's id covers only what reaches the weights, so its held-out data or its reward may change at a resume.
fn is_same_run(one: &wire::Run, other: &wire::Run) -> bool {
    let hashes = |run: &wire::Run| run.datasets.iter().map(|dataset| dataset.hash.clone()).collect::<Vec<_>>();
    one.id == other.id && one.settings == other.settings && hashes(one) == hashes(other)
}

fn is_shard(job: &work::Job) -> bool {
    matches!(job, work::Job::Evaluate(_) | work::Job::Score(_))
}

fn skipped(reason: impl ToString) -> Done {
    Done { result: Some(done::Result::Skipped(reason.to_string())), ..Done::default() }
}

fn no_all_reduce() -> SessionEnd {
    SessionEnd::malformed("an all-reduce, which the task lacks")
}

/// Joins a group, and all-reduces whatever the votes now hold. From 2.22 on, NCCL connects its ranks only in the first
/// all-reduce, for the algorithm that suits its size. That takes seconds, which a step's deadline does not allow.
fn connect(
    backend: &impl Backend,
    join: &wire::JoinGroup,
    task: &mut dyn SplitUpdate,
    give_up: &dyn Fn() -> bool,
) -> brood_kernels::Result<Box<dyn Group>> {
    let mut group = backend.join_group(&join.id, join.rank, join.ranks, give_up)?;
    group.all_reduce(task.votes(), give_up)?;
    Ok(group)
}

impl WorkerState {
    fn restore(&mut self, restore: Restore, bytes: &[u8]) -> Result<Done, SessionEnd> {
        let digest = self.task.restore((!restore.initial).then_some(bytes))?;
        self.state = restore.state;
        self.applied = Applied { digest, ..Applied::default() };
        self.caught_up = false;
        Ok(Done { digest, ..Done::default() })
    }

    fn work(&mut self, work: Work, backend: &impl Backend, link: &Link, live: &mut Live) -> Result<Done, SessionEnd> {
        let Some(state) = self.state.filter(|&state| Some(state) == work.state) else {
            return Ok(skipped("it is in another state"));
        };
        let mut done = Done::default();
        if let Some(update) = work.update {
            let began = Instant::now();
            done = self.update(state, update, link)?;
            if let Some(done::Result::Skipped(_)) = done.result {
                return Ok(done);
            }
            done.update_nanos = began.elapsed().as_nanos() as u64;
        }
        done.digest = self.applied.digest;
        done.moved_up = self.applied.up;
        done.moved_down = self.applied.down;
        if let Some(job) = work.job {
            self.caught_up |= is_shard(&job);
            let began = Instant::now();
            let at = Position { step: self.state.map_or(0, |state| state.step), steps: work.steps };
            let mut monitor = Monitor::new(link, work.number, live, at.step);
            done.result = self.job(job, at, &mut monitor, &mut done.digest, backend, link)?;
            done.job_nanos = began.elapsed().as_nanos() as u64;
            if let Some(sample) = self.task.take_sample() {
                link.send(report::Kind::Sample(wire::Sample { step: at.step, ..sample }));
            }
        }
        Ok(done)
    }

    fn update(&mut self, state: StateId, update: Update, link: &Link) -> Result<Done, SessionEnd> {
        if update.energy > Fitness::MAX.pow(2) as u64 * u64::from(self.task.pairs()) {
            return Err(SessionEnd::malformed("an energy out of range"));
        }
        let votes = update.votes.unwrap_or_default();
        let mut done = Done::default();
        if update.group == 0 {
            if votes.first != 0 || votes.pairs != self.task.pairs() {
                return Err(SessionEnd::malformed("a part of the fitness, without a group"));
            }
            let seed = StepSeed(votes.seed);
            self.applied =
                self.task.update(Position { step: state.step, steps: update.steps }, seed, &unpack(votes)?)?;
        } else {
            // A group whose all-reduce fails is of no more use, so it is put back only afterwards.
            let Some((number, mut group)) = self.group.take_if(|(number, _)| *number == update.group) else {
                return Ok(skipped("it has left the group"));
            };
            let task = self.sum_votes(votes)?;
            done.own_votes = task.votes_checksum()?;
            if let Err(error) = group.all_reduce(task.votes(), &|| link.should_abort(number)) {
                return Ok(skipped(error));
            }
            done.total_votes = task.votes_checksum()?;
            self.applied = task.apply(state.step, update.energy)?;
            self.group = Some((number, group));
        }
        self.state = Some(StateId { run: state.run, step: state.step.wrapping_add(1), chain: update.chain });
        Ok(done)
    }

    fn pairs(&self, first: u32, count: u32) -> Result<PairRange, SessionEnd> {
        match first.checked_add(count) {
            Some(end) if end <= self.task.pairs() => Ok(PairRange::new(first, end)),
            _ => Err(SessionEnd::malformed("pairs outside the population")),
        }
    }

    /// Sums the votes of some pairs, and returns the task that now holds them.
    fn sum_votes(&mut self, votes: Votes) -> Result<&mut dyn SplitUpdate, SessionEnd> {
        let pairs = self.pairs(votes.first, votes.pairs)?;
        let task = self.task.split_update().ok_or_else(no_all_reduce)?;
        task.sum_votes(StepSeed(votes.seed), pairs.start, &unpack(votes)?.values())?;
        Ok(task)
    }

    /// A snapshot replaces `digest` with that of its own copy, so that a copy that went wrong is noticed.
    fn job(
        &mut self,
        job: work::Job,
        at: Position,
        monitor: &mut Monitor<'_>,
        digest: &mut u64,
        backend: &impl Backend,
        link: &Link,
    ) -> Result<Option<done::Result>, SessionEnd> {
        let result = match job {
            work::Job::Evaluate(shard) => {
                let pairs = self.pairs(shard.first, shard.pairs)?;
                let shard = Shard { seed: StepSeed(shard.seed), pairs, shown_pairs: shard.shown_pairs };
                let result = self.task.evaluate(at, shard, monitor);
                or_cancelled(result.map(done::Result::Evaluation), link)?
            }
            work::Job::Score(score) => {
                let items = score.first as usize..score.first as usize + score.items as usize;
                let result = self.task.score(at, items, score.stride.max(1) as usize, monitor);
                or_cancelled(result.map(done::Result::Score), link)?
            }
            work::Job::Snapshot(_) => {
                let snapshot = self.task.snapshot()?;
                *digest = snapshot.digest.unwrap_or(*digest);
                let state_bytes = snapshot.state.len() as u64;
                for chunk in wire::chunks(snapshot.state.into()).chain(wire::chunks(snapshot.model.into())) {
                    link.send(report::Kind::Chunk(chunk));
                }
                done::Result::Snapshot(SnapshotResult { state_bytes, weights_hash: snapshot.weights_hash })
            }
            work::Job::Checksum(votes) => done::Result::VotesChecksum(self.sum_votes(votes)?.votes_checksum()?),
            work::Job::CreateGroup(_) => match backend.group_id() {
                Ok(id) => done::Result::GroupId(id.into()),
                Err(error) => done::Result::Skipped(error.to_string()),
            },
            work::Job::JoinGroup(join) => {
                self.group = None;
                let task = self.task.split_update().ok_or_else(no_all_reduce)?;
                match connect(backend, &join, task, &|| link.should_abort(join.group)) {
                    Ok(group) => {
                        self.group = Some((join.group, group));
                        return Ok(None);
                    }
                    Err(error) => done::Result::Skipped(error.to_string()),
                }
            }
        };
        Ok(Some(result))
    }

    /// Copies the model and generates from it on another thread, unless the last sample is still being made.
    fn sample(&mut self, seed: u64, link: &Link) -> Result<(), SessionEnd> {
        let Some(StateId { step, .. }) = self.state else { return Ok(()) };
        if self.sampling.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Ok(());
        }
        let Some(sampler) = self.task.sampler(seed)? else { return Ok(()) };
        let send = link.sender();
        let generate = move || {
            if let Some(sample) = sampler() {
                send(report::Kind::Sample(wire::Sample { step, ..sample }));
            }
        };
        self.sampling = std::thread::Builder::new().name("sample".into()).spawn(generate).ok();
        Ok(())
    }
}

fn unpack(votes: Votes) -> Result<Fitness, SessionEnd> {
    let fitness = Fitness::from_packed(votes.fitness.into(), votes.pairs as usize);
    fitness.ok_or_else(|| SessionEnd::malformed("fitness out of range"))
}

/// A job that was given up has a result too, unless that was because the session is over.
fn or_cancelled(result: TaskResult<done::Result>, link: &Link) -> Result<done::Result, SessionEnd> {
    match result {
        Err(TaskError::Cancelled) => link.ended().map_or(Ok(done::Result::Cancelled(Empty {})), Err),
        other => Ok(other?),
    }
}
