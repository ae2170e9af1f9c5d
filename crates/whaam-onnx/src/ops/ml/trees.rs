//! Ensembles of decision trees. All examples descend all trees together, one level at a time.

use std::collections::HashMap;

use whaam_ir::{DType, Dim, Reduction, Result, Tensor, Val, bail, ensure, error};

use super::{TRANSFORMS, best, both_sides, classes, examples, finished, transformed};
use crate::import::node::{Node, checked_indices, required};

operators! { n:
    "TreeEnsemble" 5 Zero => ensemble(n)?;
    "TreeEnsembleRegressor" 1 Zero => {
        let forest = listed(n, ["target_treeids", "target_nodeids", "target_ids", "target_weights", "target_weights_as_tensor"])?;
        let sums = forest.apply(n, n.count("n_targets", Some(1))? as usize, n.choice("aggregate_function", &["SUM", "AVERAGE", "MIN", "MAX"])?)?;
        finished(n, base(n, sums)?.map_or(sums, |base| sums + base))?
    };
    "TreeEnsembleClassifier" 1 Zero => classify(n)?;
}

/// The comparisons in the order of their codes, each with whether it holds below, at and above its
/// threshold, and for NaN.
const MODES: [(&str, [bool; 4]); 6] = [
    ("BRANCH_LEQ", [true, true, false, false]),
    ("BRANCH_LT", [true, false, false, false]),
    ("BRANCH_GTE", [false, true, true, false]),
    ("BRANCH_GT", [false, false, true, false]),
    ("BRANCH_EQ", [false, true, false, false]),
    ("BRANCH_NEQ", [true, false, true, true]),
];
const EQUAL: usize = 4;

#[derive(Clone, Copy)]
struct Branch {
    feature: i64,
    threshold: f64,
    /// The next node for each outcome. A leaf leads to itself.
    next: [usize; 4],
}

impl Branch {
    fn new(
        feature: i64,
        threshold: f64,
        mode: usize,
        [if_true, if_false]: [usize; 2],
        nan_is_true: bool,
    ) -> Self {
        let holds = |outcome: usize| MODES[mode].1[outcome] || (outcome == 3 && nan_is_true);
        Self {
            feature,
            threshold,
            next: std::array::from_fn(|outcome| if holds(outcome) { if_true } else { if_false }),
        }
    }

    fn leaf(own: usize) -> Self {
        Self { feature: 0, threshold: 0.0, next: [own; 4] }
    }
}

#[derive(Default)]
struct Forest {
    nodes: Vec<Branch>,
    roots: Vec<usize>,
    /// A leaf, a target and a weight.
    votes: Vec<(usize, i64, f64)>,
}

impl Forest {
    /// The most steps from a root to a leaf.
    fn depth(&self) -> Result<usize> {
        let (count, children) = (self.nodes.len(), |own: usize| {
            self.nodes[own].next.into_iter().filter(move |&next| next != own)
        });
        ensure!(
            (0..count)
                .flat_map(children)
                .chain(self.roots.iter().copied())
                .all(|node| node < count),
            Model,
            "a branch leads to no node"
        );
        let (mut parents, mut depths) = (vec![0; count], vec![0; count]);
        (0..count).flat_map(children).for_each(|child| parents[child] += 1);
        let mut ready: Vec<_> = (0..count).filter(|&node| parents[node] == 0).collect();
        while let Some(node) = ready.pop() {
            for child in children(node) {
                (parents[child], depths[child]) =
                    (parents[child] - 1, depths[child].max(depths[node] + 1));
                ready.extend((parents[child] == 0).then_some(child));
            }
        }
        ensure!(parents.iter().all(|&parents| parents == 0), Model, "a tree has a cycle");
        Ok(depths.into_iter().max().unwrap_or(0))
    }

