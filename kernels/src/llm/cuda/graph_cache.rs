//! Records the launches of a decoding pass as a CUDA graph, and replays it for later passes of the same shape.

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, CudaStream};

use super::launcher::PassShape;
use crate::error::{Error, Result};

/// When there are this many graphs, all are forgotten.
const MAX_GRAPHS: usize = 256;

#[derive(Default)]
pub(super) struct GraphCache(HashMap<PassShape, CudaGraph>);

// SAFETY: a graph may move between threads. It is only that two must not use it at once, and this is not `Sync`.
unsafe impl Send for GraphCache {}

impl GraphCache {
    pub(super) fn run(
        &mut self,
        stream: &Arc<CudaStream>,
        shape: PassShape,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if !self.0.contains_key(&shape) {
            if self.0.len() == MAX_GRAPHS {
                self.0.clear();
            }
            // Other threads may train on this GPU meanwhile, and what they call must not end the capture.
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
            let launched = launch();
            let graph = stream.end_capture(CUgraphInstantiate_flags(0));
            launched?;
            self.0.insert(shape, graph?.ok_or_else(|| Error::Device("the GPU's driver recorded no graph".into()))?);
        }
        Ok(self.0[&shape].launch()?)
    }
}
