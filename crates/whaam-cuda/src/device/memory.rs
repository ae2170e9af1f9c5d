//! Memory on the device, and pinned memory on the host.

use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys;
use whaam_ir::{Error, ErrorKind, Result, error};

use super::{Stream, call};

/// Some bytes of a [`Memory`].
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub start: u64,
    pub len: usize,
}

impl Extent {
    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.len, "a view lies within its buffer");
        Self { start: self.start + range.start as u64, len: range.len() }
    }
}

/// Addresses come back after a free, and these do not.
fn new_identity() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// An allocation on the device, which is freed once its stream has finished with it.
pub(crate) struct Memory {
    stream: Arc<Stream>,
    whole: Extent,
    identity: u64,
}

fn shortage(stream: &Stream, bytes: usize) -> Error {
    let (mut free, mut total) = (0, 0);
    // SAFETY: the call writes two sizes. If it fails, the message says 0.
    let _ = unsafe { call!(stream.gpu(), cuMemGetInfo_v2(&raw mut free, &raw mut total)) };
    let [bytes, free, total] = [bytes, free, total].map(|size| size.div_ceil(1 << 20));
    error!(
        Memory,
        "the GPU has {free} of its {total} MiB free, and {bytes} MiB more are needed. Use a smaller batch with \
         accumulation, set a memory limit below {total} MiB so that less is kept, or train adapters"
    )
}

impl Memory {
    pub fn new(stream: &Arc<Stream>, len: usize) -> Result<Self> {
        let mut start = 0;
        if len > 0 {
            // SAFETY: the call writes one address.
            unsafe { call!(stream.gpu(), cuMemAlloc_v2(&raw mut start, len)) }.map_err(
                |error| {
                    if error.kind() == ErrorKind::Memory { shortage(stream, len) } else { error }
                },
            )?;
        }
        Ok(Self {
            stream: Arc::clone(stream),
            whole: Extent { start, len },
            identity: new_identity(),
        })
    }

    /// Grows to at least `len` bytes, and may lose its contents.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if self.whole.len < len {
            // Both at once might not fit.
            *self = Self::new(&self.stream, 0)?;
            *self = Self::new(&self.stream, len)?;
        }
        Ok(())
    }

    pub fn whole(&self) -> Extent {
        self.whole
    }

    pub fn identity(&self) -> u64 {
        self.identity
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.whole.len > 0 && self.stream.finish().is_ok() {
            // SAFETY: this allocation is ours, and no work on it is left.
            let _ = unsafe { call!(self.stream.gpu(), cuMemFree_v2(self.whole.start)) };
        }
    }
}

/// Host memory that the device copies to and from in the background.
pub(crate) struct Pinned {
    stream: Arc<Stream>,
    start: *mut u8,
    len: usize,
    identity: u64,
}

// SAFETY: it owns its bytes, which belong to no thread.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(stream: &Arc<Stream>) -> Self {
        Self {
            stream: Arc::clone(stream),
            start: NonNull::dangling().as_ptr(),
            len: 0,
            identity: new_identity(),
        }
    }

    /// Grows to at least `len` bytes, and may lose its contents.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if self.len < len {
            *self = Self::new(&self.stream);
            let mut start = null_mut();
            // SAFETY: the first call gives `len` bytes, which the second initialises.
            unsafe {
                call!(self.stream.gpu(), cuMemHostAlloc(&raw mut start, len, 0)).map_err(|_| {
                    error!(
                        Memory,
                        "cannot pin {len} bytes of the host's memory; use a smaller batch"
                    )
                })?;
                start.cast::<u8>().write_bytes(0, len);
            }
            (self.start, self.len) = (start.cast(), len);
        }
        Ok(())
    }

    pub fn identity(&self) -> u64 {
        self.identity
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised, and whoever starts a copy keeps away from them meanwhile.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// Starts to copy its first bytes.
    ///
    /// # Safety
    /// Nothing may use its bytes while the copy runs.
    pub unsafe fn start_upload(&self, stream: &Stream, to: Extent) -> Result<()> {
        assert!(to.len <= self.len);
        // SAFETY: both sides have that many bytes.
        unsafe {
            call!(
                stream.gpu(),
                cuMemcpyHtoDAsync_v2(to.start, self.start.cast(), to.len, stream.raw())
            )
        }
    }

    /// Starts to fill its bytes from `offset` on.
    ///
    /// # Safety
    /// Nothing may use its bytes while the copy runs.
    pub unsafe fn start_download(
        &self,
        stream: &Stream,
        from: Extent,
        offset: usize,
    ) -> Result<()> {
        assert!(offset + from.len <= self.len);
        if from.len == 0 {
            return Ok(());
        }
        // SAFETY: both sides have that many bytes.
        unsafe {
            call!(
                stream.gpu(),
                cuMemcpyDtoHAsync_v2(
                    self.start.add(offset).cast(),
                    from.start,
                    from.len,
                    stream.raw()
                )
            )
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.len > 0 && self.stream.finish().is_ok() {
            // SAFETY: this allocation is ours, and no copy is left.
            let _ = unsafe { call!(self.stream.gpu(), cuMemFreeHost(self.start.cast())) };
        }
    }
}
