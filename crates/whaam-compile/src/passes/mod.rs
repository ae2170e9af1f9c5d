//! The passes: their names, the switches that turn them off, and the order in which they run.
//!
//! A pass reads a graph and builds a new one. There are two sequences. [`Passes::prepare`] runs on
//! the model before autodiff, and knows no device. [`Passes::lower`] runs on each entry of the
//! finished program, for one device.
//!
//! A few names are switches for work that is done elsewhere: by the runtime when it loads a
//! program, or by a back end when it binds ([`BindOptions`]).

mod dead;
mod decompose;
mod duplicates;
mod frozen;
mod kv_cache;
mod loss;
mod narrow;
mod new_values;
mod patterns;
mod pooled_sums;
mod precision;
mod prefix;
mod recompute;
mod rounding;
mod sparse;
mod split;
mod tile;

use std::collections::BTreeSet;

use whaam_ir::{Graph, Program, Result, bail, ensure};

use self::decompose::decompose;
pub use self::frozen::fold_frozen;
pub use self::kv_cache::{CachingDecoder, DecoderInputs, KvCache, TableSizes};
use self::patterns::{Before, PATTERNS};
pub use self::precision::SMALLEST_ROUNDED_SIZE;
pub use self::prefix::{FrozenPrefix, per_example_values, split_frozen_prefix};
pub use self::rounding::round_activations;
use crate::{KernelSet, MemoryStrategy, Recompute, fusion};

const MERGE_DUPLICATES: &str = "merge-duplicates";
const DEAD_TOKENS: &str = "dead-tokens";
const DEAD_ROWS: &str = "dead-rows";
/// The switch of [`fold_frozen`], which the runtime calls.
pub const FOLD_FROZEN: &str = "fold-frozen";
/// The switch of [`split_frozen_prefix`], which a trainer calls.
pub const FROZEN_PREFIX: &str = "frozen-prefix";
pub(crate) const PREPACK_WEIGHTS: &str = "prepack-weights";
/// The switch by which a trainer with LoRA runs a batch of texts in parts of like length.
pub const SPLIT_BATCHES: &str = "split-batches";
const RECOMPUTE_NORMS: &str = "recompute-norms";
const SPLIT_MATMULS: &str = "split-matmuls";
const FUSE_LOSS: &str = "fuse-loss";
const POOLED_SUMS: &str = "pooled-sums";
const NARROW_WEIGHTS: &str = "narrow-weights";
/// The switch of [`round_activations`], which the runtime calls. It is off by default.
pub const ROUND_ACTIVATIONS: &str = "round-activations";
/// The switch of a pass that is off by default.
pub const BF16_STORAGE: &str = "bf16-storage";
const SPARSE_UPDATES: &str = "sparse-updates";
const FUSE_ELEMENTWISE: &str = "fuse-elementwise";
const MERGE_GROUPS: &str = "merge-groups";
const FUSE_EPILOGUES: &str = "fuse-epilogues";
const WINOGRAD: &str = "winograd";
const SKIP_ZERO_ROWS: &str = "skip-zero-rows";
const TENSOR_CORE_ATTENTION: &str = "tensor-core-attention";
const CUDNN: &str = "cudnn";
const WIDE_LOADS: &str = "wide-loads";
const KEEP_ROUNDED_WEIGHTS: &str = "keep-rounded-weights";
const MERGE_LAUNCHES: &str = "merge-launches";

/// The passes that cannot be switched off. The importer does the first, which brings every matmul
/// into one form.
const MANDATORY: [&str; 3] = ["canonical-matmul", "decompose", "schedule"];

/// Patterns only ever shrink or canonicalise, so real graphs settle in a few rounds. Stopping early
/// costs speed and nothing else.
const MAX_ROUNDS: usize = 16;

/// The optional passes that need sizes or strides, and so happen when a back end binds.
#[derive(Clone, Copy, Debug, Default)]
pub struct BindOptions {
    /// Whether matmuls and convolutions take over the elementwise work and the update after them.
    pub fuse_epilogues: bool,
    /// Whether convolutions may use Winograd's algorithm.
    pub winograd: bool,
    /// Whether the backward pass's matmuls look for rows of zeros and skip them.
    pub skip_zero_rows: bool,
    /// Whether gradients that pass between the kernels of one node may be stored in bf16.
    pub stores_bf16: bool,
    /// Whether a GPU that computes in bf16 runs attention on its tensor cores.
    pub tensor_core_attention: bool,
    /// Whether a GPU's convolutions go to cuDNN, if that is installed.
    pub cudnn: bool,
    /// Whether a GPU's threads move several neighbouring elements with one instruction.
    pub wide_loads: bool,
    /// Whether a GPU keeps the bf16 copies of weights from run to run.
    pub keep_rounded_weights: bool,
    /// Whether a GPU's small kernels may wait, and then share a launch.
    pub merge_launches: bool,
}

