//! Detection: the model finds the objects in a picture, and gives each a box, a class and a score.

mod head;
mod judge;
mod precision;
mod suppression;

use std::sync::Arc;

use whaam_data::images::boxes::{Annotations, Boxes};
use whaam_data::images::{Images, Preprocess, ultralytics_size};
use whaam_edit::Detector;
use whaam_ir::{Tensor, bail, ensure};
use whaam_train::BOXES_INPUT;

use self::head::DetectorHead;
use self::judge::BoxJudge;
use self::suppression::{Thresholds, detections};
use super::answers::{self, PictureAnswers, PictureOutput, Reading};
use super::columns;
use super::input::PictureInput;
use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source};
use crate::data::table::images::stated_preprocess;
use crate::model::metadata::Key;
use crate::task::answer::Answerer;
use crate::task::judge::{Judge, Trial};
use crate::task::{Defaults, Prepared, Reason, Request, RunSize, Task};
use crate::tensor::NamedTensor;
use crate::{Data, JobOptions, Model, Result};

/// The part of the canvas that each picture covers, as its left, top, right and bottom.
const WINDOWS: &str = "whaam.windows";
/// A detector shrinks its input at once, so it has room for more of it.
const PIXELS_IN_BATCH: usize = 4 * super::DENSE_PIXELS;
/// Exporting has folded BatchNorm into the convolutions, so nothing else tames a rare large gradient.
const CLIPPING_NORM: f64 = 10.0;

pub(in crate::task) struct Detection;

impl Task for Detection {
    fn name(&self) -> &'static str {
        "detection"
    }

    fn loss_names(&self) -> &'static [&'static str] {
        &["detection"]
    }

    fn takes_head(&self) -> bool {
        true
    }

    fn claims_outright(&self, source: &Source<'_>, _: &Model) -> Result<Option<Reason>> {
        Ok(source.annotations().map(|_| "the pictures have boxes"))
    }

    fn prepare(&self, request: &Request<'_>) -> Result<Option<Prepared>> {
        let Request { job, options, source, .. } = *request;
        ensure!(
            job.head.as_deref().is_none_or(|head| head == "auto"),
            Options,
            "detection takes only --head auto, and not a tensor"
        );
        let annotations =
            annotations(source).map_err(|error| error.within(source.data().name()))?;
        let mut model = request.model.clone();
        let head = DetectorHead::of(&model, options)?;
        if request.trains {
            model = head.for_classes(&model, &annotations.names, &job.listener)?;
        }

        let loss = head.loss();
        let mut options = options.clone();
        options.clip_norm.get_or_insert(CLIPPING_NORM);
        Ok(Some(Prepared { model, output: head.output, loss, options }))
    }

    fn encode(&self, source: Source<'_>, inputs: &ModelInputs<'_>, _: &str) -> Result<Examples> {
        source.read_with(|| {
            let annotations = annotations(&source)?;
            let mut examples = Examples {
                notes: annotations.notes.clone(),
                warnings: annotations.warnings.clone(),
                ..Examples::default()
            };
            let classes = head::class_numbers(inputs.model, annotations, &mut examples.notes)?;
            ensure!(annotations.used_classes().contains(&true), Data, "no picture has a box");

            let input = PictureInput::of(inputs)?;
            let preprocess = preprocess(&input, source.data(), inputs.model, &mut examples)?;
            let files = annotations.files.clone();
            let images = input.feed(&mut examples, files, preprocess, source.data())?;
            examples.add_target(WINDOWS, Arc::new(windows(&images)?));
            let boxes = Boxes::new(Arc::clone(annotations), images, classes)?;
            examples.add_target(BOXES_INPUT, Arc::new(boxes));
            Ok(examples)
        })
    }

    fn defaults(&self, run: &RunSize) -> Defaults {
        const STEPS: usize = 1000;
        const FEWEST_EPOCHS: usize = 10;
        const MOST_EPOCHS: usize = 100;
        const RATE: f64 = 2e-4;
        const NEW_HEAD_RATE: f64 = 2e-3;

        let epochs = STEPS.div_ceil(run.batches_per_epoch).clamp(FEWEST_EPOCHS, MOST_EPOCHS);
        Defaults { epochs, lr: RATE, new_head_lr: Some(NEW_HEAD_RATE) }
    }

    fn batch_size(&self, examples: &Examples) -> usize {
        super::batch_size(examples, PIXELS_IN_BATCH)
    }

    fn judge<'a>(&self, trial: &Trial<'a>) -> Result<Option<Box<dyn Judge + 'a>>> {
        Ok(Some(Box::new(BoxJudge::new(trial)?)))
    }

    /// With a preprocessing that is named or recorded, a detector has always given its raw outputs.
    fn claims_to_answer(&self, source: &Source<'_>, model: &Model) -> Result<Option<Reason>> {
        let has_pictures = source.lists_pictures() || !columns::picture_columns(source).is_empty();
        let is_claimed = has_pictures
            && source.data().preprocess.is_none()
            && !model.has_recorded(Key::Preprocess)
            && (model.document.metadata("task") == Some("detect")
                || Detector::of(&model.document).is_some());
        Ok(is_claimed.then_some("the model is a detector"))
    }

    fn encode_inputs(&self, source: Source<'_>, inputs: &ModelInputs<'_>) -> Result<Examples> {
        answers::encode_inputs(source, inputs, preprocess)
    }

    fn answerer(
        &self,
        model: &Model,
        source: Source<'_>,
        job: &JobOptions,
    ) -> Result<Option<Box<dyn Answerer>>> {
        let head = DetectorHead::of(model, &job.options)?;
        let names = head::class_names(model)?;
        let read = Box::new(move |output: &PictureOutput<'_>| read_boxes(output, &names));
        PictureAnswers::boxed(model, &head.output, &source, job, preprocess, read)
    }
}

