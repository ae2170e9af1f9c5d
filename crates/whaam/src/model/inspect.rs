//! Describes what a model is made of, and what would keep it from running or training.

use std::collections::BTreeMap;

use crate::model::{TYPICAL, trainable_count};
use crate::{Model, Parameter, Repair, Result};

/// What [`Model::inspect`] finds. The lines of text are for people, and their wording may change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// The version of ONNX's standard ops that the model imports.
    pub opset: Option<i64>,
    /// How many nodes there are of each op.
    pub ops: BTreeMap<String, usize>,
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

impl Model {
    /// Describes the model as it would train after this much `repair`. A valid model that whaam
    /// cannot run is no error here: see [`Inspection::unsupported`].
    pub fn inspect(&self, repair: Repair) -> Result<Inspection> {
        let repaired = self.repaired(repair)?;
        let model = repaired.model;
        let diagnosis = whaam_onnx::diagnose(&model.document, &model.table, &TYPICAL)
            .map_err(|error| model.naming_file(error))?;
        let parameters = model.stored_parameters();
        let op_counts = model.document.op_counts().into_iter();
        Ok(Inspection {
            opset: model.document.opset(),
            ops: op_counts.map(|(op_type, count)| (op_type.to_string(), count)).collect(),
            repairs: repaired.repairs,
            trainable_count: trainable_count(&parameters),
            parameters,
            gradient_stops: diagnosis.gradient_stops,
            unreached: diagnosis.unreached,
            unsupported: diagnosis.unsupported,
        })
    }
}
