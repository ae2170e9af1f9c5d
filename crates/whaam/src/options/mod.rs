//! How a model is compiled and where it runs.
//!
//! A new option is a field and a builder here. The field's name is also its key in JSON, which is
//! how Python's keywords arrive.

pub(crate) mod json;

use std::collections::BTreeMap;
use std::fmt::Debug;

use serde::Deserialize;
use whaam_compile::{BF16_STORAGE, MemoryBudget, Passes, ROUND_ACTIVATIONS};
use whaam_distributed::{Fact, sum_over_shares};
use whaam_ir::Program;
use whaam_ir::ensure;
use whaam_onnx::{Assume, ImportSettings, Imported};
use whaam_runtime::Engine;

use crate::device::Target;
use crate::model::TYPICAL;
use crate::tensor::NamedTensor;
use crate::trainer::distributed::cuts_batches;
use crate::{
    BatchNorm, CustomOp, Device, Distributed, LoRA, Model, Precision, Repair, Result, Schedule,
    Tensor,
};

/// The options of a [`Session`](crate::Session) or a [`Trainer`](crate::Trainer).
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Options {
    #[serde(deserialize_with = "json::by_name")]
    pub(crate) device: Device,
    #[serde(deserialize_with = "json::by_name")]
    pub(crate) precision: Precision,
    pub(crate) threads: Option<usize>,
    pub(crate) outputs: Option<Vec<String>>,
    passes: PassSwitches,
    pub(crate) seed: u64,
    pub(crate) accumulate: Option<usize>,
    pub(crate) clip_norm: Option<f64>,
    /// Globs. Without any, the model's own weights train.
    #[serde(deserialize_with = "json::one_or_many")]
    pub(crate) train: Vec<String>,
    #[serde(deserialize_with = "json::one_or_many")]
    pub(crate) freeze: Vec<String>,
    #[serde(deserialize_with = "json::by_name")]
    pub(crate) repair: Repair,
    #[serde(deserialize_with = "json::by_name")]
    pub(crate) batch_norm: BatchNorm,
    pub(crate) recompute: bool,
    #[serde(deserialize_with = "json::byte_count")]
    pub(crate) memory_limit: Option<usize>,
    #[serde(deserialize_with = "json::some_by_name")]
    pub(crate) distributed: Option<Distributed>,

    // JSON cannot hold the rest.
    #[serde(skip)]
    pub(crate) schedule: Option<Schedule>,
    #[serde(skip)]
    pub(crate) lora: Option<LoRA>,
    #[serde(skip)]
    pub(crate) fixed: Vec<NamedTensor>,
    #[serde(skip)]
    pub(crate) ops: Vec<CustomOp>,
    /// Whether training gives a model with a fixed size of batch an open one. Only jobs set it.
    #[serde(skip)]
    pub(crate) lifts_batch: bool,
}

/// Which of the compiler's optional passes run.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "PassesInJson")]
struct PassSwitches {
    starts_with_none: bool,
    /// Whether each named pass runs, whatever the others do.
    by_name: BTreeMap<String, bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, false, or one of those for each named pass")]
enum PassesInJson {
    All(bool),
    ByName(BTreeMap<String, bool>),
}

impl From<PassesInJson> for PassSwitches {
    fn from(passes: PassesInJson) -> Self {
        match passes {
            PassesInJson::All(enabled) => Self { starts_with_none: !enabled, ..Self::default() },
            PassesInJson::ByName(by_name) => Self { by_name, ..Self::default() },
        }
    }
}

impl Options {
    /// The defaults: the CPU, all available cores, the model's own outputs and a seed of 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a JSON object such as `{"threads": 2, "precision": "bf16"}`, whose keys are the
    /// keywords of the Python classes. Schedules, LoRA, fixed inputs and ops need their builders.
    pub fn from_json(text: &str) -> Result<Self> {
        json::read(json::object(text)?)
    }

    /// Where to run.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The type that matmuls compute in.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// How many threads to compute with. Results do not depend on it.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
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
        self.train.push(pattern.into());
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
        self.fixed.push(NamedTensor::new(input, value.0));
        self
    }

    /// Makes a trainer keep only each block's input, and compute the rest again for the gradients.
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// Makes a trainer share its work with the other processes that `mpiexec` or `srun` started. It
    /// needs the feature `mpi`.
    pub fn distributed(self, mode: Distributed) -> Self {
        Self { distributed: Some(mode), ..self }
    }

    /// The most bytes that weights, optimiser state and workspace may take together. The compiler
    /// picks the fastest plan that fits, or else fails before it runs and names the smallest limit.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// Switches all optional compiler passes on or off.
    pub fn optional_passes(mut self, enabled: bool) -> Self {
        self.passes.starts_with_none = !enabled;
        self
    }

    /// Switches one compiler pass on or off. The names may change between releases.
    pub fn pass(mut self, name: impl Into<String>, enabled: bool) -> Self {
        self.passes.by_name.insert(name.into(), enabled);
        self
    }

    /// What a user should know before running with these options on this machine.
    pub fn warnings(&self) -> Vec<String> {
        self.target().precision_warning().into_iter().collect()
    }
}

/// The steps from a model to an engine, each of which depends on the options.
impl Options {
    pub(crate) fn target(&self) -> Target {
        Target { device: self.device, precision: self.precision, threads: self.threads }
    }

