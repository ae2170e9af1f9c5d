//! Einsum, as a chain of matmuls.
//!
//! The operands are contracted two at a time, from left to right. For each pair, the axes are sorted
//! into batch, rows, summed and columns, so that one batched matmul does the work. In
//! `bij,bjk->bik`, for example, `b` is the batch, `i` the rows, `j` is summed and `k` the columns.

use std::collections::BTreeMap;

use whaam_ir::{Dim, Result, Val, bail, element_count, ensure};

use crate::import::node::{Node, required};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Einsum" 12 Exact Wide => einsum(n)?;
}

/// The name of an axis. An output that the equation leaves out has its axes in this type's order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// One of the axes that `...` stands for. They broadcast, so they count from the last, at -1.
    Ellipsis(isize),
    Letter(u8),
}

/// The length of the axis that each label names.
type Lengths = BTreeMap<Label, Dim>;

fn shape_of(labels: &[Label], lengths: &Lengths) -> Vec<Dim> {
    labels.iter().map(|label| lengths[label]).collect()
}

/// One term of an equation, such as `b...ij`.
struct Subscripts {
    before_ellipsis: Vec<Label>,
    after_ellipsis: Option<Vec<Label>>,
}

impl Subscripts {
    fn parse(term: &str) -> Result<Self> {
        let letters = |text: &str| -> Result<Vec<Label>> {
            let is_valid = text.bytes().all(|byte| byte.is_ascii_alphabetic());
            ensure!(is_valid, Model, "cannot read the term '{term}'");
            Ok(text.bytes().map(Label::Letter).collect())
        };
        Ok(match term.split_once("...") {
            Some((before, after)) => {
                Self { before_ellipsis: letters(before)?, after_ellipsis: Some(letters(after)?) }
            }
            None => Self { before_ellipsis: letters(term)?, after_ellipsis: None },
        })
    }

    fn letter_count(&self) -> usize {
        self.before_ellipsis.len() + self.after_ellipsis.as_ref().map_or(0, Vec::len)
    }

    /// A label for each axis, where any ellipsis stands for `ellipsis_rank` axes.
    fn labels(self, ellipsis_rank: usize) -> Vec<Label> {
        let mut labels = self.before_ellipsis;
        if let Some(after) = self.after_ellipsis {
            labels.extend((-(ellipsis_rank as isize)..0).map(Label::Ellipsis));
            labels.extend(after);
        }
        labels
    }
}

/// A tensor with a label for each axis.
struct Term<'b> {
    value: Val<'b>,
    labels: Vec<Label>,
}

impl<'b> Term<'b> {
    /// The first axis with this label.
    fn axis(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&other| other == label)
    }

    fn has(&self, label: Label) -> bool {
        self.labels.contains(&label)
    }

    /// The value with its axes in the order of `labels`.
    fn arranged(&self, labels: &[Label]) -> Val<'b> {
        let axes: Vec<_> = labels.iter().filter_map(|&label| self.axis(label)).collect();
        self.value.permute(&axes)
    }

    /// The value as `[batch..., rows, columns]`.
    fn as_matrices(&self, [batch, rows, columns]: [&[Label]; 3], lengths: &Lengths) -> Val<'b> {
        let mut shape = shape_of(batch, lengths);
        shape.push(element_count(&shape_of(rows, lengths)));
        shape.push(element_count(&shape_of(columns, lengths)));
        self.arranged(&[batch, rows, columns].concat()).reshape(&shape)
    }

    /// Takes the diagonal wherever a label repeats, as in `ii->i`.
    fn take_diagonals(&mut self) {
        let mut axis = 0;
        while axis < self.labels.len() {
            match self.axis(self.labels[axis]) {
                Some(first) if first < axis => {
                    // In a flattened square, the diagonal is every `len + 1`-th element.
                    let len = self.value.dim(axis);
                    let square =
                        self.value.move_axis(axis, first + 1).regroup(first, 2, &[len * len]);
                    self.value = square.gather(first, self.value.builder.iota(len) * (len + 1));
                    self.labels.remove(axis);
                }
                _ => axis += 1,
            }
        }
    }

    /// Sums over the axes whose labels are not to be kept.
    fn sum_except(&mut self, is_kept: &dyn Fn(Label) -> bool) {
        let axes: Vec<_> =
            (0..self.labels.len()).filter(|&axis| !is_kept(self.labels[axis])).collect();
        self.value = self.value.sum(&axes).squeeze(&axes);
        self.labels.retain(|&label| is_kept(label));
    }
}

