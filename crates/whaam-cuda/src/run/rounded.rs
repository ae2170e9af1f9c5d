//! Keeps the bf16 copies of weights on the device from run to run.
//!
//! A plan that reads a copy also keeps it up to date. So a copy is filled here only when it is new,
//! or when another plan has changed its weight.

use std::sync::Arc;

use whaam_ir::Result;

use super::loaded::BufferTable;
use super::{LoadedPlan, Workspace};
use crate::Buffer;
use crate::device::{Memory, lock};
use crate::plan::CudaPlan;

/// The bf16 copy of one weight.
pub(crate) struct RoundedCopy {
    memory: Arc<Memory>,
    is_current: bool,
}

impl Workspace {
    /// The memory of each copy that `plan` keeps, which is allocated on its first use.
    pub(super) fn kept_copies(
        &self,
        plan: &CudaPlan,
        state: &[Buffer],
    ) -> Result<Vec<Arc<Memory>>> {
        let mut memories = Vec::new();
        for rounding in &plan.kept_roundings {
            let mut slot = lock(&state[plan.slot_of(rounding.source)].rounded);
            let copy = match &mut *slot {
                Some(copy) => copy,
                None => {
                    let memory = Arc::new(Memory::new(&self.stream, rounding.copy.bytes())?);
                    slot.insert(RoundedCopy { memory, is_current: false })
                }
            };
            memories.push(Arc::clone(&copy.memory));
        }
        Ok(memories)
    }

    /// Fills the copies that `plan` reads and that are out of date, and marks those that it outdates.
    pub(super) fn prepare_copies(
        &self,
        plan: &CudaPlan,
        loaded: &LoadedPlan,
        buffers: &BufferTable,
        state: &[Buffer],
    ) -> Result<()> {
        for (rounding, &function) in plan.kept_roundings.iter().zip(&loaded.rounding_functions) {
            if let Some(copy) = &mut *lock(&state[plan.slot_of(rounding.source)].rounded)
                && !copy.is_current
            {
                self.enqueue_launch(&self.stream, &rounding.launch, function, buffers, None)?;
                copy.is_current = true;
            }
        }
        for &slot in &plan.outdated_slots {
            if let Some(copy) = &mut *lock(&state[slot].rounded) {
                copy.is_current = false;
            }
        }
        Ok(())
    }
}
