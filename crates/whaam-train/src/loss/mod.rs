//! Losses. Each takes inputs for its labels, and yields a sum and a count.

use serde::{Deserialize, Serialize};
use whaam_ir::{
    Activation, Composite, DType, Dim, IGNORED_LABEL, IndexKind, Op, Result, Tensor, TensorType,
    Val, ensure, error,
};

mod ctc;

/// What to minimise.
#[derive(Clone, Debug)]
pub struct Loss {
    /// The name of the model's tensor that is judged.
    pub output: String,
    /// The name of the input that the loss adds.
    pub labels: String,
    /// How it is judged.
    pub kind: LossKind,
}

/// How a tensor is judged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LossKind {
    /// The tensor's sum is the loss, and there are no labels.
    Sum,
    /// The mean negative log-probability of integer labels.
    CrossEntropy {
        /// The axis of the classes, counted from the end if negative.
        axis: i64,
        /// The weight of each class.
        weight: Option<Vec<f64>>,
        /// The share of each label that is spread evenly over all classes.
        label_smoothing: f64,
    },
    /// The cross-entropy of each position against the label at the next.
    NextToken,
    /// The mean cross-entropy of each logit against a probability.
    BinaryCrossEntropy,
    /// The mean squared error.
    Mse,
    /// The mean absolute error.
    L1,
    /// Half the squared error, which goes on in a straight line.
    Huber {
        /// The error at which it does.
        delta: f64,
    },
    /// The mean divergence of each row's softmax from that of the labels, times the temperature squared.
    KlDivergence {
        /// What both sides are divided by.
        temperature: f64,
    },
    /// Connectionist temporal classification.
    Ctc {
        /// The class that stands for no label.
        blank: usize,
        /// The name of a second input, with each example's number of frames.
        lengths: Option<String>,
    },
}

/// A loss in a graph.
pub(crate) struct Judgement<'b> {
    pub sum: Val<'b>,
    /// What the sum is divided by.
    pub count: Val<'b>,
    /// The predicted classes and the right ones, of which some may be ignored.
    pub guesses: Option<[Val<'b>; 2]>,
    pub class_count: Option<usize>,
}

impl<'b> Judgement<'b> {
    fn of(terms: Val<'b>) -> Self {
        Self { sum: total(terms), count: element_count(terms), guesses: None, class_count: None }
    }

    pub fn mean(&self) -> Val<'b> {
        self.sum / divisor(self.count)
    }
}

/// A batch in which every label is ignored divides by 1.
pub(crate) fn divisor(count: Val<'_>) -> Val<'_> {
    count.greater(0.0).select(count, 1.0)
}

/// The value of the loss whose kind is `json`, on an output followed by the loss's inputs.
pub fn mean_loss<'b>(json: &str, operands: &[Val<'b>]) -> Result<Val<'b>> {
    let kind: LossKind =
        serde_json::from_str(json).map_err(|why| error!(Model, "the loss is malformed: {why}"))?;
    let (&output, given) =
        operands.split_first().ok_or_else(|| error!(Model, "it has no input"))?;
    let expected = kind.input_types(&output.ty(), "")?;
    ensure!(expected.len() == given.len(), Model, "expected {} inputs", expected.len() + 1);
    let conform = |(ty, &value): (&TensorType, &Val<'b>)| {
        let fits = ty.rank() == value.rank() && (ty.dtype.is_float() || !value.dtype().is_float());
        ensure!(fits, Options, "expected labels of {ty}, found {}", value.ty());
        let is_free = matches!(kind, LossKind::Ctc { .. });
        Ok(if is_free { value } else { value.reshape(&ty.shape) }.cast(ty.dtype))
    };
    let inputs = expected.iter().zip(given).map(conform).collect::<Result<Vec<_>>>()?;
    Ok(kind.judge(output, &inputs)?.mean())
}

