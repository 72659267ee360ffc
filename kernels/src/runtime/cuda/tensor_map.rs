//! Describes an array to TMA, Hopper's engine for asynchronous copies.

use cudarc::driver::sys;

use super::{Ptr, device_types};
use crate::error::Result;

/// A box has at most 256 elements on a side, so the widest elements allow the longest lines.
const ELEMENT_BYTES: usize = 8;

/// A two-dimensional array of bytes, of which a kernel copies one box at a time.
#[repr(C, align(64))]
pub(crate) struct TensorMap([u64; 16]);

device_types!(TensorMap);

impl TensorMap {
    /// The array and the box are each so many bytes by so many lines. A kernel counts along a line in 8-byte elements.
    pub(crate) fn new(
        start: Ptr<u8>,
        [line_bytes, lines]: [usize; 2],
        [box_bytes, box_lines]: [usize; 2],
    ) -> Result<Self> {
        let mut map = Self([0; 16]);
        // SAFETY: the map has the driver's size and alignment, and each array has an entry for each dimension that the
        // driver reads of it.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT64,
                2,
                start.address() as *mut _,
                [(line_bytes / ELEMENT_BYTES) as u64, lines as u64].as_ptr(),
                [line_bytes as u64].as_ptr(),
                [(box_bytes / ELEMENT_BYTES) as u32, box_lines as u32].as_ptr(),
                [1, 1].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        status.result()?;
        Ok(map)
    }
}
