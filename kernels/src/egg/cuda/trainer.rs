//! A training state on a GPU.

use std::sync::Arc;

use brood_egg::loss::SCORE_WINDOW;
use brood_egg::{Evaluation, Move, Role, Shape, Shard, State, Update, Windows, member};
use brood_es::{Applied, PairRange, Q16, StepSeed};
use cudarc::driver::{CudaSlice, CudaStream};

use super::forward::{Forward, ForwardKernels, TextWindows};
use super::packing::{self, VoteTile};
use super::tiling::Tilings;
use crate::egg::{Text, Trainer};
use crate::error::{Error, Result};
use crate::runtime::cuda::{
    Build, Gpu, Kernel, PeerBuffer, Ptr, Scratch, bind, device_types, download, launch, source,
};
use crate::runtime::{GpuVotes, ProfilerRange, Votes};

/// A longer corpus stays on the host, which then sends each step's windows.
const MAX_RESIDENT_TEXT_BYTES: usize = 1 << 30;

/// The pairs that one block of `sum_votes` can add up in 32 bits.
const MAX_PAIRS_PER_BLOCK: usize = 1 << 19;

const VOTES_THREADS: usize = 128;
const UPDATE_THREADS: usize = 256;

/// `Update` of `update.cu`.
#[repr(C)]
#[derive(Default)]
struct DeviceUpdate {
    moves: [[i64; 2]; Role::ALL.len()],
    by_threshold: i64,
}

/// `Applied` of `update.cu`: the weights that rose, those that fell, and the digest.
#[repr(C)]
struct Totals([u64; 3]);

device_types!(DeviceUpdate = "Update", Totals = "Applied");

/// The master weights, the rounded ones, the totals, the votes, the packed offsets, the roles, the update, the count.
type ApplyArguments = (Ptr<i32>, Ptr<i8>, Ptr<Totals>, Ptr<i64>, Ptr<u32>, Ptr<u8>, DeviceUpdate, u32);
/// The votes, their tiles, the fitness, the seed, the first pair and the number of pairs.
type VotesArguments = (Ptr<u64>, Ptr<VoteTile>, Ptr<u32>, u64, u32, u32);

pub(super) struct UpdateKernels {
    sum_votes: Kernel<VotesArguments>,
    apply: Kernel<ApplyArguments>,
    checksum: Kernel<(Ptr<u64>, Ptr<i64>, u32)>,
}

impl UpdateKernels {
    pub(super) fn declare(build: &mut Build) -> Self {
        let sum_votes = build.module(source!("votes.cu"), &[]).kernel("sum_votes", VOTES_THREADS, 0);
        let update = build.module(source!("update.cu"), &[]);
        Self {
            sum_votes,
            apply: update.kernel("apply", UPDATE_THREADS, 0),
            checksum: update.kernel("checksum", UPDATE_THREADS, 0),
        }
    }
}

impl From<Update> for DeviceUpdate {
    fn from(update: Update) -> Self {
        let moves = Role::ALL.map(|role| match update.of(role) {
            Move::Accumulate { per_vote, decay } => [per_vote, decay],
            Move::Threshold(threshold) => [threshold, 0],
        });
        Self { moves, by_threshold: matches!(update, Update::Threshold { .. }).into() }
    }
}

/// A training text, and its copy on the GPU.
struct ResidentText {
    host: Text,
    device: CudaSlice<u8>,
}

pub(super) struct GpuTrainer {
    stream: Arc<CudaStream>,
    shape: Shape,
    multiprocessors: usize,
    forward: Forward,
    kernels: UpdateKernels,
    master: CudaSlice<i32>,
    /// The rounded master weights, at their `packed_offsets`.
    weights: CudaSlice<i8>,
    packed_offsets: CudaSlice<u32>,
    roles: CudaSlice<u8>,
    votes: PeerBuffer<i64>,
    vote_tiles: CudaSlice<VoteTile>,
    /// What `apply` and `checksum` add up.
    totals: CudaSlice<u64>,
    fitness: Scratch<i8>,
    /// The longest training text that is copied to the GPU whole.
    max_resident_bytes: usize,
    /// The training text that was last given, if it fits.
    resident: Option<ResidentText>,
    /// Text that is sent for one launch.
    staged_text: Scratch<u8>,
}

