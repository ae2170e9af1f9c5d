//! Lets several tasks write different parts of one slice.
//!
//! The parts are often interleaved, like the tiles of a matrix, so `split_at_mut` cannot separate
//! them. Bounds are still checked; only keeping the parts apart is left to the caller.

use std::marker::PhantomData;

/// A mutable slice whose parts are handed out through a shared reference.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: a shared `Disjoint` gives access only through unsafe code, which keeps the parts apart.
// That is like sending each thread its own `&mut [T]`.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    /// Takes over `slice` for as long as this lives.
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn as_ptr(&self) -> *mut T {
        self.start
    }

    /// A pointer to element `at`. Panics unless the `len` elements from there are inside the slice.
    #[inline(always)]
    pub(crate) fn checked_ptr(&self, at: usize, len: usize) -> *mut T {
        assert!(at <= self.len && len <= self.len - at, "a kernel reaches outside its output");
        // SAFETY: `at` is inside the borrowed slice, or at its end.
        unsafe { self.start.add(at) }
    }

    /// The `len` elements from `at`. Panics if they are not all inside the slice.
    ///
    /// # Safety
    ///
    /// While the result is in use, no other part that overlaps it may be.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "that is this type's purpose")]
    pub unsafe fn part(&self, at: usize, len: usize) -> &mut [T] {
        // SAFETY: the range is inside the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.checked_ptr(at, len), len) }
    }
}

impl<T: Sync> Disjoint<'_, T> {
    /// Like [`part`](Self::part), for elements that several tasks read.
    ///
    /// # Safety
    ///
    /// While the result is in use, nothing may write to it.
    #[inline(always)]
    pub(crate) unsafe fn read(&self, at: usize, len: usize) -> &[T] {
        // SAFETY: the range is inside the borrowed slice, and nothing writes to it.
        unsafe { std::slice::from_raw_parts(self.checked_ptr(at, len), len) }
    }
}
