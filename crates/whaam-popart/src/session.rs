//! A compiled session, which runs one micro-batch at a time.
//!
//! Python owns the loop over a run's micro-batches, and the host's copy of the weights. Here are the
//! compiled program and its state, which Python reads and writes by PopART's names.

use std::collections::HashMap;

use whaam_compile::{MemoryBudget, Passes, PlanInfo};
use whaam_cpu::CpuBackend;
use whaam_ir::{Result, Tensor, TensorType, TensorView, bail, ensure, error};
use whaam_runtime::{Engine, Runtime};

use crate::import::Model;
use crate::optimizer::Optimizer;
use crate::request::{Request, from_json};
use crate::step::controls::{self, Controls};
use crate::step::{self, StateSlots, StepProgram};

/// An inference session or a training session.
pub struct Session {
    engine: Box<dyn Engine>,
    /// The current optimiser, if the session trains. Each micro-batch gets its numbers as an input.
    optimizer: Option<Optimizer>,
    /// The number of micro-batches in one step.
    accumulation: usize,
    slots: StateSlots,
    types: HashMap<String, TensorType>,
}

/// A new value for a weight, a variable or a tensor of the optimiser.
pub struct StateWrite {
    /// PopART's name for it.
    pub name: String,
    /// The replicas that take the value.
    pub replicas: Vec<usize>,
    /// The value.
    pub value: Tensor,
}

impl Session {
    /// Builds a session for the ONNX model `graph`, whose initializers are `weights`. The `request` is
    /// JSON.
    pub fn new(graph: &[u8], weights: Vec<(String, Tensor)>, request: &str) -> Result<Self> {
        let request: Request = from_json(request)?;
        let passes = passes(&request)?;
        let mut model = Model::import(graph, weights, &request)?;
        // Patterns would merge or remove the tensors whose gradients are asked for.
        if model.watched.is_empty() {
            model.program = passes.prepare(model.program)?;
        }
        let mut types = std::mem::take(&mut model.types);
        let StepProgram { program, slots } = step::build(model, &request)?;

        for (name, replica_slots) in &slots.by_name {
            types.insert(name.clone(), program.state[replica_slots[0]].port.ty.clone());
        }
        // The anchors come last, since one may have narrower integers than its tensor.
        let replica_axes = usize::from(request.replicas > 1);
        for (anchor, &value) in request.anchors.iter().zip(&program.entries[0].outputs) {
            let ty = program.graph.ty(value);
            types.insert(anchor.name.clone(), ty.with_shape(&ty.shape[replica_axes..]));
        }

        let backend = CpuBackend::new(None)?;
        Ok(Self {
            engine: Box::new(Runtime::new(backend, program, passes, memory_budget(&request))?),
            accumulation: request.training.as_ref().map_or(1, |training| training.accumulation),
            optimizer: request.training.map(|training| training.optimizer),
            slots,
            types,
        })
    }

    /// The type that each tensor has in one replica.
    pub fn types(&self) -> &HashMap<String, TensorType> {
        &self.types
    }

    /// The names of the inputs that a micro-batch needs.
    pub fn inputs(&self) -> Vec<String> {
        let program = self.engine.program();
        let names = program.entries[0].feeds.iter().map(|&feed| program.feeds[feed].name.clone());
        names.filter(|name| name != controls::INPUT_NAME).collect()
    }

    /// Runs the compiler's passes now, and not in the first run.
    pub fn prepare(&self) -> Result<()> {
        for entry in 0..self.engine.program().entries.len() {
            self.engine.prepare(entry)?;
        }
        Ok(())
    }

