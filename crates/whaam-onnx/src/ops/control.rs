//! Control flow.

use whaam_ir::{Builder, Op, Result, Val};

use crate::import::Scope;
use crate::known::Known;
use crate::node::Node;
use crate::proto::{GraphProto, text};

/// Lowers a subgraph into `b`, where the outer values called `names` are `captures`.
fn lower_body<'b>(
    b: &'b Builder,
    outer: &Scope<'_, '_>,
    body: &GraphProto,
    names: &[(&str, Option<Known>)],
    captures: &[Val<'b>],
) -> Result<Vec<Val<'b>>> {
    let mut scope = outer.nested(b);
    names
        .iter()
        .zip(captures)
        .for_each(|((name, known), &value)| scope.define(name, value, known.clone()));
    scope.lower(body, &body.output.iter().map(|output| text(&output.name)).collect::<Vec<_>>())
}

pub(super) fn branch<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (condition, branches) =
        (n.input(0)?.reshape(&[]), [n.graph("then_branch")?, n.graph("else_branch")?]);
    let captures = n
        .proto
        .captures()
        .into_iter()
        .map(|name| n.scope.look_up(name))
        .collect::<Result<Vec<_>>>()?;
    let names: Vec<_> =
        n.proto.captures().into_iter().zip(captures.iter().map(|&value| n.known(value))).collect();
    // Exporters branch on shapes, often between results of different ranks. Only one side is valid.
    if let Some(holds) = n.number(condition) {
        return lower_body(n.b, n.scope, branches[usize::from(holds == 0.0)], &names, &captures);
    }
    let region = |body| {
        n.b.region(captures.iter().map(|x| x.ty()), |b, x| lower_body(b, n.scope, body, &names, x))
    };
    let regions = branches.into_iter().map(region).collect::<Result<_>>()?;
    Ok(n.b.node(Op::If, &[&[condition], &captures[..]].concat(), regions))
}
