//! How a model is compiled and where it runs.

use whaam_compile::{MemoryBudget, Passes};
use whaam_ir::Program;
use whaam_onnx::{Assume, ImportSettings, Imported};
use whaam_runtime::Engine;

use crate::device::Target;
use crate::model::TYPICAL;
use crate::{
    BatchNorm, CustomOp, DType, Device, Distributed, LoRA, Model, Precision, Repair, Result,
    Schedule, Tensor,
};

/// The options of a [`Session`](crate::Session) or a [`Trainer`](crate::Trainer).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) target: Target,
    outputs: Option<Vec<String>>,
    skips_optional_passes: bool,
    passes: Vec<(String, bool)>,
    pub(crate) seed: u64,
    pub(crate) accumulate: Option<usize>,
    pub(crate) clip_norm: Option<f64>,
    pub(crate) schedule: Option<Schedule>,
    pub(crate) train: Option<Vec<String>>,
    pub(crate) freeze: Vec<String>,
    pub(crate) lora: Option<LoRA>,
    pub(crate) repair: Repair,
    pub(crate) batch_norm: BatchNorm,
    pub(crate) fixed: Vec<(String, whaam_ir::Tensor)>,
    pub(crate) budget: MemoryBudget,
    pub(crate) distributed: Option<Distributed>,
    ops: Vec<CustomOp>,
}

impl Options {
    /// The defaults: the CPU, all available cores, the model's own outputs and a seed of 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where to run.
    pub fn device(mut self, device: Device) -> Self {
        self.target.device = device;
        self
    }

