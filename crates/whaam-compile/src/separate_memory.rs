//! What a back end adds if its memory is not the host's, so that values can stay there between plans.
//!
//! A model with branches or loops runs as several plans, one for each *stage*. Without this, all that
//! one stage gives to the next would travel to the host and back.

use whaam_ir::{DType, Result, Tensor, TensorView};

use crate::{KernelTime, State};

/// A row-major tensor in a device's memory.
pub struct DeviceTensor<Buffer> {
    /// Its elements.
    pub buffer: Buffer,
    /// Their type, which is a plain one.
    pub dtype: DType,
    /// The lengths of its axes.
    pub shape: Vec<usize>,
}

impl<Buffer> DeviceTensor<Buffer> {
    /// Its size.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// Where a feed of a stage is.
pub enum StageFeed<'a, Buffer> {
    /// On the host.
    Host(TensorView<'a>),
    /// On the device.
    Device(&'a Buffer),
    /// On the device, and the plan's next runs will get the same buffer, as a loop's body does. So it
    /// pays to prepare the plan for this very buffer.
    Invariant(&'a Buffer),
}

/// Where an output of a stage is.
pub enum StageOutput<Buffer> {
    /// On the host.
    Host(Tensor),
    /// On the device.
    Device(DeviceTensor<Buffer>),
}

/// The methods of a [`Backend`](crate::Backend) whose memory is separate from the host's.
pub trait SeparateMemory<Buffer, Plan> {
    /// Like [`run`](crate::Backend::run). `stays` says for each output whether it is left on the
    /// device, which none may be if the plan updates state.
    fn run_stage(
        &self,
        plan: &Plan,
        feeds: &[StageFeed<'_, Buffer>],
        stays: &[bool],
        state: State<'_, Buffer>,
        timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<Vec<StageOutput<Buffer>>>;

    /// Copies the first `len` bytes of `source` to those of `target` from `offset` on.
    fn copy(&self, source: &Buffer, len: usize, target: &mut Buffer, offset: usize) -> Result<()>;
}
