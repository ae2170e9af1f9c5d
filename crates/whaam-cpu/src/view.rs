//! Turns the binder's views into what kernels take: slots, which name bytes, and walks, which list
//! offsets.
//!
//! A kernel that needs contiguous elements keeps `view.slot()`. One that follows strides keeps
//! `view.whole_buffer()` together with `view.walk()`.

use whaam_compile::bind::View;
use whaam_kernels::Walk;

use crate::frame::Slot;

/// Where the elements of a view are.
pub(crate) trait InMemory {
    /// The bytes of its elements. The view must have no gaps.
    fn slot(&self) -> Slot;

    /// All bytes of its buffer.
    fn whole_buffer(&self) -> Slot;

    /// The offsets of its elements within the whole buffer, in row-major order.
    fn walk(&self) -> Walk;
}

impl InMemory for View {
    fn slot(&self) -> Slot {
        // An offset that is too large must stay so, for the frame to refuse it.
        let byte_offset = self.offset.saturating_mul(self.dtype.size());
        Slot::part(self.buffer, byte_offset, self.bytes())
    }

    fn whole_buffer(&self) -> Slot {
        Slot::whole(self.buffer)
    }

    fn walk(&self) -> Walk {
        Walk::new(self.offset, self.shape.iter().copied().zip(self.strides.iter().copied()))
    }
}

/// Whether `view` runs backwards along some axis, which the strided kernels cannot follow.
pub(crate) fn has_negative_stride(view: &View) -> bool {
    view.strides.iter().any(|&stride| stride < 0)
}
