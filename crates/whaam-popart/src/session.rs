//! What the Python module `whaam.popart` runs on.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use whaam_compile::{MemoryBudget, Passes, PlanInfo};
use whaam_cpu::CpuBackend;
use whaam_edit::{BatchNorm, Editor};
use whaam_ir::{DType, Op, Result, Tensor, TensorType, TensorView, ensure, error};
use whaam_onnx::{Assume, Document, ImportSettings, ParameterTable};
use whaam_runtime::{Engine, Runtime};

use crate::dialect::PopartDialect;
use crate::parameters::Parameters;
use crate::step::{self, CONTROLS, Optimizer, Request, Subject};

const TYPICAL: ImportSettings<'static> = ImportSettings {
    differentiate: whaam_train::backpropagate,
    widens: false,
    ops: &[],
    seed: 0,
    assume: Assume::Nothing,
    trains: false,
    ranks: 1,
    dialect: None,
    watched: &[],
    outputs_effects: true,
};

/// How a session is compiled.
#[derive(Deserialize)]
struct Setup {
    request: Request,
    /// Whether the weights never change.
    is_constant: bool,
    strides_groups: bool,
    recomputes: bool,
    batch_parts: usize,
    disabled_patterns: Vec<String>,
    seed: i64,
}

fn parsed<'j, T: Deserialize<'j>>(json: &'j str) -> Result<T> {
    serde_json::from_str(json).map_err(|why| error!(Options, "an option has the wrong type: {why}"))
}

fn with_weights(graph: &[u8], weights: Vec<(String, Tensor)>) -> Result<Document> {
    let mut editor = Editor::new(Document::from_bytes(graph)?);
    weights.into_iter().for_each(|(name, value)| editor.store(&name, value));
    Ok(editor.document)
}

/// A tensor's type, and its value if that is small and follows from constants and shapes.
pub type Inferred = (TensorType, Option<Tensor>);

/// What the outputs of a model are, given the inputs that are constants.
pub fn infer(
    graph: &[u8],
    constants: Vec<(String, Tensor)>,
    replicas: usize,
) -> Result<Vec<Inferred>> {
    let document = with_weights(graph, constants)?;
    let outputs = document.outputs();
    let names: Vec<_> = outputs.iter().map(|own| own.name.as_str()).collect();
    let dialect = PopartDialect { trains: true, strides_groups: false };
    let settings =
        ImportSettings { dialect: Some(&dialect), trains: true, ranks: replicas, ..TYPICAL };
    let program = whaam_onnx::import(
        &document,
        &ParameterTable { parameters: Vec::new() },
        &names,
        &settings,
    )?
    .program;
    let describe = |&value| {
        let known = program.graph.producer(value).and_then(|node| match &node.op {
            Op::Const(tensor) => Some(tensor.clone()),
            _ => None,
        });
        (program.graph.ty(value).clone(), known)
    };
    Ok(program.entries[0].outputs[..names.len()].iter().map(describe).collect())
}

/// A compiled session, which runs one micro-batch at a time.
pub struct Session {
    engine: Box<dyn Engine>,
    optimizer: Option<Optimizer>,
    accumulation: usize,
    named: HashMap<String, Vec<usize>>,
    random: usize,
    accumulators: Vec<usize>,
    types: Vec<(String, TensorType)>,
}

impl Setup {
    /// The tensors that the model must give, and those whose gradients are needed.
    fn wanted(&self) -> [Vec<String>; 2] {
        let training = self.request.training.iter();
        let mut outputs: Vec<_> = training.clone().map(|own| own.loss.clone()).collect();
        let mut watched: Vec<_> = training.flat_map(|own| own.tracked.clone()).collect();
        for anchor in &self.request.anchors {
            match anchor.subject() {
                Subject::Tensor(name) => outputs.push(name.into()),
                Subject::Gradient(name) => watched.push(name.into()),
                Subject::Added(_) => {}
            }
        }
        outputs.extend(watched.clone());
        [outputs, watched]
    }

