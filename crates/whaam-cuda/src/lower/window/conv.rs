//! Chooses how a convolution or one of its gradients is computed.
//!
//! | Convolution | Computed by |
//! |---|---|
//! | Depthwise | The kernels in `depthwise` |
//! | Pointwise, whose pixels are its patches | One matmul, from `unfolding` |
//! | Any other | cuDNN through `library`, or else `unfolding` |

use whaam_compile::bind::{View, channels_last};
use whaam_ir::{DType, Dim, Op, Pads, Result, Window};

use super::{Direction, depthwise, library, unfolding};
use crate::Arithmetic;
use crate::lower::{Binder, matmul};
use crate::plan::Pass;

/// What a Conv, a ConvInputGrad or a ConvWeightGrad says about its convolution.
pub(super) struct Layer<'w> {
    pub pass: Pass,
    pub window: &'w Window,
    pub groups: usize,
}

impl Layer<'_> {
    /// Sorts what belongs to the node's two factors and to its result into that of x, the weight and y.
    pub fn arrange<T>(&self, first: T, second: T, result: T) -> [T; 3] {
        match self.pass {
            Pass::Forward => [first, second, result],
            Pass::InputGrad => [result, second, first],
            Pass::WeightGrad => [first, result, second],
        }
    }

    /// Whether each output reads just the input at its position.
    pub fn is_pointwise(&self) -> bool {
        self.window.iter().all(|axis| axis.size == 1 && axis.stride == 1 && axis.pads == Pads::NONE)
    }

    /// The type in which the current node multiplies. Where activations are stored in bf16, even a
    /// first layer with few channels takes that type, since its result is large.
    pub fn operand_type(&self, binder: &Binder<'_>) -> DType {
        if binder.options.stores_bf16 && binder.device.arithmetic == Arithmetic::Bf16 {
            return DType::BF16;
        }
        let [_, weight, y] =
            self.arrange(binder.input(0).shape, binder.input(1).shape, binder.output_shape(0));
        let pixels = y[0] * y[2..].iter().product::<usize>();
        matmul::operand_type(binder, [pixels, weight[1..].iter().product(), y[1] / self.groups])
    }
}

/// The layout in which a convolution reads its weight without a copy.
pub(crate) fn weight_order(weight_shape: &[Dim], groups: usize) -> Vec<usize> {
    if depthwise::is_depthwise(weight_shape, groups) {
        depthwise::weight_order(weight_shape.len())
    } else {
        channels_last(weight_shape.len())
    }
}

/// Lowers Conv, ConvInputGrad and ConvWeightGrad.
pub(crate) fn lower(binder: &mut Binder<'_>, window: &Window, groups: usize) -> Result<View> {
    let node = binder.node;
    let pass = match node.op {
        Op::Conv { .. } => Pass::Forward,
        Op::ConvInputGrad { .. } => Pass::InputGrad,
        _ => Pass::WeightGrad,
    };
    let layer = Layer { pass, window, groups };
    let [_, weight, _] = layer.arrange(node.inputs[0], node.inputs[1], node.outputs[0]);
    if depthwise::is_depthwise(&binder.graph.ty(weight).shape, groups) {
        return match pass {
            Pass::Forward => depthwise::convolve(binder, window, Direction::ToInput),
            Pass::InputGrad => depthwise::convolve(binder, window, Direction::ToOutput),
            Pass::WeightGrad => depthwise::weight_grad(binder, window),
        };
    }
    if binder.options.cudnn
        && !layer.is_pointwise()
        && let Some(result) = library::lower(binder, &layer)?
    {
        return Ok(result);
    }
    unfolding::lower(binder, &layer)
}