    /// The type that products compute in.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.target.precision = precision;
        self
    }

    /// How many threads to compute with. Results do not depend on it.
    pub fn threads(mut self, threads: usize) -> Self {
        self.target.threads = Some(threads);
        self
    }

    /// The tensors that `run` returns, which may be any in the model.
    pub fn outputs(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { outputs: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Adds an op of your own.
    pub fn op(mut self, op: CustomOp) -> Self {
        self.ops.push(op);
        self
    }

    /// The seed of random ops, dropout among them, and of the order in which training takes its data.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Makes a trainer update on every `steps`th step, as if from one large batch.
    pub fn accumulate(self, steps: usize) -> Self {
        Self { accumulate: Some(steps), ..self }
    }

    /// Makes a trainer scale all gradients down where their joint norm is above `norm`.
    pub fn clip_norm(self, norm: f64) -> Self {
        Self { clip_norm: Some(norm), ..self }
    }

    /// Makes a trainer scale its learning rate from update to update.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule: Some(schedule), ..self }
    }

    /// Trains only the parameters whose name or origin matches this glob or an earlier one, beside
    /// adapters and a new head. A glob that matches only constants makes those train.
    pub fn train(mut self, pattern: impl Into<String>) -> Self {
        self.train.get_or_insert_default().push(pattern.into());
        self
    }

    /// Keeps the parameters that match this glob from training, whatever else selects them.
    pub fn freeze(mut self, pattern: impl Into<String>) -> Self {
        self.freeze.push(pattern.into());
        self
    }

    /// Trains low-rank adapters in place of the model's own weights.
    pub fn lora(self, lora: LoRA) -> Self {
        Self { lora: Some(lora), ..self }
    }

    /// How much of an exporter's damage a trainer undoes.
    pub fn repair(self, repair: Repair) -> Self {
        Self { repair, ..self }
    }

    /// What BatchNormalization does in a training step.
    pub fn batch_norm(self, batch_norm: BatchNorm) -> Self {
        Self { batch_norm, ..self }
    }

    /// Gives a trainer the value of an input that batches lack. It is repeated along leading axes.
    pub fn fixed(mut self, input: impl Into<String>, value: Tensor) -> Self {
        self.fixed.push((input.into(), value.0));
        self
    }

    /// Makes a trainer keep only each block's input, and compute the rest again for the gradients.
    pub fn recompute(mut self, recompute: bool) -> Self {
        self.budget.recompute = recompute;
        self
    }

    /// Makes a trainer share its work with the other processes that `mpiexec` or `srun` started. It
    /// needs the feature `mpi`.
    pub fn distributed(self, mode: Distributed) -> Self {
        Self { distributed: Some(mode), ..self }
    }

    /// The most bytes that weights, optimiser state and workspace may take together. The compiler
    /// picks the fastest plan that fits, or else fails before it runs and names the smallest limit.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.budget.limit = Some(bytes);
        self
    }

    /// Switches all optional compiler passes on or off.
    pub fn optional_passes(self, enabled: bool) -> Self {
        Self { skips_optional_passes: !enabled, ..self }
    }

    /// Switches one compiler pass on or off. The names may change between releases.
    pub fn pass(mut self, name: impl Into<String>, enabled: bool) -> Self {
        self.passes.push((name.into(), enabled));
        self
    }

    /// What ranks that train together must agree on.
    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        let facts: [(_, &dyn std::fmt::Debug); 14] = [
            ("distributed", &self.distributed),
            ("device", &self.target.device),
            ("precision", &self.target.precision),
            ("outputs", &self.outputs),
            ("passes", &self.passes().ok()),
            ("seed", &self.seed),
            ("accumulate", &self.accumulate),
            ("clip_norm", &self.clip_norm),
            ("schedule", &self.schedule),
            ("train", &self.train),
            ("freeze", &self.freeze),
            ("lora", &self.lora),
            ("repair", &self.repair),
            ("batch_norm", &self.batch_norm),
        ];
        facts.map(|(name, value)| (name, format!("{value:?}"))).into()
    }

    pub(crate) fn output_names(&self, model: &Model) -> Vec<String> {
        self.outputs.clone().unwrap_or_else(|| model.output_names())
    }

    /// What a user should know before running with these options on this machine.
    pub fn warnings(&self) -> Vec<String> {
        Vec::from_iter(self.target.warning())
    }

    pub(crate) fn passes(&self) -> Result<Passes> {
        let mut passes =
            if self.skips_optional_passes { Passes::none() } else { Passes::default() };
        self.passes.iter().try_for_each(|(name, enabled)| passes.set(name, *enabled))?;
        Ok(passes)
    }

    /// The name of the hardware, or why it cannot be used.
    #[doc(hidden)]
    pub fn hardware(&self) -> Result<&'static str> {
        self.target.hardware()
    }

    /// Fails as [`engine`](Self::engine) would for any program.
    pub(crate) fn check(&self) -> Result<()> {
        self.passes().and(self.target.hardware()).map(drop)
    }

    /// The part of `model` that gives `outputs`.
    pub(crate) fn import(
        &self,
        model: &Model,
        outputs: &[String],
        assume: Assume<'_>,
    ) -> Result<Imported> {
        let ops: Vec<_> = self.ops.iter().map(CustomOp::inner).collect();
        model
            .import_with(outputs, &ImportSettings { ops: &ops, seed: self.seed, assume, ..TYPICAL })
    }

    /// Like [`import`](Self::import). A model with half-precision weights trains in f32.
    pub(crate) fn import_to_train(
        &self,
        model: &Model,
        outputs: &[String],
        ranks: usize,
    ) -> Result<Program> {
        let ops: Vec<_> = self.ops.iter().map(CustomOp::inner).collect();
        let widens = model
            .table
            .parameters
            .iter()
            .any(|own| matches!(own.ty.dtype, DType::F16 | DType::BF16));
        Ok(model
            .import_with(
                outputs,
                &ImportSettings {
                    ops: &ops,
                    seed: self.seed,
                    widens,
                    trains: true,
                    ranks,
                    ..TYPICAL
                },
            )?
            .program)
    }

    /// Prepares `program`, and compiles that.
    #[doc(hidden)]
    pub fn engine(&self, program: Program) -> Result<Box<dyn Engine>> {
        self.compile(self.passes()?.prepare(program)?)
    }

    pub(crate) fn compile(&self, program: Program) -> Result<Box<dyn Engine>> {
        self.target.engine(program, self.passes()?, self.budget)
    }
}