    /// Runs the micro-batch that has this index in its run, and gives the anchors.
    pub fn run(&self, inputs: &[(&str, TensorView<'_>)], index: usize) -> Result<Vec<Tensor>> {
        let controls = self.controls(index)?;
        let feed = [inputs, &[(controls::INPUT_NAME, controls.view())]].concat();
        self.engine.run(self.entry(index), &feed, None)
    }

    /// Compiles and describes what [`run`](Self::run) would do.
    pub fn plan(&self, inputs: &[(&str, TensorView<'_>)], index: usize) -> Result<PlanInfo> {
        let controls = self.controls(index)?;
        let feed = [inputs, &[(controls::INPUT_NAME, controls.view())]].concat();
        self.engine.plan(self.entry(index), &feed)
    }

    fn controls(&self, index: usize) -> Result<Tensor> {
        Controls::encode(index, self.accumulation, self.optimizer.as_ref())
    }

    /// The program's entry for a micro-batch. The last entry is the one that ends a step.
    fn entry(&self, index: usize) -> usize {
        let ends_step = (index + 1).is_multiple_of(self.accumulation);
        if ends_step { self.engine.program().entries.len() - 1 } else { 0 }
    }

    /// Forgets the gradients of a step that was not finished.
    pub fn abandon_step(&self) -> Result<()> {
        let mut zeros = Vec::new();
        for &slot in &self.slots.accumulators {
            let ty = &self.engine.program().state[slot].port.ty;
            zeros.push((slot, Tensor::zeros(ty.dtype, &ty.sizes()?)?));
        }
        self.engine.write_state(zeros)
    }

    /// Goes on with an optimiser, given as JSON, that differs only in the numbers which may change.
    pub fn set_optimizer(&mut self, optimizer: &str) -> Result<()> {
        let next: Optimizer = from_json(optimizer)?;
        let Some(current) = &mut self.optimizer else {
            bail!(Options, "this session does not train");
        };
        current.check_replaceable_by(&next)?;
        *current = next;
        Ok(())
    }

    /// The names of the weights, the variables and the optimiser's tensors, which can be read and
    /// written.
    pub fn state_names(&self) -> Vec<String> {
        self.slots.by_name.keys().cloned().collect()
    }

    /// One replica's value of one of the [`state_names`](Self::state_names).
    pub fn read(&self, name: &str, replica: usize) -> Result<Tensor> {
        self.engine.read_state(self.slot(name, replica)?)
    }

    /// Carries out all of `writes`, or after a failure none.
    pub fn write(&self, writes: Vec<StateWrite>) -> Result<()> {
        // Replicas that share a value share its slot, which is written once.
        let mut values = HashMap::new();
        for write in writes {
            for replica in write.replicas {
                values.insert(self.slot(&write.name, replica)?, write.value.clone());
            }
        }
        self.engine.write_state(values.into_iter().collect())
    }

    fn slot(&self, name: &str, replica: usize) -> Result<usize> {
        let slot = self.slots.by_name.get(name).and_then(|slots| slots.get(replica));
        slot.copied().ok_or_else(|| error!(Input, "replica {replica} has no state '{name}'"))
    }

    /// The seed, and the number of micro-batches since it was set.
    pub fn random_state(&self) -> Result<Vec<i64>> {
        Ok(self.engine.read_state(self.slots.random)?.as_slice()?.into())
    }

    /// Goes on from a [`random_state`](Self::random_state).
    pub fn set_random_state(&self, state: &[i64]) -> Result<()> {
        ensure!(state.len() == 2, Input, "a random state has 2 numbers, found {}", state.len());
        self.engine.write_state(vec![(self.slots.random, Tensor::new(state, &[2])?)])
    }
}

/// All passes, but for those that do the work of a pattern which the request switches off.
fn passes(request: &Request) -> Result<Passes> {
    let mut passes = Passes::default();
    for popart_name in &request.disabled_patterns {
        if let Some(name) = whaam_onnx::pattern_for_popart_name(popart_name) {
            passes.set(name, false)?;
        }
    }
    Ok(passes)
}

fn memory_budget(request: &Request) -> MemoryBudget {
    // With several replicas, the first axis of the inputs counts those and is no batch to cut.
    let micro_batches = if request.replicas == 1 { request.batch_parts } else { 1 };
    MemoryBudget { recompute: request.recomputes, micro_batches, limit: None }
}
