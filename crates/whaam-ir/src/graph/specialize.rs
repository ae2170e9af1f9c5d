//! Fills in what a graph leaves open: whether it is training, and the sizes of its inputs.

use std::sync::Arc;

use super::{Graph, Node};
use crate::{Bindings, Builder, Dim, Error, Op, Result, Tensor, Val};

impl Graph {
    /// This graph with [`Op::IsTraining`] as a constant, in its branches and loops too.
    pub fn with_mode(mut self, is_training: bool) -> Result<Self> {
        for node in &mut self.nodes {
            if node.op == Op::IsTraining {
                node.op = Op::Const(Tensor::new(&[is_training], &[])?);
            }
        }
        self.with_bodies(|body| body.with_mode(is_training))
    }

    /// This graph with a number for every dimension.
    ///
    /// Each node is built again, so its type rule runs again on the numbers. That is where an input
    /// of the wrong size is caught.
    pub fn bound(&self, bindings: &mut Bindings) -> Result<Self> {
        self.with_dims(&mut |dim| bindings.eval(dim))
    }

    /// This graph with what `replace` gives in place of each dimension. The type rules run again.
    pub fn with_dims(&self, replace: &mut dyn FnMut(Dim) -> Result<Dim>) -> Result<Self> {
        let builder = Builder::default();
        let mut inputs = Vec::new();
        for &input in &self.inputs {
            let mut ty = self.ty(input).clone();
            for dim in &mut ty.shape {
                *dim = replace(*dim)?;
            }
            inputs.push(builder.input(ty));
        }

        let outputs = builder.replay(self, &inputs, |node, operands| {
            copy_with_dims(&builder, node, operands, replace)
        });
        outputs.and_then(|outputs| builder.finish(&outputs)).map_err(Error::blaming_inputs)
    }
}

/// Adds a copy of `node` with other dimensions in its attributes and regions.
fn copy_with_dims<'b>(
    builder: &'b Builder,
    node: &Node,
    operands: &[Val<'b>],
    replace: &mut dyn FnMut(Dim) -> Result<Dim>,
) -> Result<Vec<Val<'b>>> {
    let mut op = node.op.clone();
    for dim in op.dims_mut() {
        *dim = replace(*dim)?;
    }
    let mut regions = Vec::new();
    for region in &node.regions {
        regions.push(Arc::new(region.with_dims(replace)?));
    }
    Ok(builder.node(op, operands, regions))
}
