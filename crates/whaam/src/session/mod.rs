//! Inference.

pub(crate) mod default_inputs;
pub(crate) mod plan;

use std::fmt;

use whaam_compile::PlanInfo;
use whaam_onnx::{Assume, Guards};
use whaam_runtime::{Engine, LruCache};

use crate::tensor::{InnerFeed, Optionals, named};
use crate::{Feed, Model, Options, Plan, Result, Tensors};

/// A model compiled for inference. Any number of threads may run it at once.
///
/// It keeps the values of the model's variables from run to run. Runs of such a model take turns.
pub struct Session {
    engines: Engines,
    optionals: Optionals,
    outputs: Vec<String>,
}

enum Engines {
    One(Box<dyn Engine>),
    /// For a model whose inputs decide a rank or an axis.
    ByInputs(Box<(Model, Options)>, LruCache<(Guards, Box<dyn Engine>), 8>),
}

impl Session {
    /// Compiles `model` with the default options.
    pub fn new(model: &Model) -> Result<Self> {
        Self::with_options(model, &Options::new())
    }

    /// Compiles `model`.
    pub fn with_options(model: &Model, options: &Options) -> Result<Self> {
        Self::consuming(model.clone(), options)
    }

    /// Frees each weight as soon as it has been packed, unless another model shares it.
    #[doc(hidden)]
    pub fn consuming(model: Model, options: &Options) -> Result<Self> {
        let (outputs, optionals) = (options.output_names(&model), Optionals::of(&model));
        let engines = match options.import(&model, &outputs, Assume::Nothing) {
            // Variables would not survive a change of engines.
            Err(error)
                if error.awaits_inputs()
                    && !model.table.parameters.iter().any(|own| own.is_variable) =>
            {
                options.check()?;
                Engines::ByInputs((model, options.clone()).into(), LruCache::default())
            }
            imported => {
                drop(model);
                Engines::One(options.engine(imported?.program)?)
            }
        };
        Ok(Self { engines, optionals, outputs })
    }

    /// Computes the outputs. Symbolic dimensions may differ from call to call. An optional input is
    /// given as its value, or left out.
    pub fn run(&self, inputs: &Feed<'_>) -> Result<Tensors> {
        Ok(named(
            &self.outputs,
            self.with_engine(inputs, |engine, feed| engine.run(0, feed, None))?,
        ))
    }

    /// Describes what [`run`](Self::run) would do. It computes nothing, unless data decides a shape,
    /// a branch or a loop.
    pub fn plan(&self, inputs: &Feed<'_>) -> Result<Plan> {
        self.with_engine(inputs, |engine, feed| engine.plan(0, feed)).map(Plan::new)
    }

    /// Runs once, and describes the run with each kernel's time.
    #[doc(hidden)]
    pub fn profile(&self, inputs: &Feed<'_>) -> Result<Plan> {
        let mut info = PlanInfo::default();
        self.with_engine(inputs, |engine, feed| engine.run(0, feed, Some(&mut info)))?;
        Ok(Plan::new(info))
    }

    fn with_engine<R>(
        &self,
        inputs: &Feed<'_>,
        consume: impl FnOnce(&dyn Engine, &InnerFeed<'_>) -> Result<R>,
    ) -> Result<R> {
        let optionals = self.optionals.wrap(inputs)?;
        let feed = Optionals::merge(inputs, &optionals);
        match &self.engines {
            Engines::One(engine) => consume(engine.as_ref(), &feed),
            Engines::ByInputs(source, recent) => {
                let (model, options) = source.as_ref();
                let compile = || {
                    let imported = options.import(model, &self.outputs, Assume::Inputs(&feed))?;
                    Ok((imported.guards, options.engine(imported.program)?))
                };
                consume(
                    recent.get_or_insert_with(|engine| engine.0.hold(&feed), compile)?.1.as_ref(),
                    &feed,
                )
            }
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("outputs", &self.outputs).finish_non_exhaustive()
    }
}
