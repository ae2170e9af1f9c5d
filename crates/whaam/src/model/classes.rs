//! What a model's own files say of its classes.
//!
//! | Tool | Where it keeps the names |
//! |---|---|
//! | whaam | The metadata `whaam.classes`, which wins over all others |
//! | scikit-learn | The graph |
//! | Ultralytics | The metadata `names`, as a Python dict |
//! | Transformers | `id2label` or else `label2id` in `config.json`, with `problem_type` beside it |
//! | timm | `label_names` in `config.json` |

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use whaam_ir::error;

use crate::data::literal;
use crate::model::folder::TRANSFORMERS_CONFIG;
use crate::model::metadata::Key;
use crate::{Dimension, Model, Result};

/// The metadata in which Ultralytics names the classes.
pub(crate) const ULTRALYTICS_NAMES: &str = "names";

/// The names of a classifier's outputs, in order.
#[derive(Clone)]
pub(crate) struct Classes {
    pub names: Vec<String>,
    pub source: ClassSource,
}

/// Where the names of classes come from.
#[derive(Clone, PartialEq)]
pub(crate) enum ClassSource {
    /// An earlier run of whaam, or a new head.
    Recorded,
    /// The graph, which gives them as its labels.
    Graph,
    Ultralytics,
    Config(PathBuf),
    /// The data, which says what the numbers of its labels stand for.
    Stated,
    /// Some or all are the data's, in sorted order. That is a guess, unless the model is trained on it.
    Sorted,
}

/// What Transformers says that a model was trained for.
#[derive(Clone, Copy, PartialEq, Deserialize)]
pub(crate) enum ProblemType {
    #[serde(rename = "regression")]
    Regression,
    #[serde(rename = "single_label_classification")]
    SingleLabel,
    #[serde(rename = "multi_label_classification")]
    MultiLabel,
}

/// What the tool that made a model says of its output, outside the graph.
#[derive(Default)]
pub(crate) struct Declared {
    pub classes: Option<Classes>,
    pub problem_type: Option<ProblemType>,
}

/// The keys of a `config.json` that are about the output.
#[derive(Deserialize)]
struct Config {
    id2label: Option<BTreeMap<usize, Value>>,
    label2id: Option<Value>,
    label_names: Option<Value>,
    problem_type: Option<ProblemType>,
}

impl Model {
    /// The names of the classes in the order of the output, if it has named ones. They may come from
    /// a `config.json` beside the model's file.
    pub fn classes(&self) -> Option<Vec<String>> {
        // A damaged record is reported by whatever reads labels for it.
        let mut classes = self.fixed_classes().ok()?;
        if classes.is_none() && !self.was_trained() {
            classes = self.declared(&[]).ok()?.classes;
        }
        Some(classes?.names)
    }

    /// Whether it is the result of a job. That has recorded any class names that it learnt.
    pub(crate) fn was_trained(&self) -> bool {
        self.has_recorded(Key::Loss)
    }

    /// The classes that no data can rename.
    pub(crate) fn fixed_classes(&self) -> Result<Option<Classes>> {
        if let Some(names) = self.recorded(Key::Classes)? {
            return Ok(Some(Classes { names, source: ClassSource::Recorded }));
        }
        let names = whaam_edit::class_labels(&self.document);
        Ok(names.map(|names| Classes { names, source: ClassSource::Graph }))
    }

    /// Reads the metadata of Ultralytics, or a `config.json`: the one beside the model, or else one in
    /// `other_folders`. Neither counts for a model that whaam has given another output or purpose.
    pub(crate) fn declared(&self, other_folders: &[&Path]) -> Result<Declared> {
        let is_repurposed = self.recorded_loss()?.is_some_and(|loss| !loss.kind.classifies());
        if is_repurposed || whaam_edit::has_new_head(&self.document) {
            return Ok(Declared::default());
        }
        if let Some(names) = self.ultralytics_names() {
            let classes = Classes { names, source: ClassSource::Ultralytics };
            return Ok(Declared { classes: Some(classes), problem_type: None });
        }
        for folder in self.folders().into_iter().chain(other_folders.iter().copied()) {
            let path = folder.join(TRANSFORMERS_CONFIG);
            if let Some(config) = Config::read(&path)? {
                return self.declared_in(config, path);
            }
        }
        Ok(Declared::default())
    }

    /// The file's folder. Optimum and Transformers.js keep models one below their `config.json`.
    pub(crate) fn folders(&self) -> Vec<&Path> {
        let Some(folder) = self.path.as_deref().and_then(Path::parent) else { return Vec::new() };
        let mut folders = vec![folder];
        if folder.ends_with("onnx") {
            folders.extend(folder.parent());
        }
        folders
    }

    /// Other tools may use the same key for something else, so any other form counts as none.
    pub(super) fn ultralytics_names(&self) -> Option<Vec<String>> {
        let names = in_order(literal::numbered_names(self.document.metadata(ULTRALYTICS_NAMES)?)?)?;
        are_telling(&names).then_some(names)
    }

