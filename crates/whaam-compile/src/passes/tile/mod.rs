//! Runs a region of a graph in parts, one after the other, so that only one part's values are live.
//!
//! Micro-batches cut all that follows from the batch. A chunked loss cuts only what touches the
//! logits: their product is split by rows, and its weight's gradient by depth.

mod rules;

use whaam_ir::{Builder, Composite, Graph, Node, Op, Phase, Result, Span, Val, ValueId};

use self::rules::{Cut, Rule};
use crate::sizes::{Sizes, dependents};

/// Which nodes run in parts, and how.
struct Tiling<'g> {
    graph: &'g Graph,
    units: usize,
    /// For each node, its rule if it runs in parts.
    rules: Vec<Option<Rule>>,
    /// For each value, how it is cut if it is computed in parts.
    cuts: Vec<Option<Cut>>,
}

impl<'g> Tiling<'g> {
    /// Follows the cuts of `seeds` through the graph. Nodes that are not `eligible` run whole, and
    /// still pass cuts on, so that what reads them can slice them.
    fn new(
        graph: &'g Graph,
        seeds: &[(ValueId, usize)],
        units: usize,
        eligible: impl Fn(&Node) -> bool,
    ) -> Self {
        let mut tiling =
            Self { graph, units, rules: Vec::new(), cuts: vec![None; graph.value_count()] };
        let (mut hints, mut is_late) = (tiling.cuts.clone(), vec![false; graph.value_count()]);
        seeds.iter().for_each(|&(seed, axis)| hints[seed.index()] = Some(Cut::Along(axis)));
        for node in graph.nodes() {
            let waits = node.inputs.iter().any(|input| is_late[input.index()]);
            let rule = tiling.rule_for(node, &hints).filter(|_| !waits);
            let reads_parts = node.inputs.iter().any(|input| tiling.cuts[input.index()].is_some());
            let is_tiled = rule.is_some() && eligible(node);
            for (position, output) in node.outputs.iter().enumerate() {
                let cut = rule.as_ref().map(|rule| rule.outputs[position]);
                hints[output.index()] = hints[output.index()].or(cut);
                tiling.cuts[output.index()] = cut.filter(|_| is_tiled);
                is_late[output.index()] = waits || (reads_parts && !is_tiled);
            }
            tiling.rules.push(rule.filter(|_| is_tiled));
        }
        tiling
    }

    /// A rule that agrees with how the inputs that are computed in parts are cut.
    fn rule_for(&self, node: &Node, hints: &[Option<Cut>]) -> Option<Rule> {
        let cut = |position: usize| self.cuts[node.inputs[position].index()];
        let positions = 0..node.inputs.len();
        if rules::is_linear(&node.op)
            && positions.clone().all(|position| cut(position) == Some(Cut::Summed))
        {
            return Some(Rule {
                inputs: vec![None; node.inputs.len()],
                outputs: vec![Cut::Summed],
            });
        }
        let agrees = |rule: &Rule| {
            positions
                .clone()
                .all(|at| cut(at).is_none() || cut(at) == rule.inputs[at].map(Cut::Along))
        };
        let candidates =
            positions.clone().filter_map(|position| match hints[node.inputs[position].index()]? {
                Cut::Along(axis) => rules::find(self.graph, node, position, axis, self.units),
                Cut::Summed => None,
            });
        candidates.into_iter().find(agrees)
    }

    /// For each node, whether it must run whole before the parts.
    fn early_nodes(&self) -> Vec<bool> {
        let first = self.rules.iter().position(Option::is_some).unwrap_or(0);
        let mut early: Vec<bool> = (0..self.rules.len()).map(|index| index < first).collect();
        for (index, node) in self.graph.nodes().iter().enumerate().rev() {
            if early[index] || self.rules[index].is_some() {
                let producers =
                    node.inputs.iter().filter_map(|&input| self.graph.producer_index(input));
                producers.for_each(|producer| early[producer] = self.rules[producer].is_none());
            }
        }
        early
    }

    /// The graph with the tiled nodes in `count` parts.
    fn apply(&self, count: usize) -> Result<Graph> {
        let (graph, b, early) = (self.graph, Builder::default(), self.early_nodes());
        let mut whole: Vec<Option<Val<'_>>> = vec![None; graph.value_count()];
        graph
            .inputs
            .iter()
            .zip(b.inputs_like(graph))
            .for_each(|(old, new)| whole[old.index()] = Some(new));
        let untiled = |is_early: bool| {
            let nodes = graph.nodes().iter().zip(&self.rules).zip(&early);
            nodes
                .filter(move |((_, rule), early)| rule.is_none() && **early == is_early)
                .map(|((node, _), _)| node)
        };
        let mut escapes = vec![false; graph.value_count()];
        untiled(false)
            .flat_map(|node| &node.inputs)
            .chain(&graph.outputs)
            .for_each(|value| escapes[value.index()] = true);

        untiled(true).try_for_each(|node| copy(&b, node, &mut whole))?;
        let count = count.min(self.units);
        for part in 0..count {
            self.emit_part(
                &b,
                self.units * part / count..self.units * (part + 1) / count,
                &escapes,
                &mut whole,
            )?;
        }
        untiled(false).try_for_each(|node| copy(&b, node, &mut whole))?;
        b.finish(&graph.outputs.iter().map(|&output| defined(&whole, output)).collect::<Vec<_>>())
    }

