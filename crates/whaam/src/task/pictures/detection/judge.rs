//! Measures a detector on the canvas that it sees. An IoU is the same there as in the picture.

use whaam_data::images::boxes::BOX_WIDTH;
use whaam_data::images::draw::Colour;
use whaam_data::{Array, BatchOptions};
use whaam_train::BOXES_INPUT;

use super::precision::{MeanPrecision, Mistakes, Object, Precision};
use super::suppression::{Detection, Thresholds, clipped, detections};
use super::{WINDOWS, head};
use crate::task::judge::{Cell, Evaluation, Judge, JudgedBatch, Trial};
use crate::task::pictures::answers::as_f32;
use crate::task::pictures::gallery::{Gallery, Kept, png_cell};
use crate::{Result, Scores};

/// The report lists no more of a picture's boxes.
const LISTED_BOXES: usize = 10;

pub(super) struct BoxJudge<'a> {
    windows: &'a Array,
    class_names: Vec<String>,
    precision: Precision,
    gallery: Gallery<'a, Compared>,
    is_for_report: bool,
}

struct Compared {
    objects: Vec<Object>,
    shown: Vec<Detection>,
    mistakes: Mistakes,
}

impl<'a> BoxJudge<'a> {
    pub fn new(trial: &Trial<'a>) -> Result<Self> {
        Ok(Self {
            windows: trial.examples.target(WINDOWS)?,
            class_names: head::class_names(trial.trainer.model())?,
            precision: Precision::default(),
            gallery: Gallery::new(trial)?,
            is_for_report: trial.is_for_report,
        })
    }

    fn cells(&self, kept: &Kept<Compared>) -> Result<Vec<Cell>> {
        let Compared { objects, shown, mistakes } = &kept.details;
        let called = |class: usize| {
            format!(
                "{} ({})",
                head::name_of(&self.class_names, class),
                Colour::numbered(class).name
            )
        };
        let mut labelled = self.gallery.preview(kept.row)?;
        let mut predicted = labelled.clone();

        let mut labels = Vec::new();
        for object in objects {
            labelled.outline(object.corners, Colour::numbered(object.class));
            labels.push(called(object.class));
        }
        let mut predictions = Vec::new();
        for detection in shown {
            predicted.outline(detection.corners, Colour::numbered(detection.class));
            predictions.push(format!("{} {:.2}", called(detection.class), detection.score));
        }
        Ok(vec![
            png_cell(&labelled)?,
            list_cell(labels),
            png_cell(&predicted)?,
            list_cell(predictions),
            Cell::Text(format!("{} missed\n{} false", mistakes.missed, mistakes.invented)),
        ])
    }
}

fn list_cell(mut lines: Vec<String>) -> Cell {
    if lines.len() > LISTED_BOXES {
        let more = lines.split_off(LISTED_BOXES).len();
        lines.push(format!("and {more} more"));
    }
    Cell::Text(lines.join("\n"))
}

impl Judge for BoxJudge<'_> {
    fn add(&mut self, batch: &JudgedBatch<'_>) -> Result<()> {
        let outputs = as_f32(&batch.judged[0])?;
        let anchors = outputs.shape()[2];
        let output_len = outputs.shape()[1] * anchors;
        let boxes = batch.tensor(BOXES_INPUT)?;
        let slots = boxes.shape()[1];
        let (boxes, _) = boxes.as_slice::<f32>()?.as_chunks::<BOX_WIDTH>();
        let windows = self.windows.take(batch.rows, BatchOptions::default())?;
        let (windows, _) = windows.as_slice::<f32>()?.as_chunks::<4>();

        for (position, &row) in batch.rows.iter().enumerate() {
            let mut objects = Vec::new();
            for &[left, top, right, bottom, class, crowd] in &boxes[position * slots..][..slots] {
                if class >= 0.0 {
                    let corners = [left, top, right, bottom];
                    objects.push(Object { corners, class: class as usize, is_crowd: crowd > 0.0 });
                }
            }
            let output = &outputs.as_slice()?[position * output_len..][..output_len];
            let detect = |thresholds| {
                let mut found = detections(output, anchors, thresholds);
                for detection in &mut found {
                    detection.corners = clipped(detection.corners, windows[position]);
                }
                found
            };
            self.precision.add(&detect(Thresholds::TO_MEASURE), &objects)?;

            if self.is_for_report {
                let shown = detect(Thresholds::TO_SHOW);
                let mistakes = Mistakes::of(&shown, &objects);
                let count = mistakes.missed + mistakes.invented;
                self.gallery.offer(row, -(count as f64), || Compared { objects, shown, mistakes });
            }
        }
        Ok(())
    }

    fn finish(self: Box<Self>, loss: f64) -> Result<Evaluation> {
        let note = format!(
            "These are the pictures with the most missed objects and false boxes, at a score above {}.",
            Thresholds::TO_SHOW.least_score
        );
        let columns = ["labels", "", "predictions", "", "mistakes"];
        let sections =
            Vec::from_iter(self.gallery.section(note, &columns, &|kept| self.cells(kept))?);
        let MeanPrecision { map50, map } = self.precision.mean()?;
        let scores = Scores::of_loss(loss).with("map50", map50).with("map", map);
        Ok(Evaluation { sections, ..Evaluation::new(scores) })
    }
}
