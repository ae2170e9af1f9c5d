//! Describes a convolution to cuDNN as a graph of operations.
//!
//! Its precompiled engines take either a lone convolution or gradient, or a forward pass followed by
//! a residual, a bias and Relu, in that order. All tensors in memory must have one type.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnDataType_t::{CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT};
use cudarc::cudnn::sys::cudnnPointwiseMode_t::{CUDNN_POINTWISE_ADD, CUDNN_POINTWISE_RELU_FWD};
use cudarc::cudnn::sys::{cudnnConvolutionMode_t, cudnnHandle_t, cudnnNanPropagation_t};
use whaam_compile::bind::{View, channels_last};
use whaam_ir::{DType, Result, Window};

use super::descriptor::Descriptor;
use crate::plan::{Pass, Problem};

/// The number by which cuDNN knows each tensor.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TensorId {
    X = 1,
    Weight,
    Y,
    Residual,
    Bias,
    // These three are *virtual*: they pass between operations in f32, and are never in memory.
    BeforeResidual,
    BeforeBias,
    BeforeRelu,
}

/// The finalised graph of `problem`.
pub(super) fn graph(handle: cudnnHandle_t, problem: &Problem) -> Result<Descriptor> {
    // Each operation after the convolution is named by the tensor that it reads.
    let mut links = Vec::new();
    if problem.has_residual {
        links.push(TensorId::BeforeResidual);
    }
    if problem.has_bias {
        links.push(TensorId::BeforeBias);
    }
    if problem.has_relu {
        links.push(TensorId::BeforeRelu);
    }
    links.push(TensorId::Y);

    let mut operations = vec![convolution(problem, links[0])?];
    for pair in links.windows(2) {
        operations.push(pointwise(problem, pair[0], pair[1])?);
    }
    let handles: Vec<_> = operations.iter().map(Descriptor::raw).collect();
    Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
        .keeping(operations)
        .with(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, &[handle])?
        .with(CUDNN_ATTR_OPERATIONGRAPH_OPS, &handles)?
        .finalized()
}

fn tensor(problem: &Problem, id: TensorId) -> Result<Descriptor> {
    let mut shape = match id {
        TensorId::X => problem.x_shape.clone(),
        TensorId::Weight => problem.weight_shape.clone(),
        _ => problem.y_shape.clone(),
    };
    if id == TensorId::Bias {
        shape[0] = 1;
        shape[2..].fill(1);
    }
    let layout = View::dense(0, problem.dtype, &shape, &channels_last(shape.len()));
    let lengths: Vec<i64> = shape.iter().map(|&len| len as i64).collect();
    let strides: Vec<i64> = layout.strides.iter().map(|&stride| stride as i64).collect();

    let is_virtual =
        matches!(id, TensorId::BeforeResidual | TensorId::BeforeBias | TensorId::BeforeRelu);
    let is_bf16 = problem.dtype == DType::BF16 && !is_virtual;
    let dtype = if is_bf16 { CUDNN_DATA_BFLOAT16 } else { CUDNN_DATA_FLOAT };
    Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
        .with(CUDNN_ATTR_TENSOR_UNIQUE_ID, &[id as i64])?
        .with(CUDNN_ATTR_TENSOR_DATA_TYPE, &[dtype])?
        .with(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[Problem::ALIGNMENT as i64])?
        .with(CUDNN_ATTR_TENSOR_DIMENSIONS, &lengths)?
        .with(CUDNN_ATTR_TENSOR_STRIDES, &strides)?
        .with(CUDNN_ATTR_TENSOR_IS_VIRTUAL, &[is_virtual])?
        .finalized()
}

/// How the window slides. The number of groups follows from the tensors' shapes.
fn geometry(window: &Window) -> Result<Descriptor> {
    let mut strides = Vec::new();
    let mut dilations = Vec::new();
    let mut pads_before = Vec::new();
    let mut pads_after = Vec::new();
    for axis in window {
        strides.push(axis.stride as i64);
        dilations.push(axis.dilation as i64);
        pads_before.push(axis.pads.before.bound()?);
        pads_after.push(axis.pads.after.bound()?);
    }
    Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
        .with(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, &[CUDNN_DATA_FLOAT])?
        .with(CUDNN_ATTR_CONVOLUTION_CONV_MODE, &[cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION])?
        .with(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &[window.len() as i64])?
        .with(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &strides)?
        .with(CUDNN_ATTR_CONVOLUTION_DILATIONS, &dilations)?
        .with(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &pads_before)?
        .with(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &pads_after)?
        .finalized()
}

/// The operation `result = alpha * convolution + beta * result`, with `y` on the output's side.
fn convolution(problem: &Problem, y: TensorId) -> Result<Descriptor> {
    let alpha = [1.0_f32];
    let beta = [if problem.accumulates { 1.0_f32 } else { 0.0 }];
    let geometry = geometry(&problem.window)?;
    let x = tensor(problem, TensorId::X)?;
    let weight = tensor(problem, TensorId::Weight)?;
    let y = tensor(problem, y)?;

    let operation = match problem.pass {
        Pass::Forward => Descriptor::new(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)?
            .with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, &alpha)?
            .with(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, &beta)?
            .with_part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, geometry)?
            .with_part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, x)?
            .with_part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, weight)?
            .with_part(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, y)?,
        Pass::InputGrad => {
            Descriptor::new(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR)?
                .with(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, &alpha)?
                .with(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA, &beta)?
                .with_part(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, geometry)?
                .with_part(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, x)?
                .with_part(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, weight)?
                .with_part(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, y)?
        }
        Pass::WeightGrad => {
            Descriptor::new(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR)?
                .with(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA, &alpha)?
                .with(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA, &beta)?
                .with_part(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC, geometry)?
                .with_part(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, x)?
                .with_part(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, weight)?
                .with_part(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, y)?
        }
    };
    operation.finalized()
}

/// The operation that reads the virtual tensor `input`.
fn pointwise(problem: &Problem, input: TensorId, output: TensorId) -> Result<Descriptor> {
    let addend = match input {
        TensorId::BeforeResidual => Some(TensorId::Residual),
        TensorId::BeforeBias => Some(TensorId::Bias),
        _ => None,
    };
    let mut function = Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?
        .with(CUDNN_ATTR_POINTWISE_MATH_PREC, &[CUDNN_DATA_FLOAT])?;
    let mut operation = Descriptor::new(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)?;
    if let Some(addend) = addend {
        function = function.with(CUDNN_ATTR_POINTWISE_MODE, &[CUDNN_POINTWISE_ADD])?;
        operation =
            operation.with_part(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, tensor(problem, addend)?)?;
    } else {
        // A NaN must reach the loss, so that the step is refused.
        let keeps_nan = cudnnNanPropagation_t::CUDNN_PROPAGATE_NAN;
        function = function
            .with(CUDNN_ATTR_POINTWISE_MODE, &[CUDNN_POINTWISE_RELU_FWD])?
            .with(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, &[keeps_nan])?;
    }
    operation
        .with_part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function.finalized()?)?
        .with_part(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, tensor(problem, input)?)?
        .with_part(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, tensor(problem, output)?)?
        .finalized()
}
