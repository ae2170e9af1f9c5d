//! Max pooling and its gradient. The forward pass saves which tap won in each window, so the backward
//! pass needs neither the input nor the output.

use whaam_compile::bind::{View, channels_last};
use whaam_ir::{Composite, DType, Node, Op, Result, Window};

use super::{Direction, Sum, Taps, channel_vectors, float_at, store_floats, thread_per_vector};
use crate::codegen::{Code, cuda};
use crate::lower::{Binder, emit, narrow};

/// Returns the maximum of each window, and the number of the first tap that has it. A NaN wins.
pub(crate) fn max_pool(binder: &mut Binder<'_>, window: &Window) -> Result<Vec<View>> {
    let input = binder.input(0);
    let order = channels_last(window.len() + 2);
    let maxima = narrow::output_in(binder, 0, &order);
    let best_taps = if taps_fit_bytes(binder, window) {
        binder.allocate(DType::U8, &maxima.shape, &order)
    } else {
        binder.output_in(1, &order)
    };

    let vectors = channel_vectors(binder, window, &maxima, &input);
    let mut code = Code::default();
    let position = thread_per_vector(&mut code, &maxima.shape, &order, vectors);
    let best = code.declare_vector(vectors, DType::F32);
    let best_tap = code.declare_vector(vectors, best_taps.dtype);
    code.for_each_element(vectors, |code| {
        cuda!(
            code,
            "{best}.at[in_vector] = -INF;
             {best_tap}.at[in_vector] = 0;"
        );
    });
    let taps = Taps::new(window, Direction::ToInput, &input.shape)?;
    taps.for_each_inside(&mut code, &position, vectors, &|code, tap| {
        let value = float_at(code, &input, &tap.in_source);
        // Any comparison with a NaN is false. So a NaN passes the second test, and once it is the
        // best, the first test keeps it.
        cuda!(
            code,
            "float value = {value};
             float& best = {best}.at[in_vector];
             if (best == best && !(value <= best)) {{
                 best = value;
                 {best_tap}.at[in_vector] = tap;
             }}"
        );
    });
    store_floats(&mut code, vectors, &maxima, &position, &format!("{best}.at[in_vector]"));
    if binder.is_read(1) {
        code.store_vector(vectors, &best_taps, &position, &best_tap);
    }
    emit(binder, "MaxPool", code);
    Ok(vec![maxima, best_taps])
}

/// Whether the current pool's taps may be stored in a byte each, which only its gradient can read.
fn taps_fit_bytes(binder: &Binder<'_>, window: &Window) -> bool {
    let best_taps = binder.node.outputs[1];
    let can_read_bytes = |node: &Node| {
        matches!(node.op, Op::Composite(Composite::MaxPoolGrad { .. }))
            || !node.inputs.contains(&best_taps)
    };
    window.iter().map(|axis| axis.size).product::<usize>() <= 1 << u8::BITS
        && !binder.graph.outputs.contains(&best_taps)
        && binder.graph.nodes().iter().all(can_read_bytes)
}

/// Gives each input element the gradients of all windows in which it won.
pub(crate) fn max_pool_grad(binder: &mut Binder<'_>, window: &Window) -> Result<View> {
    let best_taps = binder.input(0);
    let dy = binder.input(1);
    let dx = narrow::output_in(binder, 0, &channels_last(window.len() + 2));

    let vectors = channel_vectors(binder, window, &dx, &dy);
    let sum = Sum { target: &dx, vectors, addend: None, bounds: None };
    let taps = Taps::new(window, Direction::ToOutput, &dy.shape)?;
    let code = taps.sum_kernel(&sum, &|code, tap, total| {
        let best_tap = code.element(&best_taps, &tap.in_source);
        let gradient = float_at(code, &dy, &tap.in_source);
        format!("{best_tap} == tap ? {total} + {gradient} : {total}")
    });
    emit(binder, "MaxPoolGrad", code);
    Ok(dx)
}
