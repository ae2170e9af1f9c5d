//! Decodes a picture file, and turns it upright. Cameras store a photo as the sensor saw it, and note
//! in a tag how they were held.

mod container;
mod tiff;

use image::DynamicImage;
use whaam_ir::{Error, Result, ensure, error};

pub(super) use self::container::is_cut_short;

/// Goes by the file's content, whatever its extension says. Of several pages or frames, it gives the
/// first.
pub(super) fn decode(file: &[u8]) -> Result<DynamicImage> {
    let image = if tiff::is_tiff(file) {
        tiff::decode(file)?
    } else {
        // Unlike the library's readers, this function is not generic, so the decoders are compiled
        // only once, in their own crate. It does not give the orientation.
        upright(image::load_from_memory(file).map_err(undecodable)?, file)
    };
    ensure!(image.width() > 0 && image.height() > 0, Data, "it has no pixels");
    Ok(image)
}

/// `image` turned as its `file` says.
pub(super) fn upright(mut image: DynamicImage, file: &[u8]) -> DynamicImage {
    if let Some(orientation) = container::orientation(file) {
        image.apply_orientation(orientation);
    }
    image
}

/// The caller adds which picture it is.
fn undecodable(why: impl std::fmt::Display) -> Error {
    error!(Data, "{why}")
}
