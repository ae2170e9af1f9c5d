//! Lowers ONNX ops to core ops. Each family's file starts with its table.

/// A table of [`Operator`]s. A row is the op, the first version of its domain that has it, its
/// [`Gradient`], any [`Trait`]s, and an expression over the node `$n` that gives its leading outputs.
macro_rules! operators {
    ($n:ident: $($name:literal $since:literal $gradient:ident $($trait:ident)* => $lower:expr;)+) => {
        pub(crate) const OPERATORS: &[$crate::ops::Operator] = &[$($crate::ops::Operator {
            name: $name,
            since: $since,
            gradient: $crate::ops::Gradient::$gradient,
            traits: &[$($crate::ops::Trait::$trait),*],
            lower: |$n| Ok($crate::ops::Outputs::list($lower)),
        }),+];
    };
}

mod activations;
mod attention;
mod blocks;
mod cast;
mod control;
mod conv;
mod detection;
mod einsum;
mod elementwise;
mod graphcore;
mod images;
mod index;
mod linear;
mod loops;
mod loss;
#[cfg(test)]
mod manual;
mod microsoft;
mod ml;
mod normalize;
mod packing;
mod pool;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod rotary;
mod sampling;
mod scatter;
mod select;
mod sequence;
mod shadow;
mod shape;
mod signal;
mod stateful;
mod text;
mod training;
pub(crate) mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

pub(crate) use random::is_random;
use whaam_ir::{DType, Error, Result, Val, error};

use crate::import::dialect::DialectNode;
use crate::import::node::Node;
use crate::import::{custom, functions, gradient, loss as loss_node};
use crate::proto::{NodeProto, domain, text};

/// What the gradient of an op is.
#[derive(Clone, Copy)]
pub(crate) enum Gradient {
    Exact,
    /// Rounding counts as the identity.
    Through,
    /// The op is constant between its jumps.
    Zero,
    /// It maps no floats to floats.
    None,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Trait {
    /// Its formula has several steps, so narrow floats are computed in f32 and rounded once.
    Wide,
    /// It has no tuned kernel for f32, and runs as plain code on one thread.
    Plain,
}

pub(crate) struct Operator {
    name: &'static str,
    since: i64,
    #[cfg_attr(not(test), expect(dead_code, reason = "only the manual shows it"))]
    gradient: Gradient,
    traits: &'static [Trait],
    lower: for<'b> fn(&Node<'_, 'b>) -> Result<Vec<Val<'b>>>,
}

pub(crate) trait Outputs<'b> {
    fn list(self) -> Vec<Val<'b>>;
}

impl<'b> Outputs<'b> for Val<'b> {
    fn list(self) -> Vec<Val<'b>> {
        vec![self]
    }
}

impl<'b> Outputs<'b> for Vec<Val<'b>> {
    fn list(self) -> Self {
        self
    }
}

const DOMAINS: &[(&str, &[&[Operator]])] = &[
    (
        "",
        &[
            activations::OPERATORS,
            attention::OPERATORS,
            blocks::OPERATORS,
            cast::OPERATORS,
            control::OPERATORS,
            conv::OPERATORS,
            detection::OPERATORS,
            einsum::OPERATORS,
            elementwise::OPERATORS,
            images::OPERATORS,
            index::OPERATORS,
            linear::OPERATORS,
            loss::OPERATORS,
            normalize::OPERATORS,
            packing::OPERATORS,
            pool::OPERATORS,
            quantize::OPERATORS,
            random::OPERATORS,
            recurrent::OPERATORS,
            reduce::OPERATORS,
            resize::OPERATORS,
            rotary::OPERATORS,
            sampling::OPERATORS,
            scatter::OPERATORS,
            select::OPERATORS,
            sequence::OPERATORS,
            shape::OPERATORS,
            signal::OPERATORS,
            stateful::OPERATORS,
            text::OPERATORS,
        ],
    ),
    ("ai.onnx.ml", ml::TABLES),
    ("ai.onnx.preview", &[attention::preview::OPERATORS]),
    (gradient::DOMAIN, &[training::OPERATORS]),
    ("com.microsoft", microsoft::TABLES),
    ("ai.graphcore", graphcore::TABLES),
];

