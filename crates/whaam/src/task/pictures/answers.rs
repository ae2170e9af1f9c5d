//! Runs a model on pictures of any sizes, and hands each one's output to a task.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use whaam_data::images::{Augment, Files, Images, Placement, Preprocess};
use whaam_data::{BatchOptions, Column, Table};
use whaam_ir::{DType, Port, Tensor, ensure};

use super::input::PictureInput;
use super::{DENSE_PIXELS, columns, pictures_with};
use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source, Targets};
use crate::data::table::images::check_holds_pixels;
use crate::session::default_inputs::DefaultInputs;
use crate::task::answer::{Answer, AnswerFile, Answerer};
use crate::task::job::setup::report_reading;
use crate::tensor::{NamedTensor, as_feed};
use crate::{Data, JobOptions, Model, Result, Session};

/// Chooses how pictures are preprocessed, and says so in the notes and the warnings of the examples.
pub(super) type ChoosePreprocess =
    fn(&PictureInput, &Data, &Model, &mut Examples) -> Result<Preprocess>;

/// What a model gave for one picture.
pub(super) struct PictureOutput<'a> {
    pub values: &'a [f32],
    /// Their shape, as a batch of one.
    pub shape: &'a [usize],
    pub placement: Placement,
    pub preprocess: &'a Preprocess,
    pub wants_file: bool,
}

/// What a task makes of a [`PictureOutput`].
pub(super) struct Reading {
    pub values: Vec<NamedTensor>,
    pub png: Option<Vec<u8>>,
}

