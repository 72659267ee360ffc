//! Where a matrix's values come from, and their conversion on the way to a device.

use std::sync::{Arc, OnceLock};

use brood_es::noise::split_mix;
use multiversion::multiversion;

use super::Dtype;
use crate::error::{Error, OptionName, Result};
use crate::runtime::cpu::ThreadPool;

/// Values that a thread reads or converts at a time.
const PIECE: usize = 1 << 14;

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
        draw(self, first, bytes);
        Ok(())
    }

    fn mapped(&self) -> Option<&[u8]> {
        None
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq", "x86_64+avx2"))]
fn draw(values: &RandomValues, first: usize, bytes: &mut [u8]) {
    let &RandomValues { dtype, seed, deviation } = values;
    let (unit, indices) = (deviation * 3f32.sqrt() / 2f32.powi(31), first..first + bytes.len() / dtype.bytes());
    dtype.write_all(bytes, indices.map(|index| split_mix(seed, index as u64) as i32 as f32 * unit));
}

/// A `[rows][columns]` matrix within some values.
#[derive(Clone)]
pub struct Matrix {
    /// Its name, for errors.
    pub name: String,
    /// Outputs of a linear layer, or ids of a table.
    pub rows: usize,
    /// Inputs of a linear layer.
    pub columns: usize,
    /// Its format on the device.
    pub dtype: Dtype,
    /// The values that hold it.
    pub values: Arc<dyn Values>,
    /// The index of its first value among them.
    pub first: usize,
}

impl Matrix {
    /// The size of its values, without their scales.
    pub(crate) fn bytes(&self) -> usize {
        self.rows * self.columns * self.dtype.bytes()
    }

    /// The number of its `f32` scales: one for each row in int8, and otherwise none.
    pub(crate) fn scales(&self) -> usize {
        if self.dtype == Dtype::Int8 { self.rows } else { 0 }
    }

    /// The size of its values and their scales.
    pub(crate) fn total_bytes(&self) -> usize {
        self.bytes() + self.scales() * size_of::<f32>()
    }

    /// Its bytes, if they can be used in place.
    pub(crate) fn mapped(&self) -> Option<&[u8]> {
        let all = self.values.mapped().filter(|_| self.values.dtype() == self.dtype)?;
        Some(&all[self.first * self.dtype.bytes()..][..self.bytes()])
    }

    /// Fills `bytes` with a floating-point matrix as a device holds it, from byte `start` on.
    pub(crate) fn fill(&self, threads: &ThreadPool, start: usize, bytes: &mut [u8]) -> Result<()> {
        assert!(self.dtype != Dtype::Int8, "int8 needs its scales");
        let pieces = bytes.chunks_mut(PIECE * self.dtype.bytes()).enumerate();
        try_share(threads, pieces, |staging, (index, piece)| {
            let first = self.first + start / self.dtype.bytes() + index * PIECE;
            if self.values.dtype() == self.dtype {
                return self.values.read(first, piece);
            }
            let numbers = staging.read(&*self.values, first, piece.len() / self.dtype.bytes())?;
            narrow(numbers, self.dtype, piece).map_or(Ok(()), |value| {
                Err(Error::Usage(format!(
                    "{} holds {value}, too large for {}; change {}",
                    self.name,
                    self.dtype,
                    OptionName("dtype")
                )))
            })
        })
    }

    /// Fills `bytes` with whole rows in int8, from `first_row` on, and `scales` with the scale of each. A weight is its
    /// byte times the scale, which takes the row's largest magnitude to 127.
    pub(crate) fn quantise(
        &self,
        threads: &ThreadPool,
        first_row: usize,
        bytes: &mut [u8],
        scales: &mut [f32],
    ) -> Result<()> {
        assert_eq!(bytes.len(), scales.len() * self.columns);
        let rows = PIECE.div_ceil(self.columns);
        let pieces = bytes.chunks_mut(rows * self.columns).zip(scales.chunks_mut(rows)).enumerate();
        try_share(threads, pieces, |staging, (index, (bytes, scales))| {
            let first = self.first + (first_row + index * rows) * self.columns;
            quantise_rows(staging.read(&*self.values, first, bytes.len())?, bytes, scales);
            if scales.iter().all(|scale| scale.is_finite()) {
                return Ok(());
            }
            Err(Error::Usage(format!("{} holds a number that is not finite; download it again", self.name)))
        })
    }
}

/// One thread's room for a piece, as it is stored and in `f32`.
#[derive(Clone, Default)]
struct Staging {
    stored: Vec<u8>,
    numbers: Vec<f32>,
}

impl Staging {
    fn read(&mut self, values: &dyn Values, first: usize, count: usize) -> Result<&[f32]> {
        self.stored.resize(count * values.dtype().bytes(), 0);
        self.numbers.resize(count, 0.0);
        values.read(first, &mut self.stored)?;
        widen(&self.stored, values.dtype(), &mut self.numbers);
        Ok(&self.numbers)
    }
}

fn try_share<P>(
    threads: &ThreadPool,
    pieces: impl ExactSizeIterator<Item = P> + Send,
    work: impl Fn(&mut Staging, P) -> Result<()> + Sync,
) -> Result<()> {
    let failure = OnceLock::new();
    threads.share(&mut vec![Staging::default(); threads.len()], pieces, &|staging, piece| {
        if let Err(error) = work(staging, piece) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

#[multiversion(targets("x86_64+avx2"))]
fn widen(bytes: &[u8], dtype: Dtype, numbers: &mut [f32]) {
    dtype.read_all(bytes, numbers);
}

/// Gives a finite number that `dtype` cannot hold, if there is one.
#[multiversion(targets("x86_64+avx2"))]
fn narrow(numbers: &[f32], dtype: Dtype, bytes: &mut [u8]) -> Option<f32> {
    dtype.write_all(bytes, numbers.iter().copied());
    let overflows = |index: &usize| numbers[*index].is_finite() && dtype.read(bytes, *index).is_infinite();
    let is_small = largest_magnitude(numbers) < f32::from(i16::MAX);
    if is_small { None } else { (0..numbers.len()).find(overflows).map(|index| numbers[index]) }
}

#[multiversion(targets("x86_64+avx2"))]
fn quantise_rows(numbers: &[f32], bytes: &mut [u8], scales: &mut [f32]) {
    let columns = bytes.len() / scales.len();
    for ((row, bytes), scale) in numbers.chunks(columns).zip(bytes.chunks_mut(columns)).zip(scales) {
        *scale = largest_magnitude(row) / 127.0;
        let steps = quantisation_steps(*scale);
        Dtype::Int8.write_all(bytes, row.iter().map(|number| number * steps));
    }
}

/// What a weight is multiplied by to become int8, given its row's scale.
#[inline(always)]
pub(super) fn quantisation_steps(scale: f32) -> f32 {
    if scale.is_normal() { scale.recip() } else { 0.0 }
}

/// Magnitudes are ordered as their bits are, with NaN above all.
#[inline(always)]
fn largest_magnitude(numbers: &[f32]) -> f32 {
    f32::from_bits(numbers.iter().fold(0, |largest, number| largest.max(number.abs().to_bits())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn int8_is_within_half_a_step_from_any_row_on() {
        let (rows, columns, threads) = (70, 999, ThreadPool::new(3.try_into().unwrap()).unwrap());
        let values = Arc::new(RandomValues { dtype: Dtype::F16, seed: 1, deviation: 0.3 });
        let matrix = Matrix { name: "test".into(), rows, columns, dtype: Dtype::Int8, values, first: 5 };
        let (mut bytes, mut scales) = (vec![0; (rows - 2) * columns], vec![0.0; rows - 2]);
        matrix.quantise(&threads, 2, &mut bytes, &mut scales).unwrap();
        for ((row, bytes), scale) in (2..).zip(bytes.chunks(columns)).zip(scales) {
            let mut staging = Staging::default();
            let exact = staging.read(&*matrix.values, 5 + row * columns, columns).unwrap();
            assert_eq!(bytes.iter().map(|&byte| (byte as i8).unsigned_abs()).max(), Some(127));
            assert!((0..columns).all(|at| (exact[at] / scale - Dtype::Int8.read(bytes, at)).abs() <= 0.5001));
        }
    }
}
