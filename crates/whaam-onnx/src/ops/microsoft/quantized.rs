//! Quantised ops beyond the standard ones.

use whaam_ir::{Activation, Composite, DType, Dim, Quantized, Result, Val, ensure};

use super::fused::plus;
use crate::import::node::{Node, axis, checked_indices};
use crate::ops::quantize::{
    QuantizedOperand, dequantize_linear, dynamic_quantize, expand_blocks, quantize_linear,
    quantized_matmul,
};

operators! { n:
    "QuantizeLinear" 1 Through => quantize_linear(n)?;
    "DequantizeLinear" 1 Through => dequantize_linear(n)?;
    "MatMulNBits" 1 Exact Wide => narrow_product(n)?;
    "GatherBlockQuantized" 1 Exact => gather(n)?;
    "DynamicQuantizeMatMul" 1 Through => {
        let [x, scale, zero] = dynamic_quantize(n, n.input(0)?);
        let left = QuantizedOperand { values: x, zero_point: Some(zero) };
        plus(quantized_matmul(n, left, QuantizedOperand::of(n, 1, 3)?)? * (scale * n.input(2)?), n.optional(4))
    };
    "MatMulIntegerToFloat" 1 Through => {
        let (sum, scale) = (quantized_matmul(n, QuantizedOperand::of(n, 0, 4)?, QuantizedOperand::of(n, 1, 5)?)?, n.input(2)? * n.input(3)?);
        plus((sum * scale.widened()).cast(scale.dtype()), n.optional(6))
    };
    "QLinearAdd" 1 Through => result(n, operand(n, 0)? + operand(n, 3)?, 6)?;
    "QLinearMul" 1 Through => result(n, operand(n, 0)? * operand(n, 3)?, 6)?;
    "QLinearSigmoid" 1 Through => result(n, operand(n, 0)?.apply(Activation::Sigmoid), 3)?;
    "QLinearGlobalAveragePool" 1 Through => {
        let (x, is_last) = (operand(n, 0)?, usize::from(n.flag("channels_last", false)?));
        result(n, x.mean(&(2 - is_last..x.rank().saturating_sub(is_last)).collect::<Vec<_>>()), 3)?
    };
}

/// The real values of the input at `position`, which its scale and its zero point follow.
fn operand<'b>(n: &Node<'_, 'b>, position: usize) -> Result<Val<'b>> {
    Ok(n.minus_zero_point(n.input(position)?, n.optional(position + 2), DType::F32)
        * n.input(position + 1)?)
}

fn result<'b>(n: &Node<'_, 'b>, y: Val<'b>, position: usize) -> Result<Val<'b>> {
    Ok(n.quantize(y / n.input(position)?, n.optional(position + 1), n.input(0)?.dtype()))
}

fn bits(n: &Node<'_, '_>) -> Result<u32> {
    let bits = n.int("bits", 4)?;
    ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "codes of {bits} bits are not supported");
    Ok(bits as u32)
}

fn narrow_product<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    // It allows less precise arithmetic, and does not ask for it.
    n.ignore(&["accuracy_level"]);
    n.refuse_inputs(4..5)?;
    let (x, bits, block) = (n.input_with_min_rank(0, 1)?, bits(n)?, n.count("block_size", None)?);
    let (depth, columns) = (Dim::from(n.count("K", None)?), Dim::from(n.count("N", None)?));
    let rows = |values: Val<'b>| {
        values.reshape(&[columns, whaam_ir::element_count(&values.shape()).floor_div(columns)])
    };
    let scales = rows(n.input(2)?);
    let zeros = match n.optional(3).map(rows) {
        Some(packed) if packed.dtype() == DType::U8 => {
            packed.unpacked(bits).narrow(1, 0, scales.dim(1)).cast(x.dtype())
        }
        given => given.unwrap_or_else(|| n.b.full(&scales.ty(), f64::from(1 << (bits - 1)))),
    };
    let (form, left) = (
        Quantized { bits, block: Some(block as usize), is_integral: false },
        x.reshape(&x.shape_with(x.last_axis(), depth)),
    );
    let y = n.b.op(
        Composite::QuantizedMatMul(form),
        &[if x.rank() == 1 { left.unsqueeze(0) } else { left }, rows(n.input(1)?), scales, zeros],
    );
    Ok(plus(y.reshape(&x.shape_with(x.last_axis(), columns)), n.optional(5)))
}

/// Only the rows that are read are dequantised.
fn gather<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (codes, indices, scales, bits) = (n.input(0)?, n.integers(1)?, n.input(2)?, bits(n)?);
    let [along, quantised] = [
        axis(n.int("gather_axis", 0)?, codes.rank())?,
        axis(n.int("quantize_axis", 1)?, codes.rank())?,
    ];
    ensure!(along != quantised, Unsupported, "a gather along the quantised axis is not supported");
    let (block, is_packed) = (n.count("block_size", Some(128))?, codes.dtype() == DType::U8);
    let moved = if quantised > along { quantised + indices.rank() - 1 } else { quantised };
    let read = |x: Val<'b>| x.gather(along, checked_indices(indices, x.dim(along)));
    let values =
        |x: Val<'b>| if is_packed { read(x).unpacked(bits) } else { read(x) }.cast(DType::F32);
    let (x, spread) =
        (values(codes), |setting, len| expand_blocks(setting, moved, block.into(), len));
    let middle = n.b.scalar(DType::F32, if is_packed { f64::from(1 << (bits - 1)) } else { 0.0 });
    let zeros = n.optional(3).map_or(middle, |zeros| spread(values(zeros), x.dim(moved)));
    Ok(((x - zeros) * spread(read(scales).widened(), x.dim(moved))).cast(scales.dtype()))
}
