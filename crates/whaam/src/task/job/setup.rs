//! What `train` and `evaluate` start from: a model, its examples, and the task and loss for both.
//!
//! The loss is the one that the user names, or else the one that the model was trained with. Failing
//! both, the tasks are asked which of them the data is for.

use whaam_ir::{bail, ensure};
use whaam_train::LossKind;

use crate::data::examples::Examples;
use crate::data::labels::{LABELS, LabelSummary};
use crate::data::source::{ModelInputs, Source, Targets};
use crate::model::head::Backbone;
use crate::model::metadata::Key;
use crate::session::default_inputs::DefaultInputs;
use crate::task::job::event::Listener;
use crate::task::{self, Output};
use crate::trainer::setup::TrainingImport;
use crate::{Data, Head, JobOptions, Loss, Model, Options, Result};

/// What Transformers and scikit-learn call the scores, among a model's several outputs.
const USUAL_OUTPUTS: [&str; 3] = ["logits", "probabilities", "output_probability"];
/// The output of a new head.
const HEAD_OUTPUT: &str = "logits";

pub(super) struct Setup {
    pub import: TrainingImport,
    /// The trainer's options that it was imported with.
    pub options: Options,
    pub examples: Examples,
    pub output: Output,
    pub loss_kind: LossKind,
}

impl Setup {
    /// For the model's own output.
    pub fn new(model: &Model, data: &Data, job: &JobOptions, options: Options) -> Result<Self> {
        let name = match &job.output {
            Some(name) => whaam_edit::scores(&model.document, name).name,
            None => default_output(model)?,
        };
        let recorded = recorded_loss(model)?.filter(|recorded| recorded.output == name);
        let known_loss = job.loss_kind()?.or(recorded.map(|recorded| recorded.kind));

        // Until the data has settled the loss, the output's sum stands in for it.
        let options = options.outputs([&name]);
        let first_loss = Loss::new(&name, known_loss.clone().unwrap_or(LossKind::Sum));
        let mut import = TrainingImport::new(model, &first_loss, &options)?;
        let output = Output { name, ty: import.first_output_type().clone() };

        let defaults = import.default_inputs(&options)?;
        let inputs = ModelInputs { model, ports: import.inputs(), defaults: &defaults };
        let source = Source::open(data)?;
        let known_task = match &known_loss {
            Some(loss) => Some(task::with_loss(loss)),
            None => task::claiming(&source, model, &output)?,
        };
        let mut examples = match known_task {
            Some(task) => task.encode(source, &inputs, LABELS)?,
            None => source.encode(&inputs, Targets::Labels { input: LABELS })?,
        };
        report_reading(&mut examples, &job.listener);

        let loss_kind = match known_loss {
            Some(loss) => loss,
            None => {
                let task = match known_task {
                    Some(task) => task,
                    None => task_for_labels(&examples, &output)?,
                };
                import.set_loss(&Loss::new(&output.name, task.default_loss()), &options)?;
                task.default_loss()
            }
        };
        Ok(Self { import, options, examples, output, loss_kind })
    }

    /// For a new `head`, which gets the classes or the width that the data's labels have.
    pub fn with_head(
        model: &Model,
        head: Head,
        data: &Data,
        job: &JobOptions,
        options: Options,
    ) -> Result<Self> {
        let backbone = Backbone::new(model, &head)?;
        let defaults = DefaultInputs::new(&backbone.inputs, &options.fixed)?;
        // This has none of the old head's nodes, whose class names must not apply to the new labels.
        let without_classes = backbone.with_head(&head)?;
        let inputs =
            ModelInputs { model: &without_classes, ports: &backbone.inputs, defaults: &defaults };
        let mut examples =
            Source::open(data)?.encode(&inputs, Targets::Labels { input: LABELS })?;
        report_reading(&mut examples, &job.listener);

        let labels = LabelSummary::of(&examples)?;
        let loss_kind = match job.loss_kind()? {
            Some(loss) => loss,
            None => task::fitting(&examples, &labels, None)?.default_loss(),
        };
        let head = task::with_loss(&loss_kind).head(head, &examples, &labels)?;

        let options = options.outputs([HEAD_OUTPUT]);
        let loss = Loss::new(HEAD_OUTPUT, loss_kind.clone());
        let import = TrainingImport::new(&backbone.with_head(&head)?, &loss, &options)?;
        let output = Output { name: HEAD_OUTPUT.into(), ty: import.first_output_type().clone() };
        Ok(Self { import, options, examples, output, loss_kind })
    }

    /// The model that will be exported.
    pub fn model(&self) -> &Model {
        &self.import.repaired.model
    }

    /// Records in that model how it is fed, and which loss it has.
    pub fn describe_in_model(&mut self) -> Result<()> {
        let model = &mut self.import.repaired.model;
        self.examples.describe_in(model)?;
        model.record(Key::Loss, &[self.loss_kind.name(), &self.output.name]);
        Ok(())
    }

    pub fn loss(&self) -> Loss {
        Loss::new(&self.output.name, self.loss_kind.clone())
    }

    pub fn describe_loss(&self) -> String {
        format!("{} on '{}'", self.loss_kind.name(), self.output.name)
    }
}

/// The loss that `train` recorded in a model.
pub(super) struct RecordedLoss {
    pub kind: LossKind,
    /// The tensor that it was taken on.
    pub output: String,
}

/// A loss that only a later release knows counts as none.
pub(super) fn recorded_loss(model: &Model) -> Result<Option<RecordedLoss>> {
    let Some([name, output]): Option<[String; 2]> = model.recorded(Key::Loss)? else {
        return Ok(None);
    };
    Ok(name.parse().ok().map(|kind| RecordedLoss { kind, output }))
}

/// The tensor that a loss is taken on, unless the user names another.
pub(crate) fn default_output(model: &Model) -> Result<String> {
    let names = model.output_names();
    let output = if let Some(recorded) = recorded_loss(model)? {
        recorded.output
    } else if let [only] = &names[..] {
        only.clone()
    } else if let Some(usual) = names.iter().find(|name| USUAL_OUTPUTS.contains(&name.as_str())) {
        usual.clone()
    } else {
        bail!(
            Options,
            "the model has the outputs {names:?}; choose one with --output, or add one with --head"
        );
    };
    Ok(whaam_edit::scores(&model.document, &output).name)
}

fn task_for_labels(examples: &Examples, output: &Output) -> Result<&'static dyn task::Task> {
    let labels = LabelSummary::of(examples)?;
    let Output { name, ty } = output;
    let is_sequence = ty.rank() == 3 && ty.shape[1].size() != Some(1);
    ensure!(
        !is_sequence || labels.per_example() != 1,
        Options,
        "'{name}' is {ty}, but the data has one label for each example; add --head auto"
    );
    task::fitting(examples, &labels, Some(ty))
}

/// Passes on what the reader has decided, and its warnings.
pub(super) fn report_reading(examples: &mut Examples, listener: &Listener) {
    for note in std::mem::take(&mut examples.notes) {
        listener.note(note);
    }
    listener.warn(std::mem::take(&mut examples.warnings));
}
