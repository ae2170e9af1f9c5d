//! What the tasks share whose answer is a text: `seq2seq` and `speech`.
//!
//! A [`Writer`] makes the texts for some examples. Judging and predicting are built on that.
//!
//! | File | Its part |
//! |---|---|
//! | `answers` | An encoder-decoder's inputs and labels for the expected texts |
//! | `generating` | The writer for an encoder-decoder |
//! | `judge`, `metrics` | Compares written texts with the expected ones |

pub(super) mod answers;
pub(super) mod generating;
pub(super) mod judge;
pub(super) mod metrics;

use std::sync::Arc;

use whaam_data::Table;
use whaam_ir::{Tensor, bail, ensure};

use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source};
use crate::model::metadata::Key;
use crate::session::default_inputs::DefaultInputs;
use crate::task::Task;
use crate::task::answer::{Answer, Answerer};
use crate::task::job::event::Listener;
use crate::task::job::setup::report_reading;
use crate::tensor::NamedTensor;
use crate::{JobOptions, Model, Result};

/// The target that holds the expected texts.
pub(super) const EXPECTED: &str = "expected text";
/// The name of a prediction.
const TEXT: &str = "text";
/// Predictions are sorted by length within this many batches.
const BATCHES_PER_WINDOW: usize = 16;

/// A model that is ready to write.
pub(super) trait Writer {
    /// The text for each of these `rows` of `examples`.
    fn write(&self, examples: &Examples, rows: &[usize]) -> Result<Vec<String>>;

    /// Takes what the user should know of the texts so far.
    fn take_warnings(&self) -> Vec<String> {
        Vec::new()
    }
}

/// The table of `source`, unless it holds finished tensors for `model`, which train as any others do.
pub(super) fn raw_table<'s>(source: &'s Source<'_>, model: &Model) -> Option<&'s Arc<Table>> {
    let is_encoded = model.inputs().first().is_some_and(|input| source.has(&input.name));
    if is_encoded { None } else { source.table() }
}

/// The column of expected texts: the one that the user names, or that `model` was trained on, or the
/// first of the `usual` ones.
pub(super) fn expected_column(
    table: &Table,
    source: &Source<'_>,
    model: &Model,
    usual: &[&str],
) -> Result<usize> {
    let data = source.data();
    let second_named = data.columns.iter().flatten().skip(1);
    match Vec::from_iter(data.labels.iter().chain(second_named))[..] {
        [] => {}
        [name] => return table.column(name),
        ref names => bail!(Options, "expected one column of texts to learn, found {names:?}"),
    }
    let recorded: Vec<String> = model.recorded(Key::Labels)?.unwrap_or_default();
    let mut names = recorded.iter().map(String::as_str).chain(usual.iter().copied());
    match names.find(|name| table.has(name)) {
        Some(name) => table.column(name),
        None => bail!(
            Data,
            "expected the texts to learn in a column '{}', found {}; --label names another",
            usual[0],
            table.list_names(&table.named_columns())
        ),
    }
}

/// Examples with a writer for them.
pub(super) struct TextAnswerer {
    examples: Examples,
    writer: Box<dyn Writer + Send + Sync>,
    batch_size: usize,
    listener: Listener,
}

impl TextAnswerer {
    /// Reads the examples as `task` does, and only then makes the writer, which takes longer.
    pub fn boxed(
        task: &dyn Task,
        model: &Model,
        source: Source<'_>,
        job: &JobOptions,
        make_writer: impl FnOnce() -> Result<Box<dyn Writer + Send + Sync>>,
    ) -> Result<Box<dyn Answerer>> {
        let ports = model.import(&[model.default_output()?.name])?.feeds;
        let defaults = DefaultInputs::new(&ports, &job.options.fixed)?;
        let inputs = ModelInputs { model, ports: &ports, defaults: &defaults };
        let mut examples = task.encode_inputs(source, &inputs)?;
        report_reading(&mut examples, &job.listener);
        examples.count()?;

        let batch_size = job.batch_size.unwrap_or_else(|| task.batch_size(&examples));
        ensure!(batch_size > 0, Options, "the batch size must be at least 1");
        let listener = job.listener.clone();
        Ok(Box::new(Self { examples, writer: make_writer()?, batch_size, listener }))
    }
}

impl Answerer for TextAnswerer {
    fn table(&self) -> Option<&Table> {
        self.examples.table.as_deref()
    }

    fn answer(&self, _: bool, emit: &mut dyn FnMut(Answer) -> Result<()>) -> Result<()> {
        let count = self.examples.len();
        let window_len = self.batch_size.saturating_mul(BATCHES_PER_WINDOW);
        for first in (0..count).step_by(window_len) {
            let mut rows = Vec::from_iter(first..count.min(first.saturating_add(window_len)));
            rows.sort_by_cached_key(|&row| self.examples.sequence_length(row));
            let mut texts = vec![String::new(); rows.len()];
            for batch in rows.chunks(self.batch_size) {
                for (row, text) in batch.iter().zip(self.writer.write(&self.examples, batch)?) {
                    texts[row - first] = text;
                }
            }
            for text in texts {
                let values = vec![NamedTensor::new(TEXT, Tensor::from_texts(&[], vec![text])?)];
                emit(Answer { values, file: None })?;
            }
        }
        self.listener.warn(self.writer.take_warnings());
        Ok(())
    }
}
