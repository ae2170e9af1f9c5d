//! Converts stored tensors.

use whaam_ir::{DType, Result, Tensor, bail, ensure, error};

use crate::proto::TensorProto;

const _: () = assert!(cfg!(target_endian = "little"), "raw tensor data is little-endian");

/// The most axes that a tensor may have, which is also NumPy's limit.
pub(crate) const MAX_RANK: usize = 64;

const CODES: [(i32, DType); 17] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (16, DType::BF16),
    (17, DType::F8E4M3FN),
    (18, DType::F8E4M3FNUZ),
    (19, DType::F8E5M2),
    (20, DType::F8E5M2FNUZ),
];

/// The element type with this ONNX code.
pub(crate) fn dtype(code: i64) -> Result<DType> {
    match CODES.iter().find(|known| i64::from(known.0) == code) {
        Some(known) => Ok(known.1),
        None if code == 8 => bail!(Unsupported, "string tensors are not supported"),
        None if code <= 0 => bail!(Model, "the element type is not set"),
        None => bail!(Unsupported, "ONNX element type {code} is not supported"),
    }
}

/// The inverse of [`dtype`].
pub(crate) fn code(dtype: DType) -> Option<i32> {
    CODES.iter().find(|known| known.1 == dtype).map(|known| known.0)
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
    pub(crate) fn decode(&self) -> Result<Tensor> {
        let (dtype, shape) = (self.dtype()?, self.shape()?);
        if let Some(bytes) = &self.raw_data {
            return Tensor::from_bytes(dtype, &shape, bytes)
                .map_err(|e| e.with_kind(whaam_ir::ErrorKind::Model));
        }
        // Narrow types are stored in the low bits of wider integers.
        let low_bytes = |value: u64| value.to_le_bytes().into_iter().take(dtype.size());
        let bytes: Vec<u8> = match dtype {
            DType::F32 => self.float_data.iter().flat_map(|value| value.to_le_bytes()).collect(),
            DType::F64 => self.double_data.iter().flat_map(|value| value.to_le_bytes()).collect(),
            DType::I64 => self.int64_data.iter().flat_map(|value| value.to_le_bytes()).collect(),
            DType::U32 | DType::U64 => {
                self.uint64_data.iter().copied().flat_map(low_bytes).collect()
            }
            _ => self.int32_data.iter().flat_map(|&value| low_bytes(value as u64)).collect(),
        };
        Tensor::from_bytes(dtype, &shape, &bytes)
            .map_err(|e| e.with_kind(whaam_ir::ErrorKind::Model))
    }

    /// Removes the data, and leaves the name, type and shape.
    pub(crate) fn clear_data(&mut self) {
        (self.raw_data, self.data_location, self.external_data) = (None, None, Vec::new());
        (self.float_data, self.double_data) = (Vec::new(), Vec::new());
        (self.int32_data, self.int64_data, self.uint64_data) = (Vec::new(), Vec::new(), Vec::new());
    }
}
