//! Builds graphs from formulas.
//!
//! A [`Builder`] appends nodes to a graph and infers their types. A [`Val`] is a handle of one of
//! its values, with NumPy-like operators, so that a formula reads as it does on paper:
//!
//! ```
//! use whaam_ir::{Builder, DType, TensorType};
//!
//! let builder = Builder::default();
//! let x = builder.input(TensorType::known(DType::F32, &[2, 3]));
//! let centred = x - x.mean(&[1]);
//! let graph = builder.finish(&[centred])?;
//! # Ok::<(), whaam_ir::Error>(())
//! ```
//!
//! # Failures
//!
//! A node can fail its type rule, and with a malformed model it will. Operators cannot return a
//! `Result`, so the builder records the *first* failure, and [`Builder::check`],
//! [`Builder::finish`] or [`Builder::attempt`] returns it. Nothing unwinds: the formula runs on to
//! its end. From the failure on, no node is added, and every new value is a *placeholder*, a float
//! of rank 0.
//!
//! So a value that a formula has computed may have lost its axes, whatever the formula says, and
//! code that builds nodes keeps to these rules:
//!
//! 1. Never index or slice the `shape()` of a computed value, and never subtract from its `rank()`.
//!    [`Val::dim`], [`Val::dims_before`], [`Val::dims_from`], [`Val::axis_from_end`] and the views
//!    accept any rank. [`Val::dims`] gives a `Result<[Dim; N]>` to destructure.
//! 2. Where later code needs more, such as the outputs of [`Builder::node`] or two lists of one
//!    length, call `builder.check()?` first. [`Builder::region`] and [`Builder::repeat`] do so
//!    themselves.
//! 3. Never count on a node's failure to stop what follows it. Check a number from the model with
//!    `ensure!` before it sizes a loop or an allocation, indexes a list, or divides.
//!
//! An error that only follows from a placeholder does no harm, since the first failure replaces it.

mod ctc;
mod formulas;
mod val;

use std::cell::{Cell, Ref, RefCell};
use std::sync::Arc;

pub use self::formulas::FlatIndex;
pub use self::val::Val;
use crate::{
    DType, Dim, Error, Graph, Node, Op, Origin, Region, Result, Tensor, TensorType, ValueId, error,
};

/// A graph under construction. Its methods take `&self`, since every [`Val`] refers to it.
///
/// The first failure is kept until [`check`](Self::check) or [`finish`](Self::finish) returns it.
/// Until then no more nodes are added, and new values are placeholders: floats of rank 0.
#[derive(Default)]
pub struct Builder {
    graph: RefCell<Graph>,
    origin: RefCell<Origin>,
    failure: RefCell<Option<Error>>,
    /// The value that stands for all results after a failure, once one was needed.
    placeholder: Cell<Option<ValueId>>,
}

/// The graph and its inputs.
impl Builder {
    /// A builder that appends to `graph`, whose values keep their ids.
    pub fn extending(graph: Graph) -> Self {
        Self { graph: RefCell::new(graph), ..Self::default() }
    }

    /// The graph so far. Adding a node while this is held panics.
    pub fn graph(&self) -> Ref<'_, Graph> {
        self.graph.borrow()
    }

    /// The handle of a value of this graph.
    pub fn val(&self, id: ValueId) -> Val<'_> {
        Val { builder: self, id }
    }

    /// The origin that new nodes get.
    pub fn origin(&self) -> Origin {
        self.origin.borrow().clone()
    }

    /// Sets the origin that new nodes get.
    pub fn set_origin(&self, origin: Origin) {
        self.origin.replace(origin);
    }

    /// Adds an input.
    pub fn input(&self, ty: TensorType) -> Val<'_> {
        self.val(self.graph.borrow_mut().push_input(ty))
    }

    /// Adds inputs of the same types as those of `graph`.
    pub fn inputs_like(&self, graph: &Graph) -> Vec<Val<'_>> {
        graph.inputs.iter().map(|&input| self.input(graph.ty(input).clone())).collect()
    }

    /// Takes the graph out, with these outputs, or returns the first failure.
    pub fn finish(&self, outputs: &[Val<'_>]) -> Result<Graph> {
        self.check()?;
        self.placeholder.set(None);
        let mut graph = self.graph.take();
        graph.outputs = outputs.iter().map(|output| output.id).collect();
        Ok(graph)
    }
}

