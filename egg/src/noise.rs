//! How a pair's noise perturbs each kind of tensor. The − member of an antithetic pair subtracts what the + member
//! adds.

use brood_es::Q16;

/// What the + member adds to a linear layer's output, in units of `a`, given `dot` = x·b: `dot`/128 at a scale of 1.
/// It stops at 16 bits so that devices can use their packed multiplies.
#[inline]
pub fn linear_gain(dot: i32, scale: Q16) -> i32 {
    ((i64::from(dot) * i64::from(scale.0) + (1 << 22)) >> 23).clamp(-32767, 32767) as i32
}

/// What the + member adds to a gain or a bias: `e`/16 at a scale of 1, rounded.
#[inline]
pub fn vector_offset(e: i8, scale: Q16) -> i32 {
    (i32::from(e) * scale.0 as i32 + (1 << 19)) >> 20
}

/// What the + member adds to an element of the embedding: `a`·`b`/128 at a scale of 1, rounded.
#[inline]
pub fn embedding_offset(a: i8, b: i8, scale: Q16) -> i32 {
    (i32::from(a) * i32::from(b) * scale.0 as i32 + (1 << 22)) >> 23
}
