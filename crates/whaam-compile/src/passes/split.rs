//! The pass `split-matmuls`, which computes a matmul in pieces if the model asks for that with
//! PopART's `__serialize_matmul_*` attributes.
//!
//! A split by rows or columns writes each piece into its slice of the result. A split by depth, the
//! summed axis, adds each piece to the one before. The pass runs after autodiff, whose matmuls
//! inherit the split.

use std::collections::HashMap;

use whaam_ir::{Builder, Combine, Dim, Graph, MatMulAxis, Op, Result, Span, Split, Val, ValueId};

use super::decompose::decompose;
use crate::KernelSet;

pub(super) fn split_matmuls(graph: Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    if !graph.nodes().iter().any(|node| matches!(node.op, Op::MatMul(Some(_)))) {
        return Ok(graph);
    }

    let block_counts = split_tables(&graph);
    let builder = Builder::default();
    let outputs = builder.replay(&graph, &builder.inputs_like(&graph), |node, inputs| {
        if let Op::MatMul(Some(split)) = node.op {
            return Ok(vec![matmul_in_pieces(&builder, inputs, split)]);
        }
        if let Op::Gather(axis) = node.op
            && let Some(&count) = block_counts.get(&TableAxis { table: node.inputs[0], axis })
        {
            return Ok(vec![gather_in_blocks(inputs[0], axis, inputs[1], count)]);
        }
        Ok(builder.copy(node, inputs))
    })?;

    // The pieces of a half-precision matmul may have no kernel.
    decompose(&builder.finish(&outputs)?, kernels)
}

/// An `axis` of length `len`, as `count` nearly equal spans.
fn pieces(axis: usize, len: Dim, count: usize) -> impl Iterator<Item = Span> {
    let start_of = move |piece: usize| (len * piece).floor_div(count.into());
    (0..count)
        .map(move |piece| Span::new(axis, start_of(piece), start_of(piece + 1) - start_of(piece)))
}

/// The result of a MatMul on `inputs`: the left and right operands, and perhaps an addend.
fn matmul_in_pieces<'b>(builder: &'b Builder, inputs: &[Val<'b>], split: Split) -> Val<'b> {
    let right = inputs[1];
    let mut result_type = inputs[0].ty();
    result_type.shape[inputs[0].last_axis()] = right.dim(right.last_axis());

    // With a shared right operand, all of the left one's leading axes are rows.
    let merge_rows = |value: Val<'b>| {
        if right.rank() == 2 { value.flatten(value.last_axis()) } else { value }
    };
    let left = merge_rows(inputs[0]);
    let addend = inputs.get(2).copied().map(merge_rows);
    let zeros = merge_rows(builder.full(&result_type, 0.0));
    let last_axis = left.last_axis();

    let mut result = zeros;
    match split.axis {
        MatMulAxis::Depth => {
            let mut sum = addend;
            for span in pieces(last_axis, left.dim(last_axis), split.count) {
                let right_span = Span { axis: right.last_axis() - 1, ..span };
                result = matmul(builder, left.slice(span), right.slice(right_span), sum);
                sum = Some(result);
            }
        }
        MatMulAxis::Rows => {
            for span in pieces(last_axis - 1, zeros.dim(last_axis - 1), split.count) {
                let left_rows = left.slice(span);
                let addend_rows = addend.map(|addend| addend.slice(span));
                let piece = matmul(builder, left_rows, right, addend_rows);
                result = result.update_slice(span, Combine::Replace, piece);
            }
        }
        MatMulAxis::Columns => {
            for span in pieces(last_axis, zeros.dim(last_axis), split.count) {
                let right_columns = right.slice(Span { axis: right.last_axis(), ..span });
                let addend_columns = addend.map(|addend| addend.slice(span));
                let piece = matmul(builder, left, right_columns, addend_columns);
                result = result.update_slice(span, Combine::Replace, piece);
            }
        }
    }
    result.reshape(&result_type.shape)
}

fn matmul<'b>(
    builder: &'b Builder,
    left: Val<'b>,
    right: Val<'b>,
    addend: Option<Val<'b>>,
) -> Val<'b> {
    match addend {
        Some(addend) => builder.op(Op::MatMul(None), &[left, right, addend]),
        None => builder.op(Op::MatMul(None), &[left, right]),
    }
}

/// An axis of a weight, which may also be an embedding table.
#[derive(PartialEq, Eq, Hash)]
struct TableAxis {
    table: ValueId,
    axis: usize,
}

/// For each weight whose matmul is split by columns, the number of blocks. A lookup that is tied to
/// that weight reads it in the same blocks.
fn split_tables(graph: &Graph) -> HashMap<TableAxis, usize> {
    let mut block_counts = HashMap::new();
    for node in graph.nodes() {
        let Op::MatMul(Some(Split { axis: MatMulAxis::Columns, count })) = node.op else {
            continue;
        };
        let right = node.inputs[1];
        let mut columns = TableAxis { table: right, axis: graph.ty(right).rank() - 1 };
        if let Some(producer) = graph.producer(right)
            && let Op::Permute(axes) = &producer.op
        {
            columns = TableAxis { table: producer.inputs[0], axis: axes[columns.axis] };
        }
        block_counts.insert(columns, count);
    }
    block_counts
}

/// A lookup as the sum of lookups in `count` blocks. Each gives zeros for the indices outside it.
fn gather_in_blocks<'b>(table: Val<'b>, axis: usize, indices: Val<'b>, count: usize) -> Val<'b> {
    let blocks = pieces(axis, table.dim(axis), count);
    let lookups = blocks.map(|block| table.slice(block).gather(axis, indices - block.start));
    lookups.reduce(|sum, lookup| sum + lookup).expect("a split has at least one piece")
}
