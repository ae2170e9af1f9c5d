//! Describes an op that moves data between the processes (ranks) of a distributed job.
//!
//! `whaam-distributed` builds such ops and carries them out on the host. The description lives in the
//! IR so that a back end can do the same transfer in device memory instead, as CUDA does with NCCL.

use std::sync::Arc;

use crate::DType;

/// What a transfer does to a buffer, in place.
#[derive(Clone, Copy, Debug)]
pub enum Transfer {
    /// All-reduce: the buffer, of f32 or f64, becomes the sum of all ranks' buffers.
    Sum(DType),
    /// Reduce-scatter: the buffer has one equal block for each rank. On rank `r`, the first block
    /// becomes the sum of all ranks' blocks `r`.
    SumBlocks(DType),
    /// All-gather: the buffer has one equal block for each rank, which that rank fills for all.
    GatherBlocks,
    /// The buffer becomes a copy of the given rank's.
    Broadcast(usize),
    /// The buffer goes to the given rank.
    Send(usize),
    /// The buffer is filled by the given rank.
    Receive(usize),
}

/// A transfer from an op's first input to its first output, which a device may do in its own memory.
/// The input of a gather is this rank's block, and so is the output of a sum of blocks.
#[derive(Clone)]
pub struct Collective {
    /// What happens to the data.
    pub transfer: Transfer,
    /// Whether the other ranks take part in this run. If not, the result is zeros.
    pub is_due: Arc<dyn Fn() -> bool + Send + Sync>,
}
