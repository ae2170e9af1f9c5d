//! Computes a model's outputs on a data set, and writes them.
//!
//! The examples run a batch at a time where the model allows, and CSV is written as they do, so the
//! outputs of a large data set are never all in memory.

use std::collections::HashSet;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use serde_json::{Map, Value};
use whaam_data::{BatchOptions, npz};
use whaam_ir::{self as ir, DType, ensure, error};
use whaam_onnx::write_atomically;
use whaam_runtime::MemoryNeed;

use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source};
use crate::model::batch::lifts_batch;
use crate::session::default_inputs::DefaultInputs;
use crate::task::job::predict::format::FileFormat;
use crate::task::job::predict::sheet::{RENAMING_PREFIX, Sheet, save_sheet};
use crate::task::job::predict::{batching, values};
use crate::task::job::setup::report_reading;
use crate::task::{Decoder, Task};
use crate::tensor::{NamedTensor, as_feed};
use crate::{JobOptions, Model, Result, Session, Tensor, Tensors};

/// A compiled model with the examples that it is to run on.
pub(crate) struct ModelRun {
    session: Session,
    pub output_names: Vec<String>,
    /// The outputs that have the examples on their second axis, after one of length 1.
    sideways_outputs: HashSet<String>,
    defaults: DefaultInputs,
    pub examples: Examples,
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

type BatchTaker<'a> = dyn FnMut(&[usize], &[NamedTensor]) -> Result<()> + 'a;
type BatchResults<'a> = dyn Iterator<Item = Result<Batch>> + 'a;

impl ModelRun {
    /// Reads and checks the data as `task` does, and compiles the model.
    pub fn new(
        mut model: Model,
        task: &(dyn Task + 'static),
        source: Source<'_>,
        options: &JobOptions,
    ) -> Result<Self> {
        match lifts_batch(&model, options, task.prepares()) {
            Ok(true) => model = model.with_open_batch(&options.options)?,
            Ok(false) => {}
            // The data may still fit as one batch. If it does not, the session says so.
            Err(why) => options.listener.note(format_args!("The model keeps its batch: {why}")),
        }
        let output_names = model.output_names();
        let program = model.import(&output_names)?;
        let defaults = DefaultInputs::new(&program.feeds, &options.options.fixed)?;
        let inputs = ModelInputs { model: &model, ports: &program.feeds, defaults: &defaults };
        let mut examples = task.encode_inputs(source, &inputs)?;
        report_reading(&mut examples, &options.listener);

        let size = options.batch_size.unwrap_or_else(|| task.batch_size(&examples));
        let padding = batching::padding(&program, &defaults, &examples);
        let batching = padding.map(|padding| Batching { size, padding });
        let decoder = task.decoder(&model, &program, &examples)?;

        let sideways_outputs = batching::sideways_outputs(&program, &output_names);

        // The session can free each weight that it packs only if nothing else refers to it.
        drop(program);
        let session = Session::from_model(model, &options.options)?;
        Ok(Self { session, output_names, sideways_outputs, defaults, examples, batching, decoder })
    }

    /// Pads each batch only to its own longest sequence, for outputs that are never joined.
    #[cfg(feature = "text")]
    pub fn with_least_padding(mut self) -> Self {
        if let Some(batching) = &mut self.batching {
            batching.padding = self.examples.least_padding();
        }
        self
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
    pub fn save(&self, path: &Path) -> Result<()> {
        self.save_batches(path, &mut self.batches()?)
    }

    /// Each example's results by name. They are also saved at `out`.
    pub fn rows(&self, out: Option<&Path>) -> Result<Vec<Tensors>> {
        self.examples.count()?;
        let batches = self.batches()?.collect::<Result<Vec<_>>>()?;
        let mut rows = Vec::new();
        for batch in &batches {
            rows.extend(split_rows(&self.columns(batch)?, batch.example_count)?);
        }
        if let Some(out) = out {
            self.save_batches(out, &mut batches.into_iter().map(Ok))?;
        }
        Ok(rows)
    }

    /// Gives `take` the rows and the outputs of each batch, in order.
    pub fn for_each_batch(&self, take: &mut BatchTaker<'_>) -> Result<()> {
        let mut first = 0;
        for batch in self.batches()? {
            let batch = batch?;
            take(&Vec::from_iter(first..first + batch.example_count), &batch.outputs)?;
            first += batch.example_count;
        }
        Ok(())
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

    /// Raises `need` for the whole batch with the longest sequences, and for the last, smaller one.
    fn raise_need(&self, batching: Batching, need: &mut MemoryNeed) -> Result<()> {
        let count = self.examples.len();
        let in_whole_batches = count - count % batching.size;
        let longest = (0..in_whole_batches).max_by_key(|&row| self.examples.sequence_length(row));
        if let Some(row) = longest {
            let first = row - row % batching.size;
            self.raise_need_for_rows(first..first + batching.size, batching, need)?;
        }
        if in_whole_batches < count {
            self.raise_need_for_rows(in_whole_batches..count, batching, need)?;
        }
        Ok(())
    }

    fn raise_need_for_rows(
        &self,
        rows: Range<usize>,
        batching: Batching,
        need: &mut MemoryNeed,
    ) -> Result<()> {
        let inputs = self.examples.batch(&Vec::from_iter(rows), batching.padding)?;
        self.session.raise_need(&as_feed(&self.defaults.complete(inputs)?), need)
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
        save_sheet(path, &mut |file| self.write_sheet(batches, file, delimiter))
    }
}

/// Each example's own row of every column.
pub(super) fn split_rows(columns: &[NamedTensor], example_count: usize) -> Result<Vec<Tensors>> {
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
