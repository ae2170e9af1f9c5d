//! Vector routines over runs of floats. Truth values are 0 and 1.

use std::cell::Cell;
use std::marker::PhantomData;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use fearless_simd::prelude::*;

use crate::Isa;
use crate::simd::isa::Target;
use crate::simd::math;

/// A function of one float.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the variants are the functions' usual names")]
pub enum Unary {
    Neg,
    Abs,
    Floor,
    Ceil,
    Round,
    Sqrt,
    Exp,
    Sin,
    Cos,
    Tanh,
    Erf,
    Not,
    Clamp(f32, f32),
    Sigmoid,
    Silu,
    Gelu,
    GeluTanh,
    /// A function too rare to have a vector routine.
    Scalar(fn(f32) -> f32),
}

/// A function of two floats. A gradient takes what its function saved, then the incoming gradient.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the variants are the functions' usual names")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
    Equal,
    Less,
    LessEqual,
    /// Takes the output.
    ReluGrad,
    /// Takes the output.
    ClampGrad(f32, f32),
    /// Takes the output.
    SigmoidGrad,
    SiluGrad,
    GeluGrad,
    GeluTanhGrad,
    /// A function too rare to have a vector routine.
    Scalar(fn(f32, f32) -> f32),
}

/// A run of floats that may be an operand and the result at once.
type Run = [Cell<f32>];

fn writable(values: &mut [f32]) -> &Run {
    Cell::from_mut(values).as_slice_of_cells()
}

/// An operand, which is either read-only or the result itself.
#[derive(Clone, Copy)]
struct Source<'a>(*const f32, usize, PhantomData<&'a [f32]>);

impl<'a> Source<'a> {
    fn of(values: &'a [f32]) -> Self {
        Self(values.as_ptr(), values.len(), PhantomData)
    }

    fn same_as(out: &'a Run) -> Self {
        Self(out.as_ptr().cast(), out.len(), PhantomData)
    }
}

/// Stores `$result` for each vector of the named sources.
macro_rules! map {
    ($t:ident, $out:ident, |$($x:ident),+| $result:expr) => {{
        assert!($($x.1 >= $out.len())&&+);
        for_vectors!(T, $out.len(), |at, lanes| {
            // SAFETY: the length was checked, and each slice is gone before anything is written.
            $(let $x = $t.load(unsafe { from_raw_parts($x.0.add(at), lanes) }, 0, lanes);)+
            let result = $result;
            // SAFETY: cells may be written through a shared reference, and no other slice is in use.
            let out = unsafe { from_raw_parts_mut($out.as_ptr().cast::<f32>().cast_mut().add(at), lanes) };
            $t.store(result, out, 0, lanes)
        })
    }};
}

#[inline(always)]
fn each_lane<T: Target>(
    t: T,
    operands: [T::Vector; 2],
    function: impl Fn(f32, f32) -> f32,
) -> T::Vector {
    let (mut x, mut y) = ([0.0; 16], [0.0; 16]);
    t.store(operands[0], &mut x, 0, T::LANES);
    t.store(operands[1], &mut y, 0, T::LANES);
    x[..T::LANES].iter_mut().zip(y).for_each(|(x, y)| *x = function(*x, y));
    t.load(&x, 0, T::LANES)
}

/// Each lane's result depends on that lane alone, however the work is split.
#[inline(always)]
fn wave<T: Target>(t: T, x: T::Vector, quarters: f32, exact: fn(f32) -> f32) -> T::Vector {
    let (near, is_far) = (math::sine(t, x, quarters), x.abs().simd_gt(math::LARGEST_ANGLE));
    if is_far.any_true() {
        is_far.select(each_lane(t, [x, x], |x, _| exact(x)), near)
    } else {
        near
    }
}

impl Unary {
    /// `out = f(x)`, where `None` stands for what `out` holds.
    pub fn apply(self, isa: Isa, x: Option<&[f32]>, out: &mut [f32]) {
        let (x, out) = (x.map(Source::of), writable(out));
        let x = x.unwrap_or(Source::same_as(out));
        vectorized!(isa, |t| self.apply_with(t, x, out));
    }

