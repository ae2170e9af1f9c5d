//! ONNX's Gradient op: adding it to a model, and lowering it.

use whaam_ir::{Builder, Result, Val, ensure};

use crate::import::node::{Node, required};
use crate::proto::{NodeProto, text};

/// The domain of the Gradient op.
pub const DOMAIN: &str = "ai.onnx.preview.training";

/// Adds the gradients of some seeded values with respect to others. Autodiff lives in a later crate.
pub type Differentiate =
    for<'b> fn(&'b Builder, &[(Val<'b>, Val<'b>)], &[Val<'b>]) -> Result<Vec<Option<Val<'b>>>>;

pub(crate) fn is_gradient(node: &NodeProto) -> bool {
    text(&node.domain) == DOMAIN && text(&node.op_type) == "Gradient"
}

/// The names in an attribute of `node`, if that is a Gradient.
pub(crate) fn names<'n>(node: &'n NodeProto, attribute: &'n str) -> impl Iterator<Item = &'n str> {
    let attributes =
        node.attribute.iter().filter(move |own| is_gradient(node) && text(&own.name) == attribute);
    attributes
        .flat_map(|own| own.strings.iter().chain(&own.s))
        .filter_map(|name| str::from_utf8(name).ok())
}

pub(crate) fn lower<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    ensure!(
        n.scope.is_main(),
        Unsupported,
        "a Gradient inside a subgraph or a function is not supported"
    );
    let (xs, zs) = (n.strings("xs")?, n.strings("zs")?);
    ensure!(
        n.proto.input == [&xs[..], &zs].concat(),
        Unsupported,
        "a gradient at other values than xs and zs is not supported"
    );
    let y = n.scope.look_up(&required(n.string("y")?, "y")?)?;
    let wrt = &n.inputs_from(0)?[..xs.len()];
    for x in wrt.iter().chain([&y]) {
        ensure!(x.dtype().is_float(), Model, "only floats have gradients, found {}", x.ty());
    }
    let gradients =
        (n.scope.context.settings.differentiate)(n.b, &[(y, n.b.full(&y.ty(), 1.0))], wrt)?;
    Ok(gradients
        .into_iter()
        .zip(wrt)
        .map(|(gradient, x)| gradient.unwrap_or_else(|| x.zeros_like()))
        .collect())
}
