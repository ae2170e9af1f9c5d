//! Joins a model, a loss and an optimiser into one program.

use whaam_ir::{
    Builder, DType, Entry, Op, Origin, Phase, Port, Program, Result, StateSlot, TensorType, Unary,
    Val, ensure,
};

use crate::{Loss, Optimizer, backpropagate};

/// The entries of a training program, in order. Each takes the model's inputs first.
#[derive(Clone, Copy, Debug)]
pub enum EntryPoint {
    /// Gives the model's outputs.
    Run,
    /// Also takes the labels. Gives the mean loss and its count, then for classes the number of
    /// right predictions and the number of all.
    Evaluate,
    /// Also takes the labels. Gives the gradient of each trained weight.
    Gradients,
    /// Also takes the labels and the hyperparameters. Updates the state, and gives the mean loss
    /// and its count.
    Step,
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

const DIVERGED: &str = "it is NaN or infinite, so the weights were left as they were. Try a lower \
    learning rate, and check the data for NaN and for very large values";

fn port(name: impl Into<String>, value: Val<'_>) -> Port {
    Port { name: name.into(), ty: value.ty(), value: value.id }
}

/// Builds the step that trains the `trainable` state slots of `model`. The one entry of `model`
/// gives its outputs and, last, the tensor that `loss` judges.
pub fn training_step(
    model: Program,
    trainable: &[usize],
    loss: &Loss,
    optimizer: &Optimizer,
) -> Result<TrainingStep> {
    optimizer.validate()?;
    let Program { graph, mut feeds, mut state, mut entries } = model;
    let b = Builder::extending(graph);
    let judged = entries[0].outputs.pop().map(|id| b.val(id));
    let judged = judged.ok_or_else(|| whaam_ir::error!(Internal, "there is nothing to judge"))?;

    b.set_origin(Origin::named("the loss", Phase::Forward));
    let judgement = loss.kind.judge(judged);
    let judgement =
        judgement.map_err(|error| error.within(format!("the loss on '{}'", loss.output)))?;
    if let Some(labels) = judgement.labels {
        let taken = feeds.iter().any(|feed| feed.name == loss.labels);
        ensure!(
            !taken,
            Options,
            "the model has an input '{}'; give the labels another name",
            loss.labels
        );
        feeds.push(port(&loss.labels, labels));
    }
    let with_labels: Vec<usize> = (0..feeds.len()).collect();
    // A batch in which every label is ignored has a loss of zero.
    let mean = judgement.sum / judgement.count.greater(0.0).select(judgement.count, 1.0);
    let is_finite = mean.apply(Unary::Abs).less(f64::INFINITY);
    let checked = b.op(Op::Assert { diverged: true, message: DIVERGED.into() }, &[mean, is_finite]);
    b.check()?;

    let weights: Vec<_> = trainable.iter().map(|&slot| b.val(state[slot].port.value)).collect();
    let gradients = backpropagate(&b, &[(mean, b.scalar(mean.dtype(), 1.0))], &weights)?;
    let reached = trainable.iter().zip(gradients).filter_map(|(&slot, g)| Some((slot, g?)));
    let (trained, gradients): (Vec<usize>, Vec<Val<'_>>) = reached.unzip();

    b.set_origin(Origin::named("the optimiser", Phase::Update));
    let hyperparameters = optimizer.hyperparameters().len();
    let packed = b.input(TensorType::known(DType::F32, &[hyperparameters]));
    feeds.push(port(HYPERPARAMETERS, packed));
    let updates = optimize(optimizer, packed, &mut state, &trained, &gradients);

    let ids = |values: &[Val<'_>]| values.iter().map(|value| value.id).collect();
    let judging = |outputs| Entry { feeds: with_labels.clone(), outputs, updates: Vec::new() };
    let metrics = [mean, judgement.count].into_iter().chain(judgement.hits.into_iter().flatten());
    entries.push(judging(ids(&metrics.collect::<Vec<_>>())));
    entries.push(judging(ids(&gradients)));
    let outputs = ids(&[checked, judgement.count]);
    entries.push(Entry { feeds: (0..feeds.len()).collect(), outputs, updates });
    Ok(TrainingStep {
        program: Program { graph: b.finish(&[])?, feeds, state, entries },
        trained,
        class_count: judgement.class_count,
    })
}

/// Adds the optimiser's own state, and returns the next value of every slot that changes.
fn optimize<'b>(
    optimizer: &Optimizer,
    hyperparameters: Val<'b>,
    state: &mut Vec<StateSlot>,
    trained: &[usize],
    gradients: &[Val<'b>],
) -> Vec<(usize, whaam_ir::ValueId)> {
    let b = hyperparameters.builder;
    let add_slot = |state: &mut Vec<StateSlot>, name: String, ty, layout_of| {
        state.push(StateSlot { port: port(name, b.input(ty)), initial: None, layout_of });
        state.len() - 1
    };
    let counter = add_slot(state, "step".into(), TensorType::new(DType::I64, []), None);
    let step = b.val(state[counter].port.value) + 1.0;
    let unpack = |index| hyperparameters.slice(whaam_ir::Span::new(0, index, 1)).reshape(&[]);
    let scalars: Vec<_> = (0..optimizer.hyperparameters().len()).map(unpack).collect();
    let coefficients = optimizer.coefficients(&scalars, step.cast(DType::F32));

    let mut updates = vec![(counter, step.id)];
    for (&weight, &gradient) in trained.iter().zip(gradients) {
        let Port { name, ty, .. } = state[weight].port.clone();
        let mut slots = vec![weight];
        for moment in optimizer.moments() {
            slots.push(add_slot(state, format!("{moment}/{name}"), ty.clone(), Some(weight)));
        }
        let current: Vec<_> = slots.iter().map(|&slot| b.val(state[slot].port.value)).collect();
        let next = optimizer.update(&current, gradient, &coefficients);
        updates.extend(slots.into_iter().zip(next.iter().map(|value| value.id)));
    }
    updates
}
