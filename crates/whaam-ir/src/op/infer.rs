//! The type rule of each core op, written once.
//!
//! Symbolic dimensions get the benefit of the doubt. The same rules run again on numbers when
//! shapes are bound, and that is when an input of the wrong size is caught.

use crate::op::window::{slide, tap_count};
use crate::{
    Binary, DType, Dim, Op, Region, Result, Shape, Span, TensorType, Unary, Window, bail,
    element_count, ensure,
};

/// Whether two shapes may turn out equal.
fn may_match(a: &[Dim], b: &[Dim]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, &b)| !a.contradicts(b))
}

pub(crate) fn expect(found: &TensorType, expected: &TensorType) -> Result<()> {
    let fits = found.dtype == expected.dtype && may_match(&found.shape, &expected.shape);
    ensure!(fits, Model, "expected {expected}, found {found}");
    Ok(())
}

fn expect_axis(x: &TensorType, axis: usize) -> Result<()> {
    ensure!(axis < x.rank(), Model, "{x} has no axis {axis}");
    Ok(())
}

fn expect_broadcast(from: &[Dim], to: &[Dim]) -> Result<()> {
    let stretches = |(&a, &b): (&Dim, &Dim)| a == Dim::ONE || !a.contradicts(b);
    let fits = from.len() <= to.len() && from.iter().rev().zip(to.iter().rev()).all(stretches);
    ensure!(fits, Model, "shape {from:?} does not broadcast to {to:?}");
    Ok(())
}

fn with_axis(x: &TensorType, axis: usize, dims: &[Dim]) -> Result<TensorType> {
    expect_axis(x, axis)?;
    Ok(x.with_shape([&x.shape[..axis], dims, &x.shape[axis + 1..]].concat()))
}

fn slice(x: &TensorType, span: &Span) -> Result<TensorType> {
    let result = with_axis(x, span.axis, &[span.len])?;
    let last = span.start + (span.len - 1) * span.step;
    if let (Some(first), Some(last), Some(len), Some(1..)) =
        (span.start.known(), last.known(), x.shape[span.axis].known(), span.len.known())
    {
        let inside = (0..len).contains(&first) && (0..len).contains(&last);
        ensure!(inside, Model, "positions {first} to {last} are outside axis {} of {x}", span.axis);
    }
    Ok(result)
}

fn gather(x: &TensorType, indices: &TensorType, axis: usize) -> Result<TensorType> {
    ensure!(indices.dtype == DType::I64, Model, "expected int64 indices, found {indices}");
    with_axis(x, axis, &indices.shape)
}

fn dynamic_window(
    x: &TensorType,
    starts: &TensorType,
    axes: &[usize],
    sizes: &[Dim],
) -> Result<TensorType> {
    expect(starts, &TensorType::known(DType::I64, &[axes.len()]))?;
    let are_distinct = (0..axes.len()).all(|at| !axes[..at].contains(&axes[at]));
    ensure!(
        are_distinct && sizes.len() == axes.len(),
        Model,
        "expected distinct axes and a size for each"
    );
    axes.iter().zip(sizes).try_fold(x.clone(), |window, (&axis, &size)| {
        let window = with_axis(&window, axis, &[size])?;
        ensure!(
            x.shape[axis].less(size) != Dim::ONE,
            Model,
            "a window of {size} does not fit axis {axis} of {x}"
        );
        Ok(window)
    })
}

fn unfold(x: &TensorType, window: &Window) -> Result<TensorType> {
    let mut shape = slide(window, &x.shape, None)?;
    shape.insert(2, tap_count(window));
    Ok(x.with_shape(shape))
}

fn matmul(a: &TensorType, b: &TensorType) -> Result<TensorType> {
    let ([a_batch @ .., m, k], [b_batch @ .., depth, n]) = (&a.shape[..], &b.shape[..]) else {
        bail!(Model, "expected matrices, found {a} and {b}");
    };
    let batches_fit = b_batch.is_empty() || may_match(a_batch, b_batch);
    let fits = a.dtype == b.dtype && batches_fit && !k.contradicts(*depth);
    ensure!(fits, Model, "cannot multiply {a} by {b}");
    Ok(a.with_shape([a_batch, &[*m, *n]].concat()))
}

