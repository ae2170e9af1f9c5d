//! Collects the layers of a loop's scan output, wherever its body leaves them.

use std::sync::Arc;

use whaam_compile::{Backend, DeviceTensor, Layout};
use whaam_ir::{DType, Object, Result, Tensor, TensorType, ensure, error};

use super::run::Device;
use super::values::Value;

/// The layers that a stack on the device first has room for, if their number is not known.
const FIRST_CAPACITY: usize = 16;

/// The layers of a scan output so far. They are kept where the first one was.
pub(super) enum Stack<Buffer> {
    Empty,
    Host(HostStack),
    Device(DeviceStack<Buffer>),
}

impl<Buffer: Clone> Stack<Buffer> {
    /// Adds a layer. `layer_count` is how many there will be, if that is known.
    pub fn push<B: Backend<Buffer = Buffer>>(
        &mut self,
        device: &Device<'_, B>,
        layer: &Value<'_, Buffer>,
        layer_count: Option<usize>,
    ) -> Result<()> {
        match self {
            Self::Empty if layer.is_on_device() => {
                let first = device.to_device(layer)?;
                let capacity = layer_count.unwrap_or(FIRST_CAPACITY);
                let room = allocate(device.backend, first.dtype, capacity, &first.shape)?;
                *self = Self::Device(DeviceStack { room, len: 0 });
                self.push(device, layer, layer_count)
            }
            Self::Empty => {
                *self = Self::Host(HostStack::default());
                self.push(device, layer, layer_count)
            }
            Self::Host(stack) => stack.push(&device.to_tensor(layer)?),
            Self::Device(stack) => stack.push(device.backend, &*device.to_device(layer)?),
        }
    }

    /// Fails if the layers do not add up to the shape of `ty`.
    pub fn finish<'v, B: Backend<Buffer = Buffer>>(
        self,
        backend: &B,
        ty: &TensorType,
    ) -> Result<Value<'v, Buffer>> {
        match self {
            Self::Empty => HostStack::default().into_tensor(ty).map(Value::Tensor),
            Self::Host(stack) => stack.into_tensor(ty).map(Value::Tensor),
            Self::Device(mut stack) => {
                stack.resize(backend, stack.len)?;
                let shape = &stack.room.shape;
                ensure!(
                    *shape == ty.sizes()?,
                    Input,
                    "a loop should give {ty}, but gave {shape:?}"
                );
                Ok(Value::Device(Arc::new(stack.room)))
            }
        }
    }
}

/// Numbers go to `bytes`, and strings and containers to `objects`.
#[derive(Default)]
pub(super) struct HostStack {
    bytes: Vec<u8>,
    objects: Vec<Object>,
}

impl HostStack {
    fn push(&mut self, layer: &Tensor) -> Result<()> {
        // A loop that never ends must give an error, and not abort the process.
        let out_of_memory = |_| error!(Memory, "there is no memory left for the results of a loop");
        self.bytes.try_reserve(layer.bytes().len()).map_err(out_of_memory)?;
        self.objects.try_reserve(layer.objects().len()).map_err(out_of_memory)?;

        self.bytes.extend_from_slice(layer.bytes());
        self.objects.extend_from_slice(layer.objects());
        Ok(())
    }

    fn into_tensor(self, ty: &TensorType) -> Result<Tensor> {
        let shape = ty.sizes()?;
        if ty.dtype.is_object() {
            Tensor::from_objects(ty.dtype, &shape, self.objects.into())
        } else {
            Tensor::from_bytes(ty.dtype, &shape, &self.bytes)
        }
    }
}

pub(super) struct DeviceStack<Buffer> {
    /// Its first axis is the capacity.
    room: DeviceTensor<Buffer>,
    /// The layers in use.
    len: usize,
}

impl<Buffer> DeviceStack<Buffer> {
    fn push<B: Backend<Buffer = Buffer>>(
        &mut self,
        backend: &B,
        layer: &DeviceTensor<Buffer>,
    ) -> Result<()> {
        let expected = &self.room.shape[1..];
        ensure!(
            layer.shape == expected,
            Input,
            "a loop gave the shape {expected:?} in one iteration and {:?} in another",
            layer.shape
        );
        if self.len == self.room.shape[0] {
            self.resize(backend, 2 * self.len)?;
        }
        let bytes = layer.bytes();
        copy(backend, &layer.buffer, bytes, &mut self.room.buffer, self.len * bytes)?;
        self.len += 1;
        Ok(())
    }

    /// Moves the layers to a tensor with room for `capacity`, unless they are in one.
    fn resize<B: Backend<Buffer = Buffer>>(&mut self, backend: &B, capacity: usize) -> Result<()> {
        let old_capacity = self.room.shape[0];
        if capacity != old_capacity {
            let mut room = allocate(backend, self.room.dtype, capacity, &self.room.shape[1..])?;
            let bytes_in_use = self.room.bytes() / old_capacity * self.len;
            copy(backend, &self.room.buffer, bytes_in_use, &mut room.buffer, 0)?;
            self.room = room;
        }
        Ok(())
    }
}

fn allocate<B: Backend>(
    backend: &B,
    dtype: DType,
    capacity: usize,
    layer_shape: &[usize],
) -> Result<DeviceTensor<B::Buffer>> {
    let shape = [&[capacity], layer_shape].concat();
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &len| bytes.checked_mul(len));
    ensure!(bytes.is_some(), Memory, "the results of a loop are too large for any memory");
    let buffer = backend.zeros(dtype, &shape, &Layout::row_major(shape.len()))?;
    Ok(DeviceTensor { buffer, dtype, shape })
}

fn copy<B: Backend>(
    backend: &B,
    source: &B::Buffer,
    len: usize,
    target: &mut B::Buffer,
    offset: usize,
) -> Result<()> {
    let memory = backend.separate_memory().expect("only such a back end leaves values on a device");
    memory.copy(source, len, target, offset)
}
