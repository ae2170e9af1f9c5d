//! Short formulas over [`Val`] that several lowerings and gradient rules share.
//!
//! They give everyday names, mostly NumPy's and PyTorch's, to what takes a few core ops: `pad`,
//! `narrow`, `take_along` and so on. Like the methods in `val.rs`, they never panic on a wrong rank.

use super::val::Operand;
use crate::{Binary, Combine, DType, Dim, Op, Span, Unary, Val, element_count};

/// Elementwise formulas.
impl<'b> Val<'b> {
    /// `|x|`.
    pub fn abs(self) -> Self {
        self.apply(Unary::Abs)
    }

    /// `exp(x)`.
    pub fn exp(self) -> Self {
        self.apply(Unary::Exp)
    }

    /// The natural logarithm.
    pub fn log(self) -> Self {
        self.apply(Unary::Log)
    }

    /// The square root.
    pub fn sqrt(self) -> Self {
        self.apply(Unary::Sqrt)
    }

    /// The next whole number downwards.
    pub fn floor(self) -> Self {
        self.apply(Unary::Floor)
    }

    /// `self` to a power.
    pub fn pow(self, exponent: impl Operand<'b>) -> Self {
        self.binary(Binary::Pow, exponent)
    }

    /// `log(1 + exp(x))`, in a form that cannot overflow and has the right gradient at 0.
    pub fn softplus(self) -> Self {
        let is_positive = self.greater(0.0);
        let relu = is_positive.select(self, 0.0);
        let minus_magnitude = is_positive.select(-self, self);
        relu + minus_magnitude.exp().apply(Unary::Log1p)
    }

    /// `self <= other`.
    pub fn at_most(self, other: impl Operand<'b>) -> Self {
        self.binary(Binary::LessEqual, other)
    }

    /// `self >= other`.
    pub fn at_least(self, other: impl Operand<'b>) -> Self {
        other.to_val(self).at_most(self)
    }

    /// Whether `0 <= self < len`.
    pub fn is_within(self, len: impl Operand<'b>) -> Self {
        self.at_least(0.0) & self.less(len)
    }

    /// Whether each element is NaN.
    pub fn is_nan(self) -> Self {
        !self.equal(self)
    }

    /// The remainder with the divisor's sign, as Python's `%` gives it.
    pub fn modulo(self, divisor: impl Operand<'b>) -> Self {
        let divisor = divisor.to_val(self);
        // This remainder has the dividend's sign, as in C.
        let remainder = self.binary(Binary::Rem, divisor);
        let is_right = remainder.less(0.0).equal(divisor.less(0.0)) | remainder.equal(0.0);
        is_right.select(remainder, remainder + divisor)
    }

    /// The same value, through which no gradient passes.
    pub fn detach(self) -> Self {
        self.apply(Op::StopGradient)
    }

    /// A float of fewer than 32 bits in single precision, and anything else as it is.
    pub fn widened(self) -> Self {
        let is_narrow_float = self.dtype().is_float() && self.dtype().size() < 4;
        if is_narrow_float { self.cast(DType::F32) } else { self }
    }

    /// This value, provided that `condition` holds everywhere. If it does not, the run fails with
    /// `message`, and blames the inputs.
    pub fn provided(self, condition: Self, message: impl Into<String>) -> Self {
        self.builder.op(Op::Assert { diverged: false, message: message.into() }, &[self, condition])
    }
}

/// Formulas that move elements.
impl<'b> Val<'b> {
    /// All elements as a vector.
    pub fn ravel(self) -> Self {
        self.reshape(&[element_count(&self.shape())])
    }

    /// `len` neighbouring positions of `axis`.
    pub fn narrow(self, axis: usize, start: impl Into<Dim>, len: impl Into<Dim>) -> Self {
        self.slice(Span::new(axis, start, len))
    }

    /// One position of `axis`, without that axis. `x.layer(1, 5)` is NumPy's `x[:, 5]`.
    pub fn layer(self, axis: usize, position: impl Into<Dim>) -> Self {
        self.narrow(axis, position, 1).squeeze(&[axis])
    }

