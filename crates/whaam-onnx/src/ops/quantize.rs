//! Quantised arithmetic.
//!
//! Each quantised activation has a shadow: floats with the same values. Ops compute on shadows, so that
//! gradients pass straight through, and the integers are made only if something else reads them.

use whaam_ir::{
    Composite, DType, Dim, Op, Quantized, Reduction, Result, Unary, Val, element_count, ensure,
};

use super::activations::clamp;
use super::cast::saturated;
use super::conv::{conv, with_bias};
use super::linear::grouped;
use crate::node::Node;

operators! { n:
    "QuantizeLinear" 10 Through => quantize_linear(n)?;
    "DequantizeLinear" 10 Through => dequantize_linear(n)?;
    "DynamicQuantizeLinear" 11 Through => dynamic(n, n.input(0)?).to_vec();
    "MatMulInteger" 10 Through => {
        let operands = [(n.input(0)?, n.optional(2)), (n.input(1)?, n.optional(3))];
        let [left, right] = [0, 1].map(|side| operands[side].0.cast(DType::I32) - zero(n, operands[side], side == 0).cast(DType::I32));
        n.shadowed(grouped(n, left, right)?, product(n, operands)?)
    };
    "ConvInteger" 10 Through => {
        let (x, w) = (n.input(0)?, n.input(1)?);
        let centred = |x, position, dtype| n.centred(x, n.optional(position).map(|zero| zero.along(0, Val::rank(x))), dtype);
        n.shadowed(conv(n, centred(x, 2, DType::I32), centred(w, 3, DType::I32))?, conv(n, centred(x, 2, DType::F32), centred(w, 3, DType::F32))?)
    };
    "QLinearMatMul" 10 Through => {
        let sum = product(n, [(n.input(0)?, n.optional(2)), (n.input(3)?, n.optional(5))])?;
        requantized(n, sum, by_row(n.input(1)?).cast(DType::F32) * n.input(4)?.cast(DType::F32), 6)?
    };
    "QLinearConv" 10 Through => {
        let (x, w) = (n.input(0)?, n.input(3)?);
        let [x, w] = [(x, 2), (w, 5)].map(|(x, position)| n.centred(x, n.optional(position).map(|zero| zero.along(0, x.rank())), DType::F32));
        requantized(n, with_bias(conv(n, x, w)?, n.optional(8).map(|bias| n.real(bias))), n.input(1)? * n.input(4)?.along(1, x.rank()), 6)?
    };
}

/// How many views, gathers and joins a shadow is followed through.
const LONGEST_DETOUR: usize = 32;

