//! Lets a model that was exported for one size of batch take any.
//!
//! The inputs get an open first axis, and so do the constant shapes that spell the batch size out,
//! such as a Reshape's `[1, 64, -1]`. Which entry of such a shape counts the examples is a guess. So
//! the result is imported and traced again, and is kept only if that shows that no examples mix.

mod places;

use std::collections::HashMap;

use whaam_ir::{DType, Result, Tensor, TensorType, ensure};
use whaam_onnx::proto::{NodeProto, ValueInfoProto, text};
use whaam_onnx::{DeclaredDim, Document, Imported};

use self::places::Places;
use crate::Editor;
use crate::parameters::batch_norm;

/// What the open axis is called.
const BATCH: &str = "examples";

/// Imports a document with all its outputs.
pub type Importer<'a> = dyn Fn(&Document) -> Result<Imported> + 'a;

/// The one size of batch that a model takes.
pub struct FixedBatch {
    /// The number of examples.
    pub size: usize,
    /// The inputs that have it as their first axis.
    pub inputs: Vec<String>,
}

impl FixedBatch {
    /// That of `document`, if it has one. The inputs called `settings` hold no examples.
    pub fn of(document: &Document, settings: &[&str]) -> Option<Self> {
        let mut size = None;
        let mut inputs = Vec::new();
        for input in document.inputs() {
            let Some(shape) = &input.shape else { continue };
            let is_switch = input.dtype == Some(DType::Bool) && shape.len() == 1;
            if is_switch || settings.contains(&input.name.as_str()) {
                continue;
            }
            match shape.first() {
                None => {}
                Some(&DeclaredDim::Fixed(len @ 1..)) if *size.get_or_insert(len) == len => {
                    inputs.push(input.name);
                }
                Some(_) => return None,
            }
        }
        Some(Self { size: size?, inputs })
    }

    /// `document` for any number of examples. The error says what ties it to its size.
    pub fn lift(&self, document: &Document, import: &Importer<'_>) -> Result<Document> {
        let fixed = import(&in_evaluation_mode(document))?;
        let guessed = Places::guess(&fixed.program, &self.inputs, self.size)?;
        let mut tensors = HashMap::new();
        for (name, value) in &fixed.names {
            let ty = fixed.program.graph.ty(*value).clone();
            tensors.insert(name.as_str(), FixedTensor { ty, axis: guessed.axis(*value) });
        }

        let mut lifter = Lifter::new(document, self, tensors);
        for (position, node) in document.graph().node.iter().enumerate() {
            let inputs = lifter.inputs_for(node)?;
            lifter.editor.document.graph_mut().node[position].input = inputs;
        }
        let lifted = lifter.editor.document;

        let open = import(&in_evaluation_mode(&lifted))?;
        let proven = Places::prove(&open.program, &self.inputs)?;
        let outputs = open.program.entries[0].outputs.iter().zip(&fixed.program.entries[0].outputs);
        for (name, (&new, &old)) in document.graph().output_names().into_iter().zip(outputs) {
            ensure!(
                proven.shape_for(new, self.size)? == guessed.shape_for(old, self.size)?,
                Unsupported,
                "the shape of the output '{name}' would change"
            );
        }
        Ok(lifted)
    }
}

/// In training, BatchNorm mixes examples on purpose, and dropout numbers its draws through the batch.
fn in_evaluation_mode(document: &Document) -> Document {
    let mut document = document.clone();
    document.graph_mut().visit_nodes(|node| {
        batch_norm::freeze(node);
        if node.is("Dropout") {
            node.input.truncate(1);
        }
    });
    document
}

/// A tensor of the model as it was exported.
struct FixedTensor {
    ty: TensorType,
    /// The axis that seems to hold the examples, if it depends on them.
    axis: Option<usize>,
}

/// Rewrites the nodes that spell out the batch size.
struct Lifter<'a> {
    editor: Editor,
    fixed: &'a FixedBatch,
    tensors: HashMap<&'a str, FixedTensor>,
    /// The name of a vector that holds the number of examples.
    count: Option<String>,
}

