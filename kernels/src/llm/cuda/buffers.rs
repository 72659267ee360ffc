//! Where each value of a schedule lies, and in what form.

use super::fusion::{FusedOp, Schedule};
use super::linear::packing::{operand_dtype, padded_inputs, projection_starts, stored_dtype};
use crate::llm::Dtype;
use crate::llm::buffers::BufferPlanner;
use crate::llm::plan::Plan;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Location {
    pub(super) buffer: usize,
    /// It is 0 unless the value lies within wider rows.
    pub(super) first_column: usize,
    pub(super) row_bytes: usize,
    /// Its format, if it is the operand of a linear layer. If not, it is in `f32`. A GEMM's rows are tiled and a GEMV's
    /// one row is not, so that has a place of its own before the others, where neither spoils the other's padding.
    pub(super) operand_dtype: Option<Dtype>,
}

pub(super) struct Buffers {
    /// For each value.
    pub(super) locations: Vec<Location>,
    /// The bytes in each buffer. They must start as zeros.
    pub(super) sizes: Vec<usize>,
}

impl Buffers {
    pub(super) fn new(plan: &Plan, schedule: &Schedule) -> Self {
        let mut locations = vec![Location::default(); schedule.values];
        // The value within whose rows each one lies, which is usually itself.
        let mut holders: Vec<_> = (0..schedule.values).collect();
        let mut is_of_body = vec![false; schedule.values];
        let mut last_reads = vec![0; schedule.values];
        for (at, op) in schedule.ops.iter().enumerate() {
            for value in op.writes() {
                locations[value.index].row_bytes = value.width * size_of::<f32>();
                is_of_body[value.index] = !op.in_head();
            }
            for value in op.reads() {
                // The head runs once for each of its chunks of rows, so what it reads of the body must outlast it.
                let is_carried = op.in_head() && is_of_body[value.index];
                last_reads[holders[value.index]] = if is_carried { schedule.ops.len() } else { at };
            }
            let FusedOp::Linear(linear) = op else { continue };
            let stored = stored_dtype(plan, linear.projections[0].matrix);
            let operand = &mut locations[linear.operand.index];
            operand.operand_dtype = Some(operand_dtype(stored));
            operand.row_bytes = padded_inputs(linear.operand.width, stored) * operand_dtype(stored).bytes();
            if !linear.is_gated && linear.projections.len() > 1 {
                let starts = projection_starts(linear.projections.iter().map(|projection| projection.out.width));
                for (projection, start) in linear.projections.iter().zip(starts) {
                    holders[projection.out.index] = linear.out.index;
                    locations[projection.out.index].first_column = start;
                }
            }
        }

        let mut planner = BufferPlanner::new();
        for (at, op) in schedule.ops.iter().enumerate() {
            for value in op.writes() {
                let Location { row_bytes, operand_dtype, .. } = locations[value.index];
                // Nothing writes an operand's padding, and it must stay zero. So its buffer is kept for that very
                // shape.
                let is_padded = operand_dtype.is_some_and(|dtype| row_bytes > value.width * dtype.bytes());
                let class = is_padded.then_some((value.width, row_bytes, operand_dtype));
                let rows = plan.max_rows(op.in_head()) + usize::from(operand_dtype.is_some());
                locations[value.index].buffer = planner.assign(class, row_bytes * rows, at..=last_reads[value.index]);
            }
        }
        for (index, &holder) in holders.iter().enumerate() {
            locations[index] = Location { first_column: locations[index].first_column, ..locations[holder] };
        }
        Self { locations, sizes: planner.sizes() }
    }
}
