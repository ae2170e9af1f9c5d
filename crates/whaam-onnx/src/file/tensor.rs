//! Converts between ONNX's stored tensors and whaam's.
//!
//! A file holds a tensor's elements either as raw little-endian bytes, or in one of several lists
//! of numbers. Elements of under 8 bits are packed without gaps, where whaam gives each a byte.
//! whaam reads all of these forms, and writes raw bytes.

use std::ops::RangeInclusive;

use bytes::Bytes;
use whaam_ir::{DType, Error, ErrorKind, Result, Tensor, bail, ensure, error};

use crate::proto::{SparseTensorProto, TensorProto, text};

const _: () = assert!(cfg!(target_endian = "little"), "raw tensor data is little-endian");

/// The most axes that a tensor may have, which is also NumPy's limit.
pub(crate) const MAX_RANK: usize = 64;

/// ONNX's code for each element type, from `TensorProto.DataType`.
const CODES: [(i32, DType); 28] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (8, DType::String),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (14, DType::Complex64),
    (15, DType::Complex128),
    (16, DType::BF16),
    (17, DType::F8E4M3FN),
    (18, DType::F8E4M3FNUZ),
    (19, DType::F8E5M2),
    (20, DType::F8E5M2FNUZ),
    (21, DType::U4),
    (22, DType::I4),
    (23, DType::F4E2M1),
    (24, DType::F8E8M0),
    (25, DType::U2),
    (26, DType::I2),
    (27, DType::F6E2M3),
    (28, DType::F6E3M2),
];

/// The element type with this ONNX code.
pub fn dtype(code: i64) -> Result<DType> {
    ensure!(code > 0, Model, "the element type is not set");
    for (listed_code, dtype) in CODES {
        if i64::from(listed_code) == code {
            return Ok(dtype);
        }
    }
    bail!(Unsupported, "ONNX element type {code} is not supported")
}

/// The code that ONNX has for an element type.
pub fn code(dtype: DType) -> Option<i32> {
    let (code, _) = CODES.into_iter().find(|&(_, listed)| listed == dtype)?;
    Some(code)
}

/// The number of elements in `shape`. A damaged file may claim more than a `usize` holds.
pub(crate) fn saturating_count(shape: &[usize]) -> usize {
    shape.iter().copied().fold(1, usize::saturating_mul)
}

fn checked_shape(dims: &[i64]) -> Result<Vec<usize>> {
    ensure!(dims.len() <= MAX_RANK, Model, "it has more than {MAX_RANK} axes");
    let shape: Result<_, _> = dims.iter().map(|&len| usize::try_from(len)).collect();
    shape.map_err(|_| error!(Model, "its shape {dims:?} has a negative length"))
}

impl TensorProto {
    /// A message that holds `tensor`.
    pub fn of(tensor: &Tensor) -> Self {
        let mut proto = Self::without_data(tensor);
        proto.store(tensor);
        proto
    }

    /// A message with only the element type and the shape of `tensor`.
    pub fn without_data(tensor: &Tensor) -> Self {
        let dims = tensor.shape().iter().map(|&len| len as i64).collect();
        Self { dims, data_type: code(tensor.dtype()), ..Self::default() }
    }

    /// Its element type.
    pub fn dtype(&self) -> Result<DType> {
        dtype(self.data_type.unwrap_or_default().into())
    }

    /// The length of each axis.
    pub fn shape(&self) -> Result<Vec<usize>> {
        checked_shape(&self.dims)
    }

    /// Adds this tensor's name to `error`.
    pub(crate) fn locate(&self, error: Error) -> Error {
        error.within(format_args!("tensor '{}'", text(&self.name)))
    }

    /// The tensor, whose data must be in the message itself.
    pub fn decode(&self) -> Result<Tensor> {
        self.decode_data().map_err(|error| match error.kind() {
            // `Tensor` blames its caller for data of the wrong size, but here the file is at fault.
            ErrorKind::Input => error.with_kind(ErrorKind::Model),
            _ => error,
        })
    }

