//! Attention, which reads its operands through their strides.

use whaam_compile::KernelInfo;
use whaam_compile::bind::{View, row_major};
use whaam_ir::{Attention, DType, Result};

use super::{Binder, group};
use crate::code::{Code, put};
use crate::work::Work;

const LIBRARY: &str = include_str!("../../kernels/attention.cu");
/// The rows that a block gives, and the widest head, as in the library.
const TILE: usize = 64;
pub(super) const WIDEST: usize = 256;
/// Results keep each position's heads together, as the products around attention want them.
const BY_POSITION: [usize; 4] = [0, 2, 1, 3];

fn heads(code: &mut Code, view: &View, is_written: bool) -> String {
    let data = if is_written { code.target(view) } else { code.pointer(view) };
    let [_, count, rows, columns] = [0, 1, 2, 3].map(|axis| view.shape[axis]);
    let [batch, head, row, column] = [0, 1, 2, 3].map(|axis| match view.strides[axis] {
        1 if axis == 3 => "1".into(),
        stride => code.int(stride),
    });
    format!(
        "{{{{{data}, {}, {}, {row}, {column}}}, {}, {batch}, {head}}}",
        code.int(rows),
        code.int(columns),
        code.int(count)
    )
}

/// Calls `function`, which does so many `products` the size of the scores, with a block for each tile
/// of the first of the last `written` of `operands`.
fn call(
    b: &mut Binder<'_>,
    form: Attention,
    (function, products): (&str, u64),
    operands: &[View],
    written: usize,
) {
    let (mut code, first_written) = (Code::using(LIBRARY), operands.len() - written);
    let (q, v, result) = (&operands[0].shape, &operands[2].shape, &operands[first_written].shape);
    code.grid([result[0] * result[1] * result[2].div_ceil(TILE), 1]);
    let all = Vec::from_iter(
        operands.iter().enumerate().map(|(at, view)| heads(&mut code, view, at >= first_written)),
    );
    let common =
        format!("{{{}, {}, {}}}", all[..6].join(", "), code.float(form.scale.0), form.guarded);
    put!(
        code,
        "{function}<{}>({});",
        q[3].max(v[3]).div_ceil(16),
        [&[common], &all[6..]].concat().join(", ")
    );
    let flops = [q[0], q[1], q[2], v[2], q[3] + v[3]]
        .iter()
        .fold(products, |flops, &len| flops.saturating_mul(len as u64));
    b.push(
        KernelInfo { flops, ..KernelInfo::new(b.node.op.name(), b.node) },
        Work::Launch(code.finish()),
    );
}

pub(super) fn forward(b: &mut Binder<'_>, form: Attention) -> Vec<View> {
    let results = vec![b.output_in(0, &BY_POSITION), b.output(1)];
    call(b, form, ("attention", 2), &[b.inputs(), results.clone()].concat(), 2);
    results
}

pub(super) fn backward(b: &mut Binder<'_>, form: Attention) -> Result<Vec<View>> {
    let inputs = b.inputs();
    let means = [b.allocate(DType::F32, &[&inputs[0].shape[..3], &[1]].concat(), &row_major(4))];
    group::compute(b, "AttentionGrad", [&[b.input(4), b.input(6)], &means], |_, x| {
        Ok(vec![(x[0] * x[1]).sum(&[3])])
    })?;
    let results = [0, 1, 2].map(|position| b.output_in(position, &BY_POSITION));
    call(b, form, ("attention_query_grad", 3), &[&inputs[..], &means, &results[..1]].concat(), 1);
    call(b, form, ("attention_key_grad", 4), &[&inputs[..], &means, &results[1..]].concat(), 2);
    Ok(results.into())
}
