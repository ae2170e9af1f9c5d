//! Picks the objects from a detector's output, by non-maximum suppression within each class.

/// A box is dropped if its IoU with a better one of its class is above this.
const SAME_OBJECT: f64 = 0.7;
const MOST_CANDIDATES: usize = 30_000;
const MOST_DETECTIONS: usize = 300;

/// The left, the top, the right and the bottom.
pub(super) type Corners = [f32; 4];

#[derive(Clone, Copy)]
pub(super) struct Detection {
    pub corners: Corners,
    pub class: usize,
    pub score: f32,
}

/// Which of an anchor's scores make detections. They are those that Ultralytics uses by default.
#[derive(Clone, Copy)]
pub(super) struct Thresholds {
    pub least_score: f32,
    takes_best_class_only: bool,
}

impl Thresholds {
    pub const TO_SHOW: Self = Self { least_score: 0.25, takes_best_class_only: true };
    /// Average precision covers all levels of recall, so it needs the unlikely objects too.
    pub const TO_MEASURE: Self = Self { least_score: 0.001, takes_best_class_only: false };
}

/// The objects in one picture's `output` of `[4 + classes, anchors]`, with the best first.
pub(super) fn detections(output: &[f32], anchors: usize, thresholds: Thresholds) -> Vec<Detection> {
    let (boxes, scores) = output.split_at(4 * anchors);
    let mut candidates: Vec<Detection> = Vec::new();
    let mut of_anchor = vec![None::<usize>; anchors];
    for (class, row) in scores.chunks_exact(anchors).enumerate() {
        for (anchor, &score) in row.iter().enumerate() {
            if score <= thresholds.least_score || score.is_nan() {
                continue;
            }
            let [x, y, width, height] = [0, 1, 2, 3].map(|row| boxes[row * anchors + anchor]);
            let corners = [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0];
            let candidate = Detection { corners, class, score };
            match of_anchor[anchor] {
                Some(rival) if thresholds.takes_best_class_only => {
                    if score > candidates[rival].score {
                        candidates[rival] = candidate;
                    }
                }
                _ => {
                    of_anchor[anchor] = Some(candidates.len());
                    candidates.push(candidate);
                }
            }
        }
    }
    candidates.sort_by(|first, second| second.score.total_cmp(&first.score));
    candidates.truncate(MOST_CANDIDATES);

    let mut kept: Vec<Detection> = Vec::new();
    for candidate in candidates {
        let is_same_object = |better: &Detection| {
            better.class == candidate.class && iou(better.corners, candidate.corners) > SAME_OBJECT
        };
        if !kept.iter().any(is_same_object) {
            kept.push(candidate);
        }
        if kept.len() == MOST_DETECTIONS {
            break;
        }
    }
    kept
}

pub(super) fn area([left, top, right, bottom]: Corners) -> f64 {
    (f64::from(right) - f64::from(left)).max(0.0) * (f64::from(bottom) - f64::from(top)).max(0.0)
}

/// The part of `corners` that is inside `window`. It has no area if they do not meet.
pub(super) fn clipped(corners: Corners, window: Corners) -> Corners {
    [0, 1, 2, 3].map(|side| corners[side].max(window[side % 2]).min(window[2 + side % 2]))
}

/// The intersection over the union.
pub(super) fn iou(first: Corners, second: Corners) -> f64 {
    let common = area(clipped(first, second));
    if common > 0.0 { common / (area(first) + area(second) - common) } else { 0.0 }
}
