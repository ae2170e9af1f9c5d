//! Host ops: opaque Rust functions of whole tensors, which run on the CPU between kernels.
//!
//! They serve users' custom ops, the few ONNX ops that no formula expresses (such as those on
//! strings), and transfers between the processes of a distributed job.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Serialize, Serializer};

use crate::{Builder, Collective, Op, Result, Tensor, TensorType, TensorView, Val};

/// Takes the inputs and allocates the results.
type Run = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync;

/// Takes the inputs and the bytes of the results, and fills those.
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
        Self::from_run(name, vec![output], Arc::new(move |inputs| Ok(vec![run(inputs)?])))
    }

    /// A function that fills results whose sizes are known, and has no gradient.
    pub fn direct(
        name: &str,
        outputs: Vec<TensorType>,
        fill: impl Fn(&[TensorView<'_>], &mut [&mut [u8]]) + Send + Sync + 'static,
    ) -> Self {
        Self::from_direct(name, outputs, Arc::new(fill))
    }

    fn from_run(name: &str, outputs: Vec<TensorType>, run: Arc<Run>) -> Self {
        Self { name: name.into(), outputs, run, direct: None, collective: None, gradient: None }
    }

    fn from_direct(name: &str, outputs: Vec<TensorType>, direct: Arc<Direct>) -> Self {
        let fill = Arc::clone(&direct);
        let types = outputs.clone();
        let run = Arc::new(move |inputs: &[Tensor]| allocate_and_fill(&*fill, inputs, &types));
        Self { direct: Some(direct), ..Self::from_run(name, outputs, run) }
    }

    /// Adds a node of this op, and returns its first output.
    pub fn apply<'b>(self, builder: &'b Builder, inputs: &[Val<'b>]) -> Val<'b> {
        builder.op(Op::Host(self), inputs)
    }
}

/// Runs a direct function for a caller that has no memory of its own to offer.
fn allocate_and_fill(
    fill: &Direct,
    inputs: &[Tensor],
    types: &[TensorType],
) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for ty in types {
        results.push(Tensor::zeros(ty.dtype, &ty.sizes()?)?);
    }
    let mut result_bytes = Vec::new();
    for result in &mut results {
        result_bytes.push(result.bytes_mut()?);
    }
    let views: Vec<_> = inputs.iter().map(Tensor::view).collect();
    fill(&views, &mut result_bytes);
    Ok(results)
}

/// Functions cannot be compared, so two host ops are equal only if they share one closure.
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
