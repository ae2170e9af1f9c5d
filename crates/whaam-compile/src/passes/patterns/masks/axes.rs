//! Tracks which axis of the scores each axis of a value in a mask's formula ends up as.

use whaam_ir::{Dim, Op, Val};

/// The scores are `[batch, heads, queries, keys]`.
const SCORES_RANK: usize = 4;

/// For each axis of a value, the axis of the scores that it runs along, or `None` if its length is 1.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Axes(Vec<Option<usize>>);

impl Axes {
    /// The axes of a value that has the scores' shape.
    pub fn of_scores(value: Val<'_>) -> Self {
        Self((0..SCORES_RANK).map(Some).collect()).for_shape_of(value)
    }

    /// The axes of `value`, if they line up with the last of these, as they do in a broadcast.
    pub fn for_shape_of(&self, value: Val<'_>) -> Self {
        let last = &self.0[self.0.len() - value.rank()..];
        let pairs = last.iter().zip(value.shape());
        Self(pairs.map(|(&axis, len)| if len == Dim::ONE { None } else { axis }).collect())
    }

    pub fn scores_axis(&self, axis: usize) -> Option<usize> {
        self.0[axis]
    }

    pub fn contains(&self, scores_axis: usize) -> bool {
        self.0.contains(&Some(scores_axis))
    }

    /// What `value` is a view of, and the axes of that, if the view keeps each axis whole.
    pub fn behind_view<'b>(&self, value: Val<'b>) -> Option<(Val<'b>, Self)> {
        let (op, operands) = value.definition()?;
        let source = *operands.first()?;
        let source_axes = match op {
            Op::Broadcast(_) => self.for_shape_of(source),
            Op::Permute(permutation) => {
                let mut source_axes = self.clone();
                for (axis, from) in permutation.into_iter().enumerate() {
                    source_axes.0[from] = self.0[axis];
                }
                source_axes
            }
            Op::Reshape(shape) if long_axes(&shape) == long_axes(&source.shape()) => {
                let mut targets = self.0.iter().copied().flatten();
                let target_of = |len| if len == Dim::ONE { None } else { targets.next() };
                Self(source.shape().into_iter().map(target_of).collect())
            }
            _ => return None,
        };

        // A symbol that is broadcast to 1 has no axis of the scores left to run along.
        let is_complete =
            source_axes.0.iter().flatten().count() == long_axes(&source.shape()).len();
        is_complete.then_some((source, source_axes))
    }

    /// `value`, which has these axes, with those of the scores instead.
    pub fn arrange<'b>(&self, value: Val<'b>) -> Val<'b> {
        let mut order: Vec<_> = (0..value.rank()).collect();
        // Axes of length 1 can stand anywhere, so most values need no transpose.
        if !self.0.iter().flatten().is_sorted() {
            order.sort_by_key(|&axis| self.0[axis]);
        }
        let mut shape = [Dim::ONE; SCORES_RANK];
        for (axis, target) in self.0.iter().enumerate() {
            if let &Some(target) = target {
                shape[target] = value.dim(axis);
            }
        }
        value.permute(&order).reshape(&shape)
    }
}

/// The lengths that are not known to be 1.
fn long_axes(shape: &[Dim]) -> Vec<Dim> {
    shape.iter().copied().filter(|&len| len != Dim::ONE).collect()
}
