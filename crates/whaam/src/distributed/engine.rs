//! The engine of all ranks together: its calls, and its state as one process would hold it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use whaam_compile::PlanInfo;
use whaam_distributed::Job;
use whaam_ir::{ErrorKind, Graph, Port, Program, Tensor, ensure};
use whaam_runtime::Engine;
use whaam_train::distributed::{Link, replica, shard, stage};
use whaam_train::{EntryPoint, Loss, TrainingStep, Updating};
use xxhash_rust::xxh3::xxh3_64;

use super::messages::{Batch, broadcast};
use super::{Distributed, digest};
use crate::tensor::InnerFeed;
use crate::{Options, Result};

/// Where a slot of the whole step's state is.
#[derive(Clone, Copy, PartialEq)]
enum Home {
    Everywhere,
    /// Each rank has a flat shard.
    Shards,
    /// On this rank, and perhaps on later ones.
    From(usize),
}

pub(crate) struct Ranks {
    /// The step as one process would run it, without its graph.
    pub(super) whole: Program,
    pub(super) local: Box<dyn Engine>,
    pub(super) link: Arc<Link>,
    /// For each slot of the whole, where it is, and which local one is this rank's part of it.
    homes: Vec<(Home, Option<usize>)>,
    pub(super) trained: Vec<usize>,
    /// The slots that the model itself updates.
    pub(super) variables: Vec<usize>,
    pub(super) nature: [bool; 2],
    /// In a pipeline, which results of this stage get a gradient back.
    pub(super) returning: Option<Vec<bool>>,
    /// Calls from several threads take turns.
    turn: Mutex<()>,
}

impl Ranks {
    /// Builds this rank's part of `step`, which trains `model` with these settings.
    pub fn new(
        link: &Arc<Link>,
        options: &Options,
        (model, own_feeds): (Program, usize),
        settings: (&Loss, &Updating),
        step: TrainingStep,
    ) -> Result<Self> {
        let (job, TrainingStep { program: mut whole, trained, .. }) = (link.job, step);
        whole.graph = Graph::default();
        whole.state.iter_mut().for_each(|slot| slot.initial = None);
        let variables = Vec::from_iter(model.entries[0].updates.iter().map(|own| own.slot));
        let (model_slots, is_sharded) =
            (model.state.len(), options.distributed == Some(Distributed::Sharded));
        let (program, nature, holders, returning) =
            if options.distributed == Some(Distributed::Pipeline) {
                let own = stage(model, own_feeds, settings, link, &trained)?;
                (own.program, own.nature, own.holders, Some(own.returning))
            } else {
                let (program, nature) = replica(model, own_feeds, settings, link, is_sharded)?;
                (program, nature, Vec::new(), None)
            };
        let added = program.state.iter().enumerate().skip(model_slots);
        let added: HashMap<_, _> = added.map(|(at, slot)| (&slot.port.name, at)).collect();
        let home = |(at, slot): (usize, &whaam_ir::StateSlot)| {
            let local =
                if at < model_slots { Some(at) } else { added.get(&slot.port.name).copied() };
            match holders.get(slot.layout_of.unwrap_or(at)).filter(|ranks| ranks.len() < job.size())
            {
                Some(ranks) => {
                    (Home::From(ranks[0]), local.filter(|_| ranks.contains(&job.rank())))
                }
                None if is_sharded && at >= model_slots && slot.layout_of.is_some() => {
                    (Home::Shards, local)
                }
                None => (Home::Everywhere, local),
            }
        };
        let homes = whole.state.iter().enumerate().map(home).collect();
        let local = options.for_rank_of(job).compile(program)?;
        Ok(Self {
            whole,
            local,
            link: Arc::clone(link),
            homes,
            trained,
            variables,
            nature,
            returning,
            turn: Mutex::default(),
        })
    }

    pub(super) fn job(&self) -> Job {
        self.link.job
    }

    /// The first rank that holds a weight, and whether this one does.
    pub(super) fn holder(&self, slot: usize) -> (usize, bool) {
        let (home, local) = self.homes[slot];
        (if let Home::From(rank) = home { rank } else { 0 }, local.is_some())
    }

