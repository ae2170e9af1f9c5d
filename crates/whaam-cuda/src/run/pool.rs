//! Memory for the values that stay on the device between stages.
//!
//! The driver is slow to allocate, and waits for the device before it frees. A loop's body asks for the
//! same sizes in each iteration, so its allocations are used again. That needs no waiting, since all
//! work on them is on one stream.

use std::sync::Arc;

use whaam_ir::Result;

use crate::device::{Memory, Stream};

/// The most allocations that the pool keeps.
const MAX_KEPT: usize = 256;
/// The most memory that the pool keeps, in use or not.
const MAX_KEPT_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Pool {
    /// From the least recently taken to the most. One is free when nothing else refers to it.
    kept: Vec<Arc<Memory>>,
}

impl Pool {
    /// An allocation of exactly `len` bytes that nothing else uses. They are not initialised.
    pub fn take(&mut self, stream: &Arc<Stream>, len: usize) -> Result<Arc<Memory>> {
        let fits =
            |memory: &Arc<Memory>| Arc::strong_count(memory) == 1 && memory.whole().len() == len;
        if let Some(position) = self.kept.iter().rposition(fits) {
            let memory = self.kept.remove(position);
            self.kept.push(Arc::clone(&memory));
            return Ok(memory);
        }

        let memory = Arc::new(Memory::new(stream, len)?);
        if len <= MAX_KEPT_BYTES {
            self.kept.push(Arc::clone(&memory));
            let mut kept_bytes: usize = self.kept.iter().map(|memory| memory.whole().len()).sum();
            while self.kept.len() > MAX_KEPT || kept_bytes > MAX_KEPT_BYTES {
                kept_bytes -= self.kept.remove(0).whole().len();
            }
        }
        Ok(memory)
    }
}
