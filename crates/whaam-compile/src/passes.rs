//! The named passes, their switches, and the order in which they run.

use std::collections::{BTreeSet, HashMap};

use whaam_ir::{Builder, Graph, Op, Phase, Program, Result, Val, ValueId, bail, ensure};

use crate::patterns::{self, PATTERNS, Stage};
use crate::{KernelSet, Recompute, Savings, fuse, recompute, split, tile};

const MERGE_DUPLICATES: &str = "merge-duplicates";
const FUSE_ELEMENTWISE: &str = "fuse-elementwise";
const RECOMPUTE_NORMS: &str = "recompute-norms";
const SPLIT_MATMULS: &str = "split-matmuls";
/// Import does the first, which brings every product into one form.
const MANDATORY: [&str; 3] = ["canonical-matmul", "decompose", "schedule"];

/// Patterns only ever shrink or canonicalise, so real graphs settle in a few rounds. Stopping early
/// costs speed and nothing else.
const MAX_ROUNDS: usize = 16;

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
            RECOMPUTE_NORMS,
            SPLIT_MATMULS,
            FUSE_ELEMENTWISE,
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

    fn enabled(&self, name: &str) -> bool {
        !self.disabled.contains(name)
    }

    /// Simplifies a model and recognises composites in it, which must precede autodiff.
    pub fn prepare(&self, mut program: Program) -> Result<Program> {
        let mut wanted: Vec<&mut ValueId> = Vec::new();
        for entry in &mut program.entries {
            wanted
                .extend(entry.outputs.iter_mut().chain(entry.updates.iter_mut().map(|u| &mut u.1)));
        }
        let outputs: Vec<_> = wanted.iter().map(|value| **value).collect();
        let graph = self.run_patterns(program.graph.sliced(&outputs), Stage::Model)?;
        wanted.into_iter().zip(&graph.outputs).for_each(|(old, &new)| *old = new);
        let renamed: HashMap<_, _> = program.graph.inputs.iter().zip(&graph.inputs).collect();
        let state = program.state.iter_mut().map(|slot| &mut slot.port);
        program.feeds.iter_mut().chain(state).for_each(|port| port.value = *renamed[&port.value]);
        Ok(Program { graph, ..program })
    }

    /// Makes the graph of one entry ready to be scheduled for a device. Its first `feed_count`
    /// inputs are feeds, and the others state.
    pub fn lower(
        &self,
        graph: &Graph,
        kernels: &dyn KernelSet,
        savings: &Savings,
        feed_count: usize,
    ) -> Result<Graph> {
        let mut graph = verified("decompose", decompose(graph, kernels)?)?;
        if *savings != Savings::default() {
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
        if self.enabled(SPLIT_MATMULS) {
            graph = verified(SPLIT_MATMULS, split::split_matmuls(graph)?)?;
        }
        match self.enabled(FUSE_ELEMENTWISE) {
            true => verified(FUSE_ELEMENTWISE, fuse::fuse_elementwise(&graph, kernels)?),
            false => Ok(graph),
        }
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

/// Replaces each composite that has no kernel by what it stands for.
fn decompose(graph: &Graph, kernels: &dyn KernelSet) -> Result<Graph> {
    let b = Builder::default();
    let outputs = b.replay(graph, &b.inputs_like(graph), |node, inputs| match &node.op {
        Op::Composite(op) if !kernels.has_kernel(graph, node) => op.decompose(&b, inputs),
        Op::StopGradient => Ok(inputs.to_vec()),
        _ => Ok(b.copy(node, inputs)),
    })?;
    b.finish(&outputs)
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