    fn passes(&self) -> Result<Passes> {
        let mut passes = Passes::default();
        for name in self
            .disabled_patterns
            .iter()
            .filter_map(|name| whaam_onnx::pattern_for_popart_name(name))
        {
            passes.set(name, false)?;
        }
        Ok(passes)
    }

    fn budget(&self) -> MemoryBudget {
        let micro_batches = if self.request.replicas == 1 { self.batch_parts } else { 1 };
        MemoryBudget { recompute: self.recomputes, micro_batches, limit: None }
    }
}

impl Session {
    /// `graph` is a model whose inputs include the `weights`, and `setup` is JSON.
    pub fn new(graph: &[u8], weights: Vec<(String, Tensor)>, setup: &str) -> Result<Self> {
        let (mut editor, setup): (_, Setup) =
            (Editor::new(with_weights(graph, weights)?), parsed(setup)?);
        let request = &setup.request;
        let passes = setup.passes()?;
        let budget = setup.budget();
        if let Some(training) = &request.training {
            editor.track_statistics(BatchNorm::File, &training.loss)?;
        }
        let Parameters { mut table, settings } = Parameters::of(&editor.document);
        table
            .parameters
            .iter_mut()
            .for_each(|own| own.trainable &= !setup.is_constant || request.differs(&own.name));
        let changing =
            table.parameters.iter().filter(|own| own.trainable).map(|own| own.name.clone());
        let changing: HashSet<_> = changing.collect();

        let ([outputs, mut watched], inputs) = (setup.wanted(), editor.document.inputs());
        watched
            .retain(|name| !changing.contains(name) && inputs.iter().all(|own| own.name != *name));
        let dialect = PopartDialect {
            trains: request.training.is_some(),
            strides_groups: setup.strides_groups,
        };
        let how = ImportSettings {
            dialect: Some(&dialect),
            watched: &watched,
            ranks: request.replicas,
            trains: request.training.is_some(),
            ..TYPICAL
        };
        let names: Vec<_> = outputs.iter().map(String::as_str).collect();
        let imported = whaam_onnx::import(&editor.document, &table, &names, &how)?;
        drop(editor);
        let mut program = imported.program;
        program
            .state
            .iter_mut()
            .for_each(|slot| slot.is_frozen &= !changing.contains(&slot.port.name));
        let mut types: Vec<_> = imported
            .names
            .iter()
            .map(|own| (own.0.clone(), program.graph.ty(own.1).clone()))
            .collect();

        let watched: HashMap<_, _> =
            imported.names.into_iter().filter(|own| watched.contains(&own.0)).collect();
        // Patterns would merge or remove the tensors whose gradients are asked for.
        if watched.is_empty() {
            program = passes.prepare(program)?;
        }
        let model = step::Model {
            program,
            outputs: &outputs,
            watched,
            trainable: &changing - &settings,
            random: imported.random,
        };
        let step::Step { program, named, random, accumulators } =
            step::step(model, request, setup.seed)?;
        types.extend(
            named
                .iter()
                .map(|(name, slots)| (name.clone(), program.state[slots[0]].port.ty.clone())),
        );
        for (anchor, &value) in request.anchors.iter().zip(&program.entries[0].outputs) {
            let ty = program.graph.ty(value);
            types.push((
                anchor.name.clone(),
                ty.with_shape(&ty.shape[usize::from(request.replicas > 1)..]),
            ));
        }
        let training = setup.request.training;
        Ok(Self {
            engine: Box::new(Runtime::new(CpuBackend::new(None)?, program, passes, budget)?),
            accumulation: training.as_ref().map_or(1, |own| own.accumulation),
            optimizer: training.map(|own| own.optimizer),
            named,
            random,
            accumulators,
            types,
        })
    }

    /// The types of one replica's tensors. Of two with one name, the later holds.
    pub fn types(&self) -> &[(String, TensorType)] {
        &self.types
    }

    /// The inputs that a micro-batch needs.
    pub fn inputs(&self) -> Vec<String> {
        let program = self.engine.program();
        let names = program.entries[0].feeds.iter().map(|&at| program.feeds[at].name.clone());
        names.filter(|name| name != CONTROLS).collect()
    }

