//! The values that pass between stages, and their moves between the host and the device.
//!
//! A value stays where it was made until a reader needs it elsewhere. On the CPU all are host tensors.

use std::sync::Arc;

use whaam_compile::{Backend, DeviceTensor, Layout, StageOutput};
use whaam_ir::{Result, Tensor, TensorView};

use super::run::Device;

/// A smaller capture of a loop costs less to copy in each iteration than to prepare a plan for.
const MIN_INVARIANT_BYTES: usize = 64 << 10;

/// A value between stages. A clone shares its memory.
#[derive(Clone)]
pub(super) enum Value<'a, Buffer> {
    Tensor(Tensor),
    Feed(&'a TensorView<'a>),
    State {
        slot: usize,
    },
    Device(Arc<DeviceTensor<Buffer>>),
    /// A tensor on the device that a loop's body reads in each iteration.
    Invariant(Arc<DeviceTensor<Buffer>>),
}

impl<Buffer> Value<'_, Buffer> {
    /// Its size. State is counted elsewhere.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Tensor(tensor) => tensor.bytes().len(),
            Self::Feed(feed) => feed.bytes().len(),
            Self::State { .. } => 0,
            Self::Device(tensor) | Self::Invariant(tensor) => tensor.bytes(),
        }
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self, Self::Device(_) | Self::Invariant(_))
    }
}

impl<Buffer> From<StageOutput<Buffer>> for Value<'_, Buffer> {
    fn from(output: StageOutput<Buffer>) -> Self {
        match output {
            StageOutput::Host(tensor) => Self::Tensor(tensor),
            StageOutput::Device(tensor) => Self::Device(Arc::new(tensor)),
        }
    }
}

impl<B: Backend> Device<'_, B> {
    /// The value as a tensor on the host.
    pub(super) fn to_tensor(&self, value: &Value<'_, B::Buffer>) -> Result<Tensor> {
        match value {
            Value::Tensor(tensor) => Ok(tensor.clone()),
            Value::Feed(feed) => feed.to_tensor(),
            &Value::State { slot } => {
                self.backend.download(&self.state.buffers()[slot], &self.layouts[slot])
            }
            Value::Device(tensor) | Value::Invariant(tensor) => {
                self.backend.download(&tensor.buffer, &Layout::row_major(tensor.shape.len()))
            }
        }
    }

    /// The value, which must have a plain type, as a tensor on the device.
    pub(super) fn to_device(
        &self,
        value: &Value<'_, B::Buffer>,
    ) -> Result<Arc<DeviceTensor<B::Buffer>>> {
        if let Value::Device(tensor) | Value::Invariant(tensor) = value {
            return Ok(Arc::clone(tensor));
        }
        let tensor = self.to_tensor(value)?;
        let dtype = tensor.dtype();
        let shape = tensor.shape().to_vec();
        let buffer = self.backend.upload(tensor, &Layout::row_major(shape.len()))?;
        Ok(Arc::new(DeviceTensor { buffer, dtype, shape }))
    }

    /// The value in a form that a segment can take as a feed, which state is not.
    pub(super) fn as_feed<'v>(&self, value: Value<'v, B::Buffer>) -> Result<Value<'v, B::Buffer>> {
        match value {
            Value::State { .. } => Ok(Value::Tensor(self.to_tensor(&value)?)),
            other => Ok(other),
        }
    }

    /// Prepares a value that only segments read for being read in each iteration of a loop.
    pub(super) fn as_invariant<'v>(
        &self,
        value: Value<'v, B::Buffer>,
    ) -> Result<Value<'v, B::Buffer>> {
        if self.backend.separate_memory().is_none() || value.bytes() < MIN_INVARIANT_BYTES {
            return Ok(value);
        }
        Ok(Value::Invariant(self.to_device(&value)?))
    }
}
