//! Mean average precision, as COCO defines it.
//!
//! For one class and one least IoU, each detection in turn, from the best, takes the free object that it
//! overlaps most. The average precision is the mean, over 101 levels of recall, of the best precision at
//! that recall or above. `map50` is its mean over the classes at an IoU of 0.5, and `map` also over the
//! IoUs from 0.5 to 0.95.
//!
//! Nearly all of a picture's detections are wrong at every IoU. Those wait in a temporary file until the
//! others are ranked, and are then only counted, so memory grows with the objects alone.

use std::collections::{BTreeMap, BTreeSet};

use whaam_data::RecordWriter;

use super::suppression::{Corners, Detection, area, clipped, iou};
use crate::Result;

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

/// A detection that is right or ignored at some IoU.
struct Hit {
    score: f32,
    /// How many of its class were found before it. Of two equal scores, the earlier ranks higher.
    earlier_hits: u32,
    /// One for each least IoU.
    verdicts: [Verdict; IOU_LEVELS],
    /// The false alarms that rank between it and the hit above it.
    false_alarms_above: usize,
}

/// A detection that is wrong at every IoU.
struct FalseAlarm {
    class: u32,
    score: f32,
    /// As in [`Hit`].
    earlier_hits: u32,
}

impl FalseAlarm {
    fn to_bytes(&self) -> [[u8; 4]; 3] {
        [self.class.to_le_bytes(), self.score.to_le_bytes(), self.earlier_hits.to_le_bytes()]
    }

    fn from_bytes([class, score, earlier_hits]: [[u8; 4]; 3]) -> Self {
        Self {
            class: u32::from_le_bytes(class),
            score: f32::from_le_bytes(score),
            earlier_hits: u32::from_le_bytes(earlier_hits),
        }
    }

    fn ranks_below(&self, hit: &Hit) -> bool {
        hit.score > self.score || (hit.score == self.score && hit.earlier_hits < self.earlier_hits)
    }
}

#[derive(Default)]
struct ClassRecord {
    object_count: usize,
    hits: Vec<Hit>,
}

/// The verdicts on all detections so far.
#[derive(Default)]
pub(super) struct Precision {
    by_class: BTreeMap<usize, ClassRecord>,
    /// One record for each picture.
    false_alarms: RecordWriter,
}

pub(super) struct MeanPrecision {
    pub map50: f64,
    pub map: f64,
}

impl Precision {
    /// Adds one picture, whose `detections` have the best first.
    pub fn add(&mut self, detections: &[Detection], objects: &[Object]) -> Result<()> {
        let mut false_alarms = Vec::new();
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
                let score = detection.score;
                let earlier_hits = record.hits.len() as u32;
                if verdicts == [Verdict::Wrong; IOU_LEVELS] {
                    let false_alarm = FalseAlarm { class: class as u32, score, earlier_hits };
                    false_alarms.extend(false_alarm.to_bytes());
                } else {
                    record.hits.push(Hit { score, earlier_hits, verdicts, false_alarms_above: 0 });
                }
            }
        }
        self.false_alarms.push(false_alarms.as_flattened())
    }

    /// The means over the classes that have objects, or 0 if none has.
    pub fn mean(self) -> Result<MeanPrecision> {
        let Self { mut by_class, false_alarms } = self;
        by_class.retain(|_, record| record.object_count > 0);
        for record in by_class.values_mut() {
            record.hits.sort_by(|first, second| second.score.total_cmp(&first.score));
        }
        let false_alarms = false_alarms.finish()?;
        for picture in 0..false_alarms.count {
            let bytes = false_alarms.get(picture)?;
            let (words, _) = bytes.as_chunks();
            for &fields in words.as_chunks().0 {
                let false_alarm = FalseAlarm::from_bytes(fields);
                if let Some(record) = by_class.get_mut(&(false_alarm.class as usize)) {
                    record.count(&false_alarm);
                }
            }
        }

        let mut sums = [0.0; IOU_LEVELS];
        for record in by_class.values() {
            for (level, sum) in sums.iter_mut().enumerate() {
                *sum += record.average_precision(level);
            }
        }
        let class_count = by_class.len().max(1) as f64;
        let map = sums.iter().sum::<f64>() / IOU_LEVELS as f64 / class_count;
        Ok(MeanPrecision { map50: sums[0] / class_count, map })
    }
}

/// Both methods need the hits sorted, with the best first.
impl ClassRecord {
    fn count(&mut self, false_alarm: &FalseAlarm) {
        let rank = self.hits.partition_point(|hit| false_alarm.ranks_below(hit));
        // Below the last hit, it lowers no precision that counts.
        if let Some(hit) = self.hits.get_mut(rank) {
            hit.false_alarms_above += 1;
        }
    }

    fn average_precision(&self, level: usize) -> f64 {
        // The precision just after each right detection. It only falls in between.
        let mut precisions = Vec::new();
        let mut wrong = 0;
        for hit in &self.hits {
            wrong += hit.false_alarms_above;
            match hit.verdicts[level] {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn false_alarms_stay_out_of_memory_and_keep_their_rank() -> Result<()> {
        let object = Object { corners: [0.0, 0.0, 8.0, 8.0], class: 0, is_crowd: false };
        let hit = Detection { corners: object.corners, class: 0, score: 0.5 };
        let false_alarm = |score| Detection { corners: [9.0, 9.0, 12.0, 12.0], class: 0, score };

        let mut precision = Precision::default();
        precision.add(&[false_alarm(0.5); 2], &[])?;
        precision.add(&[hit, false_alarm(0.5), false_alarm(0.1)], &[object])?;
        precision.add(&[false_alarm(0.9), false_alarm(0.5)], &[])?;
        assert_eq!(precision.by_class[&0].hits.len(), 1);
        // The hit is fourth: behind the better score, and the two equal ones that came earlier.
        assert_eq!(precision.mean()?.map50, 0.25);
        Ok(())
    }
}