    #[inline(always)]
    fn apply_with<T: Target>(self, t: T, x: Source<'_>, out: &Run) {
        match self {
            Self::Neg => map!(t, out, |x| -x),
            Self::Abs => map!(t, out, |x| x.abs()),
            Self::Floor => map!(t, out, |x| x.floor()),
            Self::Ceil => map!(t, out, |x| x.ceil()),
            Self::Round => map!(t, out, |x| x.round_ties_even()),
            Self::Sqrt => map!(t, out, |x| x.sqrt()),
            Self::Exp => map!(t, out, |x| math::exp(t, x)),
            Self::Sin => map!(t, out, |x| wave(t, x, 0.0, f32::sin)),
            Self::Cos => map!(t, out, |x| wave(t, x, 1.0, f32::cos)),
            Self::Tanh => map!(t, out, |x| math::tanh(t, x)),
            Self::Erf => map!(t, out, |x| math::erf(t, x)),
            Self::Not => map!(t, out, |x| t.splat(1.0) - x),
            Self::Clamp(low, high) => map!(t, out, |x| {
                let x = x.simd_lt(low).select(t.splat(low), x);
                x.simd_gt(high).select(t.splat(high), x)
            }),
            Self::Sigmoid => map!(t, out, |x| math::sigmoid(t, x)),
            Self::Silu => map!(t, out, |x| x * math::sigmoid(t, x)),
            Self::Gelu => map!(t, out, |x| x * math::gelu_gate(t, x).0),
            Self::GeluTanh => map!(t, out, |x| x * math::gelu_tanh_gate(t, x).0),
            Self::Scalar(function) => map!(t, out, |x| each_lane(t, [x, x], |x, _| function(x))),
        }
    }
}

impl Binary {
    /// `out = f(x, y)`, where `None` stands for what `out` holds.
    pub fn apply(self, isa: Isa, operands: [Option<&[f32]>; 2], out: &mut [f32]) {
        let out = writable(out);
        let [x, y] = operands.map(|x| x.map_or(Source::same_as(out), Source::of));
        vectorized!(isa, |t| self.apply_with(t, x, y, out));
    }

    #[inline(always)]
    fn apply_with<T: Target>(self, t: T, x: Source<'_>, y: Source<'_>, out: &Run) {
        let (zero, one) = (t.splat(0.0), t.splat(1.0));
        match self {
            Self::Add => map!(t, out, |x, y| x + y),
            Self::Sub => map!(t, out, |x, y| x - y),
            Self::Mul => map!(t, out, |x, y| x * y),
            Self::Div => map!(t, out, |x, y| x / y),
            Self::Min => map!(t, out, |x, y| (x.simd_le(y) | x.is_nan()).select(x, y)),
            Self::Max => map!(t, out, |x, y| math::maximum::<T>(x, y)),
            Self::Equal => map!(t, out, |x, y| x.simd_eq(y).select(one, zero)),
            Self::Less => map!(t, out, |x, y| x.simd_lt(y).select(one, zero)),
            Self::LessEqual => map!(t, out, |x, y| x.simd_le(y).select(one, zero)),
            Self::ReluGrad => map!(t, out, |x, y| x.simd_gt(zero).select(y, zero)),
            Self::ClampGrad(low, high) => {
                map!(t, out, |x, y| (x.simd_gt(low) & x.simd_lt(high)).select(y, zero));
            }
            Self::SigmoidGrad => map!(t, out, |x, y| y * x * (one - x)),
            Self::SiluGrad => map!(t, out, |x, y| {
                let gate = math::sigmoid(t, x);
                y * gate * x.mul_add(one - gate, one)
            }),
            Self::GeluGrad => map!(t, out, |x, y| {
                let (gate, slope) = math::gelu_gate(t, x);
                y * x.mul_add(slope, gate)
            }),
            Self::GeluTanhGrad => map!(t, out, |x, y| {
                let (gate, slope) = math::gelu_tanh_gate(t, x);
                y * x.mul_add(slope, gate)
            }),
            Self::Scalar(function) => map!(t, out, |x, y| each_lane(t, [x, y], function)),
        }
    }
}

/// `out = condition ? x : y`.
pub fn select(isa: Isa, condition: &[f32], x: &[f32], y: &[f32], out: &mut [f32]) {
    #[inline(always)]
    fn select_with<T: Target>(t: T, [condition, x, y]: [Source<'_>; 3], out: &Run) {
        map!(t, out, |condition, x, y| condition.simd_eq(0.0).select(y, x));
    }
    vectorized!(isa, |t| select_with(t, [condition, x, y].map(Source::of), writable(out)));
}