impl<'b> Node<'_, 'b> {
    pub(super) fn shadow(&self, x: Val<'b>) -> Option<Val<'b>> {
        self.shadow_within(x, LONGEST_DETOUR)
    }

    fn shadow_within(&self, x: Val<'b>, steps: usize) -> Option<Val<'b>> {
        if let Some(known) = self.scope.knowledge.borrow().shadows.get(&x.id) {
            return known.map(|id| self.b.val(id));
        }
        let (op, mut operands) = x.definition().filter(|_| steps > 0)?;
        let moved = match op {
            Op::Concat(_) | Op::UpdateSlice(_, whaam_ir::Combine::Replace) => operands.len(),
            Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice(_) | Op::Gather(_) => 1,
            _ => 0,
        };
        let shadows: Vec<_> = operands[..moved]
            .iter()
            .map(|&operand| self.shadow_within(operand, steps - 1))
            .collect();
        let shadow = shadows.iter().any(Option::is_some).then(|| {
            operands.iter_mut().zip(shadows).for_each(|(operand, shadow)| {
                *operand = shadow.unwrap_or_else(|| operand.cast(DType::F32))
            });
            self.b.op(op, &operands)
        });
        self.scope.knowledge.borrow_mut().shadows.insert(x.id, shadow.map(|shadow| shadow.id));
        shadow
    }

    /// Quantised values as f32.
    pub(super) fn real(&self, x: Val<'b>) -> Val<'b> {
        self.shadow(x).unwrap_or_else(|| x.cast(DType::F32))
    }

    fn shadowed(&self, x: Val<'b>, shadow: Val<'b>) -> Val<'b> {
        self.scope.knowledge.borrow_mut().shadows.insert(x.id, Some(shadow.id));
        x
    }

    /// The inverse of [`real`](Self::real).
    pub(super) fn quantised(&self, values: Val<'b>, dtype: DType) -> Val<'b> {
        self.shadowed(values.cast(dtype), values)
    }

    /// `x` less its zero point, as f32 or as integers.
    pub(super) fn centred(&self, x: Val<'b>, zero: Option<Val<'b>>, dtype: DType) -> Val<'b> {
        let convert = |x: Val<'b>| if dtype == DType::F32 { self.real(x) } else { x.cast(dtype) };
        zero.filter(|&zero| self.scope.number(zero) != Some(0.0))
            .map_or(convert(x), |zero| convert(x) - convert(zero))
    }

    /// Rounds and saturates `scaled + zero`. The gradient passes unless it saturates.
    pub(super) fn rounded(&self, scaled: Val<'b>, zero: Option<Val<'b>>, dtype: DType) -> Val<'b> {
        let (low, high) = dtype.integer_range();
        let rounded = scaled.widened().apply(Unary::RoundThrough).cast(DType::F32);
        // The quarter keeps the bounds themselves inside the clamp, where there is a gradient.
        let limited = clamp(
            zero.map_or(rounded, |zero| rounded + self.real(zero)),
            low as f64 - 0.25,
            high as f64 + 0.25,
        );
        self.quantised(limited.apply(Unary::RoundThrough), dtype)
    }
}

/// A scale or a zero point in a shape that broadcasts against `x`, by the node's axis and block size.
fn spread<'b>(n: &Node<'_, 'b>, setting: Val<'b>, x: Val<'b>) -> Result<Val<'b>> {
    let (block, named) = (n.int("block_size", 0)?, n.int("axis", 1)?);
    if element_count(&setting.shape()) == Dim::ONE || setting.rank() == 0 {
        return Ok(setting.reshape(&[]));
    }
    let axis = crate::node::axis(named, x.rank())?;
    Ok(if block > 0 {
        in_blocks(setting, axis, block.into(), x.dim(axis))
    } else {
        setting.along(axis, x.rank())
    })
}

/// Each of `len` positions of `axis` gets the value of its block.
pub(super) fn in_blocks(setting: Val<'_>, axis: usize, block: Dim, len: Dim) -> Val<'_> {
    setting.repeat_each(axis, block.minimum(len)).narrow(axis, 0, len)
}

pub(super) fn quantize_linear<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, scale) = (n.input(0)?, n.input(1)?);
    let dtype = n.dtype("output_dtype")?.or(n.optional(2).map(Val::dtype)).unwrap_or(DType::U8);
    let precision = n
        .dtype("precision")?
        .or(Some(scale.dtype()).filter(|own| own.size() > 1 && own.is_float()))
        .unwrap_or(DType::F32);
    let (scaled, zero) = (
        x.cast(precision) / spread(n, scale, x)?.cast(precision),
        n.optional(2).map(|zero| spread(n, zero, x)).transpose()?,
    );
    let saturates = n.flag("saturate", true)?;
    if dtype.is_integer() {
        return Ok(n.rounded(scaled, zero, dtype));
    }
    let sum = zero
        .filter(|&zero| n.scope.number(zero) != Some(0.0))
        .map_or(scaled.widened(), |zero| scaled.widened() + zero.cast(scaled.widened().dtype()));
    Ok(if saturates { saturated(sum, dtype) } else { sum.cast(dtype) })
}

