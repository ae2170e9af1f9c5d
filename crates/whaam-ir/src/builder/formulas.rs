//! Short formulas over [`Val`] that several lowerings share.

use super::val::Operand;
use crate::{
    Binary, Builder, Combine, DType, Dim, Op, Result, Span, TensorType, Unary, Val, element_count,
};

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

    /// `self <= other`.
    pub fn at_most(self, other: impl Operand<'b>) -> Self {
        self.binary(Binary::LessEqual, other)
    }

    /// `self >= other`.
    pub fn at_least(self, other: impl Operand<'b>) -> Self {
        other.beside(self).at_most(self)
    }

    /// Whether `0 <= self < len`.
    pub fn is_within(self, len: impl Operand<'b>) -> Self {
        self.at_least(0.0) & self.less(len)
    }

    /// Whether each element is NaN.
    pub fn is_nan(self) -> Self {
        !self.equal(self)
    }

    /// The remainder with the divisor's sign.
    pub fn modulo(self, divisor: impl Operand<'b>) -> Self {
        let divisor = divisor.beside(self);
        let remainder = self.binary(Binary::Rem, divisor);
        let has_its_sign = remainder.less(0.0).equal(divisor.less(0.0)) | remainder.equal(0.0);
        has_its_sign.select(remainder, remainder + divisor)
    }

    /// The same value, through which no gradient passes.
    pub fn detach(self) -> Self {
        self.apply(Op::StopGradient)
    }

    /// A float of fewer than 32 bits in single precision, and anything else as it is.
    pub fn widened(self) -> Self {
        if self.dtype().is_float() && self.dtype().size() < 4 {
            self.cast(DType::F32)
        } else {
            self
        }
    }

    /// This value, or a failure that blames the inputs unless `condition` holds everywhere.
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

    /// One position of `axis`, without that axis.
    pub fn layer(self, axis: usize, position: impl Into<Dim>) -> Self {
        self.narrow(axis, position, 1).squeeze(&[axis])
    }

    /// The shape with `len` on `axis`.
    pub fn shape_with(self, axis: usize, len: impl Into<Dim>) -> Vec<Dim> {
        let (mut shape, len) = (self.shape(), len.into());
        shape.iter_mut().skip(axis).take(1).for_each(|own| *own = len);
        shape
    }

    /// Replaces the `count` axes from `first` on by `dims`.
    pub fn regroup(self, first: usize, count: usize, dims: &[Dim]) -> Self {
        let mut shape = self.shape();
        shape
            .splice(first.min(self.rank())..(first + count).min(self.rank()), dims.iter().copied());
        self.reshape(&shape)
    }

    /// This vector, shaped to broadcast along `axis` of a tensor of `rank`.
    pub fn along(self, axis: usize, rank: usize) -> Self {
        let ones = std::iter::repeat_n(Dim::ONE, rank.saturating_sub(axis + 1));
        self.reshape(&[element_count(&self.shape())].into_iter().chain(ones).collect::<Vec<_>>())
    }

    /// Repeats each position of `axis` this many times in a row.
    pub fn repeat_each(self, axis: usize, times: Dim) -> Self {
        let single = self.unsqueeze(axis + 1);
        single
            .broadcast(&single.shape_with(axis + 1, times))
            .reshape(&self.shape_with(axis, self.dim(axis) * times))
    }

    /// Adds `fill` at both ends of `axis`. A negative amount cuts.
    pub fn pad(self, axis: usize, [before, after]: [Dim; 2], fill: impl Operand<'b>) -> Self {
        let [cut_before, cut_after] = [before, after].map(|pad| (pad * -1).maximum(Dim::ZERO));
        let shape = self.shape_with(axis, self.dim(axis) + before + after);
        let kept = self.narrow(
            axis,
            cut_before,
            (self.dim(axis) - cut_before - cut_after).maximum(Dim::ZERO),
        );
        if shape == kept.shape() {
            return kept;
        }
        let window = Span::new(axis, before.maximum(Dim::ZERO), kept.dim(axis));
        fill.beside(self).broadcast(&shape).update_slice(window, Combine::Replace, kept)
    }

    /// This tensor with its leading axes as one, and where `indices`, one for each, point on that axis.
    pub fn indexed_by(self, indices: &[Self], shape: &[Dim]) -> (Self, Self) {
        let origin = self.builder.scalar(DType::I64, 0.0);
        let mut axes = indices.iter().enumerate();
        let first = axes.next().map_or(origin, |(_, &index)| index);
        let flat = axes.fold(first, |flat, (axis, &index)| flat * self.dim(axis) + index);
        let count = element_count(&self.shape()[..indices.len().min(self.rank())]);
        (self.regroup(0, indices.len(), &[count]), flat.broadcast(shape))
    }

    /// [`indexed_by`](Self::indexed_by) for `indices` of this rank, which say where on `axis` to go.
    pub fn indexed_along(self, axis: usize, indices: Self) -> (Self, Self) {
        let shape = indices.shape();
        let index =
            |own: usize| if own == axis { indices } else { self.builder.positions(&shape, own) };
        self.indexed_by(&(0..shape.len()).map(index).collect::<Vec<_>>(), &shape)
    }

    /// The elements that such indices point to.
    pub fn take_along(self, axis: usize, indices: Self) -> Self {
        let (elements, flat) = self.indexed_along(axis, indices);
        elements.gather(0, flat)
    }

    /// See [`Op::ScatterAdd`].
    pub fn scatter_add(self, axis: usize, indices: Self, updates: Self) -> Self {
        self.builder.op(Op::ScatterAdd(axis), &[self, indices, updates])
    }
}

impl Builder {
    /// The int64 vector `0, 1, ...` of this length.
    pub fn iota(&self, len: impl Into<Dim>) -> Val<'_> {
        self.op(Op::Iota(len.into()), &[])
    }

    /// A tensor of this type and shape with `value` everywhere.
    pub fn filled(&self, dtype: DType, shape: &[Dim], value: f64) -> Val<'_> {
        self.full(&TensorType::new(dtype, shape), value)
    }

    /// Runs `body` on each iteration's number, the `carried` values and the `captures`. It gives the
    /// next carried values and then what is stacked. So does this, at the end.
    pub fn repeat<'b>(
        &'b self,
        count: Dim,
        carried: &[Val<'b>],
        captures: &[Val<'b>],
        body: impl for<'r> FnOnce(Val<'r>, &[Val<'r>], &[Val<'r>]) -> Result<Vec<Val<'r>>>,
    ) -> Result<Vec<Val<'b>>> {
        let (inputs, carried) = ([carried, captures].concat(), carried.len());
        let types =
            std::iter::once(TensorType::new(DType::I64, [])).chain(inputs.iter().map(|x| x.ty()));
        let region = self.region(types, |_, x| body(x[0], &x[1..=carried], &x[1 + carried..]))?;
        let region = region.sliced(&region.outputs).into();
        let outputs = self.node(Op::Loop { count, carried }, &inputs, vec![region]);
        self.check().map(|()| outputs)
    }
}
