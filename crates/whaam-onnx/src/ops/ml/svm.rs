//! Support vector machines, in the form in which LIBSVM stores them.
//!
//! A decision is a weighted sum of a kernel function between the example and each support vector. A
//! classifier makes one decision for each pair of classes, and the class that wins most pairs is its
//! answer. A machine without support vectors is a linear model.

use whaam_ir::{Activation, Dim, Reduction, Result, Tensor, Unary, Val, bail, ensure};

use super::linear::{linear_scores, parameter_matrix};
use super::scores::{best_label, classifier_outputs, output_scores, two_class_scores};
use super::{class_labels, examples, parameter, required_parameter};
use crate::import::node::Node;
use crate::ops::activations::clamp;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "SVMRegressor" 1 Exact => regressor(n)?;
    "SVMClassifier" 1 Exact => classifier(n)?;
}

/// The number of decisions grows with the square of the number of classes, so a small file could
/// otherwise ask for a huge graph.
const MAX_CLASSES: usize = 256;

/// LIBSVM keeps the probability of each pair this far from 0 and 1.
const MIN_PROBABILITY: f64 = 1e-7;

/// What describes the kernel function. A linear model may state these too.
const KERNEL_ATTRIBUTES: &[&str] = &["kernel_type", "kernel_params", "support_vectors"];

/// The kernel function between each example and each support vector: `[examples, vector_count]`.
fn kernel_matrix<'b>(n: &Node<'_, 'b>, vector_count: Dim) -> Result<Val<'b>> {
    let x = examples(n)?;
    let vectors = parameter_matrix(n, "support_vectors", vector_count, x.dtype())?;
    let stated = n.floats("kernel_params")?.unwrap_or_default();
    let [gamma, offset, degree] = match *stated {
        [] => [0.0; 3],
        [gamma, offset, degree, ..] => [gamma, offset, degree].map(f64::from),
        _ => bail!(Model, "kernel_params needs 3 numbers, found {}", stated.len()),
    };

    let dot_products = x.matmul(vectors.transpose());
    Ok(match n.choice("kernel_type", &["LINEAR", "POLY", "RBF", "SIGMOID"])? {
        "LINEAR" => dot_products,
        "POLY" => (dot_products * gamma + offset).pow(degree),
        "SIGMOID" => (dot_products * gamma + offset).apply(Unary::Tanh),
        _ => (squared_distances(x, vectors) * -gamma).exp(),
    })
}

/// `|x - v|²` for each row `x` and each row `v`, as `|x|² + |v|² - 2 x·v`, which is one matmul.
fn squared_distances<'b>(x: Val<'b>, vectors: Val<'b>) -> Val<'b> {
    // Far from the origin those terms cancel badly, so the origin moves among the vectors.
    let x = x - vectors.mean(&[0]);
    let vectors = vectors - vectors.mean(&[0]);
    let squared_norms = (x * x).sum(&[1]) + (vectors * vectors).sum(&[1]).ravel();
    squared_norms - x.matmul(vectors.transpose()) * 2.0
}

fn regressor<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    n.ignore(KERNEL_ATTRIBUTES);
    let vector_count = n.int("n_supports", 0)?;
    let mut y = if vector_count > 0 {
        let kernels = kernel_matrix(n, vector_count.into())?;
        let weights = parameter_matrix(n, "coefficients", vector_count.into(), kernels.dtype())?;
        kernels.matmul(weights) + required_parameter(n, "rho", kernels.dtype())?
    } else {
        linear_scores(n, Dim::ONE, "rho")?
    };

    // A detector of outliers answers only 1 or -1.
    if n.flag("one_class", false)? {
        y = y.greater(0.0).cast(y.dtype()) * 2.0 - 1.0;
    }
    output_scores(n, y)
}

fn classifier<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.ignore(KERNEL_ATTRIBUTES);
    n.ignore(&["prob_a", "prob_b"]);
    let labels = class_labels(n, "classlabels_ints")?;
    let vectors_per_class = n.ints("vectors_per_class")?.unwrap_or_default();
    let mut vector_count = Dim::ZERO;
    for &count in &vectors_per_class {
        vector_count = vector_count + count;
    }
    if vector_count == Dim::ZERO {
        return classifier_outputs(n, labels, linear_scores(n, labels.dim(0), "rho")?);
    }

    let class_count = vectors_per_class.len();
    ensure!(
        (2..=MAX_CLASSES).contains(&class_count) && labels.dim(0) == class_count.into(),
        Model,
        "expected vectors for each of 2 to {MAX_CLASSES} classes"
    );
    let decisions = pair_decisions(n, kernel_matrix(n, vector_count)?, &vectors_per_class)?;
    let dtype = decisions.dtype();
    let table = PairTable::new(n, class_count)?;
    let wins = table.fill(decisions.greater(0.0).cast(dtype)).sum(&[2]).squeeze(&[2]);

    let slope = parameter(n, "prob_a", dtype)?;
    let offset = parameter(n, "prob_b", dtype)?;
    ensure!(
        slope.is_some() == offset.is_some(),
        Model,
        "expected both prob_a and prob_b, or neither"
    );
    let scores = if let Some((slope, offset)) = slope.zip(offset) {
        // Platt scaling turns each decision into a probability.
        let first_wins = (-(decisions * slope + offset)).apply(Activation::Sigmoid);
        let first_wins = clamp(first_wins, MIN_PROBABILITY, 1.0 - MIN_PROBABILITY);
        class_probabilities(table.fill(first_wins), class_count)?
    } else if class_count == 2 {
        two_class_scores(decisions)
    } else {
        decisions
    };
    // The label comes from the votes, even where the probabilities favour another class.
    Ok(vec![best_label(labels, wins), output_scores(n, scores)?])
}

