//! One reply that is computed piece by piece, as its reader asks for it.

use std::fmt;
use std::sync::PoisonError;

use whaam_runtime::{InterruptPoint, InterruptPoller};

use super::decoding::{Rules, Sequence};
use super::prompt::needs_tokenizer;
use super::reply::Usage;
use super::{Generator, Run};
use crate::{Decoding, Prompt, Reply, Result};

/// The pieces of a reply's text. See [`Generator::stream`].
pub struct Stream {
    generator: Generator,
    rules: Rules,
    run: Run,
    /// It has one sequence.
    batch: Vec<Sequence>,
    usage: Usage,
    has_failed: bool,
}

impl Stream {
    pub(super) fn start(
        generator: &Generator,
        prompt: Prompt,
        decoding: &Decoding,
    ) -> Result<Self> {
        generator.0.tokenizer.as_ref().ok_or_else(needs_tokenizer)?;
        let rules = generator.rules(decoding)?;
        let batch = generator.sequences(&[prompt], &rules)?;
        let mut usage = Usage::default();
        let run =
            generator.start_run(&batch, generator.0.stepper.batch_size(1), &rules, &mut usage)?;
        Ok(Self { generator: generator.clone(), rules, run, batch, usage, has_failed: false })
    }

    /// The reply as far as it has been computed.
    pub fn into_reply(mut self) -> Reply {
        Reply::new(self.batch.swap_remove(0), self.usage)
    }

    /// Waits for any batch, which would otherwise have to compile the model again after each token.
    fn step_in_turn(&mut self) -> Result<bool> {
        let _turn = self.generator.0.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.generator.step(&self.run, &mut self.batch, &self.rules, &mut self.usage)
    }

    fn next_piece(&mut self) -> Result<Option<String>> {
        let mut interrupts = InterruptPoller::start();
        while self.step_in_turn()? {
            let piece = self.batch[0].take_piece(&self.rules);
            if !piece.is_empty() {
                return Ok(Some(piece));
            }
            interrupts.check(InterruptPoint::Loop)?;
        }
        Ok(None)
    }
}

impl Iterator for Stream {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        if self.has_failed {
            return None;
        }
        self.next_piece().inspect_err(|_| self.has_failed = true).transpose()
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("tokens", &self.batch[0].reply_tokens())
            .finish_non_exhaustive()
    }
}
