//! Attention, its gradient, and the rotary embedding of its queries and keys.
//!
//! All tensors are `[examples, heads, rows, columns]`. The kernels read them through their strides, so
//! the transposes around attention cost nothing, and a mask is never expanded to all heads.

use bytemuck::Pod;
use whaam_compile::bind::{View, row_major};
use whaam_ir::mask::Mask as MaskOperands;
use whaam_ir::{Attention as AttentionOp, Composite, Graph, Node, Op, Rotary as RotaryOp};
use whaam_kernels::Floats;
use whaam_kernels::attention::{
    Attention, Boundaries, Dropout, FloatHeads, GradientInputs, Gradients, Heads, MAX_WIDTH, Mask,
    Operands, Rotary,
};

use super::Binder;
use super::emit::Emit;
use super::narrow::FloatSlot;
use crate::frame::Frame;
use crate::view::{InMemory, has_negative_stride};

/// The layout of results. It keeps a token's heads together, as the matmuls around attention need.
const TOKEN_MAJOR: [usize; 4] = [0, 2, 1, 3];

// The positions of the operands, before those of the mask. The last three are the gradient's alone.
const Q: usize = 0;
const K: usize = 1;
const V: usize = 2;
const Y: usize = 3;
const STATISTICS: usize = 4;
const DY: usize = 5;

/// Whether the heads of `node` are known to fit in the kernels' scratch memory.
pub(super) fn heads_fit(graph: &Graph, node: &Node) -> bool {
    let fits = |operand: usize| {
        let width = graph.ty(node.inputs[operand]).shape[3].size();
        width.is_some_and(|width| width <= MAX_WIDTH)
    };
    fits(Q) && fits(V)
}

/// Whether the kernel of `node` can read its input at `position` in 16 bits.
pub(super) fn reads_narrow(node: &Node, position: usize) -> bool {
    let is_gradient = matches!(node.op, Op::Composite(Composite::AttentionGrad(_)));
    matches!(position, Q | K | V) || (is_gradient && matches!(position, Y | DY))
}

/// [`Heads`] with a slot in place of a slice.
#[derive(Clone, Copy)]
struct HeadsSlot {
    buffer: FloatSlot,
    offset: usize,
    /// Between examples, heads and rows. Each row is contiguous.
    strides: [usize; 3],
    row_len: usize,
}

impl HeadsSlot {
    /// The input at `position`, which is copied only if the kernels cannot follow its strides.
    fn new(binder: &mut Binder<'_>, position: usize) -> Self {
        let mut view = binder.input(position);
        let has_contiguous_rows = view.width() <= 1 || view.strides[3] == 1;
        if !has_contiguous_rows || has_negative_stride(&view) {
            // What the view repeats is copied only once.
            let mut distinct = view.clone();
            for axis in 0..3 {
                if view.repeats_along(axis) {
                    distinct = distinct.sliced(axis, 0, 1, 1);
                }
            }
            view = binder.copied(&distinct, &row_major(4)).broadcast(&view.shape);
        }
        let stride = |axis| if view.repeats_along(axis) { 0 } else { view.strides[axis] as usize };
        Self {
            buffer: FloatSlot::whole_buffer(&view),
            offset: view.offset,
            strides: [0, 1, 2].map(stride),
            row_len: view.width(),
        }
    }

    fn borrow_from<'f, T: Pod>(self, frame: &'f Frame<'_>) -> Heads<'f, T> {
        Heads { data: &frame.read(self.buffer.slot)[self.offset..], strides: self.strides }
    }

    fn borrow_floats<'f>(self, frame: &'f Frame<'_>) -> FloatHeads<'f> {
        let data = match self.buffer.read(frame) {
            Floats::F32(floats) => Floats::F32(&floats[self.offset..]),
            Floats::Narrow(narrow_type, bits) => Floats::Narrow(narrow_type, &bits[self.offset..]),
        };
        FloatHeads { data, strides: self.strides }
    }
}

/// The kernels' form of a mask. Without a `frame` it has only its strides.
fn borrow_mask<'f>(slots: MaskOperands<HeadsSlot>, frame: Option<&'f Frame<'_>>) -> Mask<'f> {
    fn borrow<'f, T: Pod>(slot: HeadsSlot, frame: Option<&'f Frame<'_>>) -> Heads<'f, T> {
        match frame {
            Some(frame) => slot.borrow_from(frame),
            None => Heads { data: &[], strides: slot.strides },
        }
    }
    Mask {
        bias: borrow(slots.bias, frame),
        keep: slots.keep.map(|slot| borrow(slot, frame)),
        boundaries: slots.boundaries.map(|slot| Boundaries {
            keys: borrow(slot, frame),
            count: slot.row_len,
            coordinates: slots.coordinates.map(|slot| borrow(slot, frame)),
        }),
    }
}