    fn decode_data(&self) -> Result<Tensor> {
        let dtype = self.dtype()?;
        let shape = self.shape()?;
        if dtype == DType::String {
            let mut texts = Vec::new();
            for bytes in &self.string_data {
                texts.push(
                    str::from_utf8(bytes).map_err(|_| error!(Model, "its text is not UTF-8"))?,
                );
            }
            return Tensor::from_texts(&shape, texts);
        }
        if let Some(bytes) = &self.raw_data {
            return unpack(dtype, &shape, bytes);
        }

        let bytes = self.listed_bytes(dtype, saturating_count(&shape));
        // In a list, six-bit numbers have an entry each. Narrower ones are packed even there.
        if dtype.bits() == 6 {
            Tensor::from_bytes(dtype, &shape, &bytes)
        } else {
            unpack(dtype, &shape, &bytes)
        }
    }

    /// The bytes of the `count` elements in the list that ONNX uses for `dtype`.
    fn listed_bytes(&self, dtype: DType, count: usize) -> Vec<u8> {
        // Narrow types are stored in the low bits of wider integers.
        let low_bytes = |value: u64| value.to_le_bytes().into_iter().take(dtype.size());
        match dtype {
            DType::F32 | DType::Complex64 => {
                self.float_data.iter().flat_map(|value| value.to_le_bytes()).collect()
            }
            DType::F64 | DType::Complex128 => {
                self.double_data.iter().flat_map(|value| value.to_le_bytes()).collect()
            }
            DType::I64 => self.int64_data.iter().flat_map(|value| value.to_le_bytes()).collect(),
            _ if self.is_packed_by_popart(dtype, count) => {
                let narrow = self.int32_data.iter().flat_map(|value| value.to_le_bytes());
                let wide = self.uint64_data.iter().flat_map(|value| value.to_le_bytes());
                narrow.chain(wide).take(count.saturating_mul(dtype.size())).collect()
            }
            DType::U32 | DType::U64 => {
                self.uint64_data.iter().copied().flat_map(low_bytes).collect()
            }
            _ => self.int32_data.iter().flat_map(|&value| low_bytes(value as u64)).collect(),
        }
    }

    /// PopART copies the bytes of a narrow type into the list of integers, several elements to an
    /// entry. That shows as too few entries, or as entries that no element could have.
    fn is_packed_by_popart(&self, dtype: DType, count: usize) -> bool {
        let entries = &*self.int32_data;
        let valid: RangeInclusive<i32> = match dtype {
            DType::F16 => return count > 1 && entries.len() == count.div_ceil(2),
            DType::U32 => return self.uint64_data.iter().any(|&value| value > u32::MAX.into()),
            DType::Bool | DType::U8 => 0..=255,
            DType::I8 => -128..=127,
            DType::U16 => 0..=65_535,
            DType::I16 => -32_768..=32_767,
            _ => return false,
        };
        if entries.len() != count {
            return false;
        }
        let unused = &entries[(count * dtype.size()).div_ceil(4)..];
        entries.iter().any(|entry| !valid.contains(entry)) && unused.iter().all(|&entry| entry == 0)
    }

    /// Puts the elements of `tensor` into a message that has no data.
    pub(crate) fn store(&mut self, tensor: &Tensor) {
        let bits = tensor.dtype().bits() as usize;
        if tensor.dtype() == DType::String {
            self.string_data = tensor.texts().map(Into::into).collect();
        } else if bits >= 8 {
            self.raw_data = Some(Bytes::from_owner(TensorBytes(tensor.clone())));
        } else {
            self.raw_data = Some(pack(tensor.bytes(), bits).into());
        }
    }

