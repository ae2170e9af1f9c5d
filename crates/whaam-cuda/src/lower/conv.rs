//! Convolutions as products of channels-last patches, for a few examples at a time.

use whaam_compile::bind::{View, channels_last};
use whaam_ir::{DType, Dim, Op, Result, Window};

use super::Binder;
use super::product::{addend_and_output, multiply, operand_type, padded};
use super::window::{self, Way};

/// The patches of more than one example take no more elements than this.
const MOST_PATCH_ELEMENTS: usize = 1 << 26;

/// Whether each channel of the weight `[out, in, taps...]` is a group of its own.
pub(super) fn is_depthwise(weight: &[Dim], groups: usize) -> bool {
    weight[0].size() == Some(groups) && weight[1] == Dim::ONE
}

struct Convolution<'w> {
    window: &'w Window,
    groups: usize,
    /// The spatial axes of the output.
    positions: Vec<usize>,
    /// The input channels of one group, and the length of its patch.
    channels: usize,
    depth: usize,
    /// Whether the input is its own patches.
    is_pointwise: bool,
}

impl Convolution<'_> {
    /// Images as `[groups, examples and positions, channels]`.
    fn rows(&self, b: &mut Binder<'_>, images: &View) -> View {
        let (channels, pixels) = (images.shape[1], images.permuted(&channels_last(images.rank())));
        b.reshaped(&pixels, &[images.count() / channels, self.groups, channels / self.groups])
            .permuted(&[1, 0, 2])
    }

    /// Weights as `[groups, outputs, depth]`.
    fn filters(&self, b: &mut Binder<'_>, w: &View) -> View {
        b.reshaped(
            &w.permuted(&channels_last(w.rank())),
            &[self.groups, w.shape[0] / self.groups, self.depth],
        )
    }

    /// Images as `[examples, groups, channels, spatial...]`.
    fn grouped(&self, b: &mut Binder<'_>, x: &View) -> View {
        b.reshaped(x, &[&[x.shape[0], self.groups, self.channels], &x.shape[2..]].concat())
    }

    /// Matrices of patches as `[examples, groups, channels, taps..., positions...]`.
    fn unfolded(&self, b: &mut Binder<'_>, patches: &View, examples: usize) -> View {
        let (spatial, taps) = (self.window.len(), self.depth / self.channels);
        let split = b.reshaped(
            patches,
            &[&[self.groups, examples], &self.positions[..], &[taps, self.channels]].concat(),
        );
        let axes =
            Vec::from_iter([1, 0, spatial + 3, spatial + 2].into_iter().chain(2..spatial + 2));
        window::with_taps_apart(b, &split.permuted(&axes), self.window)
    }

    /// The patches of `x`, in `room` unless they need none.
    fn patches(&self, b: &mut Binder<'_>, x: &View, room: Option<View>) -> Result<View> {
        let Some(room) = room else { return Ok(self.rows(b, x)) };
        let (grouped, unfolded) = (self.grouped(b, x), self.unfolded(b, &room, x.shape[0]));
        window::unfold(b, (self.window, 0.0), &grouped, &unfolded).map(|()| room)
    }
}

pub(super) fn lower(b: &mut Binder<'_>, window: &Window, groups: usize) -> Result<View> {
    let op = &b.node.op;
    let weight =
        if matches!(op, Op::ConvWeightGrad { .. }) { b.node.outputs[0] } else { b.node.inputs[1] };
    if is_depthwise(&b.graph.ty(weight).shape, groups) {
        return match op {
            Op::Conv { .. } => window::depthwise(b, window, Way::ToInput),
            Op::ConvInputGrad { .. } => window::depthwise(b, window, Way::ToOutput),
            _ => window::depthwise_weight_grad(b, window),
        };
    }
    let (addend, output) = addend_and_output(b, &channels_last(window.len() + 2));
    let [x, w, y] = match op {
        Op::Conv { .. } => [b.input(0), b.input(1), output.clone()],
        Op::ConvInputGrad { .. } => [output.clone(), b.input(1), b.input(0)],
        _ => [b.input(0), output.clone(), b.input(1)],
    };
    let (depth, pixels) = (w.count() / w.shape[0], y.shape[2..].iter().product::<usize>());
    let is_pointwise = window
        .iter()
        .all(|axis| (axis.size, axis.stride, axis.pads) == (1, 1, whaam_ir::Pads::NONE));
    let conv = Convolution {
        window,
        groups,
        positions: y.shape[2..].into(),
        channels: w.shape[1],
        depth,
        is_pointwise,
    };
    let (examples, filters) = (x.shape[0], conv.filters(b, &w));
    let dtype = operand_type(b, [examples * pixels, depth, w.shape[0] / groups]);
    let most = if conv.is_pointwise {
        examples
    } else {
        (MOST_PATCH_ELEMENTS / (groups * pixels * depth)).max(1)
    };
    let each = examples.div_ceil(examples.div_ceil(most));
    let stored = if matches!(op, Op::ConvInputGrad { .. }) { DType::F32 } else { dtype };
    let room = (!conv.is_pointwise).then(|| padded(b, stored, [groups, each * pixels, depth]));
    for first in (0..examples).step_by(each) {
        let count = each.min(examples - first);
        let part = |images: &View| images.sliced(0, first, count, 1);
        let (x, y, addend) = (part(&x), conv.rows(b, &part(&y)), addend.as_ref().map(part));
        match (op, room.as_ref().map(|room| room.sliced(1, 0, count * pixels, 1))) {
            (Op::Conv { .. }, room) => {
                let (patches, addend) =
                    (conv.patches(b, &x, room)?, addend.map(|addend| conv.rows(b, &addend)));
                multiply(b, dtype, [&patches, &filters.permuted(&[0, 2, 1])], addend.as_ref(), &y);
            }
            (Op::ConvInputGrad { .. }, None) => {
                let (dx, addend) = (conv.rows(b, &x), addend.map(|addend| conv.rows(b, &addend)));
                multiply(b, dtype, [&y, &filters], addend.as_ref(), &dx);
            }
            (Op::ConvInputGrad { .. }, Some(room)) => {
                multiply(b, dtype, [&y, &filters], None, &room);
                let (patches, dx) = (conv.unfolded(b, &room, count), conv.grouped(b, &x));
                let addend = addend.map(|addend| conv.grouped(b, &addend));
                window::fold(b, window, &patches, addend.as_ref(), &dx)?;
            }
            (_, room) => {
                let patches = conv.patches(b, &x, room)?;
                multiply(
                    b,
                    dtype,
                    [&y.permuted(&[0, 2, 1]), &patches],
                    (first > 0).then_some(&filters),
                    &filters,
                );
            }
        }
    }
    Ok(output)
}
