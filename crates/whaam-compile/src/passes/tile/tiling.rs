//! Decides which nodes run in parts, and builds the graph in which they do.
//!
//! That graph has three sections: the whole nodes that the parts need, then one copy of the tiled
//! nodes for each part, and then the remaining whole nodes. A result that the last section reads is
//! joined as the parts are made, so that no part's values outlive it.

use std::ops::Range;

use whaam_ir::{Builder, Combine, Graph, Node, Result, Span, Val, ValueId};

use super::rules::{self, Partition, Rule};
use crate::analysis::ValueTable;
use crate::passes::new_values::NewValues;

/// Which nodes of a graph run in parts, and how.
pub(super) struct Tiling<'g> {
    graph: &'g Graph,
    /// The length of the axis that the splitting starts from, such as the batch size. Every split
    /// axis consists of this many equal units, and a part is a range of units.
    units: usize,
    /// For each node, its rule if it runs in parts.
    rules: Vec<Option<Rule>>,
    /// For each value that is computed in parts, how it follows from them.
    partitions: ValueTable<Option<Partition>>,
}

impl<'g> Tiling<'g> {
    /// Follows `axis` of the `seeds`, whose length is `units`, through the graph.
    ///
    /// A node that `may_tile` rejects runs whole. The axis is still followed through it, so that a
    /// tiled node can read slices of its result.
    pub fn new(
        graph: &'g Graph,
        seeds: &[ValueId],
        axis: usize,
        units: usize,
        may_tile: &dyn Fn(&Node) -> bool,
    ) -> Self {
        let mut tiling =
            Self { graph, units, rules: Vec::new(), partitions: ValueTable::new(graph, None) };
        // How each value could be split, whether or not it is.
        let mut possible = ValueTable::new(graph, None);
        possible.set_all(seeds, Some(Partition::Along(axis)));
        // Whether a value exists only when all parts are done, so that no part can read it.
        let mut is_late = ValueTable::new(graph, false);

        for node in graph.nodes() {
            let reads_late = is_late.any(&node.inputs);
            let rule = if reads_late { None } else { tiling.rule_for(node, &possible) };
            let is_tiled = rule.is_some() && may_tile(node);

            let reads_parts = node.inputs.iter().any(|&input| tiling.partitions[input].is_some());
            is_late.set_all(&node.outputs, reads_late || (reads_parts && !is_tiled));

            if let Some(rule) = &rule {
                for (&output, &partition) in node.outputs.iter().zip(&rule.outputs) {
                    // A seed keeps the axis that it was given.
                    possible[output].get_or_insert(partition);
                    if is_tiled {
                        tiling.partitions[output] = Some(partition);
                    }
                }
            }
            tiling.rules.push(if is_tiled { rule } else { None });
        }
        tiling
    }

    /// The first rule for `node` that follows from a `possible` split of one of its inputs.
    fn rule_for(&self, node: &Node, possible: &ValueTable<Option<Partition>>) -> Option<Rule> {
        let is_summed = |&input: &ValueId| self.partitions[input] == Some(Partition::Summed);
        if rules::is_linear(&node.op) && node.inputs.iter().all(is_summed) {
            return Some(Rule::new(&vec![None; node.inputs.len()], &[Partition::Summed]));
        }

        for (position, &input) in node.inputs.iter().enumerate() {
            if let Some(Partition::Along(axis)) = possible[input]
                && let Some(rule) = rules::find(self.graph, node, position, axis, self.units)
                && self.can_follow(node, &rule)
            {
                return Some(rule);
            }
        }
        None
    }

    /// Whether `rule` wants each input as it is available. A whole input can be sliced in any way,
    /// but one that is computed in parts exists only as those.
    fn can_follow(&self, node: &Node, rule: &Rule) -> bool {
        node.inputs.iter().enumerate().all(|(position, &input)| match self.partitions[input] {
            Some(partition) => Some(partition) == rule.inputs[position].map(Partition::Along),
            None => true,
        })
    }

