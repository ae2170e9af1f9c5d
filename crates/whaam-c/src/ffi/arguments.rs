//! Checks the pointers that C passes: handles, texts, arrays, and places for results.
//!
//! A handle arrives as an `Option` of a reference or of a box, which Rust lays out as a pointer.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use whaam::Result;
use whaam_ir::{ensure, error};

use super::{Status, guarded};

/// Where the caller wants a pointer to a result that it will own.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<Option<Box<T>>>>;

/// A `const char *` that is null, or ends with a zero byte and lives for `'a`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Text<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> Text<'a> {
    /// # Safety
    ///
    /// `text` must stay where it is, unchanged, for `'a`.
    pub(super) unsafe fn of(text: &CStr) -> Self {
        Self(text.as_ptr(), PhantomData)
    }

    /// The text of the argument called `name`, unless that is null.
    pub fn optional(self, name: &str) -> Result<Option<&'a str>> {
        if self.0.is_null() {
            return Ok(None);
        }
        // SAFETY: this is what the type stands for.
        let text = unsafe { CStr::from_ptr(self.0) };
        text.to_str().map(Some).map_err(|why| error!(Options, "{name} is not UTF-8: {why}"))
    }

    pub fn required(self, name: &str) -> Result<&'a str> {
        required(self.optional(name)?, name)
    }
}

pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| error!(Options, "{name} is NULL"))
}

/// The `len` elements of the argument called `name`, which may be null if there are none.
///
/// # Safety
///
/// Unless it is null, `start` must have that many elements, which stay unchanged for `'a`.
pub(crate) unsafe fn slice<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    ensure!(!start.is_null(), Options, "{name} is NULL, but its length is {len}");
    ensure!(start.is_aligned(), Options, "{name} is not aligned");
    let is_possible = len <= isize::MAX.unsigned_abs() / size_of::<T>();
    ensure!(is_possible, Options, "{name} cannot have the length {len}");
    // SAFETY: the caller guarantees the elements.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

/// Does a call whose result goes to `out`, which holds null if the call fails.
pub(crate) fn giving<T>(out: Out<'_, T>, work: impl FnOnce() -> Result<T>) -> Status {
    guarded(|| {
        let out = required(out, "the pointer for the result")?.write(None);
        *out = Some(Box::new(work()?));
        Ok(())
    })
}

/// Like [`giving`], for a result that the caller need not take.
pub(crate) fn giving_if_wanted<T>(out: Out<'_, T>, work: impl FnOnce() -> Result<T>) -> Status {
    if out.is_some() { giving(out, work) } else { guarded(|| work().map(drop)) }
}
