//! Lets a kernel be written once and compiled for every instruction set.
//!
//! A kernel is a function that is generic over [`Target`]. The macro `vectorized!` compiles one copy
//! of it for each instruction set, and picks the one that an [`Isa`](isa::Isa) names:
//!
//! ```text
//! #[inline(always)]
//! fn double<T: Target>(simd: T, row: &mut [f32]) {
//!     for_vectors!(T, row.len(), |at, lanes| {
//!         simd.store(simd.load(row, at, lanes) * 2.0, row, at, lanes)
//!     });
//! }
//!
//! vectorized!(isa, |simd| double(simd, row));
//! ```
//!
//! Every such copy costs build time, so keep set-up and rare cases outside of `vectorized!`.

#[macro_use]
pub(crate) mod isa;
#[macro_use]
mod target;

pub(crate) mod math;
pub mod peak;
mod prefetch;
pub(crate) mod registers;
pub(crate) mod row;

pub(crate) use prefetch::{LINE_FLOATS, prefetch, prefetch_to_l2};
#[cfg(feature = "emulate-wide")]
pub(crate) use target::Wide;
pub(crate) use target::{MAX_LANES, Target};
