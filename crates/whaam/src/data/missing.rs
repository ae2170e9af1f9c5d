//! Finds the features that a model fills in when they are missing, and how it expects them marked.
//!
//! A scikit-learn pipeline may impute some columns and not others. So each feature is followed from
//! the inputs, through the nodes that only pick, join or rescale columns, to whatever takes it. An
//! empty cell is safe if all that take it know of missing values.

use std::collections::{HashMap, HashSet};

use whaam_data::{Marker, Number, is_missing};
use whaam_ir::{DType, Tensor};
use whaam_onnx::proto::{NodeProto, text};
use whaam_onnx::{Document, dtype_code, needed_nodes};

use crate::Result;

/// The features of a wider input are followed as one.
const MOST_FEATURES: usize = 1 << 16;
/// What an encoder calls the category of missing texts: as `fillna("")` leaves it, or as NaN prints.
const MISSING_CATEGORIES: [&str; 2] = ["", "nan"];

/// What a model expects where its data has a gap.
#[derive(Default)]
pub(crate) struct MissingValues {
    /// By input: a marker for each feature that may be missing, or a single one for all.
    markers: HashMap<String, Vec<Option<Marker>>>,
    /// By input, for each feature or for all: its [unusual categories](unusual_categories).
    categories: HashMap<String, Vec<HashSet<String>>>,
}

impl MissingValues {
    pub fn of(document: &Document) -> Result<Self> {
        let graph = document.graph();
        let mut missing = Self::default();
        if graph
            .node
            .iter()
            .all(|node| handling(node).is_none() && unusual_categories(node).is_empty())
        {
            return Ok(missing);
        }

        let mut tracer = Tracer::new(document);
        let outputs = graph.output_names();
        for node in needed_nodes(&graph.node, &outputs)? {
            tracer.visit(node);
        }
        for output in outputs {
            tracer.expose(output);
        }
        let handles_any = tracer.features.iter().any(|feature| feature.handled.is_some());
        for feature in tracer.features {
            if handles_any {
                missing.markers.entry(feature.input.clone()).or_default().push(feature.marker());
            }
            missing.categories.entry(feature.input).or_default().push(feature.categories);
        }
        Ok(missing)
    }

    /// The markers for the features of `input`, in the form that a table takes them.
    pub fn markers(&self, input: &str) -> &[Option<Marker>] {
        self.markers.get(input).map_or(&[], Vec::as_slice)
    }

    /// Whether the feature at `position` in `input` has a category that is spelled just as `cell` is,
    /// though that looks like a gap or has spaces around it.
    pub fn is_unusual_category(&self, input: &str, position: usize, cell: &str) -> bool {
        let features = self.categories.get(input);
        features.is_some_and(|features| features[position % features.len()].contains(cell))
    }

    /// Whether every feature of `input` may be missing.
    pub fn covers(&self, input: &str) -> bool {
        let markers = self.markers(input);
        !markers.is_empty() && markers.iter().all(Option::is_some)
    }
}

/// What a node does about missing values.
#[derive(Clone)]
enum Handling {
    /// It takes the marker, and its result has no trace of it.
    Replaces(Marker),
    /// It only looks for the marker, so the rest of the model is trusted to act on that.
    Detects(Marker),
}

fn handling(node: &NodeProto) -> Option<Handling> {
    let integers = |name| node.find(name).map_or(&[][..], |attribute| &attribute.ints);
    match text(&node.op_type) {
        "Imputer" if integers("imputed_value_int64s").is_empty() => {
            // ONNX's default for either marker is 0.
            let value = node.find("replaced_value_float").and_then(|attribute| attribute.f);
            Some(Handling::Replaces(Marker::Number(Number::Float(value.unwrap_or(0.0).into()))))
        }
        "Imputer" => {
            let value = node.int("replaced_value_int64").unwrap_or(0);
            Some(Handling::Replaces(Marker::Number(Number::integer(value.into()))))
        }
        "IsNaN" => Some(Handling::Detects(Marker::NAN)),
        // A converter that ignores missing values writes only zeros here.
        "TreeEnsemble" | "TreeEnsembleClassifier" | "TreeEnsembleRegressor" => {
            let routes_them = integers("nodes_missing_value_tracks_true").contains(&1);
            routes_them.then_some(Handling::Replaces(Marker::NAN))
        }
        _ => match &categories(node)[..] {
            // This is how skl2onnx's imputer of texts tests for its marker.
            [marker] if integers("values_int64s") == [1] => {
                Some(Handling::Detects(Marker::Text(marker.clone())))
            }
            known => {
                let is_known = |name: &&str| known.iter().any(|category| category == name);
                let name = MISSING_CATEGORIES.into_iter().find(is_known)?;
                Some(Handling::Replaces(Marker::Text(name.into())))
            }
        },
    }
}

