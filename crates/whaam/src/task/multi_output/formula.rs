//! The weighted sum of the outputs' losses.

use whaam_ir::{Dim, Result, TensorType, Val, ensure};
use whaam_train::{Formula, LossInput, LossKind, LossTerms, WEIGHTS_INPUT, divisor};

use super::plan::Plan;

/// For each output, the judge gets this many tensors: each example's share of the loss's sum and of
/// its count, the predictions, and the labels.
pub(super) const JUDGED_EACH: usize = 4;

#[derive(Debug)]
pub(super) struct WeightedSum {
    terms: Vec<Term>,
    /// Whether it has an input with a weight for each example.
    takes_weights: bool,
}

#[derive(Debug)]
struct Term {
    kind: LossKind,
    /// The name of the input for its labels.
    input: String,
    weight: f64,
}

impl WeightedSum {
    pub fn new(plan: &Plan, takes_weights: bool) -> Result<Self> {
        let mut terms = Vec::new();
        for part in &plan.0 {
            terms.push(Term { kind: part.loss_kind()?, input: part.input(), weight: part.weight });
        }
        Ok(Self { terms, takes_weights })
    }
}

impl Formula for WeightedSum {
    fn name(&self) -> &'static str {
        "weighted-sum"
    }

    fn built_in(&self, position: usize) -> Option<&LossKind> {
        self.terms.get(position).map(|term| &term.kind)
    }

    fn targets(&self, tensors: &[TensorType]) -> Result<Vec<LossInput<'_>>> {
        let mut targets = Vec::new();
        for (term, output) in self.terms.iter().zip(tensors) {
            ensure!(
                output.rank() > 0,
                Options,
                "each output needs an axis of examples, and one is {output}"
            );
            targets.extend(term.kind.inputs(output, &term.input)?);
        }
        if self.takes_weights {
            let first = &tensors[0];
            targets.push(LossInput { name: WEIGHTS_INPUT, ty: first.with_shape([first.shape[0]]) });
        }
        Ok(targets)
    }

    fn build<'b>(&self, tensors: &[Val<'b>], targets: &[Val<'b>]) -> Result<LossTerms<'b>> {
        let dtype = tensors[0].dtype();
        let batch: Dim = tensors[0].dim(0);
        let example_count = tensors[0].builder.dim_value(batch).cast(dtype);
        let weights = targets.get(self.terms.len());

        let mut mean = tensors[0].builder.scalar(dtype, 0.0);
        let mut judged = Vec::new();
        for ((term, &output), &labels) in self.terms.iter().zip(tensors).zip(targets) {
            let of_output = match weights {
                Some(weights) => {
                    let weighted = LossKind::Weighted(Box::new(term.kind.clone()));
                    weighted.terms(output, &[labels, weights.cast(output.dtype())])?
                }
                None => term.kind.terms(output, &[labels])?,
            };
            mean = mean + (of_output.sum / divisor(of_output.count)).cast(dtype) * term.weight;

            // Ranks join what is judged along the axis of examples, so the two scalars are spread over it.
            for total in [of_output.sum, of_output.count] {
                judged.push((total.cast(dtype) / example_count).broadcast(&[batch]));
            }
            judged.extend(if term.kind.regresses() {
                vec![output, labels]
            } else {
                of_output.judged
            });
        }
        let count = weights.map_or(example_count, |weights| weights.sum_to(&[]));
        Ok(LossTerms { sum: mean * count, count, judged })
    }
}
