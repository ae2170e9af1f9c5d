//! Dense row-major tensors in host memory: constants, weights, and the inputs and outputs of a run.
//!
//! A tensor is bytes, with an element type that is known only at run time. [`Tensor`] owns its
//! bytes and [`TensorView`] borrows them. `convert.rs` reads and writes the numbers in them.

mod buffer;
mod convert;
mod dtype;
mod minifloat;
mod object;
mod types;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

pub use self::buffer::Buffer;
pub use self::dtype::{DType, Element};
pub use self::object::Object;
pub use self::types::{
    Shape, TensorType, broadcast_shapes, element_count, inverse_permutation, row_major_strides,
};
use crate::{Result, ensure, error};

/// Constants are hashed to merge equal nodes. This much of a large one tells it apart well enough.
const HASHED_BYTES: usize = 4096;
/// `Debug` shows the elements of a tensor that has at most this many.
const MAX_SHOWN_ELEMENTS: usize = 16;

/// An owned tensor. Clones share their memory until one of them is written to.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    /// The elements. For objects it has one unused byte each, so that sizes need no special case.
    data: Arc<Buffer>,
    /// The elements, if they are strings or containers.
    objects: Option<Arc<[Object]>>,
}

/// A tensor that borrows its elements.
#[derive(Clone, Debug)]
pub struct TensorView<'a> {
    dtype: DType,
    shape: Vec<usize>,
    bytes: &'a [u8],
    objects: Option<&'a Arc<[Object]>>,
}

/// Saturates, so that an absurd shape from a file fails to match or to be allocated.
fn byte_count(dtype: DType, shape: &[usize]) -> usize {
    shape.iter().fold(dtype.size(), |bytes, &len| bytes.saturating_mul(len))
}

impl<'a> TensorView<'a> {
    /// Views `elements` as a tensor of the given shape.
    pub fn new<T: Element>(elements: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// Views native-endian `bytes`, which must be aligned for `dtype`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Result<Self> {
        let needed_bytes = byte_count(dtype, shape);
        let needed = needed_bytes / dtype.size();
        let found = bytes.len() / dtype.size();
        ensure!(
            bytes.len() == needed_bytes,
            Input,
            "shape {shape:?} needs {needed} elements, found {found}"
        );
        ensure!(!dtype.is_object(), Input, "a {dtype} tensor cannot be made from bytes");

        // Complex numbers are only ever copied, so they need no alignment.
        let needs_alignment = dtype.is_plain() && !bytes.is_empty();
        let is_aligned = bytes.as_ptr().addr().is_multiple_of(dtype.size());
        ensure!(
            is_aligned || !needs_alignment,
            Input,
            "the memory of a {dtype} tensor is not aligned"
        );
        Ok(Self { dtype, shape: shape.to_vec(), bytes, objects: None })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements' bytes.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The element type and shape.
    pub fn ty(&self) -> TensorType {
        TensorType::known(self.dtype, &self.shape)
    }

    /// Copies the elements into an owned tensor.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let mut tensor = Tensor::from_bytes(self.dtype, &self.shape, self.bytes)?;
        tensor.objects = self.objects.cloned();
        Ok(tensor)
    }

    /// The elements of a tensor of strings or containers, and nothing for any other.
    pub fn objects(&self) -> &'a [Object] {
        self.objects.map_or(&[], |objects| objects)
    }
}

impl Tensor {
    /// A tensor of zeros, of empty strings or of empty containers.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let data = Arc::new(Buffer::zeroed(byte_count(dtype, shape))?);
        let mut objects = None;
        if dtype.is_object() {
            let count = data.len();
            // Failing to allocate the list would end the process, so first try a buffer of its size.
            Buffer::zeroed(count.saturating_mul(size_of::<Object>()))?;
            objects = Some(std::iter::repeat_n(Object::empty(dtype), count).collect());
        }
        Ok(Self { dtype, shape: shape.to_vec(), data, objects })
    }

    /// A tensor of strings or containers.
    pub fn from_objects(dtype: DType, shape: &[usize], objects: Arc<[Object]>) -> Result<Self> {
        let needed = byte_count(dtype, shape);
        let found = objects.len();
        ensure!(needed == found, Input, "shape {shape:?} needs {needed} elements, found {found}");
        let data = Arc::new(Buffer::zeroed(found)?);
        Ok(Self { dtype, shape: shape.to_vec(), data, objects: Some(objects) })
    }

    /// See [`TensorView::objects`].
    pub fn objects(&self) -> &[Object] {
        self.objects.as_deref().unwrap_or_default()
    }

    /// Copies native-endian `bytes`, which may be unaligned.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let needed = byte_count(dtype, shape);
        let found = bytes.len();
        ensure!(needed == found, Input, "{dtype}{shape:?} needs {needed} bytes, found {found}");
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.bytes_mut()?.copy_from_slice(bytes);
        Ok(tensor)
    }

    /// Copies `elements`.
    pub fn new<T: Element>(elements: &[T], shape: &[usize]) -> Result<Self> {
        TensorView::new(elements, shape)?.to_tensor()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type and shape.
    pub fn ty(&self) -> TensorType {
        TensorType::known(self.dtype, &self.shape)
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.data.len() / self.dtype.size()
    }

    /// The elements' bytes, starting on a cache line.
    pub fn bytes(&self) -> &[u8] {
        &self.data
    }

    /// The elements' bytes, copied first if a clone shares them.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        if Arc::strong_count(&self.data) > 1 {
            *self = self.view().to_tensor()?;
        }
        Ok(Arc::get_mut(&mut self.data).expect("no other owner is left"))
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        ensure!(T::DTYPE == self.dtype, Input, "the tensor holds {}, not {}", self.dtype, T::DTYPE);
        bytemuck::checked::try_cast_slice(self.bytes())
            .map_err(|_| error!(Input, "a bool tensor holds bytes other than 0 and 1"))
    }

    /// Borrows the tensor.
    pub fn view(&self) -> TensorView<'_> {
        TensorView {
            dtype: self.dtype,
            shape: self.shape.clone(),
            bytes: self.bytes(),
            objects: self.objects.as_ref(),
        }
    }

    /// The same bits as another type of their size.
    pub fn reinterpreted(&self, dtype: DType) -> Self {
        assert!(dtype.size() == self.dtype.size() && self.objects.is_none() && !dtype.is_object());
        Self { dtype, ..self.clone() }
    }

    /// The same elements under another shape.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let fits = byte_count(self.dtype, shape) == self.data.len();
        ensure!(fits, Input, "cannot reshape {:?} to {shape:?}", self.shape);
        Ok(Self { shape: shape.to_vec(), ..self.clone() })
    }
}

/// Tensors are equal if their bits are, so a NaN equals itself and 0 differs from -0.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        let same_bytes = Arc::ptr_eq(&self.data, &other.data) || self.bytes() == other.bytes();
        self.dtype == other.dtype
            && self.shape == other.shape
            && same_bytes
            && self.objects == other.objects
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let prefix = &self.bytes()[..self.data.len().min(HASHED_BYTES)];
        (self.dtype, &self.shape, prefix).hash(state);
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.ty())?;
        if self.count() > MAX_SHOWN_ELEMENTS {
            Ok(())
        } else if self.dtype.is_object() {
            write!(f, " {:?}", self.objects())
        } else {
            write!(f, " {:?}", self.floats())
        }
    }
}
