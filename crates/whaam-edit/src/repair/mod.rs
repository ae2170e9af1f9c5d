//! Undoes what exporters do to a model's parameters.
//!
//! An exporter only has to keep a model's outputs, so it merges tensors that happen to be equal,
//! copies tied ones, and deletes biases that are zero. Such a model runs right and trains wrong: all
//! its fresh LayerNorms might share one scale. No repair changes the outputs either.

mod biases;
pub(crate) mod constants;
mod hoist;
pub(crate) mod retie;
mod untie;

use std::collections::HashSet;
use std::str::FromStr;

use whaam_ir::{Error, Result, Tensor, bail};
use whaam_onnx::{Document, ParameterTable};

use self::constants::{float_constants, weights_and_statistics};
use crate::Editor;
use crate::parameters::quantized::quantized_parameters;
use crate::parameters::{attribute_parameters, find_parameters};

/// How much of an exporter's damage is undone before training.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Repair {
    /// The initializers train as they are stored.
    None,
    /// What the file itself attests, by metadata or structure.
    #[default]
    Proven,
    /// Also reties large equal tables, and unties shared tensors that hold a single value.
    All,
}

impl FromStr for Repair {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "none" => Ok(Self::None),
            "proven" => Ok(Self::Proven),
            "all" => Ok(Self::All),
            _ => bail!(Options, "there is no repair '{name}'; expected proven, all or none"),
        }
    }
}

/// A model that is ready to train.
pub struct Repaired {
    /// The graph.
    pub document: Document,
    /// Its parameters.
    pub table: ParameterTable,
    /// A line for each repair, to tell the user.
    pub repairs: Vec<String>,
}

/// The model with the repairs of `level` made. If it has no other weights that train, those in
/// Constant nodes become initializers.
pub fn repair(document: &Document, level: Repair) -> Result<Repaired> {
    let repaired = repair_with_constants(document, level, &HashSet::new())?;
    if level == Repair::None || repaired.table.parameters.iter().any(|weight| weight.trainable) {
        return Ok(repaired);
    }
    let constants = weights_and_statistics(&float_constants(document));
    if constants.is_empty() {
        Ok(repaired)
    } else {
        repair_with_constants(document, level, &constants)
    }
}

/// Like [`repair`], where exactly the Constant nodes called `constants` become initializers.
pub fn repair_with_constants(
    document: &Document,
    level: Repair,
    constants: &HashSet<String>,
) -> Result<Repaired> {
    let mut document = document.clone();
    let mut repairs = Vec::new();
    if !constants.is_empty() {
        let mut editor = Editor::new(document);
        constants::make_initializers(&mut editor, constants, level != Repair::None, &mut repairs);
        document = editor.document;
    }
    if level != Repair::None {
        // Hoisting comes first, because the others see only the main graph's initializers.
        let mut editor = Editor::new(document);
        hoist::hoist_weights(&mut editor, &mut repairs);
        untie::untie_aliases(&mut editor, &mut repairs);
        untie::untie_shared(&mut editor, level, &mut repairs);
        biases::restore(&mut editor, &mut repairs)?;
        document = editor.document;
    }

    let mut table = find_parameters(&document);
    for parameter in &mut table.parameters {
        if parameter.trainable && constants.contains(&parameter.name) {
            parameter.reason = "a weight in a Constant node";
        }
    }
    table.parameters.extend(attribute_parameters(&document));
    // Retying leaves the graph alone, and changes only the table.
    if level != Repair::None {
        retie::retie(&document, &mut table, level, &mut repairs)?;
    }
    let has_others = table.parameters.iter().any(|parameter| parameter.trainable);
    table.parameters.extend(quantized_parameters(&document, !has_others && level != Repair::None));
    Ok(Repaired { document, table, repairs })
}

/// Whether `tensor` could be a weight. A float scalar is nearly always a constant of a formula.
fn may_be_weight(tensor: &Tensor) -> bool {
    tensor.dtype().is_float() && !tensor.shape().is_empty()
}

/// Whether all elements are the same, as in a fresh bias or scale. Two such tensors may well be
/// equal by chance.
pub(crate) fn is_uniform(tensor: &Tensor) -> bool {
    // They are if the bytes equal themselves shifted by one element.
    let bytes = tensor.bytes();
    bytes.get(tensor.dtype().size()..).is_none_or(|shifted| bytes.starts_with(shifted))
}
