//! Runs one rank's share of a batch on the whole model.

use whaam_compile::PlanInfo;
use whaam_ir::{DType, Tensor, Transfer};
use whaam_train::EntryPoint;
use whaam_train::distributed::Share;

use super::Ranks;
use super::messages::{Batch, decode, encode, merged_metrics};
use crate::Result;

impl Ranks {
    fn share_of(&self, batch: &Batch<'_>, rank: usize) -> Share {
        Share::new(batch.count, rank, self.job().size())
    }

    pub(super) fn run_replica(
        &self,
        entry: EntryPoint,
        batch: &Batch<'_>,
        profile: Option<&mut PlanInfo>,
    ) -> Result<Vec<Tensor>> {
        let share = match entry {
            EntryPoint::Run | EntryPoint::Gradients => Share::new(batch.count, 0, 1),
            _ => self.share_of(batch, self.job().rank()),
        };
        self.link.announce(share.clone(), false);
        let outputs = self.local.run(entry as usize, &batch.feed(&share)?, profile)?;
        match entry {
            EntryPoint::Run | EntryPoint::Gradients => Ok(outputs),
            EntryPoint::Step | EntryPoint::Accumulate => {
                self.average_statistics(&share).map(|()| outputs)
            }
            EntryPoint::Evaluate => {
                let all = self.job().gather(&encode(&outputs)?).into_iter().enumerate();
                let weighted = all.map(|(rank, own)| {
                    Ok((decode(&own)?, self.share_of(batch, rank).weights(self.nature)))
                });
                merged_metrics(&weighted.collect::<Result<Vec<_>>>()?)
            }
        }
    }

    pub(super) fn plan_replica(&self, entry: usize, batch: &Batch<'_>) -> Result<PlanInfo> {
        let share = self.share_of(batch, self.job().rank());
        self.link.announce(share.clone(), true);
        self.local.plan(entry, &batch.feed(&share)?)
    }

    /// Each rank has moved the running statistics towards those of its own share.
    fn average_statistics(&self, share: &Share) -> Result<()> {
        let slots =
            self.variables.iter().filter(|&&slot| self.whole.state[slot].port.ty.dtype.is_float());
        let own = slots
            .map(|&slot| Ok((slot, self.local.read_state(slot)?)))
            .collect::<Result<Vec<_>>>()?;
        let terms = own
            .iter()
            .flat_map(|own| own.1.floats())
            .flat_map(|own| (own * share.fraction()).to_ne_bytes());
        let sums = self.job().transfer(Transfer::Sum(DType::F64), terms.collect());
        let mut sums = sums.as_chunks().0.iter().map(|&sum| f64::from_ne_bytes(sum));
        let next = own.into_iter().map(|(slot, own)| {
            Ok((
                slot,
                Tensor::from_floats(own.dtype(), own.shape(), sums.by_ref().take(own.count()))?,
            ))
        });
        self.local.write_state(next.collect::<Result<_>>()?)
    }
}
