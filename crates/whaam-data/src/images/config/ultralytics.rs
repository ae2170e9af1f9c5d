//! The steps with which Ultralytics feeds a classifier. Its exports need no file beside them, since
//! only the size varies, and that is in the model's metadata.

use whaam_ir::{Result, bail};

use super::UNIT_RESCALE;
use super::keys::height_and_width;
use crate::images::geometry::Resize;
use crate::images::preprocess::Preprocess;

impl Preprocess {
    /// `imgsz` is the metadata's entry of that name, such as `[224, 224]`.
    pub fn of_ultralytics_classifier(imgsz: &str) -> Result<Self> {
        let size = serde_json::from_str(imgsz).ok().and_then(|size| height_and_width(&size));
        let Some([height, width]) = size else {
            bail!(
                Model,
                "the model's metadata 'imgsz' is {imgsz:?}, which is no size; give preprocess"
            )
        };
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
}
