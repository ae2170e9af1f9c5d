//! An ONNX file in memory: its structure as it was, and its weights in aligned memory.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use buffa::{DecodeError, DecodeOptions};
use bytes::Bytes;
use whaam_ir::{Error, Result, Tensor, ensure, error};

use crate::Declared;
use crate::file::external::External;
use crate::proto::{
    GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto, entry,
    standard_opset, text,
};

/// How files that people mistake for a model begin, and what to tell them.
const IMPOSTORS: [(&[u8], &str); 6] = [
    (b"\x1f\x8b", "it is gzip-compressed; unpack it first"),
    (b"PK\x03\x04", "it is a zip archive, perhaps a PyTorch checkpoint; export the model to ONNX"),
    (b"version https://git-lfs", "it is a Git LFS pointer; fetch the model with 'git lfs pull'"),
    (b"<", "it is an HTML or XML page, perhaps saved by a failed download"),
    (b"\x80", "it is a Python pickle, perhaps a PyTorch checkpoint; export the model to ONNX"),
    (b"\x89HDF", "it is an HDF5 file, perhaps from Keras; export the model to ONNX"),
];

/// An ONNX model. Clones share their memory.
#[derive(Clone)]
pub struct Document {
    /// The model, in which the initializers that are in `weights` have no data.
    pub model: Arc<ModelProto>,
    /// For each initializer of the main graph, its value, if whaam has its element type.
    pub weights: Vec<Option<Tensor>>,
    /// Entries of the model's metadata that are added, replaced or removed.
    pub added_metadata: BTreeMap<String, Option<String>>,
}

fn not_a_model(bytes: &[u8], why: Option<DecodeError>) -> Error {
    let impostor = IMPOSTORS.iter().find(|(start, _)| bytes.trim_ascii_start().starts_with(start));
    match (impostor, why) {
        _ if bytes.is_empty() => error!(Model, "not an ONNX model: it is empty"),
        (Some((_, what)), _) => error!(Model, "not an ONNX model: {what}"),
        (_, Some(DecodeError::UnexpectedEof)) => {
            error!(
                Model,
                "the model is truncated, or no ONNX model: it ends in the middle of a field"
            )
        }
        (_, Some(why)) => error!(Model, "not an ONNX model: {why}"),
        (_, None) => error!(Model, "not an ONNX model: it has no graph"),
    }
}

fn naming(tensor: &TensorProto) -> impl FnOnce(Error) -> Error + use<> {
    let place = format!("tensor '{}'", text(&tensor.name));
    move |error| error.within(place)
}

/// Gives `tensor` its own copy of its data, so that no file needs to stay in memory or on disk.
fn embed(tensor: &mut TensorProto, path: Option<&Path>) -> Result<()> {
    let external =
        External::open(tensor, path).and_then(|found| found.map(External::into_bytes).transpose());
    match external.map_err(naming(tensor))? {
        Some(bytes) => {
            tensor.clear_data();
            tensor.raw_data = Some(bytes.into());
        }
        None => tensor.raw_data = tensor.raw_data.as_deref().map(Bytes::copy_from_slice),
    }
    Ok(())
}

fn embed_sparse(sparse: &mut SparseTensorProto, path: Option<&Path>) -> Result<()> {
    [&mut sparse.values, &mut sparse.indices]
        .into_iter()
        .filter_map(|part| part.as_option_mut())
        .try_for_each(|part| embed(part, path))
}

fn embed_attributes(nodes: &mut [NodeProto], path: Option<&Path>) -> Result<()> {
    for attribute in nodes.iter_mut().flat_map(|node| &mut node.attribute) {
        attribute.t.as_option_mut().map_or(Ok(()), |tensor| embed(tensor, path))?;
        attribute
            .sparse_tensor
            .as_option_mut()
            .map_or(Ok(()), |sparse| embed_sparse(sparse, path))?;
        if let Some(graph) = attribute.g.as_option_mut() {
            graph
                .sparse_initializer
                .iter_mut()
                .try_for_each(|sparse| embed_sparse(sparse, path))?;
            graph.initializer.iter_mut().try_for_each(|tensor| embed(tensor, path))?;
            embed_attributes(&mut graph.node, path)?;
        }
    }
    Ok(())
}

fn take_weight(tensor: &mut TensorProto, path: Option<&Path>) -> Result<Option<Tensor>> {
    if tensor.dtype().is_err() {
        return embed(tensor, path).map(|()| None);
    }
    let weight = External::open(tensor, path)
        .and_then(|found| found.map_or_else(|| tensor.decode(), |file| file.into_tensor(tensor)));
    let weight = weight.map_err(naming(tensor))?;
    tensor.clear_data();
    Ok(Some(weight))
}

