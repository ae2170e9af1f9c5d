//! The named passes, their switches, and the order in which they run.

mod dead;
mod decompose;
mod frozen;
mod patterns;
mod recompute;
mod sparse;
mod split;
mod tile;

use std::collections::{BTreeSet, HashMap};

use whaam_ir::{Builder, Graph, Op, Phase, Program, Result, Val, ValueId, bail, ensure};

use self::decompose::decompose;
pub use self::frozen::fold_frozen;
use self::patterns::{PATTERNS, Stage};
use crate::{KernelSet, MemoryStrategy, Recompute, fusion};

const DEAD_TOKENS: &str = "dead-tokens";
const DEAD_ROWS: &str = "dead-rows";
/// A pass that the runtime runs.
pub const FOLD_FROZEN: &str = "fold-frozen";
/// A pass that the runtime runs.
pub const PREPACK_WEIGHTS: &str = "prepack-weights";
const SPARSE_UPDATES: &str = "sparse-updates";
const FUSE_EPILOGUES: &str = "fuse-epilogues";
const WINOGRAD: &str = "winograd";
const SKIP_ZERO_ROWS: &str = "skip-zero-rows";
const MERGE_DUPLICATES: &str = "merge-duplicates";
const FUSE_ELEMENTWISE: &str = "fuse-elementwise";
const RECOMPUTE_NORMS: &str = "recompute-norms";
const SPLIT_MATMULS: &str = "split-matmuls";
/// Import does the first, which brings every product into one form.
const MANDATORY: [&str; 3] = ["canonical-matmul", "decompose", "schedule"];

/// Patterns only ever shrink or canonicalise, so real graphs settle in a few rounds. Stopping early
/// costs speed and nothing else.
const MAX_ROUNDS: usize = 16;

/// The optional passes that need sizes or strides, and so happen when a back end binds.
#[derive(Clone, Copy, Debug, Default)]
pub struct BindOptions {
    /// Whether products and convolutions take over the elementwise work and the update after them.
    pub fuse_epilogues: bool,
    /// Whether convolutions may use Winograd's algorithm.
    pub winograd: bool,
    /// Whether the backward pass's products look for rows of zeros and skip them.
    pub skip_zero_rows: bool,
}

/// Which optional passes run. By default all do.
#[derive(Clone, Debug, Default)]
pub struct Passes {
    disabled: BTreeSet<&'static str>,
}

