//! The type rules of composites.
//!
//! Each rule looks at one input whose shape decides all the others, and writes down the whole
//! signature that follows from it. One loop then compares the actual inputs with that signature.

use super::{Composite, Rotary, attention};
use crate::op::infer::{expect_type, with_dtype};
use crate::op::window::output_shape;
use crate::{DType, Dim, Op, Result, TensorType, bail, ensure};

/// The length of the vector of coefficients that [`Composite::Adam`] takes.
const ADAM_COEFFICIENTS: usize = 6;

/// The types that a composite's inputs must have, and those of its outputs.
pub(super) struct Signature {
    inputs: Vec<TensorType>,
    outputs: Vec<TensorType>,
}

impl Signature {
    pub fn new(inputs: &[&TensorType], outputs: &[&TensorType]) -> Self {
        let to_owned = |types: &[&TensorType]| types.iter().copied().cloned().collect();
        Self { inputs: to_owned(inputs), outputs: to_owned(outputs) }
    }

    pub fn with_more_inputs(mut self, inputs: Vec<TensorType>) -> Self {
        self.inputs.extend(inputs);
        self
    }
}

impl Composite {
    /// The types of the outputs, or why the composite cannot take these inputs.
    pub(crate) fn infer(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let signature = self.signature(inputs)?;
        let count = signature.inputs.len();
        ensure!(inputs.len() == count, Model, "expected {count} inputs");
        for (found, expected) in inputs.iter().zip(&signature.inputs) {
            expect_type(found, expected)?;
        }
        Ok(signature.outputs)
    }

    /// The position of the input of floats from whose type the signature follows.
    fn deciding_input(&self) -> usize {
        match self {
            Self::MaxPoolGrad { .. } | Self::GruGrad => 1,
            Self::LstmGrad => 2,
            _ => 0,
        }
    }

    fn signature(&self, inputs: &[&TensorType]) -> Result<Signature> {
        let x = input(inputs, self.deciding_input())?;
        ensure!(x.dtype.is_float(), Model, "expected floats, found {x}");
        Ok(match self {
            Self::Activation(_) => Signature::new(&[x], &[x]),
            Self::ActivationGrad(_) => Signature::new(&[x, x], &[x]),
            Self::Softmax | Self::GuardedSoftmax | Self::LogSoftmax => {
                expect_rows(x)?;
                Signature::new(&[x], &[x])
            }
            Self::SoftmaxGrad => {
                expect_rows(x)?;
                Signature::new(&[x, x], &[x])
            }
            Self::LayerNorm { .. } => {
                let statistic = one_per_row(x)?;
                let weight = single_row(x);
                Signature::new(&[x, &weight, &weight], &[x, &statistic, &statistic])
            }
            Self::LayerNormGrad { .. } => {
                let statistic = one_per_row(x)?;
                let weight = single_row(x);
                Signature::new(&[x, &weight, &statistic, &statistic, x], &[x, &weight, &weight])
            }
            Self::CrossEntropy => {
                let loss = one_per_row(x)?;
                Signature::new(&[x, &with_dtype(&loss, DType::I64)], &[&loss])
            }
            Self::CrossEntropyGrad => {
                let loss = one_per_row(x)?;
                Signature::new(&[x, &with_dtype(&loss, DType::I64), &loss], &[x])
            }
            Self::MaxPool(window) => {
                let y = x.with_shape(output_shape(window, &x.shape)?);
                Signature::new(&[x], &[&y, &with_dtype(&y, DType::I32)])
            }
            Self::MaxPoolGrad { window, shape } => {
                let dy = x.with_shape(output_shape(window, shape)?);
                let dx = x.with_shape(shape.clone());
                Signature::new(&[&with_dtype(&dy, DType::I32), &dy], &[&dx])
            }
            Self::Lstm => {
                let RecurrentTypes { states, state, recurrence } = &RecurrentTypes::lstm(x)?;
                Signature::new(&[x, recurrence, state, state], &[states, states, x])
            }
            Self::LstmGrad => {
                let RecurrentTypes { states, state, recurrence } = &RecurrentTypes::lstm(x)?;
                Signature::new(&[states, states, x, states, state, recurrence], &[x, state, state])
            }
            Self::Gru => {
                let RecurrentTypes { states, state, recurrence } = &RecurrentTypes::gru(x)?;
                Signature::new(&[x, recurrence, state], &[states, x])
            }
            Self::GruGrad => {
                let RecurrentTypes { states, state, recurrence } = &RecurrentTypes::gru(x)?;
                Signature::new(&[states, x, states, state, recurrence], &[x, state])
            }
            &Self::Attention(form) => attention::Types::new(form, inputs)?.forward(),
            &Self::AttentionGrad(form) => attention::Types::new(form, inputs)?.backward(),
            Self::Rotary(_) => Rotary::signature(x)?,
            Self::QuantizedMatMul(format) => format.signature(x, input(inputs, 1)?)?,
            Self::QuantizedMatMulGrad(format) => format.gradient_signature(x, input(inputs, 1)?)?,
            Self::RoundedMatMul(form) => form.signature(x, input(inputs, 1)?)?,
            Self::ProjectedLoss(form) => form.signature(x, input(inputs, 1)?)?,
            Self::LiveMatMul => {
                let w = match inputs.get(1) {
                    Some(&w) if w.rank() == 2 => w,
                    _ => bail!(Model, "expected a matrix"),
                };
                let is_live = with_dtype(&one_per_row(x)?, DType::Bool);
                let y = Op::MatMul(None).infer(&[x, w], &[])?;
                Signature::new(&[x, w, &is_live], &[&y[0]])
            }
            Self::Adam => {
                let coefficients = TensorType::known(x.dtype, &[ADAM_COEFFICIENTS]);
                Signature::new(&[x, x, x, x, &coefficients], &[x, x, x])
            }
            Self::SparseAdam => {
                let indices = input(inputs, 3)?;
                let rows = Op::Gather(0).infer(&[x, indices], &[])?;
                let coefficients = TensorType::known(x.dtype, &[ADAM_COEFFICIENTS]);
                Signature::new(&[x, x, x, indices, &rows[0], &coefficients], &[x, x, x])
            }
        })
    }
}

