//! The losses of segmentation, which compare a class for each pixel with a mask.

use whaam_ir::{Activation, Composite, DType, Dim, IGNORED_LABEL, Op, Result, TensorType, Val};

use super::cross_entropy::{input_of, logits_with_classes_last};
use super::distillation::Matching;
use super::{Formula, LossInput, LossKind, LossTerms};

/// The name of the input that takes the masks, as `[batch, height, width]`.
pub const MASKS_INPUT: &str = "whaam.masks";

/// Keeps a class that neither side shows from dividing 0 by 0, and makes it count as right.
const DICE_SMOOTHING: f64 = 1.0;

/// A loss on two tensors: the model's scores, and its input. It judges each pixel's likeliest class.
#[derive(Debug)]
pub struct SegmentationLoss {
    /// Whether it is the soft Dice loss of Milletari et al. (2016), and not the cross-entropy.
    pub is_dice: bool,
    /// The axis of the classes: 1 or 3. Scores of three axes have none, and are those of class 1.
    pub class_axis: Option<usize>,
    /// Whether the scores are probabilities, and not logits.
    pub are_probabilities: bool,
    /// The input's axes of height and width, if the scores must be resized to those.
    pub resized_to: Option<[usize; 2]>,
}

impl Formula for SegmentationLoss {
    fn name(&self) -> &'static str {
        if self.is_dice { "dice" } else { LossKind::CROSS_ENTROPY.name() }
    }

    fn matching(&self) -> Option<Matching> {
        Some(self.class_axis.map_or(Matching::Sigmoid, |axis| Matching::Softmax { axis }))
    }

    fn targets(&self, tensors: &[TensorType]) -> Result<Vec<LossInput<'_>>> {
        let scores = &tensors[0].shape;
        let [height, width] = match self.resized_to {
            Some(axes) => axes.map(|axis| tensors[1].shape[axis]),
            None if self.class_axis == Some(1) => [scores[2], scores[3]],
            None => [scores[1], scores[2]],
        };
        let ty = TensorType::new(DType::I64, [scores[0], height, width]);
        Ok(vec![LossInput { name: MASKS_INPUT, ty }])
    }

    fn build<'b>(&self, tensors: &[Val<'b>], targets: &[Val<'b>]) -> Result<LossTerms<'b>> {
        let masks = targets[0];
        let mut logits = self.logits(tensors[0]);
        if self.resized_to.is_some() {
            logits = resized(resized(logits, 2, masks.dim(2)), 1, masks.dim(1));
        }
        let terms = if self.is_dice {
            dice(logits, masks)
        } else {
            LossKind::CROSS_ENTROPY.terms(logits, &[masks])?
        };
        Ok(LossTerms { judged: vec![logits.apply(Op::ArgMax(3))], ..terms })
    }
}

impl SegmentationLoss {
    /// `[batch, height, width, classes]`, with at least two classes.
    fn logits<'b>(&self, scores: Val<'b>) -> Val<'b> {
        let with_classes_last = |scores: Val<'b>| match self.class_axis {
            Some(axis) => logits_with_classes_last(scores, axis).widened(),
            None => scores.unsqueeze(3).widened(),
        };
        let before_sigmoid = input_of(&Activation::Sigmoid.into(), scores);
        let has_logits = !self.are_probabilities
            || before_sigmoid.is_some()
            || input_of(&Composite::Softmax.into(), scores).is_some();
        let scores = with_classes_last(before_sigmoid.unwrap_or(scores));

        let log = |probability: Val<'b>| probability.max(f64::from(f32::MIN_POSITIVE)).log();
        let logits = if has_logits { scores } else { log(scores) };
        if scores.last_dim() != Dim::ONE {
            return logits;
        }
        // The sigmoid of a single logit is its softmax beside a 0.
        let of_class_0 = if has_logits { logits.zeros_like() } else { log(1.0 - scores) };
        scores.builder.concat(&[of_class_0, logits], 3)
    }
}

/// `values` with `len` positions on `axis`, as PyTorch interpolates them without `align_corners`.
fn resized(values: Val<'_>, axis: usize, len: Dim) -> Val<'_> {
    let b = values.builder;
    let old_len = b.dim_value(values.dim(axis)).cast(DType::F32);
    let centres = (b.iota(len).cast(DType::F32) + 0.5) * (old_len / len) - 0.5;
    let centres = centres.max(0.0).min(old_len - 1.0);
    let before = centres.floor();
    let after = (before + 1.0).min(old_len - 1.0);
    let share = (centres - before).cast(values.dtype()).along(axis, values.rank());

    let low = values.gather(axis, before.cast(DType::I64));
    let high = values.gather(axis, after.cast(DType::I64));
    low + (high - low) * share
}

/// For each example, 1 less the mean over the classes of their overlap with the mask.
fn dice<'b>(logits: Val<'b>, masks: Val<'b>) -> LossTerms<'b> {
    let b = logits.builder;
    let dtype = logits.dtype();
    let labels = masks.unsqueeze(3);
    let is_counted = !labels.equal(IGNORED_LABEL as f64);
    let expected = labels.equal(b.iota(logits.last_dim())).cast(dtype);
    let predicted = logits.apply(Composite::Softmax) * is_counted.cast(dtype);

    let common = (predicted * expected).sum(&[1, 2]);
    let total = (predicted + expected).sum(&[1, 2]);
    let overlaps = (common * 2.0 + DICE_SMOOTHING) / (total + DICE_SMOOTHING);
    let sum = (1.0 - overlaps.mean(&[3])).sum_to(&[]);
    LossTerms { sum, count: b.dim_value(logits.dim(0)).cast(dtype), judged: Vec::new() }
}
