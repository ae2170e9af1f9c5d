//! Attention, which reads its operands through their strides.

use whaam_ir::Attention as Form;
use whaam_kernels::attention::{Attention, GradientInputs, Gradients, Heads, Operands};

use crate::binder::{Binder, Emit};
use crate::frame::{Frame, Slot};
use crate::view::{InMemory, View, row_major};

/// Results keep each position's heads together, as the products around attention want them.
const BY_POSITION: [usize; 4] = [0, 2, 1, 3];

#[derive(Clone, Copy)]
struct HeadsSlot {
    slot: Slot,
    offset: usize,
    strides: [usize; 3],
}

impl HeadsSlot {
    /// Copies the input only if its rows are not contiguous, and then without what it repeats.
    fn of(b: &mut Binder<'_>, position: usize) -> Self {
        let mut view = b.input(position);
        if (view.width() > 1 && view.strides[3] != 1)
            || view.strides.iter().any(|&stride| stride < 0)
        {
            let once = (0..3)
                .filter(|&axis| view.repeats_along(axis))
                .fold(view.clone(), |x, axis| x.sliced(axis, 0, 1, 1));
            view = b.copied(&once, &row_major(4)).broadcast(&view.shape);
        }
        let strides = std::array::from_fn(|axis| {
            if view.repeats_along(axis) { 0 } else { view.strides[axis] as usize }
        });
        Self { slot: view.whole_buffer(), offset: view.offset, strides }
    }

    fn read<'f>(self, frame: &'f Frame<'_>) -> Heads<'f> {
        Heads { data: &frame.read(self.slot)[self.offset..], strides: self.strides }
    }
}

fn plan(b: &mut Binder<'_>, form: Form) -> (Attention, [HeadsSlot; 4]) {
    let (q, v) = (b.input(0).shape, b.input(2).shape);
    let plan = Attention {
        batch: q[0],
        query_heads: q[1],
        key_heads: v[1],
        queries: q[2],
        keys: v[2],
        key_width: q[3],
        value_width: v[3],
        scale: form.scale.0 as f32,
        is_guarded: form.guarded,
    };
    (plan, std::array::from_fn(|position| HeadsSlot::of(b, position)))
}

fn read<'f>(slots: [HeadsSlot; 4], frame: &'f Frame<'_>) -> Operands<'f> {
    let [q, k, v, mask] = slots.map(|slot| slot.read(frame));
    Operands { q, k, v, mask }
}

pub(super) fn forward(b: &mut Binder<'_>, form: Form) -> Vec<View> {
    let (plan, operands) = plan(b, form);
    let views = [b.output_in(0, &BY_POSITION), b.output(1)];
    let (temporary, results) =
        (b.temporary(plan.temporary_len(operands[3].strides)), views.each_ref().map(View::slot));
    b.emit("Attention", plan.flops(), move |frame, workers| {
        let [y, statistics] = results.map(|slot| frame.write(slot));
        plan.forward(workers, read(operands, frame), frame.write(temporary), y, statistics);
    });
    views.to_vec()
}

pub(super) fn backward(b: &mut Binder<'_>, form: Form) -> Vec<View> {
    let (plan, operands) = plan(b, form);
    let (saved, statistics) =
        ([4, 6].map(|position| HeadsSlot::of(b, position)), b.dense_input(5).slot());
    let views = [0, 1, 2].map(|position| b.output_in(position, &BY_POSITION));
    let (temporary, results) = (
        b.temporary(plan.gradient_temporary_len(operands[3].strides)),
        views.each_ref().map(View::slot),
    );
    b.emit("AttentionGrad", plan.flops().saturating_mul(2), move |frame, workers| {
        let operands = read(operands, frame);
        let [y, dy] = saved.map(|slot| slot.read(frame));
        let inputs = GradientInputs { operands, y, statistics: frame.read(statistics), dy };
        let [dq, dk, dv] = results.map(|slot| frame.write(slot));
        plan.backward(workers, inputs, frame.write(temporary), Gradients { dq, dk, dv });
    });
    views.to_vec()
}