impl<'a> Lifter<'a> {
    fn new(
        document: &Document,
        fixed: &'a FixedBatch,
        tensors: HashMap<&'a str, FixedTensor>,
    ) -> Self {
        let mut document = document.clone();
        let graph = document.graph_mut();
        graph.value_info.clear();
        for input in &mut graph.input {
            if fixed.inputs.iter().any(|name| name == text(&input.name)) {
                open_first_axis(input);
            }
        }
        Self { editor: Editor::new(document), fixed, tensors, count: None }
    }

    /// The inputs that `node` needs in the lifted model.
    fn inputs_for(&mut self, node: &NodeProto) -> Result<Vec<String>> {
        const RESIZE_SIZES: usize = 3;
        const INITIAL_STATES: [usize; 2] = [5, 6];

        let mut inputs = node.input.clone();
        let made = node.output.iter().find_map(|name| self.tensors.get(name.as_str()));
        let Some(FixedTensor { ty, axis: Some(axis) }) = made else { return Ok(inputs) };
        let ty = ty.clone();
        let axis = *axis;

        let shape_position = match text(&node.op_type) {
            "Reshape" | "Expand" => 1,
            "Resize" => RESIZE_SIZES,
            "Concat" => {
                for input in &mut inputs {
                    self.repeat_if_shared(input, ty.rank(), axis)?;
                }
                return Ok(inputs);
            }
            "LSTM" | "GRU" | "RNN" => {
                let batch_axis = usize::from(node.int("layout").unwrap_or(0) == 0);
                for position in INITIAL_STATES {
                    if let Some(state) = inputs.get_mut(position) {
                        self.repeat_if_shared(state, 3, batch_axis)?;
                    }
                }
                return Ok(inputs);
            }
            _ => return Ok(inputs),
        };

        let shape = node.operand(shape_position);
        let names_every_axis = match self.tensors.get(shape) {
            Some(tensor) => tensor.ty.sizes().is_ok_and(|sizes| sizes == [ty.rank()]),
            None => !shape.is_empty(),
        };
        if names_every_axis && let Some(len) = ty.shape[axis].size() {
            inputs[shape_position] =
                self.counting(shape, ty.rank(), axis, len / self.fixed.size)?;
        }
        Ok(inputs)
    }

    /// Gives each example a copy of `input`, if that is one value for all, such as a class token.
    fn repeat_if_shared(&mut self, input: &mut String, rank: usize, axis: usize) -> Result<()> {
        let tensor = self.tensors.get(input.as_str());
        let is_shared = tensor.is_none_or(|tensor| tensor.axis.is_none());
        if is_shared && !input.is_empty() && self.fixed.size == 1 {
            let ones = self.integers(&vec![1; rank])?;
            let shape = self.counting(&ones, rank, axis, 1)?;
            *input = self.editor.op("Expand", &[input, &shape], Vec::new());
        }
        Ok(())
    }

    /// The vector `shape` of `rank` entries, where the one for `axis` is `factor` times the number of
    /// examples.
    fn counting(&mut self, shape: &str, rank: usize, axis: usize, factor: usize) -> Result<String> {
        let mut kept = vec![1; rank];
        kept[axis] = 0;
        let mut factors = vec![0; rank];
        factors[axis] = factor as i64;

        let kept = self.integers(&kept)?;
        let factors = self.integers(&factors)?;
        let count = self.count()?;
        let others = self.editor.op("Mul", &[shape, &kept], Vec::new());
        let counted = self.editor.op("Mul", &[&count, &factors], Vec::new());
        Ok(self.editor.op("Add", &[&others, &counted], Vec::new()))
    }

    fn count(&mut self) -> Result<String> {
        if let Some(count) = &self.count {
            return Ok(count.clone());
        }
        let shape = self.editor.op("Shape", &[&self.fixed.inputs[0]], Vec::new());
        let first = self.integers(&[0])?;
        let count = self.editor.op("Gather", &[&shape, &first], Vec::new());
        Ok(self.count.insert(count).clone())
    }

    fn integers(&mut self, values: &[i64]) -> Result<String> {
        Ok(self.editor.constant(Tensor::new(values, &[values.len()])?))
    }
}

fn open_first_axis(input: &mut ValueInfoProto) {
    if let Some(ty) = input.r#type.as_option_mut()
        && let Some(tensor) = ty.tensor_type.as_option_mut()
        && let Some(shape) = tensor.shape.as_option_mut()
        && let Some(first) = shape.dim.first_mut()
    {
        first.dim_value = None;
        first.dim_param = Some(BATCH.into());
    }
}