    /// The graph with the tiled nodes in `part_count` parts, or in one for each unit if that is fewer.
    pub fn apply(&self, part_count: usize) -> Result<Graph> {
        let graph = self.graph;
        let mut before_parts = Vec::new();
        let mut after_parts = Vec::new();
        let is_early = self.early_nodes();
        for (index, node) in graph.nodes().iter().enumerate() {
            if is_early[index] {
                before_parts.push(node);
            } else if self.rules[index].is_none() {
                after_parts.push(node);
            }
        }

        let mut is_needed_whole = ValueTable::new(graph, false);
        is_needed_whole.set_all(&graph.outputs, true);
        for node in &after_parts {
            is_needed_whole.set_all(&node.inputs, true);
        }

        let builder = Builder::default();
        let mut whole = NewValues::with_inputs(&builder, graph);
        whole.copy_nodes(&builder, &before_parts)?;
        let part_count = part_count.min(self.units);
        for part in 0..part_count {
            let units = self.units * part / part_count..self.units * (part + 1) / part_count;
            self.emit_part(&builder, &units, &is_needed_whole, &mut whole)?;
        }
        whole.copy_nodes(&builder, &after_parts)?;
        builder.finish(&whole.all(&graph.outputs))
    }

    /// For each node, whether it runs whole before the parts: because it came before the first tiled
    /// node anyway, or because a tiled node needs it.
    fn early_nodes(&self) -> Vec<bool> {
        let first_tiled = self.rules.iter().position(Option::is_some).unwrap_or(0);
        let mut is_early = vec![false; self.rules.len()];
        is_early[..first_tiled].fill(true);

        for (index, node) in self.graph.nodes().iter().enumerate().rev() {
            if !is_early[index] && self.rules[index].is_none() {
                continue;
            }
            for &input in &node.inputs {
                if let Some(producer) = self.graph.producer_index(input) {
                    is_early[producer] = self.rules[producer].is_none();
                }
            }
        }
        is_early
    }

    /// Adds the tiled nodes for one range of `units`, and joins their results into `whole`.
    fn emit_part<'b>(
        &self,
        builder: &'b Builder,
        units: &Range<usize>,
        is_needed_whole: &ValueTable<bool>,
        whole: &mut NewValues<'b>,
    ) -> Result<()> {
        let mut parts = NewValues::empty(self.graph);
        for (node, rule) in self.graph.nodes().iter().zip(&self.rules) {
            let Some(rule) = rule else { continue };
            builder.set_origin(node.origin.clone());

            let mut operands = Vec::new();
            for (&input, &axis) in node.inputs.iter().zip(&rule.inputs) {
                operands.push(match (parts.get(input), axis) {
                    (Some(part), _) => part,
                    (None, Some(axis)) => whole[input].slice(self.span(input, axis, units)),
                    (None, None) => whole[input],
                });
            }

            let mut op = node.op.clone();
            if let Partition::Along(axis) = rule.outputs[0] {
                let len = self.span(node.outputs[0], axis, units).len.size().unwrap_or(0);
                rules::set_result_length(&mut op, axis, len);
            }
            let results = builder.node(op, &operands, Vec::new());
            builder.check()?;

            for ((&output, part), &partition) in node.outputs.iter().zip(results).zip(&rule.outputs)
            {
                parts.set(output, part);
                if is_needed_whole[output] {
                    whole.set(output, self.join(output, whole.get(output), part, partition, units));
                }
            }
        }
        Ok(())
    }

    /// Adds one `part` of `value` to what the earlier parts gave.
    fn join<'b>(
        &self,
        value: ValueId,
        so_far: Option<Val<'b>>,
        part: Val<'b>,
        partition: Partition,
        units: &Range<usize>,
    ) -> Val<'b> {
        match partition {
            Partition::Summed => so_far.map_or(part, |sum| sum + part),
            Partition::Along(axis) => {
                let base = so_far.unwrap_or_else(|| part.builder.full(self.graph.ty(value), 0.0));
                base.update_slice(self.span(value, axis, units), Combine::Replace, part)
            }
        }
    }

    /// The positions along `axis` of `value` that belong to a range of `units`.
    fn span(&self, value: ValueId, axis: usize, units: &Range<usize>) -> Span {
        let unit_len = self.graph.ty(value).shape[axis].floor_div(self.units.into());
        Span::new(axis, unit_len * units.start, unit_len * units.len())
    }
}
