//! Converts between the integers of a quantised weight and the floats that train in their place.
//!
//! An update is far smaller than the step between two codes, so it goes to a float copy. The model
//! reads that copy rounded, exactly as an export stores it, and gradients pass straight through the
//! rounding (Jacob et al., 2018).

use whaam_ir::{Activation, DType, Result, Tensor, Unary, Val};

/// The share of a step over which float copies start out. Less than all, so that none is near a tie.
const SPREAD: f64 = 0.98;
/// The fractions of its multiples cover an interval evenly, whatever a tensor's shape.
const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;

/// How a stored tensor's codes stand for `(code - zero_point) * scale`.
#[derive(Clone, Debug)]
pub struct Quantization {
    /// The type of the codes.
    pub dtype: DType,
    /// One for the whole tensor, or one for each position of `axis`. None is zero.
    pub scales: Vec<f32>,
    /// One for each scale.
    pub zero_points: Vec<f32>,
    /// The axis of the channels, if there are several scales.
    pub axis: usize,
    /// The lowest code that training may give.
    pub lowest: f64,
    /// The highest.
    pub highest: f64,
}

impl Quantization {
    /// The float copy of `codes` that training starts from, which rounds to those again.
    ///
    /// The weights that were quantised lay anywhere between two codes. If all started in the middle, a
    /// short run would change none, and a longer one very many in the same step. So they are spread out.
    pub(crate) fn float_copy(&self, codes: &Tensor) -> Result<Tensor> {
        // Wider codes have fine steps, and f32 has too few digits to lie between them.
        let spread = if self.dtype.size() == 1 { SPREAD } else { 0.0 };
        self.convert(codes, DType::F32, |position, code, scale, zero_point| {
            let offset = ((position as f64 * GOLDEN_RATIO + 0.5).fract() - 0.5) * spread;
            (f64::from(code - zero_point) + offset) * f64::from(scale)
        })
    }

    /// The nearest code to each of `floats`.
    pub(crate) fn quantize(&self, floats: &Tensor) -> Result<Tensor> {
        self.convert(floats, self.dtype, |_, value, scale, zero_point| {
            let code = (value / scale).round_ties_even() + zero_point;
            f64::from(code).clamp(self.lowest, self.highest)
        })
    }

    /// What [`quantize`](Self::quantize) gives, as nodes that compute in f32. The gradient passes
    /// unless a code saturates.
    pub(crate) fn codes<'b>(&self, floats: Val<'b>) -> Result<Val<'b>> {
        let per_channel = |numbers: &[f32]| -> Result<Val<'b>> {
            if let [only] = numbers {
                return Ok(floats.builder.scalar(DType::F32, f64::from(*only)));
            }
            let vector = floats.builder.constant(Tensor::new(numbers, &[numbers.len()])?);
            Ok(vector.along(self.axis, floats.rank()))
        };
        let mut codes = (floats / per_channel(&self.scales)?).apply(Unary::RoundThrough);
        if self.zero_points.iter().any(|&zero_point| zero_point != 0.0) {
            codes = codes + per_channel(&self.zero_points)?;
        }
        // As in QuantizeLinear, the quarter leaves the outermost codes their gradient.
        let clamp = Activation::Clamp((self.lowest - 0.25).into(), (self.highest + 0.25).into());
        Ok(codes.apply(clamp).apply(Unary::RoundThrough))
    }

    /// A tensor of `dtype` with `formula` of each element's position, value, scale and zero point.
    fn convert(
        &self,
        tensor: &Tensor,
        dtype: DType,
        formula: impl Fn(usize, f32, f32, f32) -> f64,
    ) -> Result<Tensor> {
        let run_length: usize = tensor.shape().iter().skip(self.axis + 1).product();
        let floats = tensor.view().cast(DType::F32)?;
        let converted = floats.as_slice::<f32>()?.iter().enumerate().map(|(position, &value)| {
            let channel = position / run_length % self.scales.len();
            formula(position, value, self.scales[channel], self.zero_points[channel])
        });
        Tensor::from_floats(dtype, tensor.shape(), converted)
    }
}

/// The least that a scale of this type may become in training.
pub(crate) fn smallest_scale(dtype: DType) -> f64 {
    // The first is the smallest number of its type. Dividing by the second does not yet overflow.
    if dtype == DType::F16 { 2.0_f64.powi(-24) } else { 1e-30 }
}