fn total(x: Val<'_>) -> Val<'_> {
    x.sum_to(&[])
}

fn element_count(x: Val<'_>) -> Val<'_> {
    x.builder.dim_value(whaam_ir::element_count(&x.shape())).cast(x.dtype())
}

/// What went into `op`, if `x` is its result, perhaps reshaped or transposed since.
fn before<'b>(x: Val<'b>, op: &Op) -> Option<Val<'b>> {
    match x.definition()? {
        (own, operands) if own == *op => Some(operands[0]),
        (view @ (Op::Reshape(_) | Op::Permute(_)), operands) => {
            Some(before(operands[0], op)?.apply(view))
        }
        _ => None,
    }
}

fn class_axis(output: &TensorType, axis: i64) -> Result<usize> {
    let position = usize::try_from(if axis < 0 { axis + output.rank() as i64 } else { axis }).ok();
    position
        .filter(|&axis| axis < output.rank())
        .ok_or_else(|| error!(Options, "{output} has no such axis of classes"))
}

impl Loss {
    /// The name and type of each input that it adds, on an output of type `output`.
    pub fn inputs(&self, output: &TensorType) -> Result<Vec<(&str, TensorType)>> {
        let types = self.kind.input_types(output, &self.labels).map_err(|why| self.blame(why))?;
        let lengths = if let LossKind::Ctc { lengths, .. } = &self.kind { lengths } else { &None };
        Ok([self.labels.as_str()].into_iter().chain(lengths.as_deref()).zip(types).collect())
    }

    pub(crate) fn blame(&self, error: whaam_ir::Error) -> whaam_ir::Error {
        error.within(format_args!("the loss on '{}'", self.output))
    }
}

impl LossKind {
    fn input_types(&self, output: &TensorType, labels: &str) -> Result<Vec<TensorType>> {
        ensure!(output.dtype.is_float(), Options, "expected floats, found {output}");
        let classes_on = |axis| -> Result<_> {
            let mut shape = output.shape.clone();
            shape.remove(class_axis(output, axis)?);
            Ok(vec![TensorType::new(DType::I64, shape)])
        };
        let is_sequence = output.rank() == 3;
        Ok(match self {
            Self::Sum => Vec::new(),
            Self::CrossEntropy { axis, .. } => classes_on(*axis)?,
            Self::NextToken | Self::Ctc { .. } if !is_sequence => {
                whaam_ir::bail!(Options, "expected [batch, sequence, classes], found {output}")
            }
            Self::NextToken => classes_on(-1)?,
            Self::Ctc { lengths, .. } => {
                let shape = [output.shape[0], Dim::symbol(&format!("{labels}.shape[1]"))];
                let ranks = [2, 1].into_iter().take(1 + usize::from(lengths.is_some()));
                ranks.map(|rank| TensorType::new(DType::I64, &shape[..rank])).collect()
            }
            _ => vec![output.clone()],
        })
    }

