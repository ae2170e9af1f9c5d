//! Collectives that a device carries out in its own memory, on buffers that ordinary ops lay out.

use std::sync::Arc;

use whaam_ir::{Collective, Dim, TensorType, Transfer, Val};

use super::collectives::{Chain, element_count};

/// `x` as a vector of `len`, with zeros at its end.
fn padded(x: Val<'_>, len: usize) -> Val<'_> {
    x.ravel().pad(0, [Dim::ZERO, (len - element_count(&x.ty())).into()], 0.0)
}

/// Where each of these lengths starts when they lie side by side, with the length.
fn side_by_side(lens: &[usize]) -> impl Iterator<Item = (usize, usize)> {
    lens.iter().scan(0, |next, &len| Some((std::mem::replace(next, *next + len), len)))
}

impl<'b> Chain<'b> {
    /// What `transfer` makes of the vector `own`, which is a vector of `len`.
    fn collective(&self, name: &str, transfer: Transfer, own: Val<'b>, len: usize) -> Val<'b> {
        let result = vec![TensorType::known(own.dtype(), &[len])];
        let mut op = self.host_op(name, result, move |link, inputs, outputs| {
            let whole = match transfer {
                Transfer::GatherBlocks => link.job.gather(inputs[0].bytes()).concat(),
                _ => link.job.transfer(transfer, inputs[0].bytes().into()),
            };
            let len = outputs[0].len();
            outputs[0].copy_from_slice(&whole[..len]);
        });
        let link = Arc::clone(&self.link);
        op.collective = Some(Collective { transfer, is_due: Arc::new(move || !link.only_plans()) });
        self.apply(op, &[own])[0]
    }

    /// The sums of `tensors` over the ranks, or this rank's shards of them.
    pub(super) fn sums_on_device(&self, tensors: &[Val<'b>], is_sharded: bool) -> Vec<Val<'b>> {
        let (parts, dtype) =
            (if is_sharded { self.link.job.size() } else { 1 }, tensors[0].dtype());
        let lens =
            Vec::from_iter(tensors.iter().map(|own| element_count(&own.ty()).div_ceil(parts)));
        let blocks = tensors
            .iter()
            .zip(&lens)
            .map(|(&own, &len)| padded(own, len * parts).reshape(&[parts.into(), len.into()]));
        let (name, transfer) = if is_sharded {
            ("ReduceScatter", Transfer::SumBlocks(dtype))
        } else {
            ("AllReduce", Transfer::Sum(dtype))
        };
        let sums = self.collective(
            name,
            transfer,
            self.b.concat(&Vec::from_iter(blocks), 1).ravel(),
            lens.iter().sum(),
        );
        let part = |(&own, (start, len)): (&Val<'b>, _)| match is_sharded {
            true => sums.narrow(0, start, self.own_shard(own).len()),
            false => sums.narrow(0, start, len).reshape(&own.shape()),
        };
        tensors.iter().zip(side_by_side(&lens)).map(part).collect()
    }

    /// Tensors of these `types`, from each rank's shards of them.
    pub(super) fn gather_on_device(
        &self,
        shards: &[Val<'b>],
        types: &[TensorType],
    ) -> Vec<Val<'b>> {
        let parts = self.link.job.size();
        let lens = Vec::from_iter(types.iter().map(|ty| element_count(ty).div_ceil(parts)));
        let own = Vec::from_iter(shards.iter().zip(&lens).map(|(&shard, &len)| padded(shard, len)));
        let block: usize = lens.iter().sum();
        let all = self.collective(
            "AllGather",
            Transfer::GatherBlocks,
            self.b.concat(&own, 0),
            parts * block,
        );
        let blocks = all.reshape(&[parts.into(), block.into()]);
        let whole = |(ty, (start, len)): (&TensorType, _)| {
            blocks.narrow(1, start, len).ravel().narrow(0, 0, element_count(ty)).reshape(&ty.shape)
        };
        types.iter().zip(side_by_side(&lens)).map(whole).collect()
    }
}
