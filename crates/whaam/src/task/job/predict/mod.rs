//! The job that runs a model on a data set.
//!
//! The examples run a batch at a time where the model allows, and CSV is written as they do, so the
//! outputs of a large data set are never all in memory.

mod batching;
mod format;
#[cfg(feature = "text")]
mod generated;
mod memory;
mod sheet;
mod values;

use std::collections::HashSet;
use std::fmt;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use serde_json::{Map, Value};
use whaam_data::destination::check_destination;
use whaam_data::{BatchOptions, npz};
use whaam_ir::{self as ir, DType, ensure, error};
use whaam_onnx::write_atomically;

use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source, Targets};
use crate::session::default_inputs::DefaultInputs;
use crate::task::job::predict::format::FileFormat;
use crate::task::job::predict::sheet::{RENAMING_PREFIX, Sheet};
use crate::task::job::setup::report_reading;
use crate::task::{self, Decoder, Task};
use crate::tensor::{NamedTensor, as_feed};
use crate::{Data, JobOptions, Model, Result, Session, Tensor, Tensors};

/// Runs `model` on `data`, and gives each example's results by name.
///
/// They are the columns that `whaam run` writes: the example's row of each output, and for a classifier
/// `class` and `probability_NAME` for each class. With [`JobOptions::out`], that file is written too.
/// A language model gives only `text`, which it generates greedily from the row's prompt.
pub fn predict(model: Model, data: &Data, options: &JobOptions) -> Result<Vec<Tensors>> {
    if let Some(out) = &options.out {
        let inputs: Vec<_> = model.path.as_deref().into_iter().chain(data.path()).collect();
        check_destination(out, &inputs)?;
    }
    #[cfg(feature = "text")]
    if let Some(rows) = generated::predict_texts(&model, data, options)? {
        return Ok(rows);
    }
    task_of(&model)?.check_can_predict()?;
    let predictions = Predictions::new(model, data, options)?;
    predictions.examples.count()?;
    let batches = predictions.batches()?.collect::<Result<Vec<_>>>()?;

    let mut rows = Vec::new();
    for batch in &batches {
        rows.extend(split_rows(&predictions.columns(batch)?, batch.example_count)?);
    }
    if let Some(out) = &options.out {
        predictions.save_batches(out, &mut batches.into_iter().map(Ok))?;
        options.listener.note(format_args!("Wrote {}", out.display()));
    }
    Ok(rows)
}

/// A model's results on a data set, which are computed as they are written. This is `whaam run`.
///
/// Unlike [`predict`], it takes any model, whether or not its outputs have a row for each example.
pub struct Predictions {
    session: Session,
    output_names: Vec<String>,
    /// The outputs that have the examples on their second axis, after one of length 1.
    sideways_outputs: HashSet<String>,
    defaults: DefaultInputs,
    examples: Examples,
    /// Without it, all examples run at once.
    batching: Option<Batching>,
    decoder: Option<Box<dyn Decoder>>,
}

#[derive(Clone, Copy)]
struct Batching {
    size: usize,
    padding: BatchOptions,
}

/// The results of some consecutive examples.
struct Batch {
    example_count: usize,
    /// What the task makes of the outputs.
    decoded: Vec<NamedTensor>,
    /// The outputs, with containers taken apart.
    outputs: Vec<NamedTensor>,
}

type BatchResults<'a> = dyn Iterator<Item = Result<Batch>> + 'a;

