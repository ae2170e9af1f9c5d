//! The safetensors format: the length of a header, the header in JSON, and the tensors' raw bytes.
//!
//! The crate `safetensors` wants a whole file in one buffer, which would double the memory that a
//! checkpoint takes. So it handles only the header here, and the tensors stream one at a time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read, Write};
use std::ops::Range;

use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use whaam_ir::{DType, Result, Tensor, TensorType, TensorView, bail, ensure, error};

use crate::unreadable;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The size of the header's length, and also what the header is padded to a multiple of.
const LENGTH_BYTES: usize = 8;

/// The format's name for each type, and ours.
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

/// What a safetensors file holds.
pub struct Contents {
    /// The header's free-form strings.
    pub metadata: HashMap<String, String>,
    /// The tensors, by name.
    pub tensors: BTreeMap<String, Tensor>,
}

/// Writes tensors of these names and types. `fetch` is asked for the one at a position in `tensors`
/// just before it is written, so only one need be in memory.
pub fn write(
    out: &mut dyn Write,
    metadata: HashMap<String, String>,
    tensors: &[(String, TensorType)],
    mut fetch: impl FnMut(usize) -> Result<Tensor>,
) -> io::Result<()> {
    let order = storage_order(tensors);
    write_header(out, metadata, tensors, &order)?;
    for position in order {
        let tensor = fetch(position).map_err(io::Error::other)?;
        out.write_all(tensor.bytes())?;
    }
    Ok(())
}

/// The bytes of a file that holds these named tensors, and no metadata.
pub fn to_bytes(tensors: &[(String, TensorView<'_>)]) -> io::Result<Vec<u8>> {
    let types: Vec<_> = tensors.iter().map(|(name, tensor)| (name.clone(), tensor.ty())).collect();
    let order = storage_order(&types);
    let mut file = Vec::new();
    write_header(&mut file, HashMap::new(), &types, &order)?;
    file.reserve_exact(tensors.iter().map(|(_, tensor)| tensor.bytes().len()).sum());
    for position in order {
        let (_, tensor) = &tensors[position];
        file.extend_from_slice(tensor.bytes());
    }
    Ok(file)
}

/// The format allows no gaps, so the widest types come first. Then every tensor is aligned.
fn storage_order(tensors: &[(String, TensorType)]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..tensors.len());
    order.sort_by_key(|&position| {
        let (_, ty) = &tensors[position];
        Reverse(ty.dtype.size())
    });
    order
}

fn write_header(
    out: &mut dyn Write,
    metadata: HashMap<String, String>,
    tensors: &[(String, TensorType)],
    order: &[usize],
) -> io::Result<()> {
    let mut infos = Vec::new();
    let mut start = 0;
    for &position in order {
        let (name, ty) = &tensors[position];
        let Some(&(dtype, _)) = TYPES.iter().find(|(_, ours)| *ours == ty.dtype) else {
            return Err(io::Error::other(format!("safetensors cannot hold {ty}")));
        };
        let shape = ty.sizes().map_err(io::Error::other)?;
        let end = start + shape.iter().product::<usize>() * ty.dtype.size();
        infos.push((name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
        start = end;
    }

    let header = Metadata::new(Some(metadata), infos).map_err(io::Error::other)?;
    let mut json = serde_json::to_vec(&header)?;
    json.resize(json.len().next_multiple_of(LENGTH_BYTES), b' ');
    out.write_all(&(json.len() as u64).to_le_bytes())?;
    out.write_all(&json)
}

/// Reads the metadata and the tensors from a source of `size` bytes.
pub fn read(mut source: impl Read, size: u64) -> Result<Contents> {
    let header = read_header(&mut source, size)?;
    read_tensors(&mut source, &header)
}

/// Like [`read`], for the metadata alone.
pub fn read_metadata(mut source: impl Read, size: u64) -> Result<HashMap<String, String>> {
    Ok(read_header(&mut source, size)?.metadata().clone().unwrap_or_default())
}

/// Where the bytes of each tensor lie in `file`, by its name.
pub fn byte_ranges(file: &[u8]) -> Result<BTreeMap<String, Range<usize>>> {
    let header = read_header(&mut &*file, file.len() as u64)?;
    let data_start = file.len() - header.data_len();
    let mut ranges = BTreeMap::new();
    for (name, info) in header.tensors() {
        let (start, end) = info.data_offsets;
        ranges.insert(name, data_start + start..data_start + end);
    }
    Ok(ranges)
}

/// Checks the header against the `size` of the file, so that a damaged one cannot ask for more
/// memory than the file has bytes.
fn read_header(source: &mut dyn Read, size: u64) -> Result<Metadata> {
    let mut len = [0; LENGTH_BYTES];
    let has_len = source.read_exact(&mut len).is_ok();
    let len = u64::from_le_bytes(len);
    ensure!(has_len && len <= size.min(MAX_HEADER_BYTES), Data, "not a whole safetensors file");

    let mut json = vec![0; len as usize];
    source.read_exact(&mut json).map_err(unreadable)?;
    let header: Metadata = serde_json::from_slice(&json)
        .map_err(|why| error!(Data, "not a safetensors file: {why}"))?;

    let expected = (header.data_len() as u64).saturating_add(LENGTH_BYTES as u64 + len);
    ensure!(
        expected == size,
        Data,
        "it is truncated or damaged: expected {expected} bytes, found {size}"
    );
    Ok(header)
}

fn read_tensors(source: &mut dyn Read, header: &Metadata) -> Result<Contents> {
    let infos = header.tensors();
    let mut tensors = BTreeMap::new();
    // These are the names in the order in which their tensors are stored.
    for name in header.offset_keys() {
        let info = infos[&name];
        let Some(&(_, dtype)) = TYPES.iter().find(|(theirs, _)| *theirs == info.dtype) else {
            bail!(Unsupported, "'{name}' is {}, which is not supported", info.dtype);
        };
        let mut tensor = Tensor::zeros(dtype, &info.shape)?;
        source.read_exact(tensor.bytes_mut()?).map_err(unreadable)?;
        tensors.insert(name, tensor);
    }
    Ok(Contents { metadata: header.metadata().clone().unwrap_or_default(), tensors })
}
