//! Dense convolutions and both their gradients, as calls of cuDNN.
//!
//! The library wants all tensors in one type. So in bf16 it also gets the bias in bf16, and rounds the
//! weight's gradient once after summing it in f32, just as under PyTorch's autocast.

use whaam_compile::KernelInfo;
use whaam_compile::bind::{Storage, View, channels_last};
use whaam_ir::{DType, Pads, Result, WindowAxis};

use super::conv::Layer;
use crate::Arithmetic;
use crate::device::cudnn::{self, Algorithm};
use crate::lower::{Binder, count_flops, elementwise, emit, narrow};
use crate::plan::{Address, Convolution, Pass, Problem, Work};

/// Lowers the current node and returns its result, unless cuDNN is missing or refuses it.
pub(super) fn lower(binder: &mut Binder<'_>, layer: &Layer<'_>) -> Result<Option<View>> {
    let Some(mut problem) = problem_of(binder, layer)? else { return Ok(None) };
    let result_shape = binder.output_shape(0);
    let has_addend = binder.node.inputs.len() > 2;
    let addend = has_addend.then(|| binder.input(2).broadcast(&result_shape));

    // Any addend that the library does not take as a bias is first put into the result's memory.
    let mut algorithm = None;
    if layer.pass == Pass::Forward && addend.as_ref().is_some_and(is_bias) {
        algorithm = cudnn::algorithm(&Problem { has_bias: true, ..problem.clone() })?;
        problem.has_bias = algorithm.is_some();
    }
    if algorithm.is_none() {
        problem.accumulates = has_addend;
        algorithm = cudnn::algorithm(&problem)?;
    }
    let Some(algorithm) = algorithm else { return Ok(None) };

    let dtype = problem.dtype;
    let order = channels_last(result_shape.len());
    let [first, second] = [0, 1].map(|input| operand(binder, &binder.input(input), dtype, &order));
    let mut bias = None;
    // The result is never state, since a library call cannot be told to do nothing after a failed check.
    let result = match addend {
        Some(addend) if problem.accumulates => holding_addend(binder, &addend, dtype, &order),
        _ => {
            bias = addend.map(|addend| operand(binder, &addend.permuted(&[1]), dtype, &[0]));
            binder.allocate(dtype, &result_shape, &order)
        }
    };

    let [x, weight, y] = layer.arrange(first, second, result.clone());
    let workspace = workspace(binder, algorithm);
    let call = Convolution { problem, algorithm, x, weight, y, residual: None, bias, workspace };
    let info = describe(binder, &call);
    binder.push(info, Work::Convolution(Box::new(call)));
    Ok(Some(result))
}

/// `call`, followed by the addition of `residual` if there is one and by Relu, if cuDNN can do that.
pub(super) fn with_relu(
    binder: &mut Binder<'_>,
    call: &Convolution,
    residual: Option<View>,
) -> Result<Option<Convolution>> {
    let Problem { pass, dtype, accumulates, has_relu, .. } = call.problem;
    let order = channels_last(call.y.rank());
    let is_readable = |view: &View| view.dtype == dtype && is_laid_out(view, &order);
    if pass != Pass::Forward || accumulates || has_relu || !residual.iter().all(is_readable) {
        return Ok(None);
    }
    let problem =
        Problem { has_residual: residual.is_some(), has_relu: true, ..call.problem.clone() };
    let Some(algorithm) = cudnn::algorithm(&problem)? else { return Ok(None) };
    let workspace = workspace(binder, algorithm);
    Ok(Some(Convolution { problem, algorithm, residual, workspace, ..call.clone() }))
}

/// The current node without its addend, if cuDNN can express it.
fn problem_of(binder: &Binder<'_>, layer: &Layer<'_>) -> Result<Option<Problem>> {
    let mut window = layer.window.clone();
    for axis in &window {
        if axis.pads.before.bound()? < 0 || axis.pads.after.bound()? < 0 {
            return Ok(None);
        }
    }
    let mut shapes =
        layer.arrange(binder.input(0).shape, binder.input(1).shape, binder.output_shape(0));
    match window.len() {
        // A line is an image with one row.
        1 => {
            window.insert(0, WindowAxis { size: 1, stride: 1, dilation: 1, pads: Pads::NONE });
            for shape in &mut shapes {
                shape.insert(2, 1);
            }
        }
        2 | 3 => {}
        _ => return Ok(None),
    }

    let [x_shape, weight_shape, y_shape] = shapes;
    Ok(Some(Problem {
        pass: layer.pass,
        dtype: layer.operand_type(binder),
        allows_tf32: binder.device.arithmetic == Arithmetic::Tf32,
        window,
        x_shape,
        weight_shape,
        y_shape,
        accumulates: false,
        has_residual: false,
        has_bias: false,
        has_relu: false,
    }))
}

/// Whether `images` repeat one number for each channel.
fn is_bias(images: &View) -> bool {
    (0..images.rank()).all(|axis| axis == 1 || images.repeats_along(axis))
}

fn is_laid_out(view: &View, order: &[usize]) -> bool {
    view.is_dense_in(order) && Address::of(view).byte_offset.is_multiple_of(Problem::ALIGNMENT)
}

/// `view` as the library reads it, after at most one copy.
fn operand(binder: &mut Binder<'_>, view: &View, dtype: DType, order: &[usize]) -> View {
    if is_laid_out(&View { dtype, ..view.clone() }, order) {
        return narrow::converted(binder, view, dtype);
    }
    packed(binder, view, dtype, order)
}

/// A temporary that holds the current node's `addend`: its memory, if that may be overwritten.
fn holding_addend(binder: &mut Binder<'_>, addend: &View, dtype: DType, order: &[usize]) -> View {
    match binder.overwritable_as(dtype, 2, 0, order) {
        Some(view) if *binder.storage(&view) != Storage::State => view,
        _ => packed(binder, addend, dtype, order),
    }
}

fn packed(binder: &mut Binder<'_>, view: &View, dtype: DType, order: &[usize]) -> View {
    let copy = binder.allocate(dtype, &view.shape, order);
    emit(binder, "Pack", elementwise::copy(binder.device.wide_loads, view, &copy));
    copy
}

fn workspace(binder: &mut Binder<'_>, algorithm: &Algorithm) -> Option<View> {
    let bytes = algorithm.workspace_bytes;
    (bytes > 0).then(|| binder.allocate(DType::U8, &[bytes], &[0]))
}

/// Its name has the sizes of the matmul that it amounts to: pixels, depth and output channels.
fn describe(binder: &Binder<'_>, call: &Convolution) -> KernelInfo {
    let outputs = call.weight.shape[0];
    let depth = call.weight.count() / outputs;
    let pixels = call.y.count() / outputs;
    let name = format!("cudnn:{} {pixels}x{depth}x{outputs}", binder.node.op.name());
    let flops = count_flops(2, &[pixels, depth, outputs]);
    KernelInfo { flops, ..KernelInfo::new(name, binder.node) }
}