/// A constant with `index(first, second)` for each pair of classes, in the order of the decisions:
/// (0, 1), (0, 2), ..., (1, 2), ...
fn pair_indices<'b>(
    n: &Node<'_, 'b>,
    class_count: usize,
    index: &dyn Fn(usize, usize) -> usize,
) -> Result<Val<'b>> {
    let mut indices = Vec::new();
    for first in 0..class_count {
        for second in first + 1..class_count {
            indices.push(index(first, second) as i64);
        }
    }
    Ok(n.b.constant(Tensor::new(&indices, &[indices.len()])?))
}

/// The decision for each pair of classes, `[examples, pairs]`. It is positive if the first wins.
fn pair_decisions<'b>(
    n: &Node<'_, 'b>,
    kernels: Val<'b>,
    vectors_per_class: &[i64],
) -> Result<Val<'b>> {
    let class_count = vectors_per_class.len();
    let rival_count = class_count - 1;
    let weights = parameter_matrix(n, "coefficients", rival_count.into(), kernels.dtype())?;

    // The vectors are sorted by class. Those of one class give one term against each of its rivals.
    let mut terms = Vec::new();
    let mut start = Dim::ZERO;
    for &count in vectors_per_class {
        let class_kernels = kernels.narrow(1, start, count);
        let class_weights = weights.narrow(1, start, count);
        terms.push(class_kernels.matmul(class_weights.transpose()));
        start = start + count;
    }
    let terms = n.b.concat(&terms, 1);

    // A class is not among its own rivals, so those after it move down by one.
    let columns = pair_indices(n, class_count, &|first, second| first * rival_count + second - 1)?;
    let from_first = terms.gather(1, columns);
    let columns = pair_indices(n, class_count, &|first, second| second * rival_count + first)?;
    let from_second = terms.gather(1, columns);
    Ok(from_first + from_second + required_parameter(n, "rho", terms.dtype())?)
}

/// The place of each pair of classes in a flattened square table of class against class.
struct PairTable<'b> {
    class_count: usize,
    above_diagonal: Val<'b>,
    below_diagonal: Val<'b>,
}

impl<'b> PairTable<'b> {
    fn new(n: &Node<'_, 'b>, class_count: usize) -> Result<Self> {
        let place = |row: usize, column: usize| row * class_count + column;
        Ok(Self {
            class_count,
            above_diagonal: pair_indices(n, class_count, &place)?,
            below_diagonal: pair_indices(n, class_count, &|first, second| place(second, first))?,
        })
    }

    /// From the first class's share of each pair, `[examples, pairs]`, each class's share against
    /// each other class: `[examples, classes, classes]`, with zeros on the diagonal.
    fn fill(&self, first_share: Val<'b>) -> Val<'b> {
        let shape = [first_share.dim(0), (self.class_count * self.class_count).into()];
        let zeros = first_share.builder.filled(first_share.dtype(), &shape, 0.0);
        let upper_half = zeros.scatter_add(1, self.above_diagonal, first_share);
        let table = upper_half.scatter_add(1, self.below_diagonal, 1.0 - first_share);
        table.regroup(1, 1, &[self.class_count.into(); 2])
    }
}

/// Each class's probability, from the probability that it beats each other class.
///
/// This is the second method of Wu, Lin and Weng (2004), which minimises `pᵀ Q p` over probabilities
/// `p`, one class at a time. It stops as early as LIBSVM does, since that decides the third digit.
fn class_probabilities(pairwise: Val<'_>, class_count: usize) -> Result<Val<'_>> {
    let b = pairwise.builder;
    let shape = pairwise.shape();
    let is_diagonal = b.positions(&shape, 1).equal(b.positions(&shape, 2));
    let diagonal = (pairwise * pairwise).sum(&[1]);
    let q = is_diagonal.select(diagonal, -(pairwise * pairwise.transpose()));

    let column_shape = [pairwise.dim(0), pairwise.dim(1), Dim::ONE];
    let uniform = b.filled(q.dtype(), &column_shape, 1.0 / class_count as f64);
    let sweep_count = class_count.max(100);
    let outputs = b.repeat(sweep_count.into(), &[uniform], &[q], |_, carried, captures| {
        Ok(vec![sweep(captures[0], carried[0], class_count)])
    })?;
    Ok(outputs[0].squeeze(&[2]))
}

/// Improves each class's probability in turn. An example that has converged stays as it is.
fn sweep<'b>(q: Val<'b>, start: Val<'b>, class_count: usize) -> Val<'b> {
    // At the minimum, each element of `Q p` equals `pᵀ Q p`.
    let residuals = |p: Val<'b>| (p * q.matmul(p)).sum(&[1]) - q.matmul(p);

    let mut p = start;
    for class in 0..class_count {
        let change = residuals(p).narrow(1, class, 1) / q.narrow(1, class, 1).narrow(2, class, 1);
        let is_class = q.builder.positions(&p.shape(), 1).equal(class as f64);
        // The division makes the probabilities sum to one again.
        p = (p + is_class.select(change, 0.0)) / (change + 1.0);
    }

    let largest_residual = residuals(start).abs().reduce(Reduction::Max, &[1]);
    let has_converged = largest_residual.less(0.005 / class_count as f64);
    has_converged.select(start, p)
}
