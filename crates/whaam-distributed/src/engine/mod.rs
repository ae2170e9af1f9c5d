//! Presents all ranks together as the [`Engine`] of a single process.
//!
//! Its entries and its slots of state are those of the training step that one process would run.
//! Behind that, each rank has a program of its own, and a slot may be split among the ranks or be
//! held by only some. Nearly every call is a collective: all ranks must make it, in the same order.

mod batch;
mod messages;
mod needs;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use whaam_compile::{MemoryBudget, PlanInfo};
use whaam_ir::{
    ErrorKind, Graph, Op, Port, Program, Result, StateSlot, Tensor, TensorView, ensure, error,
};
use whaam_runtime::{Engine, LruCache, MemoryNeed};
use whaam_train::{EntryPoint, HYPERPARAMETERS, StepSettings, TrainingStep};
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use batch::{Batch, loss_metrics, merge_metrics};
pub(crate) use messages::{broadcast, byte_ranges, decode, encode, encode_views, receive, send};
pub use needs::{BatchNeeds, FINGERPRINTS, has_open_rows};

use crate::collectives::Reduction;
use crate::context::{Purpose, lock};
use crate::pipeline::{self, Balance, StageLayout, StageRunner};
use crate::share::{LossScaling, Share, compares_examples, shard};
use crate::{Fact, Job, RankContext, data_parallel, statistics};

/// How the ranks share the work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Each rank has the whole model, and takes its share of each batch.
    Data,
    /// Like [`Self::Data`], but each keeps the optimiser's state for only its shard of each weight.
    Sharded,
    /// Each rank has some layers, and batches pass through them in parts.
    Pipeline,
}

impl Mode {
    /// What the user should know before training `model` in this mode.
    pub fn warning(self, model: &Program) -> Option<&'static str> {
        match self {
            Self::Pipeline if statistics::has_sums(&model.graph) => Some(
                "BatchNorm in training mode needs the whole batch at once, so the pipeline's stages \
                 take turns, and gain no speed. Freeze it, or use another distributed mode",
            ),
            Self::Data | Self::Sharded if statistics::has_nested_sums(&model.graph) => Some(
                "a BatchNorm inside a branch or a loop sees only a part of each batch, so results \
                 depend on the number of ranks",
            ),
            _ => None,
        }
    }
}

/// One rank's part of a training step, before it is compiled.
pub(crate) struct RankProgram {
    /// Its state starts with the model's slots.
    pub program: Program,
    pub scaling: LossScaling,
    /// In a pipeline, how this stage is connected to the others.
    pub stage: Option<StageLayout>,
}

/// One rank's part of a training step, ready to run.
pub(crate) struct Rank {
    pub engine: Box<dyn Engine>,
    pub context: Arc<RankContext>,
    pub scaling: LossScaling,
    /// The slots that the model itself updates, such as BatchNorm's running statistics.
    pub model_updated_slots: Vec<usize>,
}

/// Where one slot of a single process's state is among the ranks.
#[derive(Clone, Copy)]
enum Location {
    /// Every rank has all of it, in this slot of its program.
    Everywhere(usize),
    /// Every rank has a flat shard of it, in this slot of its program.
    Sharded(usize),
    /// Only some stages of a pipeline have it.
    OnStages {
        first_rank: usize,
        /// The slot of this rank's program, if it is among them.
        local: Option<usize>,
    },
}

/// All ranks of a job, as one engine.
pub struct DistributedEngine {
    /// The step as one process would run it, without its graph or its weights.
    whole: Program,
    /// Those of its inputs that may be cut into shares.
    divisible_inputs: Vec<Port>,
    /// What this rank reads of a batch.
    pub needs: BatchNeeds,
    /// Whether a rank can run the model without the others.
    can_run_alone: bool,
    /// The location of each of that program's slots.
    locations: Vec<Location>,
    rank: Rank,
    stage: Option<StageLayout>,
    /// Held during each collective call, so that those of several threads do not interleave.
    call_lock: Mutex<()>,
    /// The lowest of the ranks' memory limits, if they compare their needs before a call. The stages
    /// of a pipeline cannot, since only a run tells the shapes that pass between them.
    memory_limit: Option<usize>,
    /// The calls that are known to stay under every rank's limit.
    fitting_calls: LruCache<CallShapes, 64>,
}

