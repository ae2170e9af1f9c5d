//! Inference.

pub(crate) mod default_inputs;
pub(crate) mod optionals;
pub(crate) mod plan;

use std::fmt;

use whaam_compile::PlanInfo;
use whaam_onnx::{Assume, Guards};
use whaam_runtime::{Engine, LruCache, MemoryNeed, with_working_limit};

use crate::session::optionals::OptionalInputs;
use crate::tensor::{EngineFeed, by_name};
use crate::{Error, Feed, Model, Options, Plan, Result, Tensors};

/// A program for inference has a single entry point.
const RUN: usize = 0;

/// A model compiled for inference. Any number of threads may run it at once.
///
/// It keeps the values of the model's variables from run to run. Runs of such a model take turns.
pub struct Session {
    engines: Engines,
    optionals: OptionalInputs,
    outputs: Vec<String>,
    memory_limit: Option<usize>,
}

enum Engines {
    /// One engine serves all inputs, as it does for nearly every model.
    Fixed(Box<dyn Engine>),
    /// The inputs decide a rank or an axis, so the model is imported once they have been seen.
    PerInputs(Box<Specializer>),
}

/// Compiles a model anew for each kind of inputs, and keeps the latest engines.
struct Specializer {
    model: Model,
    options: Options,
    recent: LruCache<SpecializedEngine, 8>,
}

struct SpecializedEngine {
    /// What the import assumed of the inputs.
    guards: Guards,
    engine: Box<dyn Engine>,
}

impl Session {
    /// Compiles `model` with the default options.
    pub fn new(model: &Model) -> Result<Self> {
        Self::with_options(model, &Options::new())
    }

    /// Compiles `model`.
    pub fn with_options(model: &Model, options: &Options) -> Result<Self> {
        Self::from_model(model.clone(), options)
    }

    /// Like [`with_options`](Self::with_options), in less memory: each weight is freed as soon as it
    /// has been packed for the kernels, unless a clone of `model` shares it.
    #[doc(hidden)]
    pub fn from_model(model: Model, options: &Options) -> Result<Self> {
        let outputs = options.output_names(&model);
        let optionals = OptionalInputs::of(&model);
        // Variables would not survive a change of engines.
        let has_variables = model.table.parameters.iter().any(|parameter| parameter.is_variable);

        let engines = match options.import(&model, &outputs, Assume::Nothing) {
            Ok(imported) => {
                drop(model);
                Engines::Fixed(options.prepare_and_compile(imported.program)?)
            }
            Err(error) if error.awaits_inputs() && !has_variables => {
                options.check()?;
                let options = options.clone();
                let recent = LruCache::default();
                Engines::PerInputs(Box::new(Specializer { model, options, recent }))
            }
            Err(error) => return Err(error),
        };
        Ok(Self { engines, optionals, outputs, memory_limit: options.memory_limit })
    }

    /// Computes the outputs. Symbolic dimensions may differ from call to call. An optional input is
    /// given as its value, or left out.
    pub fn run(&self, inputs: &Feed<'_>) -> Result<Tensors> {
        let results = self.with_engine(inputs, |engine, feed| engine.run(RUN, feed, None))?;
        Ok(by_name(&self.outputs, results))
    }

    /// Describes what [`run`](Self::run) would do. It computes nothing, unless data decides a shape,
    /// a branch or a loop.
    pub fn plan(&self, inputs: &Feed<'_>) -> Result<Plan> {
        self.with_engine(inputs, |engine, feed| engine.plan(RUN, feed)).map(Plan::new)
    }

    /// Runs once, and describes the run with each kernel's time.
    #[doc(hidden)]
    pub fn profile(&self, inputs: &Feed<'_>) -> Result<Plan> {
        let mut profile = PlanInfo::default();
        self.with_engine(inputs, |engine, feed| engine.run(RUN, feed, Some(&mut profile)))?;
        Ok(Plan::new(profile))
    }

    /// Raises `need` to a memory limit under which [`run`](Self::run) takes `inputs`.
    pub(crate) fn raise_need(&self, inputs: &Feed<'_>, need: &mut MemoryNeed) -> Result<()> {
        self.with_engine(inputs, |engine, feed| engine.raise_need(RUN, feed, need))
    }

    /// Makes a refusal of the memory limit name one for all the inputs that `measure` passes to
    /// [`raise_need`](Self::raise_need).
    pub(crate) fn with_working_limit(
        &self,
        error: Error,
        measure: &mut dyn FnMut(&mut MemoryNeed) -> Result<()>,
    ) -> Error {
        with_working_limit(error, self.memory_limit, measure)
    }

    /// Calls `work` with the engine for `inputs`, and with those in the form that it takes.
    fn with_engine<R>(
        &self,
        inputs: &Feed<'_>,
        work: impl FnOnce(&dyn Engine, &EngineFeed<'_>) -> Result<R>,
    ) -> Result<R> {
        let wrapped = self.optionals.wrap(inputs)?;
        let feed = optionals::replace(inputs, &wrapped);
        let specialized;
        let engine = match &self.engines {
            Engines::Fixed(engine) => engine.as_ref(),
            Engines::PerInputs(specializer) => {
                specialized = specializer.recent.get_or_insert_with(
                    |specialized| specialized.guards.hold(&feed),
                    || specializer.compile(&self.outputs, &feed),
                )?;
                specialized.engine.as_ref()
            }
        };
        work(engine, &feed).map_err(|error| {
            self.with_working_limit(error, &mut |need| engine.raise_need(RUN, &feed, need))
        })
    }
}

impl Specializer {
    fn compile(&self, outputs: &[String], feed: &EngineFeed<'_>) -> Result<SpecializedEngine> {
        let imported = self.options.import(&self.model, outputs, Assume::Inputs(feed))?;
        let engine = self.options.prepare_and_compile(imported.program)?;
        Ok(SpecializedEngine { guards: imported.guards, engine })
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("outputs", &self.outputs).finish_non_exhaustive()
    }
}
