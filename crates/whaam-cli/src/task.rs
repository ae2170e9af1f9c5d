//! A model with labelled data and a loss: what `train` starts from, and all of `eval`.

use std::sync::Arc;

use serde_json::{Value, json};
use whaam::internal::ir::{Port, bail, ensure};
use whaam::internal::{Examples, LossName};
use whaam::{Data, Loss, Metrics, Model, Result, SGD, Trainer};

use crate::arguments::{Common, Eval};
use crate::output;

pub(crate) struct Task {
    pub model: Model,
    pub examples: Arc<Examples>,
    pub batch_size: usize,
    pub output: String,
    /// The length of the output's last axis.
    width: Option<usize>,
    loss: LossName,
}

pub(crate) fn batch_size(arguments: &Common, inputs: &[Port]) -> usize {
    let fixed = inputs.iter().find_map(|port| port.ty.shape.first()?.size());
    arguments.batch_size.map(usize::from).or(fixed).unwrap_or(32)
}

pub(crate) fn judged_output(model: &Model) -> Result<String> {
    let names = model.output_names();
    match &names[..] {
        [only] => Ok(only.clone()),
        _ if names.iter().any(|name| name == "logits") => Ok("logits".into()),
        _ => bail!(Options, "the model has the outputs {names:?}; choose one with --output"),
    }
}

impl Task {
    pub fn load(arguments: &Eval) -> Result<Self> {
        let Eval { common, output, loss } = arguments;
        let model = Model::load(&common.model)?;
        let output = output.clone().map_or_else(|| judged_output(&model), Ok)?;
        let program = model.import(std::slice::from_ref(&output))?;
        let examples = common.data_at(&common.data).load(&model, &program.feeds, Some("labels"))?;
        if let Some(columns) = &examples.columns {
            // Only their order ties columns to a model that has not recorded their names.
            let shown = if columns.len() > 8 {
                [&columns[..4], &["...".into()], &columns[columns.len() - 2..]].concat()
            } else {
                columns.clone()
            };
            output::note(format_args!(
                "Feeding {} columns in the order {}",
                columns.len(),
                shown.join(", ")
            ));
        }
        let suited = || examples.suited_loss(program.graph.ty(program.entries[0].outputs[0]));
        let loss = loss.map_or_else(suited, Ok)?;
        let width =
            program.graph.ty(program.entries[0].outputs[0]).shape.last().and_then(|dim| dim.size());
        Ok(Self {
            width,
            batch_size: batch_size(common, &program.feeds),
            model,
            examples,
            output,
            loss,
        })
    }

    pub fn loss(&self) -> Loss {
        self.loss.on(&self.output)
    }

    pub fn describe_loss(&self) -> String {
        format!("{} on '{}'", self.loss.name(), self.output)
    }
}

pub(crate) fn metrics_text(metrics: Metrics) -> String {
    let accuracy = metrics.accuracy.map(|accuracy| format!(", accuracy {:.2}%", 100.0 * accuracy));
    format!("loss {:.4}{}", metrics.loss, accuracy.unwrap_or_default())
}

pub(crate) fn metrics_json(metrics: Metrics) -> Value {
    match metrics.accuracy {
        Some(accuracy) => json!({"loss": metrics.loss, "accuracy": accuracy}),
        None => json!({"loss": metrics.loss}),
    }
}

pub(crate) fn evaluate(arguments: &Eval, json: bool) -> Result<()> {
    let mut task = Task::load(arguments)?;
    let has_classes = task.model.classes().is_some();
    task.examples.describe_in(&mut task.model);
    if let (false, Some(classes), Some(width)) = (has_classes, task.model.classes(), task.width) {
        let (data, found) = (arguments.common.data.display(), classes.len());
        ensure!(
            found >= width,
            Data,
            "{data}: the model has no class names, and {found} names cannot be matched to its {width} outputs; give class numbers"
        );
        output::note(format_args!(
            "The model has no class names, so taking them to be {classes:?}"
        ));
    }
    output::note(format_args!(
        "Evaluating {} examples with {}",
        task.examples.count()?,
        task.describe_loss()
    ));
    let options = arguments.common.machine.options().outputs([&task.output]);
    let trainer = Trainer::for_evaluation(&task.model, task.loss(), SGD::new().into(), &options)?;
    let metrics = trainer.evaluate_data(&Data::from_examples(task.examples), task.batch_size)?;
    if json { output::print(metrics_json(metrics)) } else { output::print(metrics_text(metrics)) }
}
