//! Works out the most workspace that a run of stages would take, without computing anything.
//!
//! That is possible where the inputs' shapes decide everything, as they do for an RNN or a Scan. The
//! bytes are counted as a run counts them: a segment's workspace, and the values that are held meanwhile.

use whaam_compile::Backend;
use whaam_ir::{Bindings, Op, Result, ValueId};

use super::run::{Device, Run};
use super::{Cut, Stage, StageKind, StagedEntry, StagedGraph};

impl<Plan> StagedEntry<Plan> {
    /// The peak for the inputs that gave `symbols`, unless it takes their values to know.
    pub fn peak_from_shapes<B: Backend<Plan = Plan>>(
        &self,
        device: Device<'_, B>,
        symbols: Bindings,
    ) -> Result<Option<usize>> {
        Run::new(self, device, symbols, None).peak_of_graph(&self.graph)
    }
}

impl<B: Backend> Run<'_, B> {
    /// The peak of the entry or of a region, beyond what is held outside it.
    fn peak_of_graph(&self, staged: &StagedGraph) -> Result<Option<usize>> {
        let mut peak = 0;
        let mut held_bytes = 0_usize;
        let mut counted_bytes = vec![0; staged.graph.value_count()];

        for stage in &staged.stages {
            let workspace = match &stage.kind {
                StageKind::Segment(segment) => {
                    let cached = self.plan_of(stage, segment)?;
                    Some(self.device.backend.describe(&cached.plan).workspace_bytes)
                }
                StageKind::Cut(cut) => self.peak_of_cut(staged, stage, cut)?,
            };
            let Some(workspace) = workspace else { return Ok(None) };
            peak = peak.max(workspace.saturating_add(held_bytes));

            for &output in &stage.outputs {
                counted_bytes[output.index()] = self.size_of(staged, stage, output)?;
                held_bytes = held_bytes.saturating_add(counted_bytes[output.index()]);
            }
            for &value in &stage.last_uses {
                held_bytes = held_bytes.saturating_sub(counted_bytes[value.index()]);
            }
        }
        Ok(Some(peak))
    }

    /// Of all cuts, only a loop with a count needs no values. It peaks in its last iteration, when
    /// its stacks have all other layers.
    fn peak_of_cut(&self, staged: &StagedGraph, stage: &Stage, cut: &Cut) -> Result<Option<usize>> {
        let node = &staged.graph.nodes()[cut.node];
        let Op::Loop { count, carried } = node.op else { return Ok(None) };
        let count = usize::try_from(self.bindings_for(stage).eval(count)?.bound()?).unwrap_or(0);
        if count == 0 {
            return Ok(Some(0));
        }

        let Some(mut peak) = self.peak_of_graph(&cut.regions[0])? else { return Ok(None) };
        for &stack in &node.outputs[carried..] {
            peak = peak.saturating_add(self.size_of(staged, stage, stack)? / count * (count - 1));
        }
        Ok(Some(peak))
    }

    /// The bytes of one of the values that `stage` makes.
    fn size_of(&self, staged: &StagedGraph, stage: &Stage, value: ValueId) -> Result<usize> {
        let ty = staged.graph.ty(value);
        let mut bindings = self.bindings_for(stage);
        let shape = ty.shape.iter().map(|&dim| bindings.eval(dim)).collect::<Result<Vec<_>>>()?;
        let sizes = ty.with_shape(shape).sizes()?;
        Ok(sizes.into_iter().fold(ty.dtype.size(), usize::saturating_mul))
    }
}
