//! Lowers ONNX's Gradient op, by differentiating the part of the graph that is lowered already.
//!
//! The op names its tensors in attributes: `y` is differentiated with respect to those in `xs`, and
//! `zs` lists the other inputs that `y` depends on.

use whaam_ir::{Builder, Result, Val, ensure};

use crate::import::node::Node;
use crate::proto::{NodeProto, text};

/// The domain of the Gradient op.
pub const DOMAIN: &str = "ai.onnx.preview.training";

/// Reverse-mode autodiff, which lives in a crate that this one does not depend on.
///
/// It takes pairs of a value and its gradient, and the values whose gradients are wanted. It gives
/// those gradients, with `None` for one that is zero.
pub type Differentiate =
    for<'b> fn(&'b Builder, &[(Val<'b>, Val<'b>)], &[Val<'b>]) -> Result<Vec<Option<Val<'b>>>>;

/// The names of tensors in an attribute of `node`. There are none unless it is a Gradient, or one of
/// whaam's own nodes, which may differentiate too.
pub(crate) fn names<'n>(node: &'n NodeProto, attribute_name: &str) -> Vec<&'n str> {
    let mut names = Vec::new();
    let is_gradient = text(&node.domain) == DOMAIN && node.is("Gradient");
    if !is_gradient && node.loss_index().is_none() {
        return names;
    }
    for attribute in &node.attribute {
        if text(&attribute.name) == attribute_name {
            let strings = attribute.strings.iter().chain(&attribute.s);
            names.extend(strings.filter_map(|bytes| str::from_utf8(bytes).ok()));
        }
    }
    names
}

/// The gradient of the sum of `y` for each of `xs`.
pub(crate) fn lower<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    ensure!(
        n.scope.is_main(),
        Unsupported,
        "a Gradient inside a subgraph or a function is not supported"
    );
    // The standard lets the inputs be other tensors, at which the graph is evaluated again.
    let x_names = n.strings("xs")?;
    let z_names = n.strings("zs")?;
    ensure!(
        n.proto.input.iter().eq(x_names.iter().chain(&z_names)),
        Unsupported,
        "a gradient at other values than xs and zs is not supported"
    );

    let y = n.scope.look_up(&n.required_string("y")?)?;
    let xs = &n.inputs_from(0)?[..x_names.len()];
    for value in xs.iter().chain([&y]) {
        let ty = value.ty();
        ensure!(ty.dtype.is_float(), Model, "only floats have gradients, found {ty}");
    }

    let differentiate = n.scope.context.settings.differentiate;
    let ones = n.b.full(&y.ty(), 1.0);
    let gradients = differentiate(n.b, &[(y, ones)], xs)?;
    let pairs = gradients.into_iter().zip(xs);
    Ok(pairs.map(|(gradient, x)| gradient.unwrap_or_else(|| x.zeros_like())).collect())
}
