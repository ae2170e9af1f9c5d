//! ONNX's Gradient op: adding it to a model, and lowering it.

use std::collections::HashSet;
use std::sync::Arc;

use whaam_ir::{Builder, Result, TensorType, Val, ensure};

use crate::node::{Node, required};
use crate::proto::{
    AttributeProto, DimensionProto, GraphProto, NodeProto, OperatorSetIdProto, ValueInfoProto, text,
};
use crate::{Document, tensor};

pub(crate) const DOMAIN: &str = "ai.onnx.preview.training";

/// Adds the gradients of some seeded values with respect to others. Autodiff lives in a later crate.
pub type Differentiate =
    for<'b> fn(&'b Builder, &[(Val<'b>, Val<'b>)], &[Val<'b>]) -> Result<Vec<Option<Val<'b>>>>;

/// The names in an attribute of `node`, if that is a Gradient.
pub(crate) fn names<'n>(node: &'n NodeProto, attribute: &'n str) -> impl Iterator<Item = &'n str> {
    let attributes = node
        .attribute
        .iter()
        .filter(move |own| text(&node.domain) == DOMAIN && text(&own.name) == attribute);
    attributes
        .flat_map(|own| own.strings.iter().chain(&own.s))
        .filter_map(|name| str::from_utf8(name).ok())
}

pub(crate) fn lower<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    ensure!(
        n.op_type() == "Gradient" && n.scope.is_main,
        Unsupported,
        "the op {} of the domain '{DOMAIN}' is not supported here",
        n.op_type()
    );
    let (xs, zs) = (n.strings("xs")?, n.strings("zs")?);
    ensure!(
        n.proto.input == [&xs[..], &zs].concat(),
        Unsupported,
        "a gradient at other values than xs and zs is not supported"
    );
    let y = n.scope.look_up(&required(n.string("y")?, "y")?)?;
    let wrt = &n.all_inputs()?[..xs.len()];
    for x in wrt.iter().chain([&y]) {
        ensure!(x.dtype().is_float(), Model, "only floats have gradients, found {}", x.ty());
    }
    let gradients = (n.scope.differentiate)(n.b, &[(y, n.b.full(&y.ty(), 1.0))], wrt)?;
    Ok(gradients
        .into_iter()
        .zip(wrt)
        .map(|(gradient, x)| gradient.unwrap_or_else(|| x.zeros_like()))
        .collect())
}

fn value_info(name: &str, ty: &TensorType) -> ValueInfoProto {
    let mut info = ValueInfoProto { name: Some(name.into()), ..Default::default() };
    let tensor = info.r#type.get_or_insert_default().tensor_type.get_or_insert_default();
    tensor.elem_type = tensor::code(ty.dtype);
    let dim = |dim: &whaam_ir::Dim| DimensionProto {
        dim_value: dim.known(),
        dim_param: dim.is_symbol().then(|| dim.to_string()),
        ..Default::default()
    };
    tensor.shape.get_or_insert_default().dim = ty.shape.iter().map(dim).collect();
    info
}

fn node(domain: &str, op_type: &str, input: Vec<String>, output: Vec<String>) -> NodeProto {
    NodeProto {
        domain: Some(domain.into()),
        op_type: Some(op_type.into()),
        input,
        output,
        ..Default::default()
    }
}

fn defined_names(graph: &GraphProto) -> HashSet<String> {
    let inputs = graph.input.iter().map(|input| text(&input.name));
    let stored = graph.initializer.iter().map(|tensor| text(&tensor.name));
    inputs
        .chain(stored)
        .map(String::from)
        .chain(graph.node.iter().flat_map(|node| node.output.clone()))
        .collect()
}

impl Document {
    /// Adds an output for the gradient of the sum of `of` with respect to each of `wrt`. With a
    /// `cotangent`, a new input of that name weights the sum. Tensors come with their types.
    pub fn add_gradients(
        &mut self,
        of: (&str, &TensorType),
        wrt: &[(&str, &TensorType)],
        cotangent: Option<&str>,
    ) -> Result<()> {
        let mut zs: Vec<_> = self
            .inputs()
            .into_iter()
            .map(|input| input.name)
            .chain(cotangent.map(String::from))
            .collect();
        zs.retain(|name| wrt.iter().all(|x| x.0 != name));
        let model = Arc::make_mut(&mut self.model);
        let graph = model.graph.get_or_insert_default();
        let mut taken = defined_names(graph);
        if let Some(name) = cotangent {
            ensure!(
                !name.is_empty() && taken.insert(name.into()),
                Options,
                "the cotangent needs a new name, and '{name}' is taken"
            );
        }
        // A second derivative of x is "grad/grad/x".
        let mut fresh = |prefix: &str, name: &str| {
            let mut names = std::iter::successors(Some(format!("{prefix}/{name}")), |name| {
                Some(format!("{prefix}/{name}"))
            });
            names.find(|name| taken.insert(name.clone())).unwrap_or_default()
        };
        let mut y = of.0.to_string();
        if let Some(name) = cotangent {
            y = fresh("weighted", of.0);
            graph.input.push(value_info(name, of.1));
            graph.node.push(node("", "Mul", vec![of.0.into(), name.into()], vec![y.clone()]));
        }
        let (xs, outputs): (Vec<_>, Vec<_>) =
            wrt.iter().map(|x| (x.0.to_string(), fresh("grad", x.0))).unzip();
        graph.output.extend(outputs.iter().zip(wrt).map(|(name, x)| value_info(name, x.1)));
        let attribute = |name: &str, code: i32| AttributeProto {
            name: Some(name.into()),
            r#type: Some(code),
            ..Default::default()
        };
        let list = |name, items: &[String]| AttributeProto {
            strings: items.iter().map(|item| item.clone().into()).collect(),
            ..attribute(name, crate::node::STRINGS.0)
        };
        let mut attributes = vec![
            AttributeProto { s: Some(y.into()), ..attribute("y", crate::node::STRING.0) },
            list("xs", &xs),
        ];
        attributes.extend((!zs.is_empty()).then(|| list("zs", &zs)));
        graph.node.push(NodeProto {
            attribute: attributes,
            ..node(DOMAIN, "Gradient", [xs, zs].concat(), outputs)
        });
        if model.opset_import.iter().all(|import| text(&import.domain) != DOMAIN) {
            model.opset_import.push(OperatorSetIdProto {
                domain: Some(DOMAIN.into()),
                version: Some(1),
                ..Default::default()
            });
        }
        Ok(())
    }
}
