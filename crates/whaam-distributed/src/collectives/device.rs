//! Collectives that devices carry out in their own memory, as GPUs do with NCCL.
//!
//! The buffers have the layout of `blocks.rs`. But the host never sees them, so ordinary ops (pad,
//! concatenate and slice) pack and unpack them, and the collective itself takes a single vector.

use std::sync::Arc;

use whaam_ir::{Collective, Dim, TensorType, Transfer, Val};

use super::{Chain, Reduction, element_count};

/// `tensor` as a vector, with zeros at its end to make it `len` long.
fn padded(tensor: Val<'_>, len: usize) -> Val<'_> {
    let padding = len - element_count(&tensor.ty());
    tensor.ravel().pad(0, [Dim::ZERO, padding.into()], 0.0)
}

impl<'b> Chain<'b> {
    /// The vector of `result_len` that `transfer` makes of `vector`.
    fn collective(
        &self,
        name: &str,
        transfer: Transfer,
        vector: Val<'b>,
        result_len: usize,
    ) -> Val<'b> {
        // The closure serves where the op is not given to a device, and goes through the transport.
        let result_types = vec![TensorType::known(vector.dtype(), &[result_len])];
        let mut op = self.host_op(name, result_types, move |context, inputs, outputs| {
            let buffer = match transfer {
                Transfer::GatherBlocks => context.job.gather(inputs[0].bytes()).concat(),
                _ => context.job.transfer(transfer, inputs[0].bytes().into()),
            };
            let result = &mut outputs[0];
            result.copy_from_slice(&buffer[..result.len()]);
        });

        let context = Arc::clone(&self.context);
        let is_due = Arc::new(move || !context.is_planning());
        op.collective = Some(Collective { transfer, is_due });
        self.append(op, &[vector])[0]
    }

    /// The sums of `tensors` over the ranks, or this rank's shards of those.
    pub(super) fn sum_on_device(&self, tensors: &[Val<'b>], reduction: Reduction) -> Vec<Val<'b>> {
        let block_count = match reduction {
            Reduction::AllReduce => 1,
            Reduction::ReduceScatter => self.context.job.size(),
        };

        // Each tensor becomes a matrix with one row for each block, and those lie side by side.
        let mut shard_lens = Vec::new();
        let mut matrices = Vec::new();
        for &tensor in tensors {
            let len = element_count(&tensor.ty()).div_ceil(block_count);
            let shape = [block_count.into(), len.into()];
            matrices.push(padded(tensor, len * block_count).reshape(&shape));
            shard_lens.push(len);
        }
        let buffer = self.b.concat(&matrices, 1).ravel();
        let transfer = reduction.transfer(tensors[0].dtype());
        let block = self.collective(reduction.name(), transfer, buffer, shard_lens.iter().sum());

        let mut sums = Vec::new();
        let mut start = 0;
        for (&tensor, len) in tensors.iter().zip(shard_lens) {
            sums.push(match reduction {
                Reduction::AllReduce => block.narrow(0, start, len).reshape(&tensor.shape()),
                Reduction::ReduceScatter => block.narrow(0, start, self.local_shard(tensor).len()),
            });
            start += len;
        }
        sums
    }

    /// Whole tensors of these `types`, from each rank's `shards` of them.
    pub(super) fn gather_on_device(
        &self,
        shards: &[Val<'b>],
        types: &[TensorType],
    ) -> Vec<Val<'b>> {
        let ranks = self.context.job.size();
        let shard_lens: Vec<_> = types.iter().map(|ty| element_count(ty).div_ceil(ranks)).collect();
        let block_len: usize = shard_lens.iter().sum();

        let padded_shards: Vec<_> =
            shards.iter().zip(&shard_lens).map(|(&shard, &len)| padded(shard, len)).collect();
        let block = self.b.concat(&padded_shards, 0);
        let buffer = self.collective("AllGather", Transfer::GatherBlocks, block, ranks * block_len);
        let blocks = buffer.reshape(&[ranks.into(), block_len.into()]);

        let mut tensors = Vec::new();
        let mut start = 0;
        for (ty, len) in types.iter().zip(shard_lens) {
            let with_padding = blocks.narrow(1, start, len).ravel();
            tensors.push(with_padding.narrow(0, 0, element_count(ty)).reshape(&ty.shape));
            start += len;
        }
        tensors
    }
}
