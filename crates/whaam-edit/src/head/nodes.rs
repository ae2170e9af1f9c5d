//! An index for walking a document's main graph backwards, from an output.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use whaam_ir::{DType, Tensor};
use whaam_onnx::proto::{NodeProto, text};
use whaam_onnx::{Document, dtype_code};

/// The most steps that all walks on one index take together. A graph with a cycle is only refused
/// later, so they need a limit. An ensemble of a thousand classifiers stays far below it.
const MOST_STEPS: usize = 1 << 18;

pub(crate) struct Nodes<'g> {
    pub document: &'g Document,
    producers: HashMap<&'g str, &'g NodeProto>,
    initializers: HashSet<&'g str>,
    stored: HashMap<&'g str, &'g Tensor>,
    steps: Cell<usize>,
}

/// What a node that keeps the meaning of a tensor does to it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wrapping {
    /// Nothing.
    Copy,
    /// It gives the elements another shape or order.
    View,
    /// It converts them to another type of float, or quantises or dequantises them.
    Rounding,
    /// It keeps them within constant bounds.
    Clip,
}

/// A node that keeps the meaning of its `input`.
#[derive(Clone, Copy)]
pub(crate) struct Wrapper<'g> {
    pub node: &'g NodeProto,
    pub input: &'g str,
    pub wrapping: Wrapping,
}

impl<'g> Nodes<'g> {
    pub fn new(document: &'g Document) -> Self {
        let mut producers = HashMap::new();
        for node in &document.graph().node {
            // An empty name stands for an output or an input that is left out.
            for output in node.output.iter().filter(|output| !output.is_empty()) {
                producers.insert(output.as_str(), node);
            }
        }
        Self {
            document,
            producers,
            initializers: document.graph().stored_names().collect(),
            stored: document.stored().collect(),
            steps: Cell::new(0),
        }
    }

    /// The node that computes `name`.
    pub fn producer(&self, name: &str) -> Option<&'g NodeProto> {
        self.steps.set(self.steps.get() + 1);
        if self.steps.get() > MOST_STEPS {
            return None;
        }
        self.producers.get(name).copied()
    }

    /// The node that computes `name`, if it is an `op_type`.
    pub fn made_by(&self, name: &str, op_type: &str) -> Option<&'g NodeProto> {
        self.producer(name).filter(|node| node.is(op_type))
    }

    /// The value of an initializer or of a Constant node.
    pub fn value(&self, name: &str) -> Option<Tensor> {
        let name = self.behind(name, "Identity");
        if let Some(&stored) = self.stored.get(name) {
            return Some(stored.clone());
        }
        let attribute = self.made_by(name, "Constant")?.attribute.first()?;
        match attribute.f {
            Some(number) => Tensor::new(&[number], &[]).ok(),
            None => attribute.t.as_option()?.decode().ok(),
        }
    }

    /// The value of a constant that is a single number.
    pub fn number(&self, mut name: &'g str) -> Option<f64> {
        while let Some(node) = self.producer(name)
            && (node.is("Cast") || node.is("CastLike"))
        {
            name = node.operand(0);
        }
        let value = self.value(name)?;
        (value.count() == 1 && value.dtype().is_plain()).then(|| value.floats()[0])
    }

    /// Whether the file holds the values of `name`, though maybe in another type or shape.
    pub fn is_constant(&self, mut name: &'g str) -> bool {
        while let Some(node) = self.producer(name) {
            match text(&node.op_type) {
                "Constant" => return true,
                "Identity" | "Cast" | "CastLike" | "Reshape" | "Transpose" | "Squeeze"
                | "Unsqueeze" | "QuantizeLinear" | "DequantizeLinear" => name = node.operand(0),
                _ => return false,
            }
        }
        self.initializers.contains(name)
    }

    /// Of the two operands of `node`, the one that is not constant, if the other is.
    pub fn beside_constant(&self, node: &'g NodeProto) -> Option<&'g str> {
        let [left, right] = &node.input[..] else { return None };
        if self.is_constant(right) {
            Some(left)
        } else if self.is_constant(left) {
            Some(right)
        } else {
            None
        }
    }

    /// `name`, traced back through any nodes of one `op_type`.
    pub fn behind<'n>(&self, mut name: &'n str, op_type: &str) -> &'n str
    where
        'g: 'n,
    {
        while let Some(node) = self.made_by(name, op_type) {
            name = node.operand(0);
        }
        name
    }

    /// The node that computes `name`, if it keeps the meaning of its input.
    pub fn wrapper(&self, name: &str) -> Option<Wrapper<'g>> {
        let node = self.producer(name).filter(|node| node.result() == name)?;
        let mut input = node.operand(0);
        let wrapping = match text(&node.op_type) {
            "Identity" | "Dropout" => Wrapping::Copy,
            "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" | "Transpose" => Wrapping::View,
            "Cast" if casts_to_float(node) => Wrapping::Rounding,
            "CastLike" | "QuantizeLinear" | "DequantizeLinear" => Wrapping::Rounding,
            "Clip" => Wrapping::Clip,
            // TensorFlow spells a clip as a Min and a Max.
            "Min" | "Max" => {
                input = self.beside_constant(node)?;
                Wrapping::Clip
            }
            _ => return None,
        };
        Some(Wrapper { node, input, wrapping })
    }

    /// `name`, traced back through all wrappers.
    pub fn unwrapped(&self, mut name: &'g str) -> &'g str {
        while let Some(wrapper) = self.wrapper(name) {
            name = wrapper.input;
        }
        name
    }
}

fn casts_to_float(cast: &NodeProto) -> bool {
    let floats = [DType::F32, DType::F64, DType::F16, DType::BF16];
    floats.into_iter().any(|dtype| dtype_code(dtype).map(i64::from) == cast.int("to"))
}
