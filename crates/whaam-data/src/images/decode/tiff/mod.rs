//! Decodes the first page of a TIFF file into its samples, of which `colour.rs` makes pixels.
//!
//! The library unpacks samples of every layout, but refuses to hand over those of a palette, and those
//! of most fax codes. So it gets a copy of the file that claims to be grey, and the codes of
//! [`fax`] are read apart from it.

mod colour;
mod fax;

use std::io::Cursor;
use std::ops::Range;

use image::DynamicImage;
use image::metadata::Orientation;
use tiff::decoder::{ChunkType, Decoder, Limits};
use tiff::tags::{CompressionMethod, Tag};
use whaam_ir::{Result, ensure, error};

use self::colour::{Colours, Samples};
use self::fax::FaxCode;
use super::undecodable;

/// The most that a picture's samples may take, as in the other formats.
const MAX_BYTES: u64 = 512 << 20;
/// Holds the options of the fax code Group 3.
const T4_OPTIONS: Tag = Tag::Unknown(292);

/// A file whose tags have been read.
struct Tiff<'a> {
    file: &'a [u8],
    decoder: Decoder<Cursor<&'a [u8]>>,
}

pub(super) fn is_tiff(file: &[u8]) -> bool {
    // The last two are BigTIFF.
    matches!(file.get(..4), Some(b"II*\0" | b"MM\0*" | b"II+\0" | b"MM\0+"))
}

pub(super) fn decode(file: &[u8]) -> Result<DynamicImage> {
    const FLOATING_POINT: u32 = 3;
    let mut tiff = Tiff::open(file)?;
    let mut image = if tiff.number(Tag::SampleFormat)? == Some(FLOATING_POINT) {
        ensure!(
            tiff.number(Tag::SamplesPerPixel)? >= Some(3),
            Data,
            "its greys are floating-point numbers, whose range is unknown"
        );
        image::load_from_memory(file).map_err(undecodable)?
    } else {
        let colours = Colours::of(&mut tiff)?;
        colours.paint(&Tiff::open(&tiff.plain_copy()?)?.samples()?)?
    };
    let orientation = tiff.number(Tag::Orientation)?.and_then(|code| u8::try_from(code).ok());
    if let Some(orientation) = orientation.and_then(Orientation::from_exif) {
        image.apply_orientation(orientation);
    }
    Ok(image)
}

impl<'a> Tiff<'a> {
    fn open(file: &'a [u8]) -> Result<Self> {
        let mut limits = Limits::default();
        limits.intermediate_buffer_size = MAX_BYTES as usize;
        let decoder = Decoder::new(Cursor::new(file)).map_err(undecodable)?.with_limits(limits);
        Ok(Self { file, decoder })
    }

    /// The values of `tag`. There are none if the file lacks it.
    fn numbers(&mut self, tag: Tag) -> Result<Vec<u32>> {
        Ok(self.decoder.find_tag_unsigned_vec(tag).map_err(undecodable)?.unwrap_or_default())
    }

    fn number(&mut self, tag: Tag) -> Result<Option<u32>> {
        Ok(self.numbers(tag)?.first().copied())
    }

    fn compression(&mut self) -> Result<CompressionMethod> {
        let code = self.number(Tag::Compression)?;
        Ok(code.map_or(CompressionMethod::None, |code| {
            CompressionMethod::from_u16_exhaustive(code as u16)
        }))
    }

    /// Where the strips or the tiles are in the file.
    fn chunks(&mut self) -> Result<Vec<Range<usize>>> {
        let [starts, lengths] = match self.decoder.get_chunk_type() {
            ChunkType::Strip => [Tag::StripOffsets, Tag::StripByteCounts],
            ChunkType::Tile => [Tag::TileOffsets, Tag::TileByteCounts],
        };
        let mut chunks = Vec::new();
        for (start, len) in self.numbers(starts)?.into_iter().zip(self.numbers(lengths)?) {
            let chunk = start as usize..start as usize + len as usize;
            ensure!(chunk.end <= self.file.len(), Data, "the file is cut short");
            chunks.push(chunk);
        }
        Ok(chunks)
    }

    /// A copy of the file that claims to be grey, with each byte's bits in the usual order.
    fn plain_copy(&mut self) -> Result<Vec<u8>> {
        const LOWEST_BIT_FIRST: u32 = 2;
        let mut copy = self.file.to_vec();
        claim_grey(&mut copy).ok_or_else(|| error!(Data, "its tags are damaged"))?;
        if self.number(Tag::FillOrder)? == Some(LOWEST_BIT_FIRST)
            && self.compression()? != CompressionMethod::ModernJPEG
        {
            for position in self.chunks()?.into_iter().flatten() {
                copy[position] = self.file[position].reverse_bits();
            }
        }
        Ok(copy)
    }

    fn samples(&mut self) -> Result<Samples> {
        const UNSIGNED: u32 = 1;
        let (width, height) = self.decoder.dimensions().map_err(undecodable)?;
        // The defaults are those of the format.
        let bits = self.number(Tag::BitsPerSample)?.unwrap_or(1);
        let per_pixel = self.number(Tag::SamplesPerPixel)?.unwrap_or(1);
        let format = self.number(Tag::SampleFormat)?.unwrap_or(UNSIGNED);
        ensure!(format == UNSIGNED, Data, "its samples have a sign, so their range is unknown");
        ensure!(
            matches!(bits, 1 | 2 | 4 | 8 | 16),
            Data,
            "its samples have {bits} bits; expected 1, 2, 4, 8 or 16"
        );
        check_size(width, height, per_pixel * bits.div_ceil(8))?;

        let values = vec![0; width as usize * height as usize * per_pixel as usize];
        let mut samples = Samples { width, height, bits, per_pixel: per_pixel as usize, values };
        self.read_tiles(&mut samples)?;
        Ok(samples)
    }

