//! Carries the trained weights of a joined model back to the files of its encoder and its decoder.
//!
//! Each file is its own export, so most weights have other names in it. Their values before training
//! tell which is which. Where equal values have trained apart, as a fresh model's norms do, the layer
//! that reads a weight tells.

use std::collections::{HashMap, HashSet};

use whaam_ir::{Result, Tensor};
use whaam_onnx::Document;
use whaam_onnx::proto::{GraphProto, NodeProto, TensorProto, all_nodes, text};
use xxhash_rust::xxh3::xxh3_128;

use super::{EncoderModule, as_in_joined_model, read_names, retain_stored};
use crate::Editor;

/// What tells a weight from those with other values.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Fingerprint {
    shape: Vec<usize>,
    hash: u128,
}

impl Fingerprint {
    /// It reads all of `weight`.
    pub fn of(weight: &Tensor) -> Self {
        Self { shape: weight.shape().into(), hash: xxh3_128(weight.bytes()) }
    }
}

/// What training has made of the weights of one half of a joined model.
pub struct Changes(HashMap<Fingerprint, Outcome>);

/// What has become of all weights that had one value.
enum Outcome {
    Same(Tensor),
    Parted(Vec<TrainedRead>),
}

/// The trained weight at one input of one node.
struct TrainedRead {
    /// The node's name in its own file.
    node: String,
    op_type: String,
    position: usize,
    /// The weight's name in the trained model.
    name: String,
    value: Tensor,
}

impl Changes {
    /// For the `encoder` that `trained` was joined from. It is `None` if training has changed the
    /// nodes, as a new head does.
    pub fn of_encoder(encoder: &Document, trained: &Document) -> Result<Option<Self>> {
        let module = EncoderModule::beside(trained);
        Self::between(encoder, trained, &|result| module.tensor_name(result))
    }

    /// The same for the `decoder` that it was joined from.
    pub fn of_decoder(decoder: Document, trained: &Document) -> Result<Option<Self>> {
        Self::between(&as_in_joined_model(decoder)?, trained, &str::to_string)
    }

    fn between(
        original: &Document,
        trained: &Document,
        joined_name: &dyn Fn(&str) -> String,
    ) -> Result<Option<Self>> {
        let trained = TrainedGraph::new(trained);
        let mut fingerprints = main_fingerprints(original);
        let mut reads: HashMap<_, Vec<_>> = HashMap::new();
        for node in all_nodes(&original.graph().node) {
            if node.is("Identity") {
                pass_on(node, &mut fingerprints);
                continue;
            }
            let twin = trained.nodes.get(joined_name(node.result()).as_str());
            let Some(twin) = twin.filter(|twin| is_same_op(twin, node)) else { return Ok(None) };
            for (position, input) in node.input.iter().enumerate() {
                let Some(old) = fingerprints.get(input) else { continue };
                let name = twin.operand(position);
                let value = trained.weight(name)?.filter(|value| value.shape() == old.shape);
                let Some(value) = value else { return Ok(None) };
                reads.entry(old.clone()).or_default().push(TrainedRead {
                    node: text(&node.name).into(),
                    op_type: text(&node.op_type).into(),
                    position,
                    name: name.into(),
                    value,
                });
            }
        }

        let mut outcomes = HashMap::new();
        for (old, mut reads) in reads {
            let outcome = if reads.iter().skip(1).all(|read| read.value == reads[0].value) {
                Outcome::Same(reads.swap_remove(0).value)
            } else {
                Outcome::Parted(reads)
            };
            outcomes.insert(old, outcome);
        }
        Ok(Some(Self(outcomes)))
    }

    /// `part` with the trained weights, unless it has one of which that is not known.
    pub fn applied_to(&self, mut part: Document) -> Result<Option<Document>> {
        let read = read_names(&part);
        let fingerprints = main_fingerprints(&part);
        let names: Vec<_> = part.graph().stored_names().map(String::from).collect();
        for (name, weight) in names.iter().zip(&mut part.weights) {
            if let Some(weight) = weight
                && read.contains(name)
                && !self.update(weight, &fingerprints[name])?
            {
                return Ok(None);
            }
        }

        let mut rewirer =
            Rewirer { changes: self, editor: Editor::new(part), added: HashMap::new() };
        // The nodes are taken out while they change, so that the editor can still add initializers.
        let mut nodes = std::mem::take(&mut rewirer.editor.document.graph_mut().node);
        if !rewirer.rewire(&mut nodes, fingerprints)? {
            return Ok(None);
        }
        let mut part = rewirer.editor.document;
        part.graph_mut().node = nodes;
        if !rewirer.added.is_empty() {
            remove_unread_weights(&mut part);
        }
        Ok(Some(part))
    }

    /// Gives `weight` its trained value if it has only one. Returns false for a matrix that is unknown.
    fn update(&self, weight: &mut Tensor, old: &Fingerprint) -> Result<bool> {
        let is_matrix = matches!(weight.shape(), [(2..), (2..)]) && weight.dtype().is_float();
        match self.0.get(old) {
            Some(Outcome::Same(value)) => *weight = value.clone(),
            // One export may have folded a transpose that another has not.
            None if is_matrix => match self.0.get(&Fingerprint::of(&transposed(weight)?)) {
                Some(Outcome::Same(value)) => *weight = transposed(value)?,
                _ => return Ok(false),
            },
            Some(Outcome::Parted(_)) | None => {}
        }
        Ok(true)
    }
}

/// The trained model, indexed by the names of tensors.
struct TrainedGraph<'d> {
    nodes: HashMap<&'d str, &'d NodeProto>,
    stored: HashMap<&'d str, &'d Tensor>,
}

