//! Two-dimensional convolutions and max pooling, with their gradients.
//!
//! Images are `[batch, height, width, channels]`, so that vectors run along the channels. Weights are
//! `[taps down, taps across, input channels of a group, output channels]`. A *tap* is one position in
//! the window, so a 3 x 3 convolution has nine.
//!
//! [`Convolution`] picks one of four algorithms:
//!
//! - `winograd`, for 3 x 3 windows with many channels, saves most of the multiplications.
//! - `depthwise`, where each channel has its own filter, loops over the taps directly.
//! - `direct`, for images of few channels, is a matmul that reads the patches where they lie.
//! - `dense`, for all others, is a matmul of the image's patches by the weight.

mod cached;
mod channel_sums;
mod dense;
mod depthwise;
mod direct;
mod lookahead;
mod patches;
mod pool;
mod stencil;
mod winograd;

use dense::Dense;
use depthwise::Depthwise;
use direct::Direct;
pub use pool::{MaxPool, MaxPoolGrad};
use winograd::Winograd;

use crate::gemm::Output;
use crate::shape::multiply_add_flops;
use crate::{Floats, Isa, Workers};

/// Tells the compiler that a branch is seldom taken, so that the other one needs no jump.
#[cold]
#[inline(always)]
fn rarely() {}

/// An operand that the plan cannot read in 16 bits.
fn in_f32(operand: Floats<'_>) -> &[f32] {
    match operand {
        Floats::F32(floats) => floats,
        Floats::Narrow(..) => panic!("this operand of a convolution must be in f32"),
    }
}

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
    /// Whether x could be had as `[batch, channels, height, width]` without a copy. The plan says whether
    /// it [takes that](Convolution::reads_planes).
    pub has_planar_images: bool,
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
    Direct(Direct),
    Winograd(Box<Winograd>),
}

impl Convolution {
    /// Plans the convolution for `threads`.
    pub fn new(
        geometry: Geometry,
        direction: Direction,
        choices: Choices,
        isa: Isa,
        threads: usize,
    ) -> Self {
        let Choices { allows_winograd, is_prepacked, .. } = choices;
        let algorithm = if allows_winograd
            && let Some(plan) = Winograd::new(geometry, direction, is_prepacked, isa, threads)
        {
            Algorithm::Winograd(Box::new(plan))
        } else if geometry.is_depthwise() {
            Algorithm::Depthwise(Depthwise::new(geometry, direction))
        } else if let Some(plan) = Direct::new(geometry, direction, choices, isa) {
            Algorithm::Direct(plan)
        } else {
            Algorithm::Dense(Dense::new(geometry, direction, is_prepacked, isa, threads))
        };
        Self { algorithm }
    }

    /// Whether x must be given in planes, rather than with its channels last.
    pub fn reads_planes(&self) -> bool {
        matches!(&self.algorithm, Algorithm::Direct(plan) if plan.reads_planes())
    }

    /// Whether x and dy may be stored in 16 bits. The weight never may.
    pub fn reads_narrow_images(&self) -> bool {
        match &self.algorithm {
            Algorithm::Depthwise(plan) => plan.reads_narrow_images(),
            Algorithm::Dense(_) | Algorithm::Winograd(_) => true,
            Algorithm::Direct(plan) => plan.reads_narrow_images(),
        }
    }

    /// The name of the algorithm.
    pub fn algorithm(&self) -> &'static str {
        match self.algorithm {
            Algorithm::Dense(_) => "dense",
            Algorithm::Depthwise(_) => "depthwise",
            Algorithm::Direct(_) => "direct",
            Algorithm::Winograd(_) => "winograd",
        }
    }

    /// The number of floats of temporary memory that [`run`](Self::run) needs.
    pub fn temporary_len(&self) -> usize {
        match &self.algorithm {
            Algorithm::Dense(plan) => plan.temporary_len(),
            Algorithm::Depthwise(plan) => plan.temporary_len(),
            Algorithm::Direct(plan) => plan.temporary_len(),
            Algorithm::Winograd(plan) => plan.temporary_len(),
        }
    }

    /// The rows of sums that [`run_and_sum`](Self::run_and_sum) writes, if this plan can.
    pub fn channel_sum_rows(&self) -> Option<usize> {
        match &self.algorithm {
            Algorithm::Depthwise(Depthwise::Sliding(plan)) => plan.channel_sum_rows(),
            _ => None,
        }
    }

    /// Like [`run`](Self::run), and also writes rows of `sums`. Together they are the sum of each channel
    /// of what the output holds after the epilogue.
    pub fn run_and_sum(
        &self,
        workers: &mut Workers<'_>,
        [images, weight]: [Floats<'_>; 2],
        output: Output<'_>,
        sums: &mut [f32],
    ) {
        match &self.algorithm {
            Algorithm::Depthwise(Depthwise::Sliding(plan)) if plan.channel_sum_rows().is_some() => {
                plan.filter(workers, images, in_f32(weight), output, Some(sums));
            }
            _ => panic!("this plan cannot sum its channels"),
        }
    }

    /// Computes the result from the two operands that [`Direction`] names. The weight's gradient
    /// takes no addend.
    pub fn run(&self, workers: &mut Workers<'_>, operands: [Floats<'_>; 2], output: Output<'_>) {
        match &self.algorithm {
            Algorithm::Dense(plan) => plan.run(workers, operands, output),
            Algorithm::Depthwise(plan) => plan.run(workers, operands, output),
            Algorithm::Direct(plan) => plan.run(workers, operands, output),
            Algorithm::Winograd(plan) => plan.run(workers, operands, output),
        }
    }
}
