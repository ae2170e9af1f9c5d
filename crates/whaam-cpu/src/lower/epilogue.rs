//! Decides which nodes become stages of the product before them.

use whaam_ir::Graph;

use crate::binder::{Binder, Emit};
use crate::epilogue::FunctionSlots;
use crate::view::{InMemory, View};

/// An elementwise group overwrites the product, unless something else still reads that.
pub(super) fn elementwise(b: &mut Binder<'_>, group: &Graph) -> Option<View> {
    let (product, inputs) = (b.device.open_product.as_ref()?, b.inputs());
    let position = inputs
        .iter()
        .position(|input| product.gives(input))
        .filter(|_| b.destination(0).is_none())?;
    let (functions, order) = (product.chain(group, &inputs, position)?, inputs[position].order());
    let output = b.overwritable(position, 0, &order);
    let is_new = output.is_none();
    let output = output.unwrap_or_else(|| b.output_in(0, &order));
    b.extend_product(
        &whaam_compile::bind::group_name(group),
        &functions,
        is_new.then_some(&output),
    );
    Some(output)
}

/// Adam takes each part of a weight's gradient as it is finished, if it can update in place by then.
pub(super) fn adam(b: &mut Binder<'_>) -> Option<Vec<View>> {
    let (product, gradient, coefficients) =
        (b.device.open_product.as_ref()?, b.input(3), b.input(4));
    let state = (0..3)
        .map(|position| b.overwritable(position, position, &gradient.order()))
        .collect::<Option<Vec<_>>>()?;
    let is_free = |view: &View| {
        !product.read.contains(&view.buffer) && !product.written.contains(&view.buffer)
    };
    let is_readable =
        coefficients.is_row_major() && !product.written.contains(&coefficients.buffer);
    (product.gives(&gradient) && product.has_room(1) && is_readable && state.iter().all(is_free))
        .then(|| {
            let function = FunctionSlots::Adam {
                coefficients: coefficients.slot(),
                state: [0, 1, 2].map(|at| state[at].slot()),
                is_last_reader: b.is_last_reader(3),
            };
            b.extend_product("Adam", &[function], None);
            state
        })
}
