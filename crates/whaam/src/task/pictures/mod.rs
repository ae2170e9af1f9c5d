//! The tasks that answer a picture with more than a class: with a mask, another picture, or boxes.
//!
//! | File | Its job |
//! |---|---|
//! | `input` | How a model takes pictures, and what size its outputs then have |
//! | `columns` | Where the data has its pictures and their partners |
//! | `answers` | Runs a model on pictures, and names the files of its answers |
//! | `gallery` | Keeps the worst examples for the report |
//! | `mistakes` | A classifier's worst mistakes, and where it looked |

mod answers;
mod columns;
mod detection;
mod gallery;
mod image_to_image;
mod input;
pub(super) mod mistakes;
mod segmentation;

use whaam_edit::WithHead;
use whaam_ir::error;

pub(super) use self::detection::Detection;
pub(super) use self::image_to_image::ImageToImage;
pub(super) use self::segmentation::Segmentation;
use crate::data::examples::Examples;
use crate::model::metadata::Key;
use crate::task::{Defaults, Request, RunSize, Task, choice};
use crate::{Model, Result};

/// The pixels in a batch of a model that keeps its full resolution through many layers.
const DENSE_PIXELS: usize = 1 << 20;

/// The model's own size of batch, or as many pictures as have about this many `pixels`.
fn batch_size(examples: &Examples, pixels: usize) -> usize {
    match examples.fixed_batch() {
        Some(fixed) => fixed.size,
        None => {
            let shape = examples.inputs.first().map(|input| input.array.shape());
            pictures_with(pixels, input::size_in(&shape.unwrap_or_default()))
        }
    }
}

/// How many pictures of this `size` have about this many `pixels`: a power of two from 2 to 16.
fn pictures_with(pixels: usize, size: [usize; 2]) -> usize {
    1 << (pixels / (size[0] * size[1]).max(1)).clamp(2, 16).ilog2()
}

/// A model that answers for each pixel needs many steps even if it is large, and pretrained.
fn dense_defaults(run: &RunSize) -> Defaults {
    const STEPS: usize = 1000;
    const LARGE_MODEL_RATE: f64 = 2e-4;

    let usual = Defaults::for_size(run);
    let epochs = STEPS.div_ceil(run.batches_per_epoch).max(usual.epochs);
    Defaults { epochs, lr: usual.lr.max(LARGE_MODEL_RATE), ..usual }
}

/// The loss that the user names, or that the model was trained with for `task`, or the task's first.
fn loss_name(task: &dyn Task, request: &Request<'_>) -> Result<&'static str> {
    let names = task.loss_names();
    let known = |name: &str| names.iter().copied().find(|known| *known == name);
    if let Some(name) = request.job.loss_name() {
        let task = task.name();
        let names = names.join(", ");
        return known(name)
            .ok_or_else(|| error!(Options, "{task} takes the losses {names}, not {name}"));
    }
    let recorded: Option<[String; 2]> = request.model.recorded(Key::Loss)?;
    let was_trained_for_it =
        choice::recorded(request.model)?.is_some_and(|trained| trained.name() == task.name());
    Ok(match recorded {
        Some([name, _]) if was_trained_for_it => known(&name).unwrap_or(names[0]),
        _ => names[0],
    })
}

/// `model` as it was `edited`, with the new layers noted as untrained.
fn with_new_layers(model: &Model, edited: WithHead) -> Model {
    let table = whaam_edit::find_parameters(&edited.document);
    let mut model = model.derived(edited.document, table);
    model.record(Key::Untrained, &edited.new_weights);
    model
}