    /// Removes the data, and leaves the name, type and shape.
    pub(crate) fn clear_data(&mut self) {
        self.raw_data = None;
        self.data_location = None;
        self.external_data = Vec::new();
        self.string_data = Vec::new();
        self.float_data = Vec::new();
        self.double_data = Vec::new();
        self.int32_data = Vec::new();
        self.int64_data = Vec::new();
        self.uint64_data = Vec::new();
    }
}

/// Lets a message share a tensor's memory instead of copying it.
struct TensorBytes(Tensor);

impl AsRef<[u8]> for TensorBytes {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// The tensor whose raw data is `bytes`. Numbers of under 8 bits lie there without gaps, the first
/// in the lowest bits.
fn unpack(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor> {
    let bits = dtype.bits() as usize;
    if bits >= 8 {
        return Tensor::from_bytes(dtype, shape, bytes);
    }
    let needed = saturating_count(shape).saturating_mul(bits).div_ceil(8);
    let found = bytes.len();
    ensure!(needed == found, Model, "{dtype}{shape:?} needs {needed} bytes, found {found}");

    // Eight elements fill exactly `bits` bytes, which fit in one word.
    let mut tensor = Tensor::zeros(dtype, shape)?;
    let mask = (1 << bits) - 1;
    for (elements, packed) in tensor.bytes_mut()?.chunks_mut(8).zip(bytes.chunks(bits)) {
        let mut word = 0_u64;
        for &byte in packed.iter().rev() {
            word = word << 8 | u64::from(byte);
        }
        for (index, element) in elements.iter_mut().enumerate() {
            *element = (word >> (index * bits)) as u8 & mask;
        }
    }
    Ok(tensor)
}

/// The inverse of [`unpack`], for `elements` of under 8 `bits`.
fn pack(elements: &[u8], bits: usize) -> Vec<u8> {
    let mask = (1 << bits) - 1;
    let mut packed = Vec::with_capacity(elements.len().div_ceil(8) * bits);
    for group in elements.chunks(8) {
        let mut word = 0_u64;
        for &element in group.iter().rev() {
            word = word << bits | u64::from(element & mask);
        }
        packed.extend_from_slice(&word.to_le_bytes()[..(group.len() * bits).div_ceil(8)]);
    }
    packed
}

impl SparseTensorProto {
    /// The whole tensor, zeros included.
    pub fn decode(&self) -> Result<Tensor> {
        let values = self.values.decode()?;
        let indices = self.indices.decode()?;
        let shape = checked_shape(&self.dims)?;
        let dtype = values.dtype();
        let mut dense = Tensor::zeros(dtype, &shape)?;

        // An index is either one number for each axis, or a position among all elements.
        let lens = if indices.shape().len() == 2 { shape.clone() } else { vec![dense.count()] };
        let indices = indices.integers();
        ensure!(
            !lens.is_empty() && indices.len() == values.count() * lens.len(),
            Model,
            "expected one index for each value"
        );

        // Strings are objects and have no bytes; all other types have only bytes.
        let size = dtype.size();
        let mut objects = dense.objects().to_vec();
        let bytes = dense.bytes_mut()?;
        for (from, index) in indices.chunks(lens.len()).enumerate() {
            let Some(to) = flat_position(index, &lens) else {
                bail!(Model, "index {index:?} is outside shape {shape:?}");
            };
            bytes[to * size..][..size].copy_from_slice(&values.bytes()[from * size..][..size]);
            if let Some(object) = objects.get_mut(to) {
                *object = values.objects()[from].clone();
            }
        }
        if dtype.is_object() {
            return Tensor::from_objects(dtype, &shape, objects.into());
        }
        Ok(dense)
    }
}

/// The row-major position of `index` in `shape`, if it is inside.
fn flat_position(index: &[i128], shape: &[usize]) -> Option<usize> {
    let mut position = 0;
    for (&coordinate, &len) in index.iter().zip(shape) {
        let coordinate = usize::try_from(coordinate).ok().filter(|&coordinate| coordinate < len)?;
        position = position * len + coordinate;
    }
    Some(position)
}