    /// Runs all passes.
    pub fn prepare(&self) -> Result<()> {
        (0..self.engine.program().entries.len()).try_for_each(|entry| self.engine.prepare(entry))
    }

    /// The names of all that can be read and written.
    pub fn state_names(&self) -> Vec<String> {
        self.named.keys().cloned().collect()
    }

    fn with_feed<R>(
        &self,
        inputs: &[(&str, TensorView<'_>)],
        index: usize,
        consume: impl FnOnce(usize, &[(&str, TensorView<'_>)]) -> Result<R>,
    ) -> Result<R> {
        let position = index % self.accumulation;
        let own = [position as f64, (index == 0).into()].into_iter();
        let controls: Vec<_> =
            own.chain(self.optimizer.iter().flat_map(Optimizer::hyperparameters)).collect();
        let controls = Tensor::from_floats(DType::F32, &[controls.len()], controls)?;
        let entry = usize::from(self.accumulation > 1 && position + 1 == self.accumulation);
        consume(entry, &[inputs, &[(CONTROLS, controls.view())]].concat())
    }

    /// Runs the micro-batch that has this index in its run, and gives the anchors.
    pub fn run(&self, inputs: &[(&str, TensorView<'_>)], index: usize) -> Result<Vec<Tensor>> {
        self.with_feed(inputs, index, |entry, feed| self.engine.run(entry, feed, None))
    }

    /// Compiles and describes what [`run`](Self::run) would do.
    pub fn plan(&self, inputs: &[(&str, TensorView<'_>)], index: usize) -> Result<PlanInfo> {
        self.with_feed(inputs, index, |entry, feed| self.engine.plan(entry, feed))
    }

    /// Forgets the gradients of a step that was not finished.
    pub fn abandon_step(&self) -> Result<()> {
        let zeros = |&slot: &usize| {
            let ty = &self.engine.program().state[slot].port.ty;
            Ok((slot, Tensor::zeros(ty.dtype, &ty.sizes()?)?))
        };
        self.engine.write_state(self.accumulators.iter().map(zeros).collect::<Result<_>>()?)
    }

    /// Goes on with other numbers, from JSON.
    pub fn set_optimizer(&mut self, optimizer: &str) -> Result<()> {
        let (next, Some(current)): (Optimizer, _) = (parsed(optimizer)?, &mut self.optimizer)
        else {
            return Err(error!(Options, "this session does not train"));
        };
        current.admits(&next).map(|()| *current = next)
    }

    fn slot(&self, name: &str, replica: usize) -> Result<usize> {
        let found = self.named.get(name).and_then(|slots| slots.get(replica));
        found.copied().ok_or_else(|| error!(Input, "replica {replica} has no state '{name}'"))
    }

    /// One replica's value of a weight, a variable or a tensor of the optimiser.
    pub fn read(&self, name: &str, replica: usize) -> Result<Tensor> {
        self.engine.read_state(self.slot(name, replica)?)
    }

    /// Overwrites some of those, or after a failure none. Each comes with the replicas that take it.
    pub fn write(&self, values: Vec<(String, Vec<usize>, Tensor)>) -> Result<()> {
        let mut slots = HashMap::new();
        for (name, replicas, value) in values {
            for replica in replicas {
                slots.insert(self.slot(&name, replica)?, value.clone());
            }
        }
        self.engine.write_state(slots.into_iter().collect())
    }

    /// The seed, and the number of micro-batches since it was set.
    pub fn random_state(&self) -> Result<Vec<i64>> {
        Ok(self.engine.read_state(self.random)?.as_slice()?.into())
    }

    /// The inverse of [`random_state`](Self::random_state).
    pub fn set_random_state(&self, state: &[i64]) -> Result<()> {
        ensure!(state.len() == 2, Input, "a random state has 2 numbers, found {}", state.len());
        self.engine.write_state(vec![(self.random, Tensor::new(state, &[2])?)])
    }
}