pub(super) fn dequantize_linear<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, scale) = (n.input(0)?, n.input(1)?);
    let dtype = n
        .dtype("output_dtype")?
        .or(Some(scale.dtype()).filter(|own| own.size() > 1))
        .unwrap_or(DType::F32);
    // A gradient must not be rounded to a narrow float on its way through.
    let x = match x.definition() {
        Some((Op::Cast(_), operands))
            if x.dtype().is_float() && operands[0].dtype() == DType::F32 =>
        {
            x.cast(DType::F32).detach() + (operands[0] - operands[0].detach())
        }
        _ => x,
    };
    let zero = n.optional(2).map(|zero| spread(n, zero, x)).transpose()?;
    let scale = spread(n, scale, x)?.widened();
    Ok((n.centred(x, zero, DType::F32).cast(scale.dtype()) * scale).cast(dtype))
}

/// `x` as uint8, with the scale and the zero point that make its range fit.
pub(super) fn dynamic<'b>(n: &Node<'_, 'b>, x: Val<'b>) -> [Val<'b>; 3] {
    let extreme =
        |reduction| x.detach().reduce(reduction, &(0..x.rank()).collect::<Vec<_>>()).reshape(&[]);
    let (high, below) = (extreme(Reduction::Max).max(0.0), -extreme(Reduction::Min).min(0.0));
    let scale = (high + below).greater(0.0).select((high + below) / 255.0, 1.0);
    let zero = n.rounded(below / scale, None, DType::U8);
    [n.rounded(x / scale, Some(zero), DType::U8), scale, zero]
}

/// A vector has one value for each row of a left operand.
fn by_row(setting: Val<'_>) -> Val<'_> {
    if setting.rank() == 1 && setting.dim(0) != Dim::ONE { setting.unsqueeze(1) } else { setting }
}

fn zero<'b>(n: &Node<'_, 'b>, (x, zero): (Val<'b>, Option<Val<'b>>), is_left: bool) -> Val<'b> {
    zero.map_or_else(
        || n.b.scalar(x.dtype(), 0.0),
        |zero| if is_left { by_row(zero) } else { zero },
    )
}

/// The product of two quantised operands less their zero points, as f32. A matrix of bytes stays one.
pub(super) fn product<'b>(
    n: &Node<'_, 'b>,
    [left, right]: [(Val<'b>, Option<Val<'b>>); 2],
) -> Result<Val<'b>> {
    let (x, w) = (n.centred(left.0, Some(zero(n, left, true)), DType::F32), right.0);
    ensure!(x.rank().min(w.rank()) > 0, Model, "cannot multiply a scalar");
    if w.rank() != 2
        || x.rank() < 2
        || !matches!(w.dtype(), DType::I8 | DType::U8)
        || n.shadow(w).is_some()
    {
        return grouped(n, x, n.centred(w, right.1, DType::F32));
    }
    let (shape, zero) = ([w.dim(1), Dim::ONE], n.real(zero(n, right, false)));
    let is_by_row =
        left.1.is_none_or(|zero| by_row(zero).shape().last().is_none_or(|&len| len == Dim::ONE));
    let is_integral = is_by_row
        && matches!(left.0.dtype(), DType::I8 | DType::U8)
        && left
            .1
            .iter()
            .chain(&right.1)
            .all(|zero| zero.dtype().is_integer() && zero.dtype().size() == 1);
    let form = Quantized { bits: 8, block: None, is_integral };
    Ok(n.b.op(
        Composite::QuantizedMatMul(form),
        &[
            x,
            w.transpose(),
            n.b.filled(DType::F32, &shape, 1.0),
            zero.along(0, 2).broadcast(&shape),
        ],
    ))
}

/// Quantises `sum * scale` with the scale at `position` and the zero point after it.
fn requantized<'b>(
    n: &Node<'_, 'b>,
    sum: Val<'b>,
    scale: Val<'b>,
    position: usize,
) -> Result<Val<'b>> {
    let (scaled, zero) =
        (sum * (scale / n.input(position)?.cast(DType::F32)), n.input(position + 1)?);
    Ok(if zero.dtype().is_integer() {
        n.rounded(scaled, Some(zero), zero.dtype())
    } else {
        saturated(scaled + zero.cast(DType::F32), zero.dtype())
    })
}
