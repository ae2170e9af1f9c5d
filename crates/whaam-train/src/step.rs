//! Joins a model, a loss and an optimiser into one program.

use std::collections::HashMap;

use whaam_ir::{
    Builder, DType, Entry, Op, Origin, Phase, Port, Program, Result, Span, StateSlot, TensorType,
    Unary, Val, ValueId, ensure, error,
};

use crate::loss::divisor;
use crate::update::Update;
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

fn port(name: impl Into<String>, value: Val<'_>) -> Port {
    Port { name: name.into(), ty: value.ty(), value: value.id }
}

/// `x`, or a failure if it is not finite.
pub(crate) fn finite<'b>(x: Val<'b>, what: &str) -> Val<'b> {
    let message = format!(
        "{what} is NaN or infinite, so the weights were left as they were. Try a lower learning \
         rate, and check the data for NaN and for very large values"
    );
    x.builder
        .op(Op::Assert { diverged: true, message }, &[x, x.apply(Unary::Abs).less(f64::INFINITY)])
}

/// The slots of a program's state while it is being built.
struct Slots<'b> {
    b: &'b Builder,
    state: Vec<StateSlot>,
}

type Updates = Vec<(usize, ValueId)>;

impl<'b> Slots<'b> {
    fn read(&self, slot: usize) -> Val<'b> {
        self.b.val(self.state[slot].port.value)
    }

    fn add(&mut self, name: String, ty: TensorType, layout_of: Option<usize>) -> usize {
        self.state.push(StateSlot {
            port: port(name, self.b.input(ty)),
            initial: None,
            layout_of,
            is_frozen: false,
        });
        self.state.len() - 1
    }

    /// Adds zeros that go with a weight.
    fn add_beside(&mut self, weight: usize, role: &str) -> usize {
        let Port { name, ty, .. } = self.state[weight].port.clone();
        self.add(format!("{role}/{name}"), ty, Some(weight))
    }

    /// Adds `gradients` of a sum and its `count` to running totals. Returns the mean gradients, the
    /// updates that keep the totals, and those that clear them.
    fn accumulate(
        &mut self,
        weights: &[usize],
        gradients: &[Val<'b>],
        count: Val<'b>,
    ) -> (Vec<Val<'b>>, [Updates; 2]) {
        let mut slots: Vec<_> =
            weights.iter().map(|&weight| self.add_beside(weight, "accumulator")).collect();
        slots.push(self.add("accumulated_count".into(), count.ty(), None));
        let terms = gradients.iter().chain([&count]);
        let totals: Vec<_> =
            slots.iter().zip(terms).map(|(&slot, &term)| self.read(slot) + term).collect();
        let count = divisor(totals[weights.len()]);
        let means = totals[..weights.len()]
            .iter()
            .map(|&total| total / count.cast(total.dtype()))
            .collect();
        let updates = |next: fn(Val<'b>) -> Val<'b>| {
            slots.iter().zip(&totals).map(|(&slot, &total)| (slot, next(total).id)).collect()
        };
        (means, [updates(|total| total), updates(Val::zeros_like)])
    }

    /// Adds the optimiser's own state, and returns the next value of every slot that it changes.
    fn optimize(
        &mut self,
        updating: &Updating,
        hyperparameters: Val<'b>,
        weights: &[usize],
        gradients: &[Val<'b>],
    ) -> Updates {
        let counter = self.add("step".into(), TensorType::new(DType::I64, []), None);
        let step = self.read(counter) + 1.0;
        let mut scalars =
            (0_usize..).map(|index| hyperparameters.slice(Span::new(0, index, 1)).reshape(&[]));
        let prepare = |group| {
            let own = scalars.by_ref().take(Optimizer::hyperparameters(group, 0.0).count());
            Update::new(group, own.collect(), step.cast(DType::F32))
        };
        let groups: Vec<_> = updating.groups.iter().map(prepare).collect();
        let group_of: HashMap<_, _> = updating.trainable.iter().copied().collect();
        let mut updates = vec![(counter, step.id)];
        for (&weight, &gradient) in weights.iter().zip(gradients) {
            let group = &groups[group_of[&weight]];
            let moments = group.moments().into_iter().map(|moment| self.add_beside(weight, moment));
            let slots: Vec<_> = std::iter::once(weight).chain(moments).collect();
            let current: Vec<_> = slots.iter().map(|&slot| self.read(slot)).collect();
            let next = group.apply(&current, gradient);
            updates.extend(slots.into_iter().zip(next.iter().map(|value| value.id)));
        }
        updates
    }
}

/// Scales all gradients by one factor, as PyTorch's `clip_grad_norm_` does.
fn clip<'b>(b: &'b Builder, gradients: &[Val<'b>], largest: f64) -> Vec<Val<'b>> {
    let squares = gradients.iter().map(|&g| (g * g).sum_to(&[]).cast(DType::F32));
    let norm = squares.fold(b.scalar(DType::F32, 0.0), |sum, term| sum + term).apply(Unary::Sqrt);
    let factor = (largest / (finite(norm, "the norm of the gradients") + 1e-6)).min(1.0);
    gradients.iter().map(|&g| g * factor.cast(g.dtype())).collect()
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
    let Updating { groups, accumulates, clip_norm, .. } = updating;
    groups.iter().try_for_each(Optimizer::validate)?;
    ensure!(clip_norm.is_none_or(|norm| norm > 0.0), Options, "clip_norm must be above 0");
    let Program { graph, mut feeds, mut state, mut entries } = model;
    let trainable: Vec<_> = updating.trainable.iter().map(|own| own.0).collect();
    trainable.iter().for_each(|&slot| state[slot].is_frozen = false);
    let b = Builder::extending(graph);
    let (mut slots, variables) = (Slots { b: &b, state }, std::mem::take(&mut entries[0].updates));
    let judged =
        entries[0].outputs.pop().ok_or_else(|| error!(Internal, "there is nothing to judge"))?;

    // A custom loss may call the model only on inputs of its own.
    let results: Vec<_> = variables.iter().map(|update| update.1).chain([judged]).collect();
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
    let step_outputs = vec![finite(mean, "it").id, count.id];
    b.check()?;

    let weights: Vec<_> = trainable.iter().map(|&slot| slots.read(slot)).collect();
    let differentiate = |value| -> Result<(Vec<usize>, Vec<Val<'_>>)> {
        let gradients = backpropagate(&b, &[(value, b.scalar(mean.dtype(), 1.0))], &weights)?;
        Ok(trainable.iter().zip(gradients).filter_map(|(&slot, g)| Some((slot, g?))).unzip())
    };
    let (trained, mut gradients) = differentiate(mean)?;
    let ids = |values: &[Val<'_>]| values.iter().map(|value| value.id).collect();
    let metrics: Vec<_> =
        [mean, count].into_iter().chain(judgement.guesses.into_iter().flatten()).collect();
    let with_labels = Entry { feeds: (first_feed..feeds.len()).collect(), ..Entry::default() };
    entries[0].evaluates = true;
    entries.push(Entry { outputs: ids(&metrics), evaluates: true, ..with_labels.clone() });
    entries.push(Entry { outputs: ids(&gradients), ..with_labels.clone() });

    b.set_origin(Origin::named("the optimiser", Phase::Update));
    let (mut kept, mut cleared) = (Vec::new(), Vec::new());
    if *accumulates {
        (gradients, [kept, cleared]) =
            slots.accumulate(&trained, &differentiate(judgement.sum)?.1, count);
    }
    let gradients = clip_norm.map_or(gradients.clone(), |largest| clip(&b, &gradients, largest));
    let count = groups.iter().flat_map(|group| group.hyperparameters(0.0)).count();
    let hyperparameters = b.input(TensorType::known(DType::F32, &[count]));
    feeds.push(port(HYPERPARAMETERS, hyperparameters));
    let updates = [
        slots.optimize(updating, hyperparameters, &trained, &gradients),
        cleared,
        variables.clone(),
    ]
    .concat();
    entries.push(Entry {
        feeds: (first_feed..feeds.len()).collect(),
        outputs: step_outputs.clone(),
        updates,
        evaluates: false,
    });
    if *accumulates {
        entries.push(Entry {
            outputs: step_outputs,
            updates: [kept, variables].concat(),
            ..with_labels
        });
    }
    let program = Program { graph: b.finish(&[])?, feeds, state: slots.state, entries };
    Ok(TrainingStep { program, trained, class_count: judgement.class_count })
}
