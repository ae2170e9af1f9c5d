//! A call of cuDNN, as one step of a plan.

use whaam_compile::bind::View;
use whaam_ir::{DType, Window};

use super::Access;
use crate::device::cudnn::Algorithm;

/// Which of a convolution's three tensors is computed from the other two.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    Forward,
    InputGrad,
    WeightGrad,
}

/// All that cuDNN chooses an algorithm by. Every tensor has the type `dtype`, lies without gaps with
/// its channels last, and starts at a multiple of [`Problem::ALIGNMENT`].
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub pass: Pass,
    pub dtype: DType,
    pub allows_tf32: bool,
    /// It has two or three axes.
    pub window: Window,
    pub x_shape: Vec<usize>,
    pub weight_shape: Vec<usize>,
    pub y_shape: Vec<usize>,
    /// Whether the result is added to what its memory holds.
    pub accumulates: bool,
    /// A forward pass may go on as `Relu(y + residual + bias)`, or as a part of that.
    pub has_residual: bool,
    pub has_bias: bool,
    pub has_relu: bool,
}

impl Problem {
    /// In bytes. The kernels for tensor cores need it.
    pub const ALIGNMENT: usize = 16;
}

/// A [`Problem`], with its algorithm and its memory.
#[derive(Clone)]
pub(crate) struct Convolution {
    pub problem: Problem,
    pub algorithm: &'static Algorithm,
    /// Each of these three is the tensor or its gradient.
    pub x: View,
    pub weight: View,
    pub y: View,
    pub residual: Option<View>,
    pub bias: Option<View>,
    pub workspace: Option<View>,
}

impl Convolution {
    pub fn result(&self) -> &View {
        match self.problem.pass {
            Pass::Forward => &self.y,
            Pass::InputGrad => &self.x,
            Pass::WeightGrad => &self.weight,
        }
    }

    /// The workspace counts as written once and read once.
    pub(super) fn accesses(&self) -> Vec<Access> {
        let mut read = match self.problem.pass {
            Pass::Forward => vec![&self.x, &self.weight],
            Pass::InputGrad => vec![&self.y, &self.weight],
            Pass::WeightGrad => vec![&self.x, &self.y],
        };
        if self.problem.accumulates {
            read.push(self.result());
        }
        read.extend(self.residual.iter().chain(&self.bias).chain(&self.workspace));
        let written = [self.result()].into_iter().chain(&self.workspace);
        read.into_iter().map(Access::read).chain(written.map(Access::write)).collect()
    }
}