    pub(crate) fn output_names(&self, model: &Model) -> Vec<String> {
        self.outputs.clone().unwrap_or_else(|| model.output_names())
    }

    /// The passes on this machine.
    pub(crate) fn passes(&self) -> Result<Passes> {
        let mut passes = self.requested_passes()?;
        ensure!(
            self.precision == Precision::Bf16 || !passes.enabled(BF16_STORAGE),
            Options,
            "the pass '{BF16_STORAGE}' needs the precision bf16"
        );
        let is_left_to_device =
            !self.passes.starts_with_none && !self.passes.by_name.contains_key(BF16_STORAGE);
        if is_left_to_device && self.target().stores_bf16() {
            passes.set(BF16_STORAGE, true)?;
        }
        Ok(passes)
    }

    fn requested_passes(&self) -> Result<Passes> {
        let mut passes =
            if self.passes.starts_with_none { Passes::none() } else { Passes::default() };
        for (name, &enabled) in &self.passes.by_name {
            passes.set(name, enabled)?;
        }
        Ok(passes)
    }

    /// The options that all ranks must have in common. Threads and memory may differ between machines.
    pub(crate) fn shared_by_ranks(&self) -> Vec<Fact> {
        let fact = |name, value: &dyn Debug| Fact::shown(name, format!("{value:?}"));
        vec![
            fact("distributed", &self.distributed),
            fact("device", &self.device),
            fact("precision", &self.precision),
            fact("outputs", &self.outputs),
            fact("passes", &self.requested_passes().ok()),
            fact("seed", &self.seed),
            fact("accumulate", &self.accumulate),
            fact("clip_norm", &self.clip_norm),
            fact("schedule", &self.schedule),
            fact("train", &self.train),
            fact("freeze", &self.freeze),
            fact("lora", &self.lora),
            fact("repair", &self.repair),
            fact("batch_norm", &self.batch_norm),
        ]
    }

    /// Fails as [`compile`](Self::compile) would for any program.
    pub(crate) fn check(&self) -> Result<()> {
        self.passes()?;
        self.target().hardware()?;
        Ok(())
    }

    /// Imports the part of `model` that gives `outputs`, for inference.
    pub(crate) fn import(
        &self,
        model: &Model,
        outputs: &[String],
        assume: Assume<'_>,
    ) -> Result<Imported> {
        let ops: Vec<_> = self.ops.iter().map(CustomOp::inner).collect();
        let settings = ImportSettings { ops: &ops, seed: self.seed, assume, ..TYPICAL };
        model.import_with(outputs, &settings)
    }

    /// Like [`import`](Self::import), for training on `ranks` replicas.
    pub(crate) fn import_to_train(
        &self,
        model: &Model,
        outputs: &[String],
        ranks: usize,
    ) -> Result<Program> {
        let ops: Vec<_> = self.ops.iter().map(CustomOp::inner).collect();
        // Small updates would vanish in half precision, so such a model trains in f32.
        let mut parameters = model.table.parameters.iter();
        let widens = parameters.any(|parameter| parameter.ty.dtype.is_half());
        let mut settings =
            ImportSettings { ops: &ops, seed: self.seed, widens, trains: true, ranks, ..TYPICAL };
        if cuts_batches(self)? {
            settings.sum_over_shares = Some(sum_over_shares);
        }
        Ok(model.import_with(outputs, &settings)?.program)
    }

    /// Like [`import`](Self::import), for a decoder whose sequences are never padded.
    #[cfg(feature = "text")]
    pub(crate) fn import_to_generate(
        &self,
        mut model: Model,
        outputs: &[String],
    ) -> Result<Program> {
        let ops: Vec<_> = self.ops.iter().map(CustomOp::inner).collect();
        // Half precision is computed in f32, from matrices that stay narrow because they are frozen.
        let parameters = &mut model.table.parameters;
        let widens = parameters.iter().any(|parameter| parameter.ty.dtype.is_half());
        for parameter in parameters.iter_mut().filter(|parameter| parameter.ty.dtype.is_half()) {
            parameter.trainable = false;
        }
        let settings = ImportSettings {
            ops: &ops,
            seed: self.seed,
            widens,
            appends_to_cache: true,
            ..TYPICAL
        };
        Ok(model.import_with(outputs, &settings)?.program)
    }

    /// Those of a trainer's options that also say how to run its model.
    pub(crate) fn for_inference(&self) -> Self {
        Self {
            device: self.device,
            precision: self.precision,
            threads: self.threads,
            passes: self.passes.clone(),
            seed: self.seed,
            ops: self.ops.clone(),
            ..Self::default()
        }
    }

    /// These options with the pass that only generation runs unasked, unless the user has set it.
    pub(crate) fn for_generation(&self) -> Self {
        let mut options = self.clone();
        if !self.passes.starts_with_none {
            options.passes.by_name.entry(ROUND_ACTIVATIONS.into()).or_insert(true);
        }
        options
    }

    /// Compiles a program that has just been imported.
    pub(crate) fn prepare_and_compile(&self, program: Program) -> Result<Box<dyn Engine>> {
        self.compile(self.passes()?.prepare(program)?)
    }

    /// Compiles a program that has been through the passes that come before autodiff.
    pub(crate) fn compile(&self, program: Program) -> Result<Box<dyn Engine>> {
        let budget = MemoryBudget {
            limit: self.memory_limit,
            recompute: self.recompute,
            ..Default::default()
        };
        self.target().engine(program, self.passes()?, budget)
    }
}
