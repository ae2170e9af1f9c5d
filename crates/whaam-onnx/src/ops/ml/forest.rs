//! Runs an ensemble of decision trees as tensor ops.
//!
//! The nodes of all trees lie in one table. All examples descend all trees together, one level at a
//! time, so each level is a few gathers with no branching. A leaf leads to itself, which lets an
//! example that arrives early wait for the others. `trees.rs` reads a [`Forest`] from a node.

use whaam_ir::{DType, Dim, Op, Reduction, Result, Tensor, Val, ensure};

use super::examples;
use crate::import::node::{Node, checked_indices};

/// A feature is below, at or above a threshold, or it is NaN. Tables list these in that order.
const OUTCOME_COUNT: usize = 4;
const NAN_OUTCOME: usize = 3;

/// How a branch compares a feature with its threshold.
#[derive(Clone, Copy)]
pub(super) enum Comparison {
    AtMost,
    Less,
    AtLeast,
    Greater,
    Equal,
    NotEqual,
}

impl Comparison {
    /// Whether it holds for each outcome.
    fn truth_table(self) -> [bool; OUTCOME_COUNT] {
        match self {
            Self::AtMost => [true, true, false, false],
            Self::Less => [true, false, false, false],
            Self::AtLeast => [false, true, true, false],
            Self::Greater => [false, false, true, false],
            Self::Equal => [false, true, false, false],
            Self::NotEqual => [true, false, true, true],
        }
    }
}

/// A branch as a file describes it. Its children are positions in [`Forest::nodes`].
#[derive(Clone, Copy)]
pub(super) struct Branch {
    pub feature: i64,
    pub comparison: Comparison,
    pub threshold: f64,
    /// Whether a missing feature, which is NaN, passes the test.
    pub nan_is_true: bool,
    pub if_true: usize,
    pub if_false: usize,
}

/// A branch or a leaf, in the one form that all of them share.
#[derive(Clone, Copy)]
pub(super) struct TreeNode {
    feature: i64,
    threshold: f64,
    /// The next node for each outcome.
    next: [usize; OUTCOME_COUNT],
}

impl TreeNode {
    pub fn branch(branch: Branch) -> Self {
        let mut passes = branch.comparison.truth_table();
        passes[NAN_OUTCOME] |= branch.nan_is_true;
        let next = passes.map(|passes| if passes { branch.if_true } else { branch.if_false });
        Self { feature: branch.feature, threshold: branch.threshold, next }
    }

    /// The leaf at `position` of [`Forest::nodes`].
    pub fn leaf(position: usize) -> Self {
        Self { feature: 0, threshold: 0.0, next: [position; OUTCOME_COUNT] }
    }
}

/// What a leaf contributes to one target, which for a classifier is a class.
pub(super) struct Vote {
    /// A position in [`Forest::nodes`].
    pub leaf: usize,
    pub target: i64,
    pub weight: f64,
}

/// How the votes of the trees combine.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Aggregate {
    Sum,
    Average,
    Min,
    Max,
}

impl Aggregate {
    fn reduction(self) -> Reduction {
        match self {
            Self::Sum | Self::Average => Reduction::Sum,
            Self::Min => Reduction::Min,
            Self::Max => Reduction::Max,
        }
    }

    /// The weight that changes no result, which stands in where a leaf has no vote.
    fn neutral(self) -> f64 {
        match self {
            Self::Sum | Self::Average => 0.0,
            Self::Min => f64::INFINITY,
            Self::Max => f64::NEG_INFINITY,
        }
    }
}

pub(super) struct Forest {
    pub nodes: Vec<TreeNode>,
    /// The first node of each tree.
    pub roots: Vec<usize>,
    pub votes: Vec<Vote>,
}

