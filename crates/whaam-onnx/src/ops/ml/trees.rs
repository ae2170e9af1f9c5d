//! Reads ensembles of decision trees, such as random forests and gradient-boosted trees.
//!
//! A node describes its trees in parallel lists, one attribute for each property of a branch. ONNX has
//! two such formats: that of TreeEnsemble, and the legacy one of TreeEnsembleRegressor and
//! TreeEnsembleClassifier. Both become a [`Forest`], which `forest.rs` runs.

use std::collections::HashMap;

use whaam_ir::{DType, Result, Tensor, Val, bail, ensure, error};

use super::class_labels;
use super::forest::{Aggregate, Branch, Comparison, Forest, TreeNode, Vote};
use super::scores::{PostTransform, classifier_outputs, output_scores, two_class_scores};
use crate::import::node::{Node, required};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "TreeEnsemble" 5 Zero => ensemble(n)?;
    "TreeEnsembleRegressor" 1 Zero => regressor(n)?;
    "TreeEnsembleClassifier" 1 Zero => classifier(n)?;
}

/// Each comparison with its name in the legacy format, in the order of TreeEnsemble's codes.
const COMPARISONS: [(&str, Comparison); 6] = [
    ("BRANCH_LEQ", Comparison::AtMost),
    ("BRANCH_LT", Comparison::Less),
    ("BRANCH_GTE", Comparison::AtLeast),
    ("BRANCH_GT", Comparison::Greater),
    ("BRANCH_EQ", Comparison::Equal),
    ("BRANCH_NEQ", Comparison::NotEqual),
];

/// TreeEnsemble's code for a branch that tests whether a feature is in a set.
const BRANCH_MEMBER: i128 = 6;

/// How often each node is reached, which is only a hint for speed.
const HIT_RATES: &[&str] = &["nodes_hitrates", "nodes_hitrates_as_tensor"];

/// The attributes in which a legacy op lists its votes.
struct VoteAttributes {
    tree_ids: &'static str,
    node_ids: &'static str,
    targets: &'static str,
    weights: &'static str,
    weights_as_tensor: &'static str,
}

const REGRESSOR_VOTES: VoteAttributes = VoteAttributes {
    tree_ids: "target_treeids",
    node_ids: "target_nodeids",
    targets: "target_ids",
    weights: "target_weights",
    weights_as_tensor: "target_weights_as_tensor",
};

const CLASSIFIER_VOTES: VoteAttributes = VoteAttributes {
    tree_ids: "class_treeids",
    node_ids: "class_nodeids",
    targets: "class_ids",
    weights: "class_weights",
    weights_as_tensor: "class_weights_as_tensor",
};

fn ensemble<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let forest = read_forest(n)?;
    let target_count = n.count("n_targets", Some(1))? as usize;
    let aggregates = [Aggregate::Average, Aggregate::Sum, Aggregate::Min, Aggregate::Max];
    let aggregate = by_code(n, "aggregate_function", 1, &aggregates)?;
    let scores = forest.predict(n, target_count, aggregate)?;

    let (_, transform) = by_code(n, "post_transform", 0, &PostTransform::NAMED)?;
    Ok(transform.apply(scores).cast(n.input(0)?.dtype()))
}

fn regressor<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let forest = read_legacy_forest(n, &REGRESSOR_VOTES)?;
    let target_count = n.count("n_targets", Some(1))? as usize;
    let aggregates = [
        ("SUM", Aggregate::Sum),
        ("AVERAGE", Aggregate::Average),
        ("MIN", Aggregate::Min),
        ("MAX", Aggregate::Max),
    ];
    let aggregate = n.choose("aggregate_function", &aggregates)?;

    let mut scores = forest.predict(n, target_count, aggregate)?;
    if let Some(base) = base_values(n, scores.dtype())? {
        scores = scores + base;
    }
    output_scores(n, scores)
}

fn classifier<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let forest = read_legacy_forest(n, &CLASSIFIER_VOTES)?;
    let labels = class_labels(n, "classlabels_int64s")?;

    // Of two classes, the leaves often score only the second, under either number.
    let has_one_target = forest.votes.windows(2).all(|pair| pair[0].target == pair[1].target);
    if labels.dim(0) == 2.into() && has_one_target {
        return classifier_outputs(n, labels, binary_scores(n, forest)?);
    }

    let class_count = n.fixed(labels.dim(0), "the classes")?;
    let mut scores = forest.predict(n, class_count, Aggregate::Sum)?;
    if let Some(base) = base_values(n, scores.dtype())? {
        scores = scores + base;
    }
    classifier_outputs(n, labels, scores)
}

