//! The native side of `whaam.Generator`.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use whaam::{Decoding, GeneratorOptions};

use crate::convert::config;
use crate::convert::error::compute;
use crate::model::Model;
use crate::session::Plan;
use crate::training::trainer::Trainer;

/// A prompt, as `_generator.py` hands it over.
#[derive(FromPyObject)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Messages { json: String },
}

impl From<Prompt> for whaam::Prompt {
    fn from(prompt: Prompt) -> Self {
        match prompt {
            Prompt::Text(text) => Self::text(text),
            Prompt::Tokens(ids) => Self::tokens(ids),
            Prompt::Messages { json } => Self::from_json_messages(json),
        }
    }
}

#[derive(IntoPyObject)]
struct Reply {
    text: String,
    tokens: Vec<u32>,
    prompt_tokens_per_second: f64,
    tokens_per_second: f64,
}

impl From<whaam::Reply> for Reply {
    fn from(reply: whaam::Reply) -> Self {
        Self {
            prompt_tokens_per_second: reply.prompt_tokens_per_second(),
            tokens_per_second: reply.tokens_per_second(),
            text: reply.text,
            tokens: reply.tokens,
        }
    }
}

#[pyclass(frozen, module = "whaam._native")]
pub(crate) struct Generator(whaam::Generator);

fn with_tokenizer(tokenizer: Option<PathBuf>) -> GeneratorOptions {
    match tokenizer {
        Some(path) => GeneratorOptions::new().tokenizer(path),
        None => GeneratorOptions::new(),
    }
}

#[pymethods]
impl Generator {
    #[new]
    fn new(
        py: Python<'_>,
        model: &Model,
        tokenizer: Option<PathBuf>,
        adapter: Option<PathBuf>,
        options: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let session_options = config::options(options)?;
        let mut options = with_tokenizer(tokenizer).options(|_| session_options);
        if let Some(path) = adapter {
            options = options.adapter(path);
        }
        compute(py, || whaam::Generator::with_options(&model.0, &options).map(Self))
    }

    #[staticmethod]
    fn of_trainer(py: Python<'_>, trainer: &Trainer, tokenizer: Option<PathBuf>) -> PyResult<Self> {
        compute(py, || trainer.read().generator(with_tokenizer(tokenizer)).map(Self))
    }

    fn generate(
        &self,
        py: Python<'_>,
        prompts: Vec<Prompt>,
        decoding: &str,
    ) -> PyResult<Vec<Reply>> {
        let prompts: Vec<_> = prompts.into_iter().map(Into::into).collect();
        let replies =
            compute(py, || self.0.generate_batch(&prompts, &Decoding::from_json(decoding)?))?;
        Ok(replies.into_iter().map(Reply::from).collect())
    }

    fn stream(&self, py: Python<'_>, prompt: Prompt, decoding: &str) -> PyResult<Stream> {
        let stream = compute(py, || self.0.stream(prompt, &Decoding::from_json(decoding)?))?;
        Ok(Stream(Mutex::new(stream)))
    }

    fn take_warnings(&self, py: Python<'_>) -> Vec<String> {
        py.detach(|| self.0.take_warnings())
    }

    fn profile(&self, py: Python<'_>) -> PyResult<Plan> {
        compute(py, || self.0.profile().map(Plan::from))
    }
}

#[pyclass(frozen, module = "whaam._native")]
pub(crate) struct Stream(Mutex<whaam::Stream>);

#[pymethods]
impl Stream {
    fn next_piece(&self, py: Python<'_>) -> PyResult<Option<String>> {
        compute(py, || self.0.lock().unwrap_or_else(PoisonError::into_inner).next().transpose())
    }
}
