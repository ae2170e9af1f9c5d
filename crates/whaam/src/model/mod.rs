//! An ONNX model.

pub(crate) mod custom_op;
pub(crate) mod grad;
pub(crate) mod head;
pub(crate) mod metadata;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use whaam_ir::Program;
use whaam_onnx::{
    Assume, Declared, DeclaredDim, Diagnosis, Document, ImportSettings, Imported, ParameterTable,
};

use crate::model::metadata::Key;
use crate::{DType, Error, ErrorKind, Repair, Result};

/// An ONNX model, held in memory so that its file may be overwritten. Cloning one is cheap.
#[derive(Clone)]
pub struct Model {
    pub(crate) document: Document,
    pub(crate) table: ParameterTable,
    path: Option<PathBuf>,
    /// Shared by clones, so that a custom loss can tell the model that trains from others.
    pub(crate) identity: Arc<()>,
    /// Whether [`grad`](crate::grad) has added Gradient ops, which are spelled out when it is written.
    pub(crate) has_new_gradients: bool,
}

/// An input or output, as the model declares it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The name.
    pub name: String,
    /// The element type, unless whaam does not support it.
    pub dtype: Option<DType>,
    /// The axes, unless the model leaves the rank open.
    pub shape: Option<Vec<Dimension>>,
}

/// The length of one axis of an input or output.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Dimension {
    /// Always this length.
    Fixed(usize),
    /// Any length, the same for all inputs that use the name.
    Named(String),
    /// Any length.
    Unnamed,
}

/// A float tensor that a model stores.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Parameter {
    /// The initializer's name in the file, or `node.attribute` for weights in an attribute.
    pub name: String,
    /// Its dotted name in the source model, where the file shows it.
    pub origin: Option<String>,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The element type.
    pub dtype: DType,
    /// Whether training changes it.
    pub trainable: bool,
    /// Why it does or does not train.
    pub reason: String,
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(len) => len.fmt(f),
            Self::Named(name) => name.fmt(f),
            Self::Unnamed => f.pad("?"),
        }
    }
}

/// For a model without custom ops, whose lengths are no special cases.
pub(crate) const TYPICAL: ImportSettings<'static> = ImportSettings {
    differentiate: whaam_train::backpropagate,
    lower_loss: whaam_train::mean_loss,
    widens: false,
    ops: &[],
    seed: 0,
    assume: Assume::TypicalLengths,
    trains: false,
    ranks: 1,
    dialect: None,
    watched: &[],
    outputs_effects: false,
};

fn describe(Declared { name, dtype, shape, .. }: Declared) -> TensorInfo {
    let dimension = |dim| match dim {
        DeclaredDim::Fixed(len) => Dimension::Fixed(len),
        DeclaredDim::Named(name) => Dimension::Named(name),
        DeclaredDim::Unnamed => Dimension::Unnamed,
    };
    TensorInfo { name, dtype, shape: shape.map(|shape| shape.into_iter().map(dimension).collect()) }
}

impl Model {
    /// Reads a model, with any external data in its folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::new(Document::open(path.as_ref())?, Some(path.as_ref().into())))
    }

    /// Reads a model that has no external data.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(Self::new(Document::from_bytes(bytes)?, None))
    }

    fn new(document: Document, path: Option<PathBuf>) -> Self {
        Self {
            table: whaam_edit::find_parameters(&document),
            document,
            path,
            identity: Arc::default(),
            has_new_gradients: false,
        }
    }

    /// Another model, from the same file.
    pub(crate) fn derived(&self, document: Document, table: ParameterTable) -> Self {
        Self { document, table, path: self.path.clone(), identity: Arc::default(), ..*self }
    }

    /// The model as it trains, and a line for each repair.
    #[doc(hidden)]
    pub fn repaired(&self, level: Repair) -> Result<(Self, Vec<String>)> {
        let repaired = whaam_edit::repair(&self.document, level)?;
        Ok((self.derived(repaired.document, repaired.table), repaired.repairs))
    }

    /// The inputs that a run needs.
    pub fn inputs(&self) -> Vec<TensorInfo> {
        self.document.inputs().into_iter().map(describe).collect()
    }

    /// The outputs.
    pub fn outputs(&self) -> Vec<TensorInfo> {
        self.document.outputs().into_iter().map(describe).collect()
    }

    /// Every stored float tensor and whether it trains, after the repairs that the file attests.
    pub fn parameters(&self) -> Vec<Parameter> {
        self.repaired(Repair::Proven).as_ref().map_or(self, |own| &own.0).stored_parameters()
    }

    #[doc(hidden)]
    pub fn stored_parameters(&self) -> Vec<Parameter> {
        let describe = |parameter: &whaam_onnx::Parameter| Parameter {
            name: parameter.name.clone(),
            origin: parameter.origin.clone(),
            shape: parameter.ty.sizes().unwrap_or_default(),
            dtype: parameter.ty.dtype,
            trainable: parameter.trainable,
            reason: parameter.reason.into(),
        };
        self.table.parameters.iter().map(describe).collect()
    }

    /// The names of the classes in the order of the output, if it has named ones.
    pub fn classes(&self) -> Option<Vec<String>> {
        self.recorded(Key::Classes)
            .unwrap_or_default()
            .or_else(|| whaam_edit::class_labels(&self.document))
    }

    /// Writes the model atomically. Weights over 2 GB go to a second file beside it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.to_write()?.0.save(path.as_ref())
    }

    /// The model as the bytes of one file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.to_write()?.0.to_bytes()
    }

    /// The document to write, and a warning if it needs more than standard ops for its gradients.
    #[doc(hidden)]
    pub fn to_write(&self) -> Result<(Document, Option<String>)> {
        let expanded = self
            .has_new_gradients
            .then(|| whaam_onnx::expand_gradients(&self.document, &self.table, &TYPICAL));
        match expanded.transpose() {
            Err(why) if why.kind() == ErrorKind::Unsupported && !self.document.has_loss() => {
                let warning = format!(
                    "the model uses the Gradient op of ai.onnx.preview.training, which few runtimes have: {why}"
                );
                Ok((self.document.clone(), Some(warning)))
            }
            expanded => Ok((expanded?.unwrap_or_else(|| self.document.clone()), None)),
        }
    }

    #[doc(hidden)]
    pub fn output_names(&self) -> Vec<String> {
        self.outputs().into_iter().map(|output| output.name).collect()
    }

    #[doc(hidden)]
    pub fn document(&self) -> &Document {
        &self.document
    }

    /// The program that computes `outputs`.
    #[doc(hidden)]
    pub fn import(&self, outputs: &[String]) -> Result<Program> {
        Ok(self.import_with(outputs, &TYPICAL)?.program)
    }

    pub(crate) fn import_with(
        &self,
        outputs: &[String],
        settings: &ImportSettings<'_>,
    ) -> Result<Imported> {
        let outputs: Vec<_> = outputs.iter().map(String::as_str).collect();
        whaam_onnx::import(&self.document, &self.table, &outputs, settings)
            .map_err(|error| self.naming_file(error))
    }

    #[doc(hidden)]
    pub fn survey(&self) -> Result<Diagnosis> {
        whaam_onnx::diagnose(&self.document, &self.table, &TYPICAL)
            .map_err(|error| self.naming_file(error))
    }

    fn naming_file(&self, error: Error) -> Error {
        match (&self.path, error.kind()) {
            (Some(path), ErrorKind::Model | ErrorKind::Unsupported) => error.within(path.display()),
            _ => error,
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}
