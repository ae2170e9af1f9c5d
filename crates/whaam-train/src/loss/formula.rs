//! Losses that a task brings along, which may read several tensors and take several targets.

use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use whaam_ir::{Result, TensorType, Val};

use super::distillation::Matching;
use super::{LossInput, LossKind};

/// A loss as a builder of graph nodes. Ranks compare its `Debug` text, to see that they have the same.
pub trait Formula: Debug + Send + Sync + RefUnwindSafe {
    /// What messages and an export's metadata call it.
    fn name(&self) -> &'static str;

    /// Whether an example's loss depends on the others in its batch. Ranks then gather the tensors that
    /// it reads, so that it sees the whole batch.
    fn compares_examples(&self) -> bool {
        false
    }

    /// The inputs that it adds to a model, given the types of the tensors that it reads.
    fn targets(&self, tensors: &[TensorType]) -> Result<Vec<LossInput<'_>>>;

    /// The built-in loss that it applies to its tensor at `position`, if any. It is then given the logits
    /// in place of probabilities, as that loss would be.
    fn built_in(&self, _position: usize) -> Option<&LossKind> {
        None
    }

    /// How the model's output is compared with a teacher's, if it can learn from one.
    fn matching(&self) -> Option<Matching> {
        None
    }

    /// Adds its nodes. `targets` are the inputs that [`targets`](Self::targets) asked for.
    fn build<'b>(&self, tensors: &[Val<'b>], targets: &[Val<'b>]) -> Result<LossTerms<'b>>;
}

/// What a [`Formula`] gives for a batch. The loss is `sum / count`.
pub struct LossTerms<'b> {
    /// A scalar that adds up over batches and ranks.
    pub sum: Val<'b>,
    /// Another, of the same type.
    pub count: Val<'b>,
    /// What only an evaluation computes, for the metrics. Each has the examples on its first axis.
    pub judged: Vec<Val<'b>>,
}

/// A formula with the tensors that it is applied to.
#[derive(Clone, Debug)]
pub struct AppliedFormula {
    /// The formula.
    pub formula: Arc<dyn Formula>,
    /// The names of the tensors that it reads after [`Loss::output`](super::Loss::output).
    pub other_tensors: Vec<String>,
}

impl PartialEq for AppliedFormula {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.formula, &other.formula) && self.other_tensors == other.other_tensors
    }
}
