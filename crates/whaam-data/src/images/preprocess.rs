//! Resizing, cropping and normalising, as Hugging Face's and timm's files describe them.

use std::path::Path;

use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::DynamicImage;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use whaam_ir::{Result, ensure, error};

use crate::read_json;

/// The longest side that a picture may be given.
const LARGEST_SIDE: usize = 16_384;
/// The least share of each side that a random crop keeps.
const SMALLEST_CROP: f64 = 0.7;

/// Random changes to the images that train.
#[derive(Clone, Copy, Default)]
pub struct Augment {
    /// Mirrors half of them.
    pub flip: bool,
    /// Takes a random part of each.
    pub crop: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Resize {
    /// To a height and a width.
    Exactly([usize; 2]),
    ShortestEdge(usize),
}

/// All that decides how a picture becomes numbers. Exported models hold it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Preprocess {
    resize: Option<Resize>,
    /// Pillow's number for the filter.
    resample: u64,
    /// The height and the width of the middle that is kept.
    crop: Option<[usize; 2]>,
    /// Whether half of an odd margin is rounded to even, as torchvision does, and not down.
    rounds_margin: bool,
    rescale: f64,
    mean: Vec<f64>,
    std: Vec<f64>,
}

fn side(value: &Value) -> Option<usize> {
    value.as_u64().map(|side| side as usize)
}

fn sides(value: &Value) -> Option<[usize; 2]> {
    let pair = |height, width| Some([side(height)?, side(width)?]);
    pair(&value["height"], &value["width"]).or(pair(&value[0], &value[1])).or(pair(value, value))
}

fn numbers(value: &Value) -> Option<Vec<f64>> {
    value
        .as_array()
        .map_or(std::slice::from_ref(value), |all| all)
        .iter()
        .map(Value::as_f64)
        .collect()
}

impl Preprocess {
    /// Reads `preprocessor_config.json` or timm's `config.json`. `path` is the file or its folder.
    pub fn open(path: &Path) -> Result<Self> {
        let inside = ["preprocessor_config.json", "config.json"].map(|name| path.join(name));
        let file = inside
            .iter()
            .find(|file| file.exists())
            .map_or(if path.is_dir() { &inside[0] } else { path }, |file| file);
        let config = read_json(file)?;
        let found = config
            .get("pretrained_cfg")
            .map_or_else(|| Self::of_transformers(&config), Self::of_timm);
        found.ok_or_else(|| error!(Data, "{}: expected a preprocessor_config.json with size, image_mean and image_std, or timm's config.json", file.display()))
    }

    fn of_timm(config: &Value) -> Option<Self> {
        let crop = [side(&config["input_size"][1])?, side(&config["input_size"][2])?];
        let scaled =
            crop.map(|side| (side as f64 / config["crop_pct"].as_f64().unwrap_or(0.875)) as usize);
        let is_squashed = config["crop_mode"] == "squash";
        Some(Self {
            resize: Some(if is_squashed {
                Resize::Exactly(scaled)
            } else {
                Resize::ShortestEdge(scaled[0].max(scaled[1]))
            }),
            resample: if config["interpolation"] == "bicubic" { 3 } else { 2 },
            crop: Some(crop),
            rounds_margin: true,
            rescale: 1.0 / 255.0,
            mean: numbers(&config["mean"])?,
            std: numbers(&config["std"])?,
        })
    }

    fn of_transformers(config: &Value) -> Option<Self> {
        let is_on = |name: &str| config[name].as_bool().unwrap_or(true);
        let (size, mut crop) =
            (&config["size"], sides(&config["crop_size"]).filter(|_| is_on("do_center_crop")));
        let edge = side(&size["shortest_edge"]).or(side(size));
        let resize = match (edge, config["crop_pct"].as_f64()) {
            _ if !is_on("do_resize") => None,
            // ConvNeXt's processor crops only below this size.
            (Some(edge @ ..384), Some(share)) if crop.is_none() => {
                crop = Some([edge; 2]);
                Some(Resize::ShortestEdge((edge as f64 / share) as usize))
            }
            (Some(edge), None) if crop.is_some() || size.is_object() => {
                Some(Resize::ShortestEdge(edge))
            }
            _ => Some(Resize::Exactly(sides(size).or(edge.map(|edge| [edge; 2]))?)),
        };
        let statistic = |name: &str, neutral| {
            if is_on("do_normalize") { numbers(&config[name]) } else { Some(vec![neutral]) }
        };
        Some(Self {
            resize,
            resample: config["resample"].as_u64().unwrap_or(2),
            crop,
            rounds_margin: false,
            rescale: if is_on("do_rescale") {
                config["rescale_factor"].as_f64().unwrap_or(1.0 / 255.0)
            } else {
                1.0
            },
            mean: statistic("image_mean", 0.0)?,
            std: statistic("image_std", 1.0)?,
        })
    }

