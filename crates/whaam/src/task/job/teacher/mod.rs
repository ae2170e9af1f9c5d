//! Distillation: a run in which the model also learns what a frozen teacher gives for each example.
//!
//! With labels, the run is that of its task, and each step mixes the teacher's term into the loss. An
//! evaluation leaves that term out, so it scores as `eval` does. Without labels, the term is the loss.

mod call;
mod unlabelled;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer};
use whaam_ir::{bail, ensure};
use whaam_train::Matching;

use self::call::compare_outputs;
use crate::data::labels::LABELS;
use crate::data::source::{ModelInputs, Source};
use crate::model::metadata::Key;
use crate::task::job::setup::{Purpose, Setup};
use crate::trainer::checkpoint::hash_of_stored;
use crate::trainer::setup::TrainingImport;
use crate::{Data, JobOptions, Model, Options, Result};

/// The model that a job's options name as the teacher.
#[derive(Clone, Debug)]
pub(crate) enum Teacher {
    Path(PathBuf),
    Loaded(Box<Model>),
}

impl<'de> Deserialize<'de> for Teacher {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        PathBuf::deserialize(deserializer).map(Self::Path)
    }
}

impl Teacher {
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Path(path) => Some(path),
            Self::Loaded(model) => model.path.as_deref(),
        }
    }

    /// The start of a run in which `model` learns from this teacher.
    pub(super) fn teach(
        &self,
        mut model: Model,
        data: &Data,
        job: &JobOptions,
        options: Options,
    ) -> Result<Setup> {
        let teacher = match self {
            Self::Path(path) => Model::load(path).map_err(|error| error.within("the teacher"))?,
            // A clone of the model that trains would share its weights, and not be frozen.
            Self::Loaded(teacher) => {
                teacher.derived(teacher.document.clone(), teacher.table.clone())
            }
        };
        // The labels must be numbered as the teacher's outputs are.
        if let Some(classes) = teacher.classes()
            && model.classes().is_none()
            && job.head.is_none()
        {
            model.record(Key::Classes, &classes);
        }

        let mut setup = match unlabelled::setup(&model, &teacher, data, job, &options)? {
            Some(setup) => setup,
            None => {
                let setup = Setup::new(&model, data, job, options, Purpose::Training)?;
                with_teacher(setup, &teacher, data, job)?
            }
        };
        check_same_classes(&setup, &teacher)?;
        setup.teacher = Some(hash_of_stored(&teacher.document, 0));
        Ok(setup)
    }
}

/// `setup`, which has labels, with the term of `teacher` added to its loss.
fn with_teacher(mut setup: Setup, teacher: &Model, data: &Data, job: &JobOptions) -> Result<Setup> {
    let Some(matching) = Matching::of(&setup.loss.0.kind, &setup.output.ty) else {
        bail!(Unsupported, "the task {} cannot learn from a teacher", setup.task.name());
    };

    let student = setup.import.original.clone();
    let mut builder = setup.loss.1.as_deref().cloned().unwrap_or_default();
    let comparison = compare_outputs(&mut builder, &student, teacher, &setup.output, matching)?;
    builder.mix_in(&comparison.divergences);
    setup.loss = setup.loss.after(builder);
    setup.import = TrainingImport::new(&student, &setup.loss, &setup.options)?;
    job.listener.note(format_args!(
        "Half of each step's loss is the {} the teacher's '{}'",
        describe(matching),
        comparison.teachers_output
    ));
    read_teachers_inputs(&mut setup, data)?;
    Ok(setup)
}

/// Reads the inputs that only the teacher has, as BERT has `token_type_ids` and DistilBERT does not.
fn read_teachers_inputs(setup: &mut Setup, data: &Data) -> Result<()> {
    let defaults = setup.import.default_inputs(&setup.options)?;
    let ports = setup.import.inputs();
    let is_read = |name: &str| setup.examples.inputs.iter().any(|input| input.port.name == name);
    if ports.iter().all(|port| is_read(&port.name) || defaults.provides(&port.name)) {
        return Ok(());
    }
    let inputs = ModelInputs { model: &setup.import.original, ports, defaults: &defaults };
    let examples = setup.task.encode(Source::open(data)?, &inputs, LABELS);
    setup.examples.inputs = examples.map_err(|error| error.within("the teacher's inputs"))?.inputs;
    Ok(())
}

/// What is measured, in words that the teacher's output can follow.
fn describe(matching: Matching) -> &'static str {
    match matching {
        Matching::Softmax { .. } => "divergence from the softmax of",
        Matching::Sigmoid => "divergence from the sigmoid of",
        Matching::Squared => "squared difference from",
        Matching::Absolute => "absolute difference from",
    }
}

fn check_same_classes(setup: &Setup, teacher: &Model) -> Result<()> {
    let of_data = setup.examples.classes.as_ref().map(|classes| classes.names.clone());
    let Some(classes) = of_data.or_else(|| setup.model().classes()) else { return Ok(()) };
    let Some(teachers) = teacher.classes() else { return Ok(()) };
    for (position, (ours, theirs)) in classes.iter().zip(&teachers).enumerate() {
        ensure!(
            ours.to_lowercase() == theirs.to_lowercase(),
            Options,
            "the model's class {position} is '{ours}', but the teacher's is '{theirs}'; both must have \
             the same classes in the same order"
        );
    }
    Ok(())
}