/// The texts that `node` tells apart, if it is an encoder.
fn categories(node: &NodeProto) -> Vec<String> {
    let Some(list) = node.find("cats_strings").or_else(|| node.find("keys_strings")) else {
        return Vec::new();
    };
    list.strings.iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect()
}

/// The categories of `node` that reading a table would otherwise change, such as `NA` for North
/// America, or ` Private` from a file with a space after each comma.
fn unusual_categories(node: &NodeProto) -> Vec<String> {
    let mut names = categories(node);
    names.retain(|name| !name.is_empty() && (is_missing(name) || name.trim() != name));
    names
}

/// One element of an input's rows, and what has been seen to take it.
struct Feature {
    input: String,
    dtype: DType,
    handled: Option<Handling>,
    /// Whether it reaches a node that would compute on its marker as on any other value.
    is_exposed: bool,
    categories: HashSet<String>,
}

impl Feature {
    fn marker(&self) -> Option<Marker> {
        let marker = match &self.handled {
            Some(Handling::Detects(marker)) => marker.clone(),
            _ if self.is_exposed => return None,
            Some(Handling::Replaces(marker)) => marker.clone(),
            // The model drops this feature, so any value will do.
            None if self.dtype == DType::String => Marker::Text(String::new()),
            None if self.dtype.is_float() => Marker::NAN,
            None => Marker::Number(Number::Float(0.0)),
        };
        let fits = match marker {
            Marker::Text(_) => self.dtype == DType::String,
            Marker::Number(_) if marker.is_nan() => self.dtype.is_float(),
            Marker::Number(_) => self.dtype.is_plain(),
        };
        fits.then_some(marker)
    }

    fn meet(&mut self, handling: &Handling) {
        match (&self.handled, handling) {
            (Some(Handling::Detects(_)), _) => {}
            (Some(Handling::Replaces(first)), Handling::Replaces(second)) => {
                self.is_exposed |= first != second && !(first.is_nan() && second.is_nan());
            }
            _ => self.handled = Some(handling.clone()),
        }
    }
}

/// The features that a tensor holds.
#[derive(Clone)]
struct Flow {
    /// Positions in [`Tracer::features`].
    features: Vec<usize>,
    /// Whether they are the tensor's columns, in order. Otherwise any column may hold any of them.
    is_ordered: bool,
    /// Whether arithmetic has changed them, which no marker but NaN survives.
    is_rescaled: bool,
}

struct Tracer<'d> {
    features: Vec<Feature>,
    flows: HashMap<String, Flow>,
    constants: HashMap<&'d str, &'d Tensor>,
}

impl<'d> Tracer<'d> {
    fn new(document: &'d Document) -> Self {
        let mut features = Vec::new();
        let mut flows = HashMap::new();
        for input in document.inputs() {
            let Some(ty) = input.ty() else { continue };
            let width = match ty.shape[..] {
                [_] => Some(1),
                [_, width] => width.size().filter(|&width| width <= MOST_FEATURES),
                _ => None,
            };
            let first = features.len();
            for _ in 0..width.unwrap_or(1) {
                let input = input.name.clone();
                features.push(Feature {
                    input,
                    dtype: ty.dtype,
                    handled: None,
                    is_exposed: false,
                    categories: HashSet::new(),
                });
            }
            let flow = Flow {
                features: (first..features.len()).collect(),
                is_ordered: width.is_some(),
                is_rescaled: false,
            };
            flows.insert(input.name, flow);
        }
        Self { features, flows, constants: document.stored().collect() }
    }

