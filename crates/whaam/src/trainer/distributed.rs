//! Connects a trainer to the other processes of a distributed job.
//!
//! The work is done by the crate `whaam-distributed`. This file holds the public choice of mode, and
//! [`Ranks`], through which a trainer treats one process and many alike.

use std::str::FromStr;
use std::sync::Arc;

use whaam_compile::FrozenPrefix;
use whaam_data::Column;
use whaam_distributed::launch::Binding;
#[cfg(feature = "mpi")]
use whaam_distributed::mpi::join as join_job;
use whaam_distributed::{
    BatchNeeds, CollectiveSite, DistributedEngine, Fact, Job, Mode, RankContext, adapt_to_shares,
};
use whaam_ir::{Program, bail};
use whaam_runtime::Engine;
use whaam_train::{StepSettings, TrainingStep, training_step};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::trainer::fit::features::add_frozen_prefix;
use crate::{Error, Loss, Model, Optimizer, Options, Result};

/// How the processes that an MPI launcher started share the work of a [`Trainer`](crate::Trainer).
///
/// Each makes the same calls with the same, whole batches, and gets the same results. Rank 0 alone
/// writes files. An error that only some ranks have prints its message and ends the job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Distributed {
    /// Each rank has the whole model, and takes its share of a batch's first axis.
    #[default]
    Data,
    /// Like [`Self::Data`], but each keeps the optimiser's state for only its share of each weight.
    Sharded,
    /// Each rank has some layers, and batches pass through them in parts.
    Pipeline,
}

impl FromStr for Distributed {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "data" => Ok(Self::Data),
            "sharded" => Ok(Self::Sharded),
            "pipeline" => Ok(Self::Pipeline),
            _ => bail!(
                Options,
                "there is no distributed mode '{name}'; expected data, sharded or pipeline"
            ),
        }
    }
}

#[cfg(not(feature = "mpi"))]
fn join_job() -> Result<Job> {
    bail!(Unsupported, "distributed training needs the feature `mpi` of the crate whaam")
}

/// The processes that train together, as one of them sees it.
#[derive(Clone)]
pub(crate) enum Ranks {
    /// This process trains by itself.
    One,
    Many {
        context: Arc<RankContext>,
        mode: Mode,
    },
}

/// A training step that is ready to run.
pub(crate) struct CompiledStep {
    pub engine: Box<dyn Engine>,
    /// The slots of the trainable weights that a gradient reaches.
    pub trained: Vec<usize>,
    /// How many values a label can take, if the loss is one for a fixed number of classes.
    pub class_count: Option<usize>,
    pub frozen_prefix: Option<FrozenPrefix>,
    /// What this rank reads of a batch, if there are several.
    pub needs: Option<BatchNeeds>,
    /// How many threads it computes with, or `None` for one on each core.
    pub threads: Option<usize>,
}

impl Ranks {
    /// Joins the job, if `options` ask for one. Fails on all ranks unless all have the same model,
    /// options, loss and optimisers.
    pub fn join(
        model: &Model,
        options: &Options,
        loss: &Loss,
        optimizer: &Optimizer,
    ) -> Result<Self> {
        let groups = optimizer.resolved()?;
        let mode = match options.distributed {
            None => return Ok(Self::One),
            Some(Distributed::Data) => Mode::Data,
            Some(Distributed::Sharded) => Mode::Sharded,
            Some(Distributed::Pipeline) => Mode::Pipeline,
        };
        let job = join_job()?;
        if job.size() == 1 {
            return Ok(Self::One);
        }

        let fixed_inputs: Vec<_> =
            options.fixed.iter().map(|input| input.tensor.digest()).collect();
        let mut facts = vec![
            Fact::of_hashes("model", &model_hashes(model)),
            Fact::of_hashes("fixed inputs", &fixed_inputs),
            Fact::shown("version", env!("CARGO_PKG_VERSION")),
        ];
        facts.extend(options.shared_by_ranks());
        facts.push(Fact::shown("loss", format!("{:?}", loss.0)));
        facts.push(Fact::hidden("optimiser", format!("{groups:?}")));
        job.agree("making a trainer", &facts)?;

        let devices_are_connected = options.target().join(job);
        let site =
            if devices_are_connected { CollectiveSite::Device } else { CollectiveSite::Host };
        Ok(Self::Many { context: RankContext::new(job, site), mode })
    }

    fn job(&self) -> Option<Job> {
        match self {
            Self::One => None,
            Self::Many { context, .. } => Some(context.job),
        }
    }

    /// Whether there are several, so that a model sees only a share of each batch.
    pub fn are_many(&self) -> bool {
        self.job().is_some()
    }

    /// This process's position, from 0.
    pub fn rank(&self) -> usize {
        self.job().map_or(0, |job| job.rank())
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.job().map_or(1, |job| job.size())
    }

    /// The cores that the launcher has confined this process to, if it has. All must ask at the same time.
    pub fn binding(&self) -> Option<Binding> {
        Binding::find(self.job())
    }

    /// Whether `condition` is true on any rank. All must ask at the same time.
    pub fn any(&self, condition: bool) -> bool {
        match self.job() {
            Some(job) => job.gather_numbers(condition.into()).contains(&1),
            None => condition,
        }
    }

