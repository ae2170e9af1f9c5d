//! Ops that are plain functions of whole tensors: those of users, and those that no formula expresses.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Serialize, Serializer};

use crate::{Builder, Op, Result, Tensor, TensorType, Val};

type Run = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync;

/// Takes a node's inputs, its outputs and their gradients, and gives the gradients of the inputs.
pub type HostGradient = dyn for<'b> Fn([&[Val<'b>]; 3]) -> Vec<Option<Val<'b>>> + Send + Sync;

/// A function that runs on the calling thread.
#[derive(Clone)]
pub struct HostOp {
    /// What plans and errors call it.
    pub name: Arc<str>,
    /// The types of its results, which are checked.
    pub outputs: Vec<TensorType>,
    /// The function.
    pub run: Arc<Run>,
    /// Its gradient rule. Without one, asking for a gradient through it is an error.
    pub gradient: Option<Arc<HostGradient>>,
}

impl HostOp {
    /// A function with one result and no gradient.
    pub fn new(
        name: &str,
        output: TensorType,
        run: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        let run = Arc::new(move |inputs: &[Tensor]| Ok(vec![run(inputs)?]));
        Self { name: name.into(), outputs: vec![output], run, gradient: None }
    }

    /// Adds a node of this op, and returns its first output.
    pub fn apply<'b>(self, b: &'b Builder, inputs: &[Val<'b>]) -> Val<'b> {
        b.op(Op::Host(self), inputs)
    }
}

impl PartialEq for HostOp {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.run, &other.run) && self.outputs == other.outputs
    }
}

impl Eq for HostOp {}

impl Hash for HostOp {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.run).addr().hash(state);
    }
}

impl fmt::Debug for HostOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Serialize for HostOp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.name)
    }
}