/// The type of the weight that takes `x` to `out_channels`.
fn conv_weight(
    x: &TensorType,
    out_channels: Dim,
    window: &Window,
    groups: usize,
) -> Result<TensorType> {
    slide(window, &x.shape, None)?;
    for channels in [x.shape[1], out_channels] {
        let divides = groups > 0 && channels.size().is_none_or(|count| count % groups == 0);
        ensure!(divides, Model, "{channels} channels do not divide into {groups} groups");
    }
    let taps = window.iter().map(|axis| Dim::from(axis.size));
    let channels = [out_channels, x.shape[1].floor_div(groups.into())];
    Ok(x.with_shape(channels.into_iter().chain(taps).collect::<Shape>()))
}

fn conv(x: &TensorType, w: &TensorType, window: &Window, groups: usize) -> Result<TensorType> {
    expect_axis(w, 0)?;
    expect(w, &conv_weight(x, w.shape[0], window, groups)?)
        .map_err(|error| error.within(format_args!("the weight for an input of {x}")))?;
    Ok(x.with_shape(slide(window, &x.shape, Some(w.shape[0]))?))
}

fn with_addend(result: TensorType, addend: &[&TensorType]) -> Result<TensorType> {
    ensure!(addend.len() <= 1, Model, "expected at most one addend");
    addend.iter().try_for_each(|addend| expect(addend, &result))?;
    Ok(result)
}

/// The output types of `region` when it is called with `arguments`.
fn call(region: &Region, arguments: &[&TensorType]) -> Result<Vec<TensorType>> {
    ensure!(region.inputs.len() == arguments.len(), Model, "a region has the wrong input count");
    for (&input, argument) in region.inputs.iter().zip(arguments) {
        expect(argument, region.ty(input))?;
    }
    Ok(region.outputs.iter().map(|&output| region.ty(output).clone()).collect())
}

fn infer_control(op: &Op, inputs: &[&TensorType], regions: &[Region]) -> Result<Vec<TensorType>> {
    match (op, inputs, regions) {
        (Op::Fused, _, [body]) => call(body, inputs),
        (Op::If, [condition, captures @ ..], [then, otherwise]) => {
            expect(condition, &TensorType::new(DType::Bool, []))?;
            let (outputs, others) = (call(then, captures)?, call(otherwise, captures)?);
            ensure!(outputs.len() == others.len(), Model, "the branches' output counts differ");
            for (output, other) in outputs.iter().zip(&others) {
                let agree = expect(other, output).is_ok();
                ensure!(
                    agree,
                    Unsupported,
                    "branches that give {output} and {other} are not supported"
                );
            }
            Ok(outputs)
        }
        (&Op::Loop { count, carried } | &Op::While { count, carried }, _, [body]) => {
            let iteration = TensorType::new(DType::I64, []);
            let mut outputs = call(body, &[&[&iteration], inputs].concat())?;
            ensure!(carried <= inputs.len().min(outputs.len()), Model, "too few carried values");
            for (output, &input) in outputs.iter_mut().zip(&inputs[..carried]) {
                expect(output, input)?;
                output.clone_from(input);
            }
            outputs[carried..].iter_mut().for_each(|stacked| stacked.shape.insert(0, count));
            Ok(outputs)
        }
        _ => bail!(Model, "{} has the wrong number of inputs or regions", op.name()),
    }
}

fn infer_elementwise(op: &Op, inputs: &[&TensorType]) -> Result<TensorType> {
    let accepts = |x: &TensorType, accepted: bool| {
        ensure!(accepted, Model, "{} is not defined for {}", op.name(), x.dtype);
        Ok(x.clone())
    };
    let is_number = |x: &TensorType| x.dtype.is_float() || x.dtype.is_integer();
    match (op, inputs) {
        (Op::Unary(Unary::Not), [x]) => accepts(x, x.dtype == DType::Bool),
        (Op::Unary(Unary::Neg | Unary::Abs | Unary::Sign), [x]) => accepts(x, is_number(x)),
        (Op::Unary(_), [x]) => accepts(x, x.dtype.is_float()),
        (Op::Binary(function), [x, y]) => {
            expect(y, x)?;
            match function {
                _ if function.is_comparison() => {
                    accepts(
                        x,
                        x.dtype.is_plain()
                            || (x.dtype == DType::String && *function == Binary::Equal),
                    )?;
                    Ok(TensorType::new(DType::Bool, x.shape.clone()))
                }
                Binary::And | Binary::Or | Binary::Xor => {
                    accepts(x, x.dtype == DType::Bool || x.dtype.is_integer())
                }
                Binary::ShiftLeft | Binary::ShiftRight => accepts(x, x.dtype.is_integer()),
                Binary::Philox => accepts(x, x.dtype == DType::I64),
                // The gradients of lists add up item by item.
                Binary::Add => accepts(x, is_number(x) || x.dtype.is_container()),
                _ => accepts(x, is_number(x)),
            }
        }
        (&Op::Cast(dtype) | &Op::BitCast(dtype), [x]) => {
            let fits = match op {
                Op::Cast(_) => {
                    [x.dtype, dtype].iter().all(|&own| own.is_plain() || own == DType::String)
                }
                _ => dtype.bits() == x.dtype.bits() && !dtype.is_object() && !x.dtype.is_object(),
            };
            ensure!(fits, Model, "cannot cast {} to {dtype}", x.dtype);
            Ok(TensorType::new(dtype, x.shape.clone()))
        }
        (Op::Select, [condition, x, y]) => {
            expect(condition, &TensorType::new(DType::Bool, x.shape.clone()))?;
            expect(y, x)?;
            Ok((*x).clone())
        }
        _ => bail!(Model, "{} cannot take {} inputs", op.name(), inputs.len()),
    }
}

