//! The safetensors format, a tensor at a time.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read, Write};

use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use whaam_ir::{DType, Result, Tensor, TensorType, ensure, error};

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;

const TYPES: [(Dtype, DType); 13] = [
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::I64, DType::I64),
    (Dtype::I32, DType::I32),
    (Dtype::I16, DType::I16),
    (Dtype::I8, DType::I8),
    (Dtype::U64, DType::U64),
    (Dtype::U32, DType::U32),
    (Dtype::U16, DType::U16),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, DType::Bool),
];

/// Writes the tensors of these names and types. `fetch` gives the one at a position when it is due.
pub fn write(
    out: &mut dyn Write,
    metadata: HashMap<String, String>,
    tensors: &[(String, TensorType)],
    mut fetch: impl FnMut(usize) -> Result<Tensor>,
) -> io::Result<()> {
    // The widest come first, so that all are aligned.
    let mut order: Vec<_> = (0..tensors.len()).collect();
    order.sort_by_key(|&at| std::cmp::Reverse(tensors[at].1.dtype.size()));
    let (mut infos, mut end) = (Vec::new(), 0);
    for (name, ty) in order.iter().map(|&at| &tensors[at]) {
        let dtype = TYPES.iter().find(|own| own.1 == ty.dtype);
        let dtype =
            dtype.ok_or_else(|| io::Error::other(format!("safetensors cannot hold {ty}")))?.0;
        let (shape, start) = (ty.sizes().map_err(io::Error::other)?, end);
        end += shape.iter().product::<usize>() * ty.dtype.size();
        infos.push((name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let mut header =
        serde_json::to_vec(&Metadata::new(Some(metadata), infos).map_err(io::Error::other)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    order.into_iter().try_for_each(|at| out.write_all(fetch(at).map_err(io::Error::other)?.bytes()))
}

/// What a safetensors file holds.
pub struct Contents {
    /// The header's free-form strings.
    pub metadata: HashMap<String, String>,
    /// The tensors, by name.
    pub tensors: BTreeMap<String, Tensor>,
}

/// Reads the metadata and the tensors from a source of `size` bytes.
pub fn read(mut source: impl Read, size: u64) -> Result<Contents> {
    let mut len = [0; 8];
    let len = source.read_exact(&mut len).map_or(u64::MAX, |()| u64::from_le_bytes(len));
    ensure!(len <= size.min(LARGEST_HEADER), Data, "not a whole safetensors file");
    let mut header = vec![0; len as usize];
    source.read_exact(&mut header).map_err(crate::unreadable)?;
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|why| error!(Data, "not a safetensors file: {why}"))?;
    let expected = (header.data_len() as u64).saturating_add(8 + len);
    ensure!(
        expected == size,
        Data,
        "it is truncated or damaged: expected {expected} bytes, found {size}"
    );
    let (infos, mut tensors) = (header.tensors(), BTreeMap::new());
    for name in header.offset_keys() {
        let info = infos[&name];
        let dtype = TYPES.iter().find(|own| own.0 == info.dtype);
        let dtype = dtype.ok_or_else(|| {
            error!(Unsupported, "'{name}' is {}, which is not supported", info.dtype)
        })?;
        let mut tensor = Tensor::zeros(dtype.1, &info.shape)?;
        source.read_exact(tensor.bytes_mut()?).map_err(crate::unreadable)?;
        tensors.insert(name, tensor);
    }
    Ok(Contents { metadata: header.metadata().clone().unwrap_or_default(), tensors })
}
