//! Turns texts that are already cut into words into tokens, with each word's label on its first token.
//!
//! A text that is too long for the model becomes several *windows*, which overlap. Each word is
//! labelled in just one of them, where it has context on both sides.

use std::ops::Range;

use whaam_ir::{IGNORED_LABEL, Result, ensure, error};

use super::collect::{Batching, TokensBuilder};
use super::encode::Example;
use super::recipe::Side;
use super::{Tokenizer, Tokens};
use crate::{Array, BatchOptions, Sequences};

/// Two windows in a row share at most one of this many parts of their length.
const OVERLAP_PARTS: usize = 4;
/// The library takes hundreds of bytes for each byte of a text, so it gets this many words at a time,
/// and no more of a word than this many bytes.
const WORDS_AT_ONCE: usize = 1024;
const MAX_WORD_BYTES: usize = 4096;

/// Collects the windows of texts.
pub struct WordEncoder<'t> {
    tokenizer: &'t Tokenizer<'t>,
    /// The special tokens that stand before and after a text, such as `[CLS]` and `[SEP]`.
    opening: Vec<i32>,
    closing: Vec<i32>,
    /// The most tokens between those.
    room: usize,
    rows: TokensBuilder,
    places: Sequences,
    text_count: usize,
    long_text_count: usize,
    tokenless_word_count: usize,
}

/// The arrays of a data set's windows.
pub struct Windows {
    /// They have a row for each window. Those of one text follow each other.
    pub tokens: Tokens,
    /// The [`WindowPlace`] of each row.
    pub places: Array,
}

/// Which of its text's windows a row is.
#[derive(Clone, Copy)]
pub struct WindowPlace {
    /// The position of the text among all.
    pub text: usize,
    /// The number of windows that the text has.
    pub window_count: usize,
}

/// A part of a text, in words.
#[derive(Debug, PartialEq)]
struct Window {
    read: Range<usize>,
    labelled: Range<usize>,
}

impl WindowPlace {
    /// Reads one `row` of [`Windows::places`].
    pub fn read(places: &Array, row: usize) -> Result<Self> {
        let numbers = places.take(&[row], BatchOptions::default())?.integers();
        Ok(Self { text: numbers[0] as usize, window_count: numbers[1] as usize })
    }
}

impl<'t> WordEncoder<'t> {
    /// An encoder that has no texts yet.
    pub fn new(tokenizer: &'t Tokenizer<'t>) -> Result<Self> {
        let adds_special_tokens = true;
        let probe = tokenizer.inner.encode(&["a"][..], adds_special_tokens).map_err(failed)?;
        let ids: Vec<_> = probe.get_ids().iter().map(|&id| id as i32).collect();
        let words = probe.get_word_ids();
        let start = words.iter().take_while(|word| word.is_none()).count();
        let end = words.iter().rposition(Option::is_some).map_or(start, |last| last + 1);

        let added = start + ids.len() - end;
        let max_length = tokenizer.recipe.max_length;
        ensure!(max_length > added, Options, "the largest length must be above {added}");
        Ok(Self {
            tokenizer,
            opening: ids[..start].into(),
            closing: ids[end..].into(),
            room: max_length - added,
            rows: TokensBuilder::default(),
            places: Sequences::default(),
            text_count: 0,
            long_text_count: 0,
            tokenless_word_count: 0,
        })
    }

    /// Adds a text, which has a label for each of its words.
    pub fn push(&mut self, words: &[String], labels: &[i32]) -> Result<()> {
        let tokens = self.tokens_of_each(words)?;
        let lengths: Vec<_> = tokens.iter().map(Vec::len).collect();
        let windows = windows(&lengths, self.room);
        for Window { read, labelled } in &windows {
            let mut example = Example { ids: self.opening.clone(), ..Example::default() };
            for word in read.clone() {
                if labelled.contains(&word) {
                    example.labels.resize(example.ids.len(), IGNORED_LABEL as i32);
                    example.labels.push(labels[word]);
                }
                example.ids.extend(&tokens[word]);
            }
            example.ids.extend(&self.closing);
            example.labels.resize(example.ids.len(), IGNORED_LABEL as i32);
            self.rows.push(example)?;
            self.places.push(&[self.text_count as i32, windows.len() as i32])?;
        }
        self.text_count += 1;
        self.long_text_count += usize::from(windows.len() > 1);
        Ok(())
    }

