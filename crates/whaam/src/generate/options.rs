//! The options of a generator, and those of each reply.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use whaam_ir::ensure;

use crate::options::json;
use crate::{Options, Result};

pub(super) const DEFAULT_MAX_TOKENS: usize = 256;

/// The options of a [`Generator`](crate::Generator).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GeneratorOptions {
    pub(super) tokenizer: Option<PathBuf>,
    pub(super) adapter: Option<PathBuf>,
    pub(super) options: Options,
}

impl GeneratorOptions {
    /// The model's own tokenizer, no adapter, and the default [`Options`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Hugging Face's `tokenizer.json` or its folder. The default is the tokenizer that the model was
    /// trained with, or else the one beside it.
    pub fn tokenizer(self, path: impl AsRef<Path>) -> Self {
        Self { tokenizer: Some(path.as_ref().into()), ..self }
    }

    /// An adapter to apply: a file that whaam saved, or a folder of PEFT's.
    pub fn adapter(self, path: impl AsRef<Path>) -> Self {
        Self { adapter: Some(path.as_ref().into()), ..self }
    }

    /// Changes the options that a [`Session`](crate::Session) takes too, as in
    /// `.options(|options| options.threads(2))`.
    pub fn options(self, change: impl FnOnce(Options) -> Options) -> Self {
        Self { options: change(self.options), ..self }
    }
}

/// How a prompt is read, how each token is chosen, and where the reply stops.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Decoding {
    pub(super) max_tokens: Option<usize>,
    pub(super) temperature: f64,
    pub(super) top_k: Option<usize>,
    pub(super) top_p: Option<f64>,
    #[serde(deserialize_with = "json::one_or_many")]
    pub(super) stop: Vec<String>,
    pub(super) seed: Option<u64>,
    pub(super) system: Option<String>,
    pub(super) raw: bool,
}

impl Decoding {
    /// Greedy decoding of at most 256 tokens, through the chat template if there is one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a JSON object such as `{"max_tokens": 32, "stop": ["\n"]}`, whose keys are the names of
    /// these builders.
    pub fn from_json(text: &str) -> Result<Self> {
        json::read(json::object(text)?)
    }

    /// The most tokens of a reply.
    pub fn max_tokens(self, count: usize) -> Self {
        Self { max_tokens: Some(count), ..self }
    }

    /// Draws each token at random, from the logits divided by this. At 0 the likeliest is taken.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Draws only from this many of the likeliest tokens.
    pub fn top_k(self, count: usize) -> Self {
        Self { top_k: Some(count), ..self }
    }

    /// Draws only from the fewest of the likeliest tokens that together have this probability.
    pub fn top_p(self, probability: f64) -> Self {
        Self { top_p: Some(probability), ..self }
    }

    /// Adds a text before which the reply ends.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stop.push(text.into());
        self
    }

    /// The seed of this reply's draws. Without one, each call draws anew, from the generator's seed.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// A system message, for prompts that have none.
    pub fn system(self, text: impl Into<String>) -> Self {
        Self { system: Some(text.into()), ..self }
    }

    /// Whether a text is continued as it is, and not put into the chat template.
    pub fn raw(self, raw: bool) -> Self {
        Self { raw, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let is_in_range = self.temperature.is_finite() && self.temperature >= 0.0;
        ensure!(is_in_range, Options, "temperature must be 0 or more, and finite");
        ensure!(self.top_k != Some(0), Options, "top_k must be at least 1");
        let is_probability = self.top_p.is_none_or(|top_p| top_p > 0.0 && top_p <= 1.0);
        ensure!(is_probability, Options, "top_p must be above 0, and at most 1");
        ensure!(self.max_tokens != Some(0), Options, "max_tokens must be at least 1");
        ensure!(!self.stop.iter().any(String::is_empty), Options, "a stop text cannot be empty");
        Ok(())
    }
}