    fn declared_in(&self, config: Config, path: PathBuf) -> Result<Declared> {
        let Config { id2label, label2id, label_names, problem_type } = config;
        let mut names = match id2label {
            Some(id2label) => in_order(as_names(id2label)).ok_or_else(|| {
                let path = path.display();
                error!(Data, "{path}: the keys of id2label are not the numbers from 0 on")
            })?,
            None => label_names.and_then(|names| timm_names(&names)).unwrap_or_default(),
        };
        // Some scripts set only this, and Transformers then fills id2label with placeholders.
        if !are_telling(&names)
            && let Some(inverted) = label2id.and_then(|label2id| inverted(&label2id))
            && are_telling(&inverted)
        {
            names = inverted;
        }
        let is_named = are_telling(&names) && problem_type != Some(ProblemType::Regression);
        if !is_named && problem_type.is_none() {
            return Ok(Declared::default());
        }
        // A backbone is often exported with the config of the classifier that it is part of.
        if names.len() > 1 && !self.has_output_axis_of(names.len()) {
            return Ok(Declared::default());
        }
        let classes = is_named.then_some(Classes { names, source: ClassSource::Config(path) });
        Ok(Declared { classes, problem_type })
    }

    /// Whether the scores have an axis of `len`, beside that of the batch.
    fn has_output_axis_of(&self, len: usize) -> bool {
        let mut outputs = self.outputs();
        if let Ok(default) = self.default_output() {
            outputs.retain(|output| output.name == default.name);
        }
        outputs.iter().any(|output| match output.shape.as_deref() {
            Some([_, axes @ ..]) if axes.contains(&Dimension::Fixed(len)) => true,
            Some([_, Dimension::Fixed(_)]) => false,
            // The file leaves it open. A model that cannot be imported fails later, with the reason.
            _ => self
                .type_of(&output.name)
                .is_ok_and(|ty| ty.shape.iter().skip(1).any(|axis| axis.size() == Some(len))),
        })
    }
}

impl Config {
    /// The file at `path`, if there is one that says anything of the output.
    fn read(path: &Path) -> Result<Option<Self>> {
        if !path.is_file() {
            return Ok(None);
        }
        let place = path.display();
        let bytes =
            std::fs::read(path).map_err(|why| error!(Io, "{place}: cannot read it: {why}"))?;
        let text = String::from_utf8_lossy(&bytes);
        // Any program may have left a file of this name.
        if !["id2label", "label2id", "label_names", "problem_type"]
            .iter()
            .any(|key| text.contains(key))
        {
            return Ok(None);
        }
        whaam_data::parse_settings(&text)
            .and_then(serde_json::from_value)
            .map_err(|why| error!(Data, "{place}: cannot read the class names in it: {why}"))
    }
}

/// Python's names may also be numbers or truth values.
fn as_names(values: BTreeMap<usize, Value>) -> BTreeMap<usize, String> {
    let as_name = |value: Value| match value {
        Value::String(name) => name,
        other => other.to_string(),
    };
    values.into_iter().map(|(class, value)| (class, as_name(value))).collect()
}

/// timm's `label_names` is a list, or a dict by number. One with gaps names only some outputs.
fn timm_names(names: &Value) -> Option<Vec<String>> {
    Vec::deserialize(names).ok().or_else(|| in_order(BTreeMap::deserialize(names).ok()?))
}

/// The names in `label2id`, if it has exactly one for each number from 0 on.
fn inverted(label2id: &Value) -> Option<Vec<String>> {
    let label2id = label2id.as_object()?;
    let mut names = BTreeMap::new();
    for (name, id) in label2id {
        // Transformers' own guide to classifying pictures writes the numbers as texts.
        let class = match id {
            Value::String(digits) => digits.parse().ok()?,
            number => usize::deserialize(number).ok()?,
        };
        names.insert(class, name.clone());
    }
    in_order(names).filter(|names| names.len() == label2id.len())
}

/// The names, if they are numbered from 0 without a gap.
fn in_order(names: BTreeMap<usize, String>) -> Option<Vec<String>> {
    names.keys().copied().eq(0..names.len()).then(|| names.into_values().collect())
}

/// Whether `names` are more than placeholders, such as `LABEL_0`, or one name for a single score.
fn are_telling(names: &[String]) -> bool {
    let is_placeholder = |(class, name): (usize, &String)| {
        matches!(name.strip_suffix(&class.to_string()), Some("LABEL_" | "class" | ""))
    };
    names.len() > 1 && !names.iter().enumerate().all(is_placeholder)
}

impl fmt::Display for ClassSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Recorded => f.write_str("the model's metadata"),
            Self::Graph => f.write_str("the model's graph"),
            Self::Ultralytics => write!(f, "the model's metadata '{ULTRALYTICS_NAMES}'"),
            Self::Config(path) => path.display().fmt(f),
            Self::Stated => f.write_str("the data's metadata"),
            Self::Sorted => f.write_str("the data"),
        }
    }
}