    /// The shape with `len` on `axis`, if there is such an axis.
    pub fn shape_with(self, axis: usize, len: impl Into<Dim>) -> Vec<Dim> {
        let mut shape = self.shape();
        if let Some(dim) = shape.get_mut(axis) {
            *dim = len.into();
        }
        shape
    }

    /// Reshapes the `count` axes from `first` on to `dims`. For example, `regroup(1, 1, &[2, 3])`
    /// turns `[4, 6, 5]` into `[4, 2, 3, 5]`.
    pub fn regroup(self, first: usize, count: usize, dims: &[Dim]) -> Self {
        self.reshape(&[&self.dims_before(first), dims, &self.dims_from(first + count)].concat())
    }

    /// This vector, shaped to broadcast along `axis` of a tensor of `rank`. For example, a bias of
    /// `[channels]` along axis 1 of rank 4 is `[channels, 1, 1]`.
    pub fn along(self, axis: usize, rank: usize) -> Self {
        let later_axes = rank.saturating_sub(axis + 1);
        let mut shape = vec![Dim::ONE; 1 + later_axes];
        shape[0] = element_count(&self.shape());
        self.reshape(&shape)
    }

    /// Repeats each position of `axis` this many times in a row, as `numpy.repeat` does.
    pub fn repeat_each(self, axis: usize, times: Dim) -> Self {
        let single = self.unsqueeze(axis + 1);
        let repeated = single.broadcast(&single.shape_with(axis + 1, times));
        repeated.reshape(&self.shape_with(axis, self.dim(axis) * times))
    }

    /// Adds `fill` at both ends of `axis`. A negative amount cuts.
    pub fn pad(self, axis: usize, [before, after]: [Dim; 2], fill: impl Operand<'b>) -> Self {
        let cut_before = (before * -1).maximum(Dim::ZERO);
        let cut_after = (after * -1).maximum(Dim::ZERO);
        let kept_len = (self.dim(axis) - cut_before - cut_after).maximum(Dim::ZERO);
        let kept = self.narrow(axis, cut_before, kept_len);
        let shape = self.shape_with(axis, self.dim(axis) + before + after);
        if shape == kept.shape() {
            return kept;
        }
        let inside = Span::new(axis, before.maximum(Dim::ZERO), kept.dim(axis));
        fill.to_val(self).broadcast(&shape).update_slice(inside, Combine::Replace, kept)
    }

    /// NumPy's `self[indices[0], indices[1], ...]`, where all `indices` broadcast to `shape`.
    ///
    /// Gathers and scatters index one axis only, so the indexed axes are merged into one.
    pub fn indexed_by(self, indices: &[Self], shape: &[Dim]) -> FlatIndex<'b> {
        // Without indices there is one row, which is the whole tensor.
        let mut flat = self.builder.scalar(DType::I64, 0.0);
        for (axis, &index) in indices.iter().enumerate() {
            flat = if axis == 0 { index } else { flat * self.dim(axis) + index };
        }
        let row_count = element_count(&self.dims_before(indices.len()));
        let rows = self.regroup(0, indices.len(), &[row_count]);
        FlatIndex { rows, indices: flat.broadcast(shape) }
    }

    /// Like [`indexed_by`](Self::indexed_by), for `indices` of this tensor's rank. Each says where
    /// on `axis` to go, and keeps its position on the other axes.
    pub fn indexed_along(self, axis: usize, indices: Self) -> FlatIndex<'b> {
        let shape = indices.shape();
        let per_axis: Vec<_> = (0..shape.len())
            .map(
                |other| if other == axis { indices } else { self.builder.positions(&shape, other) },
            )
            .collect();
        self.indexed_by(&per_axis, &shape)
    }

    /// NumPy's `take_along_axis`.
    pub fn take_along(self, axis: usize, indices: Self) -> Self {
        self.indexed_along(axis, indices).gather()
    }
}

/// A tensor and indices into several of its axes, restated as indices into one.
#[derive(Clone, Copy)]
pub struct FlatIndex<'b> {
    /// The tensor, with the indexed axes merged into axis 0.
    pub rows: Val<'b>,
    /// Positions on that axis.
    pub indices: Val<'b>,
}

impl<'b> FlatIndex<'b> {
    /// The rows that the indices point to.
    pub fn gather(self) -> Val<'b> {
        self.rows.gather(0, self.indices)
    }
}
