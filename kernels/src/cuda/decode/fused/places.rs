//! Where each value of a schedule lies, and in what form. A buffer is used again after its value's last reader.

use super::packs::{member_starts, operand_dtype, padded_inputs, stored_dtype};
use super::patterns::Schedule;
use super::steps::Step;
use crate::decode::pass::PASS_PICKS;
use crate::decode::plan::Plan;
use crate::decode::{Dtype, Value};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Place {
    pub(super) buffer: usize,
    /// Its first column, if it lies within wider rows.
    pub(super) start: usize,
    pub(super) row_bytes: usize,
    /// Its format, if it is for a product. If not, it is in `f32`. A lone row for a product is not tiled, so it has a
    /// place of its own before the others, where neither spoils the other's padding.
    pub(super) tiled: Option<Dtype>,
}

pub(super) struct Places {
    pub(super) values: Vec<Place>,
    /// The bytes in each buffer. They must start as zeros.
    pub(super) buffers: Vec<usize>,
}

/// Nothing writes the padding of tiled rows, and it must stay zero. So a buffer with any is kept for that very shape.
type Padding = Option<(usize, usize, Option<Dtype>)>;

impl Places {
    pub(super) fn new(plan: &Plan, schedule: &Schedule) -> Self {
        let mut values = vec![Place::default(); schedule.values];
        let (mut holders, mut last_reads): (Vec<_>, _) = ((0..schedule.values).collect(), vec![0; schedule.values]);
        for (at, step) in schedule.steps.iter().enumerate() {
            step.writes().iter().for_each(|value| values[value.index].row_bytes = value.width * size_of::<f32>());
            step.reads().iter().for_each(|value| last_reads[holders[value.index]] = at);
            let Step::Product(product) = step else { continue };
            let (stored, operand) = (stored_dtype(plan, product.members[0].matrix), &mut values[product.operand.index]);
            operand.tiled = Some(operand_dtype(stored));
            operand.row_bytes = padded_inputs(product.operand.width, stored) * operand_dtype(stored).bytes();
            if !product.is_gated && product.members.len() > 1 {
                let outs = || product.members.iter().map(|member| member.out);
                for (out, start) in outs().zip(member_starts(outs().map(Value::width))) {
                    (holders[out.index], values[out.index].start) = (product.out.index, start);
                }
            }
        }

        let (mut buffers, mut uses) = (Vec::new(), Vec::<(Padding, usize)>::new());
        for (at, step) in schedule.steps.iter().enumerate() {
            for value in step.writes() {
                let Place { row_bytes, tiled, .. } = values[value.index];
                let is_padded = tiled.is_some_and(|dtype| row_bytes > value.width * dtype.bytes());
                let padding = is_padded.then_some((value.width, row_bytes, tiled));
                let buffer = uses.iter().position(|&(own, until)| own == padding && until < at).unwrap_or(uses.len());
                uses.resize(uses.len().max(buffer + 1), (padding, 0));
                buffers.resize(uses.len(), 1);
                uses[buffer].1 = last_reads[value.index].max(at);
                let rows = if step.is_picked() { PASS_PICKS } else { plan.rows } + usize::from(tiled.is_some());
                buffers[buffer] = buffers[buffer].max(row_bytes * rows);
                values[value.index].buffer = buffer;
            }
        }
        let within = |(index, &holder): (usize, &usize)| Place { start: values[index].start, ..values[holder] };
        Self { values: holders.iter().enumerate().map(within).collect(), buffers }
    }
}