/// What decides the memory that a call takes.
#[derive(Clone, PartialEq)]
struct CallShapes {
    entry: EntryPoint,
    shapes: BTreeMap<String, Vec<usize>>,
}

/// The entries in the order of their numbers.
const ENTRIES: [EntryPoint; 5] = [
    EntryPoint::Run,
    EntryPoint::Evaluate,
    EntryPoint::Gradients,
    EntryPoint::Step,
    EntryPoint::Accumulate,
];

/// What a rank that calls `entry` is said to be doing, if another does something else.
fn activity(entry: EntryPoint) -> &'static str {
    match entry {
        EntryPoint::Run => "running the model",
        EntryPoint::Evaluate => "evaluating",
        EntryPoint::Gradients => "computing gradients",
        EntryPoint::Step => "taking a step",
        EntryPoint::Accumulate => "accumulating",
    }
}

impl DistributedEngine {
    /// Builds this rank's part of `step`, which is [`whaam_train::training_step`] of `model` and
    /// `settings`, and has `compile` compile it. `saves_memory` says whether the user of this rank has
    /// asked for that.
    pub fn new(
        context: &Arc<RankContext>,
        mode: Mode,
        model: Program,
        settings: &StepSettings,
        step: TrainingStep,
        saves_memory: bool,
        compile: &dyn Fn(Program) -> Result<Box<dyn Engine>>,
    ) -> Result<Self> {
        // A stage must not keep the weights of the others alive.
        let TrainingStep { program: mut whole, trained, .. } = step;
        whole.graph = Graph::default();
        for slot in &mut whole.state {
            slot.initial = None;
        }

        // A loss that sees the whole batch needs all of its targets.
        let divisible_inputs =
            if compares_examples(&settings.loss) { &model.feeds } else { &whole.feeds }.clone();
        // A host op may be a collective, unless it has nothing to send.
        let mut nodes = model.graph.nodes().iter();
        let may_send = nodes.any(|node| matches!(node.op, Op::Host(_)) && !node.inputs.is_empty());
        let model_slot_count = model.state.len();
        let model_updated_slots =
            model.entries[0].updates.iter().map(|update| update.slot).collect();
        let local = match mode {
            Mode::Data => data_parallel::build(model, settings, context, Reduction::AllReduce)?,
            Mode::Sharded => {
                data_parallel::build(model, settings, context, Reduction::ReduceScatter)?
            }
            Mode::Pipeline => {
                // All ranks must cut the model at the same places.
                let any_saves = context.job.gather_numbers(saves_memory.into()).contains(&1);
                let balance = if any_saves { Balance::TimeAndMemory } else { Balance::Time };
                pipeline::build(model, settings, context, trained, balance)?
            }
        };
        let locations = locate_slots(&whole.state, model_slot_count, &local, mode, context.job);
        let needs = match mode {
            Mode::Data | Mode::Sharded => BatchNeeds::of_share(&divisible_inputs, context.job),
            Mode::Pipeline => BatchNeeds::of_stage(&local.program),
        };

        let rank = Rank {
            engine: compile(local.program)?,
            context: Arc::clone(context),
            scaling: local.scaling,
            model_updated_slots,
        };
        let limits = context.job.gather_numbers(rank.engine.memory_limit().unwrap_or(usize::MAX));
        let lowest_limit = limits.into_iter().filter(|&limit| limit < usize::MAX).min();
        Ok(Self {
            whole,
            divisible_inputs,
            needs,
            can_run_alone: mode != Mode::Pipeline && !may_send,
            locations,
            rank,
            stage: local.stage,
            call_lock: Mutex::default(),
            memory_limit: if mode == Mode::Pipeline { None } else { lowest_limit },
            fitting_calls: LruCache::default(),
        })
    }

