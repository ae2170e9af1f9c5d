//! Inference.

use std::fmt;

use whaam_compile::Engine;

use crate::tensor::{inner_feed, named};
use crate::{Feed, Model, Options, Plan, Result, Tensors};

/// A model compiled for inference. Any number of threads may run it at once.
///
/// It keeps the values of the model's variables from run to run. Runs of such a model take turns.
pub struct Session {
    pub(crate) engine: Box<dyn Engine>,
    pub(crate) outputs: Vec<String>,
}

impl Session {
    /// Compiles `model` with the default options.
    pub fn new(model: &Model) -> Result<Self> {
        Self::with_options(model, &Options::new())
    }

    /// Compiles `model`.
    pub fn with_options(model: &Model, options: &Options) -> Result<Self> {
        let outputs = options.output_names(model);
        Ok(Self { engine: options.engine(model, &outputs, Ok)?, outputs })
    }

    /// Computes the outputs. Symbolic dimensions may differ from call to call.
    pub fn run(&self, inputs: &Feed<'_>) -> Result<Tensors> {
        Ok(named(&self.outputs, self.engine.run(0, &inner_feed(inputs), None)?))
    }

    /// Describes what [`run`](Self::run) would do, without running it.
    pub fn plan(&self, inputs: &Feed<'_>) -> Result<Plan> {
        Ok(Plan::new(self.engine.plan(0, &inner_feed(inputs))?, Vec::new()))
    }

    /// Runs once, and describes the run with each kernel's time.
    #[doc(hidden)]
    pub fn profile(&self, inputs: &Feed<'_>) -> Result<Plan> {
        let (feed, mut timings) = (inner_feed(inputs), Vec::new());
        self.engine.run(0, &feed, Some(&mut timings))?;
        Ok(Plan::new(self.engine.plan(0, &feed)?, timings))
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("outputs", &self.outputs).finish_non_exhaustive()
    }
}
