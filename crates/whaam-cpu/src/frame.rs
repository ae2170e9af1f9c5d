//! A kernel's access to memory during one run.
//!
//! Buffers that are never needed at the same time share bytes of the arena, and which those are is
//! known only at run time. So the borrow checker cannot hand them out, and a [`Frame`] does it with
//! raw pointers. Like a `RefCell`, it checks each *loan* when it is made: the bytes must lie within
//! their buffer, and must not overlap another loan of the same kernel unless both only read. A mistake
//! in a plan is therefore a panic, and never undefined behaviour.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

/// More loans than the kernels of a training step make, so that their list does not grow in a run.
const LOAN_CAPACITY: usize = 64;

/// Names some bytes of one buffer. A kernel keeps slots from binding, and turns them into slices with
/// the frame of each run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub buffer: usize,
    offset: usize,
    /// `None` for the whole buffer.
    len: Option<usize>,
}

impl Slot {
    /// All bytes of `buffer`.
    pub fn whole(buffer: usize) -> Self {
        Self { buffer, offset: 0, len: None }
    }

    /// The `len` bytes of `buffer` from `offset` on.
    pub fn part(buffer: usize, offset: usize, len: usize) -> Self {
        Self { buffer, offset, len: Some(len) }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

/// Bytes within one of the slices that the frame has borrowed, and what may be done with them.
#[derive(Clone, Copy)]
struct Region {
    start: *mut u8,
    len: usize,
    access: Access,
}

impl Region {
    fn readable(memory: &[u8]) -> Self {
        Self { start: memory.as_ptr().cast_mut(), len: memory.len(), access: Access::Read }
    }

    fn writable(memory: &mut [u8]) -> Self {
        Self { start: memory.as_mut_ptr(), len: memory.len(), access: Access::Write }
    }

    /// Its `len` bytes from `offset` on, if it has them all. Every smaller region is made here.
    fn part(self, offset: usize, len: usize) -> Option<Self> {
        // In a release build a plain sum would wrap around, and so could pass the test.
        let end = offset.checked_add(len)?;
        if end > self.len {
            return None;
        }
        Some(Self { start: self.start.wrapping_add(offset), len, ..self })
    }

    /// The sum cannot overflow, since the region lies within one allocation.
    fn addresses(self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }

    /// Whether the two share a byte that at least one of them may write.
    fn conflicts_with(self, other: Self) -> bool {
        if self.access == Access::Read && other.access == Access::Read {
            return false;
        }
        let these = self.addresses();
        let those = other.addresses();
        these.start.max(those.start) < these.end.min(those.end)
    }
}

/// Where each buffer of a plan is in one run, and what the current kernel has borrowed.
pub(crate) struct Frame<'m> {
    arena: Region,
    buffers: Vec<Region>,
    loans: RefCell<Vec<Region>>,
    memory: PhantomData<&'m mut [u8]>,
}

impl<'m> Frame<'m> {
    /// A frame with room for `buffer_count` buffers. They must then be pushed in their order.
    pub fn new(arena: &'m mut [u8], buffer_count: usize) -> Self {
        Self {
            arena: Region::writable(arena),
            buffers: Vec::with_capacity(buffer_count),
            loans: RefCell::new(Vec::with_capacity(LOAN_CAPACITY)),
            memory: PhantomData,
        }
    }

    /// Makes `memory` the next buffer, for reading only.
    pub fn push(&mut self, memory: &'m [u8]) {
        self.buffers.push(Region::readable(memory));
    }

    /// Makes `memory` the next buffer.
    pub fn push_mut(&mut self, memory: &'m mut [u8]) {
        self.buffers.push(Region::writable(memory));
    }

    /// Makes a part of the arena the next buffer. It may overlap other buffers.
    pub fn push_part(&mut self, offset: usize, len: usize) {
        let region = self.arena.part(offset, len).expect("a buffer lies outside the arena");
        self.buffers.push(region);
    }

    /// Ends the loans of one kernel. Taking `&mut self` proves that none is still in use.
    pub fn end_loans(&mut self) {
        self.loans.get_mut().clear();
    }