impl Predictions {
    /// Reads and checks the data, and compiles the model.
    pub fn new(model: Model, data: &Data, options: &JobOptions) -> Result<Self> {
        options.check()?;
        if let Some(out) = &options.out {
            FileFormat::of(out)?;
        }
        let output_names = model.output_names();
        let program = model.import(&output_names)?;
        let defaults = DefaultInputs::new(&program.feeds, &options.options.fixed)?;
        let inputs = ModelInputs { model: &model, ports: &program.feeds, defaults: &defaults };
        let mut examples = Source::open(data)?.encode(&inputs, Targets::None)?;
        report_reading(&mut examples, &options.listener);

        let size = options.batch_size.unwrap_or_else(|| examples.default_batch_size());
        let padding = batching::padding(&program, &defaults, &examples);
        let batching = padding.map(|padding| Batching { size, padding });
        let decoder = task_of(&model)?.decoder(&model, &program, &examples)?;

        let sideways_outputs = batching::sideways_outputs(&program, &output_names);

        // The session can free each weight that it packs only if nothing else refers to it.
        drop(program);
        let session = Session::from_model(model, &options.options)?;
        Ok(Self { session, output_names, sideways_outputs, defaults, examples, batching, decoder })
    }

    /// Writes CSV: for each example its cells if the data is a table, what the task makes of the
    /// outputs, and a column for each element of those.
    pub fn write_csv(&self, out: &mut dyn Write) -> Result<()> {
        self.write_sheet(&mut self.batches()?, out, b',')?
            .map_err(|why| error!(Io, "cannot write the result: {why}"))
    }

    /// One JSON object with each output as nested lists, after a classifier's `class`. A number that
    /// is NaN or infinite becomes null.
    pub fn to_json(&self) -> Result<String> {
        let outputs = self.joined(&mut self.batches()?)?;
        let mut decoded = self.decode(&outputs)?;
        decoded.retain(|column| column.tensor.dtype() == DType::String);

        let mut object = Map::new();
        for column in decoded.into_iter().chain(outputs) {
            object.insert(column.name, values::to_json(&column.tensor));
        }
        Ok(Value::Object(object).to_string())
    }