/// [`Operands`] with slots in place of slices.
#[derive(Clone, Copy)]
struct OperandSlots {
    q: HeadsSlot,
    k: HeadsSlot,
    v: HeadsSlot,
    mask: MaskOperands<HeadsSlot>,
}

impl OperandSlots {
    fn new(binder: &mut Binder<'_>, op: AttentionOp) -> Self {
        let positions: Vec<_> = (0..binder.node.inputs.len()).collect();
        Self {
            q: HeadsSlot::new(binder, Q),
            k: HeadsSlot::new(binder, K),
            v: HeadsSlot::new(binder, V),
            mask: op.mask(&positions).map(|position| HeadsSlot::new(binder, position)),
        }
    }

    fn borrow_from<'f>(self, frame: &'f Frame<'_>) -> Operands<'f> {
        Operands {
            q: self.q.borrow_floats(frame),
            k: self.k.borrow_floats(frame),
            v: self.v.borrow_floats(frame),
            mask: borrow_mask(self.mask, Some(frame)),
            dropout: self.mask.dropout.map(|slots| Dropout {
                key: slots.key.borrow_from(frame),
                first_counter: slots.first_counter.borrow_from(frame),
                ratio: slots.ratio.borrow_from(frame),
            }),
        }
    }
}

fn plan(binder: &Binder<'_>, op: AttentionOp) -> Attention {
    let q_shape = binder.input(Q).shape;
    let v_shape = binder.input(V).shape;
    Attention {
        batch: q_shape[0],
        query_heads: q_shape[1],
        key_heads: v_shape[1],
        queries: q_shape[2],
        keys: v_shape[2],
        key_width: q_shape[3],
        value_width: v_shape[3],
        scale: op.scale.0 as f32,
        is_guarded: op.guarded,
    }
}

/// Returns the result, and the statistics from which the backward pass computes the weights again.
pub(super) fn forward(binder: &mut Binder<'_>, op: AttentionOp) -> Vec<View> {
    let plan = plan(binder, op);
    let operands = OperandSlots::new(binder, op);
    let outputs = [binder.output_in(0, &TOKEN_MAJOR), binder.output(1)];
    let temporary = binder.temporary(plan.temporary_len(borrow_mask(operands.mask, None)));

    let results = outputs.each_ref().map(View::slot);
    binder.emit_with_flops("Attention", plan.flops(), move |frame, workers| {
        let [y, statistics] = results.map(|slot| frame.write(slot));
        plan.forward(workers, operands.borrow_from(frame), frame.write(temporary), y, statistics);
    });
    outputs.into()
}

/// Returns the gradients of q, k and v.
pub(super) fn backward(binder: &mut Binder<'_>, op: AttentionOp) -> Vec<View> {
    let plan = plan(binder, op);
    let operands = OperandSlots::new(binder, op);
    let y = HeadsSlot::new(binder, Y);
    let dy = HeadsSlot::new(binder, DY);
    let statistics = binder.row_major_input(STATISTICS);
    let outputs = [Q, K, V].map(|position| binder.output_in(position, &TOKEN_MAJOR));
    let temporary = binder.temporary(plan.gradient_temporary_len(borrow_mask(operands.mask, None)));

    let results = outputs.each_ref().map(View::slot);
    let flops = plan.flops().saturating_mul(2);
    binder.emit_with_flops("AttentionGrad", flops, move |frame, workers| {
        let inputs = GradientInputs {
            operands: operands.borrow_from(frame),
            y: y.borrow_floats(frame),
            statistics: frame.read(statistics),
            dy: dy.borrow_floats(frame),
        };
        let [dq, dk, dv] = results.map(|slot| frame.write(slot));
        plan.backward(workers, inputs, frame.write(temporary), Gradients { dq, dk, dv });
    });
    outputs.into()
}

pub(super) fn rotary(binder: &mut Binder<'_>, op: RotaryOp) -> View {
    let operands = [0, 1, 2].map(|position| HeadsSlot::new(binder, position));
    let output = binder.output_in(0, &TOKEN_MAJOR);
    let plan = Rotary {
        heads: output.shape[1],
        positions: output.shape[2],
        width: output.shape[3],
        is_transposed: op.transposed,
    };
    let y = output.slot();
    binder.emit("Rotary", move |frame, workers| {
        plan.run(workers, operands.map(|slot| slot.borrow_from(frame)), frame.write(y));
    });
    output
}
