//! What the algorithm needs of an instruction set.
//!
//! A vector's lanes are different members of the population, never different channels. So norms, x·b and the softmax
//! need no sum across lanes, and every width fits every vector length.

/// A value for each *side*: the two vectors of members that run together. In training they are the + and the − members
/// of the same antithetic pairs. Scoring has no noise, and gives them different windows.
pub type Sides<T> = [T; 2];

/// Four consecutive channels of both sides.
pub type Block<V> = Sides<[V; 4]>;

/// Four rows of four columns of a matrix.
pub type WeightBlock = [[i8; 4]; 4];

/// `each!(i < N => value)` is `array::from_fn` without its closure, which would not inherit the target features.
macro_rules! each {
    ($index:ident < 2 => $value:expr) => { each!(@ $index [0, 1] $value) };
    ($index:ident < 4 => $value:expr) => { each!(@ $index [0, 1, 2, 3] $value) };
    (@ $index:ident [$($at:literal),*] $value:expr) => { [$({ let $index: usize = $at; $value }),*] };
}
pub(super) use each;

/// Four bytes as a lane holds them, the first lowest.
#[inline(always)]
pub fn word(bytes: [i8; 4]) -> i32 {
    i32::from_le_bytes(each!(index < 4 => bytes[index] as u8))
}

/// A vector of i32. Arithmetic wraps.
///
/// # Safety
/// The type must be `LEN` i32s in memory, aligned at least as they are.
pub unsafe trait Lanes: Copy + Send + Sync {
    const LEN: usize;

    fn splat(value: i32) -> Self;
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    fn abs(self) -> Self;
    fn shl(self, bits: u32) -> Self;
    /// An arithmetic shift by 0 to 31 bits, lane by lane.
    fn shr_each(self, bits: Self) -> Self;
    /// The entries of `table` that the low four bits name.
    fn look_up(self, table: &[u16; 16]) -> Self;

    /// Prepares lanes within i16 to be the second factor of [`Self::mul_short`]. Lanes that are not negative can be
    /// used as they are.
    #[inline(always)]
    fn short(self) -> Self {
        self
    }

    /// The product of lanes within i16 and a [`Self::short`] factor.
    #[inline(always)]
    fn mul_short(self, short: Self) -> Self {
        self.mul(short)
    }

    #[inline(always)]
    fn shr(self, bits: u32) -> Self {
        self.shr_each(Self::splat(bits as i32))
    }

    /// Clamps into int8.
    #[inline(always)]
    fn sat(self) -> Self {
        self.max(Self::splat(-128)).min(Self::splat(127))
    }

    /// Each lane's four signed bytes, the lowest first.
    #[inline(always)]
    fn unpack(self) -> [Self; 4] {
        each!(byte < 4 => self.shl(24 - 8 * byte as u32).shr(24))
    }

    #[inline(always)]
    fn lanes(&self) -> &[i32] {
        // SAFETY: the trait's contract.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), Self::LEN) }
    }

    #[inline(always)]
    fn lanes_mut(&mut self) -> &mut [i32] {
        // SAFETY: the trait's contract.
        unsafe { std::slice::from_raw_parts_mut(std::ptr::from_mut(self).cast(), Self::LEN) }
    }

    /// Builds a vector lane by lane, in scalar code.
    #[inline(always)]
    fn from_fn(mut value: impl FnMut(usize) -> i32) -> Self {
        let mut vector = Self::splat(0);
        for (lane, slot) in vector.lanes_mut().iter_mut().enumerate() {
            *slot = value(lane);
        }
        vector
    }
}

/// An instruction set's int8 dot product.
///
/// Its methods and those of its lanes are safe to call because the types are private to `isa`, which hands them to
/// generic code only on a CPU that has the instructions.
pub trait Isa: 'static {
    type V: Lanes;
    /// One K step: four int8 activations in each lane, each plus [`Self::OFFSET`].
    type Quad: Copy + Send + Sync;

    const NAME: &str;
    /// 128 where the instruction takes unsigned activations, else 0.
    const OFFSET: i32;
    /// How many blocks of accumulators fit in registers: 1 or 2.
    const BLOCKS: usize;
    /// Whether the dot product is wrong once an even column's product plus the next column's leaves i16.
    const SATURATES: bool = false;

    /// Runs `work` with the target features on. It must be `#[inline(always)]`, as must all that it calls on vectors.
    fn enter<T>(work: impl FnOnce() -> T) -> T;

    /// Saturates four channels to int8.
    fn pack(channels: [Self::V; 4]) -> Self::Quad;

    /// Adds Σ (x + `OFFSET`)·w to each lane, with the same weights for all.
    fn dot(sum: Self::V, x: Self::Quad, weights: [i8; 4]) -> Self::V;

    /// Adds Σ (x + `OFFSET`)·b to each lane, with that lane's `b`, which is noise and so within ±31.
    fn dot_lanes(sum: Self::V, x: Self::Quad, b: Self::Quad) -> Self::V;

    /// [`Self::dot`] of both sides with four rows of weights.
    #[inline(always)]
    fn dot_block(sums: &mut Block<Self::V>, x: &Sides<Self::Quad>, rows: &WeightBlock) {
        let by_row = each!(row < 4 => each!(side < 2 => Self::dot(sums[side][row], x[side], rows[row])));
        *sums = each!(side < 2 => each!(row < 4 => by_row[row][side]));
    }

    /// One iteration of the loop that measures the peak: the best int8 dot product, four multiply-adds a lane, on
    /// registers alone, in a way that the compiler cannot hoist or merge.
    fn limit_dot(sum: Self::V, x: Self::V, weights: Self::V) -> Self::V;
}