/// Which optional passes run. By default all do but the two that round values.
#[derive(Clone, Debug)]
pub struct Passes {
    disabled: BTreeSet<&'static str>,
}

impl Default for Passes {
    fn default() -> Self {
        Self { disabled: BTreeSet::from([BF16_STORAGE, ROUND_ACTIVATIONS]) }
    }
}

/// The switches.
impl Passes {
    /// The names of the optional passes.
    pub fn names() -> impl Iterator<Item = &'static str> {
        PATTERNS.iter().map(|pattern| pattern.name).chain([
            MERGE_DUPLICATES,
            DEAD_TOKENS,
            DEAD_ROWS,
            FOLD_FROZEN,
            ROUND_ACTIVATIONS,
            FROZEN_PREFIX,
            PREPACK_WEIGHTS,
            SPLIT_BATCHES,
            RECOMPUTE_NORMS,
            SPLIT_MATMULS,
            FUSE_LOSS,
            POOLED_SUMS,
            NARROW_WEIGHTS,
            SPARSE_UPDATES,
            BF16_STORAGE,
            FUSE_ELEMENTWISE,
            MERGE_GROUPS,
            FUSE_EPILOGUES,
            WINOGRAD,
            SKIP_ZERO_ROWS,
            TENSOR_CORE_ATTENTION,
            CUDNN,
            WIDE_LOADS,
            KEEP_ROUNDED_WEIGHTS,
            MERGE_LAUNCHES,
        ])
    }

    /// Only the mandatory passes.
    pub fn none() -> Self {
        Self { disabled: Self::names().collect() }
    }

    /// Switches one pass on or off.
    pub fn set(&mut self, name: &str, enabled: bool) -> Result<()> {
        if MANDATORY.contains(&name) {
            ensure!(enabled, Options, "the pass '{name}' is mandatory and cannot be switched off");
            return Ok(());
        }
        let Some(name) = Self::names().find(|known| *known == name) else {
            let names = Self::names().collect::<Vec<_>>().join(", ");
            bail!(Options, "there is no pass '{name}'; the optional passes are {names}");
        };

        if enabled {
            self.disabled.remove(name);
        } else {
            self.disabled.insert(name);
        }
        Ok(())
    }

    /// Whether the optional pass `name` runs.
    pub fn enabled(&self, name: &str) -> bool {
        !self.disabled.contains(name)
    }

    /// The switches that a back end obeys.
    pub(crate) fn bind_options(&self) -> BindOptions {
        BindOptions {
            fuse_epilogues: self.enabled(FUSE_EPILOGUES),
            winograd: self.enabled(WINOGRAD),
            stores_bf16: self.enabled(BF16_STORAGE),
            skip_zero_rows: self.enabled(SKIP_ZERO_ROWS),
            tensor_core_attention: self.enabled(TENSOR_CORE_ATTENTION),
            cudnn: self.enabled(CUDNN),
            wide_loads: self.enabled(WIDE_LOADS),
            keep_rounded_weights: self.enabled(KEEP_ROUNDED_WEIGHTS),
            merge_launches: self.enabled(MERGE_LAUNCHES),
        }
    }
}

/// The sequences.
impl Passes {
    /// Simplifies a model and recognises composites in it.
    ///
    /// This must precede autodiff. A recognised composite gets its own gradient rule, and what is
    /// removed here needs no gradient at all.
    pub fn prepare(&self, program: Program) -> Result<Program> {
        program.rewritten(|graph| self.prepare_graph(graph))
    }

    fn prepare_graph(&self, graph: Graph) -> Result<Graph> {
        let mut graph = graph.with_bodies(|body| self.prepare_graph(body.sliced(&body.outputs)))?;
        // The next two passes need to see attention and norms as single nodes.
        graph = self.run_patterns(graph, Before::Autodiff)?;
        if self.enabled(DEAD_TOKENS) {
            graph = finish_pass(DEAD_TOKENS, dead::dead_tokens(graph)?)?;
        }
        if self.enabled(DEAD_ROWS) {
            graph = finish_pass(DEAD_ROWS, dead::dead_rows(graph)?)?;
        }
        self.run_patterns(graph, Before::Autodiff)
    }