    /// Fails on all ranks together if a call would be over the limit of any. A rank that found that
    /// out in the middle of the call could only end the job.
    fn check_fits(&self, entry: EntryPoint, feed: &[(&str, TensorView<'_>)]) -> Result<()> {
        let Some(lowest_limit) = self.memory_limit else { return Ok(()) };
        let shapes = feed.iter().map(|(name, value)| (name.to_string(), value.shape().to_vec()));
        let call = CallShapes { entry, shapes: shapes.collect() };
        let check = || {
            let excesses = self.collectively(activity(entry), batch_fact(feed), || {
                let mut excess = 0;
                if let Some(limit) = self.rank.engine.memory_limit() {
                    let mut need = MemoryNeed { bytes: limit, depends_on_data: false };
                    let batch = Batch::new(&self.divisible_inputs, feed)?;
                    data_parallel::raise_need(&self.rank, entry, &batch, &mut need)?;
                    excess = need.bytes - limit;
                }
                Ok(self.job().gather_numbers(excess))
            })?;
            if excesses.iter().all(|&excess| excess == 0) {
                return Ok(call.clone());
            }
            let mut need = MemoryNeed { bytes: lowest_limit, depends_on_data: false };
            self.raise_need(entry as usize, feed, &mut need)?;
            Err(MemoryBudget::refusal(lowest_limit, need.bytes))
        };
        self.fitting_calls.get_or_insert_with(|known| *known == call, check)?;
        Ok(())
    }

    fn job(&self) -> Job {
        self.rank.context.job
    }

    /// Makes a `call` that involves all ranks, once they agree that they are `doing` it on `fact`.
    fn collectively<R>(
        &self,
        doing: &str,
        fact: Fact,
        call: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let _guard = lock(&self.call_lock);
        self.job().agree(doing, &[fact])?;
        call().inspect_err(|error| match error.kind() {
            // Divergence is found in a sum over all ranks, so all stop at the same point.
            ErrorKind::Diverged => self.rank.context.discard_pending_sums(),
            // Any other error may be this rank's alone, and would leave the others waiting.
            ErrorKind::Memory => self.job().abort(&error!(
                Memory,
                "{error}. That is for this call on this rank, and others may need more"
            )),
            _ => self.job().abort(error),
        })
    }

    fn stage_runner<'a>(&'a self, batch: &'a Batch<'a>) -> Option<StageRunner<'a>> {
        let layout = self.stage.as_ref()?;
        Some(StageRunner { rank: &self.rank, layout, step_inputs: &self.whole.feeds, batch })
    }
}

/// Finds each slot of `whole`, the state of a single process, among the ranks.
fn locate_slots(
    whole: &[StateSlot],
    model_slot_count: usize,
    local: &RankProgram,
    mode: Mode,
    job: Job,
) -> Vec<Location> {
    // The model's slots have the same positions in both programs. The optimiser's share only names.
    let mut optimizer_slots = HashMap::new();
    for (position, slot) in local.program.state.iter().enumerate().skip(model_slot_count) {
        optimizer_slots.insert(&slot.port.name, position);
    }
    let holders = local.stage.as_ref().map_or(&[][..], |stage| &stage.holders);

    let mut locations = Vec::new();
    for (position, slot) in whole.iter().enumerate() {
        let is_of_model = position < model_slot_count;
        let local_slot = || if is_of_model { position } else { optimizer_slots[&slot.port.name] };

        // A moment or an accumulator is wherever its weight is.
        let weight = slot.layout_of.unwrap_or(position);
        locations.push(match holders.get(weight) {
            Some(ranks) if ranks.len() < job.size() => Location::OnStages {
                first_rank: ranks[0],
                local: ranks.contains(&job.rank()).then(local_slot),
            },
            _ if mode == Mode::Sharded && !is_of_model && slot.layout_of.is_some() => {
                Location::Sharded(local_slot())
            }
            _ => Location::Everywhere(local_slot()),
        });
    }
    locations
}

