//! An ONNX file in memory, and what it says of its inputs, outputs, weights and metadata.
//!
//! The protobuf structure is kept as it was read, so that saving a trained model changes only its
//! weights. Those are held apart from the structure, in aligned memory that kernels can read.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use whaam_ir::{Result, Tensor};

use crate::proto::{GraphProto, ModelProto, ValueInfoProto, entry, standard_opset, text};
use crate::{Declared, LowerLoss};

/// An ONNX file in memory. Clones share their memory until one of them is changed.
#[derive(Clone)]
pub struct Document {
    /// The structure. The initializers that are in `weights` have no data here.
    pub model: Arc<ModelProto>,
    /// The value of each initializer of the main graph, by position. It is `None` if whaam lacks
    /// the element type, or if the value was [released](Self::release).
    pub weights: Vec<Option<Tensor>>,
    /// The entries of the metadata that were set or, with `None`, removed. Holding them apart
    /// spares a copy of the whole structure for each change.
    pub added_metadata: BTreeMap<String, Option<String>>,
    /// What the graph's [loss nodes](crate::proto::NodeProto::loss) compute. They exist only in memory.
    pub losses: Vec<LowerLoss>,
    /// See [`rewrite_on_save`](Self::rewrite_on_save).
    pub(crate) rewrites: BTreeMap<usize, Rewrite>,
}

/// Gives a weight's new value, of the same type and shape.
pub(crate) type Rewrite = Arc<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

impl Document {
    /// The main graph.
    pub fn graph(&self) -> &GraphProto {
        &self.model.graph
    }

    /// The main graph, to change.
    pub fn graph_mut(&mut self) -> &mut GraphProto {
        self.model_mut().graph.get_or_insert_default()
    }

    /// The structure, to change. It is copied first if a clone shares it.
    pub fn model_mut(&mut self) -> &mut ModelProto {
        Arc::make_mut(&mut self.model)
    }

    /// The inputs that a caller must give. Old files also list their initializers as inputs, and
    /// those are left out.
    pub fn input_protos(&self) -> impl Iterator<Item = &ValueInfoProto> {
        let stored: HashSet<_> = self.graph().stored_names().collect();
        self.graph().input.iter().filter(move |input| !stored.contains(text(&input.name)))
    }

    /// The inputs that a caller must give.
    pub fn inputs(&self) -> Vec<Declared> {
        self.input_protos().map(Declared::of).collect()
    }

    /// Whether a caller must give an input called `name`.
    pub fn has_input(&self, name: &str) -> bool {
        self.input_protos().any(|input| text(&input.name) == name)
    }

    /// The outputs.
    pub fn outputs(&self) -> Vec<Declared> {
        self.graph().output.iter().map(Declared::of).collect()
    }

    /// The name and the value of each initializer of the main graph that has a value.
    pub fn stored(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let initializers = self.graph().initializer.iter().zip(&self.weights);
        initializers.filter_map(|(proto, weight)| Some((text(&proto.name), weight.as_ref()?)))
    }

    /// What the file says of the type of the tensor called `name`.
    pub fn declared(&self, name: &str) -> Option<Declared> {
        if let Some((_, weight)) = self.stored().find(|&(stored_name, _)| stored_name == name) {
            return Some(Declared::of(&ValueInfoProto::of(name, &weight.ty())));
        }
        let graph = self.graph();
        let mut infos = graph.input.iter().chain(&graph.output).chain(&graph.value_info);
        infos.find(|info| text(&info.name) == name).map(Declared::of)
    }

    /// The version of the standard operator set.
    pub fn opset(&self) -> Option<i64> {
        standard_opset(&self.model.opset_import)
    }

    /// How many nodes of each op type the main graph has.
    pub fn op_counts(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for node in &self.graph().node {
            *counts.entry(text(&node.op_type)).or_default() += 1;
        }
        counts
    }

    /// An entry of the model's metadata.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        match self.added_metadata.get(key) {
            Some(changed) => changed.as_deref(),
            None => entry(&self.model.metadata_props, key),
        }
    }

    /// Sets an entry of the model's metadata or, with `None`, removes it.
    pub fn set_metadata(&mut self, key: &str, value: Option<String>) {
        self.added_metadata.insert(key.into(), value);
    }
}