    fn visit(&mut self, node: &NodeProto) {
        if node.is("Shape") || !node.reads().any(|name| self.flows.contains_key(name)) {
            return;
        }
        if let Some(flow) = self.flows.get(node.operand(0)) {
            for category in unusual_categories(node) {
                for &feature in &flow.features {
                    self.features[feature].categories.insert(category.clone());
                }
            }
        }
        if let Some(flow) = self.passed_on(node) {
            self.flows.insert(node.result().into(), flow);
        } else if let Some(handling) = handling(node)
            && let Some(flow) = self.flows.get(node.operand(0))
        {
            let (Handling::Replaces(marker) | Handling::Detects(marker)) = &handling;
            for &feature in &flow.features {
                if marker.is_nan() || !flow.is_rescaled {
                    self.features[feature].meet(&handling);
                } else {
                    self.features[feature].is_exposed = true;
                }
            }
        } else {
            for name in node.reads() {
                self.expose(name);
            }
        }
    }

    fn expose(&mut self, tensor: &str) {
        let Some(flow) = self.flows.get(tensor) else { return };
        for &feature in &flow.features {
            self.features[feature].is_exposed = true;
        }
    }

    /// What the result of `node` holds, if the node keeps each feature apart from the others.
    fn passed_on(&self, node: &NodeProto) -> Option<Flow> {
        let is_along_columns = matches!(node.int("axis"), Some(1 | -1));
        if (node.is("Concat") && is_along_columns) || node.is("FeatureVectorizer") {
            return Some(self.joined(node));
        }
        // An imputer of texts puts its value in with a Where, and the encoder comes after that.
        let is_traced = |position| self.flows.contains_key(node.operand(position));
        if node.is("Where") && !is_traced(0) && !is_traced(1) {
            return self.flows.get(node.operand(2)).cloned();
        }
        let flow = self.flows.get(node.operand(0))?;
        if node.reads().skip(1).any(|name| self.flows.contains_key(name)) {
            return None;
        }
        let is_float = |to| {
            [DType::F32, DType::F64].into_iter().any(|dtype| dtype_code(dtype).map(i64::from) == to)
        };
        match text(&node.op_type) {
            "Identity" | "Flatten" | "Reshape" | "Squeeze" | "Unsqueeze" => Some(flow.clone()),
            "Cast" if is_float(node.int("to")) => Some(flow.clone()),
            "Scaler" | "Add" | "Sub" | "Mul" | "Div" => {
                Some(Flow { is_rescaled: true, ..flow.clone() })
            }
            "ArrayFeatureExtractor" => Some(self.picked(flow, node.operand(1))),
            "Gather" if is_along_columns => Some(self.picked(flow, node.operand(1))),
            "Slice" => Some(Flow { is_ordered: false, ..flow.clone() }),
            _ => None,
        }
    }

    /// The operands of `node` side by side.
    fn joined(&self, node: &NodeProto) -> Flow {
        let mut joined = Flow { features: Vec::new(), is_ordered: true, is_rescaled: false };
        for name in &node.input {
            let Some(flow) = self.flows.get(name) else {
                // Its width is not known here.
                joined.is_ordered = false;
                continue;
            };
            joined.features.extend(&flow.features);
            joined.is_ordered &= flow.is_ordered;
            joined.is_rescaled |= flow.is_rescaled;
        }
        // Joining a tensor to itself again and again must not double the list each time.
        if !joined.is_ordered || joined.features.len() > MOST_FEATURES {
            joined.is_ordered = false;
            joined.features.sort_unstable();
            joined.features.dedup();
        }
        joined
    }

    /// The columns of `flow` at the positions in the tensor called `indices`.
    fn picked(&self, flow: &Flow, indices: &str) -> Flow {
        if flow.is_ordered
            && let Some(indices) = self.constants.get(indices)
        {
            let feature_at = |index| flow.features.get(usize::try_from(index).ok()?).copied();
            if let Some(features) = indices.integers().into_iter().map(feature_at).collect() {
                return Flow { features, is_ordered: true, is_rescaled: flow.is_rescaled };
            }
        }
        Flow { is_ordered: false, ..flow.clone() }
    }
}