    /// Puts the tiles together, since the library's own way to do so misplaces tiles of separate
    /// planes. A strip is a tile as wide as the picture.
    fn read_tiles(&mut self, samples: &mut Samples) -> Result<()> {
        const SEPARATE_PLANES: u32 = 2;
        let has_planes = self.number(Tag::PlanarConfiguration)? == Some(SEPARATE_PLANES);
        let planes = if has_planes { samples.per_pixel } else { 1 };
        let t4_options = self.number(T4_OPTIONS)?.unwrap_or(0);
        let fax_code = FaxCode::of(self.compression()?, t4_options);
        let is_black_and_white = samples.bits == 1 && samples.per_pixel == 1;
        ensure!(fax_code.is_none() || is_black_and_white, Data, "it is a fax, but has colours");

        let (tile_width, tile_height) = self.decoder.chunk_dimensions();
        let tiles_across = samples.width.div_ceil(tile_width);
        let tiles_in_plane = tiles_across * samples.height.div_ceil(tile_height);
        let row_len = samples.width as usize * samples.per_pixel;
        for (number, chunk) in (0..).zip(self.chunks()?) {
            let plane = (number / tiles_in_plane) as usize;
            let top = number % tiles_in_plane / tiles_across * tile_height;
            let left = number % tiles_across * tile_width;
            let tile = match fax_code {
                Some(code) => {
                    let height = tile_height.min(samples.height - top);
                    check_size(tile_width, height, 1)?;
                    let bytes = code.decode(&self.file[chunk], tile_width, height)?;
                    Tile { bytes, bits: 8, row_len: tile_width as usize }
                }
                None => self.read_tile(number, samples.bits, samples.per_pixel / planes)?,
            };
            let rows = samples.values.chunks_exact_mut(row_len).skip(top as usize);
            for (row, tile_row) in rows.zip(tile.rows()) {
                let start = left as usize * samples.per_pixel + plane;
                for (value, sample) in row[start..].iter_mut().step_by(planes).zip(tile_row) {
                    *value = sample;
                }
            }
        }
        Ok(())
    }

    fn read_tile(&mut self, number: u32, bits: u32, samples_per_pixel: usize) -> Result<Tile> {
        let (width, height) = self.decoder.chunk_data_dimensions(number);
        check_size(width, height, samples_per_pixel as u32 * bits.div_ceil(8))?;
        let row_len = width as usize * samples_per_pixel;
        let bits = bits as usize;
        let mut bytes = vec![0; (row_len * bits).div_ceil(8) * height as usize];
        self.decoder.read_chunk_bytes(number, &mut bytes).map_err(undecodable)?;
        Ok(Tile { bytes, bits, row_len })
    }
}

/// Rows of samples, each of which starts at a new byte.
struct Tile {
    bytes: Vec<u8>,
    /// The bits of one sample.
    bits: usize,
    /// The samples in one row.
    row_len: usize,
}

impl Tile {
    fn rows(&self) -> impl Iterator<Item = impl Iterator<Item = u16>> {
        let bits = self.bits;
        self.bytes.chunks_exact((self.row_len * bits).div_ceil(8)).map(move |row| {
            (0..self.row_len).map(move |position| {
                let bit = position * bits;
                match bits {
                    16 => u16::from_ne_bytes([row[bit / 8], row[bit / 8 + 1]]),
                    _ => u16::from(row[bit / 8] << (bit % 8) >> (8 - bits)),
                }
            })
        })
    }
}

fn check_size(width: u32, height: u32, bytes_per_pixel: u32) -> Result<()> {
    let bytes = (u64::from(width) * u64::from(height)).saturating_mul(bytes_per_pixel.into());
    ensure!(bytes <= MAX_BYTES, Data, "its pixels take more than {} MiB", MAX_BYTES >> 20);
    Ok(())
}

/// Sets the first page's tag PhotometricInterpretation to BlackIsZero.
fn claim_grey(file: &mut [u8]) -> Option<()> {
    const LONG: usize = 4;
    let is_big_endian = file.starts_with(b"MM");
    let number_at = |file: &[u8], start: usize, len: usize| {
        let mut bytes = file.get(start..)?.get(..len)?.to_vec();
        if !is_big_endian {
            bytes.reverse();
        }
        Some(bytes.into_iter().fold(0, |number: usize, byte| number << 8 | usize::from(byte)))
    };
    let is_big_tiff = number_at(file, 2, 2)? == 43;
    let word = if is_big_tiff { 8 } else { 4 };
    let count_len = if is_big_tiff { 8 } else { 2 };

    // A directory is a count and that many entries: a tag, a type, a word of count and one of value.
    let directory = number_at(file, word, word)?;
    for position in 0..number_at(file, directory, count_len)? {
        let entry = directory + count_len + position * (4 + 2 * word);
        if number_at(file, entry, 2)? == usize::from(Tag::PhotometricInterpretation.to_u16()) {
            let len = if number_at(file, entry + 2, 2)? == LONG { 4 } else { 2 };
            let value = file.get_mut(entry + 4 + word..)?.get_mut(..len)?;
            value.fill(0);
            value[if is_big_endian { len - 1 } else { 0 }] = 1;
            return Some(());
        }
    }
    None
}
