//! Reads timm's `config.json` into the steps with which timm evaluates a model. Where a key is
//! missing, the default is timm's.

use serde_json::Value;
use whaam_ir::{Result, bail};

use super::keys::{Keys, height_and_width, side};
use super::transformers::enlarged;
use super::{IMAGENET_MEAN, IMAGENET_STD, UNIT_RESCALE};
use crate::images::geometry::Resize;
use crate::images::preprocess::{Preprocess, pillow};

/// Keys about the weights and the classes, and the larger sizes that timm uses only on request.
#[rustfmt::skip]
const HARMLESS_KEYS: &[&str] = &[
    "architecture", "classifier", "custom_load", "description", "file", "first_conv", "global_pool",
    "hf_hub", "hf_hub_filename", "hf_hub_id", "label_descriptions", "label_names", "label_offset",
    "labels", "license", "min_input_size", "notes", "num_classes", "num_features", "origin_url",
    "paper_ids", "paper_name", "pool_size", "source", "tag", "test_crop_pct", "test_input_size",
    "test_pool_size", "url",
];

/// The part of `file` that holds timm's settings, if it is one of timm's.
pub(super) fn settings(file: &Value) -> Option<&Value> {
    // Older versions wrote them at the top of the file.
    let is_flat = file["architecture"].is_string() && file["input_size"].is_array();
    file.get("pretrained_cfg").or(is_flat.then_some(file))
}

pub(super) fn read(mut keys: Keys<'_>, model_arguments: &Value) -> Result<Preprocess> {
    let crop = input_size(&mut keys, model_arguments)?;
    let crop_share = keys.factor("crop_pct")?.unwrap_or(0.875);
    let [height, width] = crop.map(|side| enlarged(side, crop_share));
    let mean = keys.statistic("mean")?.unwrap_or(IMAGENET_MEAN.into());
    let std = keys.statistic("std")?.unwrap_or(IMAGENET_STD.into());
    let resample = keys.filter("interpolation")?.unwrap_or(pillow::BICUBIC);

    let mut fill = [0; 3];
    let resize = match keys.text("crop_mode")?.unwrap_or("center") {
        "center" if height == width => Resize::ShortestEdge(height),
        "center" => Resize::Covering([height, width]),
        "squash" => Resize::Exactly([height, width]),
        "border" => {
            fill = [0, 1, 2]
                .map(|channel| (255.0 * mean[channel % mean.len()]).round_ties_even() as u8);
            Resize::Within([height, width])
        }
        other => bail!(
            Unsupported,
            "whaam does not know the 'crop_mode' {other:?}. Give as preprocess a copy of the file \
             with center, squash or border"
        ),
    };

    keys.skip(HARMLESS_KEYS);
    if let Some(unknown) = keys.unknown() {
        bail!(
            Unsupported,
            "whaam does not know what {unknown} would do to timm's pixels. If nothing, give as \
             preprocess a copy of the file without that"
        );
    }
    Ok(Preprocess {
        resize: Some(resize),
        resample,
        crop: Some(crop),
        rounds_margin: true,
        fill: Some(fill),
        rescale: UNIT_RESCALE,
        mean,
        std,
        ..Preprocess::unchanged()
    })
}

/// The height and the width that the model takes.
fn input_size(keys: &mut Keys<'_>, model_arguments: &Value) -> Result<[usize; 2]> {
    let expected = "the channels, the height and the width";
    let stated =
        keys.read("input_size", expected, |size| Some([side(&size[1])?, side(&size[2])?]))?;
    // A model of one fixed size that was built for another takes that other.
    let is_flexible = model_arguments["dynamic_img_size"] == true
        || model_arguments["strict_img_size"] == false
        || model_arguments["use_naflex"] == true;
    if keys.flag("fixed_input_size")? == Some(true)
        && !is_flexible
        && let Some(size) = height_and_width(&model_arguments["img_size"])
    {
        return Ok(size);
    }
    Ok(stated.unwrap_or([224; 2]))
}
