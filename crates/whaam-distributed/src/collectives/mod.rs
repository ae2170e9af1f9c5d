//! Collectives as ops in a graph: sums and gathers of tensors over the ranks.
//!
//! All ranks must run their collectives in the same order, but each rank schedules its own graph.
//! So the ops form a [`Chain`]: each has an extra output, a token, that the next takes as an extra
//! input. No scheduler can then reorder them.

mod blocks;
mod device;
mod embedding;
mod host;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use whaam_ir::{Builder, DType, HostOp, Op, TensorType, TensorView, Transfer, Val};

pub(crate) use embedding::TableGradient;
use host::HostSum;

use crate::share::shard;
use crate::{CollectiveSite, RankContext};

/// Tensors travel together in buckets of about this size. That is large enough to hide a network's
/// latency, and small enough to start early and to stay in cache.
const BUCKET_BYTES: usize = 4 << 20;

/// The number of elements in a weight, or in a tensor of a weight's shape.
fn element_count(ty: &TensorType) -> usize {
    ty.sizes().expect("weights have known sizes").iter().product()
}

/// Splits `tensors` into buckets: runs of one element type, with about [`BUCKET_BYTES`] in each.
pub(crate) fn buckets(tensors: &[TensorType]) -> Vec<Range<usize>> {
    let mut buckets: Vec<Range<usize>> = Vec::new();
    let mut bytes_in_last = 0;
    for (index, ty) in tensors.iter().enumerate() {
        match buckets.last_mut() {
            Some(last) if bytes_in_last < BUCKET_BYTES && tensors[last.start].dtype == ty.dtype => {
                last.end += 1;
            }
            _ => {
                buckets.push(index..index + 1);
                bytes_in_last = 0;
            }
        }
        bytes_in_last += element_count(ty) * ty.dtype.size();
    }
    buckets
}

/// How much of a sum over the ranks each rank gets.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reduction {
    /// All of it.
    AllReduce,
    /// Its own flat [`shard`] of each tensor.
    ReduceScatter,
}

impl Reduction {
    /// What plans call its op.
    fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "AllReduce",
            Self::ReduceScatter => "ReduceScatter",
        }
    }

    fn transfer(self, dtype: DType) -> Transfer {
        match self {
            Self::AllReduce => Transfer::Sum(dtype),
            Self::ReduceScatter => Transfer::SumBlocks(dtype),
        }
    }
}

/// A sum over the ranks that has been started.
pub(crate) enum StartedSum<'b> {
    Host(HostSum),
    /// A device needs no op to wait, so these are already the sums.
    Device(Vec<Val<'b>>),
}

/// Adds collectives to a graph, so that they run in the order in which they were added.
pub(crate) struct Chain<'b> {
    pub b: &'b Builder,
    pub context: Arc<RankContext>,
    /// What the next op must wait for.
    tokens: RefCell<Vec<Val<'b>>>,
}

impl<'b> Chain<'b> {
    pub fn new(b: &'b Builder, context: &Arc<RankContext>) -> Self {
        Self { b, context: Arc::clone(context), tokens: RefCell::default() }
    }

    pub fn is_on_device(&self) -> bool {
        self.context.site == CollectiveSite::Device
    }

    /// Makes later ops wait for `value`. If that is behind a check, all ranks fail at the same point.
    pub fn wait_for(&self, value: Val<'b>) {
        self.tokens.borrow_mut().push(value);
    }

    /// The elements of the flattened `tensor` that are this rank's shard.
    pub fn local_shard(&self, tensor: Val<'_>) -> Range<usize> {
        let job = self.context.job;
        shard(element_count(&tensor.ty()), job.rank(), job.size())
    }

    /// The type of this rank's shard of `tensor`.
    fn shard_type(&self, tensor: Val<'_>) -> TensorType {
        TensorType::known(tensor.dtype(), &[self.local_shard(tensor).len()])
    }

    /// Starts to sum `tensors`, which have one element type, over the ranks.
    pub fn start_sum(&self, tensors: &[Val<'b>], reduction: Reduction) -> StartedSum<'b> {
        if self.is_on_device() {
            StartedSum::Device(self.sum_on_device(tensors, reduction))
        } else {
            StartedSum::Host(self.start_sum_on_host(tensors, reduction))
        }
    }

    /// The results of `sum`, divided by the scalar `divisor`. Sums must be finished in the order in
    /// which they were started.
    pub fn finish_sum(&self, sum: StartedSum<'b>, divisor: Val<'b>) -> Vec<Val<'b>> {
        match sum {
            StartedSum::Host(sum) => self.finish_sum_on_host(sum, divisor),
            StartedSum::Device(sums) => {
                sums.iter().map(|&sum| sum / divisor.cast(sum.dtype())).collect()
            }
        }
    }

    /// The sums of `scalars` over the ranks.
    pub fn sum_scalars(&self, scalars: &[Val<'b>]) -> Vec<Val<'b>> {
        let started = self.start_sum(scalars, Reduction::AllReduce);
        self.finish_sum(started, self.b.scalar(DType::F32, 1.0))
    }

    /// Whole tensors of these `types`, from each rank's `shards` of them.
    pub fn gather_shards(&self, shards: &[Val<'b>], types: &[TensorType]) -> Vec<Val<'b>> {
        let mut tensors = Vec::new();
        for bucket in buckets(types) {
            let shards = &shards[bucket.clone()];
            let types = &types[bucket];
            if self.is_on_device() {
                tensors.extend(self.gather_on_device(shards, types));
            } else {
                tensors.extend(self.gather_on_host(shards, types));
            }
        }
        tensors
    }

    /// An op that fills `outputs` by calling `run`, or with zeros while the program is only planned.
    /// The lists of inputs and outputs that `run` gets end in tokens, which it must ignore.
    fn host_op(
        &self,
        name: &str,
        mut outputs: Vec<TensorType>,
        run: impl Fn(&RankContext, &[TensorView<'_>], &mut [&mut [u8]]) + Send + Sync + 'static,
    ) -> HostOp {
        let token = TensorType::new(DType::F32, []);
        outputs.push(token);
        let context = Arc::clone(&self.context);
        HostOp::direct(name, outputs, move |inputs, outputs| {
            if !context.is_planning() {
                return run(&context, inputs, outputs);
            }
            for output in outputs {
                output.fill(0);
            }
        })
    }

    /// Adds a node of a [`host_op`](Self::host_op) to the end of the chain, and returns its results.
    fn append(&self, op: HostOp, inputs: &[Val<'b>]) -> Vec<Val<'b>> {
        let inputs = [inputs, &self.tokens.take()].concat();
        let mut results = self.b.node(Op::Host(op), &inputs, Vec::new());
        let token = results.pop();
        self.tokens.borrow_mut().extend(token);
        results
    }
}