    /// A freshly imported `model`, made fit to see only a share of each batch if it will.
    pub fn adapt(&self, model: Program) -> Result<Program> {
        match self {
            Self::One => Ok(model),
            Self::Many { context, .. } => adapt_to_shares(model, context),
        }
    }

    /// What the user should know before these ranks train `model`.
    pub fn warning(&self, model: &Program) -> Option<String> {
        match self {
            Self::One => None,
            Self::Many { mode, .. } => mode.warning(model).map(String::from),
        }
    }

    /// Builds and compiles the step that trains `model`. Its engine looks like that of one process.
    pub fn compile_step(
        &self,
        model: Program,
        settings: &StepSettings,
        options: &Options,
    ) -> Result<CompiledStep> {
        let Self::Many { context, mode } = self else {
            let TrainingStep { mut program, trained, class_count } =
                training_step(model, settings)?;
            let frozen_prefix = add_frozen_prefix(&mut program, settings, options)?;
            let engine = options.compile(program)?;
            return Ok(CompiledStep {
                engine,
                trained,
                class_count,
                frozen_prefix,
                needs: None,
                threads: options.threads,
            });
        };

        let step = training_step(model.clone(), settings)?;
        let trained = step.trained.clone();
        let class_count = step.class_count;
        // This is a collective, so a rank that has been told its threads must call it too.
        let fair_threads = context.job.threads_per_rank();
        let threads = options.threads.unwrap_or(fair_threads);
        let compile = |program| options.clone().threads(threads).compile(program);
        let saves_memory = options.recompute || options.memory_limit.is_some();
        let engine =
            DistributedEngine::new(context, *mode, model, settings, step, saves_memory, &compile)?;
        Ok(CompiledStep {
            needs: Some(engine.needs.clone()),
            engine: Box::new(engine),
            trained,
            class_count,
            frozen_prefix: None,
            threads: Some(threads),
        })
    }

    /// The `outcome` of what each rank has been `doing` on its own share, unless that has failed on any.
    pub fn all_or_none<T>(&self, doing: &str, outcome: Result<T>) -> Result<T> {
        match self.job() {
            Some(job) => job.all_or_none(doing, outcome),
            None => outcome,
        }
    }

    /// The texts for all `rows`, of which each rank has to `write` only its share.
    #[cfg(feature = "text")]
    pub fn write_in_shares(
        &self,
        rows: &[usize],
        write: &dyn Fn(&[usize]) -> Result<Vec<String>>,
    ) -> Result<Vec<String>> {
        let Some(job) = self.job() else { return write(rows) };
        let start_of = |rank: usize| rows.len() * rank / job.size();
        let share = &rows[start_of(job.rank())..start_of(job.rank() + 1)];
        let written = if share.is_empty() { Ok(Vec::new()) } else { write(share) };
        let written = job.all_or_none("writing texts", written)?;

        let mut texts = Vec::new();
        for message in job.gather(crate::model::metadata::to_json(&written).as_bytes()) {
            let of_rank: Vec<String> = serde_json::from_slice(&message)
                .map_err(|why| whaam_ir::error!(Internal, "a rank has sent no texts: {why}"))?;
            texts.extend(of_rank);
        }
        Ok(texts)
    }

    /// Fails on all ranks unless all are `doing` the same, with the same `facts`.
    pub fn agree(&self, doing: &str, facts: &[Fact]) -> Result<()> {
        match self.job() {
            Some(job) => job.agree(doing, facts),
            None => Ok(()),
        }
    }

    /// Lets rank 0 `write` a file. Reading state may need all ranks, so the others meanwhile `help`
    /// by reading the same slots in the same order. When this returns, on any rank, the file is whole.
    pub fn write_once(
        &self,
        write: impl FnOnce() -> Result<()>,
        help: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(job) = self.job() else { return write() };
        job.agree("writing a file", &[])?;
        let outcome = if job.rank() == 0 { write() } else { help() };
        if let Err(error) = outcome {
            job.abort(&error);
        }
        job.agree("ending a file", &[])
    }
}

/// How many copies of the model will run side by side, which its own collective ops reach.
pub(super) fn replica_count(options: &Options) -> Result<usize> {
    match options.distributed {
        None | Some(Distributed::Pipeline) => Ok(1),
        Some(Distributed::Data | Distributed::Sharded) => Ok(join_job()?.size()),
    }
}

/// Whether a trainer with these `options` will have several ranks, and so cut its batches.
pub(crate) fn cuts_batches(options: &Options) -> Result<bool> {
    Ok(options.distributed.is_some() && join_job()?.size() > 1)
}

/// Hashes that tell one model from another: of each stored tensor, and of how often each op occurs.
fn model_hashes(model: &Model) -> Vec<u64> {
    let mut hashes: Vec<_> = model.document.stored().map(|(_, tensor)| tensor.digest()).collect();
    for (op, count) in model.document.op_counts() {
        hashes.push(xxh3_64_with_seed(op.as_bytes(), count as u64));
    }
    hashes
}
