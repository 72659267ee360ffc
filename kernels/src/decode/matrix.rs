//! Where a matrix's values come from, and their conversion on the way to a device.

use std::sync::{Arc, OnceLock};

use brood_es::noise::split_mix;

use super::Dtype;
use crate::cpu::Team;
use crate::error::{Error, Result};

/// Values that a thread reads or converts at a time.
const PIECE: usize = 1 << 16;

/// A flat little-endian array that need not be in memory.
pub trait Values: Send + Sync {
    /// Its format.
    fn dtype(&self) -> Dtype;

    /// Fills `bytes` with the values from index `first` on, and leaves no other copy of them in this process.
    fn read(&self, first: usize, bytes: &mut [u8]) -> Result<()>;

    /// All of it, if it can be used in place.
    fn mapped(&self) -> Option<&[u8]>;
}

/// Uniform noise with a mean of 0, which depends only on the seed and the index.
pub struct RandomValues {
    /// Their format.
    pub dtype: Dtype,
    /// Their seed.
    pub seed: u64,
    /// Their standard deviation.
    pub deviation: f32,
}

impl Values for RandomValues {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn read(&self, first: usize, bytes: &mut [u8]) -> Result<()> {
        let unit = self.deviation * 3f32.sqrt() / 2f32.powi(31);
        for index in 0..bytes.len() / self.dtype.bytes() {
            self.dtype.write(bytes, index, split_mix(self.seed, (first + index) as u64) as i32 as f32 * unit);
        }
        Ok(())
    }

    fn mapped(&self) -> Option<&[u8]> {
        None
    }
}

/// A `[rows][columns]` matrix within some values.
#[derive(Clone)]
pub struct Matrix {
    /// Its name, for errors.
    pub name: String,
    /// Outputs of a product, or ids of a table.
    pub rows: usize,
    /// Inputs of a product.
    pub columns: usize,
    /// Its format on the device.
    pub dtype: Dtype,
    /// The values that hold it.
    pub values: Arc<dyn Values>,
    /// The index of its first value among them.
    pub first: usize,
}

impl Matrix {
    pub(crate) fn bytes(&self) -> usize {
        self.rows * self.columns * self.dtype.bytes()
    }

    /// Its bytes, if they can be used in place.
    pub(crate) fn mapped(&self) -> Option<&[u8]> {
        let all = self.values.mapped().filter(|_| self.values.dtype() == self.dtype)?;
        Some(&all[self.first * self.dtype.bytes()..][..self.bytes()])
    }

    /// Fills `bytes` with the matrix as a device holds it, from byte `start` on.
    pub(crate) fn fill(&self, team: &Team, start: usize, bytes: &mut [u8]) -> Result<()> {
        let (failure, first) = (OnceLock::new(), self.first + start / self.dtype.bytes());
        let pieces = bytes.chunks_mut(PIECE * self.dtype.bytes()).enumerate();
        team.share(&mut vec![Vec::new(); team.len()], pieces, &|stored, (index, piece)| {
            if let Err(error) = self.fill_piece(first + index * PIECE, piece, stored) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn fill_piece(&self, first: usize, piece: &mut [u8], stored: &mut Vec<u8>) -> Result<()> {
        let (from, to) = (self.values.dtype(), self.dtype);
        if from == to {
            return self.values.read(first, piece);
        }
        let count = piece.len() / to.bytes();
        stored.resize(count * from.bytes(), 0);
        self.values.read(first, stored)?;
        for index in 0..count {
            let value = from.read(stored, index);
            to.write(piece, index, value);
            if to.read(piece, index).is_infinite() && value.is_finite() {
                let name = &self.name;
                return Err(Error::Usage(format!("{name} holds {value}, too large for {to}; pass another --dtype")));
            }
        }
        Ok(())
    }
}
