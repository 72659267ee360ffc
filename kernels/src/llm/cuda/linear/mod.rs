//! A linear layer with the add-and-norm before it: a GEMV for one row, and a GEMM for more.

mod gemm;
pub(super) mod gemv;
pub(super) mod packing;
mod wgmma;

use self::gemm::Tiling;
use self::packing::{LinearWeights, NoiseGroup, PackedArgument, PackedWeights, UNIT_FRAGMENTS, operand_dtype};
use self::wgmma::WgmmaKernels;
use super::THREADS;
use super::arguments::{Activation, InputNoise, InputRows, Norm, OutputRows, PassTables};
use super::fusion::{AddNorm, Linear};
use super::kernels::Needs;
use super::launcher::Launcher;
use crate::error::Result;
use crate::llm::pass::{LogitsRow, RowNoise};
use crate::llm::{Dtype, Function};
use crate::runtime::cuda::{Build, Kernel, Limits, Ptr, device_types, launch, source};

/// From this many rows on, large tiles are faster even where they leave multiprocessors idle.
const LARGE_BATCH: usize = 256;

/// `Perturbation` in `perturbation.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Perturbation {
    groups: Ptr<NoiseGroup>,
    rows: Ptr<RowNoise>,
    projections: Ptr<f32>,
}

/// `Gemm` in `epilogue.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Gemm {
    weights: PackedArgument,
    bias: Ptr<f32>,
    operand: Ptr<u8>,
    perturbation: Perturbation,
    factors: InputRows,
    out: OutputRows,
    activation: Activation,
    is_gated: u32,
    rows: u32,
    k_splits: u32,
}

/// `AddNorm` in `add_norm.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct AddNormArgument {
    x: InputRows,
    residual: Ptr<f32>,
    new_residual: Ptr<f32>,
    logits_rows: Ptr<LogitsRow>,
    branch_norm: Norm,
    output_norm: Norm,
    scale: f32,
    k_splits: u32,
    rows: u32,
}

device_types!(Gemm, AddNormArgument = "AddNorm");

