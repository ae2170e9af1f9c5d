//! The loss of a detector that gives a box and the classes' logits for each cell of several grids.
//!
//! The centre of a cell is its *anchor*. Each object is assigned a few anchors, each with a weight for
//! how well it already does. Three terms follow, all divided by the sum of those weights:
//!
//! | Term | Paper |
//! |---|---|
//! | The binary cross-entropy of every logit, against the weight for the assigned class and else 0 | TOOD (Feng et al., 2021) |
//! | 1 less the complete IoU of an assigned anchor's box | Distance-IoU Loss (Zheng et al., 2020) |
//! | The cross-entropy of each side's distribution, against the two bins around the true distance | Generalized Focal Loss (Li et al., 2020) |

mod assignment;
mod boxes;

use whaam_ir::{Composite, DType, Dim, Result, TensorType, Val};

use self::assignment::{Objects, assign};
use self::boxes::Boxes;
use super::{Formula, LossInput, LossTerms};

/// The name of the input that takes the objects, as `[batch, objects, 6]`: the left, top, right and
/// bottom in pixels, the class or -1 for padding, and 1 for a crowd, which is not learnt.
pub const BOXES_INPUT: &str = "whaam.boxes";
const NUMBERS_PER_OBJECT: usize = 6;

// The factors of the three terms, with which YOLOv8 and YOLO11 were pretrained.
const CLASS_GAIN: f64 = 0.5;
const IOU_GAIN: f64 = 7.5;
const DISTRIBUTION_GAIN: f64 = 1.5;
/// How far below the last bin a distance is kept, so that it has a bin on each side.
const BIN_MARGIN: f64 = 0.01;

/// A loss on the model's output, which it only judges, and then on two tensors for each grid:
/// distributions of `[batch, 4 * bins, height, width]`, and logits of `[batch, classes, height, width]`.
#[derive(Debug)]
pub struct DetectionLoss {
    /// The side of each grid's cells, in pixels, from the finest to the coarsest.
    pub strides: Vec<usize>,
    /// The number of distances, in cells, that a distribution covers.
    pub bins: usize,
}

/// The anchors of all grids, each as `[1, 1, anchors]`, in pixels.
#[derive(Clone, Copy)]
struct Anchors<'b> {
    x: Val<'b>,
    y: Val<'b>,
    strides: Val<'b>,
}

impl Formula for DetectionLoss {
    fn name(&self) -> &'static str {
        "detection"
    }

    fn targets(&self, tensors: &[TensorType]) -> Result<Vec<LossInput<'_>>> {
        let objects = Dim::symbol(&format!("{BOXES_INPUT}.shape[1]"));
        let shape = [tensors[1].shape[0], objects, NUMBERS_PER_OBJECT.into()];
        Ok(vec![LossInput { name: BOXES_INPUT, ty: TensorType::new(DType::F32, shape) }])
    }

    fn build<'b>(&self, tensors: &[Val<'b>], targets: &[Val<'b>]) -> Result<LossTerms<'b>> {
        let output = tensors[0];
        let b = output.builder;
        let (grids, _) = tensors[1..].as_chunks::<2>();
        let anchors = self.anchors(grids);
        let [distances, logits] = [0, 1].map(|part| {
            b.concat(&Vec::from_iter(grids.iter().map(|grid| by_anchor(grid[part]))), 1)
        });

        // These are `[batch, anchors, 4, bins]`.
        let by_side = distances.regroup(2, 1, &[4.into(), self.bins.into()]);
        let log_probabilities = by_side.apply(Composite::LogSoftmax);
        let bins = b.iota(self.bins).cast(DType::F32);
        let means = (log_probabilities.exp() * bins).sum(&[3]).squeeze(&[3]).transpose();
        let predicted = anchors.boxes_at(means);

        let objects = self.objects(targets[0]);
        let assigned = assign(&objects, anchors, predicted.map(Val::detach), logits.detach());
        let weights = assigned.weights;

        let class_loss = (logits.softplus() - logits * assigned.class_scores).sum_to(&[]);
        let in_cells = |side: Val<'b>| side / anchors.strides;
        let overlaps = predicted.map(in_cells).complete_iou(assigned.boxes.map(in_cells));
        let iou_loss = ((1.0 - overlaps) * weights).sum_to(&[]);

        let wanted = anchors.distances_to(assigned.boxes).transpose().unsqueeze(3);
        let wanted = wanted.max(0.0).min(self.bins as f64 - 1.0 - BIN_MARGIN);
        let bin_shares = (1.0 - (bins - wanted).abs()).max(0.0);
        let side_losses = -(bin_shares * log_probabilities).sum(&[3]).squeeze(&[3]);
        let distribution_loss = (side_losses.mean(&[2]) * weights.transpose()).sum_to(&[]);

        let sum =
            class_loss * CLASS_GAIN + iou_loss * IOU_GAIN + distribution_loss * DISTRIBUTION_GAIN;
        Ok(LossTerms { sum, count: weights.sum_to(&[]).max(1.0), judged: vec![output] })
    }
}

impl DetectionLoss {
    fn anchors<'b>(&self, grids: &[[Val<'b>; 2]]) -> Anchors<'b> {
        let b = grids[0][0].builder;
        let mut parts = [Vec::new(), Vec::new(), Vec::new()];
        for ([distances, _], &stride) in grids.iter().zip(&self.strides) {
            let cells = distances.dims_from(2);
            let centres = |axis| (b.positions(&cells, axis).cast(DType::F32) + 0.5) * stride as f64;
            let values = [centres(1), centres(0), b.scalar(DType::F32, stride as f64)];
            for (part, value) in parts.iter_mut().zip(values) {
                part.push(value.broadcast(&cells).ravel());
            }
        }
        let [x, y, strides] = parts.map(|part| b.concat(&part, 0).unsqueeze(0).unsqueeze(0));
        Anchors { x, y, strides }
    }

    fn objects<'b>(&self, numbers: Val<'b>) -> Objects<'b> {
        let [left, top, right, bottom, classes, is_crowd] = numbers.chunks::<NUMBERS_PER_OBJECT>(2);
        let finest = self.strides[0];
        Objects {
            boxes: Boxes { left, top, right, bottom },
            classes,
            is_real: classes.at_least(0.0) & is_crowd.equal(0.0),
            least_side: self.strides.get(1).copied().unwrap_or(finest) as f64,
        }
    }
}

/// `[batch, channels, height, width]` as `[batch, height * width, channels]`.
fn by_anchor(grid: Val<'_>) -> Val<'_> {
    let cells = grid.dim(2) * grid.dim(3);
    grid.move_axis(1, 3).regroup(1, 2, &[cells]).cast(DType::F32)
}

impl<'b> Anchors<'b> {
    /// The boxes whose sides are at these `distances` of `[batch, 4, anchors]`, in cells.
    fn boxes_at(self, distances: Val<'b>) -> Boxes<'b> {
        let [left, top, right, bottom] = (distances * self.strides).chunks::<4>(1);
        Boxes {
            left: self.x - left,
            top: self.y - top,
            right: self.x + right,
            bottom: self.y + bottom,
        }
    }

    /// The inverse of [`Self::boxes_at`].
    fn distances_to(self, boxes: Boxes<'b>) -> Val<'b> {
        let Boxes { left, top, right, bottom } = boxes;
        let sides = [self.x - left, self.y - top, right - self.x, bottom - self.y];
        self.x.builder.concat(&sides, 1) / self.strides
    }
}
