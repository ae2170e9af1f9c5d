//! Linear models and support vector machines.

use whaam_ir::{Activation, DType, Dim, Reduction, Result, Tensor, Unary, Val, ensure};

use super::{best, both_sides, classes, examples, finished, numbers};
use crate::import::node::{Node, required};
use crate::ops::activations::clamp;

operators! { n:
    "LinearRegressor" 1 Exact => finished(n, affine(n, n.count("targets", Some(1))?.into(), "intercepts")?)?;
    "LinearClassifier" 1 Exact => {
        n.ignore(&["multi_class"]);
        let names = classes(n, "classlabels_ints")?;
        let scores = affine(n, n.floats("intercepts")?.map_or(names.dim(0), |own| own.len().into()), "intercepts")?;
        let scores = if (scores.dim(1), names.dim(0)) == (Dim::ONE, 2.into()) { both_sides(scores) } else { scores };
        vec![names.gather(0, best(scores)), finished(n, scores)?]
    };
    "SVMRegressor" 1 Exact => regress(n)?;
    "SVMClassifier" 1 Exact => classify(n)?;
}

/// The most classes of a machine, which has a decision for each pair of them.
const MOST_CLASSES: usize = 256;

/// The list of floats called `name`, as a matrix with this many rows.
fn matrix<'b>(n: &Node<'_, 'b>, name: &'static str, rows: Dim, like: Val<'b>) -> Result<Val<'b>> {
    let values = required(numbers(n, name, like)?, name)?;
    Ok(values.reshape(&[rows, values.dim(0).floor_div(rows)]))
}

fn affine<'b>(n: &Node<'_, 'b>, outputs: Dim, offsets: &'static str) -> Result<Val<'b>> {
    let x = examples(n)?;
    let y = x.matmul(matrix(n, "coefficients", outputs, x)?.transpose());
    Ok(numbers(n, offsets, x)?.map_or(y, |offsets| y + offsets))
}

/// The kernel between each example and each of `count` support vectors.
fn similarities<'b>(n: &Node<'_, 'b>, count: Dim) -> Result<Val<'b>> {
    let x = examples(n)?;
    let (vectors, parameters) =
        (matrix(n, "support_vectors", count, x)?, n.floats("kernel_params")?.unwrap_or_default());
    let [gamma, constant, degree] =
        [0, 1, 2].map(|at| f64::from(parameters.get(at).copied().unwrap_or(0.0)));
    let products = x.matmul(vectors.transpose());
    Ok(match n.choice("kernel_type", &["LINEAR", "POLY", "RBF", "SIGMOID"])? {
        "LINEAR" => products,
        "POLY" => (products * gamma + constant).pow(degree),
        "SIGMOID" => (products * gamma + constant).apply(Unary::Tanh),
        _ => {
            // Distances from products cancel badly far from the origin, so that is moved.
            let [x, vectors] = [x, vectors].map(|points| points - vectors.mean(&[0]));
            (((x * x).sum(&[1]) + (vectors * vectors).sum(&[1]).ravel()
                - x.matmul(vectors.transpose()) * 2.0)
                * -gamma)
                .exp()
        }
    })
}

fn regress<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    n.ignore(&["kernel_type", "kernel_params", "support_vectors"]);
    let y = match n.int("n_supports", 0)? {
        ..=0 => affine(n, Dim::ONE, "rho")?,
        count => {
            let similarities = similarities(n, count.into())?;
            similarities.matmul(matrix(n, "coefficients", count.into(), similarities)?)
                + required(numbers(n, "rho", similarities)?, "rho")?
        }
    };
    finished(
        n,
        if n.flag("one_class", false)? { y.greater(0.0).cast(y.dtype()) * 2.0 - 1.0 } else { y },
    )
}

