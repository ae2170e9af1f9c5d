//! Runs a kernel's tasks on several threads.

mod disjoint;
mod thread_pool;
mod workers;

pub use disjoint::Disjoint;
pub use thread_pool::ThreadPool;
pub(crate) use workers::{MAX_PARTS, TASK_ELEMENTS};
pub use workers::{SCRATCH_LEN, Workers};
