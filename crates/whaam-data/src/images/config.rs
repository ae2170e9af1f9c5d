//! Reads the preprocessing that a pretrained model expects from the file that comes with it.
//!
//! There are two conventions: the `preprocessor_config.json` of Hugging Face's Transformers, and the
//! `pretrained_cfg` in timm's `config.json`. Where a key is missing, the default is that library's.

use std::path::{Path, PathBuf};

use serde_json::Value;
use whaam_ir::{Result, error};

use super::preprocess::{Preprocess, Resize, pillow};
use crate::read_json;

/// The files that a folder may hold. The first that exists is read.
const FILE_NAMES: [&str; 2] = ["preprocessor_config.json", "config.json"];
/// Takes bytes to the range from 0 to 1.
const DEFAULT_RESCALE: f64 = 1.0 / 255.0;
/// The share of each side of the resized picture that timm's crop keeps.
const TIMM_DEFAULT_CROP_SHARE: f64 = 0.875;
/// From this size on, ConvNeXt's processor squashes a picture and does not crop it.
const CONVNEXT_UNCROPPED_SIZE: usize = 384;

impl Preprocess {
    /// Reads `preprocessor_config.json` or timm's `config.json`. `path` is the file or its folder.
    pub fn open(path: &Path) -> Result<Self> {
        let file = find_file(path);
        let config = read_json(&file)?;
        let preprocess = match config.get("pretrained_cfg") {
            Some(timm_config) => from_timm(timm_config),
            None => from_transformers(&config),
        };
        preprocess.ok_or_else(|| {
            error!(
                Data,
                "{}: expected a preprocessor_config.json with size, image_mean and image_std, or \
                 timm's config.json",
                file.display()
            )
        })
    }
}

fn find_file(path: &Path) -> PathBuf {
    if !path.is_dir() {
        return path.to_path_buf();
    }
    // If there is none, the error should name the usual one.
    let name = FILE_NAMES.into_iter().find(|name| path.join(name).exists());
    path.join(name.unwrap_or(FILE_NAMES[0]))
}

fn from_timm(config: &Value) -> Option<Preprocess> {
    // The input's size is its channels, height and width.
    let crop = [side(&config["input_size"][1])?, side(&config["input_size"][2])?];
    let crop_share = config["crop_pct"].as_f64().unwrap_or(TIMM_DEFAULT_CROP_SHARE);
    let [height, width] = crop.map(|side| (side as f64 / crop_share) as usize);
    let resize = if config["crop_mode"] == "squash" {
        Resize::Exactly([height, width])
    } else {
        Resize::ShortestEdge(height.max(width))
    };
    let is_bicubic = config["interpolation"] == "bicubic";
    Some(Preprocess {
        resize: Some(resize),
        resample: if is_bicubic { pillow::BICUBIC } else { pillow::BILINEAR },
        crop: Some(crop),
        rounds_margin: true,
        rescale: DEFAULT_RESCALE,
        mean: numbers(&config["mean"])?,
        std: numbers(&config["std"])?,
    })
}

fn from_transformers(config: &Value) -> Option<Preprocess> {
    let is_on = |step: &str| config[step].as_bool().unwrap_or(true);
    let mut preprocess = Preprocess {
        resize: None,
        resample: config["resample"].as_u64().unwrap_or(pillow::BILINEAR),
        crop: None,
        rounds_margin: false,
        rescale: 1.0,
        mean: vec![0.0],
        std: vec![1.0],
    };
    if is_on("do_center_crop") {
        preprocess.crop = height_and_width(&config["crop_size"]);
    }
    if is_on("do_resize") {
        read_transformers_resize(config, &mut preprocess)?;
    }
    if is_on("do_rescale") {
        preprocess.rescale = config["rescale_factor"].as_f64().unwrap_or(DEFAULT_RESCALE);
    }
    if is_on("do_normalize") {
        preprocess.mean = numbers(&config["image_mean"])?;
        preprocess.std = numbers(&config["image_std"])?;
    }
    Some(preprocess)
}

/// Sets the resize, which depends on whether there is a crop, and may itself imply one.
fn read_transformers_resize(config: &Value, preprocess: &mut Preprocess) -> Option<()> {
    let size = &config["size"];
    let edge = side(&size["shortest_edge"]).or(side(size));
    let has_crop = preprocess.crop.is_some();
    let resize = match (edge, config["crop_pct"].as_f64()) {
        // This is ConvNeXt's processor, whose `size` is that of the crop.
        (Some(edge), Some(crop_share)) if edge < CONVNEXT_UNCROPPED_SIZE && !has_crop => {
            preprocess.crop = Some([edge, edge]);
            Resize::ShortestEdge((edge as f64 / crop_share) as usize)
        }
        // A bare number means the shortest edge only if a crop follows, and otherwise a square.
        (Some(edge), None) if has_crop || size.is_object() => Resize::ShortestEdge(edge),
        _ => Resize::Exactly(height_and_width(size).or(edge.map(|edge| [edge, edge]))?),
    };
    preprocess.resize = Some(resize);
    Some(())
}

fn side(value: &Value) -> Option<usize> {
    value.as_u64().map(|side| side as usize)
}

/// Reads `{"height": 224, "width": 224}`, `[224, 224]` or `224`.
fn height_and_width(value: &Value) -> Option<[usize; 2]> {
    let [height, width] = match value {
        Value::Object(_) => [&value["height"], &value["width"]],
        Value::Array(_) => [&value[0], &value[1]],
        _ => [value, value],
    };
    Some([side(height)?, side(width)?])
}

/// Reads a list of numbers, or a single one.
fn numbers(value: &Value) -> Option<Vec<f64>> {
    match value {
        Value::Array(items) => items.iter().map(Value::as_f64).collect(),
        _ => Some(vec![value.as_f64()?]),
    }
}
