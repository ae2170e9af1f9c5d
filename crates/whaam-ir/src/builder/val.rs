//! [`Val`], the handle of a value under construction, and the core ops as its methods.
//!
//! Each method adds the node of one core op, with the broadcasts that it needs. So `x * 2.0` adds a
//! constant of the type of `x`, a Broadcast to its shape, and a Mul. Longer formulas are in
//! `formulas.rs`.
//!
//! No method panics on a wrong rank or type. It leaves the complaint to the op's type rule, since
//! the value may be the placeholder that follows a failure (see the module above).

use std::ops;

use crate::{
    Activation, Binary, Builder, Combine, Composite, DType, Dim, Op, Reduction, Result, Shape,
    Span, Split, TensorType, Unary, ValueId, broadcast_shapes, element_count, error,
};

/// A value in a [`Builder`]. Binary operations broadcast, and take numbers as operands.
#[derive(Clone, Copy)]
pub struct Val<'b> {
    /// The builder that holds it.
    pub builder: &'b Builder,
    /// Its id there.
    pub id: ValueId,
}

/// A value, or a number that takes the element type of the other operand.
pub trait Operand<'b> {
    /// The value to combine with `other`.
    fn to_val(self, other: Val<'b>) -> Val<'b>;
}

impl<'b> Operand<'b> for Val<'b> {
    fn to_val(self, _: Val<'b>) -> Val<'b> {
        self
    }
}

impl<'b> Operand<'b> for f64 {
    fn to_val(self, other: Val<'b>) -> Val<'b> {
        other.builder.scalar(other.dtype(), self)
    }
}

impl<'b> Operand<'b> for Dim {
    fn to_val(self, other: Val<'b>) -> Val<'b> {
        match self.known() {
            Some(value) if other.dtype().is_float() => (value as f64).to_val(other),
            _ => other.builder.dim_value(self).cast(other.dtype()),
        }
    }
}

impl PartialEq for Val<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

/// The type of a value.
impl Val<'_> {
    /// The element type and shape.
    pub fn ty(self) -> TensorType {
        self.builder.graph().ty(self.id).clone()
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.builder.graph().ty(self.id).dtype
    }

    /// The length of each axis.
    pub fn shape(self) -> Shape {
        self.ty().shape
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.builder.graph().ty(self.id).rank()
    }

    /// The last axis, or 0 for a scalar.
    pub fn last_axis(self) -> usize {
        self.axis_from_end(1)
    }

    /// The axis that NumPy calls `-count`, or 0 if there are too few axes.
    pub fn axis_from_end(self, count: usize) -> usize {
        self.rank().saturating_sub(count)
    }

    /// The length of `axis`, or 1 if there is no such axis.
    pub fn dim(self, axis: usize) -> Dim {
        self.builder.graph().ty(self.id).shape.get(axis).copied().unwrap_or(Dim::ONE)
    }

    /// The length of the last axis, or 1 for a scalar.
    pub fn last_dim(self) -> Dim {
        self.dim(self.last_axis())
    }

    /// The lengths of the axes before `end`, as far as there are any.
    pub fn dims_before(self, end: usize) -> Vec<Dim> {
        self.shape().into_iter().take(end).collect()
    }

    /// The lengths of the axes from `first` on, as far as there are any.
    pub fn dims_from(self, first: usize) -> Vec<Dim> {
        self.shape().into_iter().skip(first).collect()
    }

    /// The lengths of exactly `N` axes, to destructure: `let [rows, columns] = matrix.dims()?`.
    /// It fails for another rank, and on a builder that has failed.
    pub fn dims<const N: usize>(self) -> Result<[Dim; N]> {
        self.builder.check()?;
        self.shape().try_into().map_err(|_| error!(Model, "expected {N} axes, found {}", self.ty()))
    }
}

/// Where a value comes from, for passes that match patterns.
impl Val<'_> {
    /// The op and operands of the node whose first output this is.
    pub fn definition(self) -> Option<(Op, Vec<Self>)> {
        let graph = self.builder.graph();
        let node = graph.producer(self.id).filter(|node| node.outputs[0] == self.id)?;
        let operands = node.inputs.iter().map(|&id| self.builder.val(id)).collect();
        Some((node.op.clone(), operands))
    }

    /// The operands, if this is the first output of `op`.
    pub fn operands_of<const N: usize>(self, op: impl Into<Op>) -> Option<[Self; N]> {
        let (producer, operands) = self.definition()?;
        if producer == op.into() { operands.try_into().ok() } else { None }
    }