    /// Atomically writes the raw outputs if `path` ends in `.npz`, and a table if it ends in `.csv`
    /// or `.tsv`. The ending of another format is an error.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_batches(path.as_ref(), &mut self.batches()?)
    }

    /// Computes each batch as it is asked for.
    fn batches(&self) -> Result<Box<BatchResults<'_>>> {
        let Some(batching) = self.batching else {
            // The inputs need not even have the same number of rows.
            let count = self.examples.count().unwrap_or(0);
            return Ok(Box::new(std::iter::once_with(move || {
                self.run(self.examples.whole()?, count)
            })));
        };
        let count = self.examples.count()?;
        let firsts = (0..count).step_by(batching.size);
        Ok(Box::new(firsts.map(move |first| {
            let end = first.saturating_add(batching.size).min(count);
            self.run_rows(first..end, batching.padding).map_err(|error| {
                self.session.with_working_limit(error, &mut |need| self.raise_need(batching, need))
            })
        })))
    }

    fn run_rows(&self, rows: Range<usize>, padding: BatchOptions) -> Result<Batch> {
        let rows: Vec<_> = rows.collect();
        self.run(self.examples.batch(&rows, padding)?, rows.len())
    }

    fn run(&self, inputs: Vec<NamedTensor>, example_count: usize) -> Result<Batch> {
        let results = self.session.run(&as_feed(&self.defaults.complete(inputs)?))?;
        let mut outputs = Vec::new();
        for name in &self.output_names {
            values::flatten(name, &results[name].0, &mut outputs)?;
        }
        Ok(Batch { example_count, decoded: self.decode(&outputs)?, outputs })
    }

    fn decode(&self, outputs: &[NamedTensor]) -> Result<Vec<NamedTensor>> {
        let Some(decoder) = &self.decoder else { return Ok(Vec::new()) };
        let mut decoded = decoder.decode(outputs)?;
        // Results are given by name, so an output that is called `class` must not hide the class.
        let taken: HashSet<_> = outputs.iter().map(|output| &output.name).collect();
        for column in &mut decoded {
            while taken.contains(&column.name) {
                column.name.insert_str(0, RENAMING_PREFIX);
            }
        }
        Ok(decoded)
    }

    /// All results of `batch`, with the examples on the first axis where they can be.
    fn columns(&self, batch: &Batch) -> Result<Vec<NamedTensor>> {
        let mut columns = batch.decoded.clone();
        for NamedTensor { name, tensor } in &batch.outputs {
            let dropped_axes = usize::from(self.sideways_outputs.contains(name));
            columns.push(NamedTensor::new(name, tensor.reshaped(&tensor.shape()[dropped_axes..])?));
        }
        Ok(columns)
    }

    /// Each output over all examples.
    fn joined(&self, batches: &mut BatchResults<'_>) -> Result<Vec<NamedTensor>> {
        let mut joined: Vec<NamedTensor> = Vec::new();
        let mut rows_done = 0;
        for batch in batches {
            let batch = batch?;
            if self.batching.is_none() {
                return Ok(batch.outputs);
            }
            if rows_done == 0 {
                for NamedTensor { name, tensor } in &batch.outputs {
                    let shape = [&[self.examples.len()], &tensor.shape()[1..]].concat();
                    joined.push(NamedTensor::new(name, ir::Tensor::zeros(tensor.dtype(), &shape)?));
                }
            }
            for (whole, part) in joined.iter_mut().zip(&batch.outputs) {
                let bytes = part.tensor.bytes();
                let start = bytes.len() / batch.example_count * rows_done;
                whole.tensor.bytes_mut()?[start..][..bytes.len()].copy_from_slice(bytes);
            }
            rows_done += batch.example_count;
        }
        Ok(joined)
    }

    /// The outer error is a failure to compute, and the inner one a failure to write.
    fn write_sheet(
        &self,
        batches: &mut BatchResults<'_>,
        out: &mut dyn Write,
        delimiter: u8,
    ) -> Result<io::Result<()>> {
        let mut sheet = Sheet::new(out, delimiter, self.examples.table.as_deref());
        for batch in batches {
            let batch = batch?;
            let columns = self.columns(&batch)?;
            if let Err(why) = sheet.add(&columns, batch.example_count) {
                return Ok(Err(why));
            }
        }
        Ok(Ok(()))
    }

    fn save_batches(&self, path: &Path, batches: &mut BatchResults<'_>) -> Result<()> {
        let FileFormat::Sheet { delimiter } = FileFormat::of(path)? else {
            let outputs = self.joined(batches)?.into_iter();
            let arrays: Vec<_> = outputs.map(|output| (output.name, output.tensor)).collect();
            return write_atomically(path, |file| npz::write(file, &arrays));
        };
        // A failure to compute must abandon the file too, but keeps its own message.
        let mut failure = None;
        let written = write_atomically(path, |file| {
            self.write_sheet(batches, file, delimiter).unwrap_or_else(|error| {
                failure = Some(error);
                Err(io::ErrorKind::Other.into())
            })
        });
        failure.map_or(written, Err)
    }
}

/// Each example's own row of every column.
fn split_rows(columns: &[NamedTensor], example_count: usize) -> Result<Vec<Tensors>> {
    let mut rows = vec![Tensors::new(); example_count];
    for NamedTensor { name, tensor } in columns {
        ensure!(
            tensor.shape().first() == Some(&example_count),
            Unsupported,
            "output '{name}' is {}, which has no row for each of {example_count} examples; a Session gives it whole",
            tensor.ty()
        );
        for (row, value) in rows.iter_mut().zip(values::split_rows(tensor)?) {
            row.insert(name.clone(), Tensor(value));
        }
    }
    Ok(rows)
}

/// The task that `model` was trained for. Without one, its outputs are taken as they are.
fn task_of(model: &Model) -> Result<&'static dyn Task> {
    let loss = model.recorded_loss()?.map(|recorded| recorded.kind);
    Ok(task::with_loss(&loss.unwrap_or(whaam_train::LossKind::Sum)))
}

impl fmt::Debug for Predictions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Predictions").field("outputs", &self.output_names).finish_non_exhaustive()
    }
}
