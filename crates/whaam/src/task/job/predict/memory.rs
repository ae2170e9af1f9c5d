//! Finds a memory limit that serves all batches of a data set, and not only the one that was refused.

use std::ops::Range;

use whaam_runtime::MemoryNeed;

use super::{Batching, Predictions};
use crate::Result;
use crate::tensor::as_feed;

impl Predictions {
    /// Raises `need` for the whole batch with the longest sequences, and for the last, smaller one.
    pub(super) fn raise_need(&self, batching: Batching, need: &mut MemoryNeed) -> Result<()> {
        let count = self.examples.len();
        let in_whole_batches = count - count % batching.size;
        let longest = (0..in_whole_batches).max_by_key(|&row| self.examples.sequence_length(row));
        if let Some(row) = longest {
            let first = row - row % batching.size;
            self.raise_need_for_rows(first..first + batching.size, batching, need)?;
        }
        if in_whole_batches < count {
            self.raise_need_for_rows(in_whole_batches..count, batching, need)?;
        }
        Ok(())
    }

    fn raise_need_for_rows(
        &self,
        rows: Range<usize>,
        batching: Batching,
        need: &mut MemoryNeed,
    ) -> Result<()> {
        let inputs = self.examples.batch(&Vec::from_iter(rows), batching.padding)?;
        self.session.raise_need(&as_feed(&self.defaults.complete(inputs)?), need)
    }
}
