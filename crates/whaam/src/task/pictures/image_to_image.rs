//! Image to image: the model makes one picture of another, as in denoising, colouring or enlarging.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use whaam_data::Column;
use whaam_data::images::draw::{Preview, picture_png};
use whaam_data::images::{Pixels, RgbImage, TargetPictures};
use whaam_ir::{Tensor, TensorType, Val, bail, ensure, error};
use whaam_train::{Formula, LossInput, LossKind, LossTerms, Matching};

use super::answers::{self, PictureAnswers, PictureOutput, Reading, as_f32};
use super::columns::{FedPairs, Partner};
use super::gallery::{Gallery, png_cell};
use super::input::{PictureInput, layout_of, size_in};
use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source};
use crate::model::metadata::Key;
use crate::task::answer::Answerer;
use crate::task::job::setup::choose_output;
use crate::task::judge::{Cell, Evaluation, Judge, JudgedBatch, Trial};
use crate::task::{Defaults, Prepared, Reason, Request, RunSize, Task};
use crate::tensor::NamedTensor;
use crate::{JobOptions, Loss, Model, Result, Scores};

const TARGETS: Partner = Partner { column: "target", folder: "targets" };
const TARGETS_INPUT: &str = "whaam.targets";
/// What a picture without any error counts as, in place of infinity.
const PERFECT_PSNR: f64 = 100.0;

pub(in crate::task) struct ImageToImage;

/// The pictures that a model gives. Exports hold it, so its names are a stored format.
#[derive(Serialize, Deserialize)]
struct OutputPictures {
    pixels: Pixels,
    /// Their height and width over those of the input.
    scale: [f64; 2],
}

impl Task for ImageToImage {
    fn name(&self) -> &'static str {
        "image-to-image"
    }

    fn loss_names(&self) -> &'static [&'static str] {
        &["l1", "mse", "huber"]
    }

    fn claims_outright(&self, source: &Source<'_>, model: &Model) -> Result<Option<Reason>> {
        Ok(TARGETS.is_in(source, model).then_some("each picture has another as its target"))
    }

    fn prepare(&self, request: &Request<'_>) -> Result<Option<Prepared>> {
        let Request { job, options, .. } = *request;
        let output = choose_output(request.model, job)?;
        let program = request.model.import(std::slice::from_ref(&output))?;
        let input = PictureInput::in_program(request.model, &program, options)?;
        let ty = program.graph.ty(program.entries[0].outputs[0]);
        let size = input.sample_size();
        let shape = input.shape_of(ty, size)?;
        ensure!(ty.dtype.is_float(), Options, "'{output}' is {ty}; expected pictures of floats");
        let Some(pixels) = layout_of(&shape) else {
            bail!(Options, "'{output}' is {ty}; expected pictures with 1 or 3 channels");
        };
        let scale = [0, 1].map(|axis| size_in(&shape)[axis] as f64 / size[axis] as f64);
        let is_whole = |factor: f64| (factor - factor.round()).abs() < 1e-9;
        ensure!(
            scale.iter().all(|&factor| is_whole(factor) || is_whole(1.0 / factor)),
            Unsupported,
            "'{output}' has {:?} pixels for an input of {size:?}; expected a whole multiple or fraction",
            size_in(&shape)
        );

        let mut model = request.model.clone();
        model.record(Key::OutputPictures, &OutputPictures { pixels, scale });
        let kind = super::loss_name(self, request)?.parse()?;
        let loss = Loss::formula(&[&output], PixelLoss(kind));
        Ok(Some(Prepared { model, output, loss, options: options.clone() }))
    }

    fn encode(&self, source: Source<'_>, inputs: &ModelInputs<'_>, _: &str) -> Result<Examples> {
        let model = inputs.model;
        let Some(OutputPictures { pixels, scale }) = model.recorded(Key::OutputPictures)? else {
            bail!(Internal, "the model's output has not been examined");
        };
        source.read_with(|| {
            let mut examples = Examples::default();
            let FedPairs { images, partners } = TARGETS.feed(&source, inputs, &mut examples)?;
            let size = size_in(&images.shape());
            let canvas =
                [0, 1].map(|axis| ((size[axis] as f64 * scale[axis]).round() as usize).max(1));
            let targets = TargetPictures::new(partners, images, pixels, canvas)?;
            examples.warnings.extend(targets.warnings()?);
            examples.add_target(TARGETS_INPUT, Arc::new(targets));
            Ok(examples)
        })
    }

    fn defaults(&self, run: &RunSize) -> Defaults {
        super::dense_defaults(run)
    }

    fn batch_size(&self, examples: &Examples) -> usize {
        super::batch_size(examples, super::DENSE_PIXELS)
    }

    fn judge<'a>(&self, trial: &Trial<'a>) -> Result<Option<Box<dyn Judge + 'a>>> {
        Ok(Some(Box::new(PsnrJudge { sum: 0.0, count: 0, gallery: Gallery::new(trial)? })))
    }

    fn encode_inputs(&self, source: Source<'_>, inputs: &ModelInputs<'_>) -> Result<Examples> {
        answers::encode_inputs(source, inputs, PictureInput::preprocess)
    }

    fn answerer(
        &self,
        model: &Model,
        source: Source<'_>,
        job: &JobOptions,
    ) -> Result<Option<Box<dyn Answerer>>> {
        let output = choose_output(model, job)?;
        let read = Box::new(read_picture);
        PictureAnswers::boxed(model, &output, &source, job, PictureInput::preprocess, read)
    }

    fn answers_in_files(&self) -> bool {
        true
    }
}

