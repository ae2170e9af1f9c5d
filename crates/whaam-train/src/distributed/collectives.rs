//! Collective ops. Each takes a token from the one before, so that all ranks run them in one order.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use whaam_ir::{Builder, DType, HostOp, Op, TensorType, TensorView, Transfer, Val};

use super::{Link, shard};

/// Large enough to hide a network's latency, and small enough to start early and stay in cache.
const BUCKET_BYTES: usize = 4 << 20;

pub(super) fn element_count(ty: &TensorType) -> usize {
    ty.sizes().expect("weights have known sizes").iter().product()
}

/// Splits `tensors` into runs of one type and about one size.
pub(super) fn buckets(tensors: &[TensorType]) -> Vec<Range<usize>> {
    let (mut buckets, mut bytes) = (Vec::<Range<usize>>::new(), 0);
    for (at, ty) in tensors.iter().enumerate() {
        match buckets.last_mut() {
            Some(open) if bytes < BUCKET_BYTES && tensors[open.start].dtype == ty.dtype => {
                open.end += 1
            }
            _ => {
                buckets.push(at..at + 1);
                bytes = 0;
            }
        }
        bytes += element_count(ty) * ty.dtype.size();
    }
    buckets
}

/// Tensors in one buffer of equal blocks, each with one shard of every tensor.
#[derive(Clone)]
struct Blocks {
    counts: Vec<usize>,
    dtype: DType,
    parts: usize,
}

impl Blocks {
    fn new(tensors: &[TensorType], parts: usize) -> Self {
        Self { counts: tensors.iter().map(element_count).collect(), dtype: tensors[0].dtype, parts }
    }

    fn block_bytes(&self) -> usize {
        self.counts.iter().map(|count| count.div_ceil(self.parts) * self.dtype.size()).sum()
    }

    /// For each tensor, the bytes of its shard `part`, and where those are in block `block`.
    fn pieces(&self, part: usize, block: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
        let size = self.dtype.size();
        self.counts.iter().scan(block * self.block_bytes(), move |next, &count| {
            let (own, start) = (shard(count, part, self.parts), *next);
            *next += count.div_ceil(self.parts) * size;
            Some([own.start * size..own.end * size, start..start + own.len() * size])
        })
    }
}

/// Divides on the way out of a buffer, which saves a pass over the gradients.
fn divide(quotients: &mut [u8], sums: &[u8], divisor: &TensorView<'_>) {
    fn each<const N: usize>(to: &mut [u8], from: &[u8], map: impl Fn([u8; N]) -> [u8; N]) {
        to.as_chunks_mut()
            .0
            .iter_mut()
            .zip(from.as_chunks().0)
            .for_each(|(to, from)| *to = map(*from));
    }
    let factor = divisor.floats()[0].recip();
    match divisor.dtype() {
        DType::F64 => each(quotients, sums, |sum| (f64::from_ne_bytes(sum) * factor).to_ne_bytes()),
        _ => each(quotients, sums, |sum| (f32::from_ne_bytes(sum) * factor as f32).to_ne_bytes()),
    }
}

/// The part of a piece of a block that is in `window`: where it is in its tensor, and in the window.
fn within([tensor, block]: [Range<usize>; 2], window: &Range<usize>) -> Option<[Range<usize>; 2]> {
    let (start, end) = (block.start.max(window.start), block.end.min(window.end));
    let moved = |from: usize, to: usize| start - from + to..end - from + to;
    (start < end).then(|| [moved(block.start, tensor.start), moved(window.start, 0)])
}

type FinishSum<'b> = Box<dyn FnOnce(&Chain<'b>, Val<'b>) -> Vec<Val<'b>> + 'b>;

/// The collectives of one program.
pub(crate) struct Chain<'b> {
    pub(super) b: &'b Builder,
    pub(super) link: Arc<Link>,
    /// What the next op waits for.
    before: RefCell<Vec<Val<'b>>>,
}

impl<'b> Chain<'b> {
    pub(super) fn new(b: &'b Builder, link: &Arc<Link>) -> Self {
        Self { b, link: Arc::clone(link), before: RefCell::default() }
    }

    /// Makes later ops wait for a check, so that all ranks fail at the same point.
    pub(super) fn after(&self, checked: Val<'b>) {
        self.before.borrow_mut().push(checked);
    }

    pub(super) fn own_shard(&self, weight: Val<'_>) -> Range<usize> {
        shard(element_count(&weight.ty()), self.link.job.rank(), self.link.job.size())
    }

