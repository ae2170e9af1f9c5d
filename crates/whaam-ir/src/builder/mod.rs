//! Appends nodes to a graph.

mod ctc;
mod formulas;
pub(crate) mod val;

use std::cell::{Cell, Ref, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use crate::{
    DType, Dim, Error, Graph, Node, Op, Origin, Region, Result, Tensor, TensorType, Val, ValueId,
};

/// A graph under construction.
///
/// Formulas read best without `?`, so the first failure is kept, and [`check`](Self::check) or
/// [`finish`](Self::finish) returns it. Until then, values that follow from it are placeholders.
#[derive(Default)]
pub struct Builder {
    graph: RefCell<Graph>,
    origin: RefCell<Origin>,
    failure: RefCell<Option<Error>>,
    is_attempting: Cell<bool>,
}

/// Unwinds from a failure to [`Builder::attempt`].
struct Abandoned;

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

    /// The first failure so far.
    pub fn check(&self) -> Result<()> {
        self.failure.borrow().clone().map_or(Ok(()), Err)
    }

    /// Takes the graph out, with these outputs.
    pub fn finish(&self, outputs: &[Val<'_>]) -> Result<Graph> {
        self.check()?;
        let mut graph = self.graph.take();
        graph.outputs = outputs.iter().map(|output| output.id).collect();
        Ok(graph)
    }

    /// Adds an input.
    pub fn input(&self, ty: TensorType) -> Val<'_> {
        self.val(self.graph.borrow_mut().push_input(ty))
    }

    /// Adds inputs of the same types as those of `graph`.
    pub fn inputs_like(&self, graph: &Graph) -> Vec<Val<'_>> {
        graph.inputs.iter().map(|&input| self.input(graph.ty(input).clone())).collect()
    }

    /// Adds a node. After a failure there are no outputs.
    pub fn node(&self, op: Op, inputs: &[Val<'_>], regions: Vec<Region>) -> Vec<Val<'_>> {
        let mut graph = self.graph.borrow_mut();
        let input_types: Vec<_> = inputs.iter().map(|input| graph.ty(input.id)).collect();
        match op.infer(&input_types, &regions) {
            Ok(types) if types.is_empty() => Vec::new(),
            Ok(types) => {
                let inputs = inputs.iter().map(|input| input.id).collect();
                let node = Node { op, inputs, outputs: Vec::new(), regions, origin: self.origin() };
                graph.push_node(node, types).iter().map(|&id| self.val(id)).collect()
            }
            Err(error) => {
                self.record(error);
                Vec::new()
            }
        }
    }

    /// Adds a node with `N` outputs and no region.
    pub fn ops<const N: usize>(&self, op: impl Into<Op>, inputs: &[Val<'_>]) -> [Val<'_>; N] {
        let outputs = self.node(op.into(), inputs, Vec::new());
        std::array::from_fn(|index| {
            outputs.get(index).copied().unwrap_or_else(|| self.placeholder())
        })
    }

    /// Adds a node with one output and no region.
    pub fn op(&self, op: impl Into<Op>, inputs: &[Val<'_>]) -> Val<'_> {
        self.ops::<1>(op, inputs)[0]
    }

    /// Adds a constant.
    pub fn constant(&self, tensor: Tensor) -> Val<'_> {
        self.op(Op::Const(tensor), &[])
    }

    /// Adds a constant of rank 0. One that is no real number is zero or empty.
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

    /// The value of `dim` as an int64 of rank 0.
    pub fn dim_value(&self, dim: Dim) -> Val<'_> {
        self.op(Op::Dims { shape: Vec::new(), values: vec![dim] }, &[])
    }

    /// The int64 positions along `axis`, shaped to broadcast against `shape`.
    pub fn positions(&self, shape: &[Dim], axis: usize) -> Val<'_> {
        self.iota(shape.get(axis).copied().unwrap_or(Dim::ONE)).along(axis, shape.len())
    }

    /// Joins `parts` along `axis`.
    pub fn concat<'b>(&'b self, parts: &[Val<'b>], axis: usize) -> Val<'b> {
        match parts {
            [only] if axis < only.rank() => *only,
            _ => self.op(Op::Concat(axis), parts),
        }
    }

    /// Builds a region with inputs of the given types.
    pub fn region(
        &self,
        inputs: impl IntoIterator<Item = TensorType>,
        body: impl for<'r> FnOnce(&'r Builder, &[Val<'r>]) -> Result<Vec<Val<'r>>>,
    ) -> Result<Region> {
        let inner = Self::default();
        inner.set_origin(self.origin());
        let inputs: Vec<_> = inputs.into_iter().map(|ty| inner.input(ty)).collect();
        let outputs = inner.attempt(|| body(&inner, &inputs))?;
        Ok(Arc::new(inner.finish(&outputs)?))
    }

    /// Copies the nodes of `graph`, applied to `inputs`, and returns its outputs.
    pub fn inline<'b>(&'b self, graph: &Graph, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        self.replay(graph, inputs, |node, inputs| Ok(self.copy(node, inputs)))
    }

    /// Adds a node like `node` on other inputs.
    pub fn copy(&self, node: &Node, inputs: &[Val<'_>]) -> Vec<Val<'_>> {
        self.node(node.op.clone(), inputs, node.regions.clone())
    }

    /// Like [`inline`](Self::inline), but `emit` says what each node becomes. New nodes inherit
    /// the origin of the one that they stand for.
    pub fn replay<'b>(
        &'b self,
        graph: &Graph,
        inputs: &[Val<'b>],
        mut emit: impl FnMut(&Node, &[Val<'b>]) -> Result<Vec<Val<'b>>>,
    ) -> Result<Vec<Val<'b>>> {
        let outer = self.origin();
        let mut renamed = vec![None; graph.value_count()];
        graph.inputs.iter().zip(inputs).for_each(|(old, &new)| renamed[old.index()] = Some(new));
        let look_up = |renamed: &[Option<Val<'b>>], values: &[ValueId]| {
            let found: Option<Vec<_>> = values.iter().map(|value| renamed[value.index()]).collect();
            found.ok_or_else(|| crate::error!(Internal, "a rewrite dropped a value that is used"))
        };
        for node in graph.nodes() {
            self.set_origin(node.origin.clone());
            let outputs = emit(node, &look_up(&renamed, &node.inputs)?)?;
            self.check()?;
            node.outputs
                .iter()
                .zip(outputs)
                .for_each(|(old, new)| renamed[old.index()] = Some(new));
        }
        self.set_origin(outer);
        look_up(&renamed, &graph.outputs)
    }

    /// Runs `build` up to this builder's first failure, which is returned and forgotten. So formulas
    /// on untrusted input never meet a placeholder, which has lost its axes.
    pub fn attempt<T>(&self, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let outer = self.is_attempting.replace(true);
        let result = catch_unwind(AssertUnwindSafe(build));
        self.is_attempting.set(outer);
        match (result, self.failure.take()) {
            (Err(panic), _) if !panic.is::<Abandoned>() => resume_unwind(panic),
            (_, Some(failure)) => Err(failure),
            (result, None) => result.unwrap_or_else(|panic| resume_unwind(panic)),
        }
    }

    /// Records a failure and returns a placeholder.
    pub fn fail(&self, error: Error) -> Val<'_> {
        self.record(error);
        self.placeholder()
    }

    fn record(&self, error: Error) {
        self.failure.borrow_mut().get_or_insert_with(|| self.origin().blame(error));
        if cfg!(panic = "unwind") && self.is_attempting.get() {
            // Unlike a panic, this prints nothing.
            resume_unwind(Box::new(Abandoned));
        }
    }

    fn placeholder(&self) -> Val<'_> {
        self.record(crate::error!(Internal, "a node has fewer outputs than were asked for"));
        self.input(TensorType::new(DType::F32, []))
    }
}
