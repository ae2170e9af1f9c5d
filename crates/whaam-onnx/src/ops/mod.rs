//! Lowers ONNX's ops to the core ops of the IR.
//!
//! Each file holds one family of ops, and starts with a table that has a row for each. This is the row
//! of Softsign, which ONNX has had since opset 1:
//!
//! ```text
//! "Softsign" 1 Exact Wide => softsign(n.input(0)?);
//! ```
//!
//! The expression reads the [`Node`] `n` and builds a formula of core ops, so an op needs no gradient
//! rule and no kernel of its own. This file finds the row for a node, and does what all rows share.
//!
//! # Untrusted models
//!
//! A lowering checks only what the core ops' type rules cannot. When one of those fails, the builder
//! keeps the error and the formula runs on, over placeholders of rank 0. So a lowering must not index
//! the shape of a value that it has computed, unless it calls `n.b.check()?` first. The builder's
//! module in `whaam-ir` has the rules, and `tests/test_malformed.py` tests them.

/// Defines a file's table of [`Operator`]s.
///
/// A row is the op's name, the first version of its domain that has it, its [`Gradient`], any
/// [`Trait`]s, and an expression over the node `$n` that gives a value or a `Vec` of them. These are
/// the node's leading outputs, and a model that uses a later one is refused.
macro_rules! operators {
    ($n:ident: $($name:literal $since:literal $gradient:ident $($trait:ident)* => $lower:expr;)+) => {
        pub(crate) const OPERATORS: &[$crate::ops::Operator] = &[$($crate::ops::Operator {
            name: $name,
            since: $since,
            gradient: $crate::ops::Gradient::$gradient,
            traits: &[$($crate::ops::Trait::$trait),*],
            lower: |$n| Ok($crate::ops::IntoOutputs::into_outputs($lower)),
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
mod gguf;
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
mod roi;
mod rotary;
mod sampling;
mod scatter;
mod select;
mod sequence;
mod shadow;
mod shape;
mod signal;
mod slice;
mod stateful;
mod text;
mod tfidf;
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

/// What the gradient of an op is. This only goes into the manual: the formula decides it.
#[derive(Clone, Copy)]
pub(crate) enum Gradient {
    Exact,
    /// Straight through: rounding counts as the identity.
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

/// One row of a table.
pub(crate) struct Operator {
    name: &'static str,
    /// The first version of its domain that has it.
    since: i64,
    #[cfg_attr(not(test), expect(dead_code, reason = "only the manual shows it"))]
    gradient: Gradient,
    traits: &'static [Trait],
    lower: for<'b> fn(&Node<'_, 'b>) -> Result<Vec<Val<'b>>>,
}

/// Lets the expression in a row give either one output or several.
pub(crate) trait IntoOutputs<'b> {
    fn into_outputs(self) -> Vec<Val<'b>>;
}

impl<'b> IntoOutputs<'b> for Val<'b> {
    fn into_outputs(self) -> Vec<Val<'b>> {
        vec![self]
    }
}

impl<'b> IntoOutputs<'b> for Vec<Val<'b>> {
    fn into_outputs(self) -> Self {
        self
    }
}

/// A namespace of ops, with the tables of its files.
struct Domain {
    name: &'static str,
    tables: &'static [&'static [Operator]],
}

impl Domain {
    fn operators(&self) -> impl Iterator<Item = &'static Operator> + use<> {
        self.tables.iter().copied().flatten()
    }
}

/// The name of ONNX's standard domain.
const STANDARD_DOMAIN: &str = "";

const STANDARD_TABLES: &[&[Operator]] = &[
    activations::OPERATORS,
    attention::OPERATORS,
    blocks::OPERATORS,
    cast::OPERATORS,
    control::OPERATORS,
    conv::OPERATORS,
    detection::OPERATORS,
    einsum::OPERATORS,
    elementwise::OPERATORS,
    gguf::OPERATORS,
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
    roi::OPERATORS,
    rotary::OPERATORS,
    sampling::OPERATORS,
    scatter::OPERATORS,
    select::OPERATORS,
    sequence::OPERATORS,
    shape::OPERATORS,
    signal::OPERATORS,
    slice::OPERATORS,
    stateful::OPERATORS,
    text::OPERATORS,
    tfidf::OPERATORS,
];

