//! Turns what Python's `json` writes into standard JSON, which has no `NaN` or `Infinity`.

use std::io::{self, BufRead, BufReader, Cursor, Read};

/// What becomes of a key's integer that needs more than 64 bits.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WideIntegers {
    /// It stays a number, which the parser rounds.
    Rounded,
    /// It becomes a text, which keeps its digits.
    Quoted,
}

/// Parses a file of settings, such as a `config.json`.
pub fn parse_settings(text: &str) -> serde_json::Result<serde_json::Value> {
    let without_byte_order_mark = text.trim_start_matches('\u{feff}');
    serde_json::from_slice(&respelled(without_byte_order_mark.as_bytes(), WideIntegers::Rounded))
}

/// The settings in the file called `name` beside `file`, or null if there is none. A link that leads
/// nowhere, as in a hub cache that was copied in part, is an error.
#[cfg(any(feature = "audio", feature = "text"))]
pub(crate) fn read_beside(
    file: &std::path::Path,
    name: &str,
) -> whaam_ir::Result<serde_json::Value> {
    let path = file.with_file_name(name);
    if path.symlink_metadata().is_err() {
        return Ok(serde_json::Value::Null);
    }
    crate::read_json(&path)
}

/// The text of `source` as it is read, [`respelled`] with quotes around wide integers.
pub(crate) fn standard(source: impl Read) -> impl Read {
    BufReader::new(Respelling { source: BufReader::new(source), piece: Cursor::default() })
}

/// Works in small pieces, since a file of any size may be a single line.
struct Respelling<R> {
    source: R,
    piece: Cursor<Vec<u8>>,
}

impl<R: BufRead> Respelling<R> {
    /// The text up to the end of the next string.
    fn next_piece(&mut self) -> io::Result<Vec<u8>> {
        let mut before_string = Vec::new();
        self.source.read_until(b'"', &mut before_string)?;
        let mut piece = respelled(&before_string, WideIntegers::Quoted);
        while self.source.read_until(b'"', &mut piece)? > 0 {
            let before_quote = piece.iter().rev().skip(1);
            let backslashes = before_quote.take_while(|&&byte| byte == b'\\').count();
            if backslashes.is_multiple_of(2) {
                break;
            }
        }
        Ok(piece)
    }
}

impl<R: BufRead> Read for Respelling<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.fill_buf()?.is_empty() {
            self.piece = Cursor::new(self.next_piece()?);
        }
        self.piece.read(buffer)
    }
}

/// `text` with null for `NaN`, and with quotes around infinities.
pub(crate) fn respelled(text: &[u8], wide_integers: WideIntegers) -> Vec<u8> {
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
    let mut result = Vec::with_capacity(text.len());
    let mut rest = text;
    while let Some(&first) = rest.first() {
        let len = match first {
            b'"' => string_len(rest),
            _ => rest.iter().take_while(|byte| is_in_word(byte)).count().max(1),
        };
        let (token, after) = rest.split_at(len);
        let needs_quotes = matches!(token, b"Infinity" | b"-Infinity")
            || (wide_integers == WideIntegers::Quoted
                && is_wide_integer(token)
                && result.trim_ascii_end().ends_with(b":"));
        if token == b"NaN" {
            result.extend(b"null");
        } else if needs_quotes {
            result.extend([b"\"", token, b"\""].concat());
        } else {
            result.extend_from_slice(token);
        }
        rest = after;
    }
    result
}

/// The length of the string that `text` starts with, including its quotes.
fn string_len(text: &[u8]) -> usize {
    let mut position = 1;
    while position < text.len() && text[position] != b'"' {
        position += if text[position] == b'\\' { 2 } else { 1 };
    }
    text.len().min(position + 1)
}

fn is_wide_integer(token: &[u8]) -> bool {
    token.len() >= 20 && str::from_utf8(token).is_ok_and(crate::is_wide_integer)
}