fn classify<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.ignore(&["kernel_type", "kernel_params", "support_vectors", "prob_a", "prob_b"]);
    let (names, counts) =
        (classes(n, "classlabels_ints")?, n.ints("vectors_per_class")?.unwrap_or_default());
    let (size, total) = (counts.len(), counts.iter().fold(Dim::ZERO, |sum, &count| sum + count));
    if total == Dim::ZERO {
        let scores = affine(n, names.dim(0), "rho")?;
        return Ok(vec![names.gather(0, best(scores)), finished(n, scores)?]);
    }
    ensure!(
        (2..=MOST_CLASSES).contains(&size) && names.dim(0) == size.into(),
        Model,
        "expected vectors for each of 2 to {MOST_CLASSES} classes"
    );
    let (similarities, mut end) = (similarities(n, total)?, Dim::ZERO);
    let weights = matrix(n, "coefficients", (size - 1).into(), similarities)?;
    // Each class's vectors give one term towards each other class.
    let terms = counts.iter().map(|&count| {
        end = end + count;
        similarities
            .narrow(1, end - count, count)
            .matmul(weights.narrow(1, end - count, count).transpose())
    });
    let terms = n.b.concat(&terms.collect::<Vec<_>>(), 1);
    let pairs: Vec<_> =
        (0..size).flat_map(|first| (first + 1..size).map(move |second| (first, second))).collect();
    let each = |index: &dyn Fn(usize, usize) -> usize| {
        Tensor::from_integers(
            DType::I64,
            &[pairs.len()],
            pairs.iter().map(|&(first, second)| index(first, second) as i128),
        )
        .map(|own| n.b.constant(own))
    };
    let scores = terms.gather(1, each(&|a, b| a * (size - 1) + b - 1)?)
        + terms.gather(1, each(&|a, b| b * (size - 1) + a)?)
        + required(numbers(n, "rho", terms)?, "rho")?;
    // For each class and each other one, the first's share of something.
    let (upper, lower) = (each(&|a, b| a * size + b)?, each(&|a, b| b * size + a)?);
    let square = |share: Val<'b>| {
        let blank = n.b.filled(share.dtype(), &[share.dim(0), (size * size).into()], 0.0);
        blank.scatter_add(1, upper, share).scatter_add(1, lower, 1.0 - share).regroup(
            1,
            1,
            &[size.into(); 2],
        )
    };
    let votes = square(scores.greater(0.0).cast(scores.dtype())).sum(&[2]).squeeze(&[2]);
    let scores = match numbers(n, "prob_a", scores)?.zip(numbers(n, "prob_b", scores)?) {
        Some((slope, offset)) => coupled(
            square(clamp(
                (-(scores * slope + offset)).apply(Activation::Sigmoid),
                1e-7,
                1.0 - 1e-7,
            )),
            size,
        )?,
        None if size == 2 => both_sides(scores),
        None => scores,
    };
    Ok(vec![names.gather(0, best(votes)), finished(n, scores)?])
}

/// Each class's probability from those of pairs, by the second method of Wu, Lin and Weng (2004). It
/// stops as early as LIBSVM does, since that decides the third digit.
fn coupled(pairs: Val<'_>, size: usize) -> Result<Val<'_>> {
    let (b, shape) = (pairs.builder, pairs.shape());
    let is_diagonal = b.positions(&shape, 1).equal(b.positions(&shape, 2));
    let q = is_diagonal.select((pairs * pairs).sum(&[1]), -(pairs * pairs.transpose()));
    let even = b.filled(q.dtype(), &[pairs.dim(0), pairs.dim(1), Dim::ONE], 1.0 / size as f64);
    let outputs = b.repeat(size.max(100).into(), &[even], &[q], |_, start, q| {
        fn residuals<'r>(q: Val<'r>, p: Val<'r>) -> Val<'r> {
            (p * q.matmul(p)).sum(&[1]) - q.matmul(p)
        }
        let (b, q) = (q[0].builder, q[0]);
        let swept = (0..size).fold(start[0], |p, class| {
            let change =
                residuals(q, p).narrow(1, class, 1) / q.narrow(1, class, 1).narrow(2, class, 1);
            (p + b.positions(&p.shape(), 1).equal(class as f64).select(change, 0.0))
                / (change + 1.0)
        });
        Ok(vec![
            residuals(q, start[0])
                .abs()
                .reduce(Reduction::Max, &[1])
                .less(0.005 / size as f64)
                .select(start[0], swept),
        ])
    })?;
    Ok(outputs[0].squeeze(&[2]))
}
