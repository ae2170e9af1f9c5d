//! Reads the saved settings of an image processor of Transformers, as the class that they name does.

use serde_json::Value;
use whaam_ir::{Result, bail, ensure};

use super::UNIT_RESCALE;
use super::classes::{self, Class, Steps};
use super::keys::{Keys, height_and_width, side};
use crate::images::geometry::Resize;
use crate::images::preprocess::Preprocess;

/// From this size on, ConvNeXt's processor squashes a picture and does not crop it.
pub(super) const CONVNEXT_UNCROPPED_SIZE: usize = 384;
/// What a crop that is larger than the picture is filled up with.
const BLACK: [u8; 3] = [0; 3];

/// Keys that say nothing about a picture's pixels, or only what the model's input decides.
pub(super) const HARMLESS_KEYS: &[&str] = &[
    // Who wrote the file.
    "processor_class",
    "model_type",
    "transformers_version",
    // The form of the result.
    "data_format",
    "device",
    "disable_grouping",
    "do_convert_rgb",
    "input_data_format",
    "model_input_names",
    "return_tensors",
    // Masks and texts.
    "do_reduce_labels",
    "ignore_index",
    "image_seq_length",
    "num_labels",
    "reduce_labels",
    // Published files have it, and no class reads it.
    "feature_size",
];

/// How the user gets past a refusal.
const WAY_OUT: &str = "To resize, crop, rescale and normalise as its other keys say, give as \
                       preprocess a copy of the file without its type";

pub(super) fn read(type_name: &str, mut keys: Keys<'_>) -> Result<Preprocess> {
    let shown_name = type_name.escape_debug();
    let Some(class) = classes::find(type_name) else {
        bail!(Unsupported, "whaam does not know the steps of {shown_name}. {WAY_OUT}")
    };
    if let Some(code) = keys.take("auto_map") {
        ensure!(
            code.get("AutoImageProcessor").or(code.get("AutoFeatureExtractor")).is_none(),
            Unsupported,
            "'auto_map' replaces {shown_name} by the model's own code. {WAY_OUT}"
        );
    }

    let mut preprocess = Preprocess::unchanged();
    preprocess.fill = Some(BLACK);
    preprocess.resample = keys.filter("resample")?.unwrap_or(class.resample);
    read_geometry(&class, &mut keys, &mut preprocess)?;
    read_values(&class, &mut keys, &mut preprocess)?;

    keys.skip(HARMLESS_KEYS);
    // Without a `pad_size`, pictures are padded to the largest, and all have one size here.
    if !keys.switch("do_pad", false)? {
        keys.skip(&["pad_size"]);
    }
    // These count only with `do_pan_and_scan`, which is refused.
    keys.skip(&[
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_min_ratio_to_activate",
    ]);
    if let Some(unknown) = keys.unknown() {
        bail!(
            Unsupported,
            "whaam does not know what {unknown} would do to the pixels of {shown_name}. If nothing, \
             give as preprocess a copy of the file without that"
        );
    }
    Ok(preprocess)
}

/// Sets the resize and the crops.
fn read_geometry(class: &Class, keys: &mut Keys<'_>, preprocess: &mut Preprocess) -> Result<()> {
    let is_square = keys.switch("default_to_square", class.default_to_square)?;
    let expected = "a number, a height and a width, or a shortest edge";
    let size = keys.read("size", expected, |size| as_resize(size, is_square))?;
    let size = size.unwrap_or(class.size);
    let resizes = keys.switch("do_resize", true)?;
    let crops = keys.switch("do_center_crop", class.do_center_crop)?;
    let crop_size = keys.height_and_width("crop_size")?.or(class.crop_size.map(|side| [side; 2]));

    if crops && class.steps != Steps::NoCrop {
        let Some(crop_size) = crop_size else {
            bail!(Data, "'do_center_crop' needs a 'crop_size'")
        };
        if class.steps == Steps::Perceiver {
            preprocess.first_crop = Some(perceiver_crop(size, crop_size)?);
        } else {
            preprocess.crop = Some(crop_size);
        }
    }

    let resize = adjust_size(class, size, keys)?;
    if !resizes {
        return Ok(());
    }
    preprocess.resize = Some(resize);
    if class.steps == Steps::ConvNext {
        let edge = shortest_edge(class, size)?;
        if edge < CONVNEXT_UNCROPPED_SIZE {
            // Its resize ends in a crop. With a second one, they are one only if that is centred.
            let crop = *preprocess.crop.get_or_insert([edge; 2]);
            ensure!(
                crop.iter().all(|&side| side <= edge && (edge - side).is_multiple_of(2)),
                Unsupported,
                "ConvNext crops to 'size', so 'crop_size' must be less by an even number. Give as \
                 preprocess a copy of the file with such a one"
            );
        }
    }
    Ok(())
}

/// Reads the key `size`.
fn as_resize(size: &Value, is_square: bool) -> Option<Resize> {
    let Some(members) = size.as_object() else {
        return match side(size) {
            Some(edge) if !is_square => Some(Resize::ShortestEdge(edge)),
            _ => height_and_width(size).map(Resize::Exactly),
        };
    };
    let member = |name: &str| side(&size[name]);
    let member_count = members.values().filter(|value| !value.is_null()).count();
    match (member_count, member("shortest_edge"), member("max_height")) {
        (1, Some(edge), _) => Some(Resize::ShortestEdge(edge)),
        (2, Some(shortest), _) => {
            Some(Resize::Edges { shortest, longest: member("longest_edge")? })
        }
        (2, None, Some(height)) => Some(Resize::AtMost([height, member("max_width")?])),
        (2, None, None) => height_and_width(size).map(Resize::Exactly),
        _ => None,
    }
}