const DOMAINS: &[Domain] = &[
    Domain { name: STANDARD_DOMAIN, tables: STANDARD_TABLES },
    Domain { name: "ai.onnx.ml", tables: ml::TABLES },
    Domain { name: "ai.onnx.preview", tables: &[attention::preview::OPERATORS] },
    Domain { name: gradient::DOMAIN, tables: &[training::OPERATORS] },
    Domain { name: "com.microsoft", tables: microsoft::TABLES },
    Domain { name: "ai.graphcore", tables: graphcore::TABLES },
];

/// The domain and the name of each op, with the first version that has it.
pub fn supported() -> impl Iterator<Item = (&'static str, &'static str, i64)> {
    DOMAINS.iter().flat_map(|domain| domain.operators().map(|op| (domain.name, op.name, op.since)))
}

/// The row for this node's op.
pub(crate) fn find(node: &NodeProto) -> Option<&'static Operator> {
    find_by_name(domain(&node.domain), text(&node.op_type))
}

fn find_by_name(domain: &str, name: &str) -> Option<&'static Operator> {
    static BY_DOMAIN: LazyLock<HashMap<&str, HashMap<&str, &Operator>>> = LazyLock::new(|| {
        let mut by_domain = HashMap::new();
        for domain in DOMAINS {
            by_domain.insert(domain.name, domain.operators().map(|op| (op.name, op)).collect());
        }
        by_domain
    });
    BY_DOMAIN.get(domain)?.get(name).copied()
}

/// The error for a node that [`find`] does not know.
pub(crate) fn refusal(node: &NodeProto) -> Error {
    let op = text(&node.op_type);
    match domain(&node.domain) {
        STANDARD_DOMAIN => error!(Unsupported, "the op {op} is not supported"),
        domain => error!(Unsupported, "the op {op} of the domain '{domain}' is not supported"),
    }
}

/// Lowers any node, and gives its leading outputs.
///
/// A user's custom op comes before all else. A function that the model defines comes before a row of
/// the tables, but cannot replace a standard op.
pub(crate) fn lower<'b>(n: Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let context = n.scope.context;
    let node_domain = domain(&n.proto.domain);
    for op in context.settings.ops {
        if op.name == n.op_type() && domain(&Some(op.domain.clone())) == node_domain {
            return custom::lower(&n, op);
        }
    }
    if let Some(index) = n.proto.loss_index() {
        return loss_node::lower(&n, index);
    }

    let built_in = find(n.proto);
    let is_standard = built_in.is_some() && node_domain == STANDARD_DOMAIN;
    if !is_standard && let Some(function) = context.functions.find(n.proto) {
        return functions::call(&n, function);
    }
    let op = built_in.ok_or_else(|| refusal(n.proto))?;
    match context.settings.dialect {
        Some(dialect) => dialect.lower(DialectNode::new(n, op)),
        None => lower_built_in(n, op),
    }
}

/// Lowers a node by its row of the tables.
pub(crate) fn lower_built_in<'b>(mut n: Node<'_, 'b>, op: &Operator) -> Result<Vec<Val<'b>>> {
    // The first input decides whether an op computes in floats, and in which type it answers.
    let float_type = n.optional(0).map(Val::dtype).filter(|dtype| dtype.is_float());
    let mut narrow_type = None;
    if op.traits.contains(&Trait::Wide) && float_type.is_some() {
        narrow_type = float_type.filter(|dtype| dtype.size() < 4);
        for input in n.inputs.iter_mut().flatten() {
            *input = input.widened();
        }
    }

    let mut outputs = (op.lower)(&n)?;
    // A hint about memory from the first opset.
    n.ignore(&["consumed_inputs"]);
    n.refuse_other_attributes()?;
    // ONNX Runtime gives its ops further inputs without a new version of the domain.
    if domain(&n.proto.domain) == "com.microsoft" {
        n.refuse_further_inputs()?;
    }

    if let Some(narrow_type) = narrow_type {
        for output in &mut outputs {
            if output.dtype() == DType::F32 {
                *output = output.cast(narrow_type);
            }
        }
    }
    Ok(outputs)
}

/// Lowers a node of another domain as the standard op of its name in `opset`.
fn as_standard<'b>(n: &Node<'_, 'b>, opset: i64) -> Result<Vec<Val<'b>>> {
    let op = find_by_name(STANDARD_DOMAIN, n.op_type()).ok_or_else(|| refusal(n.proto))?;
    n.lower_with(opset, n.inputs.clone(), op.lower)
}
