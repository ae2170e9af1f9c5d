//! Decoding: choosing tokens from logits until each reply of a batch has ended. It knows no model.
//!
//! All sequences of a batch advance together, position by position. While one is still inside its
//! prompt, it takes that token and ignores the logits. So nothing is padded, and any model gives each
//! prompt the reply that it would get alone.

mod sampler;
mod text;

use std::borrow::Cow;
use std::sync::Arc;

use fastrand::Rng;
use whaam_data::text::PromptTokenizer;
use whaam_ir::error;

use self::sampler::Sampler;
use self::text::ReplyText;
use crate::generate::config::Opening;
use crate::generate::options::DEFAULT_MAX_TOKENS;
use crate::{Decoding, Result};

/// Why a reply has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ending {
    EndToken,
    StopText,
    MaxTokens,
    Context,
}

/// What all replies of a call have in common.
#[derive(Clone)]
pub(super) struct Rules {
    pub decoding: Decoding,
    pub tokenizer: Option<Arc<PromptTokenizer>>,
    pub end_tokens: Vec<u32>,
    /// An encoder-decoder's, which says what tokens are ruled out.
    pub opening: Option<Arc<Opening>>,
    /// The most tokens of a prompt and its reply together.
    pub context: usize,
}

/// A prompt, and the reply so far.
pub(super) struct Sequence {
    /// What the encoder reads, if there is one. The decoder's prompt is then only the opening.
    pub source: Vec<u32>,
    tokens: Vec<u32>,
    prompt_len: usize,
    /// The first token that `text` decodes. Some tokenizers drop the space at the start of a text, so a
    /// reply that continues one is decoded after the prompt's last token.
    first_spelt: usize,
    sampler: Sampler,
    text: ReplyText,
    pub ending: Option<Ending>,
}

impl Sequence {
    pub fn new(prompt: Vec<u32>, continues_text: bool, rules: &Rules, rng: Rng) -> Self {
        let lead_in = usize::from(continues_text);
        Self {
            source: Vec::new(),
            prompt_len: prompt.len(),
            first_spelt: prompt.len() - lead_in,
            tokens: prompt,
            sampler: Sampler::new(&rules.decoding, rng),
            text: ReplyText::after(lead_in),
            ending: None,
        }
    }

    pub fn prompt_len(&self) -> usize {
        self.prompt_len
    }

    /// The number of tokens that the user gave.
    pub fn input_len(&self) -> usize {
        if self.source.is_empty() { self.prompt_len } else { self.source.len() }
    }

    pub fn reply_tokens(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    /// The text that has become certain since the last call.
    pub fn take_piece(&mut self, rules: &Rules) -> String {
        self.text.take_piece(if self.ending.is_some() { &[] } else { &rules.decoding.stop })
    }

    pub fn into_text(self) -> String {
        self.text.into_string()
    }

    /// `logits` with minus infinity for the tokens that may not come next.
    fn allowed<'a>(&self, logits: &'a [f32], rules: &Rules) -> Cow<'a, [f32]> {
        let mut logits = Cow::Borrowed(logits);
        let Some(opening) = &rules.opening else { return logits };
        let only_now =
            if self.reply_tokens().is_empty() { &opening.suppressed_first[..] } else { &[] };
        for &token in opening.suppressed.iter().chain(only_now) {
            if let Some(logit) = logits.to_mut().get_mut(token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
        logits
    }

    fn add_token(&mut self, logits: &[f32], rules: &Rules) -> Result<()> {
        let token = self.sampler.choose(&self.allowed(logits, rules));
        let token =
            token.ok_or_else(|| error!(Diverged, "the model's logits are NaN or infinite"))?;
        self.tokens.push(token);

        let reply_len = self.reply_tokens().len();
        let mut spelt = &self.tokens[self.first_spelt..];
        if rules.end_tokens.contains(&token) {
            self.ending = Some(Ending::EndToken);
            spelt = &spelt[..spelt.len() - 1];
        } else if reply_len >= rules.decoding.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS) {
            self.ending = Some(Ending::MaxTokens);
        } else if self.tokens.len() >= rules.context {
            self.ending = Some(Ending::Context);
        }
        if let Some(tokenizer) = &rules.tokenizer
            && self.text.extend(tokenizer, spelt, &rules.decoding.stop, self.ending.is_some())?
        {
            self.ending = Some(Ending::StopText);
        }
        Ok(())
    }
}

/// What one step has given.
#[derive(Default)]
pub(super) struct Chosen {
    pub first_tokens: usize,
    pub later_tokens: usize,
}

/// The length of the rows whose logits are needed next, unless all replies have ended.
pub(super) fn next_length(batch: &[Sequence]) -> Option<usize> {
    let open = batch.iter().filter(|sequence| sequence.ending.is_none());
    open.map(|sequence| sequence.tokens.len()).min()
}

/// The first `len` tokens of each sequence, in `count` rows. Zeros fill in for replies that have ended.
pub(super) fn rows(batch: &[Sequence], len: usize, count: usize) -> Vec<Vec<u32>> {
    let mut rows = vec![vec![0; len]; count];
    for (row, sequence) in rows.iter_mut().zip(batch) {
        let known = len.min(sequence.tokens.len());
        row[..known].copy_from_slice(&sequence.tokens[..known]);
    }
    rows
}

/// Adds a token to each open sequence of `len` tokens, from its row of `logits`.
pub(super) fn advance<'a>(
    batch: &mut [Sequence],
    len: usize,
    logits: impl Iterator<Item = &'a [f32]>,
    rules: &Rules,
) -> Result<Chosen> {
    let mut chosen = Chosen::default();
    for (sequence, logits) in batch.iter_mut().zip(logits) {
        if sequence.ending.is_some() || sequence.tokens.len() > len {
            continue;
        }
        if len == sequence.prompt_len {
            chosen.first_tokens += 1;
        } else {
            chosen.later_tokens += 1;
        }
        sequence.add_token(logits, rules)?;
    }
    Ok(chosen)
}