pub(super) type Reader = dyn Fn(&PictureOutput<'_>) -> Result<Reading> + Send + Sync;

/// A compiled model with the pictures that it is to answer.
pub(super) struct PictureAnswers {
    session: Session,
    defaults: DefaultInputs,
    port: Port,
    output: String,
    images: Images,
    /// The folder that all the pictures' paths start with, which the answers' names leave out.
    common_folder: PathBuf,
    batch_size: usize,
    read: Box<Reader>,
}

impl PictureAnswers {
    /// For the tensor of `model` called `output`. There is none for arrays, which get raw outputs.
    pub fn boxed(
        model: &Model,
        output: &str,
        source: &Source<'_>,
        job: &JobOptions,
        choose_preprocess: ChoosePreprocess,
        read: Box<Reader>,
    ) -> Result<Option<Box<dyn Answerer>>> {
        if source.table().is_none() {
            return Ok(None);
        }
        let program = model.import(&[output.into()])?;
        let defaults = DefaultInputs::new(&program.feeds, &job.options.fixed)?;
        let input = PictureInput::in_program(model, &program, &job.options)?;
        drop(program);

        let within_data = |error: crate::Error| error.within(source.data().name());
        let mut said = source.read_with(|| Ok(Examples::default()))?;
        let preprocess = choose_preprocess(&input, source.data(), model, &mut said)?;
        check_holds_pixels(&input.port, &preprocess)?;
        let files = columns::pictures(source, model).map_err(within_data)?;
        ensure!(files.count() > 0, Data, "{}: the table is empty", source.data().name());
        let common_folder = common_folder(&files).map_err(within_data)?;
        if let Some(out) = &job.out {
            check_overwrites_no_picture(out, source)?;
        }
        let images = Images::of_any_size(files, preprocess, Augment::default(), input.pixels)
            .map_err(within_data)?;
        said.warnings.extend(images.warnings()?);
        report_reading(&mut said, &job.listener);

        let usual_size = pictures_with(DENSE_PIXELS, images.canvas(0));
        let batch_size = input.port.ty.shape[0].size().or(job.batch_size).unwrap_or(usual_size);
        let session = Session::from_model(model.clone(), &job.options.clone().outputs([output]))?;
        let PictureInput { port, .. } = input;
        let output = output.into();
        Ok(Some(Box::new(Self {
            session,
            defaults,
            port,
            output,
            images,
            common_folder,
            batch_size,
            read,
        })))
    }

    /// The output for the pictures in `rows`, which have canvases of one size.
    fn run(&self, rows: &[usize]) -> Result<Tensor> {
        let mut rows = rows.to_vec();
        if let Some(fixed) = self.port.ty.shape[0].size() {
            rows.resize(fixed, rows[0]);
        }
        let mut pixels = self.images.take(&rows, BatchOptions::default())?;
        if pixels.dtype() != self.port.ty.dtype {
            pixels = pixels.view().cast(self.port.ty.dtype)?;
        }
        let inputs = self.defaults.complete(vec![NamedTensor::new(&self.port.name, pixels)])?;
        let output = self.session.run(&as_feed(&inputs))?[&self.output].0.clone();
        ensure!(
            output.shape().first() == Some(&rows.len()) && output.count() > 0,
            Unsupported,
            "'{}' is {}, which has no row for each of {} pictures",
            self.output,
            output.ty(),
            rows.len()
        );
        as_f32(&output)
    }

    /// A picture's own name, or the number of its row if it has none.
    fn file_name(&self, row: usize) -> Result<PathBuf> {
        let Some(path) = self.images.files().path(row)? else {
            return Ok(format!("{row}.png").into());
        };
        let below = path.strip_prefix(&self.common_folder).unwrap_or(&path);
        // The answer must stay inside the folder, wherever the picture is.
        let plain_parts = below.components().filter(|part| matches!(part, Component::Normal(_)));
        Ok(plain_parts.collect::<PathBuf>().with_extension("png"))
    }

    /// Fails before any file is written if two would have one name.
    fn check_file_names(&self) -> Result<()> {
        let mut names = HashSet::new();
        for row in 0..self.images.files().count() {
            let name = self.file_name(row)?;
            ensure!(
                !names.contains(&name),
                Data,
                "two examples would both be written to '{}'",
                name.display()
            );
            names.insert(name);
        }
        Ok(())
    }
}

impl Answerer for PictureAnswers {
    fn table(&self) -> Option<&Table> {
        Some(&self.images.files().table)
    }

    fn answer(&self, wants_file: bool, emit: &mut dyn FnMut(Answer) -> Result<()>) -> Result<()> {
        let images = &self.images;
        let count = images.files().count();
        if wants_file {
            self.check_file_names()?;
        }
        let mut first = 0;
        while first < count {
            let is_alike = |&row: &usize| images.canvas(row) == images.canvas(first);
            let rows: Vec<_> = (first..count).take(self.batch_size).take_while(is_alike).collect();
            let described = images.files().describe(first)?;
            let output = self.run(&rows).map_err(|error| error.within(described))?;
            let shape = [&[1], &output.shape()[1..]].concat();
            let examples = output.as_slice::<f32>()?.chunks_exact(shape.iter().product());
            for (&row, values) in rows.iter().zip(examples) {
                let placement = images.placement(row, None);
                let preprocess = images.preprocess();
                let output =
                    PictureOutput { values, shape: &shape, placement, preprocess, wants_file };
                let Reading { values, png } = (self.read)(&output)?;
                let name = self.file_name(row)?;
                emit(Answer { values, file: png.map(|bytes| AnswerFile { name, bytes }) })?;
            }
            first += rows.len();
        }
        Ok(())
    }
}

/// The pictures of `source` as the input of a model, for its raw outputs.
pub(super) fn encode_inputs(
    source: Source<'_>,
    inputs: &ModelInputs<'_>,
    choose_preprocess: ChoosePreprocess,
) -> Result<Examples> {
    if source.table().is_none() {
        return source.encode(inputs, Targets::None);
    }
    source.read_with(|| {
        let mut examples = Examples::default();
        let input = PictureInput::of(inputs)?;
        let preprocess = choose_preprocess(&input, source.data(), inputs.model, &mut examples)?;
        let files = columns::pictures(&source, inputs.model)?;
        input.feed(&mut examples, files, preprocess, source.data())?;
        Ok(examples)
    })
}

/// `tensor` in single precision.
pub(super) fn as_f32(tensor: &Tensor) -> Result<Tensor> {
    if tensor.dtype() == DType::F32 { Ok(tensor.clone()) } else { tensor.view().cast(DType::F32) }
}

/// The longest path that the folders of all `files` start with.
fn common_folder(files: &Files) -> Result<PathBuf> {
    let mut common: Option<PathBuf> = None;
    for row in 0..files.count() {
        let Some(path) = files.path(row)? else { continue };
        let folder = common.get_or_insert_with(|| path.parent().unwrap_or(&path).into());
        while !path.starts_with(&folder) && folder.pop() {}
    }
    Ok(common.unwrap_or_default())
}

/// Fails if `out` is a folder with pictures that the table names, which answers could replace.
fn check_overwrites_no_picture(out: &Path, source: &Source<'_>) -> Result<()> {
    let Ok(existing) = out.canonicalize() else { return Ok(()) };
    for files in columns::picture_columns(source) {
        let Ok(common) = common_folder(&files) else { continue };
        ensure!(
            files.folder.join(common).canonicalize().ok().as_ref() != Some(&existing),
            Options,
            "cannot write to '{}': the pictures of the column '{}' are there; name another folder",
            out.display(),
            files.table.name(files.column)
        );
    }
    Ok(())
}
