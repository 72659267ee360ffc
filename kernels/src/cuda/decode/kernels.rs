//! The decoding kernels, compiled for the formats that a plan uses.

use super::super::Gpu;
use super::super::compile::{Program, Source, embed};
use super::super::launch::Kernel;
use crate::decode::plan::Plan;
use crate::decode::{Dtype, MAX_DELTA_KEY, MAX_HEAD, Matrix};
use crate::error::Result;

/// The threads of a block, but for sampling.
pub(super) const THREADS: usize = 128;
const SAMPLE_THREADS: usize = 256;
/// The outputs and the rows of a product that one warp has. There may be at most 32 of them together.
pub(super) const WARP_OUTPUTS: usize = 4;
pub(super) const TILE_ROWS: usize = 8;

pub(super) struct Kernels {
    pub(super) embed: Kernel,
    pub(super) norm: Kernel,
    pub(super) map: Kernel,
    pub(super) add: Kernel,
    pub(super) select: Kernel,
    pub(super) pick: Kernel,
    pub(super) store: Kernel,
    pub(super) attend: Kernel,
    pub(super) convolve: Kernel,
    pub(super) delta: Kernel,
    pub(super) choose: Kernel,
    /// By `Dtype`, for those that a matrix has.
    pub(super) products: [Option<Products>; 3],
}

pub(super) struct Products {
    pub(super) row: Kernel,
    pub(super) tile: Kernel,
    pub(super) unaligned: Kernel,
}

fn program(source: Source, constants: &[(&'static str, usize)]) -> Program {
    Program { source, constants: constants.to_vec() }
}

fn product(dtype: Dtype) -> Program {
    let tile = [("WARP_OUTPUTS", WARP_OUTPUTS), ("TILE_ROWS", TILE_ROWS)];
    program(embed!("decode/", "product.cu"), &[("THREADS", THREADS), ("DTYPE", dtype as usize), tile[0], tile[1]])
}

/// All that a model needs if its matrices have one format.
pub(super) fn programs(matrices: Dtype, cache: Dtype) -> [Program; 5] {
    [
        program(embed!("decode/", "rowwise.cu"), &[("THREADS", THREADS)]),
        program(
            embed!("decode/", "attention.cu"),
            &[("THREADS", THREADS), ("DTYPE", cache as usize), ("MAX_HEAD", MAX_HEAD)],
        ),
        program(embed!("decode/", "recurrent.cu"), &[("THREADS", THREADS), ("MAX_DELTA_KEY", MAX_DELTA_KEY)]),
        program(embed!("decode/", "sample.cu"), &[("THREADS", SAMPLE_THREADS)]),
        product(matrices),
    ]
}

impl Kernels {
    pub(super) fn load(gpu: &Gpu, plan: &Plan, matrices: &[Matrix]) -> Result<Self> {
        let usual = plan.program.dtype();
        let [rowwise, attention, recurrent, sample, usual_product] = gpu.load(programs(usual, plan.capacity.cache))?;
        let kernel = |module: &_, name| Kernel::new(module, name, THREADS, 0);
        let mut products = [None, None, None];
        for dtype in matrices.iter().map(|matrix| matrix.dtype) {
            if products[dtype as usize].is_none() {
                let [module] = if dtype == usual { [usual_product.clone()] } else { gpu.load([product(dtype)])? };
                products[dtype as usize] = Some(Products {
                    row: kernel(&module, "multiply_row")?,
                    tile: kernel(&module, "multiply_tile")?,
                    unaligned: kernel(&module, "multiply_unaligned")?,
                });
            }
        }
        Ok(Self {
            embed: kernel(&rowwise, "embed_ids")?,
            norm: kernel(&rowwise, "norm_groups")?,
            map: kernel(&rowwise, "map_numbers")?,
            add: kernel(&rowwise, "add_numbers")?,
            select: kernel(&rowwise, "select_columns")?,
            pick: kernel(&rowwise, "pick_rows")?,
            store: kernel(&attention, "store_keys")?,
            attend: kernel(&attention, "attend")?,
            convolve: kernel(&recurrent, "convolve")?,
            delta: kernel(&recurrent, "delta_rule")?,
            choose: Kernel::new(&sample, "choose", SAMPLE_THREADS, 0)?,
            products,
        })
    }
}
