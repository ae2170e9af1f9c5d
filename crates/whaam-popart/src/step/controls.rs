//! The one input that a session adds to those of the model.
//!
//! It is a vector of f32 with all that the host decides for a micro-batch:
//! `[position in the step, whether it starts the run, the optimiser's numbers...]`.
//! This file has both sides: how the host fills it in, and how the program reads it.

use whaam_ir::{Builder, DType, Port, Result, Tensor, TensorType, Val};

use crate::optimizer::Optimizer;

/// The input's name. No input of an ONNX model can have this one.
pub(crate) const INPUT_NAME: &str = "";

const POSITION: usize = 0;
const STARTS_RUN: usize = 1;
const OPTIMIZER_START: usize = 2;

/// The input in a program under construction.
#[derive(Clone, Copy)]
pub(crate) struct Controls<'b> {
    vector: Val<'b>,
    /// How many numbers the optimiser has.
    optimizer_len: usize,
}

impl<'b> Controls<'b> {
    /// The input's value for the micro-batch that has this index in its run.
    pub fn encode(
        index: usize,
        accumulation: usize,
        optimizer: Option<&Optimizer>,
    ) -> Result<Tensor> {
        let mut elements = vec![0.0; OPTIMIZER_START];
        elements[POSITION] = (index % accumulation) as f64;
        elements[STARTS_RUN] = f64::from(index == 0);
        if let Some(optimizer) = optimizer {
            elements.extend(optimizer.input_vector());
        }
        Tensor::from_floats(DType::F32, &[elements.len()], elements)
    }

    /// Adds the input to a graph.
    pub fn declare(b: &'b Builder, optimizer: Option<&Optimizer>) -> Self {
        let optimizer_len = optimizer.map_or(0, |optimizer| optimizer.input_vector().len());
        let vector = b.input(TensorType::known(DType::F32, &[OPTIMIZER_START + optimizer_len]));
        Self { vector, optimizer_len }
    }

    pub fn port(self) -> Port {
        Port { name: INPUT_NAME.into(), ty: self.vector.ty(), value: self.vector.id }
    }

    /// How many micro-batches of this step came before.
    pub fn position(self) -> Val<'b> {
        self.vector.layer(0, POSITION)
    }

    /// Whether a micro-batch of this run came before.
    pub fn continues_run(self) -> Val<'b> {
        self.vector.layer(0, STARTS_RUN).equal(0.0)
    }

    /// The optimiser's [input vector](Optimizer::input_vector).
    pub fn optimizer_numbers(self) -> Val<'b> {
        self.vector.narrow(0, OPTIMIZER_START, self.optimizer_len)
    }

    /// The loss scale that the optimiser states, which is the first of its numbers.
    pub fn stated_loss_scale(self) -> Val<'b> {
        self.vector.layer(0, OPTIMIZER_START)
    }
}
