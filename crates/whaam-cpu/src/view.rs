//! Views as the kernels take them.

pub(crate) use whaam_compile::bind::{View, channels_last, leading_order, row_major, rows_first};
use whaam_kernels::Walk;

use crate::frame::Slot;

pub(crate) trait InMemory {
    /// The elements in row-major order, within [`whole_buffer`](Self::whole_buffer).
    fn walk(&self) -> Walk;

    fn whole_buffer(&self) -> Slot;

    /// The elements of a view without gaps.
    fn slot(&self) -> Slot;
}

impl InMemory for View {
    fn walk(&self) -> Walk {
        Walk::new(self.offset, self.axes())
    }

    fn whole_buffer(&self) -> Slot {
        Slot::whole(self.buffer)
    }

    fn slot(&self) -> Slot {
        Slot::part(self.buffer, self.offset.saturating_mul(self.dtype.size()), self.bytes())
    }
}
