//! The pictures that a classifier gets most wrong, and where in them it looked.
//!
//! It looked where covering a patch takes the most from the class that it chose (Zeiler and Fergus,
//! 2014). That needs only the model's outputs, so it works for any architecture.

use whaam_data::BatchOptions;
use whaam_edit::Tail;
use whaam_ir::{IGNORED_LABEL, Tensor};

use super::answers::as_f32;
use super::gallery::{Gallery, Kept, png_cell};
use super::input::{layout_of, size_in};
use crate::data::examples::Input;
use crate::model::metadata::Key;
use crate::task::judge::{Cell, Evaluation, Judge, JudgedBatch, Trial};
use crate::task::scores::{Confusion, Outcome};
use crate::tensor::{NamedTensor, as_feed};
use crate::{Result, Scores, Trainer};

/// The patches along each side of a picture. Each is twice as wide as the step to the next.
const PATCHES: usize = 7;

/// The judge of a classifier, if `trial` is for the report and the model takes one picture.
pub(in crate::task) fn judge<'a>(trial: &Trial<'a>) -> Result<Option<Box<dyn Judge + 'a>>> {
    let Trial { trainer, examples, .. } = *trial;
    let [input] = &examples.inputs[..] else { return Ok(None) };
    let takes_picture =
        trainer.model().has_recorded(Key::Preprocess) && layout_of(&input.array.shape()).is_some();
    let has_one_label = examples
        .labels
        .as_ref()
        .is_some_and(|labels| labels.shape().iter().skip(1).all(|&len| len == 1));
    if !trial.is_for_report || !takes_picture || !has_one_label {
        return Ok(None);
    }
    let gallery = Gallery::new(trial)?;
    Ok(Some(Box::new(WorstMistakes {
        trainer,
        input,
        gallery,
        confusion: Confusion::default(),
        batch_size: 1,
    })))
}

struct WorstMistakes<'a> {
    trainer: &'a Trainer,
    input: &'a Input,
    gallery: Gallery<'a, Choice>,
    confusion: Confusion,
    /// That of the largest batch so far.
    batch_size: usize,
}

struct Choice {
    label: usize,
    predicted: usize,
    log_probabilities: Vec<f64>,
}

impl Judge for WorstMistakes<'_> {
    fn add(&mut self, batch: &JudgedBatch<'_>) -> Result<()> {
        let [predicted, labels, ..] = batch.judged else { return Ok(()) };
        self.batch_size = self.batch_size.max(batch.rows.len());
        let rows =
            self.log_probabilities(&self.input.array.take(batch.rows, BatchOptions::default())?)?;
        let outcomes = labels.integers().into_iter().zip(predicted.integers());
        for ((&row, log_probabilities), (label, predicted)) in
            batch.rows.iter().zip(rows).zip(outcomes)
        {
            let outcome = Outcome { label: label as i64, predicted: predicted as i64 };
            if outcome.label == IGNORED_LABEL {
                continue;
            }
            *self.confusion.counts.entry(outcome).or_default() += 1;
            let [label, predicted] = [label, predicted].map(|class| class as usize);
            if label.max(predicted) < log_probabilities.len() {
                let quality = log_probabilities[label];
                self.gallery.offer(row, quality, || Choice { label, predicted, log_probabilities });
            }
        }
        Ok(())
    }

    fn finish(self: Box<Self>, loss: f64) -> Result<Evaluation> {
        let note = "These are the pictures whose labels got the lowest probability. The model looked \
                    where the picture is bright and red: covering that part lowers its prediction most."
            .into();
        let columns = ["picture", "where it looked", "label", "prediction"];
        let sections =
            Vec::from_iter(self.gallery.section(note, &columns, &|kept| self.cells(kept))?);
        Ok(Evaluation {
            confusion: Some(self.confusion),
            sections,
            ..Evaluation::new(Scores::of_loss(loss))
        })
    }
}

