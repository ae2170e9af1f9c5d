//! Measures masks: the share of right pixels, and the mean intersection over union of the classes.

use std::collections::{BTreeMap, BTreeSet};

use whaam_data::images::draw::Colour;
use whaam_ir::IGNORED_LABEL;
use whaam_train::MASKS_INPUT;

use crate::task::judge::{Cell, Evaluation, Judge, JudgedBatch, Trial};
use crate::task::pictures::gallery::{Gallery, Kept, png_cell};
use crate::task::scores::{Confusion, Outcome};
use crate::{Result, Scores};

pub(super) struct MaskJudge<'a> {
    /// Of all pixels that are not ignored.
    confusion: Confusion,
    class_names: Vec<String>,
    gallery: Gallery<'a, Compared>,
}

/// One example's pixels.
struct Compared {
    outcomes: Vec<Outcome>,
    width: usize,
    iou: f64,
}

impl<'a> MaskJudge<'a> {
    pub fn new(trial: &Trial<'a>) -> Result<Self> {
        let class_names = trial.trainer.model().classes().unwrap_or_default();
        Ok(Self { confusion: Confusion::default(), class_names, gallery: Gallery::new(trial)? })
    }

    fn cells(&self, kept: &Kept<Compared>) -> Result<Vec<Cell>> {
        let Compared { outcomes, width, iou } = &kept.details;
        let colour_of = |class: i64| usize::try_from(class).map_or(Colour::WHITE, Colour::in_mask);
        let picture = self.gallery.preview(kept.row)?;
        let painted = |class_of: fn(Outcome) -> i64| {
            let last_row = outcomes.len() / width - 1;
            let at = |row: usize, column: usize| {
                outcomes[row.min(last_row) * width + column.min(width - 1)]
            };
            png_cell(&picture.clone().tinted(&|row, column| colour_of(class_of(at(row, column)))))
        };

        let classes: BTreeSet<_> =
            outcomes.iter().flat_map(|pixel| [pixel.label, pixel.predicted]).collect();
        let mut legend = Vec::new();
        for class in classes {
            let name = usize::try_from(class).ok().and_then(|class| self.class_names.get(class));
            legend.push(format!(
                "{}: {}",
                colour_of(class).name,
                name.map_or("ignored", String::as_str)
            ));
        }
        Ok(vec![
            png_cell(&picture)?,
            painted(|pixel| pixel.label)?,
            painted(|pixel| pixel.predicted)?,
            Cell::Text(format!("{iou:.2}")),
            Cell::Text(legend.join("\n")),
        ])
    }
}

impl Judge for MaskJudge<'_> {
    fn add(&mut self, batch: &JudgedBatch<'_>) -> Result<()> {
        let masks = batch.tensor(MASKS_INPUT)?;
        let width = masks.shape()[2];
        let area = masks.shape()[1] * width;
        let labels = masks.as_slice::<i64>()?.chunks_exact(area);
        let predictions = batch.judged[0].as_slice::<i64>()?.chunks_exact(area);
        for (&row, (labels, predicted)) in batch.rows.iter().zip(labels.zip(predictions)) {
            let pixels = labels.iter().zip(predicted);
            let outcomes: Vec<_> =
                pixels.map(|(&label, &predicted)| Outcome { label, predicted }).collect();

            // Neighbours mostly agree, so runs of them are counted at once.
            let mut of_picture = Confusion::default();
            for run in outcomes.chunk_by(|first, second| first == second) {
                if run[0].label != IGNORED_LABEL {
                    *of_picture.counts.entry(run[0]).or_default() += run.len() as u64;
                }
            }
            for (&outcome, count) in &of_picture.counts {
                *self.confusion.counts.entry(outcome).or_default() += count;
            }
            if let Some(iou) = mean_iou(&of_picture).filter(|&iou| iou < 1.0) {
                self.gallery.offer(row, iou, || Compared { outcomes, width, iou });
            }
        }
        Ok(())
    }

    fn finish(self: Box<Self>, loss: f64) -> Result<Evaluation> {
        let mut scores = Scores::of_loss(loss);
        if let Some((accuracy, iou)) = self.confusion.accuracy().zip(mean_iou(&self.confusion)) {
            scores = scores.with("accuracy", accuracy).with("iou", iou);
        }
        let note = "These are the pictures with the lowest mean IoU.".into();
        let columns = ["picture", "mask", "prediction", "IoU", "classes"];
        let sections =
            Vec::from_iter(self.gallery.section(note, &columns, &|kept| self.cells(kept))?);
        Ok(Evaluation { confusion: Some(self.confusion), sections, ..Evaluation::new(scores) })
    }
}

/// The mean over the classes that occur as a label or as a prediction, if any does.
fn mean_iou(confusion: &Confusion) -> Option<f64> {
    let mut unions = BTreeMap::<i64, u64>::new();
    for (outcome, count) in &confusion.counts {
        *unions.entry(outcome.label).or_default() += count;
        if !outcome.is_right() {
            *unions.entry(outcome.predicted).or_default() += count;
        }
    }
    let mut sum = 0.0;
    for (&class, &union) in &unions {
        sum += confusion.count(Outcome { label: class, predicted: class }) as f64 / union as f64;
    }
    (!unions.is_empty()).then(|| sum / unions.len() as f64)
}