    /// Checks and records a loan.
    fn lend(&self, slot: Slot, access: Access) -> Region {
        let buffer = self.buffers[slot.buffer];
        assert!(access == Access::Read || buffer.access == Access::Write, "a buffer is read-only");
        let len = slot.len.unwrap_or(buffer.len);
        let bytes = buffer.part(slot.offset, len).expect("a loan lies outside its buffer");
        let loan = Region { access, ..bytes };

        let mut loans = self.loans.borrow_mut();
        assert!(!loans.iter().any(|earlier| earlier.conflicts_with(loan)), "loans overlap");
        loans.push(loan);
        loan
    }

    /// The elements in `slot`. Panics if the current kernel has borrowed any of them to write.
    pub fn read<T: Pod>(&self, slot: Slot) -> &[T] {
        let Region { start, len, .. } = self.lend(slot, Access::Read);
        // An empty buffer need not be aligned for `T`.
        if len == 0 {
            return &[];
        }
        // SAFETY: the bytes lie within memory that is borrowed for `'m`. No loan writes to them until
        // `end_loans`, which cannot be called while the result borrows the frame.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// The elements in `slot`, to write. Panics if the current kernel has borrowed any of them.
    #[expect(clippy::mut_from_ref, reason = "loans are checked when they are made")]
    pub fn write<T: Pod>(&self, slot: Slot) -> &mut [T] {
        let Region { start, len, .. } = self.lend(slot, Access::Write);
        if len == 0 {
            return &mut [];
        }
        // SAFETY: the bytes lie within memory that is borrowed mutably for `'m`. No loan overlaps them
        // until `end_loans`, which cannot be called while the result borrows the frame.
        bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }
}

#[cfg(test)]
mod tests {
    use super::{Frame, Slot};

    /// A frame whose two buffers share the arena's bytes 4 to 8.
    fn overlapping_buffers(arena: &mut [u8; 12]) -> Frame<'_> {
        let mut frame = Frame::new(arena, 2);
        frame.push_part(0, 8);
        frame.push_part(4, 8);
        frame
    }

    #[test]
    fn loans_may_touch_and_may_share_what_they_only_read() {
        let mut arena = [0; 12];
        let mut frame = overlapping_buffers(&mut arena);
        frame.write::<u8>(Slot::part(0, 0, 4)).fill(1);
        frame.write::<u8>(Slot::whole(1)).fill(2);
        frame.end_loans();
        assert_eq!(frame.read::<u8>(Slot::whole(0)), [1, 1, 1, 1, 2, 2, 2, 2]);
        assert_eq!(frame.read::<u8>(Slot::whole(1)), [2; 8]);
    }

    #[test]
    #[should_panic(expected = "loans overlap")]
    fn a_write_may_not_overlap_a_read_of_another_buffer() {
        let mut arena = [0; 12];
        let frame = overlapping_buffers(&mut arena);
        frame.read::<u8>(Slot::whole(0));
        frame.write::<u8>(Slot::whole(1));
    }

    #[test]
    #[should_panic(expected = "a buffer is read-only")]
    fn shared_memory_is_never_written() {
        let mut frame = Frame::new(&mut [], 1);
        frame.push(&[0; 4]);
        frame.write::<u8>(Slot::whole(0));
    }

    #[test]
    #[should_panic(expected = "a loan lies outside its buffer")]
    fn a_loan_may_not_pass_the_end_of_its_buffer() {
        overlapping_buffers(&mut [0; 12]).read::<u8>(Slot::part(0, 5, 4));
    }

    #[test]
    #[should_panic(expected = "a loan lies outside its buffer")]
    fn a_loan_whose_end_wraps_around_is_refused() {
        overlapping_buffers(&mut [0; 12]).read::<u8>(Slot::part(0, usize::MAX, 2));
    }

    #[test]
    #[should_panic(expected = "a buffer lies outside the arena")]
    fn a_buffer_whose_end_wraps_around_is_refused() {
        Frame::new(&mut [0; 12], 1).push_part(usize::MAX, 2);
    }
}
