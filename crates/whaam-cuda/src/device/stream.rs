//! The driver's objects that order work on the GPU.
//!
//! A *stream* is a queue of work that runs in the background, in order. An *event* marks a point in
//! a stream, which the host or another stream can wait for. A *graph* is a recording of a stream's
//! work, which one call launches again.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use whaam_ir::Result;

use super::{DeviceSlice, Function, Gpu, call};

/// An object of the driver, which is destroyed when dropped. The driver allows that while work that
/// uses the object still runs.
pub(crate) struct Handle<T> {
    gpu: &'static Gpu,
    raw: *mut T,
    destroy: unsafe fn(*mut T) -> CUresult,
}

pub(crate) type Stream = Handle<sys::CUstream_st>;
pub(crate) type Event = Handle<sys::CUevent_st>;
pub(crate) type CudaGraph = Handle<sys::CUgraphExec_st>;

// SAFETY: the driver's objects belong to no thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: the driver locks streams and events, and a graph is used only under its plan's lock.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the object that `create` writes to its argument, and that `destroy` will free.
    fn create(
        gpu: &'static Gpu,
        destroy: unsafe fn(*mut T) -> CUresult,
        create: impl FnOnce(*mut *mut T) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = null_mut();
        create(&raw mut raw)?;
        Ok(Self { gpu, raw, destroy })
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    pub(super) fn raw(&self) -> *mut T {
        self.raw
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: the object was made by the function that goes with `destroy`.
        let _ = self.gpu.with_context(|| Ok(unsafe { (self.destroy)(self.raw) }));
    }
}

impl Stream {
    /// A stream that does not wait for the default stream, which other libraries may be using.
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes one handle.
        Self::create(gpu, sys::cuStreamDestroy_v2, |raw| unsafe {
            call!(gpu, cuStreamCreate(raw, flags))
        })
    }

    /// Waits for all its work.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(self.gpu, cuStreamSynchronize(self.raw)) }
    }

    /// Makes its later work wait for `event`. The host does not wait.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(self.gpu, cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    /// Starts to fill `target` with zeros.
    pub fn clear(&self, target: DeviceSlice) -> Result<()> {
        if target.len() == 0 {
            return Ok(());
        }
        // SAFETY: no memory of the host is touched.
        unsafe { call!(self.gpu, cuMemsetD8Async(target.start(), 0, target.len(), self.raw)) }
    }

    /// Starts a copy within the device.
    pub fn copy(&self, source: DeviceSlice, target: DeviceSlice) -> Result<()> {
        let len = target.len();
        assert_eq!(source.len(), len);
        if len == 0 {
            return Ok(());
        }
        // SAFETY: no memory of the host is touched.
        unsafe {
            call!(self.gpu, cuMemcpyDtoDAsync_v2(target.start(), source.start(), len, self.raw))
        }
    }

    /// Copies `bytes` to the device after its earlier work, and waits for that.
    pub fn write(&self, target: DeviceSlice, bytes: &[u8]) -> Result<()> {
        let len = bytes.len();
        assert_eq!(target.len(), len);
        if len > 0 {
            let source = bytes.as_ptr().cast();
            // SAFETY: the bytes stay borrowed until the copy has finished.
            unsafe {
                call!(self.gpu, cuMemcpyHtoDAsync_v2(target.start(), source, len, self.raw))?
            };
        }
        self.synchronize()
    }

    /// Fills `bytes` from the device after its earlier work, and waits for that.
    pub fn read(&self, source: DeviceSlice, bytes: &mut [u8]) -> Result<()> {
        let len = bytes.len();
        assert_eq!(source.len(), len);
        if len > 0 {
            let target = bytes.as_mut_ptr().cast();
            // SAFETY: the bytes stay borrowed until the copy has finished.
            unsafe {
                call!(self.gpu, cuMemcpyDtoHAsync_v2(target, source.start(), len, self.raw))?
            };
        }
        self.synchronize()
    }

    /// Starts a kernel on a grid of blocks. The driver takes as many of each argument's low bytes as
    /// its parameter has.
    ///
    /// # Safety
    /// There must be an argument for each parameter, and the kernel must stay within its memory.
    pub unsafe fn launch(
        &self,
        function: Function,
        [blocks_x, blocks_y]: [u32; 2],
        threads_per_block: usize,
        arguments: &mut [u64],
    ) -> Result<()> {
        let mut argument_pointers: Vec<*mut c_void> =
            arguments.iter_mut().map(|argument| std::ptr::from_mut(argument).cast()).collect();
        let dynamic_shared_bytes = 0;
        let extra_options = null_mut();
        // SAFETY: the driver copies the arguments before it returns.
        unsafe {
            call!(
                self.gpu,
                cuLaunchKernel(
                    function.raw(),
                    blocks_x,
                    blocks_y,
                    1,
                    threads_per_block as u32,
                    1,
                    1,
                    dynamic_shared_bytes,
                    self.raw,
                    argument_pointers.as_mut_ptr(),
                    extra_options,
                )
            )
        }
    }

    /// Records the work that `enqueue` gives this stream as a graph. None of it runs.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
        let gpu = self.gpu;
        // A stricter mode would forbid other threads to allocate meanwhile.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is alive, and the capture ends below whatever `enqueue` returns.
        unsafe { call!(gpu, cuStreamBeginCapture_v2(self.raw, mode))? };
        let enqueued = enqueue();
        // SAFETY: the call writes one handle.
        let captured = Handle::create(gpu, sys::cuGraphDestroy, |raw| unsafe {
            call!(gpu, cuStreamEndCapture(self.raw, raw))
        });
        // If both failed, the first error is the cause.
        enqueued?;
        let captured = captured?;

        // SAFETY: the call writes one handle, which does not depend on the captured graph afterwards.
        CudaGraph::create(gpu, sys::cuGraphExecDestroy, |raw| unsafe {
            call!(gpu, cuGraphInstantiateWithFlags(raw, captured.raw, 0))
        })
    }
}

impl CudaGraph {
    /// Adds the recorded work to `stream`.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: whoever recorded work on the host's memory vouched for each launch.
        unsafe { call!(self.gpu, cuGraphLaunch(self.raw, stream.raw)) }
    }
}

impl Event {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        // SAFETY: the call writes one handle.
        Self::create(gpu, sys::cuEventDestroy_v2, |raw| unsafe {
            call!(gpu, cuEventCreate(raw, 0))
        })
    }

    /// Makes it stand for the work that `stream` has been given so far.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(self.gpu, cuEventRecord(self.raw, stream.raw)) }
    }

    /// Makes each launch of the graph that `stream` is capturing record it at this point.
    pub fn record_in_graph(&self, stream: &Stream) -> Result<()> {
        // Without this flag, the event would only order work within the graph.
        let flags = sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
        // SAFETY: both are alive, and no graph is launched after its workspace is gone.
        unsafe { call!(self.gpu, cuEventRecordWithFlags(self.raw, stream.raw, flags)) }
    }

    /// Waits until the device has reached it.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(self.gpu, cuEventSynchronize(self.raw)) }
    }

    /// Waits for it, and returns the time that the device took to get here from `earlier`.
    pub fn elapsed_since(&self, earlier: &Self) -> Result<Duration> {
        self.synchronize()?;
        let mut milliseconds = 0.0;
        // SAFETY: the call writes one float.
        unsafe {
            call!(self.gpu, cuEventElapsedTime(&raw mut milliseconds, earlier.raw, self.raw))?
        };
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}
