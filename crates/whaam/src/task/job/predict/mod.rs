//! The job that runs a model on a data set.
//!
//! The predictions are the model's outputs with what a task makes of each row (`run`), or else answers
//! that the task computes in its own way (`answers`).

mod answers;
mod batching;
mod format;
#[cfg(feature = "text")]
mod generated;
pub(crate) mod run;
mod sheet;
mod values;

use std::fmt;
use std::io::Write;
use std::path::Path;

use whaam_data::destination::check_destination;
use whaam_train::LossKind;

use crate::data::source::Source;
use crate::task::answer::Answer;
use crate::task::job::predict::answers::{Answers, check_folder, is_folder_for};
use crate::task::job::predict::format::FileFormat;
use crate::task::job::predict::run::ModelRun;
use crate::task::job::setup::announce_task;
use crate::task::{self, Task, choice};
use crate::{Data, JobOptions, Model, Result, Tensor, Tensors};

/// Runs `model` on `data`, and gives each example's results by name.
///
/// They are the columns that `whaam run` writes: the example's row of each output, and for a classifier
/// `class` and `probability_NAME` for each class. With [`JobOptions::out`], that file is written too.
/// A language model gives only `text`, which it generates greedily from the row's prompt. Other tasks
/// give only their answers, such as `tags` or `boxes`.
pub fn predict(model: Model, data: &Data, options: &JobOptions) -> Result<Vec<Tensors>> {
    let question = Question::new(&model, data, options)?;
    #[cfg(feature = "text")]
    if !question.task.prepares()
        && let Some(rows) = generated::predict_texts(&model, data, options)?
    {
        return Ok(rows);
    }
    question.task.check_can_predict()?;
    let out = options.out.as_deref();
    let rows = match question.ask(model, data, options)? {
        Results::Outputs(run) => run.rows(out)?,
        Results::Answers(answers) => {
            let mut rows = Vec::new();
            if let Some(out) = out {
                answers.save(out, &mut |answer| rows.push(by_name(answer)))?;
            }
            if rows.is_empty() {
                answers.compute(&mut |answer| rows.push(by_name(answer)))?;
            }
            rows
        }
    };
    if let Some(out) = out {
        options.listener.note(format_args!("Wrote {}", out.display()));
    }
    Ok(rows)
}

fn by_name(answer: &Answer) -> Tensors {
    answer.values.iter().map(|value| (value.name.clone(), Tensor(value.tensor.clone()))).collect()
}

/// A model's results on a data set, which are computed as they are written. This is `whaam run`.
///
/// Unlike [`predict`], it takes any model, whether or not its outputs have a row for each example.
#[doc(hidden)]
pub struct Predictions(Results);

enum Results {
    Outputs(Box<ModelRun>),
    Answers(Box<Answers>),
}

impl Predictions {
    /// Reads and checks the data, and compiles the model.
    pub fn new(model: Model, data: &Data, options: &JobOptions) -> Result<Self> {
        Question::new(&model, data, options)?.ask(model, data, options).map(Self)
    }

    /// Writes CSV: for each example its cells if the data is a table, what the task makes of the
    /// outputs, and a column for each element of those.
    pub fn write_csv(&self, out: &mut dyn Write) -> Result<()> {
        match &self.0 {
            Results::Outputs(run) => run.write_csv(out),
            Results::Answers(answers) => answers.write_csv(out),
        }
    }

    /// One JSON object with each output as nested lists, after a classifier's `class`. A number that
    /// is NaN or infinite becomes null.
    pub fn to_json(&self) -> Result<String> {
        match &self.0 {
            Results::Outputs(run) => run.to_json(),
            Results::Answers(answers) => answers.raw_outputs()?.to_json(),
        }
    }

    /// Atomically writes the raw outputs if `path` ends in `.npz`, and a table if it ends in `.csv`
    /// or `.tsv`. The ending of another format is an error. Masks and pictures go into a folder.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        match &self.0 {
            Results::Outputs(run) => run.save(path.as_ref()),
            Results::Answers(answers) => answers.save(path.as_ref(), &mut |_| {}),
        }
    }
}

/// Opened data, with the task that will make predictions for it.
struct Question<'a> {
    task: &'static dyn Task,
    source: Source<'a>,
}

impl<'a> Question<'a> {
    fn new(model: &Model, data: &'a Data, job: &JobOptions) -> Result<Self> {
        job.check()?;
        if let Some(out) = &job.out {
            FileFormat::of(out)?;
        }
        let source = Source::open(data)?;
        let task = choose_task(model, &source, job)?;
        job.check_pool(Some(task))?;
        match &job.out {
            Some(out) if is_folder_for(task, out) => check_folder(out, data)?,
            Some(out) => {
                let inputs: Vec<_> = model.path.as_deref().into_iter().chain(data.path()).collect();
                check_destination(out, &inputs)?;
            }
            None => {}
        }
        Ok(Self { task, source })
    }

    fn ask(self, model: Model, data: &Data, job: &JobOptions) -> Result<Results> {
        let Self { task, source } = self;
        if !task.prepares() {
            return Ok(Results::Outputs(ModelRun::new(model, task, source, job)?.into()));
        }
        let Some(answerer) = task.answerer(&model, source, job)? else {
            let run = ModelRun::new(model, task, Source::open(data)?, job)?;
            return Ok(Results::Outputs(run.into()));
        };
        let answers = Answers { answerer, task, model, data: data.clone(), job: job.clone() };
        Ok(Results::Answers(answers.into()))
    }
}

/// The task that is named, or recorded, or claims the data. Without one, the outputs are taken as they are.
fn choose_task(model: &Model, source: &Source<'_>, job: &JobOptions) -> Result<&'static dyn Task> {
    if let Some(task) = job.named_task()?.or(choice::recorded(model)?) {
        return Ok(task);
    }
    let Some(claim) = choice::answering(source, model)? else {
        return Ok(task::with_loss(&LossKind::Sum));
    };
    announce_task(&claim, &job.listener);
    Ok(claim.task)
}

impl fmt::Debug for Predictions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outputs = match &self.0 {
            Results::Outputs(run) => run.output_names.clone(),
            Results::Answers(answers) => answers.model.output_names(),
        };
        f.debug_struct("Predictions").field("outputs", &outputs).finish_non_exhaustive()
    }
}