/// A built-in loss on the pixels, which shows the judge the output.
#[derive(Debug)]
struct PixelLoss(LossKind);

impl Formula for PixelLoss {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn matching(&self) -> Option<Matching> {
        Some(if self.0 == LossKind::L1 { Matching::Absolute } else { Matching::Squared })
    }

    fn targets(&self, tensors: &[TensorType]) -> Result<Vec<LossInput<'_>>> {
        Ok(vec![LossInput { name: TARGETS_INPUT, ty: tensors[0].clone() }])
    }

    fn build<'b>(&self, tensors: &[Val<'b>], targets: &[Val<'b>]) -> Result<LossTerms<'b>> {
        let terms = self.0.terms(tensors[0].widened(), &[targets[0].widened()])?;
        Ok(LossTerms { judged: vec![tensors[0]], ..terms })
    }
}

/// The output as bytes of `[height, width, channels]`, and as a file.
fn read_picture(output: &PictureOutput<'_>) -> Result<Reading> {
    let shape = output.shape;
    let pixels = layout_of(shape).ok_or_else(|| {
        error!(Unsupported, "the output has the shape {shape:?}, and not 1 or 3 channels of pixels")
    })?;
    let [height, width] = size_in(shape);
    let picture = output.preprocess.to_picture(output.values, pixels, [height, width]);
    let is_grey = pixels.channels == 1;

    let bytes: Vec<u8> = picture.iter().copied().step_by(if is_grey { 3 } else { 1 }).collect();
    let tensor = Tensor::new(&bytes, &[height, width, pixels.channels])?;
    let png = output.wants_file.then(|| picture_png(&picture, is_grey)).transpose()?;
    Ok(Reading { values: vec![NamedTensor::new("image", tensor)], png })
}

/// Finds the mean over the pictures of the peak signal-to-noise ratio, on the bytes that `run` writes.
struct PsnrJudge<'a> {
    sum: f64,
    count: usize,
    gallery: Gallery<'a, Compared>,
}

struct Compared {
    target: RgbImage,
    output: RgbImage,
    psnr: f64,
}

impl Judge for PsnrJudge<'_> {
    fn add(&mut self, batch: &JudgedBatch<'_>) -> Result<()> {
        let outputs = as_f32(&batch.judged[0])?;
        let targets = as_f32(batch.tensor(TARGETS_INPUT)?)?;
        let len = outputs.count() / batch.rows.len();
        for (position, &row) in batch.rows.iter().enumerate() {
            let picture = |all: &Tensor| {
                self.gallery.picture(&all.as_slice()?[position * len..][..len], all.shape())
            };
            let output = picture(&outputs)?;
            let target = picture(&targets)?;
            let psnr = psnr(&output, &target);
            self.sum += psnr;
            self.count += 1;
            self.gallery.offer(row, psnr, || Compared { target, output, psnr });
        }
        Ok(())
    }

    fn finish(self: Box<Self>, loss: f64) -> Result<Evaluation> {
        let scores = Scores::of_loss(loss).with("psnr", self.sum / self.count as f64);
        let note = "These are the pictures with the lowest PSNR.".into();
        let section =
            self.gallery.section(note, &["input", "target", "output", "PSNR"], &|kept| {
                let Compared { target, output, psnr } = &kept.details;
                Ok(vec![
                    png_cell(&self.gallery.preview(kept.row)?)?,
                    png_cell(&Preview::of(target))?,
                    png_cell(&Preview::of(output))?,
                    Cell::Text(format!("{psnr:.2} dB")),
                ])
            })?;
        Ok(Evaluation { sections: Vec::from_iter(section), ..Evaluation::new(scores) })
    }
}

fn psnr(output: &RgbImage, target: &RgbImage) -> f64 {
    let mut squares = 0;
    for (&found, &expected) in output.iter().zip(target.iter()) {
        squares += u64::from(found.abs_diff(expected)).pow(2);
    }
    let mean_square = squares as f64 / output.len() as f64;
    (10.0 * (255.0 * 255.0 / mean_square).log10()).min(PERFECT_PSNR)
}
