//! Turns the texts in a table into the arrays of tokens that a model takes.
//!
//! A [`Recipe`] is read from Hugging Face's own files, so the tokens are those that the model was
//! trained on. A [`Layout`] says what the table's columns hold, and [`Tokenizer::tokens`] encodes
//! every row once, before training.

mod chat;
mod encode;
mod recipe;

use whaam_ir::{IGNORED_LABEL, Result, ensure};

use self::encode::Example;
pub use self::encode::Tokenizer;
pub use self::recipe::Recipe;
use crate::{Array, Sequences, Table};

/// What the columns of a table hold. The numbers are the columns' positions.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Layout {
    /// A text.
    Single(usize),
    /// Two texts, which the tokenizer joins.
    Pair { first: usize, second: usize },
    /// A text that is learnt whole, with an end token.
    Document(usize),
    /// A prompt, and the completion that is learnt. Both are texts, or both are lists of messages.
    Completion { prompt: usize, completion: usize },
    /// Messages, of which the assistant's are learnt.
    Chat(usize),
}

impl Layout {
    /// The column that an error about a whole example names.
    fn first_column(self) -> usize {
        match self {
            Self::Single(column) | Self::Document(column) | Self::Chat(column) => column,
            Self::Pair { first, .. } => first,
            Self::Completion { prompt, .. } => prompt,
        }
    }
}

/// The arrays that a model of text takes, each with one row for each row of the table.
pub struct Tokens {
    /// The tokens.
    pub ids: Array,
    /// 1 for each token, and 0 for padding.
    pub mask: Array,
    /// Which text of a pair each token is from.
    pub type_ids: Array,
    /// The tokens that are learnt, with [`IGNORED_LABEL`] in place of all others.
    pub labels: Array,
    /// What the user should know about truncation.
    pub notes: Vec<String>,
}

impl Tokenizer<'_> {
    /// Encodes each row of `table`.
    pub fn tokens(&self, table: &Table, layout: Layout) -> Result<Tokens> {
        let mut builder = TokensBuilder::default();
        let max_length = self.recipe.max_length;
        table.scan(|place, cells| {
            builder.push(self.encode_row(table, place, cells, layout)?, max_length)
        })?;
        builder.finish(max_length, self.padding_id as i32)
    }

    fn encode_row(
        &self,
        table: &Table,
        place: &str,
        cells: &[&str],
        layout: Layout,
    ) -> Result<Example> {
        let cell = |column| table.cell(place, cells, column);
        // A language model's texts are not trimmed, since it must learn their spaces too.
        let encoded = match layout {
            Layout::Single(column) => self.encode_texts(cell(column)?.trim(), None),
            Layout::Pair { first, second } => {
                self.encode_texts(cell(first)?.trim(), Some(cell(second)?.trim()))
            }
            Layout::Document(column) => self.encode_completion("", cell(column)?),
            Layout::Completion { prompt, completion } => {
                self.encode_texts_or_messages(cell(prompt)?, cell(completion)?)
            }
            Layout::Chat(column) => {
                chat::parse_messages(cell(column)?).and_then(|messages| self.encode_chat(&messages))
            }
        };

        let column = layout.first_column();
        let example = encoded.map_err(|why| table.bad_cell(place, column, why))?;
        if example.ids.is_empty() {
            return Err(table.bad_cell(place, column, "the text gives no tokens"));
        }
        Ok(example)
    }

    fn encode_texts_or_messages(&self, prompt: &str, completion: &str) -> Result<Example, String> {
        match (chat::parse_messages(prompt), chat::parse_messages(completion)) {
            (Ok(earlier), Ok(later)) => self.encode_chat(&[earlier, later].concat()),
            _ => self.encode_completion(prompt, completion),
        }
    }
}

/// Collects examples, and counts what truncation does to them.
#[derive(Default)]
struct TokensBuilder {
    ids: Sequences,
    mask: Sequences,
    type_ids: Sequences,
    labels: Sequences,
    count: usize,
    truncated: usize,
    /// How many of the truncated examples have lost all their labels.
    emptied: usize,
}

impl TokensBuilder {
    fn push(&mut self, mut example: Example, max_length: usize) -> Result<()> {
        let len = example.ids.len().min(max_length);
        let labels = &example.labels[..len];
        self.count += 1;
        if example.is_truncated || example.ids.len() > max_length {
            self.truncated += 1;
            if labels.iter().all(|&label| label < 0) {
                self.emptied += 1;
            }
        }

        example.type_ids.resize(len, 0);
        self.ids.push(&example.ids[..len])?;
        self.mask.push(&vec![1; len])?;
        self.type_ids.push(&example.type_ids)?;
        self.labels.push(labels)
    }

    fn finish(self, max_length: usize, padding_id: i32) -> Result<Tokens> {
        let Self { count, truncated, emptied, .. } = self;
        ensure!(
            emptied < count,
            Data,
            "every prompt is longer than {max_length} tokens; raise the largest length"
        );
        let mut notes = Vec::new();
        if truncated > 0 {
            notes.push(format!(
                "{truncated} of {count} examples were truncated to {max_length} tokens"
            ));
        }
        if emptied > 0 {
            notes.push(format!("{emptied} of them have nothing left to learn"));
        }

        Ok(Tokens {
            ids: self.ids.finish(padding_id)?,
            mask: self.mask.finish(0)?,
            type_ids: self.type_ids.finish(0)?,
            labels: self.labels.finish(IGNORED_LABEL as i32)?,
            notes,
        })
    }
}