fn weight_constants(stored: Dtype) -> [(&'static str, usize); 2] {
    [("DTYPE", stored as usize), ("UNIT_FRAGMENTS", UNIT_FRAGMENTS)]
}

/// What `add_norm.cuh` needs for rows of up to `width` numbers. The widest leave no registers for a second block.
fn add_norm_constants(width: usize, threads: usize) -> Vec<(&'static str, usize)> {
    let vectors = width.div_ceil(4 * threads).max(1);
    vec![("THREADS", threads), ("VECTORS", vectors), ("BLOCKS", if vectors <= 5 { 2 } else { 1 })]
}

type AddNormKernel = Kernel<(AddNormArgument, OutputRows)>;

pub(super) struct AddNormKernels {
    /// A row has as few threads as can hold it, so that many rows are in flight.
    large_batch: AddNormKernel,
    /// A row has a whole block, which ends soonest. The second also adds up the partial sums of split-K.
    small_batch: Option<[AddNormKernel; 2]>,
    /// As `large_batch`, and then the projections, the pass, and `b`.
    projecting: Kernel<(AddNormArgument, OutputRows, Ptr<f32>, PassTables, InputNoise)>,
}

impl AddNormKernels {
    pub(super) fn declare(build: &mut Build, needs: &Needs) -> Self {
        let threads = needs.norm_width.div_ceil(4 * 5).next_multiple_of(32).clamp(32, THREADS);
        let module = build.module(source!("add_norm.cu"), &add_norm_constants(needs.norm_width, threads));
        let large_batch = module.kernel("add_norm_rows", threads, 0);
        let projecting = module.kernel("add_norm_project", threads, 0);
        let small_batch = (!needs.is_batch_invariant).then(|| {
            let module = build.module(source!("add_norm.cu"), &add_norm_constants(needs.norm_width, THREADS));
            ["add_norm_rows", "add_norm_split_k"].map(|name| module.kernel(name, THREADS, 0))
        });
        Self { large_batch, small_batch, projecting }
    }

    fn choose(&self, rows: usize, k_splits: usize) -> &AddNormKernel {
        match &self.small_batch {
            Some([_, split_k]) if k_splits > 1 => split_k,
            Some([whole, _]) if rows < 2 * LARGE_BATCH => whole,
            _ => &self.large_batch,
        }
    }
}

/// The projections, the operand, the pass, its rows, and `b`.
pub(super) struct ProjectNoiseKernel(Kernel<(Ptr<f32>, OutputRows, PassTables, u32, InputNoise)>);

impl ProjectNoiseKernel {
    pub(super) fn declare(build: &mut Build) -> Self {
        Self(build.module(source!("project_noise.cu"), &[("THREADS", THREADS)]).kernel("project_noise", THREADS, 0))
    }
}

/// The kernels for the matrices of one format. A batch-invariant model has neither a GEMV nor small tiles, since those
/// add up a row's terms in other orders.
pub(super) struct LinearKernels {
    gemv: Option<gemv::GemvKernel>,
    small: Vec<(Tiling, Kernel<(Gemm,)>)>,
    large: Kernel<(Gemm,)>,
    wgmma: Option<WgmmaKernels>,
}

impl LinearKernels {
    pub(super) fn declare(build: &mut Build, stored: Dtype, needs: &Needs, limits: &Limits) -> Self {
        let small = if needs.is_batch_invariant { &[][..] } else { &gemm::SMALL };
        Self {
            gemv: (!needs.is_batch_invariant).then(|| gemv::declare(build, stored, needs.norm_width, limits)),
            small: small.iter().map(|tiling| (*tiling, tiling.declare(build, stored))).collect(),
            large: gemm::LARGE.declare(build, stored),
            wgmma: WgmmaKernels::declare(build, stored, limits),
        }
    }
}

impl Launcher<'_> {
    /// The add-and-norm's rows come as `input_splits` partial sums. It returns how many of those it leaves itself.
    pub(super) fn linear(&self, linear: &Linear, weights: &LinearWeights, input_splits: usize) -> Result<usize> {
        let rows = self.rows(linear.in_head);
        let packed = &weights.packed;
        let kernels = &self.kernels.linear[&packed.dtype];
        let operand = self.output(linear.operand, rows);
        let row_bytes = operand.row_bytes as usize;
        let add_norm = linear.add_norm.map(|add_norm| self.add_norm_argument(add_norm, input_splits));
        let mut gemm = Gemm {
            weights: packed.argument(),
            bias: weights.bias.as_ref().map(Ptr::to).unwrap_or_default(),
            operand: operand.start,
            perturbation: Perturbation::default(),
            factors: linear.factors.map(|factors| self.columns(factors)).unwrap_or_default(),
            out: self.output(linear.out, rows),
            activation: linear.activation.into(),
            is_gated: linear.is_gated.into(),
            rows: rows as u32,
            k_splits: 1,
        };
        if let Some(kernel) = kernels.gemv.as_ref().filter(|_| self.uses_gemv(rows, row_bytes)) {
            let gemv::Launch { grid, max_tiles, stages } = gemv::plan(packed, row_bytes, self.limits);
            // SAFETY: see `Launcher`.
            unsafe { launch!(self, kernel, grid, gemm, add_norm.unwrap_or_default(), max_tiles, stages) }?;
            return Ok(1);
        }
        match (&weights.noise, add_norm) {
            (Some((groups, input)), _) if self.shape.has_noise => {
                let projections = self.project_noise(add_norm, operand, self.backend.updater.input_noise(input))?;
                gemm.perturbation = Perturbation { groups: Ptr::to(groups), rows: self.tables.noise, projections };
            }
            (_, Some(add_norm)) => {
                let kernel = self.kernels.add_norm.choose(rows, input_splits);
                // SAFETY: see `Launcher`.
                unsafe { launch!(self, kernel, [rows, 1], add_norm, operand) }?;
            }
            (_, None) => {}
        }

        let fills_gpu = rows > 64 && self.is_most_of_gpu(WgmmaKernels::most_tiles(rows, packed));
        if !kernels.small.is_empty() && rows < LARGE_BATCH && !fills_gpu {
            return self.small_gemm(&kernels.small, gemm, packed, linear.may_split_k);
        }
        match kernels.wgmma.as_ref().filter(|_| self.has_wgmma_epilogue(linear, packed)) {
            Some(wgmma) => wgmma.launch(self, gemm, packed, row_bytes)?,
            // SAFETY: see `Launcher`.
            None => unsafe { launch!(self, kernels.large, gemm::LARGE.grid(rows, 1, packed), gemm) }?,
        }
        Ok(1)
    }

    fn is_most_of_gpu(&self, blocks: usize) -> bool {
        10 * blocks >= 7 * self.limits.multiprocessors
    }

    /// It has a plain epilogue into `f32`, and a gated one into the next GEMM's operand.
    fn has_wgmma_epilogue(&self, linear: &Linear, packed: &PackedWeights) -> bool {
        let out_dtype = self.backend.locations[linear.out.index].operand_dtype;
        match linear.activation {
            Function::Silu | Function::GeluTanh => linear.is_gated && out_dtype == Some(operand_dtype(packed.dtype)),
            Function::Scale(1.0) => !linear.is_gated && linear.factors.is_none() && out_dtype.is_none(),
            _ => false,
        }
    }

    /// Takes the largest tiling that gives most multiprocessors a block, and returns its splits of K.
    fn small_gemm(
        &self,
        tilings: &[(Tiling, Kernel<(Gemm,)>)],
        gemm: Gemm,
        packed: &PackedWeights,
        may_split_k: bool,
    ) -> Result<usize> {
        let rows = gemm.rows as usize;
        // A GEMV's add-and-norm adds up no partial sums, so one row is never split.
        let max_splits = if may_split_k && rows > 1 { self.plan.sizes.rows / rows } else { 1 };
        let splits = |tiling: &Tiling| tiling.k_splits(rows, max_splits, packed, self.limits);
        let suits = |tiling: &Tiling| self.is_most_of_gpu(tiling.grid(rows, splits(tiling), packed).iter().product());
        let (tiling, kernel) = tilings.iter().find(|(tiling, _)| suits(tiling)).unwrap_or(&tilings[tilings.len() - 1]);
        let k_splits = splits(tiling);
        // SAFETY: see `Launcher`. The rows of all the splits fit in the buffer.
        unsafe {
            launch!(self, kernel, tiling.grid(rows, k_splits, packed), Gemm { k_splits: k_splits as u32, ..gemm })
        }?;
        Ok(k_splits)
    }

    /// Works out `b·x` for each row of a tuned matrix's operand, while making that if it has an add-and-norm.
    fn project_noise(&self, add_norm: Option<AddNormArgument>, operand: OutputRows, b: InputNoise) -> Result<Ptr<f32>> {
        let (rows, projections, tables) = (self.shape.rows, self.scratch(0), self.tables);
        if let Some(add_norm) = add_norm {
            let kernel = &self.kernels.add_norm.projecting;
            // SAFETY: see `Launcher`. The scratch has a number for each row.
            unsafe { launch!(self, kernel, [rows, 1], add_norm, operand, projections, tables, b) }?;
        } else {
            let ProjectNoiseKernel(kernel) = self.kernels.project_noise.as_ref().expect("a tuned model has it");
            // SAFETY: as above.
            unsafe { launch!(self, kernel, [rows.div_ceil(8), 1], projections, operand, tables, rows as u32, b) }?;
        }
        Ok(projections)
    }

    fn add_norm_argument(&self, add_norm: AddNorm, k_splits: usize) -> AddNormArgument {
        AddNormArgument {
            x: self.input(add_norm.x),
            residual: add_norm.residual.map(|value| self.address(value)).unwrap_or_default(),
            new_residual: add_norm.new_residual.map(|value| self.address(value)).unwrap_or_default(),
            logits_rows: if add_norm.gathers { self.tables.logits_rows } else { Ptr::default() },
            branch_norm: self.norm(add_norm.branch_norm),
            output_norm: self.norm(add_norm.output_norm),
            scale: add_norm.scale,
            k_splits: k_splits as u32,
            rows: self.shape.rows as u32,
        }
    }
}
