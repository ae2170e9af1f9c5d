//! Where each node came from, in the user's terms.
//!
//! One ONNX node lowers to many core nodes, which are then rewritten, differentiated and fused. All
//! of them inherit its origin, so that an error or a profile can still say `node 'fc1' (Gemm)`.

use std::fmt;
use std::sync::Arc;

use crate::Error;

/// Where a node came from. Rewrites and gradients inherit it.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// What the node computes a part of.
    pub source: Option<Arc<Source>>,
    /// The part of the training step.
    pub phase: Phase,
}

/// The part of a training step that a node belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// The model and its loss.
    #[default]
    Forward,
    /// Parts of the model that are computed again, so that their results need not be kept.
    Recompute,
    /// The gradients.
    Backward,
    /// The optimiser.
    Update,
}

/// Something that the user knows by name: an ONNX node, the loss or the optimiser.
#[derive(Debug, PartialEq, Eq)]
pub struct Source {
    /// The name.
    pub name: String,
    /// The ONNX op type, if this is an ONNX node.
    pub op_type: Option<String>,
    /// What its annotations ask of the compiler.
    pub hints: Hints,
}

/// Requests to the compiler that do not change results.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Hints {
    /// Whether the backward pass computes the results again or keeps them. `None` leaves it open.
    pub recomputes: Option<bool>,
    /// Its stage in a pipeline.
    pub stage: Option<i64>,
    /// The names of the patterns that must leave the node alone.
    pub excluded_patterns: Vec<String>,
}

impl Origin {
    /// The origin of nodes that come from no ONNX node, such as those of the loss.
    pub fn named(name: &str, phase: Phase) -> Self {
        let source = Source { name: name.into(), op_type: None, hints: Hints::default() };
        Self { source: Some(Arc::new(source)), phase }
    }

    /// The hints of its source.
    pub fn hints(&self) -> Option<&Hints> {
        self.source.as_ref().map(|source| &source.hints)
    }

    /// Puts the name of its source before the message of `error`.
    pub fn blame(&self, error: Error) -> Error {
        match &self.source {
            Some(source) => error.within(source),
            None => error,
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.op_type {
            Some(op_type) => write!(f, "node '{}' ({op_type})", self.name),
            None => f.write_str(&self.name),
        }
    }
}
