//! Finds the fastest plan that stays under a memory limit.
//!
//! Three techniques trade time for memory: recomputing activations, running the batch in parts, and
//! computing the loss in chunks. A [`MemoryStrategy`] says how much of each to use. What one saves
//! depends on the schedule and on the packing of the arena, so the search does not predict it. It
//! compiles and binds each strategy that it considers, and reads the size from the plan.

use whaam_ir::{Composite, Error, Graph, Op, Phase, Result, ValueId, element_count, ensure, error};

use crate::{Backend, PlanInfo, Schedule};

/// Each micro-batch is a copy of the graph, so their number bounds the time to compile.
const MOST_MICRO_BATCHES: usize = 32;

/// A byte of memory traffic takes about as long as this many floating-point operations.
const OPERATIONS_PER_BYTE: f64 = 6.0;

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
    /// The number of parts in which the logits, their loss and their gradient are computed. More
    /// than one needs known dimensions.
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

/// What the search for a plan under a memory limit has found.
pub enum Fitting<Plan> {
    /// One that fits.
    Plan(Plan),
    /// Nothing fits.
    Refused {
        /// The smallest limit that would work.
        smallest_limit: usize,
    },
}

impl MemoryBudget {
    /// The strategy that the user asks for outright, which is tried before any search.
    pub fn requested_strategy(&self) -> MemoryStrategy {
        let recompute =
            if self.recompute { Recompute::Blocks { eighths: 8 } } else { Recompute::Nothing };
        let micro_batches = self.micro_batches.clamp(1, MOST_MICRO_BATCHES);
        MemoryStrategy { recompute, micro_batches, loss_chunks: 1 }
    }

    /// Whether a plan is within the limit. `describe` is called only if there is one.
    pub fn allows(&self, state_bytes: usize, describe: impl FnOnce() -> PlanInfo) -> bool {
        let Some(limit) = self.limit else { return true };
        state_bytes.saturating_add(describe().workspace_bytes) <= limit
    }

    /// Fails if one stage of a run with control flow needs more than the limit.
    pub fn check_stage(&self, bytes: usize) -> Result<()> {
        let limit = self.limit.unwrap_or(usize::MAX);
        ensure!(
            bytes <= limit,
            Memory,
            "a stage needs {} against a memory limit of {}, and later ones may need more; a model \
             with loops, branches or sizes that depend on data is not rearranged to fit",
            format_bytes(bytes),
            format_bytes(limit)
        );
        Ok(())
    }

    /// The plan of least estimated time among those that fit.
    ///
    /// `source` has known dimensions and has not been through the passes. `build` compiles and
    /// binds it with one strategy.
    pub fn cheapest_fit<B: Backend>(
        &self,
        backend: &B,
        state_bytes: usize,
        source: &Schedule,
        build: &dyn Fn(&MemoryStrategy) -> Result<B::Plan>,
    ) -> Result<Fitting<B::Plan>> {
        let mut search = Search {
            backend,
            build,
            state_bytes,
            limit: self.limit.unwrap_or(usize::MAX),
            levels: self.recompute_levels(&source.graph),
            best: None,
            smallest_bytes: usize::MAX,
        };

        let chunk_counts = loss_chunk_counts(&source.graph);
        'search: for micro_batches in micro_batch_counts(source) {
            for &loss_chunks in chunk_counts {
                let base =
                    MemoryStrategy { recompute: search.levels[0], micro_batches, loss_chunks };
                let trial = search.try_strategy(base)?;
                if !trial.is_cheaper && loss_chunks == 1 {
                    // Every strategy that is left has at least as many parts, and costs more still.
                    break 'search;
                }
                if trial.is_cheaper && !trial.fits {
                    search.bisect_recomputation(base)?;
                }
            }
        }

        Ok(match search.best {
            Some(best) => Fitting::Plan(best.plan),
            None => Fitting::Refused { smallest_limit: search.smallest_bytes },
        })
    }

    /// The error for a `limit` that is too small.
    pub fn refusal(limit: usize, smallest_limit: usize) -> Error {
        error!(
            Memory,
            "nothing fits a memory limit of {}; the smallest limit that would work is {}",
            format_bytes(limit),
            format_bytes(smallest_limit)
        )
    }

    /// The amounts of recomputation worth trying, from the least.
    fn recompute_levels(&self, graph: &Graph) -> Vec<Recompute> {
        let mut levels = vec![self.requested_strategy().recompute];
        let has_gradients = graph.nodes().iter().any(|node| node.origin.phase == Phase::Backward);
        if has_gradients && !self.recompute {
            levels.extend((0..=8).map(|eighths| Recompute::Blocks { eighths }));
        }
        levels
    }
}