impl GpuTrainer {
    pub(super) fn new(gpu: &Gpu, state: &State) -> Result<Self> {
        let shape = state.shape();
        let stream = gpu.context.new_stream()?;
        let tilings = Tilings::new(shape.hidden(), &gpu.limits);
        let mut build = super::new_build();
        let forward = ForwardKernels::declare(&mut build, &tilings);
        let kernels = UpdateKernels::declare(&mut build);
        gpu.load(build)?;
        let master = stream.alloc_zeros(shape.parameters())?;
        let weights = stream.alloc_zeros(shape.parameters())?;
        let votes = PeerBuffer::zeros(&stream, shape.parameters())?;
        let free = gpu.free_bytes()?;
        let mut trainer = Self {
            shape,
            multiprocessors: gpu.limits.multiprocessors,
            forward: Forward::new(&stream, shape, gpu.limits, free / 2, forward)?,
            kernels,
            master,
            weights,
            packed_offsets: stream.clone_htod(&packing::packed_offsets(shape, &tilings))?,
            roles: stream.clone_htod(&packing::roles(shape))?,
            votes,
            vote_tiles: stream.clone_htod(&packing::vote_tiles(shape))?,
            totals: stream.alloc_zeros(3)?,
            fitness: Scratch::default(),
            max_resident_bytes: MAX_RESIDENT_TEXT_BYTES.min(free / 8),
            resident: None,
            staged_text: Scratch::default(),
            stream,
        };
        trainer.restore(state)?;
        trainer.check_against_scalar(state).map_err(|error| {
            let [major, minor] = gpu.nvrtc.version;
            Error::Device(format!("{} fails its check with NVRTC {major}.{minor}: {error}", gpu.name()))
        })?;
        Ok(trainer)
    }

    /// The kernels come from whichever NVRTC the machine has, and compilers have faults: NVRTC 13.0 can give two live
    /// arrays the same local memory. One pair over two bytes passes through every instruction of the forward pass.
    fn check_against_scalar(&mut self, state: &State) -> Result<()> {
        let pairs = PairRange::new(0, 1);
        let shard = Shard { seed: StepSeed(1), pairs, seq_len: 2, windows: Windows::ByCohort, noise: Q16::ONE.into() };
        let text = b"a clutch of eggs";
        let evaluation = Evaluation::from_losses(self.micro_batch_losses(&shard, text)?);
        if evaluation != member::evaluate(&state.model(), &shard, text) {
            let fix = "set CUDA_HOME to another CUDA release, or use another GPU";
            return Err(Error::Device(format!("its results differ from the scalar model's; {fix}")));
        }
        Ok(())
    }

    /// The losses of a micro-batch, which has no more pairs than the forward pass takes at once.
    fn micro_batch_losses(&mut self, part: &Shard, text: &[u8]) -> Result<Vec<[u32; 2]>> {
        let starts = part.pairs.iter().flat_map(|pair| part.window_starts(pair, text.len()));
        let windows = match &self.resident {
            Some(resident) => {
                let starts = starts.map(|start| start as u32).collect();
                TextWindows { text: &resident.device, text_len: text.len(), starts }
            }
            None => {
                let (gathered, starts) = gather_windows(text, starts, part.seq_len + 1);
                TextWindows {
                    text: self.staged_text.upload(&self.stream, &gathered)?,
                    text_len: gathered.len(),
                    starts,
                }
            }
        };
        self.forward.losses(&self.weights, part, windows)
    }

    fn move_weights(&mut self, update: DeviceUpdate) -> Result<Applied> {
        let grid = self.elementwise_grid();
        let count = self.master.len() as u32;
        self.stream.memset_zeros(&mut self.totals)?;
        let _range = ProfilerRange::new("EGG update");
        // SAFETY: each buffer covers every weight, and the packed offsets lie among them.
        unsafe {
            launch!(
                self.stream,
                self.kernels.apply,
                grid,
                Ptr::to(&self.master),
                Ptr::to(&self.weights),
                Ptr::to(&self.totals).cast(),
                Ptr::to(&self.votes),
                Ptr::to(&self.packed_offsets),
                Ptr::to(&self.roles),
                update,
                count,
            )
        }?;
        let totals = download(&self.stream, &self.totals)?;
        Ok(Applied { up: totals[0], down: totals[1], digest: totals[2] })
    }

    fn elementwise_grid(&self) -> [usize; 2] {
        [self.shape.parameters().div_ceil(UPDATE_THREADS).min(4 * self.multiprocessors), 1]
    }
}

/// Copies windows of `len` bytes out of a text, and tells where each now starts. Members that share a window are at
/// most one other window apart, and share its copy.
fn gather_windows(text: &[u8], starts: impl Iterator<Item = usize>, len: usize) -> (Vec<u8>, Vec<u32>) {
    let mut copied: Vec<usize> = Vec::new();
    let new_starts = starts.map(|start| {
        let recent = (copied.len().saturating_sub(2)..copied.len()).find(|&index| copied[index] == start);
        let index = recent.unwrap_or_else(|| {
            copied.push(start);
            copied.len() - 1
        });
        (index * len) as u32
    });
    let new_starts = new_starts.collect();
    (Vec::from_iter(copied.into_iter().map(|start| &text[start..][..len])).concat(), new_starts)
}

impl Drop for GpuTrainer {
    fn drop(&mut self) {
        bind(&self.stream);
    }
}

