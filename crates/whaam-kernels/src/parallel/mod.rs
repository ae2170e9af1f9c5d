//! Runs a kernel's tasks on several threads.
//!
//! A kernel cuts its output into numbered tasks and gives them to [`Workers`], which lends each task
//! scratch memory and spreads the tasks over a [`ThreadPool`]. Tasks that cannot be given separate
//! slices write through a [`Disjoint`].

mod disjoint;
mod thread_pool;
mod workers;

pub use disjoint::Disjoint;
pub use thread_pool::ThreadPool;
pub(crate) use workers::{MAX_PARTS, TASK_ELEMENTS};
pub use workers::{SCRATCH_LEN, Workers};