impl WorstMistakes<'_> {
    fn cells(&self, kept: &Kept<Choice>) -> Result<Vec<Cell>> {
        let choice = &kept.details;
        let names = self.trainer.model().classes().unwrap_or_default();
        let called = |class: usize| {
            let name = names.get(class).cloned().unwrap_or_else(|| class.to_string());
            Cell::Text(format!("{name} ({:.0}%)", 100.0 * choice.log_probabilities[class].exp()))
        };

        let input = self.gallery.input(kept.row)?;
        let drops = self.drops(&input, choice)?;
        let largest = drops.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
        let size = size_in(input.shape());
        let picture = self.gallery.preview(kept.row)?;
        let looked = picture.clone().lit(&|row, column| {
            interpolated(&drops, [row / size[0] as f64, column / size[1] as f64]) / largest
        });
        Ok(vec![
            png_cell(&picture)?,
            png_cell(&looked)?,
            called(choice.label),
            called(choice.predicted),
        ])
    }

    /// For each patch, row by row, how much covering it lowers the log-odds of the predicted class.
    fn drops(&self, input: &Tensor, choice: &Choice) -> Result<Vec<f64>> {
        let before = log_odds(&choice.log_probabilities, choice.predicted);
        let mut drops = Vec::new();
        for first in (0..PATCHES * PATCHES).step_by(self.batch_size) {
            // Each batch is whole, since the model may take no other.
            let mut values = Vec::new();
            for patch in first..first + self.batch_size {
                values.extend(covered(input, patch % (PATCHES * PATCHES))?);
            }
            let shape = [&[self.batch_size], &input.shape()[1..]].concat();
            for row in self.log_probabilities(&Tensor::new(&values, &shape)?)? {
                drops.push(before - log_odds(&row, choice.predicted));
            }
        }
        drops.truncate(PATCHES * PATCHES);
        Ok(drops)
    }

    /// Those of the classes, for each of `pictures`.
    fn log_probabilities(&self, pictures: &Tensor) -> Result<Vec<Vec<f64>>> {
        let trainer = self.trainer;
        let port = &self.input.port;
        let inputs = [NamedTensor::new(&port.name, pictures.view().cast(port.ty.dtype)?)];
        let name = trainer.model().default_output()?.name;
        let Some(scores) = trainer.run(&as_feed(&inputs))?.remove(&name) else {
            return Ok(Vec::new());
        };
        let scores = scores.0.floats();
        let are_probabilities =
            Tail::read(&trainer.model().document, &name).ending.gives_probabilities();

        let mut rows = Vec::new();
        for row in scores.chunks_exact((scores.len() / pictures.shape()[0]).max(1)) {
            let log = |probability: f64| probability.max(f64::MIN_POSITIVE).ln();
            let logits = match *row {
                [score] if are_probabilities => vec![log(1.0 - score), log(score)],
                [score] => vec![0.0, score],
                _ if are_probabilities => row.iter().copied().map(log).collect(),
                _ => row.to_vec(),
            };
            let total = log_sum_exp(&logits);
            rows.push(logits.iter().map(|logit| logit - total).collect());
        }
        Ok(rows)
    }
}

fn log_sum_exp(logits: &[f64]) -> f64 {
    let largest = logits.iter().copied().fold(f64::MIN, f64::max);
    largest + logits.iter().map(|logit| (logit - largest).exp()).sum::<f64>().ln()
}

/// Unlike a probability near 1, this still shows a small change.
fn log_odds(log_probabilities: &[f64], class: usize) -> f64 {
    let mut others = log_probabilities.to_vec();
    others.remove(class) - log_sum_exp(&others)
}

/// The values of one picture, with a `patch` in its mean colour.
fn covered(input: &Tensor, patch: usize) -> Result<Vec<f32>> {
    let mut values = as_f32(input)?.as_slice::<f32>()?.to_vec();
    let Some(pixels) = layout_of(input.shape()) else { return Ok(values) };
    let [height, width] = size_in(input.shape());
    let [channel_stride, pixel_stride] = pixels.strides(height * width);
    let span = |step: usize, len: usize| {
        step * len / (PATCHES + 1)..((step + 2) * len).div_ceil(PATCHES + 1)
    };

    for channel in 0..pixels.channels {
        let position = |pixel: usize| channel * channel_stride + pixel * pixel_stride;
        let sum: f64 = (0..height * width).map(|pixel| f64::from(values[position(pixel)])).sum();
        for y in span(patch / PATCHES, height) {
            for x in span(patch % PATCHES, width) {
                values[position(y * width + x)] = (sum / (height * width) as f64) as f32;
            }
        }
    }
    Ok(values)
}

/// The value between those of the patches around `place`, which is a share of the height and of the width.
fn interpolated(by_patch: &[f64], place: [f64; 2]) -> f64 {
    let last = (PATCHES - 1) as f64;
    let [y, x] = place.map(|share| (share * (PATCHES + 1) as f64 - 1.0).clamp(0.0, last));
    let mut value = 0.0;
    for (patch, drop) in by_patch.iter().enumerate() {
        let nearness = |at: f64, step: usize| (1.0 - (at - step as f64).abs()).max(0.0);
        value += drop * nearness(y, patch / PATCHES) * nearness(x, patch % PATCHES);
    }
    value
}
