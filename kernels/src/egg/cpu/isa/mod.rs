//! The instruction sets, and which of them this CPU has.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(all(test, target_arch = "x86_64"))]
mod emulated;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(test)]
mod tests;

use super::simd::Isa;

/// Generic code, to be run on an instruction set that is chosen at run time.
pub trait WithIsa {
    type Output;

    fn with<I: Isa>(&self) -> Self::Output;
}

/// What some work gave on one instruction set.
pub struct OnIsa<T> {
    #[cfg(test)]
    pub name: &'static str,
    /// `None` if this CPU lacks the instruction set.
    pub output: Option<T>,
}

fn run_if<I: Isa, W: WithIsa>(work: &W, is_supported: bool) -> OnIsa<W::Output> {
    let output = if is_supported { Some(work.with::<I>()) } else { None };
    OnIsa {
        #[cfg(test)]
        name: I::NAME,
        output,
    }
}

/// Runs `work` on every instruction set of this architecture, the best first. Every CPU has the last.
pub fn on_each<W: WithIsa>(work: &W) -> Vec<OnIsa<W::Output>> {
    vec![
        #[cfg(target_arch = "x86_64")]
        run_if::<avx512::Avx512Vnni, W>(work, avx512::detected()),
        #[cfg(target_arch = "x86_64")]
        run_if::<avx2::AvxVnni, W>(work, is_x86_feature_detected!("avx2") && is_x86_feature_detected!("avxvnni")),
        #[cfg(target_arch = "x86_64")]
        run_if::<avx2::Avx2, W>(work, is_x86_feature_detected!("avx2")),
        #[cfg(target_arch = "aarch64")]
        run_if::<neon::Neon, W>(work, std::arch::is_aarch64_feature_detected!("dotprod")),
        #[cfg(all(test, target_arch = "x86_64"))]
        run_if::<emulated::EmulatedVnni, W>(work, true),
        run_if::<portable::Portable, W>(work, true),
    ]
}

/// The byte shuffle that turns four channels of four lanes into four lanes of four channels.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
const TRANSPOSE: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];

/// Implements methods of `Lanes` that are one intrinsic on two vectors.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! binary {
    ($($method:ident = $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $method(self, other: Self) -> Self {
            // SAFETY: the CPU has the instruction; see `Isa`.
            Self(unsafe { $intrinsic(self.0, other.0) })
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use binary;

/// Implements `Isa::enter`.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! enter {
    ($features:literal) => {
        #[inline(always)]
        fn enter<T>(work: impl FnOnce() -> T) -> T {
            #[target_feature(enable = $features)]
            fn inside<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: the CPU has the features; see `Isa`.
            unsafe { inside(work) }
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use enter;