/// What `class` really resizes to when it is given this `size`.
fn adjust_size(class: &Class, size: Resize, keys: &mut Keys<'_>) -> Result<Resize> {
    Ok(match class.steps {
        Steps::Clip if keys.switch("use_square_size", false)? => {
            // The class takes the side from its own default, whatever the file's `size` is.
            Resize::Exactly([shortest_edge(class, class.size)?; 2])
        }
        Steps::ConvNext => {
            let crop_share = keys.factor("crop_pct")?.unwrap_or(224.0 / 256.0);
            let edge = shortest_edge(class, size)?;
            if edge < CONVNEXT_UNCROPPED_SIZE {
                Resize::ShortestEdge(enlarged(edge, crop_share))
            } else {
                Resize::Exactly([edge; 2])
            }
        }
        Steps::Levit if !matches!(size, Resize::Exactly(_)) => {
            Resize::ShortestEdge((256.0 / 224.0 * shortest_edge(class, size)? as f64) as usize)
        }
        Steps::PoolFormer if !keys.is_null("crop_pct") => {
            let crop_share = keys.factor("crop_pct")?.unwrap_or(0.9);
            match size {
                Resize::Exactly([height, width]) if height != width => {
                    Resize::Exactly([enlarged(height, crop_share), enlarged(width, crop_share)])
                }
                Resize::Exactly([edge, _]) => Resize::ShortestEdge(enlarged(edge, crop_share)),
                _ => Resize::ShortestEdge(enlarged(shortest_edge(class, size)?, crop_share)),
            }
        }
        Steps::PpLcNet if keys.is_null("resize_short") => {
            keys.skip(&["size_divisor"]);
            size
        }
        Steps::PpLcNet => Resize::InMultiples {
            shortest: keys.side("resize_short")?.unwrap_or(256),
            multiple: keys.side("size_divisor")?.unwrap_or(1),
            rounds: true,
        },
        Steps::TextNet => Resize::InMultiples {
            shortest: shortest_edge(class, size)?,
            multiple: keys.side("size_divisor")?.unwrap_or(32),
            rounds: false,
        },
        _ => size,
    })
}

/// The length of which `side` is this `share`.
pub(super) fn enlarged(side: usize, share: f64) -> usize {
    (side as f64 / share) as usize
}

fn shortest_edge(class: &Class, size: Resize) -> Result<usize> {
    match size {
        Resize::ShortestEdge(shortest) | Resize::Edges { shortest, .. } => Ok(shortest),
        _ => bail!(Data, "the 'size' of {} needs a 'shortest_edge'. {WAY_OUT}", class.name),
    }
}

/// The shares of a picture's shortest edge that Perceiver's crop is high and wide.
fn perceiver_crop(size: Resize, crop_size: [usize; 2]) -> Result<[f64; 2]> {
    match size {
        Resize::Exactly(size) if size[0] <= crop_size[0] && size[1] <= crop_size[1] => {
            Ok([0, 1].map(|axis| size[axis] as f64 / crop_size[axis] as f64))
        }
        _ => bail!(Data, "the 'size' of Perceiver needs a height and a width within 'crop_size'"),
    }
}

/// Sets what becomes of each pixel's bytes.
fn read_values(class: &Class, keys: &mut Keys<'_>, preprocess: &mut Preprocess) -> Result<()> {
    let rescales = keys.switch("do_rescale", true)?;
    let factor = keys.factor("rescale_factor")?.unwrap_or(UNIT_RESCALE);
    if rescales {
        preprocess.rescale = factor;
    }

    let normalizes = keys.switch("do_normalize", class.statistics.is_some())?;
    let mean = keys.statistic("image_mean")?.or(class.statistics.map(|usual| usual.mean.into()));
    let std = keys.statistic("image_std")?.or(class.statistics.map(|usual| usual.std.into()));
    if normalizes && class.steps != Steps::MobileVit {
        let Some((mean, std)) = mean.zip(std.clone()) else {
            bail!(Data, "'do_normalize' needs an 'image_mean' and an 'image_std'")
        };
        preprocess.mean = mean;
        preprocess.std = std;
    }

    match class.steps {
        Steps::EfficientNet => {
            if keys.switch("rescale_offset", false)? && rescales {
                // To subtract 1 first is to subtract a mean that is 1 more.
                for mean in &mut preprocess.mean {
                    *mean += 1.0;
                }
            }
            let divides_again = keys.switch("include_top", true)?;
            if divides_again && let Some(std) = std {
                preprocess.std = if normalizes { std.iter().map(|x| x * x).collect() } else { std };
            }
        }
        Steps::MobileVit => {
            preprocess.blue_first = keys.switch("do_flip_channel_order", true)?;
            // Published files have this older name, which Transformers no longer reads.
            let older_flag = keys.flag("do_flip_channels")?;
            ensure!(
                older_flag.is_none_or(|flips| flips == preprocess.blue_first),
                Data,
                "Transformers reads 'do_flip_channel_order', which 'do_flip_channels' contradicts. \
                 Give as preprocess a copy of the file with only the first"
            );
        }
        Steps::PpLcNet => preprocess.blue_first = true,
        _ => {}
    }
    Ok(())
}
