//! Memory on the device, and pinned memory on the host.
//!
//! The GPU works in the background, so each allocation knows its stream, and waits for that to
//! finish before it is freed.

use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys;
use whaam_ir::{Error, ErrorKind, Result, bail, error};

use super::{Stream, call};

const MIB: usize = 1 << 20;

/// Some bytes within a [`Memory`].
#[derive(Clone, Copy)]
pub(crate) struct DeviceSlice {
    start: u64,
    len: usize,
}

impl DeviceSlice {
    /// The device's address of the first byte.
    pub fn start(self) -> u64 {
        self.start
    }

    pub fn len(self) -> usize {
        self.len
    }

    /// Its bytes in `range`. Panics if those reach outside it.
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "a view lies within its buffer");
        Self { start: self.start + range.start as u64, len: range.len() }
    }
}

/// A number that tells an allocation from all others. Its address cannot, since the driver hands
/// that out again after a free.
fn new_allocation_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// An allocation on the device.
pub(crate) struct Memory {
    stream: Arc<Stream>,
    whole: DeviceSlice,
    id: u64,
}

impl Memory {
    /// Allocates `len` bytes, which are not initialised.
    pub fn new(stream: &Arc<Stream>, len: usize) -> Result<Self> {
        let mut start = 0;
        // The driver refuses to allocate nothing.
        if len > 0 {
            // SAFETY: the call writes one address.
            match unsafe { call!(stream.gpu(), cuMemAlloc_v2(&raw mut start, len)) } {
                Err(error) if error.kind() == ErrorKind::Memory => {
                    return Err(out_of_memory(stream, len));
                }
                outcome => outcome?,
            }
        }
        let whole = DeviceSlice { start, len };
        Ok(Self { stream: Arc::clone(stream), whole, id: new_allocation_id() })
    }

    /// Grows to at least `len` bytes. If it has to grow, it loses its contents and gets a new id.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if self.whole.len < len {
            // The old allocation is freed first, because both at once might not fit.
            *self = Self::new(&self.stream, 0)?;
            *self = Self::new(&self.stream, len)?;
        }
        Ok(())
    }

    pub fn whole(&self) -> DeviceSlice {
        self.whole
    }

    pub fn id(&self) -> u64 {
        self.id
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.whole.len > 0 && self.stream.synchronize().is_ok() {
            // SAFETY: this allocation is ours, and no work on it is left.
            let _ = unsafe { call!(self.stream.gpu(), cuMemFree_v2(self.whole.start)) };
        }
    }
}

/// The error for a failed allocation, with the figures that help to choose a smaller batch.
fn out_of_memory(stream: &Stream, needed_bytes: usize) -> Error {
    let mut free_bytes = 0;
    let mut total_bytes = 0;
    // SAFETY: the call writes two sizes. If it fails, the message says 0.
    let _ =
        unsafe { call!(stream.gpu(), cuMemGetInfo_v2(&raw mut free_bytes, &raw mut total_bytes)) };
    let needed = needed_bytes.div_ceil(MIB);
    let free = free_bytes.div_ceil(MIB);
    let total = total_bytes.div_ceil(MIB);
    error!(
        Memory,
        "the GPU has {free} of its {total} MiB free, and {needed} MiB more are needed. Use a smaller \
         batch with accumulation, set a memory limit below {total} MiB so that less is kept, or \
         train adapters"
    )
}

/// Host memory that cannot be paged out, so the device can copy to and from it in the background.
pub(crate) struct PinnedMemory {
    stream: Arc<Stream>,
    start: *mut u8,
    len: usize,
    id: u64,
}

// SAFETY: it owns its bytes, which belong to no thread.
unsafe impl Send for PinnedMemory {}

impl PinnedMemory {
    /// An empty allocation.
    pub fn new(stream: &Arc<Stream>) -> Self {
        Self {
            stream: Arc::clone(stream),
            start: NonNull::dangling().as_ptr(),
            len: 0,
            id: new_allocation_id(),
        }
    }

    /// Grows to at least `len` bytes. If it has to grow, it loses its contents and gets a new id.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if self.len >= len {
            return Ok(());
        }
        *self = Self::new(&self.stream);
        let mut start = null_mut();
        // SAFETY: the call writes one address.
        if unsafe { call!(self.stream.gpu(), cuMemHostAlloc(&raw mut start, len, 0)) }.is_err() {
            bail!(Memory, "cannot pin {len} bytes of the host's memory; use a smaller batch");
        }
        // SAFETY: the allocation has `len` bytes. They must be initialised before a slice is made.
        unsafe { start.cast::<u8>().write_bytes(0, len) };
        self.start = start.cast();
        self.len = len;
        Ok(())
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised, and whoever starts a copy keeps away from them meanwhile.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// Starts to fill `target` from its bytes from `offset` on.
    ///
    /// # Safety
    /// Nothing may use its bytes while the copy runs.
    pub unsafe fn start_upload(
        &self,
        stream: &Stream,
        offset: usize,
        target: DeviceSlice,
    ) -> Result<()> {
        assert!(offset.checked_add(target.len).is_some_and(|end| end <= self.len));
        let source = self.start.wrapping_add(offset).cast();
        // SAFETY: both sides have that many bytes.
        unsafe {
            call!(
                stream.gpu(),
                cuMemcpyHtoDAsync_v2(target.start, source, target.len, stream.raw())
            )
        }
    }

    /// Starts to copy `source` to its bytes from `offset` on.
    ///
    /// # Safety
    /// Nothing may use its bytes while the copy runs.
    pub unsafe fn start_download(
        &self,
        stream: &Stream,
        source: DeviceSlice,
        offset: usize,
    ) -> Result<()> {
        assert!(offset.checked_add(source.len).is_some_and(|end| end <= self.len));
        if source.len == 0 {
            return Ok(());
        }
        // SAFETY: both sides have that many bytes.
        unsafe {
            let target = self.start.add(offset).cast();
            call!(
                stream.gpu(),
                cuMemcpyDtoHAsync_v2(target, source.start, source.len, stream.raw())
            )
        }
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        if self.len > 0 && self.stream.synchronize().is_ok() {
            // SAFETY: this allocation is ours, and no copy is left.
            let _ = unsafe { call!(self.stream.gpu(), cuMemFreeHost(self.start.cast())) };
        }
    }
}