fn annotations<'a>(source: &'a Source<'_>) -> Result<&'a Arc<Annotations>> {
    let Some(annotations) = source.annotations() else {
        bail!(Data, "detection needs boxes: give YOLO's data.yaml, or COCO's JSON");
    };
    Ok(annotations)
}

/// What the user or the model's metadata states, or else Ultralytics' steps for the model's size.
fn preprocess(
    input: &PictureInput,
    data: &Data,
    model: &Model,
    said: &mut Examples,
) -> Result<Preprocess> {
    if let Some(stated) = stated_preprocess(data, model, &mut said.warnings)? {
        return Ok(stated);
    }
    let size = match (input.fixed_size(), model.document.metadata("imgsz")) {
        (Some(size), _) => size,
        (None, Some(imgsz)) => ultralytics_size(imgsz)?,
        (None, None) => bail!(
            Options,
            "the model takes pictures of any size, and names none; give --preprocess"
        ),
    };
    let [height, width] = size;
    said.notes.push(format!("Pictures are letterboxed to {width} x {height} pixels"));
    Ok(Preprocess::letterbox(size))
}

fn windows(images: &Images) -> Result<Tensor> {
    let count = images.files().count();
    let mut sides = Vec::new();
    for row in 0..count {
        let placement = images.placement(row, None);
        let [[top, bottom], [left, right]] = [0, 1].map(|axis| placement.covered(axis));
        sides.extend([left, top, right, bottom].map(|side| side as f32));
    }
    Tensor::new(&sides, &[count, 4])
}

/// The objects that an output shows, with their boxes in the picture's own pixels.
fn read_boxes(output: &PictureOutput<'_>, names: &[String]) -> Result<Reading> {
    let found = detections(output.values, output.shape[2], Thresholds::TO_SHOW);
    let placement = &output.placement;
    let mut corners = Vec::new();
    for detection in &found {
        for (side, &position) in detection.corners.iter().enumerate() {
            let axis = 1 - side % 2;
            let in_picture = placement.to_picture(axis, position.into());
            corners.push(in_picture.clamp(0.0, placement.original()[axis] as f64) as f32);
        }
    }

    let count = found.len();
    let scores: Vec<_> = found.iter().map(|detection| detection.score).collect();
    let classes = found.iter().map(|detection| head::name_of(names, detection.class));
    let values = vec![
        NamedTensor::new("boxes", Tensor::new(&corners, &[count, 4])?),
        NamedTensor::new("scores", Tensor::new(&scores, &[count])?),
        NamedTensor::new("classes", Tensor::from_texts(&[count], classes)?),
    ];
    Ok(Reading { values, png: None })
}