    /// The leaf that each example reaches in each tree.
    fn leaves<'b>(&self, n: &Node<'_, 'b>, x: Val<'b>) -> Result<Val<'b>> {
        let (depth, count) = (self.depth()?, self.nodes.len());
        let integers = |values: Vec<i64>| {
            Tensor::new(&values, &[values.len()]).map(|values| n.b.constant(values))
        };
        let features = checked_indices(
            integers(self.nodes.iter().map(|node| node.feature).collect())?,
            x.dim(1),
        );
        let thresholds = n.b.constant(Tensor::from_floats(
            x.dtype(),
            &[count],
            self.nodes.iter().map(|node| node.threshold),
        )?);
        let next = integers(
            self.nodes.iter().flat_map(|node| node.next).map(|next| next as i64).collect(),
        )?;
        let roots = integers(self.roots.iter().map(|&root| root as i64).collect())?
            .broadcast(&[x.dim(0), self.roots.len().into()]);
        let outputs = n.b.repeat(
            depth.into(),
            &[roots],
            &[x.detach(), features, thresholds, next],
            |_, at, tables| {
                let (values, thresholds) = (
                    tables[0].take_along(1, tables[1].gather(0, at[0])),
                    tables[2].gather(0, at[0]),
                );
                let [reached, passed, is_missing] =
                    [!values.less(thresholds), !values.at_most(thresholds), values.is_nan()]
                        .map(|holds| holds.cast(DType::I64));
                Ok(vec![tables[3].gather(0, at[0] * 4.0 + reached + passed + is_missing)])
            },
        )?;
        Ok(outputs[0])
    }

    fn apply<'b>(&self, n: &Node<'_, 'b>, targets: usize, aggregate: &str) -> Result<Val<'b>> {
        let (x, votes) = (examples(n)?, &self.votes);
        ensure!(
            votes.iter().all(|vote| (0..targets as i64).contains(&vote.1)),
            Model,
            "a leaf names none of the {targets} targets"
        );
        let (reduction, neutral) = match aggregate {
            "MIN" => (Reduction::Min, f64::INFINITY),
            "MAX" => (Reduction::Max, f64::NEG_INFINITY),
            _ => (Reduction::Sum, 0.0),
        };
        let places = Tensor::from_integers(
            DType::I64,
            &[votes.len()],
            votes.iter().map(|vote| (vote.0 * targets) as i128 + i128::from(vote.1)),
        )?;
        let weights =
            Tensor::from_floats(x.dtype(), &[votes.len()], votes.iter().map(|vote| vote.2))?;
        let blank = whaam_reference::evaluate(
            &whaam_ir::Op::Broadcast(vec![Dim::from(self.nodes.len()) * targets]),
            &[],
            &[Tensor::from_floats(x.dtype(), &[], [neutral])?],
        )?;
        let table = whaam_reference::evaluate(
            &whaam_ir::Op::Scatter(reduction),
            &[],
            &[&blank[..], &[places, weights]].concat(),
        )?;
        let y =
            n.b.constant(table[0].reshaped(&[self.nodes.len(), targets])?)
                .gather(0, self.leaves(n, x)?)
                .reduce(reduction, &[1])
                .squeeze(&[1]);
        Ok(if aggregate == "AVERAGE" {
            y / self.roots.len() as f64
        } else {
            (!y.equal(neutral)).select(y, 0.0)
        })
    }
}

/// A list of integers with one for each of `count` things.
fn column(n: &Node<'_, '_>, name: &'static str, count: usize) -> Result<Vec<i64>> {
    sized(n.ints(name)?.unwrap_or_default(), name, count)
}

fn sized<T>(values: Vec<T>, name: &str, count: usize) -> Result<Vec<T>> {
    ensure!(values.len() == count, Model, "{name} needs {count} values, found {}", values.len());
    Ok(values)
}

/// Numbers that are given as a list of floats or as a tensor.
fn reals(n: &Node<'_, '_>, list: &'static str, tensor: &'static str) -> Result<Vec<f64>> {
    Ok(n.tensor(tensor)?
        .or(n.vector(["", list, ""])?)
        .map(|values| values.floats())
        .unwrap_or_default())
}

fn missing_is_true(n: &Node<'_, '_>) -> Result<impl Fn(usize) -> bool> {
    n.ignore(&["nodes_hitrates", "nodes_hitrates_as_tensor"]);
    let flags = n.ints("nodes_missing_value_tracks_true")?.unwrap_or_default();
    Ok(move |node: usize| flags.get(node).is_some_and(|&flag| flag != 0))
}

/// The older form, in which leaves are nodes and each tree numbers its own.
fn listed(
    n: &Node<'_, '_>,
    [trees, nodes, targets, weights, tensor]: [&'static str; 5],
) -> Result<Forest> {
    let (modes, is_true, mut forest) =
        (n.strings("nodes_modes")?, missing_is_true(n)?, Forest::default());
    let names = [
        "nodes_treeids",
        "nodes_nodeids",
        "nodes_featureids",
        "nodes_truenodeids",
        "nodes_falsenodeids",
    ];
    let columns =
        names.into_iter().map(|name| column(n, name, modes.len())).collect::<Result<Vec<_>>>()?;
    let thresholds =
        sized(reals(n, "nodes_values", "nodes_values_as_tensor")?, "nodes_values", modes.len())?;
    let positions: HashMap<_, _> =
        columns[0].iter().copied().zip(columns[1].iter().copied()).zip(0..).collect();
    let find = |tree: i64, node: i64| {
        positions
            .get(&(tree, node))
            .copied()
            .ok_or_else(|| error!(Model, "tree {tree} has no node {node}"))
    };
    let mut is_child = vec![false; modes.len()];
    for (at, mode) in modes.iter().enumerate() {
        forest.nodes.push(match MODES.iter().position(|own| own.0 == mode) {
            Some(mode) => {
                let children =
                    [find(columns[0][at], columns[3][at])?, find(columns[0][at], columns[4][at])?];
                children.iter().for_each(|&child| is_child[child] = true);
                Branch::new(columns[2][at], thresholds[at], mode, children, is_true(at))
            }
            None if mode == "LEAF" => Branch::leaf(at),
            None => bail!(Model, "there is no mode '{mode}'"),
        });
    }
    forest.roots = (0..modes.len()).filter(|&node| !is_child[node]).collect();
    let weights = reals(n, weights, tensor)?;
    let [trees, nodes, targets] = [
        column(n, trees, weights.len())?,
        column(n, nodes, weights.len())?,
        column(n, targets, weights.len())?,
    ];
    forest.votes = (0..weights.len())
        .map(|at| Ok((find(trees[at], nodes[at])?, targets[at], weights[at])))
        .collect::<Result<_>>()?;
    Ok(forest)
}

fn base<'b>(n: &Node<'_, 'b>, like: Val<'b>) -> Result<Option<Val<'b>>> {
    let values = reals(n, "base_values", "base_values_as_tensor")?;
    (!values.is_empty())
        .then(|| Ok(n.b.constant(Tensor::from_floats(like.dtype(), &[values.len()], values)?)))
        .transpose()
}

