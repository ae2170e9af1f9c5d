//! Ops that are plain functions of whole tensors: those of users, and those that no formula expresses.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Serialize, Serializer};

use crate::{Builder, Collective, Op, Result, Tensor, TensorType, TensorView, Val};

type Run = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync;

type Direct = dyn Fn(&[TensorView<'_>], &mut [&mut [u8]]) + Send + Sync;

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
    /// The same function in a form that cannot fail, and works in a back end's own memory.
    pub direct: Option<Arc<Direct>>,
    /// The same function again, if it is a transfer between ranks.
    pub collective: Option<Collective>,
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
        Self {
            name: name.into(),
            outputs: vec![output],
            run,
            direct: None,
            collective: None,
            gradient: None,
        }
    }

    /// A function that fills results whose sizes are known, and has no gradient.
    pub fn direct(
        name: &str,
        outputs: Vec<TensorType>,
        fill: impl Fn(&[TensorView<'_>], &mut [&mut [u8]]) + Send + Sync + 'static,
    ) -> Self {
        let direct: Arc<Direct> = Arc::new(fill);
        let (fill, types) = (Arc::clone(&direct), outputs.clone());
        let run = Arc::new(move |inputs: &[Tensor]| {
            let results = types.iter().map(|ty| Tensor::zeros(ty.dtype, &ty.sizes()?));
            let mut results = results.collect::<Result<Vec<_>>>()?;
            let mut bytes =
                results.iter_mut().map(Tensor::bytes_mut).collect::<Result<Vec<_>>>()?;
            fill(&Vec::from_iter(inputs.iter().map(Tensor::view)), &mut bytes);
            Ok(results)
        });
        Self {
            name: name.into(),
            outputs,
            run,
            direct: Some(direct),
            collective: None,
            gradient: None,
        }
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
