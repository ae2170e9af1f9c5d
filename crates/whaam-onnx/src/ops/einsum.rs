//! Einsum, as sums and products of two operands at a time.

use std::collections::BTreeMap;

use whaam_ir::{Dim, Result, Val, element_count, ensure, error};

use crate::import::node::{Node, required};

operators! { n:
    "Einsum" 12 Exact Wide => einsum(n)?;
}

/// A letter's code, or for an axis under an ellipsis minus its distance from the ellipsis's end.
type Label = i32;

/// A tensor with a label for each axis.
struct Term<'b> {
    value: Val<'b>,
    labels: Vec<Label>,
}

/// Reads one term, whose ellipsis stands for as many axes as `hidden` gives for its number of letters.
fn labels(term: &str, hidden: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) =
        term.split_once("...").map_or((term, None), |(before, after)| (before, Some(after)));
    let letters = |text: &str| {
        text.bytes()
            .map(|code| code.is_ascii_alphabetic().then_some(code.into()))
            .collect::<Option<Vec<Label>>>()
    };
    let (before, behind) = letters(before)
        .zip(letters(after.unwrap_or_default()))
        .ok_or_else(|| error!(Model, "cannot read the term '{term}'"))?;
    let count = after.map_or(0, |_| hidden(before.len() + behind.len())) as Label;
    Ok(before.into_iter().chain(-count..0).chain(behind).collect())
}

impl<'b> Term<'b> {
    fn axis(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    /// The value with its axes in the order of `labels`.
    fn arranged(&self, labels: &[Label]) -> Val<'b> {
        self.value.permute(&labels.iter().filter_map(|&label| self.axis(label)).collect::<Vec<_>>())
    }

    /// Takes the diagonal wherever a label repeats.
    fn distinct(mut self) -> Self {
        while let Some(second) =
            (0..self.labels.len()).find(|&axis| self.axis(self.labels[axis]) != Some(axis))
        {
            let (first, len) =
                (self.axis(self.labels[second]).unwrap_or(0), self.value.dim(second));
            let square = self.value.move_axis(second, first + 1).regroup(first, 2, &[len * len]);
            self.value = square.gather(first, self.value.builder.iota(len) * (len + 1));
            self.labels.remove(second);
        }
        self
    }

    /// Sums over the labels that are not `needed`.
    fn reduced(mut self, needed: impl Fn(Label) -> bool) -> Self {
        let axes: Vec<_> =
            (0..self.labels.len()).filter(|&axis| !needed(self.labels[axis])).collect();
        self.labels.retain(|&label| needed(label));
        Self { value: self.value.sum(&axes).squeeze(&axes), labels: self.labels }
    }

    fn times(
        self,
        other: Self,
        lens: &BTreeMap<Label, Dim>,
        needed: impl Fn(Label) -> bool,
    ) -> Self {
        let left = self.reduced(|label| needed(label) || other.axis(label).is_some());
        let right = other.reduced(|label| needed(label) || left.axis(label).is_some());
        let (shared, rows): (Vec<_>, Vec<_>) =
            left.labels.iter().partition(|&&label| right.axis(label).is_some());
        let (batch, summed): (Vec<Label>, Vec<_>) =
            shared.into_iter().partition(|&label| needed(label));
        let columns: Vec<_> =
            right.labels.iter().copied().filter(|&label| left.axis(label).is_none()).collect();
        let shape = |labels: &[Label]| labels.iter().map(|label| lens[label]).collect::<Vec<_>>();
        let matrices = |term: &Self, [rows, columns]: [&[Label]; 2]| {
            let sizes = [rows, columns].map(|labels| element_count(&shape(labels)));
            term.arranged(&[&batch, rows, columns].concat())
                .reshape(&[&shape(&batch)[..], &sizes].concat())
        };
        let (left, right) =
            (matrices(&left, [&rows, &summed]), matrices(&right, [&summed, &columns]));
        let labels = [batch, rows, columns].concat();
        Self {
            value: if summed.is_empty() { left * right } else { left.matmul(right) }
                .reshape(&shape(&labels)),
            labels,
        }
    }
}

fn einsum<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let equation = required(n.string("equation")?, "equation")?.replace(' ', "");
    let (sources, target) = equation
        .split_once("->")
        .map_or((&equation[..], None), |(sources, target)| (sources, Some(target)));
    let inputs = n.all_inputs()?;
    ensure!(
        sources.split(',').count() == inputs.len(),
        Model,
        "'{equation}' does not have {} terms",
        inputs.len()
    );
    let (mut terms, mut lens, mut uses) =
        (Vec::new(), BTreeMap::<Label, Dim>::new(), BTreeMap::<Label, usize>::new());
    for (source, value) in sources.split(',').zip(inputs) {
        let labels = labels(source, |letters| value.rank().saturating_sub(letters))?;
        ensure!(
            labels.len() == value.rank(),
            Model,
            "the term '{source}' does not fit {}",
            value.ty()
        );
        for (&label, len) in labels.iter().zip(value.shape()) {
            let joint = lens.get(&label).map_or(Some(len), |other| other.broadcast(len));
            lens.insert(
                label,
                joint.ok_or_else(|| error!(Model, "a label of '{source}' has two lengths"))?,
            );
            *uses.entry(label).or_default() += 1;
        }
        terms.push(Term { value, labels });
    }
    let output = match target {
        Some(target) => labels(target, |_| lens.range(..0).count())?,
        None => uses
            .iter()
            .filter(|&(&label, &uses)| label < 0 || uses == 1)
            .map(|used| *used.0)
            .collect(),
    };
    ensure!(
        output.iter().all(|label| lens.contains_key(label)),
        Model,
        "the result of '{equation}' has a new label"
    );
    let whole = |term: Term<'b>| {
        Term {
            value: term
                .value
                .broadcast(&term.labels.iter().map(|label| lens[label]).collect::<Vec<_>>()),
            ..term
        }
        .distinct()
    };
    // The last term that has each label.
    let last: BTreeMap<_, _> = terms
        .iter()
        .enumerate()
        .flat_map(|(at, term)| term.labels.iter().map(move |&label| (label, at)))
        .collect();
    let product = terms.into_iter().map(whole).enumerate().reduce(|(_, product), (at, term)| {
        (at, product.times(term, &lens, |label| output.contains(&label) || last[&label] > at))
    });
    Ok(required(product, "input")?.1.reduced(|label| output.contains(&label)).arranged(&output))
}
