//! Decides which outputs train, on which labels and with which loss. The export records that.

use serde::{Deserialize, Serialize};
use whaam_edit::Tail;
use whaam_ir::{ensure, error};
use whaam_train::{LabelKind, LossKind};

use super::labels;
use crate::data::labels::{LabelSummary, shown};
use crate::data::source::Source;
use crate::model::metadata::Key;
use crate::task::{self, Output, Request, choice};
use crate::{JobOptions, Model, Result};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Plan(pub Vec<Part>);

/// How one output trains.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Part {
    pub output: String,
    /// The tensor that its loss is taken on.
    pub tensor: String,
    /// The lengths of that tensor's axes, where they are fixed. Labels are checked against them.
    pub shape: Vec<Option<usize>>,
    /// The columns or the array with its labels.
    pub labels: Vec<String>,
    /// The names of its classes, if the labels were names.
    pub classes: Vec<String>,
    /// The name of its loss, which is empty until that has been chosen.
    pub loss: String,
    /// The axis of a cross-entropy's classes.
    pub axis: Option<i64>,
    pub weight: f64,
}

/// An option's value that is written `OUTPUT=VALUE`.
struct Assignment<'a> {
    output: &'a str,
    value: &'a str,
}

impl<'a> Assignment<'a> {
    /// There is none unless `text` starts with one of `outputs`. Either side may hold more equals signs.
    fn read(text: &'a str, outputs: &[String]) -> Option<Self> {
        let mut splits = text
            .match_indices('=')
            .map(|(at, _)| Self { output: &text[..at], value: &text[at + 1..] });
        splits.find(|split| outputs.iter().any(|output| output == split.output))
    }

    /// For a value of `--label`. A column with the whole name wins.
    fn of_label(text: &'a str, outputs: &[String], source: &Source<'_>) -> Option<Self> {
        if source.has(text) { None } else { Self::read(text, outputs) }
    }
}

/// Whether the options say anything about single outputs.
pub(crate) fn is_asked_for(source: &Source<'_>, model: &Model, job: &JobOptions) -> bool {
    let outputs = model.output_names();
    let assigns = |text: &String| Assignment::of_label(text, &outputs, source).is_some();
    let names_tensor =
        job.output.as_ref().is_some_and(|text| Assignment::read(text, &outputs).is_some());
    !job.by_output.is_empty() || names_tensor || source.data().labels.iter().any(assigns)
}

impl Part {
    pub fn loss_kind(&self) -> Result<LossKind> {
        let mut kind: LossKind = self.loss.parse()?;
        if let LossKind::CrossEntropy { axis, .. } = &mut kind
            && let Some(recorded) = self.axis
        {
            *axis = recorded;
        }
        Ok(kind)
    }

    /// The name of the loss's input for its labels.
    pub fn input(&self) -> String {
        format!("labels/{}", self.output)
    }

    /// What results call its classes.
    pub fn class_names(&self) -> Vec<String> {
        if self.labels.len() > 1 { self.labels.clone() } else { self.classes.clone() }
    }

    /// Chooses its loss and its classes, as for a model that has only this `output`.
    fn settle(
        &mut self,
        output: &Output,
        source: &mut Source<'_>,
        request: &Request<'_>,
    ) -> Result<()> {
        let listener = &request.job.listener;
        let mut examples = labels::read(self, source, request.model)?;
        let summary = LabelSummary::of(&examples)?;
        let named = request.job.by_output.loss(&self.output)?.or(request.job.loss_kind()?);
        let mut reason = String::new();
        let mut kind = match named {
            Some(kind) => kind,
            None if !self.loss.is_empty() => self.loss_kind()?,
            None => {
                let choice = choice::fitting(&examples, &summary, Some(output))?;
                reason = format!(", since {}", choice.reason);
                choice.task.default_loss()
            }
        };
        ensure!(
            super::takes(&kind),
            Options,
            "{} is no loss for one of several outputs",
            kind.name()
        );
        task::with_loss(&kind).adapt(&mut kind, &mut examples, output)?;
        self.loss = kind.name().into();
        self.shape = output.ty.shape.iter().map(|dim| dim.size()).collect();
        self.axis = if let LabelKind::Classes { axis } = kind.labels() { Some(axis) } else { None };
        let labels = self.labels.join(", ");
        listener.note(format_args!(
            "The loss on '{}' is {}, with the labels {labels}{reason}",
            self.output, self.loss
        ));

        if self.classes.is_empty() {
            let stated = examples.classes.as_ref().map(|classes| classes.names.clone());
            self.classes = stated.or(examples.class_names()?).unwrap_or_default();
            // Only training can make a guess at the order come true.
            let width = output.row_length().unwrap_or(0);
            ensure!(
                request.trains || self.classes.is_empty() || self.classes.len() >= width,
                Data,
                "the model has no class names, and {} names cannot be matched to {width} outputs; give class numbers",
                self.classes.len()
            );
            if !self.classes.is_empty() {
                listener
                    .note(format_args!("Its classes are taken to be {:?}", shown(&self.classes)));
            }
        }
        for note in examples.notes {
            listener.note(note);
        }
        listener.warn(examples.warnings);
        Ok(())
    }
}

