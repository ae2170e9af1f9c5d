//! Dense row-major tensors in host memory.

pub(crate) mod buffer;
pub(crate) mod dtype;
mod minifloat;
pub(crate) mod object;
pub(crate) mod types;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use half::{bf16, f16};

use crate::tensor::minifloat::Minifloat;
use crate::{Buffer, DType, Element, Object, Result, TensorType, ensure, error};

/// An owned tensor. Clones share their memory until one of them is written to.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    /// For objects it holds one unused byte each.
    data: Arc<Buffer>,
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

/// How many elements apart the neighbours along each axis of a row-major tensor are.
pub fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1_usize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}

fn byte_count(dtype: DType, shape: &[usize]) -> usize {
    shape.iter().fold(dtype.size(), |bytes, &len| bytes.saturating_mul(len))
}

/// Runs `$body` with `$T` as the Rust type of an integer `$dtype`, or else `$otherwise`.
macro_rules! with_integer_type {
    ($dtype:expr, $T:ident => $body:expr, $otherwise:expr) => {
        with_integer_type!(@ $dtype, $T, $body, $otherwise,
            U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64)
    };
    (@ $dtype:expr, $T:ident, $body:expr, $otherwise:expr, $($variant:ident $rust:ty),+) => {
        match $dtype {
            $(DType::$variant => {
                type $T = $rust;
                $body
            })+
            _ => $otherwise,
        }
    };
}

impl<'a> TensorView<'a> {
    /// Views `elements` as a tensor of the given shape.
    pub fn new<T: Element>(elements: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// Views native-endian `bytes`, which must be aligned for `dtype`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Result<Self> {
        let (needed, found) = (byte_count(dtype, shape) / dtype.size(), bytes.len() / dtype.size());
        ensure!(
            bytes.len() == byte_count(dtype, shape),
            Input,
            "shape {shape:?} needs {needed} elements, found {found}"
        );
        ensure!(!dtype.is_object(), Input, "a {dtype} tensor cannot be made from bytes");
        ensure!(
            bytes.is_empty()
                || !dtype.is_plain()
                || bytes.as_ptr().addr().is_multiple_of(dtype.size()),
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
        Ok(Tensor {
            objects: self.objects.cloned(),
            ..Tensor::from_bytes(self.dtype, &self.shape, self.bytes)?
        })
    }

    /// The elements of a tensor of strings or containers, and nothing for any other.
    pub fn objects(&self) -> &'a [Object] {
        self.objects.map_or(&[], |objects| objects)
    }

    fn each<T: bytemuck::Pod>(&self) -> impl Iterator<Item = T> {
        self.bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// Every element as an `f64`, which holds any float exactly.
    pub fn floats(&self) -> Vec<f64> {
        if let Some(format) = Minifloat::of(self.dtype) {
            return self.each().map(|code| format.decode(code)).collect();
        }
        match self.dtype {
            DType::F16 => self.each().map(f16::to_f64).collect(),
            DType::BF16 => self.each().map(bf16::to_f64).collect(),
            DType::F32 => self.each::<f32>().map(f64::from).collect(),
            DType::F64 => self.each().collect(),
            _ => self.integers().into_iter().map(|x| x as f64).collect(),
        }
    }

    /// Every element as an `i128`, which holds any integer exactly. Floats are truncated, and what is
    /// no real number gives nothing.
    pub fn integers(&self) -> Vec<i128> {
        with_integer_type!(self.dtype, T => self.each::<T>().map(i128::from).collect(), {
            match self.dtype {
                DType::Bool => self.bytes.iter().map(|&byte| i128::from(byte != 0)).collect(),
                dtype if dtype.is_integer() => self.each::<u8>().map(|code| wrapped(dtype, code.into())).collect(),
                dtype if dtype.is_float() => self.floats().into_iter().map(|x| x as i128).collect(),
                _ => Vec::new(),
            }
        })
    }

    /// Converts each element as ONNX's Cast does.
    pub fn cast(&self, dtype: DType) -> Result<Tensor> {
        if dtype == self.dtype {
            self.to_tensor()
        } else if self.dtype == DType::String || dtype == DType::String {
            crate::tensor::object::cast_text(self, dtype)
        } else if self.dtype.is_float() {
            Tensor::from_floats(dtype, &self.shape, self.floats())
        } else {
            Tensor::from_integers(dtype, &self.shape, self.integers())
        }
    }
}

impl Tensor {
    /// A tensor of zeros, of empty strings or of empty containers.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let data = Arc::new(Buffer::zeroed(byte_count(dtype, shape))?);
        let objects = dtype.is_object().then(|| {
            // Asked for in a way that may fail, as the list itself cannot.
            Buffer::zeroed(data.len().saturating_mul(size_of::<Object>()))?;
            Ok(std::iter::repeat_n(Object::empty(dtype), data.len()).collect())
        });
        Ok(Self { dtype, shape: shape.to_vec(), objects: objects.transpose()?, data })
    }

