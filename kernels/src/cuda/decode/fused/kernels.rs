//! Compiles, side by side, all the fused kernels that a schedule needs.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use cudarc::driver::CudaModule;
use cudarc::driver::sys::CUfunction_attribute::{
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
};

use super::attention::{AttentionKernels, Geometry};
use super::delta_net::DeltaKernels;
use super::packs::stored_dtype;
use super::products::{ProductKernels, blend_constants};
use super::spread::wide_bytes;
use super::steps::{Blend, Step};
use super::survey::SurveyKernels;
use super::{ROWS, THREADS, source};
use crate::cuda::Gpu;
use crate::cuda::compile::Program;
use crate::cuda::launch::Kernel;
use crate::cuda::plan::Limits;
use crate::decode::Dtype;
use crate::decode::pass::PASS_PICKS;
use crate::decode::plan::Plan;
use crate::error::Result;

/// What the kernels are specialised for.
#[derive(Default)]
pub(super) struct Needs {
    pub(super) matrices: Vec<Dtype>,
    /// The numbers in the widest row that is held in registers.
    pub(super) blended: usize,
    pub(super) attentions: Vec<(usize, Geometry)>,
    pub(super) delta_dims: BTreeSet<usize>,
}

impl Needs {
    pub(super) fn of(plan: &Plan, steps: &[Step], limits: &Limits) -> Self {
        let (mut needs, mut head_dims) = (Self::default(), BTreeSet::new());
        for step in steps {
            match step {
                Step::Product(product) => {
                    let dtype = stored_dtype(plan, product.members[0].matrix);
                    needs.matrices.extend(Some(dtype).filter(|dtype| !needs.matrices.contains(dtype)));
                    needs.blended =
                        needs.blended.max(product.blend.filter(Blend::is_held).map_or(0, |blend| blend.x.width));
                }
                Step::Attention(attention) => head_dims.extend([attention.cache.head_dim]),
                Step::DeltaNet(net) => needs.delta_dims.extend([net.dim]),
                Step::Embed { .. } | Step::Plain(_) => {}
            }
        }
        let geometry = |dim| Some((dim, Geometry::new(dim, plan.capacity.cache, limits)?));
        Self { attentions: head_dims.into_iter().filter_map(geometry).collect(), ..needs }
    }

    /// In the order that [`Kernels::load`] takes their modules.
    pub(super) fn programs(&self, limits: &Limits) -> Vec<Program> {
        let constants = [blend_constants(self.blended), vec![("MOST_ROWS", ROWS), ("MOST_PICKS", PASS_PICKS)]].concat();
        let inputs = Program { source: source!("inputs.cu"), constants };
        let mut programs = vec![inputs, SurveyKernels::program()];
        programs.extend(self.matrices.iter().flat_map(|&dtype| ProductKernels::programs(dtype, self.blended, limits)));
        programs.extend(self.attentions.iter().map(|(_, geometry)| geometry.program()));
        programs.extend(self.delta_dims.iter().map(|&dim| DeltaKernels::program(dim)));
        programs
    }
}

pub(super) struct Kernels {
    pub(super) pack: Kernel,
    pub(super) receive: Kernel,
    pub(super) embed: Kernel,
    pub(super) blend: Kernel,
    pub(super) blend_parts: Kernel,
    pub(super) survey: SurveyKernels,
    pub(super) products: HashMap<Dtype, ProductKernels>,
    /// Here and below, by the size of a head.
    pub(super) attentions: HashMap<usize, AttentionKernels>,
    pub(super) delta_nets: HashMap<usize, DeltaKernels>,
}

impl Kernels {
    pub(super) fn load(gpu: &Gpu, needs: &Needs) -> Result<Self> {
        let (limits, loader) =
            (&gpu.limits, &mut Loader(gpu.load_all(&needs.programs(&gpu.limits))?.into_iter(), gpu.limits));
        let inputs = loader.next();
        Ok(Self {
            pack: inputs.kernel("pack_rows", THREADS, 0)?,
            receive: inputs.kernel("receive_pass", THREADS, 0)?,
            embed: inputs.kernel("embed_packed", THREADS, 0)?,
            blend: inputs.kernel("blend_rows", THREADS, 0)?,
            blend_parts: inputs.kernel("blend_parts", THREADS, 0)?,
            survey: SurveyKernels::new(loader)?,
            products: (needs.matrices.iter().map(|&dtype| Ok((dtype, ProductKernels::new(loader, dtype, limits)?))))
                .collect::<Result<_>>()?,
            attentions: (needs.attentions.iter().map(|&(dim, own)| Ok((dim, AttentionKernels::new(loader, own)?))))
                .collect::<Result<_>>()?,
            delta_nets: (needs.delta_dims.iter().map(|&dim| Ok((dim, DeltaKernels::new(loader, dim)?))))
                .collect::<Result<_>>()?,
        })
    }
}

/// Hands out the modules in the order of their programs.
pub(super) struct Loader(std::vec::IntoIter<Arc<CudaModule>>, Limits);

impl Loader {
    pub(super) fn next(&mut self) -> Module {
        Module(self.0.next().expect("each program has a module"), self.1)
    }
}

pub(super) struct Module(Arc<CudaModule>, Limits);

impl Module {
    /// Kernels share a multiprocessor only if they split its memory alike, so all ask for the least L1.
    pub(super) fn kernel(&self, name: &str, threads: usize, shared_bytes: usize) -> Result<Kernel> {
        let kernel = Kernel::new(&self.0, name, threads, shared_bytes)?;
        kernel.function.set_attribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
        let most = shared_bytes.max(wide_bytes(&self.1)) as i32;
        kernel.function.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)?;
        Ok(kernel)
    }
}
