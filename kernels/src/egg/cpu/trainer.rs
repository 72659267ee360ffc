//! The CPU's [`Trainer`], on one instruction set.

use std::num::NonZeroUsize;

use brood_egg::loss::{SCORE_WINDOW, score_windows};
use brood_egg::{Evaluation, Shard, State, Update, Windows};
use brood_es::{Applied, PairRange, StepSeed};

use super::batch::Batch;
use super::simd::{Isa, Lanes};
use super::weights::Weights;
use super::{update, votes};
use crate::egg::{Text, Trainer};
use crate::error::{Error, Result};
use crate::runtime::Votes;
use crate::runtime::cpu::ThreadPool;

pub struct CpuTrainer<I: Isa> {
    threads: ThreadPool,
    master: Vec<i32>,
    votes: Vec<i64>,
    weights: Weights,
    /// Whether `weights` lag `master`. Replaying a journal never packs them.
    is_stale: bool,
    /// One for each thread, made when it first runs a batch.
    batches: Vec<Option<Batch<I>>>,
}

impl<I: Isa> CpuTrainer<I> {
    pub fn new(state: &State, threads: NonZeroUsize) -> Result<Self> {
        let shape = state.shape();
        let bytes = shape.parameters().saturating_mul(size_of::<i32>() + size_of::<i64>() + size_of::<i8>());
        if std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_err() {
            let needs = format!("a model of {shape} needs {} GiB of memory", bytes.div_ceil(1 << 30));
            return Err(Error::Usage(format!("{needs}, which this machine refuses; lower --hidden or --layers")));
        }
        let threads = ThreadPool::new(threads)?;
        Ok(Self {
            batches: (0..threads.len()).map(|_| None).collect(),
            threads,
            master: state.master().to_vec(),
            votes: vec![0; shape.parameters()],
            weights: Weights::new(shape),
            is_stale: true,
        })
    }

    /// Gives `work` a batch, the current weights and the master weights for each job.
    fn run<J>(
        &mut self,
        jobs: impl ExactSizeIterator<Item = J> + Send,
        work: impl Fn(&mut Batch<I>, &Weights, &[i32], J) + Sync,
    ) {
        if self.is_stale {
            self.weights.load::<I>(&self.master, &self.threads);
            self.is_stale = false;
        }
        let (weights, master) = (&self.weights, &self.master);
        self.threads.share(&mut self.batches, jobs, &|batch, job| {
            work(batch.get_or_insert_with(|| Batch::new(weights.shape)), weights, master, job);
        });
    }
}

impl<I: Isa> Trainer for CpuTrainer<I> {
    fn restore(&mut self, state: &State) -> Result<()> {
        if state.shape() != self.weights.shape {
            return Err(Error::Usage(format!(
                "the state is {}, but the model is {}",
                state.shape(),
                self.weights.shape
            )));
        }
        self.master.copy_from_slice(state.master());
        self.is_stale = true;
        Ok(())
    }

    fn state(&mut self) -> Result<State> {
        State::new(self.weights.shape, self.master.clone()).map_err(|error| Error::Device(error.to_string()))
    }

    fn evaluate(&mut self, shard: &Shard, text: &Text) -> Result<Evaluation> {
        let text = (**text).as_ref();
        let mut losses = vec![[0; 2]; shard.pairs.len()];
        self.run(losses.chunks_mut(I::V::LEN).enumerate(), |batch, weights, master, (index, losses)| {
            let first = shard.pairs.start + (index * I::V::LEN) as u32;
            let pairs = PairRange::new(first, first + losses.len() as u32);
            let noise = &mut batch.perturbation.noise;
            noise.scales = shard.noise;
            I::enter(
                #[inline(always)]
                || {
                    for (pair, values) in pairs.iter().zip(noise.values.chunks_exact_mut(noise.len)) {
                        shard.seed.fill(pair, 0, values);
                    }
                },
            );
            batch.perturbation.load(weights.shape, master);
            let (plus, minus): (Vec<_>, Vec<_>) = pairs.iter().map(|pair| shard.windows(pair, text).into()).unzip();
            let minus = if shard.windows == Windows::ByPair { &plus } else { &minus };
            let [plus, minus] = batch.losses(weights, [&plus, minus]);
            for (lane, losses) in losses.iter_mut().enumerate() {
                *losses = [plus[lane], minus[lane]];
            }
        });
        Ok(Evaluation::from_losses(losses))
    }

    fn sum_votes(&mut self, seed: StepSeed, first: u32, fitness: &[i8]) -> Result<()> {
        votes::sum::<I>(&self.threads, self.weights.shape, seed, first, fitness, &mut self.votes);
        Ok(())
    }

    fn votes(&mut self) -> Votes<'_> {
        Votes::Host(&mut self.votes)
    }

    fn votes_checksum(&mut self) -> Result<u64> {
        Ok(update::checksum(&self.threads, &self.votes))
    }

    fn apply(&mut self, update: Update) -> Result<Applied> {
        self.is_stale = true;
        Ok(update::apply::<I>(&self.threads, self.weights.shape, update, &mut self.master, &self.votes))
    }

    fn score(&mut self, text: &[u8]) -> Result<u64> {
        let per_batch = 2 * I::V::LEN * SCORE_WINDOW;
        let mut losses = vec![0; text.len().saturating_sub(1).div_ceil(per_batch)];
        self.run(losses.iter_mut().enumerate(), |batch, weights, master, (index, loss)| {
            batch.perturbation.noise.values.fill(0);
            batch.perturbation.load(weights.shape, master);
            let windows: Vec<&[u8]> = score_windows(&text[index * per_batch..]).take(2 * I::V::LEN).collect();
            let sides = windows.split_at(windows.len().min(I::V::LEN));
            *loss = batch.losses(weights, sides.into()).into_iter().flatten().map(u64::from).sum();
        });
        Ok(losses.into_iter().sum())
    }
}
