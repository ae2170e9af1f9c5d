//! Lets each rank of several decode only the part of a batch that it computes on.
//!
//! All ranks take the same examples in the same order, and each example's flips and crops depend only on
//! the seed and its row. So a rank's part is what it would be in a batch that was decoded whole.

use whaam_data::mix;
use whaam_distributed::{BatchNeeds, FINGERPRINTS, has_open_rows};
use whaam_ir::{Port, Tensor};

use crate::data::examples::Examples;
use crate::tensor::NamedTensor;
use crate::{Result, Trainer};

/// How one rank reads the batches of a data set.
pub(super) struct PartialReading {
    pub needs: BatchNeeds,
    data_digest: u64,
}

impl PartialReading {
    /// There is none in a single process, nor where the ranks do not cut a batch at its examples.
    pub fn new(trainer: &Trainer, examples: &Examples) -> Option<Self> {
        let mut needs = trainer.feeds.needs.clone()?;
        for source in trainer.feeds.defaults.sources() {
            needs.add_source(&source);
        }

        // The ranks take the size of a batch from its first input whose first axis is open.
        let is_read =
            |port: &Port| examples.inputs.iter().any(|input| input.port.name == port.name);
        let is_fed = |port: &Port| is_read(port) || trainer.feeds.defaults.provides(&port.name);
        let mut ports = trainer.engine.program().feeds.iter();
        let first_open = ports.find(|port| has_open_rows(port) && is_fed(port))?;
        is_read(first_open).then(|| Self { needs, data_digest: examples.digest() })
    }

    /// What the ranks compare in place of the contents of these `rows`.
    pub fn fingerprints(&self, rows: &[usize], augment_seed: Option<u64>) -> Result<NamedTensor> {
        let of_pass = mix(self.data_digest, augment_seed.unwrap_or(0));
        let hashes: Vec<_> = rows.iter().map(|&row| mix(of_pass, row as u64)).collect();
        Ok(NamedTensor::new(FINGERPRINTS, Tensor::new(&hashes, &[rows.len()])?))
    }
}
