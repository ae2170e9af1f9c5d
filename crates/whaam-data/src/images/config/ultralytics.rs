//! The steps with which Ultralytics feeds its models. Its exports need no file beside them, since
//! only the size varies, and that is in the model's metadata.

use whaam_ir::{Result, bail};

use super::UNIT_RESCALE;
use super::keys::height_and_width;
use crate::images::geometry::Resize;
use crate::images::preprocess::Preprocess;

impl Preprocess {
    /// `imgsz` is the metadata's entry of that name, such as `[224, 224]`.
    pub fn of_ultralytics_classifier(imgsz: &str) -> Result<Self> {
        let [height, width] = ultralytics_size(imgsz)?;
        let resize = if height == width {
            Resize::ShortestEdge(height)
        } else {
            Resize::Exactly([height, width])
        };
        Ok(Self {
            resize: Some(resize),
            crop: Some([height, width]),
            rounds_margin: true,
            rescale: UNIT_RESCALE,
            ..Self::unchanged()
        })
    }

    /// A detector's steps: the whole picture fits into `size`, in proportion, with grey around it.
    pub fn letterbox(size: [usize; 2]) -> Self {
        const GREY: [u8; 3] = [114; 3];
        Self {
            resize: Some(Resize::Within(size)),
            crop: Some(size),
            fill: Some(GREY),
            rescale: UNIT_RESCALE,
            skips_antialiasing: true,
            ..Self::unchanged()
        }
    }
}

/// The height and the width in the metadata's entry `imgsz`.
pub fn ultralytics_size(imgsz: &str) -> Result<[usize; 2]> {
    let size = serde_json::from_str(imgsz).ok().and_then(|size| height_and_width(&size));
    let Some(size) = size else {
        bail!(Model, "the model's metadata 'imgsz' is {imgsz:?}, which is no size; give preprocess")
    };
    Ok(size)
}
