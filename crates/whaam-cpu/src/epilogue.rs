//! Lets the product that was bound last take over the elementwise nodes that follow it.

use std::sync::Arc;

use whaam_ir::{DType, Graph};
use whaam_kernels::gemm::epilogue::{Epilogue, EpilogueOp, Function, MAX_OPS};
use whaam_kernels::{Disjoint, Workers, elementwise};

use crate::frame::{Frame, Slot};
use crate::plan::Kernel;
use crate::tiled::{Routine, routine};
use crate::view::{InMemory, View};

pub(crate) type ProductKernel = dyn Fn(&Frame<'_>, &mut Workers<'_>, Epilogue<'_>) + Send + Sync;

/// Where a [`Function`] finds its operands.
#[derive(Clone, Copy)]
pub(crate) enum FunctionSlots {
    Unary(elementwise::Unary),
    Binary { function: elementwise::Binary, other: Slot, value_first: bool },
    Adam { coefficients: Slot, state: [Slot; 3], is_last_reader: bool },
}

/// A product whose kernel is still the last of the plan.
pub(crate) struct OpenProduct {
    pub kernel: Arc<ProductKernel>,
    /// Where the running value is.
    pub result: View,
    pub stages: Vec<(FunctionSlots, Option<Slot>)>,
    /// The buffers that the kernel reads, and those that it writes.
    pub read: Vec<usize>,
    pub written: Vec<usize>,
}

impl OpenProduct {
    /// Whether `view` is all of the running value, however its axes are grouped or ordered.
    pub fn gives(&self, view: &View) -> bool {
        let Self { result, .. } = self;
        (view.buffer, view.offset, view.count()) == (result.buffer, result.offset, result.count())
            && view.is_dense_in(&view.order())
    }

    pub fn has_room(&self, stages: usize) -> bool {
        self.stages.len() + stages <= MAX_OPS
    }

    /// The elements that `other` repeats in the layout `order`, if the kernel may read them.
    fn pattern(&self, other: &View, order: &[usize]) -> Option<Slot> {
        let repeated = order.iter().take_while(|&&axis| other.repeats_along(axis)).count();
        let pattern = other.permuted(&order[repeated..]);
        let is_readable = other.dtype == DType::F32 && !self.written.contains(&other.buffer);
        (is_readable && pattern.is_row_major()).then(|| pattern.slot())
    }

    /// The group as functions of its input at `position`, if each node reads the one before it once.
    pub fn chain(
        &self,
        group: &Graph,
        inputs: &[View],
        position: usize,
    ) -> Option<Vec<FunctionSlots>> {
        let (order, mut running) = (inputs[position].order(), group.inputs[position]);
        let functions = group.nodes().iter().map(|node| {
            let value = std::mem::replace(&mut running, node.outputs[0]);
            match (
                routine(group, node).filter(|_| group.ty(running).dtype == DType::F32)?,
                &node.inputs[..],
            ) {
                (Routine::Unary(function), &[x]) if x == value => {
                    Some(FunctionSlots::Unary(function))
                }
                (Routine::Binary(function), &[x, y]) if (x == value) != (y == value) => {
                    let other = group
                        .inputs
                        .iter()
                        .position(|&input| input == if x == value { y } else { x })?;
                    Some(FunctionSlots::Binary {
                        function,
                        other: self.pattern(&inputs[other], &order)?,
                        value_first: x == value,
                    })
                }
                _ => None,
            }
        });
        functions.collect::<Option<Vec<_>>>().filter(|functions| self.has_room(functions.len()))
    }

    pub fn to_kernel(&self) -> Kernel {
        let (kernel, stages) = (Arc::clone(&self.kernel), self.stages.clone());
        Box::new(move |frame, workers| {
            let shared = |slot: Slot| Disjoint::new(frame.write(slot));
            let stage = |&(function, target): &(FunctionSlots, Option<Slot>)| EpilogueOp {
                function: match function {
                    FunctionSlots::Unary(function) => Function::Unary(function),
                    FunctionSlots::Binary { function, other, value_first } => {
                        Function::Binary { function, other: frame.read(other), value_first }
                    }
                    FunctionSlots::Adam { coefficients, state, is_last_reader } => {
                        let coefficients = frame.read(coefficients)[0];
                        let state = state.map(shared).into();
                        Function::Adam { coefficients, state, is_last_reader }
                    }
                },
                target: target.map(shared),
            };
            let mut ops = stages.iter().map(stage).collect();
            kernel(frame, workers, Epilogue::new(&mut ops));
            Ok(())
        })
    }
}
