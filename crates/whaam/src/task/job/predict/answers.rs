//! Writes the answers that a task makes itself: as CSV, or as files in a folder.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::Path;

use whaam_data::destination::folder_of;
use whaam_ir::{self as ir, ensure, error};
use whaam_onnx::write_atomically;

use crate::data::source::Source;
use crate::task::Task;
use crate::task::answer::{Answer, Answerer};
use crate::task::job::predict::format::FileFormat;
use crate::task::job::predict::run::ModelRun;
use crate::task::job::predict::sheet::{Sheet, save_sheet};
use crate::task::job::predict::values;
use crate::tensor::NamedTensor;
use crate::{Data, JobOptions, Model, Result};

/// A task's answers for a data set, which are computed as they are written.
pub(super) struct Answers {
    pub answerer: Box<dyn Answerer>,
    pub task: &'static dyn Task,
    // The raw outputs are made from these three, if they are asked for.
    pub model: Model,
    pub data: Data,
    pub job: JobOptions,
}

/// Sees each answer that is written.
pub(super) type Observer<'a> = dyn FnMut(&Answer) + 'a;

impl Answers {
    pub fn raw_outputs(&self) -> Result<ModelRun> {
        ModelRun::new(self.model.clone(), self.task, Source::open(&self.data)?, &self.job)
    }

    /// Gives each answer to `observe`, and writes nothing.
    pub fn compute(&self, observe: &mut Observer<'_>) -> Result<()> {
        self.answerer.answer(false, &mut |answer| {
            observe(&answer);
            Ok(())
        })
    }

    pub fn write_csv(&self, out: &mut dyn Write) -> Result<()> {
        ensure!(
            !self.task.answers_in_files(),
            Options,
            "the task {} gives a file for each example; name a folder for them with --out",
            self.task.name()
        );
        self.write_sheet(out, b',', &mut |_| {})?
            .map_err(|why| error!(Io, "cannot write the result: {why}"))
    }

    /// Writes the answers at `path`. An `.npz` archive gets the raw outputs, and no answer is observed.
    pub fn save(&self, path: &Path, observe: &mut Observer<'_>) -> Result<()> {
        if is_folder_for(self.task, path) {
            return self.save_files(path, observe);
        }
        match FileFormat::of(path)? {
            FileFormat::Archive => self.raw_outputs()?.save(path),
            FileFormat::Sheet { delimiter } => {
                save_sheet(path, &mut |file| self.write_sheet(file, delimiter, observe))
            }
        }
    }

    /// The outer error is a failure to compute, and the inner one a failure to write.
    fn write_sheet(
        &self,
        out: &mut dyn Write,
        delimiter: u8,
        observe: &mut Observer<'_>,
    ) -> Result<io::Result<()>> {
        let mut sheet = Sheet::new(out, delimiter, self.answerer.table());
        let mut failure = None;
        let computed = self.answerer.answer(false, &mut |answer| {
            observe(&answer);
            let cells = answer.values.iter().map(as_cell).collect::<Result<Vec<_>>>()?;
            sheet.add(&cells, 1).map_err(|why| {
                let error = error!(Io, "{why}");
                failure = Some(why);
                error
            })
        });
        match failure {
            Some(why) => Ok(Err(why)),
            None => computed.map(Ok),
        }
    }

    fn save_files(&self, folder: &Path, observe: &mut Observer<'_>) -> Result<()> {
        check_folder(folder, &self.data)?;
        let mut names = HashSet::new();
        self.answerer.answer(true, &mut |answer| {
            observe(&answer);
            let Some(file) = answer.file else { return Ok(()) };
            let path = folder.join(&file.name);
            let shown = path.display();
            ensure!(
                names.insert(file.name),
                Data,
                "two examples would both be written to '{shown}'"
            );
            std::fs::create_dir_all(folder_of(&path))
                .map_err(|why| error!(Io, "cannot write '{shown}': {why}"))?;
            write_atomically(&path, |out| out.write_all(&file.bytes))
        })
    }
}

/// Whether `task` writes a folder at `out`.
pub(super) fn is_folder_for(task: &dyn Task, out: &Path) -> bool {
    task.answers_in_files() && !matches!(FileFormat::of(out), Ok(FileFormat::Archive))
}

/// Fails if files in `folder` could replace those of `data`.
pub(super) fn check_folder(folder: &Path, data: &Data) -> Result<()> {
    let shown = folder.display();
    ensure!(!folder.is_file(), Io, "cannot write '{shown}': it is a file, and not a folder");
    let Ok(folder) = folder.canonicalize() else { return Ok(()) };
    let Some(path) = data.path().and_then(|path| path.canonicalize().ok()) else { return Ok(()) };
    let holds_data =
        if path.is_dir() { folder.starts_with(&path) } else { folder == folder_of(&path) };
    ensure!(
        !holds_data,
        Options,
        "cannot write to '{shown}': the data is there; name another folder"
    );
    Ok(())
}

/// One value as a row of one cell. A list is written as JSON.
fn as_cell(value: &NamedTensor) -> Result<NamedTensor> {
    let cell = if value.tensor.shape().is_empty() {
        value.tensor.reshaped(&[1])?
    } else {
        ir::Tensor::from_texts(&[1], [values::to_json(&value.tensor).to_string()])?
    };
    Ok(NamedTensor::new(&value.name, cell))
}
