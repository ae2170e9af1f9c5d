//! The job that times each kernel of a model, on inputs that it makes up.

use whaam_ir::{Bindings, DType, Dim, Program, Tensor, TensorType};
use whaam_train::LossKind;

use crate::data::labels::LABELS;
use crate::session::default_inputs::DefaultInputs;
use crate::tensor::{NamedTensor, as_feed};
use crate::{AdamW, JobOptions, Loss, Model, Plan, Result, Session, Trainer};

/// Each kernel's time is its median over this many runs, after one to warm up.
const RUNS: usize = 5;
const DEFAULT_LENGTH: usize = 128;
const DEFAULT_TRAINING_BATCH: usize = 32;

/// Describes inference, or with [`JobOptions::training`] a training step, with each kernel's time, as
/// `whaam profile` does. The batch size is 1 by default, or 32 for training.
#[doc(hidden)]
pub fn profile(model: Model, options: &JobOptions) -> Result<Plan> {
    options.check()?;
    let outputs = match &options.output {
        Some(name) => vec![name.clone()],
        None if options.training => vec![model.default_output()?.name],
        None => model.output_names(),
    };
    let program = model.import(&outputs)?;
    let defaults = DefaultInputs::new(&program.feeds, &options.options.fixed)?;
    let mut lengths = open_lengths(&program, options);

    let mut inputs = Vec::new();
    for port in program.feeds.iter().filter(|port| !defaults.provides(&port.name)) {
        inputs.push(NamedTensor::new(&port.name, made_up(&port.ty, &mut lengths)?));
    }
    let mut loss = None;
    if options.training {
        let objective = Objective::for_output(program.graph.ty(program.entries[0].outputs[0]));
        inputs.push(NamedTensor::new(LABELS, made_up(&objective.labels, &mut lengths)?));
        loss = Some(Loss::new(&outputs[0], objective.loss));
    }
    let described: Vec<_> =
        inputs.iter().map(|input| format!("{} {}", input.name, input.tensor.ty())).collect();
    options.listener.note(format_args!("Profiling on made-up {}", described.join(", ")));

    let inputs = defaults.complete(inputs)?;
    let feed = as_feed(&inputs);
    let engine_options = options.options_with_lora().outputs(&outputs);
    if let Some(loss) = loss {
        // At a rate of 0 the weights stay as they are, so that every run does the same work.
        let mut trainer =
            Trainer::with_options(&model, loss, AdamW::new().lr(0.0), &engine_options)?;
        return median_profile(&mut || trainer.profile(&feed));
    }
    let session = Session::from_model(model, &engine_options)?;
    median_profile(&mut || session.profile(&feed))
}

/// A loss that costs about what a real one would, with the type of its labels.
struct Objective {
    loss: LossKind,
    labels: TensorType,
}

impl Objective {
    fn for_output(output: &TensorType) -> Self {
        let mut labels = output.clone();
        let has_classes = output.rank() > 1 && output.shape.last() != Some(&Dim::ONE);
        if !has_classes {
            return Self { loss: LossKind::Mse, labels };
        }
        labels.shape.pop();
        labels.dtype = DType::I64;
        Self { loss: LossKind::CROSS_ENTROPY, labels }
    }
}

/// Gives the inputs' first axes the batch size, where those are open, and all other open axes the length.
fn open_lengths(program: &Program, options: &JobOptions) -> Bindings {
    let default_batch = if options.training { DEFAULT_TRAINING_BATCH } else { 1 };
    let batch_size = options.batch_size.unwrap_or(default_batch);
    let mut lengths = Bindings::assuming(options.length.unwrap_or(DEFAULT_LENGTH) as i64);
    for port in &program.feeds {
        if let Some(&batch_axis) = port.ty.shape.first()
            && batch_axis.is_symbol()
        {
            lengths.bind(batch_axis, batch_size as i64);
        }
    }
    lengths
}

/// Floats are noise. Integers are 1, which is a valid id, class and mask alike.
fn made_up(ty: &TensorType, lengths: &mut Bindings) -> Result<Tensor> {
    let dims = ty.shape.iter().map(|&dim| lengths.eval(dim)).collect::<Result<Vec<_>>>()?;
    // Allocating first turns an absurd size into an error.
    let zeros = Tensor::zeros(ty.dtype, &ty.with_shape(dims).sizes()?)?;
    let mut rng = fastrand::Rng::with_seed(0);
    let values = (0..zeros.count()).map(|_| if ty.dtype.is_float() { rng.f64() } else { 1.0 });
    Tensor::from_floats(ty.dtype, zeros.shape(), values)
}

fn median_profile(profile_once: &mut dyn FnMut() -> Result<Plan>) -> Result<Plan> {
    let mut plan = profile_once()?;
    let runs = (0..RUNS).map(|_| profile_once()).collect::<Result<Vec<_>>>()?;
    for (position, kernel) in plan.kernels.iter_mut().enumerate() {
        let mut measured: Vec<_> = runs.iter().map(|run| &run.kernels[position]).collect();
        measured.sort_by_key(|kernel| kernel.time);
        let median = measured[RUNS / 2];
        kernel.time = median.time;
        kernel.balance = median.balance;
    }
    Ok(plan)
}