    /// Whether each pixel keeps its value from 0 to 255.
    pub fn keeps_bytes(&self) -> bool {
        self.rescale == 1.0
            && self.mean.iter().all(|&mean| mean == 0.0)
            && self.std.iter().all(|&std| std == 1.0)
    }

    pub(super) fn check(&self, channels: usize) -> Result<()> {
        let fits =
            [&self.mean, &self.std].iter().all(|values| [1, channels].contains(&values.len()));
        ensure!(
            fits && !self.std.contains(&0.0),
            Data,
            "the preprocessing needs a mean and a deviation above 0 for each of the model's {channels} channels"
        );
        let resized = self.resize.map(|resize| match resize {
            Resize::Exactly(sides) => sides,
            Resize::ShortestEdge(edge) => [edge; 2],
        });
        let is_sane = [resized, self.crop]
            .into_iter()
            .flatten()
            .flatten()
            .all(|side| (1..=LARGEST_SIDE).contains(&side));
        ensure!(is_sane, Data, "the preprocessing needs sides of 1 to {LARGEST_SIDE} pixels");
        Ok(())
    }

    fn resized(&self, image: &DynamicImage) -> [usize; 2] {
        let own = [image.height(), image.width()].map(|side| side as usize);
        match self.resize {
            Some(Resize::Exactly(sides)) => sides,
            Some(Resize::ShortestEdge(edge)) => {
                own.map(|side| side * edge / own[0].min(own[1]).max(1))
            }
            None => own,
        }
    }

    /// The height and the width that `image` gets.
    pub(super) fn size(&self, image: &DynamicImage) -> [usize; 2] {
        self.crop.unwrap_or_else(|| self.resized(image))
    }

    /// For each channel, the number that each byte stands for.
    pub(super) fn levels(&self) -> [[f32; 256]; 3] {
        std::array::from_fn(|channel| {
            let [mean, std] = [&self.mean, &self.std].map(|values| values[channel % values.len()]);
            std::array::from_fn(|byte| ((byte as f64 * self.rescale - mean) / std) as f32)
        })
    }

    /// RGBA bytes of this `size`. Only the part that the crop keeps is resized.
    pub(super) fn apply(
        &self,
        image: DynamicImage,
        size: [usize; 2],
        random: Option<(Augment, fastrand::Rng)>,
    ) -> Result<Vec<u8>> {
        let (augment, mut rng) =
            random.unwrap_or_else(|| (Augment::default(), fastrand::Rng::with_seed(0)));
        let image = if augment.flip && rng.bool() { image.fliph() } else { image };
        let (own, resized) = ([image.height(), image.width()].map(f64::from), self.resized(&image));
        let share =
            if augment.crop { SMALLEST_CROP + (1.0 - SMALLEST_CROP) * rng.f64() } else { 1.0 };
        let [(top, height), (left, width)] = [0, 1].map(|axis| {
            let (scale, kept) = (own[axis] / resized[axis] as f64, size[axis].min(resized[axis]));
            let (len, half) =
                (own[axis].min(kept as f64 * scale * share), (resized[axis] - kept) as f64 / 2.0);
            let middle =
                if self.rounds_margin { half.round_ties_even() } else { half.floor() } * scale;
            let start = if augment.crop { (own[axis] - len) * rng.f64() } else { middle };
            (start, len.min((own[axis] - start).next_down()))
        });
        let algorithm = match self.resample {
            0 => ResizeAlg::Nearest,
            1 => ResizeAlg::Convolution(FilterType::Lanczos3),
            3 => ResizeAlg::Convolution(FilterType::CatmullRom),
            4 => ResizeAlg::Convolution(FilterType::Box),
            5 => ResizeAlg::Convolution(FilterType::Hamming),
            _ => ResizeAlg::Convolution(FilterType::Bilinear),
        };
        let options = ResizeOptions::new()
            .resize_alg(algorithm)
            .use_alpha(false)
            .crop(left, top, width, height);
        let (rgba, mut result) =
            (image.into_rgba8(), Image::new(size[1] as u32, size[0] as u32, PixelType::U8x4));
        let failed = |why: &dyn std::error::Error| error!(Data, "cannot resize an image: {why}");
        let source = ImageRef::new(rgba.width(), rgba.height(), &rgba, PixelType::U8x4)
            .map_err(|why| failed(&why))?;
        Resizer::new().resize(&source, &mut result, &options).map_err(|why| failed(&why))?;
        Ok(result.into_vec())
    }
}
