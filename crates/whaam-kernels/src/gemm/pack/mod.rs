//! Brings the operands of a matmul into the layouts that the micro-kernel reads.
//!
//! The micro-kernel loads whole vectors of the right operand, so that is always [`Packed`]. Of the
//! left operand it loads single elements, so a [`Strip`] is copied only if it would be slow to read
//! in place.

mod left;
mod right;
mod stored;

pub(crate) use left::Strip;
pub(super) use left::TRANSPOSED_STEP;
pub(crate) use right::{Packed, pack_rows_into};
pub(crate) use stored::StoredMatrix;
