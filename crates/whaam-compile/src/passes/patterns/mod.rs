//! Local rewrites. Each looks at one node and what feeds it, and may offer another value for it.
//!
//! Every rewrite goes one way, so that running them to a fixed point ends.

mod accumulate;
mod activations;
mod algebra;
mod attention;
mod norms;
mod views;

use std::collections::HashMap;

use whaam_ir::{Binary, Builder, Graph, Op, Result, Val, ValueId};

/// When a pattern runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    /// On the model, before autodiff.
    Model,
    /// On an entry, before it is rewritten to save memory.
    Saving,
    /// On each entry, where nothing will be differentiated any more.
    Entry,
}

pub(crate) struct Pattern {
    pub name: &'static str,
    pub stages: &'static [Stage],
    rewrite: for<'b> fn(&Site<'_, 'b>) -> Option<Val<'b>>,
}

const ALWAYS: &[Stage] = &[Stage::Model, Stage::Saving, Stage::Entry];

pub(crate) const PATTERNS: &[Pattern] = &[
    Pattern { name: "fold-constants", stages: ALWAYS, rewrite: algebra::fold_constants },
    Pattern { name: "merge-views", stages: ALWAYS, rewrite: views::merge },
    Pattern { name: "delay-broadcasts", stages: ALWAYS, rewrite: views::delay_broadcast },
    Pattern { name: "simplify-arithmetic", stages: ALWAYS, rewrite: algebra::simplify },
    Pattern {
        name: "recognize-activations",
        stages: &[Stage::Model],
        rewrite: activations::recognize,
    },
    Pattern { name: "tied-gather", stages: &[Stage::Model], rewrite: views::gather_from_source },
    Pattern { name: "guard-softmax", stages: &[Stage::Model], rewrite: activations::guard_softmax },
    Pattern { name: "recognize-norms", stages: &[Stage::Model], rewrite: norms::recognize },
    Pattern { name: "recognize-attention", stages: &[Stage::Model], rewrite: attention::recognize },
    Pattern { name: "share-heads", stages: &[Stage::Model], rewrite: attention::share_heads },
    Pattern { name: "gather-as-slice", stages: &[Stage::Model], rewrite: views::gather_as_slice },
    Pattern { name: "pool-first", stages: &[Stage::Model], rewrite: activations::pool_first },
    Pattern { name: "absorb-matmul-views", stages: ALWAYS, rewrite: views::absorb_into_matmul },
    Pattern { name: "accumulate", stages: &[Stage::Entry], rewrite: accumulate::into_destination },
];

/// A node about to be added to the rewritten graph, whose operands are already there.
pub(crate) struct Site<'s, 'b> {
    b: &'b Builder,
    op: &'s Op,
    inputs: &'s [Val<'b>],
    /// Whether anything reads an output other than the first.
    reads_extra_outputs: bool,
    /// How often each value was read before this round. It only guides what pays, never what is right.
    reads: &'s HashMap<ValueId, usize>,
}

impl<'b> Site<'_, 'b> {
    /// The op and operands that define `x`, if `x` is read only once, so that it can be absorbed.
    fn sole_definition(&self, x: Val<'b>) -> Option<(Op, Vec<Val<'b>>)> {
        x.definition().filter(|_| self.reads.get(&x.id) == Some(&1))
    }
}

fn both_ways<T: Copy>([a, b]: [T; 2]) -> [(T, T); 2] {
    [(a, b), (b, a)]
}

/// `x` as a number times a value.
fn scaled(x: Val<'_>) -> (f64, Val<'_>) {
    let product = x.operands_of(Binary::Mul).into_iter().flat_map(both_ways);
    let product = product.filter_map(|(value, factor)| Some((factor.as_number()?, value)));
    let quotient = x.operands_of(Binary::Div).and_then(|[v, d]| Some((1.0 / d.as_number()?, v)));
    product.chain(quotient).next().unwrap_or((1.0, x))
}

/// One round of `patterns` over all nodes, or `None` if none applied.
pub(crate) fn apply(graph: &Graph, patterns: &[&Pattern]) -> Result<Option<Graph>> {
    let (b, counts) = (Builder::default(), graph.use_counts());
    let (mut reads, mut changed) = (HashMap::new(), false);
    let outputs = b.replay(graph, &b.inputs_like(graph), |node, inputs| {
        let reads_extra_outputs = node.outputs[1..].iter().any(|output| counts[output.index()] > 0);
        let site = Site { b: &b, op: &node.op, inputs, reads_extra_outputs, reads: &reads };
        let excluded = node.origin.hints().map_or(&[][..], |hints| &hints.excluded_patterns);
        let mut allowed =
            patterns.iter().filter(|own| excluded.iter().all(|name| name != own.name));
        let replacement = allowed.find_map(|pattern| (pattern.rewrite)(&site));
        changed |= replacement.is_some();
        let outputs = replacement.map_or_else(|| b.copy(node, inputs), |value| vec![value]);
        for (old, new) in node.outputs.iter().zip(&outputs) {
            *reads.entry(new.id).or_default() += counts[old.index()];
        }
        Ok(outputs)
    })?;
    changed.then(|| b.finish(&outputs)).transpose()
}
