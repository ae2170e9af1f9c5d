//! A model with labelled data and a loss: what `train` starts from, and all of `eval`.

use serde_json::Value;
use whaam::internal::ir::{Port, TensorType, bail, ensure};
use whaam::internal::{Examples, Filler, Key, LabelKind, LossKind, Wanted};
use whaam::{Data, Head, Loss, Metrics, Model, Result, SGD, Trainer};

use crate::arguments::{Common, Eval};
use crate::output::{self, note};

pub(crate) struct Task {
    pub model: Model,
    pub examples: Examples,
    pub batch_size: usize,
    /// The tensor that is judged.
    pub output: String,
    /// The length of its last axis.
    width: Option<usize>,
    pub loss: LossKind,
}

pub(crate) fn batch_size(arguments: &Common, examples: &Examples) -> usize {
    arguments.batch_size.map(usize::from).or(examples.fixed_batch().map(|own| own.1)).unwrap_or(32)
}

pub(crate) fn filler(arguments: &Common, ports: &[Port]) -> Result<Filler> {
    Filler::new(
        ports,
        &Vec::from_iter(
            arguments.fixed.iter().map(|(name, value)| (name.clone(), value.0.clone())),
        ),
    )
}

/// The loss that `train` recorded in the model, and the tensor that it judged.
pub(crate) fn recorded_loss(model: &Model) -> Result<Option<(LossKind, String)>> {
    let recorded: Option<(String, String)> = model.recorded(Key::Loss)?;
    Ok(recorded.and_then(|(loss, output)| Some((loss.parse().ok()?, output))))
}

pub(crate) fn judged_output(model: &Model) -> Result<String> {
    /// What Transformers and scikit-learn call the scores.
    const USUAL: [&str; 3] = ["logits", "probabilities", "output_probability"];
    let names = model.output_names();
    let output = match (
        recorded_loss(model)?,
        &names[..],
        names.iter().find(|name| USUAL.contains(&name.as_str())),
    ) {
        (Some((_, output)), ..) => output,
        (_, [only], _) | (_, _, Some(only)) => only.clone(),
        _ => bail!(
            Options,
            "the model has the outputs {names:?}; choose one with --output, or add one with --head"
        ),
    };
    Ok(whaam::internal::scores(model.document(), &output).0)
}

/// The inputs of `model`, and the type of the tensor called `name`.
fn signature(model: &Model, name: &str) -> Result<(Vec<Port>, TensorType)> {
    let program = model.import(&[name.into()])?;
    let ty = program.graph.ty(program.entries[0].outputs[0]).clone();
    Ok((program.feeds, ty))
}

impl Task {
    /// `head` gets the classes that the data has.
    pub fn load(arguments: &Eval, data: &Data, head: Option<Head>) -> Result<Self> {
        let Eval { common, output, loss } = arguments;
        let loss: Option<LossKind> = loss.as_deref().map(str::parse).transpose()?;
        let mut model = Model::load(&common.model)?;
        if let Some(head) = &head {
            // Its old classes and columns of labels have no say in reading the data.
            let bare = model.with_head(head)?;
            let ports = bare.import(&[])?.feeds;
            let examples =
                data.load(&bare, &ports, &filler(common, &ports)?, Wanted::Labels("labels"))?;
            model = model.with_head(&examples.suited_head(head.clone(), loss.as_ref())?)?;
            return Self::new(
                arguments,
                signature(&model, "logits")?.1,
                (model, "logits".into()),
                examples,
                loss,
            );
        }
        let output = output.as_ref().map_or_else(
            || judged_output(&model),
            |name| Ok(whaam::internal::scores(model.document(), name).0),
        )?;
        let (ports, ty) = signature(&model, &output)?;
        let recorded = recorded_loss(&model)?.filter(|own| own.1 == output).map(|own| own.0);
        // Hidden states have the rank of a language model's logits.
        let may_be_language =
            ty.rank() == 3 && !output.contains("hidden") && !output.contains("embedding");
        let loss = loss.or(recorded);
        let wanted = match loss.as_ref().map(LossKind::labels) {
            Some(LabelKind::Tokens) => Wanted::Tokens("labels"),
            None if may_be_language => Wanted::Either,
            _ => Wanted::Labels("labels"),
        };
        let examples = data.load(&model, &ports, &filler(common, &ports)?, wanted)?;
        ensure!(
            ty.rank() != 3
                || ty.shape[1].size() == Some(1)
                || loss.is_some()
                || !examples.has_one_label_each(),
            Options,
            "'{output}' is {ty}, but the data has one label for each example; add --head auto"
        );
        Self::new(arguments, ty, (model, output), examples, loss)
    }