impl Plan {
    pub fn recorded(model: &Model) -> Result<Self> {
        Ok(model.recorded(Key::Outputs)?.unwrap_or_default())
    }

    pub fn tensors(&self) -> Vec<String> {
        self.0.iter().map(|part| part.tensor.clone()).collect()
    }

    pub fn choose(request: &Request<'_>) -> Result<Self> {
        let mut plan = Self::from_options(request)?;
        let program = request.model.import(&plan.tensors())?;
        let mut source = Source::open(request.source.data())?;
        for (position, part) in plan.0.iter_mut().enumerate() {
            let output = Output::read(request.model, &part.tensor, &program, position);
            let settled = part.settle(&output, &mut source, request);
            settled.map_err(|error| error.within(format_args!("output '{}'", part.output)))?;
        }
        Ok(plan)
    }

    /// The outputs that `--output` names. Without that, they are those that other options name, that the
    /// model was trained on, or that the data has a column for.
    fn from_options(request: &Request<'_>) -> Result<Self> {
        let Request { model, source, job, .. } = request;
        let outputs = model.output_names();
        let recorded = Self::recorded(model)?;

        let mut labels = Vec::new();
        for text in &source.data().labels {
            labels.push(Assignment::of_label(text, &outputs, source).ok_or_else(|| {
                error!(Options, "with several outputs, --label takes OUTPUT=COLUMN, and '{text}' names none of {outputs:?}")
            })?);
        }
        let mut mentioned: Vec<&str> = labels.iter().map(|label| label.output).collect();
        mentioned.extend(
            job.by_output.losses.keys().chain(job.by_output.weights.keys()).map(String::as_str),
        );

        let mut chosen = Vec::new();
        for text in job.by_output.outputs.iter().chain(&job.output) {
            chosen.push(
                Assignment::read(text, &outputs)
                    .unwrap_or(Assignment { output: text, value: text }),
            );
        }
        let are_named = !chosen.is_empty();
        if !are_named {
            for output in &outputs {
                let earlier = recorded.0.iter().find(|part| part.output == *output);
                if earlier.is_some() || mentioned.contains(&output.as_str()) || source.has(output) {
                    chosen.push(Assignment {
                        output,
                        value: earlier.map_or(output, |part| &part.tensor),
                    });
                } else if recorded.0.is_empty() {
                    job.listener.warn([format!(
                        "the output '{output}' gets no loss, since the data has no labels of that name; \
                         name them with --label {output}=COLUMN, or the outputs to use with --output"
                    )]);
                }
            }
        }
        for name in mentioned {
            let among = if are_named { "that --output names" } else { "of the model" };
            let is_chosen = chosen.iter().any(|choice| choice.output == name);
            ensure!(is_chosen, Options, "'{name}' is no output {among}; the model has {outputs:?}");
        }
        ensure!(
            !chosen.is_empty(),
            Options,
            "the data has no column for any of the outputs {outputs:?}; name each one's with --label OUTPUT=COLUMN"
        );

        let mut parts: Vec<Part> = Vec::new();
        for Assignment { output, value } in chosen {
            ensure!(
                parts.iter().all(|part| part.output != output),
                Options,
                "--output names '{output}' twice"
            );
            let fresh = Part {
                output: output.into(),
                labels: vec![output.into()],
                weight: 1.0,
                ..Part::default()
            };
            let mut part =
                recorded.0.iter().find(|part| part.output == output).cloned().unwrap_or(fresh);
            part.tensor = Tail::read(&model.document, value).scores;
            part.weight = job.by_output.weights.get(output).copied().unwrap_or(part.weight);
            let named = labels.iter().filter(|label| label.output == output);
            let columns: Vec<String> = named.map(|label| label.value.into()).collect();
            // The same columns in another order would swap the outputs that they were trained on.
            let are_recorded = columns.len() == part.labels.len()
                && part.labels.iter().all(|name| columns.contains(name));
            if !columns.is_empty() && !are_recorded {
                part.labels = columns;
            }
            parts.push(part);
        }
        ensure!(parts.iter().any(|part| part.weight > 0.0), Options, "all loss weights are 0");
        Ok(Self(parts))
    }
}
