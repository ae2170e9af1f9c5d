//! Converts stored tensors.

use bytes::Bytes;
use whaam_ir::{DType, ErrorKind, Result, Tensor, bail, ensure, error};

use crate::proto::{SparseTensorProto, TensorProto};

const _: () = assert!(cfg!(target_endian = "little"), "raw tensor data is little-endian");

/// The most axes that a tensor may have, which is also NumPy's limit.
pub(crate) const MAX_RANK: usize = 64;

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
pub(crate) fn dtype(code: i64) -> Result<DType> {
    match CODES.iter().find(|known| i64::from(known.0) == code) {
        Some(known) => Ok(known.1),

        None if code <= 0 => bail!(Model, "the element type is not set"),
        None => bail!(Unsupported, "ONNX element type {code} is not supported"),
    }
}

/// The code that ONNX has for an element type.
pub fn code(dtype: DType) -> Option<i32> {
    CODES.iter().find(|known| known.1 == dtype).map(|known| known.0)
}

struct Shared(Tensor);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}

/// A file packs numbers of under 8 bits without gaps, the first in the lowest bits.
fn unpacked(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor> {
    let bits = dtype.bits() as usize;
    if bits >= 8 {
        return Tensor::from_bytes(dtype, shape, bytes);
    }
    let needed = shape.iter().fold(bits, |bits, &len| bits.saturating_mul(len)).div_ceil(8);
    ensure!(
        needed == bytes.len(),
        Model,
        "{dtype}{shape:?} needs {needed} bytes, found {}",
        bytes.len()
    );
    let mut tensor = Tensor::zeros(dtype, shape)?;
    for (codes, packed) in tensor.bytes_mut()?.chunks_mut(8).zip(bytes.chunks(bits)) {
        let word = packed.iter().rev().fold(0, |word: u64, &byte| word << 8 | u64::from(byte));
        codes
            .iter_mut()
            .enumerate()
            .for_each(|(at, code)| *code = (word >> (at * bits)) as u8 & ((1 << bits) - 1));
    }
    Ok(tensor)
}

impl SparseTensorProto {
    /// The whole tensor, zeros included.
    pub fn decode(&self) -> Result<Tensor> {
        let (values, indices) = (self.values.decode()?, self.indices.decode()?);
        let shape = TensorProto { dims: self.dims.clone(), ..Default::default() }.shape()?;
        let mut dense = Tensor::zeros(values.dtype(), &shape)?;
        // An index is either a position among all elements, or one number for each axis.
        let lens = if indices.shape().len() == 2 { shape.clone() } else { vec![dense.count()] };
        let (indices, size) = (indices.integers(), values.dtype().size());
        ensure!(
            !lens.is_empty() && indices.len() == values.count() * lens.len(),
            Model,
            "expected one index for each value"
        );
        let (mut objects, bytes) = (dense.objects().to_vec(), dense.bytes_mut()?);
        for (from, index) in indices.chunks(lens.len()).enumerate() {
            let step = |offset: usize, (&at, &len): (&i128, &usize)| {
                usize::try_from(at).ok().filter(|&at| at < len).map(|at| offset * len + at)
            };
            let to = index
                .iter()
                .zip(&lens)
                .try_fold(0, step)
                .ok_or_else(|| error!(Model, "index {index:?} is outside shape {shape:?}"))?;
            bytes[to * size..][..size].copy_from_slice(&values.bytes()[from * size..][..size]);
            objects
                .get_mut(to)
                .into_iter()
                .for_each(|object| *object = values.objects()[from].clone());
        }
        if values.dtype().is_object() {
            Tensor::from_objects(values.dtype(), &shape, objects.into())
        } else {
            Ok(dense)
        }
    }
}

impl TensorProto {
    pub(crate) fn dtype(&self) -> Result<DType> {
        dtype(self.data_type.unwrap_or_default().into())
    }

    pub(crate) fn shape(&self) -> Result<Vec<usize>> {
        ensure!(self.dims.len() <= MAX_RANK, Model, "it has more than {MAX_RANK} axes");
        let shape: Result<_, _> = self.dims.iter().map(|&len| usize::try_from(len)).collect();
        shape.map_err(|_| error!(Model, "its shape {:?} has a negative length", self.dims))
    }

    /// The tensor, whose data must be in the message itself.
    pub fn decode(&self) -> Result<Tensor> {
        self.decode_data().map_err(|error| {
            if error.kind() == ErrorKind::Input { error.with_kind(ErrorKind::Model) } else { error }
        })
    }

    fn decode_data(&self) -> Result<Tensor> {
        let (dtype, shape) = (self.dtype()?, self.shape()?);
        // Narrow types are stored in the low bits of wider integers.
        let low_bytes = |value: u64| value.to_le_bytes().into_iter().take(dtype.size());
        let bytes: Vec<u8> = match (dtype, &self.raw_data) {
            (DType::String, _) => {
                let texts = self
                    .string_data
                    .iter()
                    .map(|bytes| str::from_utf8(bytes))
                    .collect::<Result<Vec<_>, _>>();
                return Tensor::from_texts(
                    &shape,
                    texts.map_err(|_| error!(Model, "its text is not UTF-8"))?,
                );
            }
            (_, Some(bytes)) => return unpacked(dtype, &shape, bytes),
            (DType::F32 | DType::Complex64, _) => {
                self.float_data.iter().flat_map(|value| value.to_le_bytes()).collect()
            }
            (DType::F64 | DType::Complex128, _) => {
                self.double_data.iter().flat_map(|value| value.to_le_bytes()).collect()
            }
            (DType::I64, _) => {
                self.int64_data.iter().flat_map(|value| value.to_le_bytes()).collect()
            }
            _ if self.is_packed_by_popart(dtype, &shape) => {
                let narrow = self.int32_data.iter().flat_map(|value| value.to_le_bytes());
                let wide = self.uint64_data.iter().flat_map(|value| value.to_le_bytes());
                narrow
                    .chain(wide)
                    .take(shape.iter().fold(dtype.size(), |len, &own| len.saturating_mul(own)))
                    .collect()
            }
            (DType::U32 | DType::U64, _) => {
                self.uint64_data.iter().copied().flat_map(low_bytes).collect()
            }
            _ => self.int32_data.iter().flat_map(|&value| low_bytes(value as u64)).collect(),
        };
        // Only here do six-bit numbers have an integer each.
        if dtype.bits() == 6 {
            Tensor::from_bytes(dtype, &shape, &bytes)
        } else {
            unpacked(dtype, &shape, &bytes)
        }
    }

    /// PopART copies the bytes of narrow types into the list of integers, which no valid file does.
    fn is_packed_by_popart(&self, dtype: DType, shape: &[usize]) -> bool {
        let count = shape.iter().fold(1, |count: usize, &len| count.saturating_mul(len));
        let is_outside = |low: i32, high: i32| {
            self.int32_data.len() == count
                && self.int32_data.iter().any(|value| !(low..=high).contains(value))
                && self.int32_data[(count * dtype.size()).div_ceil(4)..].iter().all(|&own| own == 0)
        };
        match dtype {
            DType::F16 => count > 1 && self.int32_data.len() == count.div_ceil(2),
            DType::Bool | DType::U8 => is_outside(0, 255),
            DType::I8 => is_outside(-128, 127),
            DType::U16 => is_outside(0, 65_535),
            DType::I16 => is_outside(-32_768, 32_767),
            DType::U32 => self.uint64_data.iter().any(|&value| value > u32::MAX.into()),
            _ => false,
        }
    }

    /// A message that holds `tensor`.
    pub fn of(tensor: &Tensor) -> Self {
        let dims = tensor.shape().iter().map(|&len| len as i64).collect();
        let mut proto = Self { dims, data_type: code(tensor.dtype()), ..Self::default() };
        proto.store(tensor);
        proto
    }

    /// The inverse of [`clear_data`](Self::clear_data).
    pub(crate) fn store(&mut self, tensor: &Tensor) {
        match tensor.dtype().bits() as usize {
            _ if tensor.dtype() == DType::String => {
                self.string_data = tensor.texts().map(Into::into).collect()
            }
            8.. => self.raw_data = Some(Bytes::from_owner(Shared(tensor.clone()))),
            bits => {
                let pack = |codes: &[u8]| {
                    let word = codes.iter().rev().fold(0, |word: u64, &code| {
                        word << bits | u64::from(code) & ((1 << bits) - 1)
                    });
                    word.to_le_bytes().into_iter().take((codes.len() * bits).div_ceil(8))
                };
                self.raw_data = Some(tensor.bytes().chunks(8).flat_map(pack).collect());
            }
        }
    }

    /// Removes the data, and leaves the name, type and shape.
    pub(crate) fn clear_data(&mut self) {
        (self.raw_data, self.data_location, self.external_data) = (None, None, Vec::new());
        (self.float_data, self.double_data, self.string_data) =
            (Vec::new(), Vec::new(), Vec::new());
        (self.int32_data, self.int64_data, self.uint64_data) = (Vec::new(), Vec::new(), Vec::new());
    }
}
