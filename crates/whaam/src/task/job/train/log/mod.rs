//! The log of a run, with a record for each step: as CSV, as JSON Lines, or as TensorBoard's events.
//!
//! Each record is written at once, so that other programs can follow the run. One that resumes drops
//! the records from after its checkpoint, and goes on in the same log.

mod tensorboard;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use whaam_data::destination::{check_destination, is_same_destination};
use whaam_ir::{bail, ensure, error};

use crate::{Result, Scores};

/// What a run logs of one step. Step 0 has the validation from before training.
pub(super) struct Record<'a> {
    pub step: usize,
    pub epoch: usize,
    pub loss: Option<f64>,
    pub lr: Option<f64>,
    /// The last step of an epoch has it.
    pub validation: Option<&'a Scores>,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Csv,
    JsonLines,
    TensorBoard,
}

pub(super) struct Log {
    path: PathBuf,
    format: Format,
    file: File,
    /// The names of the validation's metrics, each of which has a column in CSV.
    metrics: Vec<String>,
}

impl Format {
    fn of(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        Ok(match extension.as_str() {
            _ if path.is_dir() => Self::TensorBoard,
            "csv" => Self::Csv,
            "jsonl" => Self::JsonLines,
            // Any other ending may be part of a folder's name, as in `runs/lr0.001`.
            "json" | "log" | "parquet" | "tsv" | "txt" | "xlsx" => bail!(
                Options,
                "cannot write '{}': a log is a .csv or .jsonl file, or a folder for TensorBoard",
                path.display()
            ),
            _ => Self::TensorBoard,
        })
    }
}

/// Fails if no log can be written at `path`, or if that is one of the run's `inputs` or other `outputs`.
pub(super) fn check_path(path: &Path, inputs: &[&Path], outputs: &[&Path]) -> Result<()> {
    let shown = path.display();
    let is_taken = outputs.iter().any(|output| is_same_destination(path, output));
    ensure!(!is_taken, Options, "--log names '{shown}', which the run writes something else to");
    if Format::of(path)? != Format::TensorBoard {
        return check_destination(path, inputs);
    }
    ensure!(!path.is_file(), Io, "cannot write '{shown}': it is a file, and not a folder");
    Ok(())
}

impl Log {
    /// The log of a run that has taken `steps_taken` steps, and has this `validation` if any.
    pub fn open(path: &Path, steps_taken: usize, validation: Option<&Scores>) -> Result<Self> {
        let format = Format::of(path)?;
        let metrics = validation.into_iter().flat_map(Scores::iter);
        let metrics: Vec<_> = metrics.map(|(name, _)| name.to_string()).collect();
        let file = match format {
            Format::Csv => {
                header(&metrics).and_then(|header| open_lines(path, &header, steps_taken))
            }
            Format::JsonLines => open_lines(path, b"", steps_taken),
            Format::TensorBoard => tensorboard::create(path, steps_taken),
        };
        let file = file.map_err(|why| error!(Io, "cannot write '{}': {why}", path.display()))?;

        let mut log = Self { path: path.into(), format, file, metrics };
        if steps_taken == 0 && validation.is_some() {
            log.add(&Record { step: 0, epoch: 0, loss: None, lr: None, validation })?;
        }
        Ok(log)
    }

    pub fn add(&mut self, record: &Record<'_>) -> Result<()> {
        let bytes = match self.format {
            Format::Csv => self.csv_row(record),
            Format::JsonLines => Ok(json_line(record)),
            Format::TensorBoard => Ok(tensorboard::scalars(record)),
        };
        let written = bytes.and_then(|bytes| self.file.write_all(&bytes));
        written.map_err(|why| error!(Io, "cannot write '{}': {why}", self.path.display()))
    }

    fn csv_row(&self, record: &Record<'_>) -> io::Result<Vec<u8>> {
        let mut values = vec![record.loss, record.lr];
        values.extend(self.metrics.iter().map(|name| record.validation?.get(name)));
        let mut cells = vec![record.step.to_string(), record.epoch.to_string()];
        for value in values {
            cells.push(value.map(|value| format!("{value:?}")).unwrap_or_default());
        }
        csv_line(&cells)
    }
}

fn header(metrics: &[String]) -> io::Result<Vec<u8>> {
    let mut names = Vec::from(["step", "epoch", "loss", "lr"].map(String::from));
    names.extend(metrics.iter().map(|name| format!("validation_{name}")));
    csv_line(&names)
}

fn csv_line(cells: &[String]) -> io::Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(cells)?;
    writer.into_inner().map_err(csv::IntoInnerError::into_error)
}

fn json_line(record: &Record<'_>) -> Vec<u8> {
    let mut object = Map::new();
    object.insert("step".into(), record.step.into());
    object.insert("epoch".into(), record.epoch.into());
    object.extend(record.loss.map(|loss| ("loss".into(), loss.into())));
    object.extend(record.lr.map(|lr| ("lr".into(), lr.into())));
    for (name, value) in record.validation.into_iter().flat_map(Scores::iter) {
        object.insert(format!("validation_{name}"), value.into());
    }
    format!("{}\n", Value::Object(object)).into_bytes()
}

/// Opens a file of lines, with only its `header` and the records of the first `steps_taken` steps.
fn open_lines(path: &Path, header: &[u8], steps_taken: usize) -> io::Result<File> {
    let mut file =
        File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    let mut kept_size = header.len() as u64;
    if steps_taken > 0 {
        let mut reader = BufReader::new(&file);
        reader.seek(SeekFrom::Start(kept_size))?;
        let mut line = Vec::new();
        while reader.read_until(b'\n', &mut line)? > 0
            && line.ends_with(b"\n")
            && step_of(&line).is_some_and(|step| step <= steps_taken as u64)
        {
            kept_size += line.len() as u64;
            line.clear();
        }
    }
    file.set_len(kept_size)?;
    file.rewind()?;
    file.write_all(header)?;
    file.seek(SeekFrom::End(0))?;
    Ok(file)
}

/// The step of a line of CSV or of JSON.
fn step_of(line: &[u8]) -> Option<u64> {
    if line.starts_with(b"{") {
        return serde_json::from_slice::<Value>(line).ok()?["step"].as_u64();
    }
    std::str::from_utf8(line).ok()?.split(',').next()?.parse().ok()
}
