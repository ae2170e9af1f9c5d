//! An ONNX model as users see it: its inputs, outputs and parameters, and how it is read and written.

pub(crate) mod batch;
pub(crate) mod classes;
pub(crate) mod custom_op;
mod earlier_head;
pub(crate) mod folder;
pub(crate) mod grad;
pub(crate) mod head;
pub(crate) mod inspect;
pub(crate) mod jacobian;
pub(crate) mod metadata;
pub(crate) mod output;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use whaam_ir::Program;
use whaam_onnx::{
    Assume, Declared, DeclaredDim, Document, ImportSettings, Imported, ParameterTable,
};

use crate::data::source::has_extension;
use crate::model::folder::Folder;
use crate::{DType, Error, ErrorKind, Repair, Result};

/// An ONNX model, held in memory so that its file may be overwritten. Cloning one is cheap.
#[derive(Clone)]
pub struct Model {
    pub(crate) document: Document,
    pub(crate) table: ParameterTable,
    /// The file that it came from, for messages.
    pub(crate) path: Option<PathBuf>,
    /// Set if it was loaded as a whole folder.
    pub(crate) folder: Option<Folder>,
    /// Shared by clones, so that a custom loss can tell the model that trains from others.
    pub(crate) identity: Arc<()>,
    /// Whether [`grad`](crate::grad) has added Gradient ops, which are spelled out when it is written.
    pub(crate) has_new_gradients: bool,
    /// If it has a new head that the first release put elsewhere, the model with that head.
    pub(crate) with_earlier_head: Option<Arc<Self>>,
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
    /// For a sequence, an optional or a map, the types inside it from the outside in. A map's keys
    /// are left out.
    #[doc(hidden)]
    pub holds: Vec<DType>,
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

/// A float tensor that a model stores, or a quantised weight that can train.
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

/// What [`Model::to_export`] gives.
#[doc(hidden)]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Export {
    /// The model as it is written.
    pub model: Model,
    /// Why other runtimes may not open it.
    pub warning: Option<String>,
}

/// A model after an exporter's damage has been undone.
pub(crate) struct Repaired {
    pub model: Model,
    /// A line for each repair.
    pub repairs: Vec<String>,
}

/// How to import a model that has no custom ops, and whose open lengths are no special cases such
/// as 0 or 1.
pub(crate) const TYPICAL: ImportSettings<'static> = ImportSettings {
    differentiate: whaam_train::backpropagate,
    widens: false,
    ops: &[],
    seed: 0,
    assume: Assume::TypicalLengths,
    trains: false,
    ranks: 1,
    sum_over_shares: None,
    dialect: None,
    watched: &[],
    outputs_effects: false,
    appends_to_cache: false,
};

