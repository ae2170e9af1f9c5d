//! Looks through the blocks of a JPEG, PNG or WebP file for what the decoders do not tell: which way
//! is up, and whether the file is whole.

use image::metadata::Orientation;

const JPEG_START: &[u8] = b"\xff\xd8";
const JPEG_END: &[u8] = b"\xff\xd9";
const PNG_START: &[u8] = b"\x89PNG\r\n\x1a\n";
/// Comes before the Exif tags in a JPEG file. Some programs write it in other formats too.
const EXIF_PREFIX: &[u8] = b"Exif\0\0";

/// The blocks of a file that may hold its orientation.
#[derive(Default)]
struct Blocks<'a> {
    exif: Option<&'a [u8]>,
    /// Text, among which may be XMP.
    texts: Vec<&'a [u8]>,
    /// In a JPEG file, all that follows the headers.
    scans: Option<&'a [u8]>,
}

/// The orientation in the Exif tags, or else in the XMP, as Pillow finds it.
pub(super) fn orientation(file: &[u8]) -> Option<Orientation> {
    let blocks = Blocks::of(file);
    let tags = blocks.exif.map(|exif| exif.strip_prefix(EXIF_PREFIX).unwrap_or(exif));
    tags.and_then(Orientation::from_exif_chunk)
        .or_else(|| blocks.texts.into_iter().find_map(xmp_orientation))
}

/// Whether a JPEG file lacks its end, as after a broken download. The decoder makes up the rest.
pub(in crate::images) fn is_cut_short(file: &[u8]) -> bool {
    Blocks::of(file).scans.is_some_and(|scans| !scans.windows(2).rev().any(|pair| pair == JPEG_END))
}

fn xmp_orientation(block: &[u8]) -> Option<Orientation> {
    let text = String::from_utf8_lossy(block);
    let (_, rest) = text.split_once("tiff:Orientation")?;
    let value = rest.strip_prefix("=\"").or(rest.strip_prefix('>'))?;
    Orientation::from_exif(value.get(..1)?.parse().ok()?)
}

impl<'a> Blocks<'a> {
    fn of(file: &'a [u8]) -> Self {
        // Each walk ends where the file does, and keeps what it has found.
        let mut blocks = Self::default();
        if let Some(segments) = file.strip_prefix(JPEG_START) {
            blocks.walk_jpeg(segments);
        } else if let Some(chunks) = file.strip_prefix(PNG_START) {
            blocks.walk_png(chunks);
        } else if file.starts_with(b"RIFF")
            && let Some(chunks) = file.get(12..)
        {
            blocks.walk_webp(chunks);
        }
        blocks
    }

    /// A segment is the byte 0xFF, its kind, its length and its data.
    fn walk_jpeg(&mut self, mut rest: &'a [u8]) -> Option<()> {
        const START_OF_SCAN: u8 = 0xda;
        const APP1: u8 = 0xe1;
        loop {
            let (&[marker, kind, high, low], after) = rest.split_first_chunk()?;
            // Files have padding and stray bytes between their segments.
            if marker != 0xff || kind == 0xff || kind == 0 {
                rest = &rest[1..];
                continue;
            }
            // The length counts its own two bytes.
            let len = usize::from(u16::from_be_bytes([high, low])).checked_sub(2)?;
            let data;
            (data, rest) = after.split_at_checked(len)?;
            match kind {
                START_OF_SCAN => {
                    self.scans = Some(rest);
                    return Some(());
                }
                APP1 if data.starts_with(EXIF_PREFIX) => self.exif = self.exif.or(Some(data)),
                APP1 => self.texts.push(data),
                _ => {}
            }
        }
    }

    /// A chunk is its length, its kind, its data and a checksum.
    fn walk_png(&mut self, mut rest: &'a [u8]) -> Option<()> {
        loop {
            let (&len, after) = rest.split_first_chunk()?;
            let (kind, after) = after.split_first_chunk()?;
            let (data, after) = after.split_at_checked(u32::from_be_bytes(len) as usize)?;
            match kind {
                b"eXIf" => self.exif = Some(data),
                b"iTXt" if data.starts_with(b"XML:com.adobe.xmp") => self.texts.push(data),
                _ => {}
            }
            rest = after.get(4..)?;
        }
    }

    /// A chunk is its kind, its length and its data, which is padded to an even length.
    fn walk_webp(&mut self, mut rest: &'a [u8]) -> Option<()> {
        loop {
            let (kind, after) = rest.split_first_chunk()?;
            let (&len, after) = after.split_first_chunk()?;
            let (data, after) = after.split_at_checked(u32::from_le_bytes(len) as usize)?;
            match kind {
                b"EXIF" => self.exif = Some(data),
                b"XMP " => self.texts.push(data),
                _ => {}
            }
            rest = after.get(data.len() % 2..)?;
        }
    }
}
