//! Describes what a model is made of, and what would keep it from running or training.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use whaam_edit::{Ending, Tail};
use whaam_ir::Dim;
use whaam_onnx::proto::{ValueInfoProto, text};
use whaam_onnx::{Diagnosis, Document};

use crate::model::{TYPICAL, trainable_count};
use crate::{DType, Dimension, Model, Parameter, Repair, Result, TensorInfo};

/// What [`Model::inspect`] finds. The lines of text are for people, and their wording may change.
#[doc(hidden)]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// The version of ONNX's standard ops that the model imports.
    pub opset: Option<i64>,
    /// How many nodes there are of each op.
    pub ops: BTreeMap<String, usize>,
    /// A line for each output that holds probabilities or their logarithms, which says so.
    pub probabilities: Vec<String>,
    /// A line for each repair.
    pub repairs: Vec<String>,
    /// Every stored float tensor, after the repairs.
    pub parameters: Vec<Parameter>,
    /// The number of values in the parameters that train.
    pub trainable_count: usize,
    /// A line for each node that a gradient cannot pass.
    pub gradient_stops: Vec<String>,
    /// The trainable parameters that no gradient reaches.
    pub unreached: Vec<String>,
    /// A line for each reason why whaam cannot run the model.
    pub unsupported: Vec<String>,
}

/// A tensor that a node of the main graph computes, and that is no output of the model.
#[doc(hidden)]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InnerTensor {
    /// It has no type if whaam cannot run the model.
    pub info: TensorInfo,
    /// The op of that node.
    pub op: String,
}

#[doc(hidden)]
impl Model {
    /// The inner tensors in the order of their nodes, without constants, for `whaam inspect`.
    pub fn inner_tensors(&self) -> Vec<InnerTensor> {
        let outputs = self.output_names();
        let mut tensors = Vec::new();
        for node in self.document.graph().node.iter().filter(|node| !node.is("Constant")) {
            for name in
                node.output.iter().filter(|name| !name.is_empty() && !outputs.contains(name))
            {
                let info =
                    TensorInfo { name: name.clone(), dtype: None, shape: None, holds: Vec::new() };
                tensors.push(InnerTensor { info, op: text(&node.op_type).into() });
            }
        }

        // Files seldom declare these types, so only an import can tell them.
        let names: Vec<_> = tensors.iter().map(|tensor| tensor.info.name.clone()).collect();
        let Ok(program) = self.import(&names) else { return tensors };
        for (tensor, &value) in tensors.iter_mut().zip(&program.entries[0].outputs) {
            let ty = program.graph.ty(value);
            let dimension = |dim: &Dim| {
                dim.size().map_or_else(|| Dimension::Named(dim.to_string()), Dimension::Fixed)
            };
            tensor.info.dtype = Some(ty.dtype);
            tensor.info.shape = Some(ty.shape.iter().map(dimension).collect());
        }
        tensors
    }
}

impl Model {
    /// Describes the model as it would train after this much `repair`. A valid model that whaam
    /// cannot run is no error here: see [`Inspection::unsupported`].
    #[doc(hidden)]
    pub fn inspect(&self, repair: Repair) -> Result<Inspection> {
        let repaired = self.repaired(repair)?;
        let model = repaired.model;
        let diagnosis = model.diagnose(&model.document)?;
        let tails = Tail::of_outputs(&model.document);
        let gradients = match with_only_scores(&model.document, &tails) {
            Some(document) if diagnosis.unsupported.is_empty() => Some(model.diagnose(&document)?),
            _ => None,
        };
        let Diagnosis { gradient_stops, unreached, .. } = gradients.as_ref().unwrap_or(&diagnosis);

        let mut probabilities = Vec::new();
        for (output, Tail { ending, .. }) in model.output_names().iter().zip(tails) {
            if ending != Ending::Logits {
                probabilities.push(format!("'{output}' holds {}", ending.describe()));
            }
        }
        let parameters = model.stored_parameters();
        let op_counts = model.document.op_counts().into_iter();
        Ok(Inspection {
            opset: model.document.opset(),
            ops: op_counts.map(|(op_type, count)| (op_type.to_string(), count)).collect(),
            probabilities,
            repairs: repaired.repairs,
            trainable_count: trainable_count(&parameters),
            parameters,
            gradient_stops: gradient_stops.clone(),
            unreached: unreached.clone(),
            unsupported: diagnosis.unsupported,
        })
    }

    /// Examines `document`, which is this model's but for its outputs.
    fn diagnose(&self, document: &Document) -> Result<Diagnosis> {
        whaam_onnx::diagnose(document, &self.table, &TYPICAL)
            .map_err(|error| self.naming_file(error))
    }
}

/// A classifier from scikit-learn with its scores as its only output, which is what a loss is taken
/// on. Its own outputs are labels and maps, from which no gradient starts.
fn with_only_scores(document: &Document, tails: &[Tail]) -> Option<Document> {
    let outputs = document.graph().output_names();
    let scores = outputs.iter().zip(tails).find_map(|(&output, Tail { scores, .. })| {
        let is_beside_labels = output == "probabilities" && outputs.contains(&"label");
        (scores != output || is_beside_labels).then(|| scores.clone())
    })?;
    let mut document = document.clone();
    let outputs = &mut document.graph_mut().output;
    outputs.retain(|output| text(&output.name) == scores);
    if outputs.is_empty() {
        outputs.push(ValueInfoProto { name: Some(scores), ..ValueInfoProto::default() });
    }
    Some(document)
}

impl TensorInfo {
    /// As the command and the C library describe it.
    #[doc(hidden)]
    pub fn to_json(&self) -> Value {
        let axis = |dimension: &Dimension| match dimension {
            Dimension::Fixed(len) => json!(len),
            Dimension::Named(name) => json!(name),
            _ => Value::Null,
        };
        let shape = self.shape.as_ref().map(|shape| Value::from_iter(shape.iter().map(axis)));
        json!({ "name": self.name, "dtype": self.dtype.map(DType::name), "shape": shape })
    }
}

impl Parameter {
    /// As the command and the C library describe it.
    #[doc(hidden)]
    pub fn to_json(&self) -> Value {
        json!({
            "name": self.name,
            "origin": self.origin,
            "dtype": self.dtype.name(),
            "shape": self.shape,
            "trainable": self.trainable,
            "reason": self.reason,
        })
    }
}
