//! Runs decoding programs on a GPU. `device/decode/` holds the kernels.
//!
//! A pass is copied to fixed addresses, and kernels find each slot's memories through a table. So no launch's
//! arguments change as sequences grow, join or leave.
//!
//! `fused` has the products, and all the patterns of real models. Every other operation has a plain kernel.

mod arguments;
mod fused;
mod kernels;
mod launches;

use std::sync::Arc;

use cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
use cudarc::driver::{CudaSlice, CudaStream, DeviceRepr, DriverError, ValidAsZeroBits};

use self::fused::Fused;
use self::kernels::Kernels;
use super::Gpu;
use super::launch::{address, bind, download};
use crate::cpu::{Team, cores};
use crate::decode::Engine;
use crate::decode::pass::{Backend, Chosen, PASS_PICKS, Pass, Pick, Row, Run};
use crate::decode::plan::Plan;
use crate::error::{Error, Result};

const FOR_MODEL: &str = "the model; stop other programs on it, or use a smaller model";
const FOR_CACHE: &str = "the cache; lower --context, or decode fewer sequences at once";

struct GpuBackend {
    plan: Arc<Plan>,
    stream: Arc<CudaStream>,
    kernels: Kernels,
    fused: Fused,
    vectors: Vec<CudaSlice<f32>>,
    ropes: Vec<CudaSlice<u64>>,
    buffers: Vec<CudaSlice<f32>>,
    rows: CudaSlice<Row>,
    runs: CudaSlice<Run>,
    picks: CudaSlice<Pick>,
    /// Each slot's memories, and their addresses as `[slots][memories]`.
    slots: Vec<Vec<CudaSlice<u8>>>,
    memories: CudaSlice<u64>,
}

impl Gpu {
    pub(crate) fn engine(&self, plan: Plan) -> Result<Engine> {
        let plan = Arc::new(plan.with_rows(fused::ROWS));
        let (stream, team) = (self.context.new_stream()?, Team::new(cores())?);
        let (program, slots) = (&plan.program, plan.capacity.slots);
        let (fused, buffers) = Fused::new(self, &plan, &stream, &team)?;
        let backend = GpuBackend {
            kernels: Kernels::load(self, plan.capacity.cache)?,
            fused,
            vectors: all(&program.vectors, |vector| upload(&stream, vector))?,
            ropes: all(&program.ropes, |rope| upload(&stream, &rope.turns))?,
            buffers: all(&buffers, |&bytes| zeros(&stream, bytes.div_ceil(size_of::<f32>()), FOR_MODEL))?,
            rows: allocate(&stream, plan.rows, FOR_MODEL)?,
            runs: allocate(&stream, plan.rows, FOR_MODEL)?,
            picks: allocate(&stream, PASS_PICKS, FOR_MODEL)?,
            slots: (0..slots).map(|_| Vec::new()).collect(),
            memories: allocate(&stream, slots * program.memories.len(), FOR_MODEL)?,
            plan: plan.clone(),
            stream,
        };
        Ok(Engine::new(plan, Box::new(backend)))
    }
}

fn all<T, U>(items: &[T], make: impl Fn(&T) -> Result<U>) -> Result<Vec<U>> {
    items.iter().map(make).collect()
}

/// Room for `len` values, with any contents.
fn allocate<T: DeviceRepr>(stream: &Arc<CudaStream>, len: usize, purpose: &str) -> Result<CudaSlice<T>> {
    // SAFETY: only numbers are kept here, and any bits are a number.
    unsafe { stream.alloc(len.max(1)) }.map_err(|error| match error {
        DriverError(CUDA_ERROR_OUT_OF_MEMORY) => Error::Usage(format!("the GPU has no memory left for {purpose}")),
        error => error.into(),
    })
}

fn zeros<T: DeviceRepr + ValidAsZeroBits>(stream: &Arc<CudaStream>, len: usize, purpose: &str) -> Result<CudaSlice<T>> {
    let mut buffer = allocate(stream, len, purpose)?;
    stream.memset_zeros(&mut buffer)?;
    Ok(buffer)
}

/// Here and below, the source of a copy is pageable memory, which the driver has read when it returns.
fn upload<T: DeviceRepr>(stream: &Arc<CudaStream>, values: &[T]) -> Result<CudaSlice<T>> {
    let mut buffer = allocate(stream, values.len(), FOR_MODEL)?;
    if !values.is_empty() {
        stream.memcpy_htod(values, &mut buffer)?;
    }
    Ok(buffer)
}

impl Drop for GpuBackend {
    fn drop(&mut self) {
        bind(&self.stream);
    }
}

impl Backend for GpuBackend {
    fn reserve(&mut self, slot: usize, sizes: &[usize]) -> Result<()> {
        let held = &mut self.slots[slot];
        for (index, &size) in sizes.iter().enumerate() {
            if held.get(index).is_some_and(|memory| memory.len() >= size) {
                continue;
            }
            let mut grown = zeros(&self.stream, size, FOR_CACHE)?;
            let mut entry = self.memories.slice_mut(slot * sizes.len() + index..);
            self.stream.memcpy_htod(&[address(&grown)], &mut entry)?;
            match held.get_mut(index) {
                Some(memory) => {
                    self.stream.memcpy_dtod(memory, &mut grown)?;
                    *memory = grown;
                }
                None => held.push(grown),
            }
        }
        Ok(())
    }

    fn release(&mut self, slot: usize) {
        bind(&self.stream);
        self.slots[slot].clear();
    }

    fn reserved_bytes(&self) -> usize {
        self.slots.iter().flatten().map(CudaSlice::len).sum()
    }

    fn run(&mut self, pass: &Pass) -> Result<Vec<Chosen>> {
        self.fused.run(self, pass)
    }

    fn logits(&mut self, pick: usize) -> Result<Vec<f32>> {
        let (buffer, width) = (&self.buffers[self.fused.home(self.plan.logits())], self.plan.logits().width);
        download(&self.stream, &buffer.slice(pick * width..(pick + 1) * width))
    }
}