/// Multiplies two terms, and sums over the labels that are not needed later.
fn contract<'b>(
    mut left: Term<'b>,
    mut right: Term<'b>,
    lengths: &Lengths,
    is_needed: &dyn Fn(Label) -> bool,
) -> Term<'b> {
    // A label that only one side has can be summed before the matmul, which is cheaper.
    left.sum_except(&|label| is_needed(label) || right.has(label));
    right.sum_except(&|label| is_needed(label) || left.has(label));

    let mut batch = Vec::new();
    let mut rows = Vec::new();
    let mut summed = Vec::new();
    for &label in &left.labels {
        if !right.has(label) {
            rows.push(label);
        } else if is_needed(label) {
            batch.push(label);
        } else {
            summed.push(label);
        }
    }
    let columns: Vec<_> = right.labels.iter().copied().filter(|&label| !left.has(label)).collect();

    let left = left.as_matrices([&batch, &rows, &summed], lengths);
    let right = right.as_matrices([&batch, &summed, &columns], lengths);
    // With nothing to sum, a column times a row broadcasts to their outer product.
    let product = if summed.is_empty() { left * right } else { left.matmul(right) };
    let labels = [batch, rows, columns].concat();
    Term { value: product.reshape(&shape_of(&labels, lengths)), labels }
}

/// Labels the axes of `value` by the `text` of its term, and adds their lengths to `lengths`.
fn read_term<'b>(text: &str, value: Val<'b>, lengths: &mut Lengths) -> Result<Term<'b>> {
    let subscripts = Subscripts::parse(text)?;
    let ellipsis_rank = value.rank().saturating_sub(subscripts.letter_count());
    let labels = subscripts.labels(ellipsis_rank);
    ensure!(labels.len() == value.rank(), Model, "the term '{text}' does not fit {}", value.ty());
    for (&label, len) in labels.iter().zip(value.shape()) {
        let earlier = lengths.get(&label).copied().unwrap_or(len);
        let Some(joint) = earlier.broadcast(len) else {
            bail!(Model, "a label of '{text}' has two lengths");
        };
        lengths.insert(label, joint);
    }
    Ok(Term { value, labels })
}

/// The output of an equation without `->`: the ellipsis, and then the letters that occur once.
fn implicit_output(terms: &[Term<'_>]) -> Vec<Label> {
    let mut counts = BTreeMap::<Label, usize>::new();
    for &label in terms.iter().flat_map(|term| &term.labels) {
        *counts.entry(label).or_default() += 1;
    }
    counts.retain(|label, count| matches!(label, Label::Ellipsis(_)) || *count == 1);
    counts.into_keys().collect()
}

fn einsum<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let equation = n.required_string("equation")?.replace(' ', "");
    let (input_text, output_text) = match equation.split_once("->") {
        Some((inputs, output)) => (inputs, Some(output)),
        None => (equation.as_str(), None),
    };
    let inputs = n.all_inputs()?;
    let count = inputs.len();
    ensure!(
        input_text.split(',').count() == count,
        Model,
        "'{equation}' does not have {count} terms"
    );

    let mut lengths = Lengths::new();
    let mut terms = Vec::new();
    for (text, value) in input_text.split(',').zip(inputs) {
        terms.push(read_term(text, value, &mut lengths)?);
    }
    let ellipsis_rank = lengths.keys().filter(|label| matches!(label, Label::Ellipsis(_))).count();
    let output = match output_text {
        Some(text) => Subscripts::parse(text)?.labels(ellipsis_rank),
        None => implicit_output(&terms),
    };
    let is_known = output.iter().all(|label| lengths.contains_key(label));
    ensure!(is_known, Model, "the result of '{equation}' has a new label");

    let mut last_term_with = BTreeMap::new();
    for (position, term) in terms.iter().enumerate() {
        last_term_with.extend(term.labels.iter().map(|&label| (label, position)));
    }
    let mut product = None;
    for (position, mut term) in terms.into_iter().enumerate() {
        term.value = term.value.broadcast(&shape_of(&term.labels, &lengths));
        term.take_diagonals();
        let is_needed = |label| output.contains(&label) || last_term_with[&label] > position;
        product = Some(match product {
            Some(product) => contract(product, term, &lengths, &is_needed),
            None => term,
        });
    }

    let mut product = required(product, "input")?;
    product.sum_except(&|label| output.contains(&label));
    Ok(product.arranged(&output))
}