fn classify<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (mut forest, names) = (
        listed(
            n,
            [
                "class_treeids",
                "class_nodeids",
                "class_ids",
                "class_weights",
                "class_weights_as_tensor",
            ],
        )?,
        classes(n, "classlabels_int64s")?,
    );
    // Of two classes, the leaves often score only the second, under either number.
    let is_single =
        names.dim(0) == 2.into() && forest.votes.windows(2).all(|pair| pair[0].1 == pair[1].1);
    forest.votes.iter_mut().filter(|_| is_single).for_each(|vote| vote.1 = 0);
    let sums = forest.apply(
        n,
        if is_single { 1 } else { n.fixed(names.dim(0), "the classes")? },
        "SUM",
    )?;
    let sums = base(n, sums)?.map_or(sums, |base| {
        sums + if is_single { base.narrow(0, base.dim(0) - 1, 1) } else { base }
    });
    let are_chances = forest.votes.iter().all(|vote| vote.2 >= 0.0)
        && matches!(n.choice("post_transform", &TRANSFORMS)?, "NONE" | "PROBIT");
    let scores = match (is_single, are_chances) {
        (true, true) => n.b.concat(&[1.0 - sums, sums], 1),
        (true, false) => both_sides(sums),
        _ => sums,
    };
    Ok(vec![names.gather(0, best(scores)), finished(n, scores)?])
}

/// The newer form, in which leaves are listed apart. A test of membership becomes a chain of equalities.
fn ensemble<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (modes, is_true) =
        (required(n.tensor("nodes_modes")?, "nodes_modes")?.integers(), missing_is_true(n)?);
    let (count, weights, members) =
        (modes.len(), reals(n, "", "leaf_weights")?, reals(n, "", "membership_values")?);
    let names = [
        "nodes_featureids",
        "nodes_truenodeids",
        "nodes_trueleafs",
        "nodes_falsenodeids",
        "nodes_falseleafs",
    ];
    let columns =
        names.into_iter().map(|name| column(n, name, count)).collect::<Result<Vec<_>>>()?;
    let (thresholds, targets) = (
        sized(reals(n, "", "nodes_splits")?, "nodes_splits", count)?,
        column(n, "leaf_targetids", weights.len())?,
    );
    let (mut nodes, mut sets): (Vec<_>, _) = (
        (0..count + weights.len()).map(Branch::leaf).collect(),
        members.split(|value| value.is_nan()),
    );
    for (at, &mode) in modes.iter().enumerate() {
        let [if_true, mut if_false] = [1, 3].map(|side| {
            (columns[side][at] as usize).saturating_add(if columns[side + 1][at] == 0 {
                0
            } else {
                count
            })
        });
        let branch = |threshold, mode, if_false| {
            Branch::new(columns[0][at], threshold, mode, [if_true, if_false], is_true(at))
        };
        nodes[at] = match mode {
            0..6 => branch(thresholds[at], mode as usize, if_false),
            6 => {
                for &member in required(sets.next(), "membership_values")? {
                    nodes.push(branch(member, EQUAL, if_false));
                    if_false = nodes.len() - 1;
                }
                branch(f64::NAN, EQUAL, if_false)
            }
            _ => bail!(Model, "there is no mode {mode}"),
        };
    }
    let roots = required(n.ints("tree_roots")?, "tree_roots")?
        .into_iter()
        .map(|root| root as usize)
        .collect();
    let forest = Forest {
        nodes,
        roots,
        votes: (0..weights.len())
            .map(|leaf| (count + leaf, targets[leaf], weights[leaf]))
            .collect(),
    };
    let pick = |name, default, options: &[&'static str]| {
        required(options.get(n.int(name, default)? as usize).copied(), name)
    };
    let sums = forest.apply(
        n,
        n.count("n_targets", Some(1))? as usize,
        pick("aggregate_function", 1, &["AVERAGE", "SUM", "MIN", "MAX"])?,
    )?;
    Ok(transformed(sums, pick("post_transform", 0, &TRANSFORMS)?).cast(n.input(0)?.dtype()))
}