/// Whether an op that is not elementwise needs real numbers.
fn computes(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        ScatterAdd(_)
            | Scatter(_)
            | Unfold { .. }
            | Fold { .. }
            | Reduce(..)
            | SumTo(_)
            | ArgMax(_)
            | TopK { .. }
            | CumSum(_)
            | MatMul(_)
    ) || matches!(op, Conv { .. } | ConvInputGrad { .. } | ConvWeightGrad { .. })
}

fn infer_single(op: &Op, inputs: &[&TensorType]) -> Result<TensorType> {
    if let Some(x) = inputs.first().filter(|_| computes(op)) {
        // The lists that a loop has stacked get their gradients this way.
        let adds_lists = matches!(op, Op::ScatterAdd(_)) && x.dtype.is_container();
        ensure!(
            x.dtype.is_plain() || adds_lists,
            Model,
            "{} is not defined for {}",
            op.name(),
            x.dtype
        );
    }
    Ok(match (op, inputs) {
        (Op::Const(tensor), []) => tensor.ty(),
        (Op::IsTraining, []) => TensorType::new(DType::Bool, []),
        (Op::Measure(symbols), [x]) => {
            expect(x, &TensorType::known(DType::I64, &[symbols.len()]))?;
            (*x).clone()
        }
        (Op::List(op), _) => op.infer(inputs)?,
        (&Op::TopK { axis, count, .. }, [x]) => {
            let shape = with_axis(x, axis, &[count])?.shape;
            ensure!(
                x.shape[axis].less(count) != Dim::ONE,
                Model,
                "axis {axis} of {x} has no {count} elements"
            );
            TensorType::new(DType::I64, shape)
        }
        (Op::Scatter(_), [x, indices, updates]) => {
            expect(updates, &gather(x, indices, 0)?)?;
            (*x).clone()
        }
        (Op::Dims { shape, values }, []) => {
            ensure!(shape.iter().product::<usize>() == values.len(), Model, "wrong value count");
            TensorType::known(DType::I64, shape)
        }
        (Op::Iota(len), []) => TensorType::new(DType::I64, [*len]),
        (Op::Reshape(shape), [x]) => {
            let fits = !element_count(shape).contradicts(element_count(&x.shape));
            ensure!(fits, Model, "cannot reshape {:?} to {shape:?}", x.shape);
            x.with_shape(shape.clone())
        }
        (Op::Permute(axes), [x]) => {
            let complete = axes.len() == x.rank() && (0..x.rank()).all(|axis| axes.contains(&axis));
            ensure!(complete, Model, "{axes:?} is no permutation of the axes of {x}");
            x.with_shape(axes.iter().map(|&axis| x.shape[axis]).collect::<Shape>())
        }
        (Op::Broadcast(shape), [x]) => {
            expect_broadcast(&x.shape, shape)?;
            x.with_shape(shape.clone())
        }
        (Op::SumTo(shape), [x]) => {
            expect_broadcast(shape, &x.shape)?;
            x.with_shape(shape.clone())
        }
        (Op::Slice(span), [x]) => slice(x, span)?,
        (&Op::Concat(axis), [first, ..]) => {
            let mut total = Dim::ZERO;
            for part in inputs {
                expect_axis(part, axis)?;
                expect(part, &with_axis(first, axis, &[part.shape[axis]])?)?;
                total = total + part.shape[axis];
            }
            with_axis(first, axis, &[total])?
        }
        (Op::UpdateSlice(span, _), [x, update]) => {
            expect(update, &slice(x, span)?)?;
            (*x).clone()
        }
        (Op::DynamicSlice { axes, sizes }, [x, starts]) => dynamic_window(x, starts, axes, sizes)?,
        (Op::DynamicUpdate { axes, .. }, [x, starts, update]) => {
            let sizes: Shape =
                axes.iter().filter_map(|&axis| update.shape.get(axis).copied()).collect();
            expect(update, &dynamic_window(x, starts, axes, &sizes)?)?;
            (*x).clone()
        }
        (Op::CheckIndex { .. }, [indices]) => {
            expect(indices, &TensorType::new(DType::I64, indices.shape.clone()))?;
            (*indices).clone()
        }
        (&Op::Gather(axis), [x, indices]) => gather(x, indices, axis)?,
        (&Op::ScatterAdd(axis), [x, indices, updates]) => {
            expect(updates, &gather(x, indices, axis)?)?;
            (*x).clone()
        }
        (Op::Unfold { window, .. }, [x]) => unfold(x, window)?,
        (Op::Fold { window, shape }, [taps]) => {
            let result = taps.with_shape(shape.clone());
            expect(taps, &unfold(&result, window)?)?;
            result
        }
        (Op::Reduce(_, axes), [x]) => {
            ensure!(axes.is_sorted_by(|a, b| a < b), Model, "axes {axes:?} repeat or are unsorted");
            axes.iter().try_fold((*x).clone(), |x, &axis| with_axis(&x, axis, &[Dim::ONE]))?
        }
        (&Op::ArgMax(axis), [x]) => {
            let shape = with_axis(x, axis, &[Dim::ONE])?.shape;
            ensure!(x.shape[axis] != Dim::ZERO, Model, "axis {axis} of {x} is empty");
            TensorType::new(DType::I64, shape)
        }
        (&Op::CumSum(axis), [x]) => {
            expect_axis(x, axis)?;
            (*x).clone()
        }
        (Op::AllGather(group), [x]) => x.with_shape([&[group.size.into()], &x.shape[..]].concat()),
        (Op::ReduceScatter(group), [x]) => {
            let fits = x.shape.first() == Some(&group.size.into());
            ensure!(fits, Model, "expected a part for each of {} replicas, found {x}", group.size);
            x.with_shape(&x.shape[1..])
        }
        (Op::MatMul(_), [a, b, addend @ ..]) => with_addend(matmul(a, b)?, addend)?,
        (Op::Conv { window, groups }, [x, w, addend @ ..]) => {
            with_addend(conv(x, w, window, *groups)?, addend)?
        }
        (Op::ConvInputGrad { window, groups, shape }, [dy, w, addend @ ..]) => {
            let x = dy.with_shape(shape.clone());
            expect(dy, &conv(&x, w, window, *groups)?)?;
            with_addend(x, addend)?
        }
        (Op::ConvWeightGrad { window, groups }, [x, dy]) => {
            expect_axis(dy, 1)?;
            let w = conv_weight(x, dy.shape[1], window, *groups)?;
            expect(dy, &conv(x, &w, window, *groups)?)?;
            w
        }
        (Op::StopGradient, [x]) => (*x).clone(),
        (Op::Assert { .. }, [x, condition]) => {
            expect(condition, &TensorType::new(DType::Bool, condition.shape.clone()))?;
            (*x).clone()
        }
        _ => infer_elementwise(op, inputs)?,
    })
}

impl Op {
    /// The types of the outputs, or why the op cannot take these inputs.
    pub fn infer(&self, inputs: &[&TensorType], regions: &[Region]) -> Result<Vec<TensorType>> {
        let outputs = match self {
            Self::If | Self::Loop { .. } | Self::While { .. } | Self::Fused => {
                infer_control(self, inputs, regions)?
            }
            Self::Host(op) => op.outputs.clone(),
            Self::Composite(composite) => composite.infer(inputs)?,
            _ => vec![infer_single(self, inputs)?],
        };
        for output in &outputs {
            let negative = output.shape.iter().any(|dim| dim.known().is_some_and(|len| len < 0));
            ensure!(!negative, Model, "shape {:?} has a negative length", output.shape);
        }
        Ok(outputs)
    }
}
