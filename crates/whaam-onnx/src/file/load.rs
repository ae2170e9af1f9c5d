//! Reads an ONNX file into a [`Document`].
//!
//! Every tensor gets its own copy of its data, including data from external files, so the file may be
//! overwritten by the trained model. The file's bytes are freed from the end as the weights are copied
//! out, so that a model is never in memory twice.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use buffa::{DecodeError, DecodeOptions};
use bytes::Bytes;
use whaam_ir::{Error, Result, Tensor, ensure, error};

use crate::Document;
use crate::file::external::ExternalData;
use crate::proto::{GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, text};

/// Some allocators copy a buffer that shrinks, so the file's does that only this often.
const MOST_SHRINKS: usize = 16;

/// How files that people mistake for a model begin, and what to tell them.
const OTHER_FORMATS: [(&[u8], &str); 6] = [
    (b"\x1f\x8b", "it is gzip-compressed; unpack it first"),
    (b"PK\x03\x04", "it is a zip archive, perhaps a PyTorch checkpoint; export the model to ONNX"),
    (b"version https://git-lfs", "it is a Git LFS pointer; fetch the model with 'git lfs pull'"),
    (b"<", "it is an HTML or XML page, perhaps saved by a failed download"),
    (b"\x80", "it is a Python pickle, perhaps a PyTorch checkpoint; export the model to ONNX"),
    (b"\x89HDF", "it is an HDF5 file, perhaps from Keras; export the model to ONNX"),
];

impl Document {
    /// Reads a model and its external data.
    pub fn open(path: &Path) -> Result<Self> {
        let document = match std::fs::read(path) {
            Ok(bytes) => parse(bytes.into(), Some(path)),
            Err(why) => Err(error!(Io, "cannot read it: {why}")),
        };
        document.map_err(|error| error.within(path.display()))
    }

    /// Reads a model that has no external data.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(bytes.len())
            .map_err(|_| error!(Memory, "cannot allocate {} bytes for the model", bytes.len()))?;
        copy.extend_from_slice(bytes);
        parse(copy.into(), None)
    }
}

/// `path` is where `bytes` came from, and so where external data is looked for.
fn parse(bytes: Bytes, path: Option<&Path>) -> Result<Document> {
    let mut model = decode(&bytes).map_err(|why| not_a_model(&bytes, Some(why)))?;
    let graph = model.graph.as_option_mut().ok_or_else(|| not_a_model(&bytes, None))?;

    let mut names = HashSet::new();
    for tensor in &graph.initializer {
        let name = text(&tensor.name);
        ensure!(names.insert(name), Model, "two initializers are called '{name}'");
    }

    for sparse in &mut graph.sparse_initializer {
        embed_sparse(sparse, path)?;
    }
    embed_attributes(&mut graph.node, path)?;
    for function in &mut model.functions {
        embed_attributes(&mut function.node, path)?;
    }
    let weights = take_weights(&mut model.graph.get_or_insert_default().initializer, bytes, path)?;
    Ok(Document {
        model: Arc::new(model),
        weights,
        added_metadata: BTreeMap::new(),
        losses: Vec::new(),
        rewrites: BTreeMap::new(),
    })
}

fn decode(bytes: &Bytes) -> Result<ModelProto, DecodeError> {
    // The decoder's fixed limits are too low for real graphs, which have very many nodes, each many
    // times larger in memory than in the file. These grow with the file.
    let memory_limit = bytes.len().saturating_mul(256).saturating_add(1 << 20);
    let options = DecodeOptions::new()
        .with_element_memory_limit(memory_limit)
        .with_unknown_field_limit(bytes.len());
    options.decode(&mut bytes.clone())
}

/// The error for `bytes` that do not decode or, without a `cause`, that decode to no graph.
fn not_a_model(bytes: &[u8], cause: Option<DecodeError>) -> Error {
    if bytes.is_empty() {
        return error!(Model, "not an ONNX model: it is empty");
    }
    for (start, advice) in OTHER_FORMATS {
        if bytes.trim_ascii_start().starts_with(start) {
            return error!(Model, "not an ONNX model: {advice}");
        }
    }
    match cause {
        Some(DecodeError::UnexpectedEof) => {
            error!(
                Model,
                "the model is truncated, or no ONNX model: it ends in the middle of a field"
            )
        }
        Some(cause) => error!(Model, "not an ONNX model: {cause}"),
        None => error!(Model, "not an ONNX model: it has no graph"),
    }
}

