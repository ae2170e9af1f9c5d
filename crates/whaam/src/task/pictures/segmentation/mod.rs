//! Segmentation: the model gives each pixel of a picture a class, and a mask holds the right ones.

mod judge;
mod scores;

use std::sync::Arc;

use whaam_data::images::{MaskClasses, MaskCoding, Masks};
use whaam_ir::{bail, ensure};
use whaam_train::{MASKS_INPUT, SegmentationLoss};

use self::judge::MaskJudge;
use self::scores::PixelScores;
use super::answers::{self, PictureAnswers};
use super::columns::{FedPairs, Partner};
use super::input::PictureInput;
use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source};
use crate::model::metadata::Key;
use crate::task::answer::Answerer;
use crate::task::job::setup::choose_output;
use crate::task::judge::{Judge, Trial};
use crate::task::{Defaults, Prepared, Reason, Request, RunSize, Task};
use crate::{JobOptions, Loss, Model, Result};

const MASKS: Partner = Partner { column: "mask", folder: "masks" };
const DICE: &str = "dice";
/// A mask with a higher value is more likely a picture of depths or of instances.
const MOST_CLASSES: usize = 4096;
/// Higher values in a mask are more often shades of grey than classes.
const MOST_LIKELY_CLASSES: usize = 100;

pub(in crate::task) struct Segmentation;

impl Task for Segmentation {
    fn name(&self) -> &'static str {
        "segmentation"
    }

    fn loss_names(&self) -> &'static [&'static str] {
        &["cross-entropy", DICE]
    }

    fn takes_head(&self) -> bool {
        true
    }

    fn claims_outright(&self, source: &Source<'_>, model: &Model) -> Result<Option<Reason>> {
        Ok(MASKS.is_in(source, model).then_some("each picture has a mask"))
    }

    fn prepare(&self, request: &Request<'_>) -> Result<Option<Prepared>> {
        let Request { job, options, .. } = *request;
        let mut model = request.model.clone();
        let output = choose_output(&model, job)?;
        let mut scores = PixelScores::of(&model, &output, options)?;

        let classes;
        if request.trains
            && let Some(head) = &job.head
        {
            ensure!(
                head == "auto",
                Options,
                "segmentation takes only --head auto, and not a tensor"
            );
            classes = found_classes(request, &scores)?;
            if classes.coding == MaskCoding::FromZero && classes.count > MOST_LIKELY_CLASSES {
                job.listener.warn([format!(
                    "the masks have values up to {}, and white (255) is ignored; if those are shades of \
                     grey or smoothed edges, save the masks with the values 0, 1, 2 and so on",
                    classes.count - 1
                )]);
            }
            model = with_classes(&model, &scores, classes.count)?;
            scores = PixelScores::of(&model, &output, options)?;
            ensure!(
                scores.class_count == classes.count,
                Unsupported,
                "the graph of '{output}' does not follow its last convolution's number of channels"
            );
            job.listener.note(format_args!(
                "The new last layer gives the logits of {} classes",
                classes.count
            ));
        } else {
            classes = existing_classes(request, &scores)?;
        }
        job.listener.note(format_args!("In masks, the values of the classes are {classes}"));
        scores.announce(&job.listener);

        let names = if job.head.is_none() { model.classes() } else { None };
        let values = (0..classes.count).map(|class| classes.value_of(class).to_string());
        let names =
            names.filter(|names| names.len() == classes.count).unwrap_or_else(|| values.collect());
        model.record(Key::Classes, &names);
        model.record(Key::Masks, &classes);

        let formula = SegmentationLoss {
            is_dice: super::loss_name(self, request)? == DICE,
            class_axis: scores.class_axis,
            are_probabilities: scores.ending.gives_probabilities(),
            resized_to: scores.is_resized().then(|| scores.input.pixels.spatial_axes()),
        };
        let loss = Loss::formula(&[&output, &scores.input.port.name], formula);
        Ok(Some(Prepared { model, output, loss, options: options.clone() }))
    }

    fn encode(&self, source: Source<'_>, inputs: &ModelInputs<'_>, _: &str) -> Result<Examples> {
        let model = inputs.model;
        let Some(classes) = model.recorded(Key::Masks)? else {
            bail!(Internal, "the model's classes have not been examined");
        };
        source.read_with(|| {
            let mut examples = Examples::default();
            let FedPairs { images, partners } = MASKS.feed(&source, inputs, &mut examples)?;
            let has_new_head = !model.untrained()?.is_empty();
            let advice =
                if has_new_head { "" } else { ". To train other classes, add --head auto" };
            let masks = Masks::new(partners, images, classes, advice)?;
            examples.add_target(MASKS_INPUT, Arc::new(masks));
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
        Ok(Some(Box::new(MaskJudge::new(trial)?)))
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
        let scores = PixelScores::of(model, &output, &job.options)?;
        let plain = MaskClasses { count: scores.class_count, coding: MaskCoding::FromZero };
        let classes = model.recorded(Key::Masks)?.unwrap_or(plain);
        let read = scores.into_reader(classes);
        PictureAnswers::boxed(model, &output, &source, job, PictureInput::preprocess, read)
    }

    fn answers_in_files(&self) -> bool {
        true
    }
}

/// The classes that the masks show. To train on, there must be two.
fn found_classes(request: &Request<'_>, scores: &PixelScores) -> Result<MaskClasses> {
    let Request { source, model, .. } = *request;
    let find = || {
        // What there is to say of the preprocessing is said when the pictures are read.
        let preprocess = scores.input.preprocess(source.data(), model, &mut Examples::default())?;
        let found = MaskClasses::found_in(&MASKS.pairs(source, model)?.partners, &preprocess)?;
        ensure!(
            found.count > 1 || !request.trains,
            Data,
            "all pixels of all masks have one class, and there must be two to tell apart"
        );
        Ok(found)
    };
    find().map_err(|error: crate::Error| error.within(source.data().name()))
}

/// The classes that the model has, with the values that it was trained on, or else those of the masks.
fn existing_classes(request: &Request<'_>, scores: &PixelScores) -> Result<MaskClasses> {
    let count = scores.class_count;
    let recorded: Option<MaskClasses> = request.model.recorded(Key::Masks)?;
    if let Some(recorded) = recorded.filter(|recorded| recorded.count == count) {
        return Ok(recorded);
    }
    let mut coding = found_classes(request, scores)?.coding;
    if coding == MaskCoding::BlackAndWhite && count > 2 {
        ensure!(
            !request.trains,
            Data,
            "{}: the masks are black and white, but the model has {count} classes; --head auto gives it two",
            request.source.data().name()
        );
        coding = MaskCoding::FromZero;
    }
    Ok(MaskClasses { count, coding })
}

/// `model` with a new last layer, for `count` classes.
fn with_classes(model: &Model, scores: &PixelScores, count: usize) -> Result<Model> {
    ensure!(
        count <= MOST_CLASSES,
        Data,
        "the masks have values up to {}; the limit is {MOST_CLASSES} classes",
        count - 1
    );
    let name = &scores.name;
    let Some(axis) = scores.class_axis else {
        bail!(Unsupported, "'{name}' has no axis of classes, so it cannot get others");
    };
    let edited = whaam_edit::with_pixel_classes(&model.document, name, axis, count);
    Ok(super::with_new_layers(
        model,
        edited.map_err(|error| error.within("cannot replace the last layer"))?,
    ))
}