impl Document {
    /// Reads a model and its external data.
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|why| error!(Io, "cannot read it: {why}"));
        bytes
            .and_then(|bytes| Self::parse(bytes.into(), Some(path)))
            .map_err(|error| error.within(path.display()))
    }

    /// Reads a model that has no external data.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::parse(Bytes::copy_from_slice(bytes), None)
    }

    fn parse(bytes: Bytes, path: Option<&Path>) -> Result<Self> {
        // Decoded nodes are many times larger than their encoding, and real graphs have very many.
        let options = DecodeOptions::new()
            .with_element_memory_limit(bytes.len().saturating_mul(256).saturating_add(1 << 20))
            .with_unknown_field_limit(bytes.len());
        let decoded = options.decode::<ModelProto>(&mut bytes.clone());
        let mut model = decoded.map_err(|why| not_a_model(&bytes, Some(why)))?;
        let graph = model.graph.as_option_mut().ok_or_else(|| not_a_model(&bytes, None))?;
        let weights = graph.initializer.iter_mut().map(|tensor| take_weight(tensor, path));
        let weights = weights.collect::<Result<_>>()?;
        let mut names = HashSet::new();
        for name in graph.initializer.iter().map(|tensor| text(&tensor.name)) {
            ensure!(names.insert(name), Model, "two initializers are called '{name}'");
        }
        graph.sparse_initializer.iter_mut().try_for_each(|sparse| embed_sparse(sparse, path))?;
        embed_attributes(&mut graph.node, path)?;
        model
            .functions
            .iter_mut()
            .try_for_each(|function| embed_attributes(&mut function.node, path))?;
        Ok(Self { model: Arc::new(model), weights, added_metadata: BTreeMap::new() })
    }

    /// The main graph.
    pub fn graph(&self) -> &GraphProto {
        &self.model.graph
    }

    /// The inputs that a caller must give. Old files also list their initializers as inputs.
    pub fn input_protos(&self) -> impl Iterator<Item = &ValueInfoProto> {
        let stored: HashSet<_> = self.graph().stored_names().collect();
        self.graph().input.iter().filter(move |input| !stored.contains(text(&input.name)))
    }

    /// The inputs that a caller must give.
    pub fn inputs(&self) -> Vec<Declared> {
        self.input_protos().map(Declared::of).collect()
    }

    /// The outputs.
    pub fn outputs(&self) -> Vec<Declared> {
        self.graph().output.iter().map(Declared::of).collect()
    }

    /// What the file says of the tensor called `name`.
    pub fn declared(&self, name: &str) -> Option<Declared> {
        let graph = self.graph();
        let mut stored = graph
            .initializer
            .iter()
            .zip(&self.weights)
            .filter(|stored| text(&stored.0.name) == name);
        let stored =
            stored.find_map(|stored| Some(ValueInfoProto::of(name, &stored.1.as_ref()?.ty())));
        let mut infos =
            stored.iter().chain(&graph.input).chain(&graph.output).chain(&graph.value_info);
        infos.find(|info| text(&info.name) == name).map(Declared::of)
    }

    /// The version of the standard operator set.
    pub fn opset(&self) -> Option<i64> {
        standard_opset(&self.model.opset_import)
    }

    /// How many nodes of each op type the main graph has.
    pub fn op_counts(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        self.graph()
            .node
            .iter()
            .for_each(|node| *counts.entry(text(&node.op_type)).or_default() += 1);
        counts
    }

    /// An entry of the model's metadata.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.added_metadata
            .get(key)
            .map_or_else(|| entry(&self.model.metadata_props, key), Option::as_deref)
    }

    /// Adds an entry to the model's metadata, replaces it, or removes it.
    pub fn set_metadata(&mut self, key: &str, value: Option<String>) {
        self.added_metadata.insert(key.into(), value);
    }

    /// The main graph's initializers, but for those that were released.
    pub fn stored(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let all = self.graph().initializer.iter().zip(&self.weights);
        all.filter_map(|(proto, weight)| Some((text(&proto.name), weight.as_ref()?)))
    }

    /// The main graph, to change.
    pub fn graph_mut(&mut self) -> &mut GraphProto {
        Arc::make_mut(&mut self.model).graph.get_or_insert_default()
    }
}