/// That all ranks have been given the same `feed`, in any order.
fn batch_fact(feed: &[(&str, TensorView<'_>)]) -> Fact {
    let is_partial = feed.iter().any(|(name, _)| *name == FINGERPRINTS);
    let mut hashes = Vec::new();
    for (name, value) in feed {
        if !is_partial || [FINGERPRINTS, HYPERPARAMETERS].contains(name) {
            hashes.push(xxh3_64(value.bytes()));
        }
    }
    hashes.sort_unstable();
    Fact::of_hashes("the batch, which each must be given whole, or the learning rate", &hashes)
}

/// The flat shard of `tensor` that belongs to this rank.
fn local_shard(tensor: &Tensor, job: Job) -> Result<Tensor> {
    let elements = shard(tensor.count(), job.rank(), job.size());
    let size = tensor.dtype().size();
    let bytes = &tensor.bytes()[elements.start * size..elements.end * size];
    Tensor::from_bytes(tensor.dtype(), &[elements.len()], bytes)
}

impl Engine for DistributedEngine {
    fn program(&self) -> &Program {
        &self.whole
    }

    fn run(
        &self,
        entry: usize,
        feed: &[(&str, TensorView<'_>)],
        profile: Option<&mut PlanInfo>,
    ) -> Result<Vec<Tensor>> {
        let entry = ENTRIES[entry];
        self.check_fits(entry, feed)?;
        self.collectively(activity(entry), batch_fact(feed), || {
            let batch = Batch::new(&self.divisible_inputs, feed)?;
            match self.stage_runner(&batch) {
                Some(stage) => stage.run(entry),
                None => data_parallel::run(&self.rank, entry, &batch, profile),
            }
        })
    }

    fn can_run_alone(&self) -> bool {
        self.can_run_alone
    }

    fn run_alone(&self, entry: usize, feed: &[(&str, TensorView<'_>)]) -> Result<Vec<Tensor>> {
        let is_local = self.can_run_alone && ENTRIES[entry] == EntryPoint::Run;
        ensure!(is_local, Internal, "this call needs the other ranks");
        let _guard = lock(&self.call_lock);
        self.rank.context.begin_call(&Share::whole(1), Purpose::Run);
        self.rank.engine.run(entry, feed, None)
    }

    fn plan(&self, entry: usize, feed: &[(&str, TensorView<'_>)]) -> Result<PlanInfo> {
        self.collectively("planning", batch_fact(feed), || {
            let batch = Batch::new(&self.divisible_inputs, feed)?;
            match self.stage_runner(&batch) {
                Some(stage) => stage.plan(),
                None => data_parallel::plan(&self.rank, entry, &batch),
            }
        })
    }

    fn memory_limit(&self) -> Option<usize> {
        self.memory_limit
    }

    /// The need is that of the rank which takes most.
    fn raise_need(
        &self,
        entry: usize,
        feed: &[(&str, TensorView<'_>)],
        need: &mut MemoryNeed,
    ) -> Result<()> {
        ensure!(self.stage.is_none(), Internal, "a pipeline cannot tell its need of memory");
        self.collectively("measuring memory", batch_fact(feed), || {
            let batch = Batch::new(&self.divisible_inputs, feed)?;
            data_parallel::raise_need(&self.rank, ENTRIES[entry], &batch, need)?;
            need.bytes = self.job().gather_numbers(need.bytes).into_iter().fold(0, usize::max);
            need.depends_on_data =
                self.job().gather_numbers(need.depends_on_data.into()).contains(&1);
            Ok(())
        })
    }

    fn prepare(&self, _entry: usize) -> Result<()> {
        Ok(())
    }

    fn read_state(&self, slot: usize) -> Result<Tensor> {
        let Port { name, ty, .. } = &self.whole.state[slot].port;
        let engine = &self.rank.engine;
        let fact = Fact::shown("the tensor", name);
        match self.locations[slot] {
            Location::Everywhere(local) => engine.read_state(local),
            Location::Sharded(local) => {
                self.collectively("reading the optimiser's state", fact, || {
                    let shards = self.job().gather(engine.read_state(local)?.bytes());
                    Tensor::from_bytes(ty.dtype, &ty.sizes()?, &shards.concat())
                })
            }
            Location::OnStages { first_rank, local } => {
                self.collectively("reading weights", fact, || {
                    let mut held = Vec::new();
                    if let Some(local) = local {
                        held.push(engine.read_state(local)?);
                    }
                    Ok(broadcast(self.job(), first_rank, held)?.remove(0))
                })
            }
        }
    }

    /// Every rank is given the whole values, and keeps its part. So nothing is sent.
    fn write_state(&self, values: Vec<(usize, Tensor)>) -> Result<()> {
        let mut local_values = Vec::new();
        for (slot, tensor) in values {
            let Port { name, ty, .. } = &self.whole.state[slot].port;
            ensure!(tensor.ty() == *ty, Input, "'{name}': expected {ty}, found {}", tensor.ty());
            match self.locations[slot] {
                Location::Everywhere(local) | Location::OnStages { local: Some(local), .. } => {
                    local_values.push((local, tensor));
                }
                Location::Sharded(local) => {
                    local_values.push((local, local_shard(&tensor, self.job())?));
                }
                Location::OnStages { local: None, .. } => {}
            }
        }
        self.rank.engine.write_state(local_values)
    }
}