    /// Adds one part, and joins those of its results that `escape` into `whole`.
    fn emit_part<'b>(
        &self,
        b: &'b Builder,
        units: std::ops::Range<usize>,
        escapes: &[bool],
        whole: &mut [Option<Val<'b>>],
    ) -> Result<()> {
        let span = |value: ValueId, axis: usize| {
            let unit = self.graph.ty(value).shape[axis].floor_div(self.units.into());
            Span::new(axis, unit * units.start, unit * units.len())
        };
        let mut parts: Vec<Option<Val<'b>>> = vec![None; whole.len()];
        for (node, rule) in self.graph.nodes().iter().zip(&self.rules) {
            let Some(rule) = rule else { continue };
            b.set_origin(node.origin.clone());
            let operand = |(&input, axis): (&ValueId, &Option<usize>)| {
                let sliced = || {
                    axis.iter().fold(defined(whole, input), |x, &axis| x.slice(span(input, axis)))
                };
                parts[input.index()].unwrap_or_else(sliced)
            };
            let op = match rule.outputs[0] {
                Cut::Along(axis) => rules::resized(
                    &node.op,
                    axis,
                    span(node.outputs[0], axis).len.size().unwrap_or(0),
                ),
                Cut::Summed => node.op.clone(),
            };
            let results = b.node(
                op,
                &node.inputs.iter().zip(&rule.inputs).map(operand).collect::<Vec<_>>(),
                Vec::new(),
            );
            b.check()?;
            for ((&output, result), cut) in node.outputs.iter().zip(results).zip(&rule.outputs) {
                parts[output.index()] = Some(result);
                let so_far = whole[output.index()];
                whole[output.index()] = escapes[output.index()].then(|| match *cut {
                    Cut::Summed => so_far.map_or(result, |sum| sum + result),
                    Cut::Along(axis) => {
                        let base = so_far.unwrap_or_else(|| b.full(self.graph.ty(output), 0.0));
                        base.update_slice(span(output, axis), whaam_ir::Combine::Replace, result)
                    }
                });
            }
        }
        Ok(())
    }
}

fn defined<'b>(values: &[Option<Val<'b>>], value: ValueId) -> Val<'b> {
    values[value.index()].expect("what a node reads comes before it")
}

fn copy<'b>(b: &'b Builder, node: &Node, values: &mut [Option<Val<'b>>]) -> Result<()> {
    b.set_origin(node.origin.clone());
    let outputs =
        b.copy(node, &node.inputs.iter().map(|&input| defined(values, input)).collect::<Vec<_>>());
    node.outputs.iter().zip(outputs).for_each(|(old, new)| values[old.index()] = Some(new));
    b.check()
}

/// Runs the batch in `count` parts. What depends on no state, such as a mask or the count of the
/// labels, is small and is computed whole.
pub(crate) fn micro_batches(graph: Graph, count: usize, feed_count: usize) -> Result<Graph> {
    let (feeds, state) = graph.inputs.split_at(feed_count);
    let rows = |&feed: &ValueId| graph.ty(feed).shape.first()?.size();
    let Some(batch @ 2..) = feeds.first().and_then(rows).filter(|_| count > 1) else {
        return Ok(graph);
    };
    let seeds: Vec<_> =
        feeds.iter().filter(|feed| rows(feed) == Some(batch)).map(|&feed| (feed, 0)).collect();
    let on_state = dependents(&graph, state);
    let eligible =
        |node: &Node| on_state[node.outputs[0].index()] && node.origin.phase != Phase::Update;
    Tiling::new(&graph, &seeds, batch, eligible).apply(count)
}

/// Computes, judges and differentiates the logits of each cross-entropy in `count` parts.
pub(crate) fn chunk_losses(mut graph: Graph, count: usize) -> Result<Graph> {
    let is_loss = |node: &&Node| count > 1 && node.op == Op::Composite(Composite::CrossEntropy);
    // From the last, so that the losses that are still whole keep their places.
    for position in (0..graph.nodes().iter().filter(is_loss).count()).rev() {
        if let Some(tiling) = graph
            .nodes()
            .iter()
            .filter(is_loss)
            .nth(position)
            .and_then(|loss| loss_tiling(&graph, loss))
        {
            graph = tiling.apply(count)?;
        }
    }
    Ok(graph)
}

fn loss_tiling<'g>(graph: &'g Graph, loss: &Node) -> Option<Tiling<'g>> {
    let (sizes, logits) = (Sizes::of(graph), loss.inputs[0]);
    let mut sources =
        std::iter::successors(graph.producer(logits), |node| graph.producer(*node.inputs.first()?));
    let product = sources.find(|node| !node.op.is_elementwise() && !node.op.is_view())?;
    let (Op::MatMul(_), &[hidden, _]) = (&product.op, &product.inputs[..]) else { return None };
    let shape = graph.ty(hidden).sizes().ok()?;
    let axis = shape[..shape.len() - 1].iter().position(|&len| len > 1)?;
    // The logits, and all that follows from them without a product in between and is as large.
    let mut is_wide = vec![false; graph.value_count()];
    is_wide[product.outputs[0].index()] = true;
    for node in graph.nodes().iter().filter(|node| !matches!(node.op, Op::MatMul(_))) {
        let follows = node.inputs.iter().any(|input| is_wide[input.index()]);
        is_wide[node.outputs[0].index()] =
            follows && sizes.bytes(node.outputs[0]) == sizes.bytes(logits);
    }
    let eligible =
        |node: &Node| node.inputs.iter().chain(&node.outputs).any(|value| is_wide[value.index()]);
    Some(Tiling::new(graph, &[(hidden, axis)], shape[axis], eligible))
}
