//! Two-dimensional convolutions and max pooling, with their gradients.
//!
//! Images are `[batch, height, width, channels]`, so that vectors run along the channels. Weights are
//! `[taps down, taps across, input channels of a group, output channels]`. A *tap* is one position in
//! the window, so a 3 x 3 convolution has nine.
//!
//! [`Convolution`] picks one of three algorithms:
//!
//! - `winograd`, for 3 x 3 windows with many channels, saves most of the multiplications.
//! - `depthwise`, where each channel has its own filter, loops over the taps directly.
//! - `dense`, for all others, is a matmul of the image's patches by the weight.

mod dense;
mod depthwise;
mod patches;
mod pool;
mod stencil;
mod winograd;

use dense::Dense;
use depthwise::Depthwise;
pub use pool::{MaxPool, MaxPoolGrad};
use winograd::Winograd;

use crate::gemm::Output;
use crate::shape::multiply_add_flops;
use crate::{Isa, Workers};

/// How a window slides along one axis.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// The length of the input.
    pub input: usize,
    /// The length of the output.
    pub output: usize,
    /// The number of taps.
    pub size: usize,
    /// The distance between two positions of the window.
    pub stride: usize,
    /// The distance between two taps.
    pub dilation: usize,
    /// The padding before the input.
    pub pad: isize,
}

impl Axis {
    /// An axis that is not there, which makes a one-dimensional window two-dimensional.
    pub const ABSENT: Self = Self { input: 1, output: 1, size: 1, stride: 1, dilation: 1, pad: 0 };

    /// Where `tap` reads when the window is at its first position. That is negative in the padding.
    #[inline]
    fn tap_offset(&self, tap: usize) -> isize {
        (tap * self.dilation) as isize - self.pad
    }
}

/// The sizes of a convolution or a pool.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// The number of images.
    pub batch: usize,
    /// The vertical and the horizontal axis.
    pub axes: [Axis; 2],
    /// The channels of the input.
    pub in_channels: usize,
    /// The channels of the output.
    pub out_channels: usize,
    /// The number of groups that the channels are split into.
    pub groups: usize,
}

impl Geometry {
    fn taps(&self) -> usize {
        self.axes[0].size * self.axes[1].size
    }

    fn output_pixels(&self) -> usize {
        self.batch * self.axes[0].output * self.axes[1].output
    }

    fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.groups == self.in_channels && self.groups == self.out_channels
    }

    /// The number of floating-point operations of a convolution, and of either gradient.
    pub fn flops(&self) -> u64 {
        let group_channels = self.in_channels / self.groups;
        multiply_add_flops(&[self.output_pixels(), self.taps(), group_channels, self.out_channels])
    }
}

/// What a convolution kernel computes, from which two operands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    /// y from x and w.
    Forward,
    /// dx from dy and w.
    InputGrad,
    /// dw from x and dy.
    WeightGrad,
}

/// What a plan depends on besides the sizes.
#[derive(Clone, Copy, Debug)]
pub struct Choices {
    /// Whether Winograd's algorithm is allowed.
    pub allows_winograd: bool,
    /// Whether the weight is [`Prepacked`](crate::gemm::Prepacked), with its output channels as the
    /// columns. That needs the forward direction and one group.
    pub is_prepacked: bool,
}

/// The plan of a convolution or of one of its gradients, by the algorithm that suits its sizes.
#[derive(Clone, Debug)]
pub struct Convolution {
    algorithm: Algorithm,
}

#[derive(Clone, Debug)]
enum Algorithm {
    Dense(Dense),
    Depthwise(Depthwise),
    Winograd(Box<Winograd>),
}

impl Convolution {
    /// Plans the convolution for `threads`.
    pub fn new(
        geometry: Geometry,
        direction: Direction,
        Choices { allows_winograd, is_prepacked }: Choices,
        isa: Isa,
        threads: usize,
    ) -> Self {
        let algorithm = if allows_winograd
            && let Some(plan) = Winograd::new(geometry, direction, is_prepacked, isa, threads)
        {
            Algorithm::Winograd(Box::new(plan))
        } else if geometry.is_depthwise() {
            Algorithm::Depthwise(Depthwise::new(geometry, direction))
        } else {
            Algorithm::Dense(Dense::new(geometry, direction, is_prepacked, isa, threads))
        };
        Self { algorithm }
    }

    /// The name of the algorithm.
    pub fn algorithm(&self) -> &'static str {
        match self.algorithm {
            Algorithm::Dense(_) => "dense",
            Algorithm::Depthwise(_) => "depthwise",
            Algorithm::Winograd(_) => "winograd",
        }
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        match &self.algorithm {
            Algorithm::Dense(plan) => plan.temporary_len(),
            Algorithm::Depthwise(plan) => plan.temporary_len(),
            Algorithm::Winograd(plan) => plan.temporary_len(),
        }
    }

    /// Computes the result from the two operands that [`Direction`] names. The weight's gradient
    /// takes no addend.
    pub fn run(&self, workers: &mut Workers<'_>, operands: [&[f32]; 2], output: Output<'_>) {
        match &self.algorithm {
            Algorithm::Dense(plan) => plan.run(workers, operands, output),
            Algorithm::Depthwise(plan) => plan.run(workers, operands, output),
            Algorithm::Winograd(plan) => plan.run(workers, operands, output),
        }
    }
}
