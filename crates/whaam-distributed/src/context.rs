//! The state that one rank's program shares with the code that runs it.
//!
//! Collectives are host ops: closures inside a compiled graph. They need things that are not
//! tensors, such as the job, the transfers under way, and which share of the batch the current call
//! has. Each such closure holds the rank's [`RankContext`], and finds them there.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use whaam_ir::{Builder, DType, HostOp, Tensor, TensorType, Val};

use crate::share::{LossScaling, Share};
use crate::transport::wait_for_all;
use crate::{Job, Pending};

/// Where sums and gathers of tensors are carried out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CollectiveSite {
    /// In host memory, by the transport.
    Host,
    /// In device memory, by the devices among themselves, as with NCCL.
    Device,
}

/// Why the program is being called.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// For its results.
    Run,
    /// To describe its plan. That may run some of it, but nothing may be sent.
    Plan,
}

struct Call {
    share: Share,
    purpose: Purpose,
}

/// The job, and what the ops of one rank's program keep between them.
pub struct RankContext {
    /// The group of processes, or *ranks*, that work together, and this one's place in it.
    pub job: Job,
    pub(crate) site: CollectiveSite,
    call: Mutex<Call>,
    /// The sums that have been started and not waited for, oldest first.
    pending_sums: Mutex<VecDeque<Pending>>,
    /// Buffers to use again, since a new one costs a page fault for each of its pages.
    spare_buffers: Mutex<Vec<Vec<u8>>>,
}

/// No invariant spans a lock here, so one that a panic has poisoned is still good.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl RankContext {
    /// A context with nothing under way.
    pub fn new(job: Job, site: CollectiveSite) -> Arc<Self> {
        Arc::new(Self {
            job,
            site,
            // A placeholder, until `begin_call` gives the real share.
            call: Mutex::new(Call { share: Share::whole(1), purpose: Purpose::Run }),
            pending_sums: Mutex::default(),
            spare_buffers: Mutex::default(),
        })
    }

    /// Tells the program's ops about the call that follows.
    pub(crate) fn begin_call(&self, share: &Share, purpose: Purpose) {
        *lock(&self.call) = Call { share: share.clone(), purpose };
    }

    pub(crate) fn share(&self) -> Share {
        lock(&self.call).share.clone()
    }

    pub(crate) fn is_planning(&self) -> bool {
        lock(&self.call).purpose == Purpose::Plan
    }

    pub(crate) fn push_pending_sum(&self, sum: Pending) {
        lock(&self.pending_sums).push_back(sum);
    }

    /// Waits for the oldest pending sum, and returns its buffer.
    pub(crate) fn wait_for_oldest_sum(&self) -> Vec<u8> {
        let wait = lock(&self.pending_sums).pop_front().expect("the sum has started");
        wait()
    }

    /// Waits for the sums of a step that all ranks have given up at the same point, so that the next
    /// step does not take them for its own.
    pub(crate) fn discard_pending_sums(&self) {
        wait_for_all(lock(&self.pending_sums).drain(..));
    }

    /// A buffer of `len` bytes with any contents.
    pub(crate) fn take_buffer(&self, len: usize) -> Vec<u8> {
        let mut spares = lock(&self.spare_buffers);
        // With any other choice than the best fit, all would grow to the size of the largest tensor.
        let best = (0..spares.len()).min_by_key(|&index| spares[index].capacity().abs_diff(len));
        let mut buffer = best.map(|index| spares.swap_remove(index)).unwrap_or_default();
        buffer.reserve_exact(len.saturating_sub(buffer.len()));
        buffer.resize(len, 0);
        buffer
    }

    pub(crate) fn return_buffer(&self, buffer: Vec<u8>) {
        lock(&self.spare_buffers).push(buffer);
    }

    /// Adds a scalar that is computed at run time, by `read` from the current call's share of the
    /// batch. So the share can change without compiling again.
    pub(crate) fn share_scalar<'b>(
        self: &Arc<Self>,
        b: &'b Builder,
        dtype: DType,
        read: impl Fn(&Share) -> f64 + Send + Sync + 'static,
    ) -> Val<'b> {
        let context = Arc::clone(self);
        let run = move |_: &[Tensor]| {
            let value = read(&lock(&context.call).share);
            Tensor::from_floats(dtype, &[], [value])
        };
        HostOp::new("Share", TensorType::new(dtype, []), run).apply(b, &[])
    }

    /// A loss's `[sum, count]` on the current share, scaled so that those of all shares add up.
    pub(crate) fn scaled_loss<'b>(
        self: &Arc<Self>,
        [sum, count]: [Val<'b>; 2],
        scaling: LossScaling,
    ) -> [Val<'b>; 2] {
        let b = sum.builder;
        [
            sum * self.share_scalar(b, sum.dtype(), move |share| scaling.sum_factor(share)),
            count * self.share_scalar(b, count.dtype(), move |share| scaling.count_factor(share)),
        ]
    }
}
