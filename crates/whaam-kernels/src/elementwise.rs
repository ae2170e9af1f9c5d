//! Elementwise functions over slices of floats, which fused groups and epilogues are built from.
//!
//! Truth values are 0 and 1. An operand of `None` stands for what the output holds, so that each
//! function also works in place.

use std::marker::PhantomData;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use fearless_simd::prelude::*;

use crate::Isa;
use crate::simd::{MAX_LANES, Target, math};

/// A function of one float.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the variants are the functions' usual names")]
pub enum Unary {
    Neg,
    Abs,
    Floor,
    Ceil,
    /// Ties go to the even number.
    Round,
    RoundToBf16,
    Sqrt,
    Exp,
    Sin,
    Cos,
    Tanh,
    Erf,
    Not,
    /// Takes the lower and the upper bound.
    Clamp(f32, f32),
    Sigmoid,
    Silu,
    Gelu,
    GeluTanh,
    /// A function too rare to have a vector routine.
    Scalar(fn(f32) -> f32),
}

/// A function of two floats. A gradient takes its function's input, unless it says otherwise, and
/// then the incoming gradient.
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
    /// Takes the output of Relu.
    ReluGrad,
    /// Takes the output of a clamp to these bounds.
    ClampGrad(f32, f32),
    /// Takes the output of the sigmoid.
    SigmoidGrad,
    SiluGrad,
    GeluGrad,
    GeluTanhGrad,
    /// A function too rare to have a vector routine.
    Scalar(fn(f32, f32) -> f32),
}

/// `N` inputs and an output that all have `len` floats. They are pointers because an input may be
/// the output itself.
struct Buffers<'a, const N: usize> {
    inputs: [*const f32; N],
    out: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a, const N: usize> Buffers<'a, N> {
    #[inline(always)]
    fn new(inputs: [Option<&'a [f32]>; N], out: &'a mut [f32]) -> Self {
        let len = out.len();
        let out = out.as_mut_ptr();
        let mut pointers = [out.cast_const(); N];
        for (pointer, input) in pointers.iter_mut().zip(inputs) {
            if let Some(input) = input {
                *pointer = input[..len].as_ptr();
            }
        }
        Self { inputs: pointers, out, len, borrow: PhantomData }
    }
}

/// Stores `$result` for each vector of `$buffers`, with the inputs' vectors under these names.
macro_rules! map_vectors {
    ($simd:ident, $buffers:ident, |$($input:ident),+| $result:expr) => {{
        let Buffers { inputs: [$($input),+], out, len, .. } = $buffers;
        for_vectors!(T, len, |at, lanes| {
            // SAFETY: each input has `len` floats, and its slice is gone before the output is written.
            $(let $input = $simd.load(unsafe { from_raw_parts($input.add(at), lanes) }, 0, lanes);)+
            let result = $result;
            // SAFETY: the output has `len` floats, and `Buffers` borrows it exclusively.
            $simd.store(result, unsafe { from_raw_parts_mut(out.add(at), lanes) }, 0, lanes)
        })
    }};
}

/// The sine or cosine of each lane. The rare angle that is too large for the vector routine gets
/// `exact`, and only that lane does, so a result does not depend on how the work is split.
#[inline(always)]
fn sine_or_cosine<T: Target>(
    simd: T,
    x: T::Vector,
    quarter_turns: f32,
    exact: fn(f32) -> f32,
) -> T::Vector {
    let approximation = math::sine(simd, x, quarter_turns);
    let is_too_large = x.abs().simd_gt(math::LARGEST_ANGLE);
    if !is_too_large.any_true() {
        return approximation;
    }
    let mut lanes = [0.0; MAX_LANES];
    simd.store_whole(x, &mut lanes, 0);
    map_scalars(exact, &mut lanes[..T::LANES]);
    is_too_large.select(simd.load_whole(&lanes, 0), approximation)
}

/// Replaces each value by its image under `function`.
#[inline(never)]
fn map_scalars(function: fn(f32) -> f32, values: &mut [f32]) {
    for value in values {
        *value = function(*value);
    }
}

impl Unary {
    /// Writes `f(x)` to `out`, where `None` stands for what `out` holds.
    pub fn apply(self, isa: Isa, x: Option<&[f32]>, out: &mut [f32]) {
        if let Self::Scalar(function) = self {
            if let Some(x) = x {
                out.copy_from_slice(&x[..out.len()]);
            }
            return map_scalars(function, out);
        }
        let buffers = Buffers::new([x], out);
        vectorized!(isa, |simd| self.apply_to_vectors(simd, buffers));
    }