/// Moves the data out of the main graph's `initializers`, whose raw data are the last slices of `file`.
fn take_weights(
    initializers: &mut [TensorProto],
    mut file: Bytes,
    path: Option<&Path>,
) -> Result<Vec<Option<Tensor>>> {
    // Only a buffer of which no slice is held can shrink, so the slices become positions in it.
    let mut spans = Vec::new();
    for tensor in initializers.iter_mut() {
        let in_file = tensor.raw_data.take_if(|data| file.as_ptr_range().contains(&data.as_ptr()));
        spans.push(in_file.map(|data| {
            let start = data.as_ptr().addr() - file.as_ptr().addr();
            start..start + data.len()
        }));
    }

    let least_freed = (file.len() / MOST_SHRINKS).max(1);
    let mut weights = Vec::new();
    for (tensor, span) in initializers.iter_mut().zip(spans).rev() {
        if let Some(span) = &span {
            tensor.raw_data = Some(file.slice(span.clone()));
        }
        weights.push(take_weight(tensor, path)?);
        if let Some(span) = span.filter(|span| file.len() - span.start >= least_freed) {
            let mut rest = Vec::from(file);
            rest.truncate(span.start);
            rest.shrink_to_fit();
            file = rest.into();
        }
    }
    weights.reverse();
    Ok(weights)
}

/// Moves the data out of an initializer of the main graph. One of an unknown element type keeps
/// its data, so that the model can still be inspected and saved.
fn take_weight(tensor: &mut TensorProto, path: Option<&Path>) -> Result<Option<Tensor>> {
    if tensor.dtype().is_err() {
        embed(tensor, path)?;
        return Ok(None);
    }
    let weight = read_weight(tensor, path).map_err(|error| tensor.locate(error))?;
    tensor.clear_data();
    Ok(Some(weight))
}

fn read_weight(tensor: &TensorProto, path: Option<&Path>) -> Result<Tensor> {
    match ExternalData::open(tensor, path)? {
        Some(external) => external.into_tensor(tensor),
        None => tensor.decode(),
    }
}

/// Gives `tensor` its own copy of its data.
fn embed(tensor: &mut TensorProto, path: Option<&Path>) -> Result<()> {
    let external = ExternalData::open(tensor, path).map_err(|error| tensor.locate(error))?;
    if let Some(external) = external {
        let bytes = external.into_bytes().map_err(|error| tensor.locate(error))?;
        tensor.clear_data();
        tensor.raw_data = Some(bytes.into());
    } else {
        // Until now it is a slice of the file, and would keep all of that in memory.
        tensor.raw_data = tensor.raw_data.as_deref().map(Bytes::copy_from_slice);
    }
    Ok(())
}

fn embed_sparse(sparse: &mut SparseTensorProto, path: Option<&Path>) -> Result<()> {
    for part in [&mut sparse.values, &mut sparse.indices] {
        if let Some(tensor) = part.as_option_mut() {
            embed(tensor, path)?;
        }
    }
    Ok(())
}

fn embed_attributes(nodes: &mut [NodeProto], path: Option<&Path>) -> Result<()> {
    for attribute in nodes.iter_mut().flat_map(|node| &mut node.attribute) {
        if let Some(tensor) = attribute.t.as_option_mut() {
            embed(tensor, path)?;
        }
        if let Some(sparse) = attribute.sparse_tensor.as_option_mut() {
            embed_sparse(sparse, path)?;
        }
        if let Some(subgraph) = attribute.g.as_option_mut() {
            embed_subgraph(subgraph, path)?;
        }
    }
    Ok(())
}

fn embed_subgraph(graph: &mut GraphProto, path: Option<&Path>) -> Result<()> {
    for sparse in &mut graph.sparse_initializer {
        embed_sparse(sparse, path)?;
    }
    for tensor in &mut graph.initializer {
        embed(tensor, path)?;
    }
    embed_attributes(&mut graph.node, path)
}
