//! Task-aligned assignment (TOOD; Feng et al., 2021), which decides what each anchor should predict.
//!
//! An anchor is *aligned* with an object as far as it both gives its class and overlaps its box. Each
//! object takes the best aligned anchors inside it. Most values here are `[batch, objects, anchors]`.

use whaam_ir::{Activation, DType, Dim, Op, Reduction, Val};

use super::Anchors;
use super::boxes::Boxes;

/// The most anchors for one object.
const ANCHORS_PER_OBJECT: usize = 10;
/// Keeps an object that no anchor overlaps from dividing by 0.
const EPSILON: f64 = 1e-9;

/// The objects in a batch, each value as `[batch, objects, 1]`.
pub(super) struct Objects<'b> {
    pub boxes: Boxes<'b>,
    pub classes: Val<'b>,
    /// False for padding.
    pub is_real: Val<'b>,
    /// A smaller object looks for anchors as if it had this side, since it might hold none.
    pub least_side: f64,
}

/// What each anchor should predict.
pub(super) struct Assigned<'b> {
    /// `[batch, 1, anchors]`, like the weights. They are zeros for an anchor without an object.
    pub boxes: Boxes<'b>,
    /// How much each anchor counts, from 0 to 1.
    pub weights: Val<'b>,
    /// `[batch, anchors, classes]`: its weight for its object's class, and 0 for the others.
    pub class_scores: Val<'b>,
}

/// `predicted` has each anchor's box, and `logits` are `[batch, anchors, classes]`.
pub(super) fn assign<'b>(
    objects: &Objects<'b>,
    anchors: Anchors<'b>,
    predicted: Boxes<'b>,
    logits: Val<'b>,
) -> Assigned<'b> {
    let b = logits.builder;
    let one_hot =
        objects.classes.equal(b.iota(logits.last_dim()).cast(DType::F32)).cast(DType::F32);
    let scores = one_hot.matmul(logits.transpose()).apply(Activation::Sigmoid);

    let is_candidate = objects.hold(anchors) & objects.is_real;
    let overlaps = is_candidate.select(objects.boxes.complete_iou(predicted).max(0.0), 0.0);
    // Equation 9, with the exponents 0.5 and 6.
    let cubed = overlaps * overlaps * overlaps;
    let alignments = scores.sqrt() * cubed * cubed;

    let count = Dim::from(ANCHORS_PER_OBJECT).minimum(alignments.last_dim());
    let best = alignments.apply(Op::TopK { axis: 2, count, largest: true });
    let threshold = alignments.take_along(2, best).reduce(Reduction::Min, &[2]);
    let is_chosen = (alignments.at_least(threshold) & alignments.greater(0.0)).cast(DType::F32);

    // An anchor that several objects choose goes to the object that its box overlaps most.
    let is_closest = overlaps.apply(Op::ArgMax(1)).equal(b.positions(&overlaps.shape(), 1));
    let is_contested = is_chosen.sum(&[1]).greater(1.0);
    let is_assigned = is_contested.select(is_closest.cast(DType::F32), is_chosen);

    // Each object's best anchor gets the best overlap as its weight, and the others in proportion.
    let alignments = alignments * is_assigned;
    let best_overlap = (overlaps * is_assigned).reduce(Reduction::Max, &[2]);
    let best_alignment = alignments.reduce(Reduction::Max, &[2]);
    let weights = alignments * (best_overlap / (best_alignment + EPSILON));
    Assigned {
        boxes: objects.boxes.map(|side| (side * is_assigned).sum(&[1])),
        weights: weights.sum(&[1]),
        class_scores: weights.transpose().matmul(one_hot),
    }
}

impl<'b> Objects<'b> {
    /// Whether each of `anchors` is inside each object.
    fn hold(&self, anchors: Anchors<'b>) -> Val<'b> {
        let Boxes { left, top, right, bottom } = self.boxes;
        let is_between = |position: Val<'b>, start: Val<'b>, end: Val<'b>| {
            let margin = (self.least_side - (end - start)).max(0.0) * 0.5;
            position.greater(start - margin) & position.less(end + margin)
        };
        is_between(anchors.x, left, right) & is_between(anchors.y, top, bottom)
    }
}