impl<'d> TrainedGraph<'d> {
    fn new(document: &'d Document) -> Self {
        let nodes = all_nodes(&document.graph().node).into_iter();
        Self {
            nodes: nodes.map(|node| (node.result(), node)).collect(),
            stored: document.stored().collect(),
        }
    }

    /// The value of the tensor called `name`, if that is a weight, an alias of one, or its transpose.
    fn weight(&self, mut name: &'d str) -> Result<Option<Tensor>> {
        let mut is_transposed = false;
        // The limit ends the search in a graph with a cycle.
        for _ in 0..=self.nodes.len() {
            if let Some(&value) = self.stored.get(name) {
                return if is_transposed { transposed(value) } else { Ok(value.clone()) }.map(Some);
            }
            let Some(node) = self.nodes.get(name) else { break };
            if node.is("Transpose") && node.attribute.is_empty() {
                is_transposed = !is_transposed;
            } else if !node.is("Identity") {
                break;
            }
            name = node.operand(0);
        }
        Ok(None)
    }
}

/// Gives each reader of a weight that has parted an initializer with its own trained value.
struct Rewirer<'c> {
    changes: &'c Changes,
    editor: Editor,
    /// The new initializers' names, by their names in the trained model.
    added: HashMap<&'c str, String>,
}

impl Rewirer<'_> {
    /// `fingerprints` are those of the weights that `nodes` can see. Returns false if a read is unknown.
    fn rewire(
        &mut self,
        nodes: &mut [NodeProto],
        mut fingerprints: HashMap<String, Fingerprint>,
    ) -> Result<bool> {
        for node in nodes {
            if node.is("Identity") {
                pass_on(node, &mut fingerprints);
                continue;
            }
            for subgraph in node.subgraphs_mut() {
                if !self.rewire_subgraph(subgraph, fingerprints.clone())? {
                    return Ok(false);
                }
            }
            for position in 0..node.input.len() {
                let old = fingerprints.get(&node.input[position]);
                let Some(Outcome::Parted(reads)) = old.and_then(|old| self.changes.0.get(old))
                else {
                    continue;
                };
                let Some(read) = same_read(reads, node, position) else { return Ok(false) };
                let name = self.added.entry(&read.name);
                let name =
                    name.or_insert_with(|| self.editor.store_new(&read.name, read.value.clone()));
                node.input[position].clone_from(name);
            }
        }
        Ok(true)
    }

    fn rewire_subgraph(
        &mut self,
        graph: &mut GraphProto,
        mut fingerprints: HashMap<String, Fingerprint>,
    ) -> Result<bool> {
        for proto in &mut graph.initializer {
            let mut weight = proto.decode()?;
            let old = Fingerprint::of(&weight);
            if !self.changes.update(&mut weight, &old)? {
                return Ok(false);
            }
            fingerprints.insert(text(&proto.name).into(), old);
            *proto = TensorProto { name: proto.name.take(), ..TensorProto::of(&weight) };
        }
        self.rewire(&mut graph.node, fingerprints)
    }
}

/// The one of `reads` that is by the same layer as the input of `node` at `position`.
fn same_read<'r>(
    reads: &'r [TrainedRead],
    node: &NodeProto,
    position: usize,
) -> Option<&'r TrainedRead> {
    let name = text(&node.name);
    let is_alike = |read: &&TrainedRead| {
        read.position == position
            && node.is(&read.op_type)
            && layer_of(&read.node) == layer_of(name)
    };
    let mut alike: Vec<_> = reads.iter().filter(is_alike).collect();
    // Nodes are numbered within their layer, so their whole names may differ from export to export.
    if alike.len() > 1 {
        alike.retain(|read| read.node == name);
    }
    if let [only] = alike[..] { Some(only) } else { None }
}

/// The path of a node's module: `/decoder/layers.0/fc1` for `/decoder/layers.0/fc1/Add`.
fn layer_of(node_name: &str) -> &str {
    node_name.rsplit_once('/').map_or(node_name, |(layer, _)| layer)
}

fn is_same_op(left: &NodeProto, right: &NodeProto) -> bool {
    left.op_type == right.op_type && left.input.len() == right.input.len()
}

fn main_fingerprints(document: &Document) -> HashMap<String, Fingerprint> {
    document.stored().map(|(name, weight)| (name.into(), Fingerprint::of(weight))).collect()
}

/// Notes that the result of an Identity is a weight, if its input is one.
fn pass_on(identity: &NodeProto, fingerprints: &mut HashMap<String, Fingerprint>) {
    if let Some(fingerprint) = fingerprints.get(identity.operand(0)) {
        fingerprints.insert(identity.result().into(), fingerprint.clone());
    }
}

fn transposed(matrix: &Tensor) -> Result<Tensor> {
    whaam_reference::permute(matrix, &Vec::from_iter((0..matrix.shape().len()).rev()))
}

/// Removes the aliases and the initializers that have lost their readers.
fn remove_unread_weights(part: &mut Document) {
    let read = read_names(part);
    let mut aliases = HashSet::new();
    part.graph_mut().visit(&mut |graph| {
        let is_unread = |node: &mut NodeProto| node.is("Identity") && !read.contains(node.result());
        aliases.extend(graph.node.extract_if(.., is_unread).map(|node| node.result().to_string()));
        graph.value_info.retain(|info| !aliases.contains(text(&info.name)));
    });
    let read = read_names(part);
    retain_stored(part, |name| read.contains(name));
}
