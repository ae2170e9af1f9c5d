//! Decodes a picture file, and turns it upright as its Exif tag asks. Cameras store a photo as the
//! sensor saw it, and note in that tag how they were held.

use std::io::Cursor;

use image::codecs::{jpeg::JpegDecoder, png::PngDecoder, tiff::TiffDecoder, webp::WebPDecoder};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageResult};

/// Goes by the file's content, whatever its extension says.
pub(super) fn decode(bytes: &[u8]) -> ImageResult<DynamicImage> {
    // One `ImageReader` could give both the pixels and the tag. But it is generic, so every decoder
    // would be compiled a second time in this crate. This function is compiled in the library.
    let mut image = image::load_from_memory(bytes)?;
    image.apply_orientation(orientation(bytes)?);
    Ok(image)
}

/// Reads only the file's headers.
fn orientation(bytes: &[u8]) -> ImageResult<Orientation> {
    let source = Cursor::new(bytes);
    match image::guess_format(bytes)? {
        ImageFormat::Jpeg => JpegDecoder::new(source)?.orientation(),
        ImageFormat::Png => PngDecoder::new(source)?.orientation(),
        ImageFormat::Tiff => TiffDecoder::new(source)?.orientation(),
        ImageFormat::WebP => WebPDecoder::new(source)?.orientation(),
        _ => Ok(Orientation::NoTransforms),
    }
}
