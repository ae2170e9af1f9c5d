//! CoNLL and its relatives: a line for each word with its tags, and an empty line after each sentence.
//!
//! A sentence becomes one row, whose cells are JSON lists. The words' column is called `tokens`, that
//! of their tags `tags`, and any other after its place on the line, such as `field_2`.

use std::io::{BufRead, BufReader, Read};

use serde_json::Value;
use whaam_ir::{Result, bail, ensure};

use super::{Table, TableBuilder};
use crate::unreadable;

const DOCUMENT_START: &str = "-DOCSTART-";
/// Every word of a CoNLL-U file has this many fields, of which the fourth is its part of speech.
const CONLLU_FIELDS: usize = 10;
const CONLLU_TAG_FIELD: usize = 3;

struct Line {
    number: usize,
    text: String,
}

/// The sentences so far.
struct Sentences {
    table: TableBuilder,
    /// The number of fields on a word's line.
    width: Option<usize>,
    /// Whether the first field of every word so far is its number in the sentence.
    are_numbered: bool,
}

/// Whether `sample`, the start of a text file, has words with tags such as `B-PER` and `O`. A table
/// never does, since the last name in its header would have to be such a tag too.
pub(super) fn has_entity_tags(sample: &[u8]) -> bool {
    let text = String::from_utf8_lossy(sample);
    // The last line may be cut short.
    let whole_lines = text.rsplit_once('\n').map_or("", |(lines, _)| lines);
    let mut has_entity = false;
    for line in whole_lines.lines() {
        if line.trim().is_empty() || line.starts_with('#') || line.starts_with(DOCUMENT_START) {
            continue;
        }
        let [_, .., tag] = fields(line)[..] else { return false };
        let is_entity = matches!(tag.split_once('-'), Some(("B" | "I" | "E" | "S" | "L" | "U", _)));
        if !is_entity && tag != "O" {
            return false;
        }
        has_entity |= is_entity;
    }
    has_entity
}

/// Reads `text`, whose lines end in line feeds.
pub(super) fn read(text: &mut dyn Read) -> Result<Table> {
    let mut sentences =
        Sentences { table: TableBuilder::new("line"), width: None, are_numbered: true };
    let mut lines = Vec::new();
    for (number, bytes) in (1..).zip(BufReader::new(text).split(b'\n')) {
        let Ok(text) = String::from_utf8(bytes.map_err(unreadable)?) else {
            bail!(Data, "line {number} is not UTF-8 text; name its encoding, such as windows-1252");
        };
        ensure!(
            !text.contains('\0'),
            Data,
            "line {number} holds a NUL character, so it is not UTF-8 text; if it is UTF-16, name that encoding"
        );
        let has_no_word = text.trim_ascii().is_empty()
            || text.starts_with(DOCUMENT_START)
            || (number == 1 && is_header(&text));
        if has_no_word {
            sentences.push(&std::mem::take(&mut lines))?;
        } else {
            lines.push(Line { number, text });
        }
    }
    sentences.push(&lines)?;
    sentences.finish()
}

/// Only where a line has no tabs do spaces part its fields, so a word may have a space in it.
fn fields(line: &str) -> Vec<&str> {
    let line = line.trim_ascii_end();
    if line.contains('\t') {
        line.split('\t').map(str::trim_ascii).collect()
    } else {
        line.split_ascii_whitespace().collect()
    }
}

/// Whether `line` names the fields, as in `word tag`. No set of tags has one called so.
fn is_header(line: &str) -> bool {
    let line = line.to_lowercase();
    let [first, .., last] = fields(&line)[..] else { return false };
    matches!(first.trim_end_matches('s'), "word" | "token")
        && matches!(last.trim_end_matches('s'), "tag" | "ner_tag" | "ner" | "label")
}

/// Whether `line`, which comes before a sentence's words, is a comment. `#` may also be a word.
fn is_comment(line: &str, width: Option<usize>) -> bool {
    line.starts_with('#') && (line.contains('=') || width != Some(fields(line).len()))
}

/// Whether these are the fields of a CoNLL-U line such as `1-2 del` or `8.1 likes`, which is no word.
fn is_between_words(fields: &[&str]) -> bool {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    fields.len() == CONLLU_FIELDS
        && fields[0]
            .split_once(['-', '.'])
            .is_some_and(|(from, to)| is_number(from) && is_number(to))
}

impl Sentences {
    fn push(&mut self, lines: &[Line]) -> Result<()> {
        if self.width.is_none() {
            let first_word = lines.iter().find(|line| !line.text.starts_with('#'));
            self.width = first_word.map(|line| fields(&line.text).len());
        }
        let comments = lines.iter().take_while(|line| is_comment(&line.text, self.width)).count();
        let words = &lines[comments..];
        let Some(first) = words.first() else { return Ok(()) };

        let mut columns: Vec<Vec<&str>> = vec![Vec::new(); self.width.unwrap_or(1)];
        for Line { number, text } in words {
            let fields = fields(text);
            ensure!(
                fields.len() == columns.len(),
                Data,
                "line {number} has {} fields, but the first word's line has {}; each word needs its tag",
                fields.len(),
                columns.len()
            );
            if is_between_words(&fields) {
                continue;
            }
            // Files count their words from 0 or from 1.
            let start = usize::from(*columns[0].first().unwrap_or(&fields[0]) != "0");
            self.are_numbered &= fields[0].parse() == Ok(start + columns[0].len());
            for (column, field) in columns.iter_mut().zip(fields) {
                column.push(field);
            }
        }
        let cells: Vec<_> =
            columns.into_iter().map(|column| Value::from(column).to_string()).collect();
        self.table.push(&first.number, &cells)
    }

    fn finish(mut self) -> Result<Table> {
        let width = self.width.unwrap_or(1);
        let word_field = usize::from(self.are_numbered && width > 2);
        let tag_field = if word_field == 0 {
            width - 1
        } else if width == CONLLU_FIELDS {
            CONLLU_TAG_FIELD
        } else {
            word_field + 1
        };

        let mut header: Vec<_> = (1..=width).map(|field| format!("field_{field}")).collect();
        header[tag_field] = "tags".into();
        header[word_field] = "tokens".into();
        if width > word_field + 2 {
            self.table.notes.push(format!(
                "the words are field {} of each line and their tags field {}; --label field_N takes others",
                word_field + 1,
                tag_field + 1
            ));
        }
        self.table.finish_with_header(header)
    }
}
