//! Mean average precision, as COCO defines it.
//!
//! For one class and one least IoU, each detection in turn, from the best, takes the free object that it
//! overlaps most. The average precision is the mean, over 101 levels of recall, of the best precision at
//! that recall or above. `map50` is its mean over the classes at an IoU of 0.5, and `map` also over the
//! IoUs from 0.5 to 0.95.

use std::collections::{BTreeMap, BTreeSet};

use super::suppression::{Corners, Detection, area, clipped, iou};

const IOU_LEVELS: usize = 10;
const RECALL_LEVELS: usize = 101;
/// The most detections of one class that count in a picture.
const MOST_DETECTIONS: usize = 100;

/// An object that is in a picture.
#[derive(Clone, Copy)]
pub(super) struct Object {
    pub corners: Corners,
    pub class: usize,
    /// A crowd need not be found, and any number of detections in it are neither right nor wrong.
    pub is_crowd: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Right,
    Wrong,
    Ignored,
}

struct Judged {
    score: f32,
    /// One for each least IoU.
    verdicts: [Verdict; IOU_LEVELS],
}

#[derive(Default)]
struct ClassRecord {
    object_count: usize,
    detections: Vec<Judged>,
}

/// The verdicts on all detections so far.
#[derive(Default)]
pub(super) struct Precision {
    by_class: BTreeMap<usize, ClassRecord>,
}

pub(super) struct MeanPrecision {
    pub map50: f64,
    pub map: f64,
}

impl Precision {
    /// Adds one picture, whose `detections` have the best first.
    pub fn add(&mut self, detections: &[Detection], objects: &[Object]) {
        let detected = detections.iter().map(|detection| detection.class);
        let classes: BTreeSet<_> =
            detected.chain(objects.iter().map(|object| object.class)).collect();
        for class in classes {
            let objects: Vec<_> =
                objects.iter().copied().filter(|object| object.class == class).collect();
            let record = self.by_class.entry(class).or_default();
            record.object_count += objects.iter().filter(|object| !object.is_crowd).count();

            let mut matchers: [_; IOU_LEVELS] = std::array::from_fn(|level| {
                Matcher::new(&objects, 0.5 + level as f64 * (0.45 / (IOU_LEVELS - 1) as f64))
            });
            let of_class = detections.iter().filter(|detection| detection.class == class);
            for detection in of_class.take(MOST_DETECTIONS) {
                let verdicts = matchers.each_mut().map(|matcher| matcher.judge(detection));
                record.detections.push(Judged { score: detection.score, verdicts });
            }
        }
    }

    /// The means over the classes that have objects, or 0 if none has.
    pub fn mean(mut self) -> MeanPrecision {
        self.by_class.retain(|_, record| record.object_count > 0);
        let mut sums = [0.0; IOU_LEVELS];
        for record in self.by_class.values_mut() {
            record.detections.sort_by(|first, second| second.score.total_cmp(&first.score));
            for (level, sum) in sums.iter_mut().enumerate() {
                *sum += record.average_precision(level);
            }
        }
        let class_count = self.by_class.len().max(1) as f64;
        let map = sums.iter().sum::<f64>() / IOU_LEVELS as f64 / class_count;
        MeanPrecision { map50: sums[0] / class_count, map }
    }
}

impl ClassRecord {
    /// The detections must have the best first.
    fn average_precision(&self, level: usize) -> f64 {
        // The precision just after each right detection. It only falls in between.
        let mut precisions = Vec::new();
        let mut wrong = 0;
        for detection in &self.detections {
            match detection.verdicts[level] {
                Verdict::Right => {
                    let right = precisions.len() + 1;
                    precisions.push(right as f64 / (right + wrong) as f64);
                }
                Verdict::Wrong => wrong += 1,
                Verdict::Ignored => {}
            }
        }

        let mut sum = 0.0;
        let mut best: f64 = 0.0;
        for step in (0..RECALL_LEVELS).rev() {
            let recall = step as f64 * (1.0 / (RECALL_LEVELS - 1) as f64);
            while precisions.len() as f64 / self.object_count as f64 >= recall
                && let Some(precision) = precisions.pop()
            {
                best = best.max(precision);
            }
            sum += best;
        }
        sum / RECALL_LEVELS as f64
    }
}

/// Hands out the objects of one picture to its detections.
struct Matcher<'a> {
    objects: &'a [Object],
    is_taken: Vec<bool>,
    least_iou: f64,
}

impl<'a> Matcher<'a> {
    fn new(objects: &'a [Object], least_iou: f64) -> Self {
        Self { objects, is_taken: vec![false; objects.len()], least_iou }
    }

    fn judge(&mut self, detection: &Detection) -> Verdict {
        let corners = detection.corners;
        let mut best = None;
        let mut best_iou = self.least_iou;
        let mut is_in_crowd = false;
        for (position, object) in self.objects.iter().enumerate() {
            if object.class != detection.class || self.is_taken[position] {
                continue;
            }
            if object.is_crowd {
                is_in_crowd |=
                    area(clipped(corners, object.corners)) / area(corners) >= self.least_iou;
                continue;
            }
            let overlap = iou(corners, object.corners);
            if overlap >= best_iou {
                best = Some(position);
                best_iou = overlap;
            }
        }
        match best {
            Some(position) => {
                self.is_taken[position] = true;
                Verdict::Right
            }
            None if is_in_crowd => Verdict::Ignored,
            None => Verdict::Wrong,
        }
    }
}

/// How one picture's detections went wrong, at an IoU of 0.5.
#[derive(Clone, Copy)]
pub(super) struct Mistakes {
    pub missed: usize,
    pub invented: usize,
}

impl Mistakes {
    pub fn of(detections: &[Detection], objects: &[Object]) -> Self {
        let mut matcher = Matcher::new(objects, 0.5);
        let mut missed = objects.iter().filter(|object| !object.is_crowd).count();
        let mut invented = 0;
        for detection in detections {
            match matcher.judge(detection) {
                Verdict::Right => missed -= 1,
                Verdict::Wrong => invented += 1,
                Verdict::Ignored => {}
            }
        }
        Self { missed, invented }
    }
}