/// Failures.
impl Builder {
    /// The first failure so far.
    pub fn check(&self) -> Result<()> {
        match &*self.failure.borrow() {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }

    /// Records a failure, unless there is one already, and returns a placeholder.
    pub fn fail(&self, error: Error) -> Val<'_> {
        self.record(error);
        self.placeholder()
    }

    /// Runs `build`. If the builder fails meanwhile, that failure replaces whatever `build` gives,
    /// and the builder forgets it, so that the caller may go on with something else.
    ///
    /// On a builder that has failed before, `build` does not run, and the failure stays.
    pub fn attempt<T>(&self, build: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check()?;
        let result = build();
        match self.failure.take() {
            Some(failure) => Err(failure),
            None => result,
        }
    }

    fn has_failed(&self) -> bool {
        self.failure.borrow().is_some()
    }

    fn record(&self, error: Error) {
        self.failure.borrow_mut().get_or_insert_with(|| self.origin().blame(error));
    }

    fn placeholder(&self) -> Val<'_> {
        if let Some(id) = self.placeholder.get() {
            return self.val(id);
        }
        let placeholder = self.input(TensorType::new(DType::F32, []));
        // The graph may still be finished after a failed attempt, and must not gain an input.
        self.graph.borrow_mut().inputs.pop();
        self.placeholder.set(Some(placeholder.id));
        placeholder
    }
}

