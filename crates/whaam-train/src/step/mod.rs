//! Joins a model, a loss and an optimiser into one program.

pub(crate) mod slots;

use whaam_ir::{
    Builder, Entry, Op, Origin, Phase, Program, Result, Unary, Val, ValueId, ensure, error,
};

use crate::distributed::Peers;
use crate::step::slots::{Slots, Updates, port};
use crate::{Loss, Optimizer, backpropagate};

/// The entries of a training program, in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EntryPoint {
    /// Gives the model's outputs. Here and in the next, dropout is off and running statistics are used.
    Run,
    /// Also takes the labels. Gives the mean loss and its count, then for classes the predicted
    /// ones and the right ones.
    Evaluate,
    /// Also takes the labels. Gives the gradient of each trained weight.
    Gradients,
    /// Also takes the labels and the hyperparameters. Updates the state, with any gradients that
    /// have accumulated, and gives the mean loss and its count.
    Step,
    /// Like [`Self::Step`], but only adds to the accumulated gradients. It exists only on request.
    Accumulate,
}

/// How gradients become updates.
#[derive(Clone, Debug)]
pub struct Updating {
    /// The optimiser of each group of weights. The step takes their hyperparameters in this order.
    pub groups: Vec<Optimizer>,
    /// The slots of state that train, each with its group.
    pub trainable: Vec<(usize, usize)>,
    /// Whether there is an entry to accumulate gradients.
    pub accumulates: bool,
    /// The largest norm of all gradients together, beyond which they are scaled down.
    pub clip_norm: Option<f64>,
}

/// A training program.
pub struct TrainingStep {
    /// The program, whose state starts with the model's own.
    pub program: Program,
    /// The state slots that a gradient reaches.
    pub trained: Vec<usize>,
    /// How many values a label can take, if the loss is one for a fixed number of classes.
    pub class_count: Option<usize>,
}

/// The name of the step's input for the optimiser's settings. No ONNX input has an empty name.
pub const HYPERPARAMETERS: &str = "";

pub(crate) fn ids(values: &[Val<'_>]) -> Vec<ValueId> {
    values.iter().map(|value| value.id).collect()
}

/// What to say when `what` is not finite.
pub fn diverged(what: &str) -> String {
    format!(
        "{what} is NaN or infinite, so the weights were left as they were. Try a lower learning \
         rate, and check the data for NaN and for very large values"
    )
}

/// `x`, or a failure if it is not finite.
pub fn finite<'b>(x: Val<'b>, what: &str) -> Val<'b> {
    let message = diverged(what);
    x.builder
        .op(Op::Assert { diverged: true, message }, &[x, x.apply(Unary::Abs).less(f64::INFINITY)])
}

/// A loss in a program.
pub(crate) struct Judged {
    pub sum: ValueId,
    pub count: ValueId,
    pub mean: ValueId,
    pub judges_scalar: bool,
    pub class_count: Option<usize>,
    /// The model's own updates.
    pub variables: Updates,
    /// An entry that takes what the loss needs, and does nothing yet.
    pub with_labels: Entry,
}

