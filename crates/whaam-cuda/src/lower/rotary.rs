//! Rotary position embedding and its transpose. A thread turns a point, whose two coordinates lie in
//! the two halves of a head.

use whaam_compile::bind::View;
use whaam_ir::{Result, Rotary};

use super::fusion::emit_formula;
use super::{Binder, narrow};

const WIDTH_AXIS: usize = 3;

/// Returns the result, which has the layout of the input, and may take its place.
pub(super) fn lower(binder: &mut Binder<'_>, rotary: Rotary) -> Result<View> {
    let mut order = binder.input(0).order();
    order.sort_by_key(|&axis| axis == WIDTH_AXIS);
    let output = narrow::output_over(binder, 0, 0, &order);

    let operands: Vec<_> = binder.inputs().iter().flat_map(halves).collect();
    emit_formula(binder, "Rotary", &operands, &halves(&output), &|_, operands| {
        let &[a, b, cos_a, cos_b, sin_a, sin_b] = operands else {
            unreachable!("Rotary has three inputs")
        };
        if rotary.transposed {
            Ok(vec![a * cos_a + b * sin_b, b * cos_b - a * sin_a])
        } else {
            Ok(vec![a * cos_a - b * sin_a, b * cos_b + a * sin_b])
        }
    })?;
    Ok(output)
}

fn halves(view: &View) -> [View; 2] {
    let half = view.width() / 2;
    [0, half].map(|start| view.sliced(WIDTH_AXIS, start, half, 1))
}