impl Trainer for GpuTrainer {
    fn restore(&mut self, state: &State) -> Result<()> {
        if state.shape() != self.shape {
            return Err(Error::Usage(format!("a state of {} cannot replace one of {}", state.shape(), self.shape)));
        }
        self.stream.memcpy_htod(state.master(), &mut self.master)?;
        // An update of zero moves nothing, and only rounds and packs the weights.
        self.move_weights(DeviceUpdate::default())?;
        Ok(())
    }

    fn state(&mut self) -> Result<State> {
        State::new(self.shape, download(&self.stream, &self.master)?)
            .map_err(|error| Error::Device(format!("the GPU's memory is corrupt: {error}")))
    }

    fn evaluate(&mut self, shard: &Shard, text: &Text) -> Result<Evaluation> {
        let _range = ProfilerRange::new("EGG forward");
        let bytes = (**text).as_ref();
        if let Some(replaced) = self.resident.take_if(|resident| !Arc::ptr_eq(&resident.host, text)) {
            bind(&self.stream);
            drop(replaced);
        }
        if self.resident.is_none() && bytes.len() <= self.max_resident_bytes {
            self.resident = Some(ResidentText { host: text.clone(), device: self.stream.clone_htod(bytes)? });
        }
        let mut losses = Vec::with_capacity(shard.pairs.len());
        for pairs in shard.pairs.parts(self.forward.micro_batch_pairs(shard.seq_len)) {
            losses.extend(self.micro_batch_losses(&Shard { pairs, ..*shard }, bytes)?);
        }
        Ok(Evaluation::from_losses(losses))
    }

    fn sum_votes(&mut self, seed: StepSeed, first: u32, fitness: &[i8]) -> Result<()> {
        let _range = ProfilerRange::new("EGG votes");
        self.stream.memset_zeros(&mut *self.votes)?;
        let mut padded = fitness.to_vec();
        padded.resize(fitness.len().next_multiple_of(32).max(32), 0);
        // K is split far enough to fill the GPU a few times, but never so far that a block's epilogue dominates.
        let splits_to_fill = (6 * self.multiprocessors / self.vote_tiles.len()).min(padded.len() / 1024);
        let min_splits = padded.len().div_ceil(MAX_PAIRS_PER_BLOCK);
        let grid = [self.vote_tiles.len(), splits_to_fill.max(min_splits)];
        let fitness = Ptr::to(self.fitness.upload(&self.stream, &padded)?).cast();
        let votes = Ptr::to(&self.votes).cast();
        let pairs = padded.len() as u32;
        // SAFETY: the tiles lie within the votes, and the fitness is padded.
        unsafe {
            launch!(
                self.stream,
                self.kernels.sum_votes,
                grid,
                votes,
                Ptr::to(&self.vote_tiles),
                fitness,
                seed.0,
                first,
                pairs
            )
        }
    }

    fn votes(&mut self) -> Votes<'_> {
        Votes::Gpu(GpuVotes(&mut self.votes))
    }

    fn votes_checksum(&mut self) -> Result<u64> {
        let grid = self.elementwise_grid();
        let count = self.votes.len() as u32;
        self.stream.memset_zeros(&mut self.totals)?;
        // SAFETY: the count is that of the votes.
        unsafe {
            launch!(self.stream, self.kernels.checksum, grid, Ptr::to(&self.totals), Ptr::to(&self.votes), count)
        }?;
        Ok(download(&self.stream, &self.totals)?[0])
    }

    fn apply(&mut self, update: Update) -> Result<Applied> {
        self.move_weights(update.into())
    }

    fn score(&mut self, text: &[u8]) -> Result<u64> {
        let _range = ProfilerRange::new("EGG score");
        let stride = 2 * self.forward.micro_batch_pairs(SCORE_WINDOW) * SCORE_WINDOW;
        let mut total = 0;
        for start in (0..text.len().saturating_sub(1)).step_by(stride) {
            let part = &text[start..text.len().min(start + stride + 1)];
            let starts: Vec<u32> = (0..part.len() as u32 - 1).step_by(SCORE_WINDOW).collect();
            // Without noise, each member of a pair can take a window of its own.
            let unperturbed = Shard {
                seed: StepSeed(0),
                pairs: PairRange::new(0, starts.len().div_ceil(2) as u32),
                seq_len: SCORE_WINDOW.min(part.len() - 1),
                windows: Windows::ByPair,
                noise: Q16(0).into(),
            };
            let text = self.staged_text.upload(&self.stream, part)?;
            let windows = TextWindows { text, text_len: part.len(), starts };
            let losses = self.forward.losses(&self.weights, &unperturbed, windows)?;
            total += losses.into_flattened().into_iter().map(u64::from).sum::<u64>();
        }
        Ok(total)
    }
}
