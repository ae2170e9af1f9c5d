//! Decodes a picture file, and turns it upright as its Exif tag asks. Cameras store a photo as the
//! sensor saw it, and note in that tag how they were held.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult};

/// Goes by the file's content, whatever its extension says.
pub(super) fn decode(bytes: &[u8]) -> ImageResult<DynamicImage> {
    let mut decoder = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}
