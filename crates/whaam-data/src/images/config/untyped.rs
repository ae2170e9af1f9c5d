//! Reads a file that has the keys of Transformers and names no class, such as one written by hand.
//!
//! It gets the usual steps, each unless it is switched off. No class lends it a size or statistics.

use serde_json::Value;
use whaam_ir::{Result, error};

use super::UNIT_RESCALE;
use super::keys::{Keys, height_and_width, side};
use super::transformers::{CONVNEXT_UNCROPPED_SIZE, HARMLESS_KEYS, enlarged};
use crate::images::geometry::Resize;
use crate::images::preprocess::Preprocess;

pub(super) fn read(mut keys: Keys<'_>, warnings: &mut Vec<String>) -> Result<Preprocess> {
    let incomplete = || {
        error!(
            Data,
            "expected a preprocessor_config.json with size, image_mean and image_std, or timm's \
             config.json"
        )
    };

    let mut preprocess = Preprocess::unchanged();
    if let Some(filter) = keys.filter("resample")? {
        preprocess.resample = filter;
    }
    if keys.flag("do_center_crop")? != Some(false) {
        preprocess.crop = keys.height_and_width("crop_size")?;
    }
    if keys.flag("do_resize")? != Some(false) {
        let size = keys.take("size").ok_or_else(incomplete)?;
        read_resize(size, keys.factor("crop_pct")?, &mut preprocess).ok_or_else(incomplete)?;
    }
    if keys.flag("do_rescale")? != Some(false) {
        preprocess.rescale = keys.factor("rescale_factor")?.unwrap_or(UNIT_RESCALE);
    }
    if keys.flag("do_normalize")? != Some(false) {
        preprocess.mean = keys.statistic("image_mean")?.ok_or_else(incomplete)?;
        preprocess.std = keys.statistic("image_std")?.ok_or_else(incomplete)?;
    }

    // What is left of these belongs to steps that are switched off.
    keys.skip(&["crop_size", "size", "crop_pct", "rescale_factor", "image_mean", "image_std"]);
    keys.skip(HARMLESS_KEYS);
    if let Some(unknown) = keys.unknown() {
        warnings.push(format!("nothing reads {unknown}, since there is no 'image_processor_type'"));
    }
    Ok(preprocess)
}

/// Sets the resize, which depends on whether there is a crop, and may itself imply one.
fn read_resize(size: &Value, crop_share: Option<f64>, preprocess: &mut Preprocess) -> Option<()> {
    let edge = side(&size["shortest_edge"]).or(side(size));
    let has_crop = preprocess.crop.is_some();
    let resize = match (edge, crop_share) {
        // This is ConvNeXt's processor, whose `size` is that of the crop.
        (Some(edge), Some(crop_share)) if edge < CONVNEXT_UNCROPPED_SIZE && !has_crop => {
            preprocess.crop = Some([edge, edge]);
            Resize::ShortestEdge(enlarged(edge, crop_share))
        }
        // A bare number means the shortest edge only if a crop follows, and otherwise a square.
        (Some(edge), None) if has_crop || size.is_object() => Resize::ShortestEdge(edge),
        _ => Resize::Exactly(height_and_width(size).or(edge.map(|edge| [edge, edge]))?),
    };
    preprocess.resize = Some(resize);
    Some(())
}