fn input<'t>(inputs: &[&'t TensorType], position: usize) -> Result<&'t TensorType> {
    ensure!(position < inputs.len(), Model, "too few inputs");
    Ok(inputs[position])
}

fn expect_rows(x: &TensorType) -> Result<()> {
    ensure!(x.rank() > 0, Model, "a scalar has no rows");
    Ok(())
}

/// The type with one number for each row of `x`: `[n, 5]` gives `[n, 1]`.
fn one_per_row(x: &TensorType) -> Result<TensorType> {
    expect_rows(x)?;
    let mut result = x.clone();
    result.shape[x.rank() - 1] = Dim::ONE;
    Ok(result)
}

/// The type of one row of `x`: `[n, 5]` gives `[5]`.
fn single_row(x: &TensorType) -> TensorType {
    x.with_shape(&x.shape[x.rank().saturating_sub(1)..])
}

/// The types around a recurrent layer, which follow from its gates, `[steps, batch, 4 * hidden]`.
struct RecurrentTypes {
    /// One state for each step.
    states: TensorType,
    state: TensorType,
    /// The weight that multiplies the previous output.
    recurrence: TensorType,
}

impl RecurrentTypes {
    fn lstm(gates: &TensorType) -> Result<Self> {
        Self::new(gates, 4)
    }

    /// One of a GRU's four terms depends on the input alone.
    fn gru(terms: &TensorType) -> Result<Self> {
        Self::new(terms, 3)
    }

    fn new(gates: &TensorType, recurrent_gates: usize) -> Result<Self> {
        let [steps, batch, width] = gates.shape[..] else {
            bail!(Model, "expected gates of rank 3, found {gates}");
        };
        let hidden = width.floor_div(4.into());
        ensure!(!width.contradicts(hidden * 4), Model, "{width} does not divide into four gates");
        Ok(Self {
            states: gates.with_shape([steps, batch, hidden]),
            state: gates.with_shape([batch, hidden]),
            recurrence: gates.with_shape([hidden * recurrent_gates, hidden]),
        })
    }
}