pub(crate) fn find(node: &NodeProto) -> Option<&'static Operator> {
    named(domain(&node.domain), text(&node.op_type))
}

/// Lowers a node of another domain as the standard op of its name in `opset`.
fn as_standard<'b>(n: &Node<'_, 'b>, opset: i64) -> Result<Vec<Val<'b>>> {
    let own = Node { opset, ..Node::new(n.scope, n.proto, n.inputs.clone()) };
    let outputs = (named("", n.op_type()).ok_or_else(|| refusal(n.proto))?.lower)(&own);
    n.ignore(&own.asked.take());
    outputs
}

fn named(domain: &str, name: &str) -> Option<&'static Operator> {
    static BY_NAME: LazyLock<HashMap<&str, HashMap<&str, &Operator>>> = LazyLock::new(|| {
        let by_name = |tables: &[&'static [Operator]]| {
            tables.iter().copied().flatten().map(|op| (op.name, op)).collect()
        };
        DOMAINS.iter().map(|&(domain, tables)| (domain, by_name(tables))).collect()
    });
    BY_NAME.get(domain)?.get(name).copied()
}

/// The domain and the name of each op, with the first version that has it.
pub fn supported() -> impl Iterator<Item = (&'static str, &'static str, i64)> {
    DOMAINS.iter().flat_map(|&(domain, tables)| {
        tables.iter().copied().flatten().map(move |op| (domain, op.name, op.since))
    })
}

/// The error for a node that [`find`] does not know.
pub(crate) fn refusal(node: &NodeProto) -> Error {
    match (text(&node.op_type), domain(&node.domain)) {
        (op, "") => error!(Unsupported, "the op {op} is not supported"),
        (op, domain) => {
            error!(Unsupported, "the op {op} of the domain '{domain}' is not supported")
        }
    }
}

/// The node's leading outputs.
pub(crate) fn lower<'b>(n: Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (context, own_domain) = (n.scope.context, domain(&n.proto.domain));
    let is_named = |op: &&custom::CustomOp| {
        op.name == n.op_type() && domain(&Some(op.domain.clone())) == own_domain
    };
    if let Some(op) = context.settings.ops.iter().find(is_named) {
        return custom::lower(&n, op);
    }
    if loss_node::is_loss(n.proto) {
        return loss_node::lower_loss(&n);
    }
    let op = match (find(n.proto), context.functions.find(n.proto)) {
        (Some(op), function) if function.is_none() || own_domain.is_empty() => op,
        (_, Some(function)) => return functions::call(&n, function),
        _ => return Err(refusal(n.proto)),
    };
    match context.settings.dialect {
        Some(dialect) => dialect.lower(DialectNode::new(n, op)),
        None => lower_built_in(n, op),
    }
}

/// Lowers a node by its row of the tables.
pub(crate) fn lower_built_in<'b>(mut n: Node<'_, 'b>, op: &Operator) -> Result<Vec<Val<'b>>> {
    let narrow = n
        .optional(0)
        .filter(|x| op.traits.contains(&Trait::Wide) && x.dtype().is_float())
        .map(Val::dtype);
    if narrow.is_some() {
        n.inputs.iter_mut().flatten().for_each(|x| *x = x.widened());
    }
    let outputs = (op.lower)(&n)?;
    // A hint about memory from the first opset.
    n.ignore(&["consumed_inputs"]);
    n.refuse_other_attributes()?;
    let rounded = |y: Val<'b>| {
        narrow
            .filter(|dtype| dtype.size() < 4 && y.dtype() == DType::F32)
            .map_or(y, |dtype| y.cast(dtype))
    };
    Ok(outputs.into_iter().map(rounded).collect())
}