/// The numbers of micro-batches worth trying: the powers of two below the batch size, and that size.
fn micro_batch_counts(source: &Schedule) -> Vec<usize> {
    let first_axis = source.feeds().first().and_then(|&feed| source.graph.ty(feed).shape.first());
    let batch_size = first_axis.and_then(|dim| dim.size()).unwrap_or(1);
    let most = batch_size.clamp(1, MOST_MICRO_BATCHES);

    let mut counts = Vec::new();
    let mut count = 1;
    while count < most {
        counts.push(count);
        count *= 2;
    }
    counts.push(most);
    counts
}

/// The numbers of chunks of the loss worth trying.
fn loss_chunk_counts(graph: &Graph) -> &'static [usize] {
    let elements = |value: ValueId| element_count(&graph.ty(value).shape).size();
    let largest_input = graph.inputs.iter().filter_map(|&input| elements(input)).max();

    // Chunking pays only for logits that are not small beside the weights.
    let threshold = largest_input.map(|count| count / 64);
    let has_large_logits = graph.nodes().iter().any(|node| {
        node.op == Op::Composite(Composite::CrossEntropy) && elements(node.inputs[0]) > threshold
    });
    if has_large_logits { &[1, 4, 16] } else { &[1] }
}

/// What has been found so far.
struct Search<'a, B: Backend> {
    backend: &'a B,
    build: &'a dyn Fn(&MemoryStrategy) -> Result<B::Plan>,
    state_bytes: usize,
    limit: usize,
    /// The amounts of recomputation, from the least.
    levels: Vec<Recompute>,
    best: Option<Fit<B::Plan>>,
    /// The least memory that any strategy took, for the error message.
    smallest_bytes: usize,
}

/// A plan that stays under the limit.
struct Fit<Plan> {
    plan: Plan,
    cost: f64,
}

/// How one strategy did.
struct Trial {
    fits: bool,
    /// Whether it is faster than the best that fitted before it.
    is_cheaper: bool,
}

impl<B: Backend> Search<'_, B> {
    /// Measures `strategy`, and keeps its plan if it is the best so far.
    fn try_strategy(&mut self, strategy: MemoryStrategy) -> Result<Trial> {
        let plan = (self.build)(&strategy)?;
        let info = self.backend.describe(&plan);
        let bytes = self.state_bytes.saturating_add(info.workspace_bytes);
        let cost = estimated_cost(&info);
        self.smallest_bytes = self.smallest_bytes.min(bytes);

        let fits = bytes <= self.limit;
        let is_cheaper = self.best.as_ref().is_none_or(|best| cost < best.cost);
        if fits && is_cheaper {
            self.best = Some(Fit { plan, cost });
        }
        Ok(Trial { fits, is_cheaper })
    }

    /// Looks for the least recomputation that makes `base` fit, which it does not at level 0.
    fn bisect_recomputation(&mut self, base: MemoryStrategy) -> Result<()> {
        let mut too_little = 0;
        let mut enough = self.levels.len() - 1;
        if enough == 0 || !self.fits_at_level(base, enough)? {
            return Ok(());
        }

        while enough - too_little > 1 {
            let middle = too_little.midpoint(enough);
            if self.fits_at_level(base, middle)? {
                enough = middle;
            } else {
                too_little = middle;
            }
        }
        Ok(())
    }

    fn fits_at_level(&mut self, base: MemoryStrategy, level: usize) -> Result<bool> {
        let strategy = MemoryStrategy { recompute: self.levels[level], ..base };
        Ok(self.try_strategy(strategy)?.fits)
    }
}

/// The time that a plan takes, in floating-point operations.
fn estimated_cost(info: &PlanInfo) -> f64 {
    let mut cost = 0.0;
    for kernel in &info.kernels {
        cost += kernel.flops as f64 + OPERATIONS_PER_BYTE * kernel.bytes as f64;
    }
    cost
}

fn format_bytes(bytes: usize) -> String {
    // Rounded up, so that the figure works as a limit too.
    format!("{bytes} bytes ({} MiB)", bytes.div_ceil(1 << 20))
}