impl Passes {
    /// The names of the optional passes.
    pub fn names() -> impl Iterator<Item = &'static str> {
        PATTERNS.iter().map(|pattern| pattern.name).chain([
            MERGE_DUPLICATES,
            DEAD_TOKENS,
            DEAD_ROWS,
            FOLD_FROZEN,
            PREPACK_WEIGHTS,
            RECOMPUTE_NORMS,
            SPLIT_MATMULS,
            SPARSE_UPDATES,
            FUSE_ELEMENTWISE,
            FUSE_EPILOGUES,
            WINOGRAD,
            SKIP_ZERO_ROWS,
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
        match enabled {
            true => self.disabled.remove(name),
            false => self.disabled.insert(name),
        };
        Ok(())
    }

    /// Whether the optional pass `name` runs.
    pub fn enabled(&self, name: &str) -> bool {
        !self.disabled.contains(name)
    }

    /// Simplifies a model and recognises composites in it, which must precede autodiff.
    pub fn prepare(&self, program: Program) -> Result<Program> {
        program.rewritten(|graph| self.prepare_graph(graph))
    }

    fn prepare_graph(&self, graph: Graph) -> Result<Graph> {
        let graph = graph.with_bodies(|body| self.prepare_graph(body.sliced(&body.outputs)))?;
        let graph = self.run_patterns(graph, Stage::Model)?;
        let graph = self.optional(DEAD_TOKENS, graph, dead::dead_tokens)?;
        self.run_patterns(self.optional(DEAD_ROWS, graph, dead::dead_rows)?, Stage::Model)
    }

    /// The switches that a back end obeys.
    pub(crate) fn bind_options(&self) -> BindOptions {
        BindOptions {
            fuse_epilogues: self.enabled(FUSE_EPILOGUES),
            winograd: self.enabled(WINOGRAD),
            skip_zero_rows: self.enabled(SKIP_ZERO_ROWS),
        }
    }

    fn optional(
        &self,
        name: &str,
        graph: Graph,
        pass: impl FnOnce(Graph) -> Result<Graph>,
    ) -> Result<Graph> {
        if self.enabled(name) { verified(name, pass(graph)?) } else { Ok(graph) }
    }

    /// Makes the graph of one entry ready to be scheduled for a device. Its first `feed_count`
    /// inputs are feeds, and the others state.
    pub fn lower(
        &self,
        graph: &Graph,
        kernels: &dyn KernelSet,
        savings: &MemoryStrategy,
        feed_count: usize,
    ) -> Result<Graph> {
        let mut graph = verified("decompose", decompose(graph, kernels)?)?;
        if *savings != MemoryStrategy::default() {
            graph = self.run_patterns(graph, Stage::Saving)?;
        }
        if let Recompute::Blocks { eighths } = savings.recompute {
            graph =
                verified("recompute", recompute::recompute_blocks(&graph, eighths, feed_count)?)?;
        } else if self.enabled(RECOMPUTE_NORMS) {
            graph = verified(RECOMPUTE_NORMS, recompute::recompute_norms(&graph, feed_count)?)?;
        }
        if savings.micro_batches > 1 || savings.loss_chunks > 1 {
            graph = verified(
                "micro-batches",
                tile::micro_batches(graph, savings.micro_batches, feed_count)?,
            )?;
            graph = verified("chunked-loss", tile::chunk_losses(graph, savings.loss_chunks)?)?;
        }
        graph = self.run_patterns(graph, Stage::Entry)?;
        graph =
            self.optional(SPLIT_MATMULS, graph, |graph| split::split_matmuls(graph, kernels))?;
        graph =
            self.optional(SPARSE_UPDATES, graph, |graph| sparse::sparse_updates(graph, kernels))?;
        self.optional(FUSE_ELEMENTWISE, graph, |graph| fusion::fuse_elementwise(&graph, kernels))
    }

    fn run_patterns(&self, mut graph: Graph, stage: Stage) -> Result<Graph> {
        let active = PATTERNS.iter().filter(|p| p.stages.contains(&stage) && self.enabled(p.name));
        let active: Vec<_> = active.collect();
        for _ in 0..MAX_ROUNDS {
            if self.enabled(MERGE_DUPLICATES) {
                graph = verified(MERGE_DUPLICATES, merge_duplicates(&graph)?)?;
            }
            match patterns::apply(&graph, &active)? {
                Some(rewritten) => graph = verified("patterns", rewritten)?,
                None => break,
            }
        }
        Ok(graph)
    }
}

/// Removes dead nodes, and in debug builds checks the result.
fn verified(pass: &str, graph: Graph) -> Result<Graph> {
    if cfg!(debug_assertions) {
        graph.verify().map_err(|error| error.within(format_args!("after the pass '{pass}'")))?;
    }
    Ok(graph.sliced(&graph.outputs))
}

/// Computes each op on the same inputs once.
fn merge_duplicates(graph: &Graph) -> Result<Graph> {
    let b = Builder::default();
    let mut seen = HashMap::<(Op, Vec<ValueId>, bool), Vec<Val<'_>>>::new();
    let outputs = b.replay(graph, &b.inputs_like(graph), |node, inputs| {
        if !node.regions.is_empty() {
            return Ok(b.copy(node, inputs));
        }
        // What is recomputed on purpose stays apart from the first computation.
        let is_repeat = node.origin.phase == Phase::Recompute;
        let key = (node.op.clone(), inputs.iter().map(|input| input.id).collect(), is_repeat);
        Ok(seen.entry(key).or_insert_with(|| b.copy(node, inputs)).clone())
    })?;
    b.finish(&outputs)
}
