//! A mutable slice that several tasks write different parts of.

use std::marker::PhantomData;

/// A mutable slice whose parts are handed out through a shared reference.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: a shared `Disjoint` only gives access through `part`, whose callers keep parts apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    /// Takes over `slice` for as long as this lives.
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn start(&self) -> *mut T {
        self.start
    }

    /// Like [`part`](Self::part), for elements that several tasks read.
    ///
    /// # Safety
    ///
    /// While the result is in use, nothing may write to it.
    #[inline(always)]
    pub(crate) unsafe fn read(&self, at: usize, len: usize) -> &[T] {
        assert!(at <= self.len && len <= self.len - at, "a kernel reaches outside its output");
        // SAFETY: the range is inside the borrowed slice, and nothing writes to it.
        unsafe { std::slice::from_raw_parts(self.start.add(at), len) }
    }

    /// The `len` elements from `at`. Panics if they are not all inside the slice.
    ///
    /// # Safety
    ///
    /// While the result is in use, no other part that overlaps it may be.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "that is this type's purpose")]
    pub unsafe fn part(&self, at: usize, len: usize) -> &mut [T] {
        assert!(at <= self.len && len <= self.len - at, "a kernel reaches outside its output");
        // SAFETY: the range is inside the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(at), len) }
    }
}
