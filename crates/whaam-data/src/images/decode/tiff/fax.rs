//! Decodes the strips of a black and white TIFF in the codes of fax machines, as scanners write it.

use hayro_ccitt::{DecodeSettings, Decoder, EncodingMode};
use tiff::tags::CompressionMethod;
use whaam_ir::{Result, ensure};

use crate::images::decode::undecodable;

/// One of the codes that the CCITT defined.
#[derive(Clone, Copy)]
pub(super) struct FaxCode {
    mode: EncodingMode,
    /// Whether each row starts a byte, with no mark between the rows.
    has_aligned_rows: bool,
}

impl FaxCode {
    /// The code of a file with this `compression` and this value of the tag T4Options, if it is one.
    pub fn of(compression: CompressionMethod, t4_options: u32) -> Option<Self> {
        let is_two_dimensional = t4_options & 1 == 1;
        let mode = match compression {
            CompressionMethod::Fax4 => EncodingMode::Group4,
            CompressionMethod::Fax3 if is_two_dimensional => EncodingMode::Group3_2D,
            CompressionMethod::Fax3 | CompressionMethod::Huffman => EncodingMode::Group3_1D,
            _ => return None,
        };
        Some(Self { mode, has_aligned_rows: compression == CompressionMethod::Huffman })
    }

    /// The rows of a `strip` or a tile, with a byte of 0 or 1 for each pixel.
    pub fn decode(self, strip: &[u8], width: u32, height: u32) -> Result<Vec<u8>> {
        let settings = DecodeSettings {
            columns: width,
            rows: height,
            end_of_block: true,
            end_of_line: false,
            rows_are_byte_aligned: self.has_aligned_rows,
            encoding: self.mode,
            strict: true,
            cancel: None,
        };
        let mut rows = Rows { width: width as usize, pixels: Vec::new() };
        hayro_ccitt::decode(strip, &mut rows, &settings).map_err(undecodable)?;
        ensure!(rows.pixels.len() >= rows.width * height as usize, Data, "some rows are missing");
        Ok(rows.pixels)
    }
}

struct Rows {
    width: usize,
    pixels: Vec<u8>,
}

impl Decoder for Rows {
    fn push_row(&mut self, changes: &[u32]) {
        let start = self.pixels.len();
        let mut value = 0;
        for &change in changes {
            self.pixels.resize(start + self.width.min(change as usize), value);
            value ^= 1;
        }
        self.pixels.resize(start + self.width, value);
    }
}