    /// Makes a call that involves all ranks. Only divergence is sure to stop all at one point.
    fn together<R>(
        &self,
        doing: &str,
        fact: (&str, String),
        call: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.job().agree(doing, &[fact])?;
        call().inspect_err(|error| match error.kind() {
            ErrorKind::Diverged => self.link.drain(),
            _ => self.job().abort(error),
        })
    }

    fn with_batch<R>(
        &self,
        doing: &str,
        feed: &InnerFeed<'_>,
        call: impl FnOnce(&Batch<'_>) -> Result<R>,
    ) -> Result<R> {
        let mut digests: Vec<_> = feed.iter().map(|input| xxh3_64(input.1.bytes())).collect();
        digests.sort_unstable();
        let fact =
            ("the batch, which each must be given whole, or the learning rate", digest(digests));
        self.together(doing, fact, || call(&Batch::new(&self.whole.feeds, feed)?))
    }
}

const ENTRIES: [(EntryPoint, &str); 5] = [
    (EntryPoint::Run, "running the model"),
    (EntryPoint::Evaluate, "evaluating"),
    (EntryPoint::Gradients, "computing gradients"),
    (EntryPoint::Step, "taking a step"),
    (EntryPoint::Accumulate, "accumulating"),
];

impl Engine for Ranks {
    fn program(&self) -> &Program {
        &self.whole
    }

    fn run(
        &self,
        entry: usize,
        feed: &InnerFeed<'_>,
        profile: Option<&mut PlanInfo>,
    ) -> Result<Vec<Tensor>> {
        let (entry, doing) = ENTRIES[entry];
        self.with_batch(doing, feed, |batch| match self.returning {
            Some(_) => self.run_stage(entry, batch),
            None => self.run_replica(entry, batch, profile),
        })
    }

    fn plan(&self, entry: usize, feed: &InnerFeed<'_>) -> Result<PlanInfo> {
        self.with_batch("planning", feed, |batch| match &self.returning {
            Some(returning) => self.plan_stage(batch, returning),
            None => self.plan_replica(entry, batch),
        })
    }

    fn prepare(&self, _entry: usize) -> Result<()> {
        Ok(())
    }

    fn read_state(&self, slot: usize) -> Result<Tensor> {
        let ((home, local), Port { name, ty, .. }) =
            (self.homes[slot], &self.whole.state[slot].port);
        let own = || {
            Vec::from_iter(local.map(|local| self.local.read_state(local)))
                .into_iter()
                .collect::<Result<Vec<_>>>()
        };
        let fact = ("the tensor", name.clone());
        match home {
            Home::Everywhere => Ok(own()?.remove(0)),
            Home::From(root) => self.together("reading weights", fact, || {
                Ok(broadcast(self.job(), root, own()?)?.remove(0))
            }),
            Home::Shards => self.together("reading the optimiser's state", fact, || {
                Tensor::from_bytes(
                    ty.dtype,
                    &ty.sizes()?,
                    &self.job().gather(own()?[0].bytes()).concat(),
                )
            }),
        }
    }

    fn write_state(&self, values: Vec<(usize, Tensor)>) -> Result<()> {
        let mut own = Vec::new();
        for (slot, mut tensor) in values {
            let ((home, local), Port { name, ty, .. }) =
                (self.homes[slot], &self.whole.state[slot].port);
            ensure!(tensor.ty() == *ty, Input, "'{name}': expected {ty}, found {}", tensor.ty());
            if home == Home::Shards {
                let (kept, size) =
                    (shard(tensor.count(), self.job().rank(), self.job().size()), ty.dtype.size());
                tensor = Tensor::from_bytes(
                    ty.dtype,
                    &[kept.len()],
                    &tensor.bytes()[kept.start * size..kept.end * size],
                )?;
            }
            own.extend(local.map(|local| (local, tensor)));
        }
        self.local.write_state(own)
    }
}
