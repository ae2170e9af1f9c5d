//! NonMaxSuppression, the last step of an object detector.
//!
//! It goes through the boxes of each class from the best score down, and drops each box that
//! overlaps too much with one that was kept. That is sequential, and the size of its result depends
//! on the data, so it runs as plain code on the host.

use whaam_ir::{DType, HostOp, Result, Tensor, TensorType, Val, ensure};

use crate::import::node::Node;
use crate::import::partial_type::PartialType;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "NonMaxSuppression" 10 None Plain => non_max_suppression(n)?;
}

fn non_max_suppression<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let is_centred = n.flag("center_point_box", false)?;
    let boxes = n.input_with_rank(0, 3)?;
    let scores = n.input_with_rank(1, 3)?;
    let scalar_input = |position, dtype, default| match n.optional(position) {
        Some(input) => input.reshape(&[]).cast(dtype),
        None => n.b.scalar(dtype, default),
    };
    let inputs = [
        boxes.cast(DType::F32),
        scores.cast(DType::F32),
        scalar_input(2, DType::I64, 0.0),
        scalar_input(3, DType::F32, 0.0),
        scalar_input(4, DType::F32, f64::NEG_INFINITY),
    ];

    // The number of rows depends on the data, so the host op gives them inside a list.
    let op =
        HostOp::new("NonMaxSuppression", TensorType::new(DType::Sequence, []), move |inputs| {
            let limits = Limits {
                max_boxes: inputs[2].integers()[0].max(0) as usize,
                max_overlap: inputs[3].floats()[0] as f32,
                score_threshold: inputs[4].floats()[0] as f32,
            };
            let selected = select_boxes(&inputs[0], &inputs[1], is_centred, &limits)?;
            Ok(Tensor::container(DType::Sequence, [selected]))
        });
    n.scope
        .unboxed(op.apply(n.b, &inputs), &PartialType::tensor(DType::I64, [None, Some(3.into())]))
}

/// What a box must meet to be kept.
struct Limits {
    /// The most boxes for one class in one image.
    max_boxes: usize,
    /// The largest intersection over union with a better box.
    max_overlap: f32,
    score_threshold: f32,
}

/// The extent of a box along one axis.
#[derive(Clone, Copy)]
struct Interval {
    low: f32,
    high: f32,
}

impl Interval {
    fn length(self) -> f32 {
        (self.high - self.low).max(0.0)
    }

    fn intersection(self, other: Self) -> Self {
        Self { low: self.low.max(other.low), high: self.high.min(other.high) }
    }
}

type Rectangle = [Interval; 2];

/// Reads a box, which is a centre and two lengths, or else two opposite corners in any order.
fn rectangle(numbers: &[f32; 4], is_centred: bool) -> Rectangle {
    [0, 1].map(|axis| {
        let first = numbers[axis];
        let second = numbers[axis + 2];
        if is_centred {
            Interval { low: first - second / 2.0, high: first + second / 2.0 }
        } else {
            Interval { low: first.min(second), high: first.max(second) }
        }
    })
}

fn area([height, width]: Rectangle) -> f32 {
    height.length() * width.length()
}

fn intersection_over_union(a: Rectangle, b: Rectangle) -> f32 {
    let shared = area([a[0].intersection(b[0]), a[1].intersection(b[1])]);
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

/// Gives a row `[image, class, box]` for each box that is kept. The scores are
/// `[images, classes, boxes]`.
fn select_boxes(
    boxes: &Tensor,
    scores: &Tensor,
    is_centred: bool,
    limits: &Limits,
) -> Result<Tensor> {
    let &[images, classes, count] = scores.shape() else {
        unreachable!("the scores have three axes")
    };
    let expected = [images, count, 4];
    ensure!(
        boxes.shape() == expected,
        Input,
        "expected boxes of shape {expected:?}, found {}",
        boxes.ty()
    );
    let (boxes, _) = boxes.as_slice()?.as_chunks();
    let rectangles: Vec<_> = boxes.iter().map(|numbers| rectangle(numbers, is_centred)).collect();

    let mut selected = Vec::new();
    for (row, class_scores) in scores.as_slice::<f32>()?.chunks(count.max(1)).enumerate() {
        let image = row / classes;
        let class = row % classes;
        for index in suppress(&rectangles[image * count..], class_scores, limits) {
            selected.extend([image as i64, class as i64, index as i64]);
        }
    }
    Tensor::new(&selected, &[selected.len() / 3, 3])
}

/// The boxes that are kept for one class in one image, the best first.
fn suppress(rectangles: &[Rectangle], scores: &[f32], limits: &Limits) -> Vec<usize> {
    let mut candidates: Vec<_> =
        (0..scores.len()).filter(|&index| scores[index] > limits.score_threshold).collect();
    // The sort is stable, so of equal scores the earlier box wins.
    candidates.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));

    let mut kept: Vec<usize> = Vec::new();
    for candidate in candidates {
        if kept.len() >= limits.max_boxes {
            break;
        }
        let is_apart = kept.iter().all(|&better| {
            intersection_over_union(rectangles[candidate], rectangles[better]) <= limits.max_overlap
        });
        if is_apart {
            kept.push(candidate);
        }
    }
    kept
}