    /// The number, if this is one float constant repeated.
    pub fn as_number(self) -> Option<f64> {
        match self.definition()? {
            (Op::Const(tensor), _) if tensor.count() == 1 && tensor.dtype().is_float() => {
                Some(tensor.floats()[0])
            }
            (Op::Broadcast(_) | Op::Reshape(_), operands) => operands[0].as_number(),
            _ => None,
        }
    }
}

/// Elementwise operations.
impl<'b> Val<'b> {
    /// Applies an op that has this as its only input.
    pub fn apply(self, op: impl Into<Op>) -> Self {
        self.builder.op(op, &[self])
    }

    /// `function(self, other)`.
    pub fn binary(self, function: Binary, other: impl Operand<'b>) -> Self {
        self.elementwise(function.into(), &[self, other.to_val(self)])
    }

    /// `self < other`.
    pub fn less(self, other: impl Operand<'b>) -> Self {
        self.binary(Binary::Less, other)
    }

    /// `self > other`.
    pub fn greater(self, other: impl Operand<'b>) -> Self {
        other.to_val(self).less(self)
    }

    /// `self == other`.
    pub fn equal(self, other: impl Operand<'b>) -> Self {
        self.binary(Binary::Equal, other)
    }

    /// The larger of the two.
    pub fn max(self, other: impl Operand<'b>) -> Self {
        self.binary(Binary::Max, other)
    }

    /// The smaller of the two.
    pub fn min(self, other: impl Operand<'b>) -> Self {
        self.binary(Binary::Min, other)
    }

    /// `then` where this holds, else `otherwise`.
    pub fn select(self, then: Self, otherwise: impl Operand<'b>) -> Self {
        self.elementwise(Op::Select, &[self, then, otherwise.to_val(then)])
    }

    /// Converts each element.
    pub fn cast(self, dtype: DType) -> Self {
        if dtype == self.dtype() { self } else { self.apply(Op::Cast(dtype)) }
    }

    /// Zeros of the same type and shape.
    pub fn zeros_like(self) -> Self {
        self.builder.full(&self.ty(), 0.0)
    }

    /// Adds `op`. Core ops want operands of one shape, so each is broadcast to it first.
    fn elementwise(self, op: Op, operands: &[Self]) -> Self {
        let mut shape = Shape::new();
        for operand in operands {
            shape = match broadcast_shapes(&shape, &operand.shape()) {
                Ok(shape) => shape,
                Err(error) => return self.builder.fail(error),
            };
        }
        let operands: Vec<_> = operands.iter().map(|operand| operand.broadcast(&shape)).collect();
        self.builder.op(op, &operands)
    }
}

/// Views and data movement. A view that changes nothing adds no node.
impl Val<'_> {
    /// The same elements under another shape.
    pub fn reshape(self, shape: &[Dim]) -> Self {
        if shape == self.shape() { self } else { self.apply(Op::Reshape(shape.to_vec())) }
    }

    /// Stretches to `shape`.
    pub fn broadcast(self, shape: &[Dim]) -> Self {
        if shape == self.shape() { self } else { self.apply(Op::Broadcast(shape.to_vec())) }
    }

    /// Axis `i` of the result is axis `axes[i]`.
    pub fn permute(self, axes: &[usize]) -> Self {
        let is_identity = axes.iter().copied().eq(0..self.rank());
        if is_identity { self } else { self.apply(Op::Permute(axes.to_vec())) }
    }

    /// Moves axis `from` to position `to`.
    pub fn move_axis(self, from: usize, to: usize) -> Self {
        let mut axes: Vec<_> = (0..self.rank()).filter(|&axis| axis != from).collect();
        axes.insert(to.min(axes.len()), from);
        self.permute(&axes)
    }

    /// Swaps the last two axes.
    pub fn transpose(self) -> Self {
        self.move_axis(self.last_axis(), self.axis_from_end(2))
    }

    /// Inserts an axis of length 1.
    pub fn unsqueeze(self, axis: usize) -> Self {
        let mut shape = self.shape();
        shape.insert(axis.min(shape.len()), Dim::ONE);
        self.reshape(&shape)
    }

    /// Removes these axes, which have length 1.
    pub fn squeeze(self, axes: &[usize]) -> Self {
        let kept = (0..self.rank()).filter(|axis| !axes.contains(axis));
        self.reshape(&kept.map(|axis| self.dim(axis)).collect::<Shape>())
    }

    /// A matrix whose rows are the axes before `axis`, and whose columns are the rest.
    pub fn flatten(self, axis: usize) -> Self {
        let rows = element_count(&self.dims_before(axis));
        let columns = element_count(&self.dims_from(axis));
        self.reshape(&[rows, columns])
    }

    /// The positions of `span`.
    pub fn slice(self, span: Span) -> Self {
        let whole_axis = Span::new(span.axis, 0, self.dim(span.axis));
        if span.axis < self.rank() && span == whole_axis {
            return self;
        }
        self.apply(Op::Slice(span))
    }

    /// Reverses `axis`.
    pub fn flip(self, axis: usize) -> Self {
        let len = self.dim(axis);
        self.slice(Span { axis, start: len - 1, len, step: -1 })
    }

    /// Splits `axis` into `N` equal parts.
    pub fn chunks<const N: usize>(self, axis: usize) -> [Self; N] {
        let len = self.dim(axis).floor_div(N.into());
        std::array::from_fn(|part| self.slice(Span::new(axis, len * part, len)))
    }

    /// This with `update` combined into `span`.
    pub fn update_slice(self, span: Span, combine: Combine, update: Self) -> Self {
        self.builder.op(Op::UpdateSlice(span, combine), &[self, update])
    }

    /// See [`Op::Gather`].
    pub fn gather(self, axis: usize, indices: Self) -> Self {
        self.builder.op(Op::Gather(axis), &[self, indices])
    }

    /// See [`Op::ScatterAdd`].
    pub fn scatter_add(self, axis: usize, indices: Self, updates: Self) -> Self {
        self.builder.op(Op::ScatterAdd(axis), &[self, indices, updates])
    }
}