/// `model` with its loss, and with the first two entries of a [`training_step`].
pub(crate) fn judged(
    model: Program,
    own_feeds: usize,
    loss: &Loss,
    updating: &Updating,
) -> Result<(Program, Judged)> {
    let Updating { groups, clip_norm, .. } = updating;
    groups.iter().try_for_each(Optimizer::validate)?;
    ensure!(clip_norm.is_none_or(|norm| norm > 0.0), Options, "clip_norm must be above 0");
    let Program { graph, mut feeds, mut state, mut entries } = model;
    updating.trainable.iter().for_each(|own| state[own.0].is_frozen = false);
    let b = Builder::extending(graph);
    let variables = std::mem::take(&mut entries[0].updates);
    let judged =
        entries[0].outputs.pop().ok_or_else(|| error!(Internal, "there is nothing to judge"))?;

    // A custom loss may call the model only on inputs of its own.
    let results: Vec<_> = variables.iter().map(|update| update.value).chain([judged]).collect();
    let is_needed = b.graph().needed(&results);
    let skips_own = feeds.len() > own_feeds
        && feeds[..own_feeds].iter().all(|feed| !is_needed[feed.value.index()]);
    let first_feed = if skips_own { own_feeds } else { 0 };
    entries[0].feeds.truncate(own_feeds);

    b.set_origin(Origin::named("the loss", Phase::Forward));
    let (output, mut inputs) = (b.val(judged), Vec::new());
    for (name, ty) in loss.inputs(&output.ty())? {
        let is_taken = name.is_empty() || feeds.iter().any(|feed| feed.name == name);
        ensure!(
            !is_taken,
            Options,
            "the model has an input '{name}'; give the labels another name"
        );
        inputs.push(b.input(ty));
        feeds.push(port(name, inputs[inputs.len() - 1]));
    }
    let judgement = loss.kind.judge(output, &inputs).map_err(|error| loss.blame(error))?;
    let (mean, count) = (judgement.mean(), judgement.count);
    b.check()?;
    let metrics: Vec<_> =
        [mean, count].into_iter().chain(judgement.guesses.into_iter().flatten()).collect();
    let with_labels = Entry { feeds: (first_feed..feeds.len()).collect(), ..Entry::default() };
    entries[0].evaluates = true;
    entries.push(Entry { outputs: ids(&metrics), evaluates: true, ..with_labels.clone() });
    let judged = Judged {
        sum: judgement.sum.id,
        count: count.id,
        mean: mean.id,
        judges_scalar: output.shape().iter().all(|dim| dim.size() == Some(1)),
        class_count: judgement.class_count,
        variables,
        with_labels,
    };
    Ok((Program { graph: b.finish(&[])?, feeds, state, entries }, judged))
}

/// The trainable slots that `loss` depends on, and its gradients for them.
pub(crate) fn differentiate<'b>(
    slots: &Slots<'b>,
    updating: &Updating,
    loss: Val<'b>,
) -> Result<(Vec<usize>, Vec<Val<'b>>)> {
    let weights: Vec<_> = updating.trainable.iter().map(|own| slots.read(own.0)).collect();
    let gradients = backpropagate(slots.b, &[(loss, slots.b.scalar(loss.dtype(), 1.0))], &weights)?;
    Ok(updating.trainable.iter().zip(gradients).filter_map(|(own, g)| Some((own.0, g?))).unzip())
}

/// Builds the step that trains `model`, whose one entry gives its outputs and, last, the tensor that
/// `loss` judges. That entry's updates happen in each step. The first `own_feeds` are the model's
/// inputs, and any others a custom loss's.
pub fn training_step(
    model: Program,
    own_feeds: usize,
    loss: &Loss,
    updating: &Updating,
) -> Result<TrainingStep> {
    let (Program { graph, feeds, state, mut entries }, judged) =
        judged(model, own_feeds, loss, updating)?;
    let b = Builder::extending(graph);
    b.set_origin(Origin::named("the loss", Phase::Forward));
    let mut slots = Slots { b: &b, feeds, state };
    let [sum, count, mean] = [judged.sum, judged.count, judged.mean].map(|id| b.val(id));
    let outputs = ids(&[finite(mean, "it"), count]);
    let (trained, mut gradients) = differentiate(&slots, updating, mean)?;
    entries.push(Entry { outputs: ids(&gradients), ..judged.with_labels.clone() });
    if updating.accumulates {
        gradients = differentiate(&slots, updating, sum)?.1;
    }
    let step = Entry { outputs, updates: judged.variables, ..judged.with_labels };
    entries.extend(slots.updating_entries(
        updating,
        &trained,
        (gradients, count),
        step,
        Peers::Whole,
    ));
    Ok(TrainingStep { program: slots.finish(entries)?, trained, class_count: judged.class_count })
}