/// The scores of two classes, from a forest whose votes are all for the second.
fn binary_scores<'b>(n: &Node<'_, 'b>, mut forest: Forest) -> Result<Val<'b>> {
    for vote in &mut forest.votes {
        vote.target = 0;
    }
    let mut second = forest.predict(n, 1, Aggregate::Sum)?;
    if let Some(base) = base_values(n, second.dtype())? {
        second = second + base.narrow(0, base.dim(0) - 1, 1);
    }

    // The file does not say whether that is a probability, as in a random forest, or a logit, as in
    // boosting. It is taken for a probability if it looks like one and nothing is to make it one.
    let is_probability = forest.votes.iter().all(|vote| vote.weight >= 0.0)
        && matches!(PostTransform::of(n)?, PostTransform::None | PostTransform::Probit);
    Ok(if is_probability {
        n.b.concat(&[1.0 - second, second], 1)
    } else {
        two_class_scores(second)
    })
}

/// What a legacy op adds to the score of each target.
fn base_values<'b>(n: &Node<'_, 'b>, dtype: DType) -> Result<Option<Val<'b>>> {
    let values = list_or_tensor(n, "base_values", "base_values_as_tensor")?;
    if values.is_empty() {
        return Ok(None);
    }
    Ok(Some(n.b.constant(Tensor::from_floats(dtype, &[values.len()], values)?)))
}

/// Reads the format of TreeEnsemble, which numbers branches and leaves apart, across all trees.
///
/// In the forest the branches come first, and then the leaves.
fn read_forest(n: &Node<'_, '_>) -> Result<Forest> {
    n.ignore(HIT_RATES);
    let modes = required(n.tensor("nodes_modes")?, "nodes_modes")?.integers();
    let branch_count = modes.len();
    let nan_is_true = nan_flags(n, branch_count)?;
    let weights = tensor_floats(n, "leaf_weights")?;
    let members = tensor_floats(n, "membership_values")?;
    let features = int_list(n, "nodes_featureids", branch_count)?;
    let if_true = children(n, "nodes_truenodeids", "nodes_trueleafs", branch_count)?;
    let if_false = children(n, "nodes_falsenodeids", "nodes_falseleafs", branch_count)?;
    let thresholds = with_len(tensor_floats(n, "nodes_splits")?, "nodes_splits", branch_count)?;
    let targets = int_list(n, "leaf_targetids", weights.len())?;

    let mut nodes: Vec<_> = (0..branch_count + weights.len()).map(TreeNode::leaf).collect();
    // The sets of all tests of membership are in one list, with a NaN after each.
    let mut sets = members.split(|value| value.is_nan());
    for (position, &mode) in modes.iter().enumerate() {
        let mut branch = Branch {
            feature: features[position],
            comparison: Comparison::Equal,
            threshold: thresholds[position],
            nan_is_true: nan_is_true[position],
            if_true: if_true[position],
            if_false: if_false[position],
        };
        match mode {
            0..BRANCH_MEMBER => (_, branch.comparison) = COMPARISONS[mode as usize],
            BRANCH_MEMBER => {
                // It becomes a chain of tests for equality, which is built from its end.
                for &member in required(sets.next(), "membership_values")? {
                    nodes.push(TreeNode::branch(Branch { threshold: member, ..branch }));
                    branch.if_false = nodes.len() - 1;
                }
                // Nothing equals NaN, so the branch itself only leads into the chain.
                branch.threshold = f64::NAN;
            }
            _ => bail!(Model, "there is no mode {mode}"),
        }
        nodes[position] = TreeNode::branch(branch);
    }

    let roots = n.required_ints("tree_roots")?.into_iter().map(|root| root as usize).collect();
    let mut votes = Vec::new();
    for (leaf, (target, weight)) in targets.into_iter().zip(weights).enumerate() {
        votes.push(Vote { leaf: branch_count + leaf, target, weight });
    }
    Ok(Forest { nodes, roots, votes })
}

/// The position in the forest of one child of each of TreeEnsemble's branches.
fn children(
    n: &Node<'_, '_>,
    id_attribute: &'static str,
    is_leaf_attribute: &'static str,
    branch_count: usize,
) -> Result<Vec<usize>> {
    let ids = int_list(n, id_attribute, branch_count)?;
    let leaf_flags = int_list(n, is_leaf_attribute, branch_count)?;

    let mut positions = Vec::new();
    for (id, leaf_flag) in ids.into_iter().zip(leaf_flags) {
        let first_of_kind = if leaf_flag == 0 { 0 } else { branch_count };
        // A negative id becomes a huge position, which the forest refuses.
        positions.push((id as usize).saturating_add(first_of_kind));
    }
    Ok(positions)
}

