//! Streams, events and graphs.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};
use whaam_ir::Result;

use super::{Extent, Function, Gpu, call};
use crate::code::THREADS;

/// An object of the driver. It may be destroyed while work that uses it still runs.
pub(crate) struct Handle<T> {
    gpu: &'static Gpu,
    raw: *mut T,
    destroy: unsafe fn(*mut T) -> CUresult,
}

// SAFETY: the driver's objects belong to no thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: the driver locks streams and events, and a graph is used only under its plan's lock.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    fn create(
        gpu: &'static Gpu,
        destroy: unsafe fn(*mut T) -> CUresult,
        create: impl FnOnce(*mut *mut T) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = null_mut();
        create(&raw mut raw).map(|()| Self { gpu, raw, destroy })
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
        let _ = self.gpu.within(|| Ok(unsafe { (self.destroy)(self.raw) }));
    }
}

pub(crate) type Stream = Handle<sys::CUstream_st>;
pub(crate) type Event = Handle<sys::CUevent_st>;
pub(crate) type Graph = Handle<sys::CUgraphExec_st>;

impl Stream {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes one handle.
        Self::create(gpu, sys::cuStreamDestroy_v2, |raw| unsafe {
            call!(gpu, cuStreamCreate(raw, flags))
        })
    }

    /// Waits for all its work.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(self.gpu, cuStreamSynchronize(self.raw)) }
    }

    /// Makes its later work wait for `event`.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(self.gpu, cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    pub fn clear(&self, extent: Extent) -> Result<()> {
        if extent.len == 0 {
            return Ok(());
        }
        // SAFETY: no memory of the host is touched.
        unsafe { call!(self.gpu, cuMemsetD8Async(extent.start, 0, extent.len, self.raw)) }
    }

    pub fn copy(&self, from: Extent, to: Extent) -> Result<()> {
        // SAFETY: no memory of the host is touched.
        unsafe { call!(self.gpu, cuMemcpyDtoDAsync_v2(to.start, from.start, to.len, self.raw)) }
    }

    /// Copies to the device after its earlier work, and waits for that.
    pub fn write(&self, to: Extent, bytes: &[u8]) -> Result<()> {
        assert_eq!(to.len, bytes.len());
        if to.len > 0 {
            // SAFETY: the bytes are borrowed until the copy has finished.
            unsafe {
                call!(
                    self.gpu,
                    cuMemcpyHtoDAsync_v2(to.start, bytes.as_ptr().cast(), to.len, self.raw)
                )?
            };
        }
        self.finish()
    }

    /// Copies to the host after its earlier work, and waits for that.
    pub fn read(&self, from: Extent, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(from.len, bytes.len());
        if from.len > 0 {
            // SAFETY: the bytes are borrowed until the copy has finished.
            unsafe {
                call!(
                    self.gpu,
                    cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from.start, from.len, self.raw)
                )?
            };
        }
        self.finish()
    }

    /// Starts a kernel. The driver takes as many of each argument's low bytes as its parameter has.
    ///
    /// # Safety
    /// There must be an argument for each parameter, and the kernel must stay within its memory.
    pub unsafe fn launch(
        &self,
        function: Function,
        [x, y]: [u32; 2],
        arguments: &mut [u64],
    ) -> Result<()> {
        let mut pointers =
            Vec::from_iter(arguments.iter_mut().map(|own| (&raw mut *own).cast::<c_void>()));
        let (threads, pointers) = (THREADS as u32, pointers.as_mut_ptr());
        // SAFETY: the driver copies the arguments before it returns.
        unsafe {
            call!(
                self.gpu,
                cuLaunchKernel(
                    function.raw(),
                    x,
                    y,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    self.raw,
                    pointers,
                    null_mut()
                )
            )
        }
    }

    /// The work that `enqueue` gives this stream, as a graph. None of it runs.
    pub fn record(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        // Other threads may allocate meanwhile.
        let (gpu, mode) = (self.gpu, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the stream is alive, and the capture ends below whatever `enqueue` returns.
        unsafe { call!(gpu, cuStreamBeginCapture_v2(self.raw, mode))? };
        let enqueued = enqueue();
        // SAFETY: the call writes one handle.
        let captured = Handle::create(gpu, sys::cuGraphDestroy, |raw| unsafe {
            call!(gpu, cuStreamEndCapture(self.raw, raw))
        });
        let captured = enqueued.and(captured)?;
        // SAFETY: the call writes one handle, which does not depend on the captured graph afterwards.
        Graph::create(gpu, sys::cuGraphExecDestroy, |raw| unsafe {
            call!(gpu, cuGraphInstantiateWithFlags(raw, captured.raw, 0))
        })
    }
}

impl Graph {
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

    /// Makes it stand for the work that `stream` has so far.
    pub fn mark(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(self.gpu, cuEventRecord(self.raw, stream.raw)) }
    }

    /// Makes each launch of the graph that `stream` is recording mark it.
    pub fn mark_in_graph(&self, stream: &Stream) -> Result<()> {
        let flags = sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
        // SAFETY: both are alive, and no graph is launched after its workspace is gone.
        unsafe { call!(self.gpu, cuEventRecordWithFlags(self.raw, stream.raw, flags)) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(self.gpu, cuEventSynchronize(self.raw)) }
    }

    /// Waits for it, and gives the time that the device took from `earlier`.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        self.wait()?;
        // SAFETY: the call writes one float.
        unsafe {
            call!(self.gpu, cuEventElapsedTime(&raw mut milliseconds, earlier.raw, self.raw))?
        };
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}
