//! The matrices in this machine's memory, as panels.

use std::ops::Range;

use brood_es::Applied;
use bytemuck::Pod;
use memmap2::MmapMut;

use super::Cores;
use super::gemm::Panels;
use super::lanes::LANES;
use super::update::TunedPanels;
use crate::error::{Error, Result};
use crate::llm::op::Op;
use crate::llm::plan::Plan;
use crate::llm::{Dtype, Matrix, MatrixId, TunedMatrix, Update};
use crate::runtime::cpu::ThreadPool;

/// A cache line.
const ALIGNMENT: usize = 64;

pub(super) struct Weights {
    /// One allocation, so that huge pages can cover small matrices too.
    memory: MmapMut,
    entries: Vec<Entry>,
}

struct Entry {
    matrix: Matrix,
    /// Where its panels are. A table that no linear layer reads is left where it is mapped, and has none.
    panels: Option<Range<usize>>,
    scales: Vec<f32>,
    tuned: Option<TunedPanels>,
}

impl Weights {
    pub(super) fn load(threads: &ThreadPool, plan: &Plan) -> Result<Self> {
        let program = &plan.program;
        let mut is_packed: Vec<_> = program.matrices.iter().map(|matrix| matrix.mapped().is_none()).collect();
        for node in &program.nodes {
            if let Op::Linear { matrix, .. } = node.op {
                is_packed[matrix.0] = true;
            }
        }
        let mut end = 0usize;
        let entry = |(matrix, is_packed): (&Matrix, bool)| {
            let panels = is_packed.then(|| {
                let start = end.next_multiple_of(ALIGNMENT);
                end = start + matrix.rows.next_multiple_of(LANES) * matrix.columns * matrix.dtype.bytes();
                start..end
            });
            Entry { matrix: matrix.clone(), panels, scales: vec![0.0; matrix.scales()], tuned: None }
        };
        let mut entries: Vec<_> = program.matrices.iter().zip(is_packed).map(entry).collect();
        let mut memory = allocate(end, "the weights")?;
        for Entry { matrix, panels, scales, .. } in &mut entries {
            if let Some(panels) = panels {
                pack(threads, matrix, &mut memory[panels.clone()], scales)?;
            }
        }
        for tuned in plan.tuned_matrices() {
            entries[tuned.id.0].tuned = Some(TunedPanels::new(threads, &tuned.matrix)?);
        }
        Ok(Self { memory, entries })
    }

    pub(super) fn update(&mut self, cores: &Cores, tuned: &TunedMatrix, directions: &[i8], update: &Update) -> Applied {
        let Entry { panels: Some(panels), scales, tuned: Some(state), .. } = &mut self.entries[tuned.id.0] else {
            unreachable!("a tuned matrix is packed, and has deltas")
        };
        state.update(cores, tuned, directions, update, &mut self.memory[panels.clone()], scales)
    }

    pub(super) fn deltas(&self, id: MatrixId) -> Vec<i16> {
        let Entry { matrix, tuned, .. } = &self.entries[id.0];
        tuned.as_ref().expect("the matrix is tuned").deltas(matrix)
    }

    pub(super) fn panels(&self, id: MatrixId) -> Panels<'_> {
        let Entry { matrix, panels, .. } = &self.entries[id.0];
        Panels::packed(&self.memory[panels.clone().expect("a linear's matrix is packed")], matrix.dtype, matrix.columns)
    }

    pub(super) fn scales(&self, id: MatrixId) -> Option<&[f32]> {
        Some(&self.entries[id.0].scales[..]).filter(|scales| !scales.is_empty())
    }

    /// One row, times `factor`.
    pub(super) fn embed(&self, id: MatrixId, row: usize, factor: f32, out: &mut [f32]) {
        let Entry { matrix, panels, scales, .. } = &self.entries[id.0];
        let (bytes, first, step) = match panels {
            Some(panels) => (&self.memory[panels.clone()], row / LANES * LANES * out.len() + row % LANES, LANES),
            None => (matrix.mapped().expect("what is not packed is mapped"), row * out.len(), 1),
        };
        let scale = scales.get(row).copied().unwrap_or(1.0);
        for (at, out) in (first..).step_by(step).zip(out) {
            *out = matrix.dtype.read(bytes, at) * scale * factor;
        }
    }
}

/// Zeros, in huge pages where the system grants them. A stream of small pages waits for its page tables.
pub(super) fn allocate(bytes: usize, purpose: &str) -> Result<MmapMut> {
    let memory =
        MmapMut::map_anon(bytes).map_err(|_| Error::Usage(format!("this machine has no memory left for {purpose}")))?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

pub(super) fn pack(threads: &ThreadPool, matrix: &Matrix, bytes: &mut [u8], scales: &mut [f32]) -> Result<()> {
    let rows = &mut bytes[..matrix.bytes()];
    match matrix.dtype {
        Dtype::Int8 => matrix.quantise(threads, 0, rows, scales)?,
        _ => matrix.fill(threads, 0, rows)?,
    }
    match matrix.dtype {
        Dtype::F32 => transpose_panels::<u32>(threads, bytes, matrix.columns),
        Dtype::F16 | Dtype::Bf16 => transpose_panels::<u16>(threads, bytes, matrix.columns),
        Dtype::Int8 => transpose_panels::<u8>(threads, bytes, matrix.columns),
    }
    Ok(())
}

/// Turns each `[LANES][columns]` into `[columns][LANES]`. That is four perfect shuffles, and those vectorise.
fn transpose_panels<T: Pod + Send>(threads: &ThreadPool, bytes: &mut [u8], columns: usize) {
    let panels = bytemuck::cast_slice_mut::<u8, T>(bytes).chunks_mut(LANES * columns);
    threads.share(&mut vec![Vec::new(); threads.len()], panels, &|spare, panel| {
        spare.resize(panel.len(), T::zeroed());
        for _ in 0..LANES.ilog2() / 2 {
            shuffle(panel, spare);
            shuffle(spare, panel);
        }
    });
}

/// Interleaves the two halves.
fn shuffle<T: Copy>(from: &[T], to: &mut [T]) {
    let (first, second) = from.split_at(from.len() / 2);
    for ((pair, &first), &second) in to.as_chunks_mut().0.iter_mut().zip(first).zip(second) {
        *pair = [first, second];
    }
}
