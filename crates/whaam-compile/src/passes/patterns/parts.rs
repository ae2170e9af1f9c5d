//! The pattern `concat-parts`, for the gradient of a tensor that was split.
//!
//! Autodiff writes the gradient of each part into zeros. Where the parts cover the tensor, that is a
//! concatenation, which needs no zeros and no additions:
//!
//! ```text
//! UpdateSlice[4..8](UpdateSlice[0..4](0, dleft), dright)  ->  Concat(dleft, dright)
//! ```

use whaam_ir::{Op, Val};

use super::Site;
use super::matching::is_number;

/// Each update of a chain looks at those before it, so a long chain would take quadratic time.
const MOST_PARTS: usize = 16;

struct Part<'b> {
    start: usize,
    len: usize,
    value: Val<'b>,
}

pub(super) fn concat<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let Op::UpdateSlice(last_span, _) = site.op else { return None };
    let axis = last_span.axis;
    let axis_len = site.inputs[0].dim(axis).size()?;

    let mut parts = Vec::new();
    let mut op = site.op.clone();
    let mut operands = site.inputs.to_vec();
    loop {
        // Parts that do not overlap meet only zeros, so adding is the same as replacing.
        let Op::UpdateSlice(span, _) = &op else { return None };
        if span.axis != axis || span.step != 1 {
            return None;
        }
        parts.push(Part { start: span.start.size()?, len: span.len.size()?, value: operands[1] });
        if is_number(operands[0], 0.0) {
            break;
        }
        if parts.len() == MOST_PARTS {
            return None;
        }
        (op, operands) = site.sole_definition(operands[0])?;
    }

    parts.sort_by_key(|part| part.start);
    let mut covered = 0;
    for part in &parts {
        if part.start != covered {
            return None;
        }
        covered += part.len;
    }
    let values: Vec<_> = parts.iter().map(|part| part.value).collect();
    (covered == axis_len).then(|| site.builder.op(Op::Concat(axis), &values))
}
