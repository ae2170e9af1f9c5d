//! Patterns are local rewrites. Each looks at one node and at what feeds it, and may offer another
//! value for the node's result: `x` for `x * 1`, or one LayerNorm for the nine ops that an exporter
//! wrote.
//!
//! A round copies the graph node by node, and offers each node to the patterns in [`PATTERNS`]. The
//! first that returns a value wins. Nodes that lose their readers are removed afterwards, and so is
//! whatever a pattern built before it gave up.
//!
//! Rounds repeat until nothing changes, so every rewrite must go one way.

mod accumulate;
mod activations;
mod algebra;
mod attention;
mod dropout;
mod masks;
mod matching;
mod norms;
mod parts;
mod rotary;
mod views;

use std::collections::HashMap;

use whaam_ir::{Builder, Graph, Node, Op, Result, Val, ValueId};

/// The points of the sequence of passes at which patterns run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Before {
    /// On the model. A rewrite here must keep the gradient too.
    Autodiff,
    /// On an entry, if it is about to be rewritten to save memory.
    SavingMemory,
    /// On each entry, when nothing will be differentiated or split into parts any more.
    Fusion,
}

pub(super) struct Pattern {
    /// Its switch in [`Passes`](super::Passes).
    pub name: &'static str,
    pub when: &'static [Before],
    /// Gives a replacement for the node's first output, or `None` if it does not apply.
    rewrite: for<'b> fn(&Site<'_, 'b>) -> Option<Val<'b>>,
}

const ALWAYS: &[Before] = &[Before::Autodiff, Before::SavingMemory, Before::Fusion];
const ON_MODEL: &[Before] = &[Before::Autodiff];
const AT_END: &[Before] = &[Before::Fusion];

pub(super) const PATTERNS: &[Pattern] = &[
    Pattern { name: "fold-constants", when: ALWAYS, rewrite: algebra::fold_constants },
    Pattern { name: "merge-views", when: ALWAYS, rewrite: views::merge },
    Pattern { name: "delay-broadcasts", when: ALWAYS, rewrite: views::delay_broadcast },
    Pattern { name: "simplify-arithmetic", when: ALWAYS, rewrite: algebra::simplify },
    Pattern { name: "recognize-activations", when: ON_MODEL, rewrite: activations::recognize },
    Pattern { name: "tied-gather", when: ON_MODEL, rewrite: views::gather_from_source },
    Pattern { name: "guard-softmax", when: ON_MODEL, rewrite: activations::guard_softmax },
    Pattern { name: "recognize-norms", when: ON_MODEL, rewrite: norms::recognize },
    Pattern { name: "recognize-rotary", when: ON_MODEL, rewrite: rotary::recognize },
    Pattern { name: "recognize-attention", when: ON_MODEL, rewrite: attention::recognize },
    Pattern { name: "share-heads", when: ON_MODEL, rewrite: attention::share_heads },
    Pattern { name: "structure-masks", when: ON_MODEL, rewrite: masks::structure },
    Pattern { name: "gather-as-slice", when: ON_MODEL, rewrite: views::gather_as_slice },
    Pattern { name: "pool-first", when: ON_MODEL, rewrite: activations::pool_first },
    Pattern { name: "absorb-matmul-views", when: ALWAYS, rewrite: views::absorb_into_matmul },
    Pattern { name: "accumulate", when: AT_END, rewrite: accumulate::into_destination },
    Pattern { name: "concat-parts", when: AT_END, rewrite: parts::concat },
];

/// A node that is about to be added to the new graph, where its operands already are.
struct Site<'s, 'b> {
    builder: &'b Builder,
    op: &'s Op,
    inputs: &'s [Val<'b>],
    /// Whether anything reads an output other than the first, which no pattern can replace.
    reads_extra_outputs: bool,
    /// How often each new value's original was read before this round. Earlier rewrites may have
    /// changed that, so it may only guide what pays, never what is right.
    use_counts: &'s HashMap<ValueId, usize>,
}

impl<'b> Site<'_, 'b> {
    /// The op and operands that define `value`, if it is read only once. A rewrite that absorbs a
    /// value with other readers would have it computed twice.
    fn sole_definition(&self, value: Val<'b>) -> Option<(Op, Vec<Val<'b>>)> {
        if self.use_counts.get(&value.id) == Some(&1) { value.definition() } else { None }
    }
}

/// One round of `patterns` over all nodes, or `None` if none applied.
pub(super) fn apply_once(graph: &Graph, patterns: &[&Pattern]) -> Result<Option<Graph>> {
    let builder = Builder::default();
    let old_use_counts = graph.use_counts();
    let mut use_counts = HashMap::new();
    let mut changed = false;

    let outputs = builder.replay(graph, &builder.inputs_like(graph), |node, inputs| {
        let is_read = |output: &ValueId| old_use_counts[output.index()] > 0;
        let site = Site {
            builder: &builder,
            op: &node.op,
            inputs,
            reads_extra_outputs: node.outputs[1..].iter().any(is_read),
            use_counts: &use_counts,
        };

        let results = if let Some(replacement) = first_replacement(patterns, node, &site) {
            changed = true;
            vec![replacement]
        } else {
            builder.copy(node, inputs)
        };
        for (old, new) in node.outputs.iter().zip(&results) {
            *use_counts.entry(new.id).or_default() += old_use_counts[old.index()];
        }
        Ok(results)
    })?;

    if changed { builder.finish(&outputs).map(Some) } else { Ok(None) }
}

fn first_replacement<'b>(
    patterns: &[&Pattern],
    node: &Node,
    site: &Site<'_, 'b>,
) -> Option<Val<'b>> {
    // A model may switch patterns off for single nodes.
    let excluded = node.origin.hints().map_or(&[][..], |hints| &hints.excluded_patterns);
    for pattern in patterns {
        let is_excluded = excluded.iter().any(|name| name == pattern.name);
        if !is_excluded && let Some(replacement) = (pattern.rewrite)(site) {
            return Some(replacement);
        }
    }
    None
}
