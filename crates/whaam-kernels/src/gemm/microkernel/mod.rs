//! The micro-kernel: the innermost loops of a matmul, which compute up to six rows of the result.
//!
//! It goes along those rows one *tile* at a time, whose sums all stay in registers until the last
//! step. At each step it loads one row of the right operand as vectors, broadcasts one element of each
//! left row, and multiplies each with each. On AVX2 that is 8 loads for 12 multiply-adds, in 15 of
//! the 16 registers.
//!
//! - [`Panel`] checks the operands once, so that the loops need no bounds checks.
//! - `tile` has the loops, generic over the tile's shape and over a [`MultiplyAdd`].
//! - `widened` has them again for processors with only the first AVX-512 extensions.
//!
//! Those rows are a *panel*, and a tile is a few vectors of their columns. A *step* is one term of
//! each sum.

mod panel;
mod tile;
#[cfg(target_arch = "x86_64")]
pub(super) mod widened;

pub(crate) use panel::{Panel, PanelRow, RowAddend};
#[cfg(any(target_arch = "x86_64", feature = "emulate-wide"))]
pub(super) use tile::{LaneContent, MultiplyAdd};

/// The most rows in a panel, and so in a tile.
pub(crate) const PANEL_ROWS: usize = 6;
