//! Joins a model, a loss and an optimiser into one program.

use whaam_ir::{
    Builder, DType, Entry, Op, Origin, Phase, Port, Program, Result, Span, StateSlot, TensorType,
    Unary, Val, ValueId, ensure, error,
};

use crate::{Loss, Optimizer, backpropagate};

/// The entries of a training program, in order. Each takes the model's inputs first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EntryPoint {
    /// Gives the model's outputs. Here and in the next, dropout is off and running statistics are used.
    Run,
    /// Also takes the labels. Gives the mean loss and its count, then for classes the number of
    /// right predictions and the number of all.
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
#[derive(Clone, Copy, Debug)]
pub struct Updating {
    /// The optimiser.
    pub optimizer: Optimizer,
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
fn finite<'b>(x: Val<'b>, what: &str) -> Val<'b> {
    let message = format!(
        "{what} is NaN or infinite, so the weights were left as they were. Try a lower learning \
         rate, and check the data for NaN and for very large values"
    );
    x.builder
        .op(Op::Assert { diverged: true, message }, &[x, x.apply(Unary::Abs).less(f64::INFINITY)])
}

/// A batch in which every label is ignored divides by 1.
fn divisor(count: Val<'_>) -> Val<'_> {
    count.greater(0.0).select(count, 1.0)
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
        optimizer: &Optimizer,
        hyperparameters: Val<'b>,
        weights: &[usize],
        gradients: &[Val<'b>],
    ) -> Updates {
        let counter = self.add("step".into(), TensorType::new(DType::I64, []), None);
        let step = self.read(counter) + 1.0;
        let unpack = |index| hyperparameters.slice(Span::new(0, index, 1)).reshape(&[]);
        let scalars: Vec<_> = (0..optimizer.hyperparameters().len()).map(unpack).collect();
        let coefficients = optimizer.coefficients(&scalars, step.cast(DType::F32));
        let mut updates = vec![(counter, step.id)];
        for (&weight, &gradient) in weights.iter().zip(gradients) {
            let moments = optimizer.moments().iter().map(|moment| self.add_beside(weight, moment));
            let slots: Vec<_> = std::iter::once(weight).chain(moments).collect();
            let current: Vec<_> = slots.iter().map(|&slot| self.read(slot)).collect();
            let next = optimizer.update(&current, gradient, &coefficients);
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

/// Builds the step that trains the `trainable` state slots of `model`. The one entry of `model`
/// gives its outputs and, last, the tensor that `loss` judges. Its updates happen in each step.
pub fn training_step(
    model: Program,
    trainable: &[usize],
    loss: &Loss,
    updating: &Updating,
) -> Result<TrainingStep> {
    let Updating { optimizer, accumulates, clip_norm } = updating;
    optimizer.validate()?;
    ensure!(clip_norm.is_none_or(|norm| norm > 0.0), Options, "clip_norm must be above 0");
    let Program { graph, mut feeds, mut state, mut entries } = model;
    trainable.iter().for_each(|&slot| state[slot].is_frozen = false);
    let b = Builder::extending(graph);
    let (mut slots, variables) = (Slots { b: &b, state }, std::mem::take(&mut entries[0].updates));
    let judged =
        entries[0].outputs.pop().ok_or_else(|| error!(Internal, "there is nothing to judge"))?;

    b.set_origin(Origin::named("the loss", Phase::Forward));
    let Loss { output, labels: labels_name, kind } = loss;
    let judgement = kind
        .judge(b.val(judged))
        .map_err(|error| error.within(format!("the loss on '{output}'")))?;
    if let Some(labels) = judgement.labels {
        let taken = feeds.iter().any(|feed| feed.name == *labels_name);
        ensure!(
            !taken,
            Options,
            "the model has an input '{labels_name}'; give the labels another name"
        );
        feeds.push(port(labels_name, labels));
    }
    let (mean, count) = (judgement.sum / divisor(judgement.count), judgement.count);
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
        [mean, count].into_iter().chain(judgement.hits.into_iter().flatten()).collect();
    let with_labels = Entry { feeds: (0..feeds.len()).collect(), ..Entry::default() };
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
    let hyperparameters =
        b.input(TensorType::known(DType::F32, &[optimizer.hyperparameters().len()]));
    feeds.push(port(HYPERPARAMETERS, hyperparameters));
    let updates = [
        slots.optimize(optimizer, hyperparameters, &trained, &gradients),
        cleared,
        variables.clone(),
    ]
    .concat();
    entries.push(Entry {
        feeds: (0..feeds.len()).collect(),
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
