//! Writes with an encoder-decoder, token by token.

use std::sync::atomic::{AtomicUsize, Ordering};

use whaam_data::BatchOptions;

use super::Writer;
use crate::data::examples::Examples;
use crate::data::labels::LABELS;
use crate::task::judge::Trial;
use crate::{Data, Generator, GeneratorOptions, Model, Options, Result};

/// The target that holds the token of each example's language.
pub(crate) const LANGUAGE: &str = "language token";
/// The most tokens of a prediction.
const LONGEST_TEXT: usize = 512;
/// When it is judged, a text may have this many tokens more than twice the longest expected one. A
/// model that has yet to learn where to stop would otherwise take most of a run's time.
const SPARE_TOKENS: usize = 16;

pub(crate) struct Generating {
    generator: Generator,
    max_tokens: usize,
    cut_count: AtomicUsize,
}

impl Generating {
    /// For predictions on `data`.
    pub fn new(model: &Model, data: &Data, options: &Options) -> Result<Self> {
        let mut options = GeneratorOptions::new().options(|_| options.clone());
        if let Some(path) = &data.tokenizer {
            options = options.tokenizer(path);
        }
        let generator = Generator::uncompiled(model, &options)?;
        Ok(Self { generator, max_tokens: LONGEST_TEXT, cut_count: AtomicUsize::new(0) })
    }

    /// With the trainer's current weights.
    pub fn for_trial(trial: &Trial<'_>) -> Result<Self> {
        let longest = trial.examples.target(LABELS)?.shape()[1];
        Ok(Self {
            generator: trial.trainer.generator(GeneratorOptions::new())?,
            max_tokens: 2 * longest + SPARE_TOKENS,
            cut_count: AtomicUsize::new(0),
        })
    }

    #[cfg(feature = "audio")]
    pub fn generator(&self) -> &Generator {
        &self.generator
    }

    fn write_batch(&self, examples: &Examples, rows: &[usize]) -> Result<Vec<String>> {
        let inputs = examples.batch(rows, examples.least_padding())?;
        let mut languages = None;
        if let Ok(column) = examples.target(LANGUAGE) {
            let tokens = column.take(rows, BatchOptions::default())?.integers();
            languages = Some(tokens.into_iter().map(|token| token as u32).collect());
        }
        let mut texts = Vec::new();
        for reply in self.generator.replies_to(&inputs, languages, self.max_tokens)? {
            self.cut_count.fetch_add(reply.has_max_tokens().into(), Ordering::Relaxed);
            texts.push(reply.text.trim().into());
        }
        Ok(texts)
    }
}

impl Writer for Generating {
    fn write(&self, examples: &Examples, rows: &[usize]) -> Result<Vec<String>> {
        if self.generator.takes_batches() {
            return self.write_batch(examples, rows);
        }
        let mut texts = Vec::new();
        for &row in rows {
            texts.extend(self.write_batch(examples, &[row])?);
        }
        Ok(texts)
    }

    fn take_warnings(&self) -> Vec<String> {
        let mut warnings = self.generator.take_warnings();
        let cut_count = self.cut_count.swap(0, Ordering::Relaxed);
        if cut_count > 0 {
            warnings.push(format!(
                "{cut_count} of the texts were cut after {} tokens",
                self.max_tokens
            ));
        }
        warnings
    }
}
