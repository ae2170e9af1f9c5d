//! Computes the products that ask for it in pieces.

use std::collections::HashMap;

use whaam_ir::{Builder, Combine, Dim, Graph, MatMulAxis, Op, Result, Span, Split, Val, ValueId};

use super::decompose::decompose;
use crate::KernelSet;

/// `axis` of `x` in `count` nearly equal pieces.
pub(crate) fn pieces(axis: usize, len: Dim, count: usize) -> impl Iterator<Item = Span> {
    let edge = move |piece: usize| (len * piece).floor_div(count.into());
    (0..count).map(move |piece| Span::new(axis, edge(piece), edge(piece + 1) - edge(piece)))
}

fn split_product<'b>(inputs: &[Val<'b>], Split { axis, count }: Split) -> Val<'b> {
    let (b, left, right) = (inputs[0].builder, inputs[0], inputs[1]);
    let mut ty = left.ty();
    ty.shape[left.last_axis()] = right.dim(right.last_axis());
    // With a shared right operand, all of the left one's leading axes are rows.
    let rows = |x: Val<'b>| if right.rank() == 2 { x.flatten(x.last_axis()) } else { x };
    let (left, addend) = (rows(left), inputs.get(2).copied().map(rows));
    let (last, right_last) = (left.last_axis(), right.last_axis());
    let product = |left, right, addend: Option<Val<'b>>| {
        b.op(Op::MatMul(None), &[&[left, right], addend.as_slice()].concat())
    };
    let zeros = rows(b.full(&ty, 0.0));
    let result = match axis {
        MatMulAxis::Depth => pieces(last, left.dim(last), count).fold(addend, |sum, span| {
            Some(product(left.slice(span), right.slice(Span { axis: right_last - 1, ..span }), sum))
        }),
        MatMulAxis::Rows | MatMulAxis::Columns => {
            let along = if axis == MatMulAxis::Rows { last - 1 } else { last };
            Some(pieces(along, zeros.dim(along), count).fold(zeros, |result, span| {
                let (left, right) = match axis {
                    MatMulAxis::Rows => (left.slice(span), right),
                    _ => (left, right.slice(Span { axis: right_last, ..span })),
                };
                result.update_slice(
                    span,
                    Combine::Replace,
                    product(left, right, addend.map(|x| x.slice(span))),
                )
            }))
        }
    };
    result.unwrap_or(zeros).reshape(&ty.shape)
}

/// For each table whose product is split by columns, the axis of the table and the number of blocks.
fn split_tables(graph: &Graph) -> HashMap<(ValueId, usize), usize> {
    let table = |node: &whaam_ir::Node| {
        let Op::MatMul(Some(Split { axis: MatMulAxis::Columns, count })) = node.op else {
            return None;
        };
        let (right, columns) = (node.inputs[1], graph.ty(node.inputs[1]).rank() - 1);
        Some(match graph.producer(right).map(|view| (&view.op, &view.inputs)) {
            Some((Op::Permute(axes), source)) => ((source[0], axes[columns]), count),
            _ => ((right, columns), count),
        })
    };
    graph.nodes().iter().filter_map(table).collect()
}

pub(crate) fn split_matmuls(graph: Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    if !graph.nodes().iter().any(|node| matches!(node.op, Op::MatMul(Some(_)))) {
        return Ok(graph);
    }
    let (b, tables) = (Builder::default(), split_tables(&graph));
    let outputs = b.replay(&graph, &b.inputs_like(&graph), |node, inputs| {
        Ok(match node.op {
            Op::MatMul(Some(split)) => vec![split_product(inputs, split)],
            // A tied lookup reads the same blocks. Each gives zeros for the indices outside it.
            Op::Gather(axis) if tables.contains_key(&(node.inputs[0], axis)) => {
                let blocks = pieces(axis, inputs[0].dim(axis), tables[&(node.inputs[0], axis)]);
                let parts = blocks
                    .map(|block| inputs[0].slice(block).gather(axis, inputs[1] - block.start));
                Vec::from_iter(parts.reduce(|sum, part| sum + part))
            }
            _ => b.copy(node, inputs),
        })
    })?;
    decompose(&b.finish(&outputs)?, kernels)
}
