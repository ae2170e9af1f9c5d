//! CSV and its relatives, with any common delimiter, line ending and encoding.
//!
//! Nothing in such a file says which of those it uses, and the file's name often lies. So the
//! delimiter is guessed from the first rows.

use std::io::{self, Read};

use csv::{ByteRecord, Reader, Terminator};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use whaam_ir::{Result, bail, ensure, error};

use super::rows::{Mode, SAMPLED_ROWS, TableBuilder};
use super::{Table, conll};
use crate::unreadable;

/// Later ones win a tie, because commas also turn up inside numbers.
const DELIMITERS: [u8; 4] = *b",|;\t";
/// How much of the file is looked at to guess the delimiter.
const SAMPLED_BYTES: u64 = 1 << 20;

/// A last line that is appended to the text. The CSV reader silently takes all that follows an
/// unclosed quote as one cell, and finding this at the end of a cell gives that away.
const SENTINEL: &[u8] = b"\n\0\n";
/// The record that the sentinel becomes when all is well.
const SENTINEL_RECORD: &[u8] = b"\0";

/// Reads delimited text. Without an `encoding` or a byte-order mark, it must be UTF-8.
pub(super) fn read(source: &mut dyn Read, encoding: Option<&str>) -> Result<Table> {
    let mut text = to_lines(source, encoding)?;
    let mut sample = Vec::new();
    text.by_ref().take(SAMPLED_BYTES).read_to_end(&mut sample).map_err(unreadable)?;
    ensure!(
        !sample.starts_with(b"{\"") && !sample.starts_with(b"[{\""),
        Data,
        "it looks like JSON, which needs a name that ends in .json or .jsonl"
    );
    if conll::has_entity_tags(&sample) {
        return conll::read(&mut sample.as_slice().chain(text));
    }
    let mut whole = sample.as_slice().chain(text).chain(SENTINEL);
    let mut reader = csv_reader(&mut whole, guess_delimiter(&sample));

    let mut table = TableBuilder::new("line");
    let mut multiline_rows = 0;
    let mut first_multiline_row = None;
    let mut has_one_column = true;
    let mut first_empty_line = None;
    let mut next_line = None;
    let mut record = ByteRecord::new();
    while reader.read_byte_record(&mut record).map_err(|why| unreadable(why.into()))? {
        let bytes = record.as_slice();
        // A line of spaces is no row, whereas `,,` and `""` are rows of empty cells.
        let is_spacing = record.len() == 1 && !bytes.is_empty() && bytes.trim_ascii().is_empty();
        if bytes == SENTINEL_RECORD || is_spacing {
            continue;
        }

        // The reader stands after the record, so count back to the line where it began.
        let inner_breaks = bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
        if bytes.ends_with(SENTINEL) {
            let line = reader.position().line() - inner_breaks;
            bail!(Data, "line {line} opens a quote that is never closed");
        }
        // This record also has a line feed of its own.
        let line = reader.position().line() - inner_breaks - 1;

        table.push(&line, &cells_as_text(&record, line, encoding)?)?;
        has_one_column &= record.len() == 1;
        if let Some(expected) = next_line.filter(|&expected| expected < line) {
            first_empty_line.get_or_insert(expected);
        }
        next_line = Some(reader.position().line());
        if inner_breaks > 0 {
            multiline_rows += 1;
            first_multiline_row.get_or_insert(line);
        }
    }

    // Polars writes a missing value so if it is alone in its row, and pandas skips such a line.
    if has_one_column && let Some(first) = first_empty_line {
        table
            .notes
            .push(format!("empty lines are skipped and are no examples, first line {first}"));
    }
    // Such cells are valid, but two stray quotes join the rows between them in just the same way.
    if let Some(first) = first_multiline_row {
        table.notes.push(format!(
            "{multiline_rows} rows have a quoted cell of several lines, first at line {first}"
        ));
    }
    table.finish_delimited()
}

