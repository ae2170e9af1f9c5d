//! CSV and its relatives.

use std::io::{self, Read};

use csv::{ByteRecord, Reader, Terminator};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use whaam_ir::{Result, ensure, error};

use super::{Rows, SAMPLED_ROWS, Table, commonest};
use crate::unreadable;

/// Later ones win a tie, because commas also turn up inside numbers.
const DELIMITERS: [u8; 4] = *b",|;\t";
const SAMPLED_BYTES: u64 = 1 << 20;
/// Follows the text. It turns up inside a cell only if a quote is never closed.
const END: &str = "\n\0\n";

/// `source` as UTF-8.
pub(super) fn decoded<R: Read>(source: R, label: Option<&str>) -> Result<impl Read + use<R>> {
    let find = |label: &str| {
        Encoding::for_label(label.as_bytes())
            .ok_or_else(|| error!(Options, "unknown encoding '{label}'"))
    };
    let mut builder = DecodeReaderBytesBuilder::new();
    builder.encoding(label.map(find).transpose()?).bom_override(true);
    Ok(builder.utf8_passthru(true).strip_bom(true).build(source))
}

/// Makes every line end in a line feed, which is all that the CSV reader counts.
struct LineFeeds<R> {
    source: R,
    previous: u8,
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (len, mut kept) = (self.source.read(buffer)?, 0);
            for at in 0..len {
                let byte = buffer[at];
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept +=
                    usize::from([std::mem::replace(&mut self.previous, byte), byte] != *b"\r\n");
            }
            if kept > 0 || len == 0 {
                return Ok(kept);
            }
        }
    }
}

fn reader<R: Read>(source: R, delimiter: u8) -> Reader<R> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).terminator(Terminator::Any(b'\n'));
    builder.has_headers(false).flexible(true).from_reader(source)
}

/// The delimiter that cuts the most rows into equally many cells. In one column of sentences, none
/// cuts as many as it leaves whole.
fn delimiter(sample: &[u8]) -> u8 {
    let agreement = |delimiter: u8| {
        let records = reader(sample, delimiter).into_byte_records().flatten();
        let records = records.filter(|record| !record.as_slice().trim_ascii().is_empty());
        let widths: Vec<_> = records.take(SAMPLED_ROWS).map(|record| record.len()).collect();
        let (_, times) = commonest(widths.iter().copied().filter(|&width| width > 1));
        (times >= widths.iter().filter(|&&width| width == 1).count()).then_some((times, delimiter))
    };
    let agreeing = DELIMITERS.into_iter().filter_map(agreement);
    agreeing.max_by_key(|own| own.0).map_or(b',', |own| own.1)
}

pub(super) fn read(source: impl Read, encoding: Option<&str>) -> Result<Table> {
    let (mut source, mut sample) =
        (LineFeeds { source: decoded(source, encoding)?, previous: 0 }, Vec::new());
    source.by_ref().take(SAMPLED_BYTES).read_to_end(&mut sample).map_err(unreadable)?;
    let mut reader = reader(sample.chain(source).chain(END.as_bytes()), delimiter(&sample));
    let (mut rows, mut record, mut spanning) = (Rows::new("line"), ByteRecord::new(), (0, 0));
    while reader.read_byte_record(&mut record).map_err(|why| unreadable(why.into()))? {
        let bytes = record.as_slice();
        let breaks = bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
        let line = reader.position().line() - breaks;
        ensure!(
            !bytes.ends_with(END.as_bytes()),
            Data,
            "line {line} opens a quote that is never closed"
        );
        let (line, name) = (line - 1, encoding.unwrap_or("UTF-8"));
        let is_text = |cell: &&str| {
            !(cell.contains('\0') || (encoding.is_some() && cell.contains('\u{fffd}')))
        };
        let cells: Option<Vec<_>> =
            record.iter().map(|cell| str::from_utf8(cell).ok().filter(is_text)).collect();
        if bytes != b"\0" {
            let message = "name its encoding, such as windows-1252";
            rows.push(
                line,
                cells.ok_or_else(|| error!(Data, "line {line} is not {name} text; {message}"))?,
            )?;
        }
        if breaks > 0 {
            spanning = (spanning.0 + 1, if spanning.0 == 0 { line } else { spanning.1 });
        }
    }
    // A stray quote joins rows in the same way.
    if let (count @ 1.., first) = spanning {
        rows.notes.push(format!(
            "{count} rows have a quoted cell of several lines, first at line {first}"
        ));
    }
    rows.with_header()
}