    pub(crate) fn judge<'b>(&self, output: Val<'b>, inputs: &[Val<'b>]) -> Result<Judgement<'b>> {
        let positive = |name: &str, value: f64| {
            ensure!(value > 0.0 && value.is_finite(), Options, "{name} must be above 0");
            Ok(())
        };
        Ok(match *self {
            Self::Sum => Judgement::of(total(output)),
            Self::CrossEntropy { axis, ref weight, label_smoothing } => {
                cross_entropy(output, inputs[0], axis, weight.as_deref(), label_smoothing)?
            }
            // Moving the labels spares a copy of the logits.
            Self::NextToken => {
                let padded = inputs[0].pad(1, [Dim::ZERO, Dim::ONE], IGNORED_LABEL as f64);
                cross_entropy(output, padded.narrow(1, 1, output.dim(1)), -1, None, 0.0)?
            }
            Self::BinaryCrossEntropy => binary_cross_entropy(output, inputs[0]),
            Self::Mse => {
                let error = output - inputs[0];
                Judgement::of(error * error)
            }
            Self::L1 => Judgement::of((output - inputs[0]).abs()),
            Self::Huber { delta } => {
                positive("delta", delta)?;
                let error = output - inputs[0];
                let straight = (error.abs() - delta / 2.0) * delta;
                Judgement::of(error.abs().less(delta).select(error * error * 0.5, straight))
            }
            Self::KlDivergence { temperature } => {
                positive("temperature", temperature)?;
                let last = class_axis(&output.ty(), -1)?;
                let [own, target] =
                    [output, inputs[0]].map(|x| (x / temperature).apply(Composite::LogSoftmax));
                let gaps = target.equal(f64::NEG_INFINITY).select(own.zeros_like(), target - own);
                Judgement::of((target.exp() * gaps).sum(&[last]) * temperature.powi(2))
            }
            Self::Ctc { blank, .. } => {
                Judgement::of(ctc::losses(output, inputs[0], inputs.get(1).copied(), blank)?)
            }
        })
    }
}

fn cross_entropy<'b>(
    output: Val<'b>,
    labels: Val<'b>,
    axis: i64,
    weight: Option<&[f64]>,
    smoothing: f64,
) -> Result<Judgement<'b>> {
    let (b, dtype, axis) = (output.builder, output.dtype(), class_axis(&output.ty(), axis)?);
    ensure!((0.0..=1.0).contains(&smoothing), Options, "label_smoothing must be from 0 to 1");
    let (last, classes) = (output.last_axis(), output.dim(axis));
    ensure!(
        classes != Dim::ONE,
        Options,
        "{} has one class, whose cross-entropy is always 0; use binary cross-entropy or MSE",
        output.ty()
    );

    let rows = output.move_axis(axis, last);
    // Undoing a LogSoftmax only saves time, and is right only if it is over the same axis.
    let logits = before(output, &Composite::Softmax.into()).map(|x| x.move_axis(axis, last));
    let logits = logits.or(rows.operands_of(Composite::LogSoftmax).map(|[x]| x)).unwrap_or(rows);

    let checked =
        labels.apply(Op::CheckIndex { len: classes, kind: IndexKind::Label }).unsqueeze(last);
    let counted = !checked.equal(IGNORED_LABEL as f64);

    let mut losses = b.op(Composite::CrossEntropy, &[logits, checked]);
    let mut shares = counted.cast(dtype);
    let mut class_weights = b.scalar(dtype, 1.0);
    if let Some(weight) = weight {
        let found = weight.len();
        ensure!(
            !classes.contradicts(found.into()),
            Options,
            "expected {classes} weights, found {found}"
        );
        let valid = weight.iter().all(|weight| weight.is_finite() && *weight >= 0.0);
        ensure!(valid, Options, "class weights must be finite and not negative");
        let weights = Tensor::from_floats(dtype, &[found], weight.iter().copied())?;
        class_weights = b.constant(weights).reshape(&[classes]);
        shares = class_weights.gather(0, checked);
        losses = losses * shares;
    }
    if smoothing > 0.0 {
        let uniform = -(logits.apply(Composite::LogSoftmax) * class_weights).mean(&[last]);
        losses = losses * (1.0 - smoothing) + counted.select(uniform, 0.0) * smoothing;
    }
    Ok(Judgement {
        sum: total(losses),
        count: total(shares),
        guesses: Some([logits.apply(Op::ArgMax(last)), checked]),
        class_count: classes.size(),
    })
}

fn binary_cross_entropy<'b>(output: Val<'b>, labels: Val<'b>) -> Judgement<'b> {
    let b = output.builder;
    let logits = before(output, &Activation::Sigmoid.into()).unwrap_or(output);
    let message = "a label is out of range: binary cross-entropy expects labels from 0 to 1".into();
    let at_most = |low, high| Val::binary(low, whaam_ir::Binary::LessEqual, high);
    let [zero, one] = [0.0, 1.0].map(|bound| b.scalar(logits.dtype(), bound));
    let in_range = at_most(zero, labels) & at_most(labels, one);
    let targets = b.op(Op::Assert { diverged: false, message }, &[labels, in_range]);

    let guesses = [logits.greater(0.0), targets.greater(0.5)].map(|is_set| is_set.cast(DType::I64));
    Judgement {
        guesses: Some(guesses),
        class_count: Some(2),
        ..Judgement::of(logits.softplus() - logits * targets)
    }
}