    #[inline(always)]
    fn apply_to_vectors<T: Target>(self, simd: T, buffers: Buffers<'_, 1>) {
        match self {
            Self::Neg => map_vectors!(simd, buffers, |x| -x),
            Self::Abs => map_vectors!(simd, buffers, |x| x.abs()),
            Self::Floor => map_vectors!(simd, buffers, |x| x.floor()),
            Self::Ceil => map_vectors!(simd, buffers, |x| x.ceil()),
            Self::Round => map_vectors!(simd, buffers, |x| x.round_ties_even()),
            Self::RoundToBf16 => map_vectors!(simd, buffers, |x| math::rounded_to_bf16(simd, x)),
            Self::Sqrt => map_vectors!(simd, buffers, |x| x.sqrt()),
            Self::Exp => map_vectors!(simd, buffers, |x| math::exp(simd, x)),
            Self::Sin | Self::Cos => {
                let is_sine = matches!(self, Self::Sin);
                let quarter_turns = if is_sine { 0.0 } else { 1.0 };
                let exact = if is_sine { f32::sin } else { f32::cos };
                map_vectors!(simd, buffers, |x| sine_or_cosine(simd, x, quarter_turns, exact));
            }
            Self::Tanh => map_vectors!(simd, buffers, |x| math::tanh(simd, x)),
            Self::Erf => map_vectors!(simd, buffers, |x| math::erf(simd, x)),
            Self::Not => map_vectors!(simd, buffers, |x| simd.splat(1.0) - x),
            // Comparisons keep a NaN, which the instructions for minimum and maximum might drop.
            Self::Clamp(low, high) => map_vectors!(simd, buffers, |x| {
                let raised = x.simd_lt(low).select(simd.splat(low), x);
                raised.simd_gt(high).select(simd.splat(high), raised)
            }),
            Self::Sigmoid => map_vectors!(simd, buffers, |x| math::sigmoid(simd, x)),
            Self::Silu => map_vectors!(simd, buffers, |x| x * math::sigmoid(simd, x)),
            Self::Gelu => map_vectors!(simd, buffers, |x| x * math::gelu_gate(simd, x).value),
            Self::GeluTanh => {
                map_vectors!(simd, buffers, |x| x * math::gelu_tanh_gate(simd, x).value);
            }
            Self::Scalar(_) => unreachable!("`apply` handles scalar functions"),
        }
    }
}

impl Binary {
    /// Writes `f(x, y)` to `out`, where `None` stands for what `out` holds.
    pub fn apply(self, isa: Isa, operands: [Option<&[f32]>; 2], out: &mut [f32]) {
        if let Self::Scalar(function) = self {
            for (index, result) in out.iter_mut().enumerate() {
                let [x, y] = operands.map(|operand| operand.map_or(*result, |input| input[index]));
                *result = function(x, y);
            }
            return;
        }
        let buffers = Buffers::new(operands, out);
        vectorized!(isa, |simd| self.apply_to_vectors(simd, buffers));
    }

    #[inline(always)]
    fn apply_to_vectors<T: Target>(self, simd: T, buffers: Buffers<'_, 2>) {
        let zero = simd.splat(0.0);
        let one = simd.splat(1.0);
        match self {
            Self::Add => map_vectors!(simd, buffers, |x, y| x + y),
            Self::Sub => map_vectors!(simd, buffers, |x, y| x - y),
            Self::Mul => map_vectors!(simd, buffers, |x, y| x * y),
            Self::Div => map_vectors!(simd, buffers, |x, y| x / y),
            Self::Min => {
                map_vectors!(simd, buffers, |x, y| (x.simd_le(y) | x.is_nan()).select(x, y));
            }
            Self::Max => map_vectors!(simd, buffers, |x, y| math::maximum::<T>(x, y)),
            Self::Equal => map_vectors!(simd, buffers, |x, y| x.simd_eq(y).select(one, zero)),
            Self::Less => map_vectors!(simd, buffers, |x, y| x.simd_lt(y).select(one, zero)),
            Self::LessEqual => map_vectors!(simd, buffers, |x, y| x.simd_le(y).select(one, zero)),
            Self::ReluGrad => map_vectors!(simd, buffers, |y, dy| y.simd_gt(zero).select(dy, zero)),
            Self::ClampGrad(low, high) => map_vectors!(simd, buffers, |y, dy| {
                (y.simd_gt(low) & y.simd_lt(high)).select(dy, zero)
            }),
            Self::SigmoidGrad => map_vectors!(simd, buffers, |y, dy| dy * y * (one - y)),
            Self::SiluGrad => map_vectors!(simd, buffers, |x, dy| {
                let gate = math::sigmoid(simd, x);
                dy * gate * x.mul_add(one - gate, one)
            }),
            Self::GeluGrad => map_vectors!(simd, buffers, |x, dy| {
                let gate = math::gelu_gate(simd, x);
                dy * x.mul_add(gate.slope, gate.value)
            }),
            Self::GeluTanhGrad => map_vectors!(simd, buffers, |x, dy| {
                let gate = math::gelu_tanh_gate(simd, x);
                dy * x.mul_add(gate.slope, gate.value)
            }),
            Self::Scalar(_) => unreachable!("`apply` handles scalar functions"),
        }
    }
}

/// Writes `x` to `out` where `condition` is not zero, and `y` elsewhere.
pub fn select(isa: Isa, condition: &[f32], x: &[f32], y: &[f32], out: &mut [f32]) {
    let buffers = Buffers::new([Some(condition), Some(x), Some(y)], out);
    vectorized!(isa, |simd| select_vectors(simd, buffers));
}

#[inline(always)]
fn select_vectors<T: Target>(simd: T, buffers: Buffers<'_, 3>) {
    map_vectors!(simd, buffers, |condition, x, y| condition.simd_eq(0.0).select(y, x));
}
