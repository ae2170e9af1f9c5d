//! Turns a reply's tokens into text as they come, and finds its stop texts.
//!
//! A token may be a part of a character, and its spelling may depend on the token before it. The
//! text's end may also be the start of a stop text. So the last of it is held back until that is known.

use whaam_data::text::PromptTokenizer;

use crate::Result;

#[derive(Default)]
pub(super) struct ReplyText {
    text: String,
    /// How many tokens the text is from.
    decoded: usize,
    /// The first of those that are decoded again with the next ones, to get their spelling right.
    context_start: usize,
    /// How many bytes have been handed out as pieces.
    handed_out: usize,
}

impl ReplyText {
    /// For tokens of which the first `lead_in` come before the reply, and only decide its spelling.
    pub fn after(lead_in: usize) -> Self {
        Self { decoded: lead_in, ..Self::default() }
    }

    /// Takes in those of the reply's `tokens` that are new. Returns whether a stop text has come, which
    /// is then cut off. After the last token, even a broken character is added.
    pub fn extend(
        &mut self,
        tokenizer: &PromptTokenizer,
        tokens: &[u32],
        stops: &[String],
        is_last: bool,
    ) -> Result<bool> {
        let context = tokenizer.decode(&tokens[self.context_start..self.decoded])?;
        let whole = tokenizer.decode(&tokens[self.context_start..])?;
        let added = match whole.strip_prefix(&context) {
            Some(added) => added.to_string(),
            // Some decoders spoil a whole run of bytes for one that is invalid.
            None => tokenizer.decode(&tokens[self.decoded..])?,
        };

        let old_len = self.text.len();
        self.text.push_str(&added);
        let longest_stop = stops.iter().map(String::len).max().unwrap_or(0);
        let search_start = self.text.floor_char_boundary(old_len.saturating_sub(longest_stop));
        let is_incomplete = added.ends_with(char::REPLACEMENT_CHARACTER) && !is_last;
        let mut searched = &self.text[search_start..];
        if is_incomplete {
            searched = searched.trim_end_matches(char::REPLACEMENT_CHARACTER);
        }
        if let Some(start) = stops.iter().filter_map(|stop| searched.find(stop)).min() {
            self.text.truncate(search_start + start);
            return Ok(true);
        }

        if is_incomplete {
            self.text.truncate(old_len);
        } else if !added.is_empty() {
            self.context_start = self.decoded;
            self.decoded = tokens.len();
        }
        Ok(false)
    }

    /// The text since the last piece, but for an end that may still become one of `stops`.
    pub fn take_piece(&mut self, stops: &[String]) -> String {
        let rest = &self.text[self.handed_out..];
        let mut starts = rest.char_indices().map(|(start, _)| start);
        let held = starts.find(|&start| stops.iter().any(|stop| stop.starts_with(&rest[start..])));
        let piece = &rest[..held.unwrap_or(rest.len())];
        self.handed_out += piece.len();
        piece.into()
    }

    pub fn into_string(self) -> String {
        self.text
    }
}
