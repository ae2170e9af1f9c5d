//! What a rank's program and the code that runs it share.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use whaam_distributed::{Job, Pending};
use whaam_ir::{Builder, DType, HostOp, Op, Tensor, TensorType, Val};

use crate::LossKind;
use crate::step::Judged;

/// The part of `count` elements that `rank` of `ranks` updates. The last parts may be short or empty.
pub fn shard(count: usize, rank: usize, ranks: usize) -> Range<usize> {
    let edge = |rank: usize| (count.div_ceil(ranks) * rank).min(count);
    edge(rank)..edge(rank + 1)
}

/// The examples of a batch that one call gets.
#[derive(Clone, Debug)]
pub struct Share {
    /// Their positions. If there are none, the call gets the first one and gives it no weight.
    pub rows: Range<usize>,
    /// The number in the whole batch.
    pub of: usize,
}

impl Share {
    /// Part `index` of `parts` nearly equal ones.
    pub fn new(of: usize, index: usize, parts: usize) -> Self {
        Self { rows: of * index / parts..of * (index + 1) / parts, of }
    }

    /// How much of the batch it is.
    pub fn fraction(&self) -> f64 {
        self.rows.len() as f64 / self.of as f64
    }

    /// What the sum and the count of a loss on this share count for. A custom loss has a count of 1
    /// for the whole batch, and one that is a scalar is taken to be a mean over the examples.
    pub fn weights(&self, [is_mean, is_custom]: [bool; 2]) -> [f64; 2] {
        [is_mean, is_custom]
            .map(|is| if is { self.fraction() } else { f64::from(!self.rows.is_empty()) })
    }
}

#[derive(Default)]
pub(super) struct Traffic {
    /// Sums that have started, oldest first.
    pub pending: VecDeque<Pending>,
    /// Buffers to use again, whose pages are already mapped.
    pub spare: Vec<Vec<u8>>,
}

/// The job, and what the ops of one rank's program keep between them.
pub struct Link {
    /// The ranks.
    pub job: Job,
    /// Whether the ranks' devices carry out collectives among themselves.
    pub(super) is_on_device: bool,
    /// The current share, and whether the call only plans, so that nothing may be sent.
    call: Mutex<(Share, bool)>,
    traffic: Mutex<Traffic>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Link {
    /// A link with nothing under way.
    pub fn new(job: Job, is_on_device: bool) -> Arc<Self> {
        Arc::new(Self {
            job,
            is_on_device,
            call: Mutex::new((Share::new(1, 0, 1), false)),
            traffic: Mutex::default(),
        })
    }

    /// Tells the program about the next call.
    pub fn announce(&self, share: Share, only_plans: bool) {
        *lock(&self.call) = (share, only_plans);
    }

    /// Ends the sums of a step that all ranks have given up at the same point.
    pub fn drain(&self) {
        self.traffic().pending.drain(..).for_each(|pending| drop(pending()));
    }

    pub(super) fn only_plans(&self) -> bool {
        lock(&self.call).1
    }

    pub(super) fn traffic(&self) -> MutexGuard<'_, Traffic> {
        lock(&self.traffic)
    }

    /// The spare buffer that fits best, so that few grow to the size of the largest tensor.
    pub(super) fn buffer(&self, len: usize) -> Vec<u8> {
        let spare = &mut self.traffic().spare;
        let best = (0..spare.len()).min_by_key(|&at| spare[at].capacity().abs_diff(len));
        let mut buffer = best.map(|at| spare.swap_remove(at)).unwrap_or_default();
        buffer.reserve_exact(len.saturating_sub(buffer.len()));
        buffer.resize(len, 0);
        buffer
    }

    /// A scalar that `read` takes from the current share.
    pub(super) fn value<'b>(
        self: &Arc<Self>,
        b: &'b Builder,
        dtype: DType,
        read: impl Fn(&Share) -> f64 + Send + Sync + 'static,
    ) -> Val<'b> {
        let link = Arc::clone(self);
        let run = move |_: &[Tensor]| Tensor::from_floats(dtype, &[], [read(&lock(&link.call).0)]);
        b.op(Op::Host(HostOp::new("Share", TensorType::new(dtype, []), run)), &[])
    }

    /// The sum and the count of a loss, each times its [weight](Share::weights).
    pub(super) fn weighted<'b>(
        self: &Arc<Self>,
        totals: [Val<'b>; 2],
        nature: [bool; 2],
    ) -> [Val<'b>; 2] {
        std::array::from_fn(|at| {
            let total = totals[at];
            total * self.value(total.builder, total.dtype(), move |share| share.weights(nature)[at])
        })
    }
}

impl Judged {
    /// What [`Share::weights`] takes.
    pub(super) fn nature(&self, kind: &LossKind) -> [bool; 2] {
        let is_custom = *kind == LossKind::Sum;
        [is_custom && self.judges_scalar, is_custom]
    }
}