    /// The tokens of each word. Every word has at least one, and no more than a window holds.
    fn tokens_of_each(&mut self, words: &[String]) -> Result<Vec<Vec<i32>>> {
        let mut tokens = vec![Vec::new(); words.len()];
        for (words, tokens) in words.chunks(WORDS_AT_ONCE).zip(tokens.chunks_mut(WORDS_AT_ONCE)) {
            let starts: Vec<_> = words
                .iter()
                .map(|word| &word[..word.floor_char_boundary(MAX_WORD_BYTES)])
                .collect();
            let adds_special_tokens = false;
            let encoding =
                self.tokenizer.inner.encode(starts, adds_special_tokens).map_err(failed)?;
            for (&id, &word) in encoding.get_ids().iter().zip(encoding.get_word_ids()) {
                if let Some(word) = word
                    && tokens[word as usize].len() < self.room
                {
                    tokens[word as usize].push(id as i32);
                }
            }
        }
        // A tokenizer drops characters such as a zero-width space, but such a word needs its tag too.
        for tokens in tokens.iter_mut().filter(|tokens| tokens.is_empty()) {
            tokens.push(self.unknown_id() as i32);
            self.tokenless_word_count += 1;
        }
        Ok(tokens)
    }

    fn unknown_id(&self) -> u32 {
        let Tokenizer { recipe, inner, .. } = self.tokenizer;
        let named =
            recipe.settings.get("unk_token").unwrap_or(&recipe.tokenizer["model"]["unk_token"]);
        named.as_str().and_then(|token| inner.token_to_id(token)).unwrap_or(self.padding_id())
    }

    fn padding_id(&self) -> u32 {
        self.tokenizer.padding.or(self.tokenizer.end).map_or(0, |token| token.id)
    }

    /// The arrays of all texts.
    pub fn finish(self) -> Result<Windows> {
        let max_length = self.tokenizer.recipe.max_length;
        let unknown = self.tokenizer.spell(self.unknown_id());
        let batching = Batching {
            padding_id: self.padding_id(),
            padding_side: Side::Right,
            is_paired: false,
            digest: None,
        };
        let mut tokens = self.rows.finish(max_length, batching)?;
        if self.long_text_count > 0 {
            tokens.notes.push(format!(
                "{} of {} texts have over {max_length} tokens, and are read in windows that overlap",
                self.long_text_count, self.text_count
            ));
        }
        if self.tokenless_word_count > 0 {
            let count = self.tokenless_word_count;
            tokens.notes.push(format!("{count} words give no tokens, and are read as {unknown}"));
        }
        Ok(Windows { tokens, places: self.places.finish(0)? })
    }
}

fn failed(why: tokenizers::Error) -> whaam_ir::Error {
    error!(Data, "the tokenizer fails on the words: {why}")
}

/// Cuts words of these `lengths` into windows of at most `room` tokens. No word is longer than that.
fn windows(lengths: &[usize], room: usize) -> Vec<Window> {
    let mut windows = Vec::new();
    let mut start = 0;
    let mut first_labelled = 0;
    loop {
        let end = start + fitting_count(lengths[start..].iter(), room);
        let Some(next_word_length) = lengths.get(end) else {
            windows.push(Window { read: start..end, labelled: first_labelled..end });
            return windows;
        };
        // The next window must have room for a new word, and this one keeps a word to label.
        let overlap = (room / OVERLAP_PARTS).min(room - next_word_length);
        let shared_count = fitting_count(lengths[first_labelled + 1..end].iter().rev(), overlap);
        let handover = end - shared_count / 2;
        windows.push(Window { read: start..end, labelled: first_labelled..handover });
        start = end - shared_count;
        first_labelled = handover;
    }
}

/// How many of the first `lengths` add up to no more than `room`.
fn fitting_count<'a>(lengths: impl Iterator<Item = &'a usize>, room: usize) -> usize {
    let mut total = 0;
    let fits = |length: &&usize| {
        total += **length;
        total <= room
    };
    lengths.take_while(fits).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_fit_and_label_each_word_once() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let room = random.usize(1..40);
            let longest = random.usize(1..=room);
            let count = random.usize(0..100);
            let lengths: Vec<_> = (0..count).map(|_| random.usize(1..=longest)).collect();

            let mut labelled_words = Vec::new();
            for Window { read, labelled } in windows(&lengths, room) {
                assert!(lengths[read.clone()].iter().sum::<usize>() <= room);
                assert!(read.start <= labelled.start && labelled.end <= read.end);
                assert!(!labelled.is_empty() || count == 0);
                labelled_words.extend(labelled);
            }
            assert_eq!(labelled_words, Vec::from_iter(0..count));
        }
    }
}
