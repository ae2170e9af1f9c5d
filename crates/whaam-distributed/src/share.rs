//! How work is divided: a batch into shares of examples, and a weight into shards of elements.
//!
//! A share is what one call of a rank's program gets: a rank's part of the batch under data
//! parallelism, or a micro-batch in a pipeline. The losses of all shares must add up to the loss
//! that one process would get on the whole batch, which is what [`LossScaling`] sees to.

use std::ops::Range;

use whaam_train::{LabelKind, Loss, LossKind, Objective};

/// The elements of a flattened tensor of `len` that `rank` of `ranks` updates. All shards are equally
/// long, except that the last ones may be short or empty.
pub(crate) fn shard(len: usize, rank: usize, ranks: usize) -> Range<usize> {
    let shard_len = len.div_ceil(ranks);
    let start = (shard_len * rank).min(len);
    let end = (shard_len * (rank + 1)).min(len);
    start..end
}

/// The examples of a batch that one call gets.
#[derive(Clone, Debug)]
pub(crate) struct Share {
    /// Their positions in the batch. A rank must join in every collective even if this is empty, so
    /// the call then gets the batch's first example and gives it no weight.
    pub rows: Range<usize>,
    pub batch_size: usize,
}

impl Share {
    /// Part `index` of `parts` nearly equal ones.
    pub fn new(batch_size: usize, index: usize, parts: usize) -> Self {
        Self { rows: batch_size * index / parts..batch_size * (index + 1) / parts, batch_size }
    }

    /// All of a batch.
    pub fn whole(batch_size: usize) -> Self {
        Self { rows: 0..batch_size, batch_size }
    }

    /// The positions of the examples that its call gets.
    pub fn fed_rows(&self) -> Range<usize> {
        if self.rows.is_empty() { 0..1 } else { self.rows.clone() }
    }

    /// How much of the batch it is.
    pub fn fraction(&self) -> f64 {
        self.rows.len() as f64 / self.batch_size as f64
    }

    /// 1, or 0 if its one example is only a stand-in.
    pub fn presence(&self) -> f64 {
        f64::from(!self.rows.is_empty())
    }
}

/// What a loss's sum and count on one share are multiplied by, before all shares' are added up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LossScaling {
    /// A built-in loss counts its own terms, so its sums and counts simply add up.
    Counted,
    /// A custom loss with many terms. Their sums add up, but the count is 1 for the whole batch.
    CustomSum,
    /// A custom loss that is one number, which is taken to be a mean over the examples.
    CustomMean,
    /// A loss that compares examples, and so is computed on the whole batch by every rank.
    WholeBatch,
}

/// See [`Formula::compares_examples`](whaam_train::Formula::compares_examples).
pub(crate) fn compares_examples(loss: &Loss) -> bool {
    matches!(&loss.kind, LossKind::Formula(applied) if applied.formula.compares_examples())
}

impl LossScaling {
    pub fn of(loss: &Loss, objective: &Objective) -> Self {
        if compares_examples(loss) {
            Self::WholeBatch
        } else if loss.kind.labels() != LabelKind::None {
            Self::Counted
        } else if objective.is_on_scalar {
            Self::CustomMean
        } else {
            Self::CustomSum
        }
    }

    pub fn sum_factor(self, share: &Share) -> f64 {
        match self {
            Self::Counted | Self::CustomSum => share.presence(),
            Self::CustomMean | Self::WholeBatch => share.fraction(),
        }
    }

    pub fn count_factor(self, share: &Share) -> f64 {
        match self {
            Self::Counted => share.presence(),
            Self::CustomSum | Self::CustomMean | Self::WholeBatch => share.fraction(),
        }
    }
}