    /// Makes the graph of one entry ready to be scheduled for a device. Its first `feed_count`
    /// inputs are feeds, and the others state.
    pub fn lower(
        &self,
        graph: &Graph,
        kernels: &dyn KernelSet,
        strategy: &MemoryStrategy,
        feed_count: usize,
    ) -> Result<Graph> {
        let mut graph = finish_pass("decompose", decompose(graph, kernels)?)?;
        graph = self.save_memory(graph, kernels, strategy, feed_count)?;
        graph = self.run_patterns(graph, Before::Fusion)?;

        if self.enabled(SPLIT_MATMULS) {
            graph = finish_pass(SPLIT_MATMULS, split::split_matmuls(graph, kernels)?)?;
        }
        // The parts of a batch or of a loss add to one gradient, which the fused op cannot.
        let is_whole = strategy.micro_batches == 1 && strategy.loss_chunks == 1;
        if self.enabled(FUSE_LOSS) && is_whole {
            graph = finish_pass(FUSE_LOSS, loss::fuse_loss(graph, kernels)?)?;
        }
        // The CPU's kernel for a pool's gradient sums what it writes, at no cost.
        if self.enabled(POOLED_SUMS) && kernels.generates_kernels() {
            graph = finish_pass(POOLED_SUMS, pooled_sums::sum_before_pools(&graph)?)?;
        }
        if self.enabled(NARROW_WEIGHTS) {
            graph = finish_pass(NARROW_WEIGHTS, narrow::narrow_weights(graph, kernels)?)?;
        }
        if self.enabled(SPARSE_UPDATES) {
            graph = finish_pass(SPARSE_UPDATES, sparse::sparse_updates(graph, kernels)?)?;
        }
        if self.enabled(BF16_STORAGE) {
            let rounding = precision::store_in_bf16(&graph, kernels, feed_count)?;
            graph = finish_pass(BF16_STORAGE, rounding)?;
        }
        // Fusion comes last, because no other pass can see into a group.
        if self.enabled(FUSE_ELEMENTWISE) {
            graph = finish_pass(FUSE_ELEMENTWISE, fusion::fuse_elementwise(&graph, kernels)?)?;
        }
        if self.enabled(MERGE_GROUPS) && kernels.generates_kernels() {
            graph = finish_pass(MERGE_GROUPS, fusion::merge_groups(graph, kernels)?)?;
        }
        Ok(graph)
    }

    /// Runs the passes that trade time for memory.
    fn save_memory(
        &self,
        mut graph: Graph,
        kernels: &dyn KernelSet,
        strategy: &MemoryStrategy,
        feed_count: usize,
    ) -> Result<Graph> {
        if *strategy != MemoryStrategy::default() {
            graph = self.run_patterns(graph, Before::SavingMemory)?;
        }

        if let Recompute::Blocks { eighths } = strategy.recompute {
            let recomputing = recompute::recompute_blocks(&graph, eighths, feed_count)?;
            graph = finish_pass("recompute", recomputing)?;
        } else if self.enabled(RECOMPUTE_NORMS) && kernels.recomputes_norms() {
            graph = finish_pass(RECOMPUTE_NORMS, recompute::recompute_norms(&graph, feed_count)?)?;
        }

        if strategy.micro_batches > 1 || strategy.loss_chunks > 1 {
            let in_parts = tile::micro_batches(graph, strategy.micro_batches, feed_count)?;
            graph = finish_pass("micro-batches", in_parts)?;
            graph = finish_pass("chunked-loss", tile::chunk_losses(graph, strategy.loss_chunks)?)?;
        }
        Ok(graph)
    }

    /// Applies the patterns for this point of the sequence until none matches.
    fn run_patterns(&self, mut graph: Graph, when: Before) -> Result<Graph> {
        let active: Vec<_> = PATTERNS
            .iter()
            .filter(|pattern| pattern.when.contains(&when) && self.enabled(pattern.name))
            .collect();

        for _ in 0..MAX_ROUNDS {
            // Patterns compare values by identity, so equal computations must first become one.
            if self.enabled(MERGE_DUPLICATES) {
                graph = finish_pass(MERGE_DUPLICATES, duplicates::merge_duplicates(&graph)?)?;
            }
            let Some(rewritten) = patterns::apply_once(&graph, &active)? else { break };
            graph = finish_pass("patterns", rewritten)?;
        }
        Ok(graph)
    }
}

/// Removes the nodes that a pass left dead, so that no pass has to. Debug builds also verify the
/// graph, and name the pass if that fails.
fn finish_pass(name: &str, graph: Graph) -> Result<Graph> {
    if cfg!(debug_assertions) {
        graph.verify().map_err(|error| error.within(format_args!("after the pass '{name}'")))?;
    }
    Ok(graph.sliced(&graph.outputs))
}
