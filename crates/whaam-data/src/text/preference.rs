//! Encodes a prompt with a chosen and a rejected answer, into the tokens that TRL's DPOTrainer makes.
//!
//! Errors here are plain strings, to which the caller adds the row and the column.

use whaam_ir::{DType, IGNORED_LABEL, Result, Tensor};

use super::chat::Ending;
use super::chat::conversation::{self, Message, holds_messages};
use super::encode::Example;
use super::{Row, Tokenizer};
use crate::{Array, BatchOptions, Column};

/// The cells of one row. Without a prompt, that is what both answers start with.
pub(super) struct PairCells<'a> {
    pub prompt: Option<&'a str>,
    /// The chosen one comes first.
    pub answers: [&'a str; 2],
}

/// The texts that are cut into tokens.
struct PairTexts {
    prompt: String,
    /// Each is the prompt with an answer.
    wholes: [String; 2],
    /// A chat template writes them itself.
    adds_special_tokens: bool,
    has_prompt: bool,
}

impl Tokenizer<'_> {
    /// The prompt with the chosen answer, and with the rejected one. All after the prompt is learnt.
    pub(super) fn encode_pair(
        &self,
        row: &Row<'_>,
        cells: &PairCells<'_>,
    ) -> Result<[Example; 2], String> {
        let is_chat = cells.prompt.into_iter().chain(cells.answers).any(holds_messages);
        let texts = if is_chat { self.chat_texts(row, cells)? } else { self.plain_texts(cells)? };
        let encode = |text: &str| self.encode_start(text, texts.adds_special_tokens);
        let prompt = encode(&texts.prompt)?;
        let wholes = [encode(&texts.wholes[0])?, encode(&texts.wholes[1])?];

        // A token may span the seam, and then belongs to the answer.
        let prompt_len = common_len(&prompt, &wholes[0]).min(common_len(&prompt, &wholes[1]));
        let mut remarks = Vec::new();
        if !texts.has_prompt {
            remarks.push(
                "have no prompt; --columns names the prompt's column, the chosen and the rejected",
            );
        }
        if wholes[0] == wholes[1] {
            remarks.push("are the same as the other of their pair, and teach nothing");
        }
        Ok(wholes.map(|whole| {
            let is_truncated = whole.len() > self.recipe.max_length;
            let ids: Vec<_> =
                whole.iter().take(self.recipe.max_length).map(|&id| id as i32).collect();
            let mut labels = ids.clone();
            labels[..prompt_len.min(ids.len())].fill(IGNORED_LABEL as i32);
            Example { ids, labels, is_truncated, remarks: remarks.clone(), ..Example::default() }
        }))
    }

    fn plain_texts(&self, cells: &PairCells<'_>) -> Result<PairTexts, String> {
        let end = self.end_text()?;
        let before = cells.prompt.unwrap_or_default();
        let wholes = cells.answers.map(|answer| {
            let end = if answer.ends_with(&end) { "" } else { &end };
            [before, answer, end].concat()
        });

        let prompt = cells.prompt.map_or_else(|| shared_start(cells.answers), String::from);
        Ok(PairTexts { has_prompt: !prompt.is_empty(), prompt, wholes, adds_special_tokens: true })
    }

    fn chat_texts(&self, row: &Row<'_>, cells: &PairCells<'_>) -> Result<PairTexts, String> {
        let mut chosen = conversation::messages_or_one(cells.answers[0], "assistant")?;
        let mut rejected = conversation::messages_or_one(cells.answers[1], "assistant")?;
        // Many data sets have whole conversations as answers, and repeat the question as a text.
        let is_whole = chosen.len() > 1 && !conversation::is_answer(&chosen[0]);
        let prompt = match cells.prompt {
            Some(cell) if holds_messages(cell) || !is_whole => {
                conversation::messages_or_one(cell, "user")?
            }
            _ => {
                let len = shared_len(&chosen, &rejected);
                rejected.drain(..len);
                chosen.drain(..len).collect()
            }
        };
        if prompt.is_empty() {
            return Err(
                "the chosen and the rejected messages start with no prompt in common".into()
            );
        }

        let render = |answer: &[Message], ending| {
            let conversation = row.conversation([&prompt, answer].concat(), prompt.len())?;
            self.render(&conversation, ending)
        };
        Ok(PairTexts {
            prompt: render(&[], Ending::GenerationPrompt)?,
            wholes: [
                render(&chosen, Ending::LastMessage)?,
                render(&rejected, Ending::LastMessage)?,
            ],
            adds_special_tokens: false,
            has_prompt: true,
        })
    }
}

fn common_len<T: PartialEq>(first: &[T], second: &[T]) -> usize {
    first.iter().zip(second).take_while(|(first, second)| first == second).count()
}

/// How many items both start with. Each keeps at least one for its answer.
fn shared_len<T: PartialEq>(chosen: &[T], rejected: &[T]) -> usize {
    common_len(chosen, rejected).min(chosen.len().min(rejected.len()).saturating_sub(1))
}

/// The prompt that two texts start with. A space at its end belongs to the answers' first word.
fn shared_start(texts: [&str; 2]) -> String {
    let [chosen, rejected] = texts.map(|text| text.chars().collect::<Vec<_>>());
    let len = shared_len(&chosen, &rejected);
    let mut prompt = &chosen[..len];
    if chosen.get(len) != rejected.get(len) {
        prompt = prompt.strip_suffix(&[' ']).unwrap_or(prompt);
    }
    prompt.iter().collect()
}

/// A column whose examples are two rows of another. So a batch has two rows for each example.
pub(super) struct Pairs(pub Array);

impl Column for Pairs {
    fn dtype(&self) -> DType {
        self.0.dtype()
    }

    fn shape(&self) -> Vec<usize> {
        let mut shape = self.0.shape();
        shape[0] /= 2;
        shape
    }

    fn digest(&self) -> u64 {
        self.0.digest()
    }

    fn take(&self, rows: &[usize], options: BatchOptions) -> Result<Tensor> {
        let both: Vec<_> = rows.iter().flat_map(|row| [2 * row, 2 * row + 1]).collect();
        // What is needed is counted in examples, and so would leave half of these rows blank.
        self.0.take(&both, BatchOptions { needed: None, ..options })
    }

    fn length(&self, row: usize) -> Result<Option<usize>> {
        Ok(self.0.length(2 * row)?.max(self.0.length(2 * row + 1)?))
    }
}