    fn new(
        arguments: &Eval,
        ty: TensorType,
        (model, output): (Model, String),
        mut examples: Examples,
        loss: Option<LossKind>,
    ) -> Result<Self> {
        // Only their order ties columns to a model that has not recorded their names.
        let (mut shown, count) = (examples.columns.clone(), examples.columns.len());
        if count > 8 {
            shown.splice(4..count - 2, ["...".into()]);
        }
        match count {
            0 => {}
            1 => note(format_args!("Feeding the column {}", shown[0])),
            _ => note(format_args!("Feeding {count} columns in the order {}", shown.join(", "))),
        }
        output::warn(std::mem::take(&mut examples.notes));
        let (loss, width) = (
            loss.map_or_else(|| examples.suited_loss(&ty), Ok)?,
            ty.shape.last().and_then(|dim| dim.size()),
        );
        Ok(Self {
            batch_size: batch_size(&arguments.common, &examples),
            model,
            examples,
            output,
            width,
            loss,
        })
    }

    pub fn loss(&self) -> Result<Loss> {
        Loss::from_name(self.loss.name(), &self.output)
    }

    pub fn describe_loss(&self) -> String {
        format!("{} on '{}'", self.loss.name(), self.output)
    }
}

/// Each metric that there is, with its key in JSON, its name and its value as text.
pub(crate) fn listed(
    metrics: Metrics,
) -> impl Iterator<Item = (&'static str, f64, &'static str, String)> {
    [
        Some(("loss", metrics.loss, "loss", format!("{:.4}", metrics.loss))),
        metrics.accuracy.map(|own| ("accuracy", own, "accuracy", format!("{:.2}%", 100.0 * own))),
        metrics.f1.map(|own| ("f1", own, "F1", format!("{own:.4}"))),
        metrics.perplexity.map(|own| {
            (
                "perplexity",
                own,
                "perplexity",
                if own < 1e6 { format!("{own:.2}") } else { format!("{own:.2e}") },
            )
        }),
    ]
    .into_iter()
    .flatten()
}

pub(crate) fn metrics_text(metrics: Metrics) -> String {
    listed(metrics)
        .map(|(.., name, value)| format!("{name} {value}"))
        .collect::<Vec<_>>()
        .join(", ")
}

pub(crate) fn metrics_json(metrics: Metrics) -> Value {
    listed(metrics).map(|(key, value, ..)| (key, value)).collect()
}

pub(crate) fn evaluate(arguments: &Eval, json: bool) -> Result<()> {
    let common = &arguments.common;
    let mut task = Task::load(arguments, &common.data_at(&common.data), None)?;
    let has_classes = task.model.classes().is_some();
    task.examples.describe_in(&mut task.model)?;
    if let (false, Some(classes), Some(width)) = (has_classes, task.model.classes(), task.width) {
        let (data, found) = (common.data.display(), classes.len());
        ensure!(
            found >= width,
            Data,
            "{data}: the model has no class names, and {found} names cannot be matched to its {width} outputs; give class numbers"
        );
        note(format_args!("The model has no class names, so taking them to be {classes:?}"));
    }
    note(format_args!(
        "Evaluating {} examples with {}",
        task.examples.count()?,
        task.describe_loss()
    ));
    let options = common
        .options()
        .outputs([&task.output])
        .repair(whaam::Repair::None)
        .batch_norm(whaam::BatchNorm::Freeze);
    let trainer =
        Trainer::for_evaluation(&task.model, &task.loss()?, &SGD::new().into(), &options)?;
    let metrics = trainer.evaluate_data(&Data::from_examples(task.examples), task.batch_size)?;
    if json { output::print(metrics_json(metrics)) } else { output::print(metrics_text(metrics)) }
}