impl Forest {
    /// The combined votes for each example of the input of `n`: `[examples, target_count]`.
    pub fn predict<'b>(
        &self,
        n: &Node<'_, 'b>,
        target_count: usize,
        aggregate: Aggregate,
    ) -> Result<Val<'b>> {
        let x = examples(n)?;
        let weights = n.b.constant(self.weight_table(x.dtype(), target_count, aggregate)?);
        let per_tree = weights.gather(0, self.reached_leaves(x)?);
        let combined = per_tree.reduce(aggregate.reduction(), &[1]).squeeze(&[1]);

        if aggregate == Aggregate::Average {
            return Ok(combined / self.roots.len() as f64);
        }
        // A target for which no tree voted gets zero.
        let has_votes = !combined.equal(aggregate.neutral());
        Ok(has_votes.select(combined, 0.0))
    }

    /// Each node's weight for each target: `[nodes, target_count]`.
    fn weight_table(
        &self,
        dtype: DType,
        target_count: usize,
        aggregate: Aggregate,
    ) -> Result<Tensor> {
        let votes = &self.votes;
        ensure!(
            votes.iter().all(|vote| (0..target_count as i64).contains(&vote.target)),
            Model,
            "a leaf names none of the {target_count} targets"
        );
        let place = |vote: &Vote| (vote.leaf * target_count) as i128 + i128::from(vote.target);
        let places = Tensor::from_integers(DType::I64, &[votes.len()], votes.iter().map(place))?;
        let weights = votes.iter().map(|vote| vote.weight);
        let weights = Tensor::from_floats(dtype, &[votes.len()], weights)?;

        // The file decides the table's size. The interpreter makes it, because that reports a lack of
        // memory as an error. Its scatter also combines several votes for one place.
        let size = Dim::from(self.nodes.len()) * target_count;
        let neutral = Tensor::from_floats(dtype, &[], [aggregate.neutral()])?;
        let blank = evaluate(&Op::Broadcast(vec![size]), &[neutral])?;
        let table = evaluate(&Op::Scatter(aggregate.reduction()), &[blank, places, weights])?;
        table.reshaped(&[self.nodes.len(), target_count])
    }

    /// The leaf that each example of `x` reaches in each tree: `[examples, trees]`.
    fn reached_leaves<'b>(&self, x: Val<'b>) -> Result<Val<'b>> {
        let b = x.builder;
        let depth = self.depth()?;
        let vector = |values: Vec<i64>| -> Result<Val<'b>> {
            Ok(b.constant(Tensor::new(&values, &[values.len()])?))
        };

        let features = vector(self.nodes.iter().map(|node| node.feature).collect())?;
        let features = checked_indices(features, x.dim(1));
        let thresholds = self.nodes.iter().map(|node| node.threshold);
        let thresholds =
            b.constant(Tensor::from_floats(x.dtype(), &[self.nodes.len()], thresholds)?);
        let next = self.nodes.iter().flat_map(|node| node.next);
        let next = vector(next.map(|position| position as i64).collect())?;
        let roots = vector(self.roots.iter().map(|&root| root as i64).collect())?;
        let roots = roots.broadcast(&[x.dim(0), self.roots.len().into()]);

        // A path is constant between thresholds, so no gradient flows to `x`.
        let captures = [x.detach(), features, thresholds, next];
        let outputs = b.repeat(depth.into(), &[roots], &captures, |_, carried, captures| {
            let &[x, features, thresholds, next] = captures else {
                unreachable!("the loop has four captures")
            };
            let current = carried[0];
            let value = x.take_along(1, features.gather(0, current));
            let threshold = thresholds.gather(0, current);
            // The number of these that hold is the outcome. NaN fails every comparison, so it has all.
            let tests = [!value.less(threshold), !value.at_most(threshold), value.is_nan()];
            let [reaches, exceeds, is_nan] = tests.map(|holds| holds.cast(DType::I64));
            Ok(vec![next.gather(0, current * OUTCOME_COUNT as f64 + reaches + exceeds + is_nan)])
        })?;
        Ok(outputs[0])
    }

    /// The most steps from a root to a leaf. It fails unless all paths end in leaves.
    fn depth(&self) -> Result<usize> {
        let count = self.nodes.len();
        let children = (0..count).flat_map(|parent| self.children(parent));
        let mut mentioned = children.clone().chain(self.roots.iter().copied());
        ensure!(mentioned.all(|node| node < count), Model, "a branch leads to no node");

        // A topological sort, in which a node is visited after all its parents. Nodes on a cycle
        // never are.
        let mut parents_left = vec![0; count];
        for child in children {
            parents_left[child] += 1;
        }
        let mut depths = vec![0; count];
        let mut ready: Vec<_> = (0..count).filter(|&node| parents_left[node] == 0).collect();
        while let Some(parent) = ready.pop() {
            for child in self.children(parent) {
                depths[child] = depths[child].max(depths[parent] + 1);
                parents_left[child] -= 1;
                if parents_left[child] == 0 {
                    ready.push(child);
                }
            }
        }
        ensure!(parents_left.iter().all(|&left| left == 0), Model, "a tree has a cycle");
        Ok(depths.into_iter().max().unwrap_or(0))
    }

    /// The other nodes that `parent` leads to, once for each outcome.
    fn children(&self, parent: usize) -> impl Iterator<Item = usize> + Clone {
        self.nodes[parent].next.into_iter().filter(move |&next| next != parent)
    }
}

/// The one result of `op`, computed now.
fn evaluate(op: &Op, inputs: &[Tensor]) -> Result<Tensor> {
    Ok(whaam_reference::evaluate(op, &[], inputs)?.swap_remove(0))
}
