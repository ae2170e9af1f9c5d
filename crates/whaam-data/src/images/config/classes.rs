//! The image processors of Transformers that whaam follows, with what each does where its file is
//! silent. `bench/checks/test_image_processors.py` compares them with the real ones.

use super::{IMAGENET_MEAN, IMAGENET_STD};
use crate::images::geometry::Resize::{self, Exactly, ShortestEdge};
use crate::images::preprocess::pillow::{BICUBIC, BILINEAR};

/// How a class departs from the usual steps: resize, crop the middle, rescale and normalise.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Steps {
    Usual,
    /// `use_square_size` squashes.
    Clip,
    /// `size` is that of a crop from a larger picture, unless it is large itself.
    ConvNext,
    /// May shift the range, and may divide by the deviation twice.
    EfficientNet,
    /// Resizes to a seventh more than `size`.
    Levit,
    /// Gives blue first, and never normalises.
    MobileVit,
    /// Crops before it resizes.
    Perceiver,
    /// Resizes to `size / crop_pct`.
    PoolFormer,
    /// Resizes to `resize_short`, and gives blue first.
    PpLcNet,
    /// Never crops.
    NoCrop,
    /// Rounds the sides up to a multiple.
    TextNet,
}

#[derive(Clone, Copy)]
pub(super) struct Statistics {
    pub mean: [f64; 3],
    pub std: [f64; 3],
}

const HALVES: Statistics = Statistics { mean: [0.5; 3], std: [0.5; 3] };
const IMAGENET: Statistics = Statistics { mean: IMAGENET_MEAN, std: IMAGENET_STD };
const REVERSED_IMAGENET: Statistics =
    Statistics { mean: [0.406, 0.456, 0.485], std: [0.225, 0.224, 0.229] };
const OPENAI: Statistics = Statistics {
    mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
    std: [0.268_629_54, 0.261_302_58, 0.275_777_11],
};

/// An image processor's class and its defaults.
#[derive(Clone, Copy)]
pub(super) struct Class {
    /// What comes before `ImageProcessor`.
    pub name: &'static str,
    pub steps: Steps,
    pub size: Resize,
    /// Whether a bare number as `size` means a square, and not the shortest edge.
    pub default_to_square: bool,
    pub resample: u64,
    pub do_center_crop: bool,
    /// The side of a square.
    pub crop_size: Option<usize>,
    /// A class without any does not normalise by default.
    pub statistics: Option<Statistics>,
}

/// Most classes squash a picture to a square.
const SQUASHING: Class = Class {
    name: "",
    steps: Steps::Usual,
    size: Exactly([224; 2]),
    default_to_square: true,
    resample: BICUBIC,
    do_center_crop: false,
    crop_size: None,
    statistics: Some(HALVES),
};

/// The others keep its proportions, and then crop it.
const CROPPING: Class = Class {
    size: ShortestEdge(224),
    default_to_square: false,
    do_center_crop: true,
    crop_size: Some(224),
    ..SQUASHING
};

#[rustfmt::skip]
const CLASSES: &[Class] = &[
    Class { name: "Beit", crop_size: Some(224), ..SQUASHING },
    Class { name: "Bit", statistics: Some(OPENAI), ..CROPPING },
    Class { name: "Blip", size: Exactly([384; 2]), statistics: Some(OPENAI), ..SQUASHING },
    Class { name: "ChineseCLIP", statistics: Some(OPENAI), ..CROPPING },
    Class { name: "CLIP", steps: Steps::Clip, statistics: Some(OPENAI), ..CROPPING },
    Class {
        name: "ConvNext", steps: Steps::ConvNext, size: ShortestEdge(384), default_to_square: false,
        ..SQUASHING
    },
    Class {
        name: "DeiT", size: Exactly([256; 2]), do_center_crop: true, crop_size: Some(224),
        ..SQUASHING
    },
    Class { name: "DINOv3ViT", resample: BILINEAR, statistics: Some(IMAGENET), ..SQUASHING },
    Class {
        name: "EfficientNet", steps: Steps::EfficientNet, size: Exactly([346; 2]),
        crop_size: Some(289), ..SQUASHING
    },
    Class { name: "Gemma3", steps: Steps::NoCrop, resample: BILINEAR, ..SQUASHING },
    Class { name: "Levit", steps: Steps::Levit, statistics: Some(IMAGENET), ..CROPPING },
    Class { name: "MobileNetV1", size: ShortestEdge(256), resample: BILINEAR, ..CROPPING },
    Class { name: "MobileNetV2", size: ShortestEdge(256), resample: BILINEAR, ..CROPPING },
    Class { name: "MobileViT", steps: Steps::MobileVit, crop_size: Some(256), ..CROPPING },
    Class {
        name: "Perceiver", steps: Steps::Perceiver, do_center_crop: true, crop_size: Some(256),
        statistics: Some(IMAGENET), ..SQUASHING
    },
    Class { name: "PoolFormer", steps: Steps::PoolFormer, statistics: Some(IMAGENET), ..CROPPING },
    Class {
        name: "PPLCNet", steps: Steps::PpLcNet, resample: BILINEAR, do_center_crop: true,
        crop_size: Some(224), statistics: Some(REVERSED_IMAGENET), ..SQUASHING
    },
    Class { name: "Pvt", statistics: Some(IMAGENET), ..SQUASHING },
    Class {
        name: "Segformer", steps: Steps::NoCrop, size: Exactly([512; 2]), resample: BILINEAR,
        statistics: Some(IMAGENET), ..SQUASHING
    },
    Class { name: "Siglip", default_to_square: false, ..SQUASHING },
    Class {
        name: "TextNet", steps: Steps::TextNet, size: ShortestEdge(640), resample: BILINEAR,
        do_center_crop: false, statistics: Some(IMAGENET), ..CROPPING
    },
    Class {
        name: "Tipsv2", size: Exactly([448; 2]), resample: BILINEAR, statistics: None, ..SQUASHING
    },
    Class { name: "ViT", resample: BILINEAR, ..SQUASHING },
];

/// The class that a file names as its type. Each has had several names, such as `ViTFeatureExtractor`
/// and `ViTImageProcessorFast`.
pub(super) fn find(type_name: &str) -> Option<Class> {
    let suffixes =
        ["ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor"];
    let name = suffixes.into_iter().find_map(|suffix| type_name.strip_suffix(suffix))?;
    CLASSES.iter().find(|class| class.name == name).copied()
}