impl Model {
    /// Reads a model, with any external data in its folder.
    ///
    /// `path` may also be a folder as Optimum, Transformers.js or ONNX Runtime GenAI writes it, whose
    /// tokenizer is then used for text. An encoder and a decoder in separate files become one model.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() {
            let folder = Folder::open(path)?;
            let file = path.join(&folder.model_file);
            let model = Self::new(folder.read_model(path)?, Some(file));
            return Ok(Self { folder: Some(folder), ..model });
        }
        Ok(Self::new(Document::open(path)?, Some(path.into())))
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
            folder: None,
            identity: Arc::default(),
            has_new_gradients: false,
            with_earlier_head: None,
        }
    }

    /// The inputs that a run needs.
    pub fn inputs(&self) -> Vec<TensorInfo> {
        self.document.inputs().into_iter().map(TensorInfo::new).collect()
    }

    /// The outputs.
    pub fn outputs(&self) -> Vec<TensorInfo> {
        self.document.outputs().into_iter().map(TensorInfo::new).collect()
    }

    /// Every stored float tensor and quantised weight, and whether it trains, after the repairs that the file attests.
    pub fn parameters(&self) -> Vec<Parameter> {
        match self.repaired(Repair::Proven) {
            Ok(repaired) => repaired.model.stored_parameters(),
            Err(_) => self.stored_parameters(),
        }
    }

    /// Writes the model atomically. Weights over 2 GB go to a second file beside it.
    ///
    /// A model that was loaded as a folder is written as one, unless `path` ends in `.onnx`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with_warning(path.as_ref()).map(drop)
    }

    /// The model as the bytes of one file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.to_export()?.model.document.to_bytes()
    }

    /// What [`save`](Self::save) writes. It differs from this model only after
    /// [`grad`](crate::grad), whose gradients it spells out in standard ops, or else warns.
    #[doc(hidden)]
    pub fn to_export(&self) -> Result<Export> {
        let mut model = Self { has_new_gradients: false, ..self.clone() };
        if !self.has_new_gradients {
            return Ok(Export { model, warning: None });
        }
        match whaam_onnx::expand_gradients(&self.document, &self.table, &TYPICAL) {
            Ok(document) => {
                model = Self::new(document, self.path.clone());
                Ok(Export { model, warning: None })
            }
            // The Gradient op can stay as it is, but no file can hold one of whaam's losses.
            Err(why) if why.kind() == ErrorKind::Unsupported && !self.document.has_loss() => {
                let warning = format!(
                    "the model uses the Gradient op of ai.onnx.preview.training, which few runtimes have: {why}"
                );
                Ok(Export { model, warning: Some(warning) })
            }
            Err(error) => Err(error),
        }
    }

    /// Another model, made by editing this one.
    pub(crate) fn derived(&self, document: Document, table: ParameterTable) -> Self {
        Self {
            document,
            table,
            path: self.path.clone(),
            folder: self.folder.clone(),
            identity: Arc::default(),
            with_earlier_head: None,
            ..*self
        }
    }

    /// Like [`save`](Self::save), and returns a warning if a folder has not got all its files.
    pub(crate) fn save_with_warning(&self, path: &Path) -> Result<Option<String>> {
        let document = self.to_export()?.model.document;
        match self.folder_to_write(path) {
            Some(folder) => folder.save(&document, path),
            None => document.save(path).map(|()| None),
        }
    }

    /// The folder whose like [`save`](Self::save) writes at `path`, unless it writes a file.
    pub(crate) fn folder_to_write(&self, path: &Path) -> Option<&Folder> {
        if has_extension(path, "onnx") { None } else { self.folder.as_ref() }
    }

    /// The folder that it was loaded as, if that has a tokenizer.
    pub(crate) fn tokenizer_folder(&self) -> Option<&Path> {
        self.folder.as_ref()?.tokenizer()
    }

    pub(crate) fn repaired(&self, level: Repair) -> Result<Repaired> {
        let repaired = whaam_edit::repair(&self.document, level)?;
        let model = self.derived(repaired.document, repaired.table);
        Ok(Repaired { model, repairs: repaired.repairs })
    }

    /// The parameters as the file has them, without any repair.
    pub(crate) fn stored_parameters(&self) -> Vec<Parameter> {
        self.table.parameters.iter().map(Parameter::new).collect()
    }

    pub(crate) fn output_names(&self) -> Vec<String> {
        self.outputs().into_iter().map(|output| output.name).collect()
    }

    /// The program that computes `outputs`, imported with the [`TYPICAL`] settings.
    pub(crate) fn import(&self, outputs: &[String]) -> Result<Program> {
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

    /// Puts the file's name before an error that is the model's fault.
    pub(crate) fn naming_file(&self, error: Error) -> Error {
        match (&self.path, error.kind()) {
            (Some(path), ErrorKind::Model | ErrorKind::Unsupported) => error.within(path.display()),
            _ => error,
        }
    }
}

/// The number of values in those of `parameters` that train.
pub(crate) fn trainable_count(parameters: &[Parameter]) -> usize {
    let trainable = parameters.iter().filter(|parameter| parameter.trainable);
    trainable.map(|parameter| parameter.shape.iter().product::<usize>()).sum()
}

impl TensorInfo {
    fn new(declared: Declared) -> Self {
        let shape = declared.shape.map(|axes| axes.into_iter().map(Dimension::new).collect());
        Self { name: declared.name, dtype: declared.dtype, shape, holds: declared.holds }
    }
}

impl Dimension {
    fn new(declared: DeclaredDim) -> Self {
        match declared {
            DeclaredDim::Fixed(len) => Self::Fixed(len),
            DeclaredDim::Named(name) => Self::Named(name),
            DeclaredDim::Unnamed => Self::Unnamed,
        }
    }
}

impl Parameter {
    fn new(stored: &whaam_onnx::Parameter) -> Self {
        Self {
            name: stored.name.clone(),
            origin: stored.origin.clone(),
            shape: stored.ty.sizes().unwrap_or_default(),
            dtype: stored.quantization().map_or(stored.ty.dtype, |codes| codes.dtype),
            trainable: stored.trainable,
            reason: stored.reason.into(),
        }
    }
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

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}
