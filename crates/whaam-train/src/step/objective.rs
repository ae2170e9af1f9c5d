//! Attaches a loss to a model, which is the first half of building a training step.
//!
//! The result can run and evaluate the model. Gradients and updates are added by a
//! [`StepBuilder`](super::StepBuilder), in a way that depends on how many ranks train together.

use whaam_ir::{
    Builder, Entry, Origin, Phase, Port, Program, Result, StateUpdate, Val, ValueId, ensure, error,
};

use super::builder::port;
use super::{StepSettings, value_ids};
use crate::loss::distillation::mixed;
use crate::{Loss, LossInput, LossKind, LossTerms, divisor};

/// A model with the nodes of its loss.
pub struct ModelWithLoss {
    /// Its entries are [`Run`](super::EntryPoint::Run) and [`Evaluate`](super::EntryPoint::Evaluate).
    pub program: Program,
    /// Where the loss is in that program.
    pub objective: Objective,
}

/// A loss in a program, and what else the entries that train need to know.
pub struct Objective {
    /// The loss, summed over the batch.
    pub sum: ValueId,
    /// What the sum is divided by.
    pub count: ValueId,
    /// The quotient of the two.
    pub mean: ValueId,
    /// Whether the tensor that the loss is computed from has a single element.
    pub is_on_scalar: bool,
    /// How many values a label can take, if the loss is one for a fixed number of classes.
    pub class_count: Option<usize>,
    /// What the model itself changes in a training step, such as BatchNorm's running statistics.
    pub model_updates: Vec<StateUpdate>,
    /// The positions of the program's inputs that the loss needs, the labels among them.
    feeds: Vec<usize>,
}

impl Objective {
    /// An entry that takes what the loss needs, and gives `outputs`.
    pub fn entry(&self, outputs: &[Val<'_>]) -> Entry {
        Entry { feeds: self.feeds.clone(), outputs: value_ids(outputs), ..Entry::default() }
    }
}

/// Adds the loss of `settings` to `model`.
///
/// `model` has one entry, which gives the model's outputs and then the tensors that the loss is
/// computed from. Its updates are those that are to happen in each training step.
pub fn attach_loss(model: Program, settings: &StepSettings) -> Result<ModelWithLoss> {
    for optimizer in &settings.groups {
        optimizer.validate()?;
    }
    ensure!(settings.clip_norm.is_none_or(|norm| norm > 0.0), Options, "clip_norm must be above 0");

    let Program { graph, mut feeds, mut state, mut entries } = model;
    for weight in &settings.trainable {
        state[weight.slot].is_frozen = false;
    }
    let b = Builder::extending(graph);

    // The model's entry becomes Run, which knows nothing of training.
    let run = &mut entries[0];
    let model_updates = std::mem::take(&mut run.updates);
    let divergences = if settings.has_teacher { run.outputs.pop() } else { None };
    let output_count = run.outputs.len().checked_sub(settings.loss.tensors().len());
    let output_count = output_count.ok_or_else(|| error!(Internal, "there is nothing to judge"))?;
    let tensors = run.outputs.split_off(output_count);
    run.feeds.truncate(settings.model_inputs);
    run.evaluates = true;

    let mut results: Vec<_> = model_updates.iter().map(|update| update.value).collect();
    results.extend(&tensors);
    let first_feed = first_needed_feed(&b, &feeds, settings.model_inputs, &results);

    b.set_origin(Origin::named("the loss", Phase::Forward));
    let loss = &settings.loss;
    let tensors: Vec<_> = tensors.into_iter().map(|tensor| b.val(tensor)).collect();
    let BuiltLoss { terms, class_count } = build_loss(loss, &tensors, &mut feeds)?;
    let mean = terms.sum / divisor(terms.count);
    let mut trained_sum = terms.sum;
    let mut trained_mean = mean;
    if let Some(divergences) = divergences {
        trained_sum = mixed(&terms, b.val(divergences));
        trained_mean = trained_sum / divisor(terms.count);
    }
    b.check()?;

    let mut needed_feeds: Vec<_> = (first_feed..feeds.len()).collect();
    needed_feeds.retain(|&feed| !settings.replaced_inputs.contains(&feeds[feed].name));

    let objective = Objective {
        sum: trained_sum.id,
        count: terms.count.id,
        mean: trained_mean.id,
        is_on_scalar: tensors[0].shape().iter().all(|dim| dim.size() == Some(1)),
        class_count,
        model_updates,
        feeds: needed_feeds,
    };
    let mut metrics = vec![mean, terms.count];
    metrics.extend(terms.judged);
    entries.push(Entry { evaluates: true, ..objective.entry(&metrics) });

    let program = Program { graph: b.finish(&[])?, feeds, state, entries };
    Ok(ModelWithLoss { program, objective })
}

/// The position of the first input that a batch must hold.
///
/// That is 0, unless a custom loss calls the model only on inputs of its own, as a Siamese loss
/// does. Then the model's inputs are unused, and a batch should not have to hold them.
fn first_needed_feed(
    b: &Builder,
    feeds: &[Port],
    model_inputs: usize,
    results: &[ValueId],
) -> usize {
    if feeds.len() <= model_inputs {
        return 0;
    }
    let is_needed = b.graph().needed(results);
    let reads_model_input = feeds[..model_inputs].iter().any(|feed| is_needed[feed.value.index()]);
    if reads_model_input { 0 } else { model_inputs }
}

struct BuiltLoss<'b> {
    terms: LossTerms<'b>,
    class_count: Option<usize>,
}

/// Adds the nodes of `loss` on `tensors`, and its inputs to `feeds`.
fn build_loss<'b>(
    loss: &Loss,
    tensors: &[Val<'b>],
    feeds: &mut Vec<Port>,
) -> Result<BuiltLoss<'b>> {
    let output = tensors[0];
    let locate = |error| loss.locate(error);
    if let LossKind::Formula(applied) = &loss.kind {
        let types: Vec<_> = tensors.iter().map(|tensor| tensor.ty()).collect();
        let wanted = applied.formula.targets(&types).map_err(locate)?;
        let targets = add_inputs(output.builder, wanted, feeds)?;
        let terms = applied.formula.build(tensors, &targets).map_err(locate)?;
        return Ok(BuiltLoss { terms, class_count: None });
    }
    let inputs = add_inputs(output.builder, loss.inputs(&output.ty())?, feeds)?;
    let values = loss.kind.build(output, &inputs).map_err(locate)?;
    let class_count = values.classes.as_ref().and_then(|classes| classes.count);
    let mut terms = values.terms();
    if loss.kind.regresses() {
        terms.judged.extend([output, inputs[0]]);
    }
    Ok(BuiltLoss { terms, class_count })
}

/// Adds the `wanted` inputs to the graph and to `feeds`, and returns them.
fn add_inputs<'b>(
    b: &'b Builder,
    wanted: Vec<LossInput<'_>>,
    feeds: &mut Vec<Port>,
) -> Result<Vec<Val<'b>>> {
    let mut inputs = Vec::new();
    for LossInput { name, ty } in wanted {
        let is_taken = name == super::HYPERPARAMETERS || feeds.iter().any(|feed| feed.name == name);
        ensure!(
            !is_taken,
            Options,
            "the model has an input '{name}'; give the labels another name"
        );
        let input = b.input(ty);
        feeds.push(port(name.into(), input));
        inputs.push(input);
    }
    Ok(inputs)
}
