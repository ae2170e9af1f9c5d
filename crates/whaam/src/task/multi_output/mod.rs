//! Several outputs of one model, each with its own labels and its own built-in loss.
//!
//! Each output is classified or regressed as it would be alone, and the loss is the weighted sum of
//! theirs. Metrics and predictions are called `OUTPUT/NAME`.

mod formula;
mod labels;
mod plan;
mod results;

use whaam_ir::{Program, bail, ensure};
use whaam_train::LossKind;

use self::formula::WeightedSum;
use self::plan::Plan;
pub(crate) use self::plan::is_asked_for;
use crate::data::examples::Examples;
use crate::data::source::{ModelInputs, Source, Targets};
use crate::model::metadata::Key;
use crate::task::judge::{Judge, Trial};
use crate::task::{Decoder, Prepared, Request, Task};
use crate::{JobOptions, Loss, Model, Result};

pub(crate) struct MultiOutput;

impl Task for MultiOutput {
    fn name(&self) -> &'static str {
        "multi-output"
    }

    fn loss_names(&self) -> &'static [&'static str] {
        &["cross-entropy", "binary-cross-entropy", "mse", "l1", "huber"]
    }

    fn prepare(&self, request: &Request<'_>) -> Result<Option<Prepared>> {
        ensure!(
            request.job.head.is_none(),
            Options,
            "a model with several outputs takes no new head"
        );
        let plan = Plan::choose(request)?;
        let mut model = request.model.clone();
        model.record(Key::Outputs, &plan);
        let tensors = plan.tensors();
        let takes_weights = request.trains && request.job.sample_weight.is_some();
        let formula = WeightedSum::new(&plan, takes_weights)?;
        let loss = Loss::formula(&Vec::from_iter(tensors.iter().map(String::as_str)), formula);
        let output = tensors[0].clone();
        Ok(Some(Prepared { model, output, loss, options: request.options.clone() }))
    }

    fn encode(
        &self,
        mut source: Source<'_>,
        inputs: &ModelInputs<'_>,
        _: &str,
    ) -> Result<Examples> {
        let plan = Plan::recorded(inputs.model)?;
        let targets = labels::targets(&plan, &mut source, inputs.model)?;
        let mut examples = self.encode_inputs(source, inputs)?;
        examples.targets.extend(targets);
        Ok(examples)
    }

    fn encode_inputs(&self, source: Source<'_>, inputs: &ModelInputs<'_>) -> Result<Examples> {
        let mut data = source.data().clone();
        data.labels.clear();
        for part in Plan::recorded(inputs.model)?.0 {
            data.set_aside.extend(part.labels);
        }
        let examples = source.read_as(&data).encode(inputs, Targets::None)?;
        Ok(Examples { classes: None, ..examples })
    }

    fn judge<'a>(&self, trial: &Trial<'a>) -> Result<Option<Box<dyn Judge + 'a>>> {
        Ok(Some(Box::new(results::OutputsJudge::new(Plan::recorded(trial.trainer.model())?))))
    }

    fn decoder(
        &self,
        model: &Model,
        program: &Program,
        _: &Examples,
    ) -> Result<Option<Box<dyn Decoder>>> {
        Ok(Some(Box::new(results::OutputsDecoder::new(&Plan::recorded(model)?, model, program)?)))
    }
}

pub(crate) fn is(task: &dyn Task) -> bool {
    task.name() == MultiOutput.name()
}

/// Fails if the user has `named` another task, which would ignore the options for single outputs.
pub(crate) fn check_task(
    named: Option<&dyn Task>,
    source: &Source<'_>,
    model: &Model,
    job: &JobOptions,
) -> Result<()> {
    match named {
        Some(task) if !is(task) && is_asked_for(source, model, job) => bail!(
            Options,
            "the task {} trains one output; leave --task out to train several, or to write OUTPUT=VALUE",
            task.name()
        ),
        _ => Ok(()),
    }
}

/// The loss of each output of `model`, with its weight.
pub(crate) fn describe_losses(model: &Model) -> Result<String> {
    let mut parts = Vec::new();
    for part in Plan::recorded(model)?.0 {
        parts.push(format!("{} x {} on '{}'", part.weight, part.loss, part.tensor));
    }
    Ok(parts.join(" + "))
}

/// Whether an output can have a loss of this `kind`.
fn takes(kind: &LossKind) -> bool {
    MultiOutput.loss_names().contains(&kind.name())
}