/// Nodes.
impl Builder {
    /// Adds a node. After a failure, be it this node's or an earlier one, there are no outputs.
    pub fn node(&self, op: Op, inputs: &[Val<'_>], regions: Vec<Region>) -> Vec<Val<'_>> {
        if self.has_failed() {
            return Vec::new();
        }
        let mut graph = self.graph.borrow_mut();
        let input_types: Vec<_> = inputs.iter().map(|input| graph.ty(input.id)).collect();
        let output_types = match op.infer(&input_types, &regions) {
            Ok(types) => types,
            Err(error) => {
                self.record(error);
                return Vec::new();
            }
        };
        // Nodes have no effects, so one without outputs does nothing.
        if output_types.is_empty() {
            return Vec::new();
        }
        let inputs = inputs.iter().map(|input| input.id).collect();
        let node = Node { op, inputs, outputs: Vec::new(), regions, origin: self.origin() };
        graph.push_node(node, output_types).iter().map(|&id| self.val(id)).collect()
    }

    /// Adds a node with `N` outputs and no region.
    pub fn ops<const N: usize>(&self, op: impl Into<Op>, inputs: &[Val<'_>]) -> [Val<'_>; N] {
        let outputs = self.node(op.into(), inputs, Vec::new());
        std::array::from_fn(|position| self.output_or_placeholder(&outputs, position))
    }

    /// Adds a node with one output and no region.
    pub fn op(&self, op: impl Into<Op>, inputs: &[Val<'_>]) -> Val<'_> {
        let outputs = self.node(op.into(), inputs, Vec::new());
        self.output_or_placeholder(&outputs, 0)
    }

    fn output_or_placeholder<'b>(&'b self, outputs: &[Val<'b>], position: usize) -> Val<'b> {
        match outputs.get(position) {
            Some(&output) => output,
            None => self.fail(error!(Internal, "a node has fewer outputs than were asked for")),
        }
    }

    /// Adds a node like `node` on other inputs.
    pub fn copy(&self, node: &Node, inputs: &[Val<'_>]) -> Vec<Val<'_>> {
        self.node(node.op.clone(), inputs, node.regions.clone())
    }

    /// Adds a constant.
    pub fn constant(&self, tensor: Tensor) -> Val<'_> {
        self.op(Op::Const(tensor), &[])
    }

    /// Adds a constant of rank 0. For a type that holds no real number, such as a string or a list,
    /// `value` is ignored and the constant is zero or empty.
    pub fn scalar(&self, dtype: DType, value: f64) -> Val<'_> {
        let tensor = if dtype.is_plain() {
            Tensor::from_floats(dtype, &[], [value])
        } else {
            Tensor::zeros(dtype, &[])
        };
        match tensor {
            Ok(tensor) => self.constant(tensor),
            Err(error) => self.fail(error),
        }
    }

    /// A tensor with `value` everywhere.
    pub fn full(&self, ty: &TensorType, value: f64) -> Val<'_> {
        self.scalar(ty.dtype, value).broadcast(&ty.shape)
    }

    /// Like [`full`](Self::full), from the two parts of the type.
    pub fn filled(&self, dtype: DType, shape: &[Dim], value: f64) -> Val<'_> {
        self.scalar(dtype, value).broadcast(shape)
    }

    /// The value of `dim` as an int64 of rank 0.
    pub fn dim_value(&self, dim: Dim) -> Val<'_> {
        self.op(Op::Dims { shape: Vec::new(), values: vec![dim] }, &[])
    }

    /// The int64 vector `0, 1, ...` of this length.
    pub fn iota(&self, len: impl Into<Dim>) -> Val<'_> {
        self.op(Op::Iota(len.into()), &[])
    }

    /// The int64 positions along `axis`, shaped to broadcast against `shape`. For the shape
    /// `[2, 3, 4]` and axis 1 they are `[[0], [1], [2]]`.
    pub fn positions(&self, shape: &[Dim], axis: usize) -> Val<'_> {
        let len = shape.get(axis).copied().unwrap_or(Dim::ONE);
        self.iota(len).along(axis, shape.len())
    }

    /// Joins `parts` along `axis`.
    pub fn concat<'b>(&'b self, parts: &[Val<'b>], axis: usize) -> Val<'b> {
        match parts {
            [only] if axis < only.rank() => *only,
            _ => self.op(Op::Concat(axis), parts),
        }
    }
}

/// Nested graphs.
impl Builder {
    /// Builds a region with inputs of the given types. `body` gets a builder of its own, and gives
    /// the region's outputs.
    pub fn region(
        &self,
        inputs: impl IntoIterator<Item = TensorType>,
        body: impl for<'r> FnOnce(&'r Builder, &[Val<'r>]) -> Result<Vec<Val<'r>>>,
    ) -> Result<Region> {
        // After a failure the types may be those of placeholders, which `body` need not expect.
        self.check()?;
        let inner = Self::default();
        inner.set_origin(self.origin());
        let inputs: Vec<_> = inputs.into_iter().map(|ty| inner.input(ty)).collect();
        let outputs = inner.attempt(|| body(&inner, &inputs))?;
        Ok(Arc::new(inner.finish(&outputs)?))
    }

    /// Adds a loop of `count` iterations.
    ///
    /// `body` gets the iteration's number, the `carried` values and the `captures`. It gives the
    /// next carried values, followed by any values to stack. The loop's outputs are the last carried
    /// values, followed by the stacks, whose first axis is the iteration.
    pub fn repeat<'b>(
        &'b self,
        count: Dim,
        carried: &[Val<'b>],
        captures: &[Val<'b>],
        body: impl for<'r> FnOnce(Val<'r>, &[Val<'r>], &[Val<'r>]) -> Result<Vec<Val<'r>>>,
    ) -> Result<Vec<Val<'b>>> {
        let inputs = [carried, captures].concat();
        let mut types = vec![TensorType::new(DType::I64, [])];
        types.extend(inputs.iter().map(|input| input.ty()));
        let region = self.region(types, |_, arguments| {
            let (carried, captures) = arguments[1..].split_at(carried.len());
            body(arguments[0], carried, captures)
        })?;
        // Nodes that no output needs would run in every iteration.
        let region = Arc::new(region.sliced(&region.outputs));
        let outputs = self.node(Op::Loop { count, carried: carried.len() }, &inputs, vec![region]);
        self.check()?;
        Ok(outputs)
    }

    /// Copies the nodes of `graph`, applied to `inputs`, and returns its outputs.
    pub fn inline<'b>(&'b self, graph: &Graph, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        self.replay(graph, inputs, |node, inputs| Ok(self.copy(node, inputs)))
    }

    /// Like [`inline`](Self::inline), but `emit` says what each node becomes, given its new inputs.
    /// Most passes are such a replay. New nodes inherit the origin of the one that they stand for.
    pub fn replay<'b>(
        &'b self,
        graph: &Graph,
        inputs: &[Val<'b>],
        mut emit: impl FnMut(&Node, &[Val<'b>]) -> Result<Vec<Val<'b>>>,
    ) -> Result<Vec<Val<'b>>> {
        self.replay_dyn(graph, inputs, &mut emit)
    }

    /// Not generic, so that it is compiled once instead of once for each pass.
    fn replay_dyn<'b>(
        &'b self,
        graph: &Graph,
        inputs: &[Val<'b>],
        emit: &mut Emit<'_, 'b>,
    ) -> Result<Vec<Val<'b>>> {
        let outer_origin = self.origin();
        let mut copies = Copies(vec![None; graph.value_count()]);
        copies.set(&graph.inputs, inputs);
        for node in graph.nodes() {
            self.set_origin(node.origin.clone());
            let outputs = emit(node, &copies.get(&node.inputs)?);
            // The builder's failure came first, and may be the cause of an error from `emit`.
            self.check()?;
            copies.set(&node.outputs, &outputs?);
        }
        self.set_origin(outer_origin);
        copies.get(&graph.outputs)
    }
}

/// Gives the values that stand for a node's outputs, from those that stand for its inputs.
type Emit<'a, 'b> = dyn FnMut(&Node, &[Val<'b>]) -> Result<Vec<Val<'b>>> + 'a;

/// For each value of a graph that is replayed, the new value that stands for it.
struct Copies<'b>(Vec<Option<Val<'b>>>);

impl<'b> Copies<'b> {
    fn set(&mut self, originals: &[ValueId], copies: &[Val<'b>]) {
        for (original, &copy) in originals.iter().zip(copies) {
            self.0[original.index()] = Some(copy);
        }
    }

    fn get(&self, originals: &[ValueId]) -> Result<Vec<Val<'b>>> {
        let copies: Option<_> = originals.iter().map(|original| self.0[original.index()]).collect();
        copies.ok_or_else(|| error!(Internal, "a rewrite dropped a value that is used"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matrix(builder: &Builder) -> Val<'_> {
        builder.input(TensorType::known(DType::F32, &[2, 3]))
    }

    #[test]
    fn the_first_failure_wins_and_nothing_is_added_after_it() {
        let builder = Builder::default();
        let x = matrix(&builder);
        let result = builder.attempt(|| {
            let product = x.matmul(x);
            let [_rows, _columns] = (product + x.transpose()).dims()?;
            Ok(())
        });
        assert!(result.unwrap_err().to_string().starts_with("cannot multiply"));
        assert!(builder.graph().nodes().is_empty());
    }

    #[test]
    fn a_builder_goes_on_after_a_failed_attempt() {
        let builder = Builder::default();
        let x = matrix(&builder);
        assert!(builder.attempt(|| Ok(x.matmul(x))).is_err());
        let graph = builder.finish(&[-x]).unwrap();
        assert_eq!(graph.inputs, [x.id]);
        assert_eq!(graph.nodes().len(), 1);
    }

    #[test]
    fn an_attempt_leaves_an_earlier_failure_in_place() {
        let builder = Builder::default();
        let x = matrix(&builder);
        x.matmul(x);
        assert!(builder.attempt(|| Ok(())).is_err());
        assert!(builder.check().is_err());
    }
}