    /// An op whose slices of inputs and outputs go on with tokens, which `run` ignores.
    pub(super) fn host_op(
        &self,
        name: &str,
        mut outputs: Vec<TensorType>,
        run: impl Fn(&Link, &[TensorView<'_>], &mut [&mut [u8]]) + Send + Sync + 'static,
    ) -> HostOp {
        outputs.push(TensorType::new(DType::F32, []));
        let link = Arc::clone(&self.link);
        HostOp::direct(name, outputs, move |inputs, outputs| match link.only_plans() {
            true => outputs.iter_mut().for_each(|output| output.fill(0)),
            false => run(&link, inputs, outputs),
        })
    }

    /// Adds a [`host_op`](Self::host_op) after all earlier ones.
    pub(super) fn apply(&self, op: HostOp, inputs: &[Val<'b>]) -> Vec<Val<'b>> {
        let mut results =
            self.b.node(Op::Host(op), &[inputs, &self.before.take()].concat(), Vec::new());
        self.before.borrow_mut().extend(results.pop());
        results
    }

    pub(super) fn op(
        &self,
        name: &str,
        inputs: &[Val<'b>],
        outputs: Vec<TensorType>,
        run: impl Fn(&Link, &[TensorView<'_>], &mut [&mut [u8]]) + Send + Sync + 'static,
    ) -> Vec<Val<'b>> {
        self.apply(self.host_op(name, outputs, run), inputs)
    }

    /// Starts to sum `tensors` over the ranks. The function that it returns adds the op that waits
    /// for the sums, or if `is_sharded` for this rank's shards of them, and divides them by a
    /// scalar. The oldest must be first.
    pub(super) fn start_sum(&self, tensors: &[Val<'b>], is_sharded: bool) -> FinishSum<'b> {
        if self.link.is_on_device {
            let sums = self.sums_on_device(tensors, is_sharded);
            return Box::new(move |_, divisor| {
                sums.iter().map(|&sum| sum / divisor.cast(sum.dtype())).collect()
            });
        }
        let (job, mut types) = (self.link.job, Vec::from_iter(tensors.iter().map(|own| own.ty())));
        let blocks = Blocks::new(&types, if is_sharded { job.size() } else { 1 });
        let (name, transfer, part) = match is_sharded {
            true => ("ReduceScatter", Transfer::SumBlocks(blocks.dtype), job.rank()),
            false => ("AllReduce", Transfer::Sum(blocks.dtype), 0),
        };
        for (ty, &tensor) in types.iter_mut().zip(tensors).filter(|_| is_sharded) {
            *ty = TensorType::known(ty.dtype, &[self.own_shard(tensor).len()]);
        }
        let packed = blocks.clone();
        self.op(name, tensors, Vec::new(), move |link, inputs, _| {
            let mut buffer = link.buffer(packed.block_bytes() * packed.parts);
            for part in 0..packed.parts {
                for ([from, to], input) in packed.pieces(part, part).zip(inputs) {
                    buffer[to].copy_from_slice(&input.bytes()[from]);
                }
            }
            link.traffic().pending.push_back(link.job.start(transfer, buffer));
        });
        Box::new(move |chain, divisor| {
            chain.op("Wait", &[divisor.cast(blocks.dtype)], types, move |link, inputs, outputs| {
                let buffer = link.traffic().pending.pop_front().expect("the sum has started")();
                for ([_, from], output) in blocks.pieces(part, 0).zip(outputs) {
                    divide(output, &buffer[from], &inputs[0]);
                }
                link.traffic().spare.push(buffer);
            })
        })
    }

    /// The sums of scalars over the ranks.
    pub(super) fn sum_scalars<const N: usize>(&self, own: [Val<'b>; N]) -> [Val<'b>; N] {
        let sums = self.start_sum(&own, false)(self, self.b.scalar(DType::F32, 1.0));
        std::array::from_fn(|at| sums[at])
    }

    /// Tensors of these `types`, from each rank's shards of them.
    pub(super) fn gather_shards(&self, shards: &[Val<'b>], types: &[TensorType]) -> Vec<Val<'b>> {
        let gather = |bucket: Range<usize>| {
            if self.link.is_on_device {
                return self.gather_on_device(&shards[bucket.clone()], &types[bucket]);
            }
            let blocks = Blocks::new(&types[bucket.clone()], self.link.job.size());
            self.op(
                "AllGather",
                &shards[bucket.clone()],
                types[bucket].into(),
                move |link, inputs, outputs| {
                    let (rank, block) = (link.job.rank(), blocks.block_bytes());
                    // A large table passes through a small buffer.
                    for start in (0..block).step_by(BUCKET_BYTES) {
                        let window = start..block.min(start + BUCKET_BYTES);
                        let mut buffer = link.buffer(window.len() * blocks.parts);
                        for ([_, to], input) in blocks.pieces(rank, 0).zip(inputs) {
                            if let Some([from, to]) = within([0..to.len(), to], &window) {
                                buffer[rank * window.len()..][to]
                                    .copy_from_slice(&input.bytes()[from]);
                            }
                        }
                        let buffer = link.job.transfer(Transfer::GatherBlocks, buffer);
                        for (part, block) in buffer.chunks(window.len()).enumerate() {
                            for (piece, output) in blocks.pieces(part, 0).zip(outputs.iter_mut()) {
                                if let Some([to, from]) = within(piece, &window) {
                                    output[to].copy_from_slice(&block[from]);
                                }
                            }
                        }
                        link.traffic().spare.push(buffer);
                    }
                },
            )
        };
        buckets(types).into_iter().flat_map(gather).collect()
    }

    /// The sum of `own` over some `ranks`, this one among them, with the same bits on each.
    pub(super) fn sum_among(&self, ranks: &[usize], own: Val<'b>) -> Val<'b> {
        let rank = self.link.job.rank();
        let others: Vec<_> = ranks.iter().copied().filter(|&other| other != rank).collect();
        if others.is_empty() {
            return own;
        }
        let mut terms = self.op(
            "Exchange",
            &[own],
            vec![own.ty(); others.len()],
            move |link, inputs, outputs| {
                let send = |&other: &usize| {
                    link.job.start(Transfer::Send(other), inputs[0].bytes().into())
                };
                let sent: Vec<_> = others.iter().map(send).collect();
                for (&other, output) in others.iter().zip(outputs) {
                    output.copy_from_slice(
                        &link.job.transfer(Transfer::Receive(other), vec![0; output.len()]),
                    );
                }
                sent.into_iter().for_each(|sent| drop(sent()));
            },
        );
        terms.insert(ranks.partition_point(|&other| other < rank), own);
        terms[1..].iter().fold(terms[0], |sum, &term| sum + term)
    }
}