/// Reductions and matmuls.
impl Val<'_> {
    /// Reduces the ascending `axes` to length 1.
    pub fn reduce(self, reduction: Reduction, axes: &[usize]) -> Self {
        if axes.is_empty() { self } else { self.apply(Op::Reduce(reduction, axes.to_vec())) }
    }

    /// Sums the ascending `axes` to length 1.
    pub fn sum(self, axes: &[usize]) -> Self {
        self.reduce(Reduction::Sum, axes)
    }

    /// Averages the ascending `axes` to length 1.
    pub fn mean(self, axes: &[usize]) -> Self {
        let lens: Shape = axes.iter().map(|&axis| self.dim(axis)).collect();
        self.sum(axes) / element_count(&lens)
    }

    /// Undoes a broadcast from `shape` by summing.
    pub fn sum_to(self, shape: &[Dim]) -> Self {
        if shape == self.shape() { self } else { self.apply(Op::SumTo(shape.to_vec())) }
    }

    /// See [`Op::MatMul`].
    pub fn matmul(self, other: Self) -> Self {
        self.split_matmul(other, None)
    }

    /// A matmul that is to be computed in pieces, to save memory.
    pub fn split_matmul(self, other: Self, split: Option<Split>) -> Self {
        // The op itself takes a narrow weight, for which there is no gradient rule.
        if self.dtype() != other.dtype() {
            let mismatch = error!(Model, "cannot multiply {} by {}", self.ty(), other.ty());
            return self.builder.fail(mismatch);
        }
        self.builder.op(Op::MatMul(split), &[self, other])
    }
}

/// Implements Rust's binary operators, with a number allowed on either side. Each row is the
/// operator's trait, its method, and the [`Binary`] function that it stands for.
macro_rules! operators {
    ($($operator:ident $method:ident $function:ident),+) => {$(
        impl<'b, T: Operand<'b>> ops::$operator<T> for Val<'b> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$function, other)
            }
        }

        impl<'b> ops::$operator<Val<'b>> for f64 {
            type Output = Val<'b>;

            fn $method(self, other: Val<'b>) -> Val<'b> {
                self.to_val(other).binary(Binary::$function, other)
            }
        }
    )+};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or);

impl ops::Neg for Val<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(Unary::Neg)
    }
}

impl ops::Not for Val<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.apply(Unary::Not)
    }
}

impl From<Unary> for Op {
    fn from(function: Unary) -> Self {
        Self::Unary(function)
    }
}

impl From<Binary> for Op {
    fn from(function: Binary) -> Self {
        Self::Binary(function)
    }
}

impl From<Composite> for Op {
    fn from(composite: Composite) -> Self {
        Self::Composite(composite)
    }
}

impl From<Activation> for Op {
    fn from(function: Activation) -> Self {
        Composite::Activation(function).into()
    }
}