    /// A tensor of strings or containers.
    pub fn from_objects(dtype: DType, shape: &[usize], objects: Arc<[Object]>) -> Result<Self> {
        let (needed, found) = (byte_count(dtype, shape), objects.len());
        ensure!(needed == found, Input, "shape {shape:?} needs {needed} elements, found {found}");
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            data: Buffer::zeroed(found)?.into(),
            objects: Some(objects),
        })
    }

    /// See [`TensorView::objects`].
    pub fn objects(&self) -> &[Object] {
        self.objects.as_deref().unwrap_or_default()
    }

    /// Copies native-endian `bytes`, which may be unaligned.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let (needed, found) = (byte_count(dtype, shape), bytes.len());
        ensure!(needed == found, Input, "{dtype}{shape:?} needs {needed} bytes, found {found}");
        let mut tensor = Self::zeros(dtype, shape)?;
        tensor.bytes_mut()?.copy_from_slice(bytes);
        Ok(tensor)
    }

    /// Copies `elements`.
    pub fn new<T: Element>(elements: &[T], shape: &[usize]) -> Result<Self> {
        TensorView::new(elements, shape)?.to_tensor()
    }

    /// Rounds or truncates each value to `dtype`.
    pub fn from_floats(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = f64>,
    ) -> Result<Self> {
        let values = values.into_iter();
        if let Some(format) = Minifloat::of(dtype) {
            return Ok(Self { dtype, ..Self::collect(shape, values.map(|x| format.encode(x)))? });
        }
        match dtype {
            DType::Bool => Self::collect(shape, values.map(|x| x != 0.0)),
            DType::F16 => Self::collect(shape, values.map(|x| f16::from_f32(rounded_to_odd(x)))),
            DType::BF16 => Self::collect(shape, values.map(|x| bf16::from_f32(rounded_to_odd(x)))),
            DType::F32 => Self::collect(shape, values.map(|x| x as f32)),
            DType::F64 => Self::collect(shape, values),
            // ONNX leaves these casts open. Like the back ends, they saturate at 64 bits and then wrap.
            DType::U64 => Self::collect(
                shape,
                values.map(|x| if x < 0.0 { x as i64 as u64 } else { x as u64 }),
            ),
            _ => Self::from_wrapped(dtype, shape, values.map(|x| (x as i64).into())),
        }
    }

    /// Wraps or rounds each value to `dtype`.
    pub fn from_integers(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = i128>,
    ) -> Result<Self> {
        match dtype.is_integer() {
            true => Self::from_wrapped(dtype, shape, values.into_iter()),
            false => Self::from_floats(dtype, shape, values.into_iter().map(|x| x as f64)),
        }
    }

    fn from_wrapped(
        dtype: DType,
        shape: &[usize],
        values: impl Iterator<Item = i128>,
    ) -> Result<Self> {
        with_integer_type!(dtype, T => Self::collect(shape, values.map(|x| x as T)), {
            ensure!(dtype.is_integer(), Model, "expected real numbers, found {dtype}");
            let codes = values.map(|x| x as u8 & ((1 << dtype.bits()) - 1));
            Ok(Self { dtype, ..Self::collect(shape, codes)? })
        })
    }

    fn collect<T: Element>(shape: &[usize], mut values: impl Iterator<Item = T>) -> Result<Self> {
        let mut tensor = Self::zeros(T::DTYPE, shape)?;
        for slot in tensor.bytes_mut()?.chunks_exact_mut(size_of::<T>()) {
            let value =
                values.next().ok_or_else(|| error!(Input, "too few values for {shape:?}"))?;
            slot.copy_from_slice(bytemuck::bytes_of(&value));
        }
        ensure!(values.next().is_none(), Input, "too many values for {shape:?}");
        Ok(tensor)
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

    /// See [`TensorView::floats`].
    pub fn floats(&self) -> Vec<f64> {
        self.view().floats()
    }

    /// See [`TensorView::integers`].
    pub fn integers(&self) -> Vec<i128> {
        self.view().integers()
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

/// Constants are hashed to merge equal nodes; a prefix tells large ones apart well enough.
const HASHED_BYTES: usize = 4096;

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
        match self.count() {
            ..=16 if self.dtype.is_object() => write!(f, " {:?}", self.objects()),
            ..=16 => write!(f, " {:?}", self.floats()),
            _ => Ok(()),
        }
    }
}

/// `x` in single precision, with the last bit set if any was lost, so that rounding it further gives
/// the nearest value. The crate `half` drops low bits of a double, and then sees ties that are none.
fn rounded_to_odd(x: f64) -> f32 {
    let nearest = x as f32;
    if f64::from(nearest) == x || !nearest.is_finite() {
        return nearest;
    }
    let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > x.abs());
    f32::from_bits(truncated | 1)
}

/// The value of `dtype` that has the low bits of `x`.
fn wrapped(dtype: DType, x: i128) -> i128 {
    let (low, high) = dtype.integer_range();
    ((x - low) & (high - low)) + low
}
