//! ONNX's Gradient op: adding it to a model, and lowering it.

use whaam_ir::{Builder, Result, TensorType, Val, ensure};

use crate::node::{Node, required};
use crate::proto::{NodeProto, text};
use crate::{Attribute, Editor};

pub(crate) const DOMAIN: &str = "ai.onnx.preview.training";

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

impl Editor {
    /// Adds an output for the gradient of the sum of `y` with respect to each of `wrt`.
    pub fn gradients(&mut self, y: String, wrt: &[(&str, &TensorType)]) {
        let inputs = self.document.inputs().into_iter().map(|input| input.name);
        let zs: Vec<_> = inputs.filter(|name| wrt.iter().all(|x| x.0 != name)).collect();
        let (xs, outputs): (Vec<_>, Vec<_>) =
            wrt.iter().map(|x| (x.0.to_string(), self.fresh("grad", x.0))).unzip();
        outputs.iter().zip(wrt).for_each(|(name, x)| self.output(name, x.1));
        let mut attributes = vec![("y", Attribute::Text(y)), ("xs", Attribute::Texts(xs.clone()))];
        attributes.extend((!zs.is_empty()).then(|| ("zs", Attribute::Texts(zs.clone()))));
        self.push(NodeProto::of((DOMAIN, "Gradient"), &[xs, zs].concat(), &outputs, attributes));
    }
}