/// Transcodes `source` from the named `encoding`, or from the one that its byte-order mark names.
/// With neither, the bytes pass unchanged, so that invalid UTF-8 can be reported with its line.
pub(super) fn to_utf8<'s>(
    source: &'s mut dyn Read,
    encoding: Option<&str>,
) -> Result<impl Read + use<'s>> {
    let mut builder = DecodeReaderBytesBuilder::new();
    builder.bom_override(true).utf8_passthru(true).strip_bom(true);
    if let Some(label) = encoding {
        let encoding = Encoding::for_label(label.as_bytes())
            .ok_or_else(|| error!(Options, "unknown encoding '{label}'"))?;
        builder.encoding(Some(encoding));
    }
    Ok(builder.build(source))
}

/// Like [`to_utf8`], and every line then ends in a line feed.
pub(super) fn to_lines<'s>(
    source: &'s mut dyn Read,
    encoding: Option<&str>,
) -> Result<impl Read + use<'s>> {
    Ok(LineFeeds { source: to_utf8(source, encoding)?, previous: 0 })
}

fn cells_as_text<'r>(
    record: &'r ByteRecord,
    line: u64,
    encoding: Option<&str>,
) -> Result<Vec<&'r str>> {
    ensure!(
        !record.as_slice().contains(&0),
        Data,
        "line {line} holds a NUL character, so it is not UTF-8 text; if it is UTF-16, name that encoding"
    );
    // The decoder of a named encoding turns what it cannot read into replacement characters.
    let is_garbled = |cell: &str| encoding.is_some() && cell.contains(char::REPLACEMENT_CHARACTER);
    let mut cells = Vec::with_capacity(record.len());
    for bytes in record {
        match str::from_utf8(bytes) {
            Ok(cell) if !is_garbled(cell) => cells.push(cell),
            _ => {
                let name = encoding.unwrap_or("UTF-8");
                bail!(
                    Data,
                    "line {line} is not {name} text; name its encoding, such as windows-1252"
                );
            }
        }
    }
    Ok(cells)
}

/// A reader that takes every row as it comes. Headers and widths are checked later.
fn csv_reader(source: &mut dyn Read, delimiter: u8) -> Reader<&mut dyn Read> {
    csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .terminator(Terminator::Any(b'\n'))
        .has_headers(false)
        .flexible(true)
        .from_reader(source)
}

/// The delimiter that cuts the most rows into equally many cells.
fn guess_delimiter(sample: &[u8]) -> u8 {
    let mut best_delimiter = b',';
    let mut best_agreement = 0;
    for delimiter in DELIMITERS {
        let mut widths = row_widths(sample, delimiter);
        let uncut_rows = widths.iter().filter(|&&width| width == 1).count();
        widths.retain(|&width| width > 1);
        let agreement = Mode::of(&widths).occurrences;
        // A single column of sentences has some semicolons, but more rows without them.
        if agreement >= uncut_rows && agreement >= best_agreement {
            best_delimiter = delimiter;
            best_agreement = agreement;
        }
    }
    best_delimiter
}

/// How many cells `delimiter` cuts each of the first rows into. Blank rows do not count.
fn row_widths(mut sample: &[u8], delimiter: u8) -> Vec<usize> {
    let records = csv_reader(&mut sample, delimiter).into_byte_records().flatten();
    let filled_records = records.filter(|record| !record.as_slice().trim_ascii().is_empty());
    filled_records.take(SAMPLED_ROWS).map(|record| record.len()).collect()
}

/// Turns `\r\n` and `\r` into `\n`, which is all that the CSV reader counts lines by.
struct LineFeeds<R> {
    source: R,
    /// The last byte from the source, since a `\r\n` may straddle two reads.
    previous: u8,
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.source.read(buffer)?;
            let mut kept = 0;
            for position in 0..len {
                let byte = buffer[position];
                let ends_crlf = self.previous == b'\r' && byte == b'\n';
                self.previous = byte;
                if !ends_crlf {
                    buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                    kept += 1;
                }
            }
            // Returning 0 would mean the end, so go on if the only byte was dropped.
            if kept > 0 || len == 0 {
                return Ok(kept);
            }
        }
    }
}
