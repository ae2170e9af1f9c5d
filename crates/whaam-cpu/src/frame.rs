//! A kernel's access to memory during one run.
//!
//! All buffers are reached through raw pointers, because the arena lends different parts to each
//! kernel. Every loan is checked against the kernel's other loans, so a mistake in the plan is a
//! panic and never undefined behaviour.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;

/// Bytes of one buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    pub buffer: usize,
    /// The first byte and the number of bytes, or `None` for all.
    pub bytes: Option<(usize, usize)>,
}

struct Region {
    start: *mut u8,
    len: usize,
    writable: bool,
}

/// Where each buffer of a plan is, and what the current kernel has borrowed.
pub(crate) struct Frame<'m> {
    arena: Region,
    regions: Vec<Region>,
    loans: RefCell<Vec<(Range<usize>, bool)>>,
    memory: PhantomData<&'m mut [u8]>,
}

impl Region {
    fn writable(memory: &mut [u8]) -> Self {
        Self { start: memory.as_mut_ptr(), len: memory.len(), writable: true }
    }
}

impl<'m> Frame<'m> {
    /// A frame with room for this many buffers, and none yet.
    pub fn new(arena: &'m mut [u8], buffers: usize) -> Self {
        let (regions, loans) = (Vec::with_capacity(buffers), RefCell::new(Vec::with_capacity(64)));
        Self { arena: Region::writable(arena), regions, loans, memory: PhantomData }
    }

    /// Makes `memory` the next buffer, for reading only.
    pub fn push(&mut self, memory: &'m [u8]) {
        self.regions.push(Region {
            start: memory.as_ptr().cast_mut(),
            len: memory.len(),
            writable: false,
        });
    }

    /// Makes `memory` the next buffer.
    pub fn push_mut(&mut self, memory: &'m mut [u8]) {
        self.regions.push(Region::writable(memory));
    }

    /// Makes a part of the arena the next buffer.
    pub fn push_part(&mut self, offset: usize, len: usize) {
        assert!(offset + len <= self.arena.len, "a buffer lies outside the arena");
        self.regions.push(Region {
            start: self.arena.start.wrapping_add(offset),
            len,
            writable: true,
        });
    }

    /// Ends the loans of one kernel. Taking `&mut self` proves that none is still in use.
    pub fn end_loans(&mut self) {
        self.loans.get_mut().clear();
    }

    fn lend(&self, slot: Slot, mutable: bool) -> (*mut u8, usize) {
        let region = &self.regions[slot.buffer];
        let (offset, len) = slot.bytes.unwrap_or((0, region.len));
        assert!(
            offset + len <= region.len && (region.writable || !mutable),
            "a loan is not allowed"
        );
        let start = region.start.wrapping_add(offset);
        let (range, mut loans) = (start.addr()..start.addr() + len, self.loans.borrow_mut());
        let overlaps =
            |other: &Range<usize>| other.start.max(range.start) < other.end.min(range.end);
        assert!(
            !loans.iter().any(|loan| (mutable || loan.1) && overlaps(&loan.0)),
            "loans overlap"
        );
        loans.push((range, mutable));
        (start, len)
    }

    pub fn read<T: Pod>(&self, slot: Slot) -> &[T] {
        match self.lend(slot, false) {
            (_, 0) => &[],
            // SAFETY: the range is inside memory borrowed for `'m`, and no loan writes to it.
            (start, len) => bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(start, len) }),
        }
    }

    #[expect(clippy::mut_from_ref, reason = "loans are checked when they are made")]
    pub fn write<T: Pod>(&self, slot: Slot) -> &mut [T] {
        match self.lend(slot, true) {
            (_, 0) => &mut [],
            (start, len) => {
                // SAFETY: the range is inside memory borrowed mutably for `'m`, and no loan overlaps it.
                bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(start, len) })
            }
        }
    }
}
