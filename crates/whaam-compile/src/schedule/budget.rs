//! Finds the cheapest way to stay under a memory limit.

use whaam_ir::{Composite, Op, Phase, Result, ensure, error};

use crate::{PlanInfo, Schedule};

/// How much of the forward pass is computed again for the backward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Recompute {
    /// Nothing beyond what the passes choose.
    #[default]
    Nothing,
    /// The first blocks, which keep only their inputs. In the others, only results that take one
    /// pass over values that are kept anyway.
    Blocks {
        /// The share of all blocks, from 0 to 8.
        eighths: usize,
    },
}

/// Ways to trade time for memory. They change results only by the order of sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemoryStrategy {
    /// What is recomputed.
    pub recompute: Recompute,
    /// The number of parts that the batch runs in. More than one needs known dimensions.
    pub micro_batches: usize,
    /// The number of parts in which logits are computed, judged and differentiated. Likewise.
    pub loss_chunks: usize,
}

impl Default for MemoryStrategy {
    fn default() -> Self {
        Self { recompute: Recompute::Nothing, micro_batches: 1, loss_chunks: 1 }
    }
}

/// What the user asks of memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryBudget {
    /// Whether every block is recomputed, whatever the limit.
    pub recompute: bool,
    /// The fewest parts that a batch of a fixed size runs in, if more than one.
    pub micro_batches: usize,
    /// The most bytes that state and workspace may take together.
    pub limit: Option<usize>,
}

/// Each part is a copy of the graph, so their number bounds the time to compile.
const MOST_MICRO_BATCHES: usize = 32;
const LOSS_CHUNKS: [usize; 3] = [1, 4, 16];
/// A byte of memory traffic takes about as long as this many operations.
const OPERATIONS_PER_BYTE: f64 = 6.0;

fn cost(info: &PlanInfo) -> f64 {
    info.kernels
        .iter()
        .map(|kernel| kernel.flops as f64 + OPERATIONS_PER_BYTE * kernel.bytes as f64)
        .sum()
}

fn describe(bytes: usize) -> String {
    // Rounded up, so that the figure works as a limit too.
    format!("{bytes} bytes ({} MiB)", bytes.div_ceil(1 << 20))
}

impl MemoryBudget {
    /// The least that the user asks for.
    pub fn least_savings(&self) -> MemoryStrategy {
        let recompute =
            if self.recompute { Recompute::Blocks { eighths: 8 } } else { Recompute::Nothing };
        let micro_batches = self.micro_batches.clamp(1, MOST_MICRO_BATCHES);
        MemoryStrategy { recompute, micro_batches, ..MemoryStrategy::default() }
    }

    /// Whether a plan is within the limit.
    pub fn allows(&self, state_bytes: usize, info: impl FnOnce() -> PlanInfo) -> bool {
        self.limit.is_none_or(|limit| state_bytes.saturating_add(info().workspace_bytes) <= limit)
    }

    /// Fails if a stage of a run needs more than the limit.
    pub fn admit(&self, bytes: usize) -> Result<()> {
        let limit = self.limit.unwrap_or(usize::MAX);
        ensure!(
            bytes <= limit,
            Memory,
            "a stage needs {} against a memory limit of {}; a model with loops, branches or sizes that depend on data is not rearranged to fit",
            describe(bytes),
            describe(limit)
        );
        Ok(())
    }

    /// The amounts of recomputation worth trying, from the least.
    fn amounts(&self, source: &Schedule) -> Vec<Recompute> {
        let has_gradients =
            source.graph.nodes().iter().any(|node| node.origin.phase == Phase::Backward);
        let more = (0..=8)
            .map(|eighths| Recompute::Blocks { eighths })
            .filter(|_| has_gradients && !self.recompute);
        std::iter::once(self.least_savings().recompute).chain(more).collect()
    }

    /// Every worthwhile pair of micro-batches and loss chunks, from the fewest.
    fn partitions(source: &Schedule) -> impl Iterator<Item = (usize, usize)> {
        let graph = &source.graph;
        let batch = graph.inputs[..source.feed_count]
            .first()
            .and_then(|&feed| graph.ty(feed).shape.first()?.size());
        let batch = batch.unwrap_or(1).clamp(1, MOST_MICRO_BATCHES);
        let halved = std::iter::successors(Some(1), move |&parts| {
            (parts < batch).then(|| batch.min(2 * parts))
        });
        let largest_state = graph
            .inputs
            .iter()
            .filter_map(|&input| whaam_ir::element_count(&graph.ty(input).shape).size())
            .max();
        // Chunking pays only for logits that are not small beside the weights.
        let has_large_logits = graph.nodes().iter().any(|node| {
            node.op == Op::Composite(Composite::CrossEntropy)
                && whaam_ir::element_count(&graph.ty(node.inputs[0]).shape).size()
                    > largest_state.map(|count| count / 64)
        });
        let chunks = &LOSS_CHUNKS[..if has_large_logits { LOSS_CHUNKS.len() } else { 1 }];
        halved.flat_map(move |parts| chunks.iter().map(move |&chunks| (parts, chunks)))
    }

    /// The plan of least estimated time among those that fit. `build` makes one plan of `source`.
    pub fn cheapest_fit<Plan>(
        &self,
        state_bytes: usize,
        source: &Schedule,
        build: impl Fn(&MemoryStrategy) -> Result<(PlanInfo, Plan)>,
    ) -> Result<Plan> {
        let (amounts, limit) = (self.amounts(source), self.limit.unwrap_or(usize::MAX));
        let (mut best, mut smallest): (Option<(f64, Plan)>, _) = (None, usize::MAX);
        for (micro_batches, loss_chunks) in Self::partitions(source) {
            // Says whether this amount fits, and whether anything costlier could still be the best.
            let mut attempt = |amount: usize| -> Result<(bool, bool)> {
                let (info, plan) = build(&MemoryStrategy {
                    recompute: amounts[amount],
                    micro_batches,
                    loss_chunks,
                })?;
                let (bytes, cost) = (state_bytes.saturating_add(info.workspace_bytes), cost(&info));
                let is_cheaper = best.as_ref().is_none_or(|best| cost < best.0);
                smallest = smallest.min(bytes);
                if bytes <= limit && is_cheaper {
                    best = Some((cost, plan));
                }
                Ok((bytes <= limit, is_cheaper))
            };
            let (mut too_little, mut enough) = (0, amounts.len() - 1);
            match attempt(0)? {
                // Still more parts would only cost more.
                (_, false) if loss_chunks == 1 => break,
                (false, true) if enough > 0 && attempt(enough)?.0 => {}
                _ => continue,
            }
            while enough - too_little > 1 {
                let middle = too_little.midpoint(enough);
                if attempt(middle)?.0 { enough = middle } else { too_little = middle }
            }
        }
        best.map(|best| best.1).ok_or_else(|| {
            let (limit, smallest) = (describe(limit), describe(smallest));
            error!(Memory, "nothing fits a memory limit of {limit}; the smallest limit that would work is {smallest}")
        })
    }
}
