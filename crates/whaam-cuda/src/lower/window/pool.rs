//! Max pooling and its gradient. The forward pass saves which tap won in each window, so the backward
//! pass needs neither the input nor the output.

use whaam_compile::bind::{View, channels_last};
use whaam_ir::{Result, Window};

use super::{Direction, Taps};
use crate::codegen::{Code, cuda};
use crate::lower::{Binder, emit};

/// Returns the maximum of each window, and the number of the first tap that has it. A NaN wins.
pub(crate) fn max_pool(binder: &mut Binder<'_>, window: &Window) -> Result<Vec<View>> {
    let input = binder.input(0);
    let order = channels_last(window.len() + 2);
    let maxima = binder.output_in(0, &order);
    let best_taps = binder.output_in(1, &order);

    let mut code = Code::default();
    let position = code.thread_per_position(&maxima.shape, &order);
    code.append(
        "float best = -INF;
         int best_tap = 0;",
    );
    let taps = Taps::new(window, Direction::ToInput, &input.shape)?;
    taps.for_each(&mut code, &position, &|code, tap| {
        let is_inside = &tap.is_inside;
        let element = code.element(&input, &tap.in_source);
        // Any comparison with a NaN is false. So a NaN passes the second test, and once it is the
        // best, the first test keeps it.
        cuda!(
            code,
            "float value = {is_inside} ? {element} : -INF;
             if (best == best && !(value <= best)) {{
                 best = value;
                 best_tap = tap;
             }}"
        );
    });
    let maximum = code.element_mut(&maxima, &position);
    let saved_tap = code.element_mut(&best_taps, &position);
    cuda!(
        code,
        "{maximum} = best;
         {saved_tap} = best_tap;"
    );
    emit(binder, "MaxPool", code);
    Ok(vec![maxima, best_taps])
}

/// Gives each input element the gradients of all windows in which it won.
pub(crate) fn max_pool_grad(binder: &mut Binder<'_>, window: &Window) -> Result<View> {
    let best_taps = binder.input(0);
    let dy = binder.input(1);
    let dx = binder.output_in(0, &channels_last(window.len() + 2));

    let taps = Taps::new(window, Direction::ToOutput, &dy.shape)?;
    let code = taps.sum_kernel(&dx, None, &|code, tap| {
        let best_tap = code.element(&best_taps, &tap.in_source);
        let gradient = code.element(&dy, &tap.in_source);
        format!("{best_tap} == tap ? {gradient} : 0")
    });
    emit(binder, "MaxPoolGrad", code);
    Ok(dx)
}
