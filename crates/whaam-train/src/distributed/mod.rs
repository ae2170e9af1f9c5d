//! Training steps for one rank of many, as graphs over collective ops.

mod collectives;
mod cuts;
mod link;
mod model;
mod on_device;
mod pipeline;
mod replicated;
mod rows;

use whaam_ir::{DType, TensorType, Val};

use collectives::Chain;
pub use link::{Link, Share, shard};
pub use model::on_a_share;
pub use pipeline::{Stage, StageEntry, WIRE, stage};
pub use replicated::replica;

/// How the weights that one rank updates relate to those of the others.
#[derive(Clone, Copy)]
pub(crate) enum Peers<'c, 'b> {
    /// It updates all of them.
    Whole,
    /// It updates a flat shard of each.
    Shards(&'c Chain<'b>),
    /// It updates some. For each slot, these are the ranks that hold it.
    Stages(&'c Chain<'b>, &'c [Vec<usize>]),
}

impl<'b> Peers<'_, 'b> {
    /// The part of `weight` that this rank updates.
    pub fn part(self, weight: Val<'b>) -> Val<'b> {
        let Self::Shards(chain) = self else { return weight };
        let own = chain.own_shard(weight);
        weight.ravel().narrow(0, own.start, own.len())
    }

    /// The next values of `weights`, from those of their parts.
    pub fn joined(self, parts: Vec<Val<'b>>, weights: &[TensorType]) -> Vec<Val<'b>> {
        if let Self::Shards(chain) = self { chain.gather_shards(&parts, weights) } else { parts }
    }

    /// Sums over a whole weight, from those over this rank's part.
    pub fn over_weight(self, sums: [Val<'b>; 2]) -> [Val<'b>; 2] {
        if let Self::Shards(chain) = self { chain.sum_scalars(sums) } else { sums }
    }

    /// A sum over all weights, from those over this rank's parts, each with its slot.
    pub fn over_model(
        self,
        b: &'b whaam_ir::Builder,
        sums: impl Iterator<Item = (usize, Val<'b>)>,
    ) -> Val<'b> {
        let counts = |slot: usize| match self {
            Self::Stages(chain, holders) => holders[slot][0] == chain.link.job.rank(),
            _ => true,
        };
        let own = sums
            .filter(|own| counts(own.0))
            .fold(b.scalar(DType::F32, 0.0), |sum, own| sum + own.1);
        match self {
            Self::Whole => own,
            Self::Shards(chain) | Self::Stages(chain, _) => chain.sum_scalars([own])[0],
        }
    }
}
