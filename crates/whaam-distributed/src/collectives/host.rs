//! Collectives that the transport carries out in host memory.
//!
//! Each op copies its tensors into a buffer, transfers that, and copies the results out. A sum is
//! two ops, a start and a wait, so that the backward pass can go on while gradients travel.

use whaam_ir::{DType, TensorType, TensorView, Transfer, Val};

use super::blocks::{BlockLayout, Piece};
use super::{BUCKET_BYTES, Chain, Reduction};
use crate::RankContext;
use crate::transport::wait_for_all;

/// What the op that waits for a sum must know about it.
pub(crate) struct HostSum {
    layout: BlockLayout,
    /// The number of the block whose sum this rank gets.
    block: usize,
    result_types: Vec<TensorType>,
}

impl<'b> Chain<'b> {
    pub(super) fn start_sum_on_host(&self, tensors: &[Val<'b>], reduction: Reduction) -> HostSum {
        let job = self.context.job;
        let types: Vec<_> = tensors.iter().map(|tensor| tensor.ty()).collect();
        let sum = match reduction {
            Reduction::AllReduce => {
                HostSum { layout: BlockLayout::new(&types, 1), block: 0, result_types: types }
            }
            Reduction::ReduceScatter => HostSum {
                layout: BlockLayout::new(&types, job.size()),
                block: job.rank(),
                result_types: tensors.iter().map(|&tensor| self.shard_type(tensor)).collect(),
            },
        };

        let layout = sum.layout.clone();
        let transfer = reduction.transfer(layout.dtype);
        let op = self.host_op(reduction.name(), Vec::new(), move |context, tensors, _| {
            let buffer = pack(context, &layout, tensors);
            context.push_pending_sum(context.job.start(transfer, buffer));
        });
        self.append(op, tensors);
        sum
    }

    pub(super) fn finish_sum_on_host(&self, sum: HostSum, divisor: Val<'b>) -> Vec<Val<'b>> {
        let HostSum { layout, block, result_types } = sum;
        let divisor = divisor.cast(layout.dtype);
        let op = self.host_op("Wait", result_types, move |context, inputs, results| {
            // Whichever block this rank gets, it arrives at the start of the buffer.
            let buffer = context.wait_for_oldest_sum();
            for (piece, result) in layout.pieces(block).zip(results) {
                divide(result, &buffer[piece.in_block], &inputs[0]);
            }
            context.return_buffer(buffer);
        });
        self.append(op, &[divisor])
    }

    /// Whole tensors of these `types`, from each rank's `shards` of them.
    pub(super) fn gather_on_host(&self, shards: &[Val<'b>], types: &[TensorType]) -> Vec<Val<'b>> {
        let layout = BlockLayout::new(types, self.context.job.size());
        let op = self.host_op("AllGather", types.into(), move |context, shards, tensors| {
            all_gather(context, &layout, shards, tensors);
        });
        self.append(op, shards)
    }

    /// The sum of `term` over some `ranks`, which are sorted and include this one. Each of them adds
    /// the terms in the order of the ranks, so all get the same bits.
    pub fn sum_among(&self, ranks: &[usize], term: Val<'b>) -> Val<'b> {
        let rank = self.context.job.rank();
        let others: Vec<_> = ranks.iter().copied().filter(|&other| other != rank).collect();
        if others.is_empty() {
            return term;
        }

        let types = vec![term.ty(); others.len()];
        let op = self.host_op("Exchange", types, move |context, inputs, received| {
            exchange(context, &others, inputs[0].bytes(), received);
        });
        let mut terms = self.append(op, &[term]);
        terms.insert(ranks.partition_point(|&other| other < rank), term);

        let mut sum = terms[0];
        for &term in &terms[1..] {
            sum = sum + term;
        }
        sum
    }
}

/// A buffer with all blocks of `tensors`.
fn pack(context: &RankContext, layout: &BlockLayout, tensors: &[TensorView<'_>]) -> Vec<u8> {
    let block_bytes = layout.block_bytes();
    let mut buffer = context.take_buffer(block_bytes * layout.block_count);
    for index in 0..layout.block_count {
        let block = &mut buffer[index * block_bytes..];
        for (piece, tensor) in layout.pieces(index).zip(tensors) {
            block[piece.in_block].copy_from_slice(&tensor.bytes()[piece.in_tensor]);
        }
    }
    buffer
}

/// Copies `sums` out of a buffer and divides them on the way, which saves a pass over the gradients.
/// All three arguments hold floats of the divisor's type.
fn divide(quotients: &mut [u8], sums: &[u8], divisor: &TensorView<'_>) {
    let factor = divisor.floats()[0].recip();
    if divisor.dtype() == DType::F64 {
        for (quotient, sum) in quotients.as_chunks_mut().0.iter_mut().zip(sums.as_chunks().0) {
            *quotient = (f64::from_ne_bytes(*sum) * factor).to_ne_bytes();
        }
    } else {
        let factor = factor as f32;
        for (quotient, sum) in quotients.as_chunks_mut().0.iter_mut().zip(sums.as_chunks().0) {
            *quotient = (f32::from_ne_bytes(*sum) * factor).to_ne_bytes();
        }
    }
}

/// Fills `tensors` from this rank's `shards` of them and the other ranks'.
fn all_gather(
    context: &RankContext,
    layout: &BlockLayout,
    shards: &[TensorView<'_>],
    tensors: &mut [&mut [u8]],
) {
    let rank = context.job.rank();
    let block_bytes = layout.block_bytes();

    // One window of each block at a time, so that a huge embedding table needs no huge buffer.
    for start in (0..block_bytes).step_by(BUCKET_BYTES) {
        let window = start..block_bytes.min(start + BUCKET_BYTES);
        let mut buffer = context.take_buffer(window.len() * layout.block_count);

        let local_block = &mut buffer[rank * window.len()..];
        for (Piece { in_block, .. }, shard) in layout.pieces(rank).zip(shards) {
            // The source is the shard alone, and not the whole tensor.
            let piece = Piece { in_tensor: 0..in_block.len(), in_block };
            if let Some(piece) = piece.within(&window) {
                local_block[piece.in_block].copy_from_slice(&shard.bytes()[piece.in_tensor]);
            }
        }

        let buffer = context.job.transfer(Transfer::GatherBlocks, buffer);
        for (index, block) in buffer.chunks(window.len()).enumerate() {
            for (piece, tensor) in layout.pieces(index).zip(tensors.iter_mut()) {
                if let Some(piece) = piece.within(&window) {
                    tensor[piece.in_tensor].copy_from_slice(&block[piece.in_block]);
                }
            }
        }
        context.return_buffer(buffer);
    }
}

/// Sends `bytes` to each of the ranks `others`, and fills `received` with what those send.
fn exchange(context: &RankContext, others: &[usize], bytes: &[u8], received: &mut [&mut [u8]]) {
    let job = context.job;
    // All sends start before any rank waits, so that no two ranks wait for each other.
    let sends: Vec<_> =
        others.iter().map(|&other| job.start(Transfer::Send(other), bytes.into())).collect();
    for (&other, destination) in others.iter().zip(received) {
        let buffer = job.transfer(Transfer::Receive(other), vec![0; destination.len()]);
        destination.copy_from_slice(&buffer);
    }
    wait_for_all(sends);
}