/// Reads the legacy format, in which leaves are nodes too and each tree numbers its nodes itself.
fn read_legacy_forest(n: &Node<'_, '_>, vote_attributes: &VoteAttributes) -> Result<Forest> {
    n.ignore(HIT_RATES);
    let modes = n.strings("nodes_modes")?;
    let count = modes.len();
    let nan_is_true = nan_flags(n, count)?;
    let tree_ids = int_list(n, "nodes_treeids", count)?;
    let node_ids = int_list(n, "nodes_nodeids", count)?;
    let features = int_list(n, "nodes_featureids", count)?;
    let true_ids = int_list(n, "nodes_truenodeids", count)?;
    let false_ids = int_list(n, "nodes_falsenodeids", count)?;
    let thresholds = list_or_tensor(n, "nodes_values", "nodes_values_as_tensor")?;
    let thresholds = with_len(thresholds, "nodes_values", count)?;
    let positions = NodePositions::new(&tree_ids, &node_ids);

    let mut nodes = Vec::new();
    let mut is_child = vec![false; count];
    for (position, mode) in modes.iter().enumerate() {
        if mode == "LEAF" {
            nodes.push(TreeNode::leaf(position));
            continue;
        }
        let Some(&(_, comparison)) = COMPARISONS.iter().find(|(name, _)| name == mode) else {
            bail!(Model, "there is no mode '{mode}'");
        };
        let branch = Branch {
            feature: features[position],
            comparison,
            threshold: thresholds[position],
            nan_is_true: nan_is_true[position],
            if_true: positions.find(tree_ids[position], true_ids[position])?,
            if_false: positions.find(tree_ids[position], false_ids[position])?,
        };
        is_child[branch.if_true] = true;
        is_child[branch.if_false] = true;
        nodes.push(TreeNode::branch(branch));
    }

    // This format does not list its roots.
    let roots = (0..count).filter(|&position| !is_child[position]).collect();
    let votes = read_legacy_votes(n, vote_attributes, &positions)?;
    Ok(Forest { nodes, roots, votes })
}

fn read_legacy_votes(
    n: &Node<'_, '_>,
    attributes: &VoteAttributes,
    positions: &NodePositions,
) -> Result<Vec<Vote>> {
    let weights = list_or_tensor(n, attributes.weights, attributes.weights_as_tensor)?;
    let tree_ids = int_list(n, attributes.tree_ids, weights.len())?;
    let node_ids = int_list(n, attributes.node_ids, weights.len())?;
    let targets = int_list(n, attributes.targets, weights.len())?;

    let mut votes = Vec::new();
    for (index, weight) in weights.into_iter().enumerate() {
        let leaf = positions.find(tree_ids[index], node_ids[index])?;
        votes.push(Vote { leaf, target: targets[index], weight });
    }
    Ok(votes)
}

/// For a legacy op, the position in the forest of each node, by its tree's id and its id in that tree.
struct NodePositions(HashMap<(i64, i64), usize>);

impl NodePositions {
    fn new(tree_ids: &[i64], node_ids: &[i64]) -> Self {
        let ids = tree_ids.iter().copied().zip(node_ids.iter().copied());
        Self(ids.zip(0..).collect())
    }

    fn find(&self, tree: i64, node: i64) -> Result<usize> {
        let position = self.0.get(&(tree, node)).copied();
        position.ok_or_else(|| error!(Model, "tree {tree} has no node {node}"))
    }
}

/// For each of `count` nodes, whether NaN passes its test. By default it does not.
fn nan_flags(n: &Node<'_, '_>, count: usize) -> Result<Vec<bool>> {
    let mut flags = n.ints("nodes_missing_value_tracks_true")?.unwrap_or_default();
    flags.resize(count, 0);
    Ok(flags.into_iter().map(|flag| flag != 0).collect())
}

/// The one of `options` whose position the integer `attribute` gives.
fn by_code<T: Copy>(
    n: &Node<'_, '_>,
    attribute: &'static str,
    default_code: i64,
    options: &[T],
) -> Result<T> {
    let code = n.int(attribute, default_code)?;
    required(options.get(code as usize).copied(), attribute)
}

/// The list of integers in `attribute`, which must have `len` of them.
fn int_list(n: &Node<'_, '_>, attribute: &'static str, len: usize) -> Result<Vec<i64>> {
    with_len(n.ints(attribute)?.unwrap_or_default(), attribute, len)
}

fn with_len<T>(values: Vec<T>, attribute: &str, len: usize) -> Result<Vec<T>> {
    ensure!(values.len() == len, Model, "{attribute} needs {len} values, found {}", values.len());
    Ok(values)
}

/// The elements of the tensor in `attribute`, or none if it is missing.
fn tensor_floats(n: &Node<'_, '_>, attribute: &'static str) -> Result<Vec<f64>> {
    Ok(n.tensor(attribute)?.map(|tensor| tensor.floats()).unwrap_or_default())
}

/// Numbers that a legacy op gives as a list of f32, or for double precision as a tensor.
fn list_or_tensor(
    n: &Node<'_, '_>,
    list_attribute: &'static str,
    tensor_attribute: &'static str,
) -> Result<Vec<f64>> {
    let tensor = n.tensor(tensor_attribute)?;
    let list = n.floats(list_attribute)?.unwrap_or_default();
    Ok(match tensor {
        Some(tensor) => tensor.floats(),
        None => list.iter().copied().map(f64::from).collect(),
    })
}
