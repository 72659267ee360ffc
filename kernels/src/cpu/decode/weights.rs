//! A matrix in this machine's memory.

use super::grow;
use crate::cpu::Team;
use crate::decode::{Dtype, Matrix};
use crate::error::Result;

pub(super) struct Weights {
    pub(super) matrix: Matrix,
    /// Empty if the matrix is used where it is mapped.
    copy: Vec<u8>,
    scales: Vec<f32>,
}

impl Weights {
    pub(super) fn load(team: &Team, matrix: &Matrix) -> Result<Self> {
        let (mut copy, mut scales) = (Vec::new(), vec![0.0; matrix.scales()]);
        if matrix.mapped().is_none() {
            grow(&mut copy, matrix.bytes(), &matrix.name)?;
            match matrix.dtype {
                Dtype::Int8 => matrix.quantise(team, 0, &mut copy, &mut scales)?,
                _ => matrix.fill(team, 0, &mut copy)?,
            }
        }
        Ok(Self { matrix: matrix.clone(), copy, scales })
    }

    pub(super) fn bytes(&self) -> &[u8] {
        self.matrix.mapped().unwrap_or(&self.copy)
    }

    #[inline(always)]
    pub(super) fn scale(&self, row: usize) -> f32 {
        self.scales.get(row).copied().unwrap_or(1.0)
    }

    /// One row, times `factor`.
    pub(super) fn embed(&self, row: usize, factor: f32, out: &mut [f32]) {
        let (dtype, scale) = (self.matrix.dtype, self.scale(row));
        dtype.read_all(&self.bytes()[row * out.len() * dtype.bytes()..], out);
        out.iter_mut().for_each(|out| *out = *out * scale * factor);
    }
}
