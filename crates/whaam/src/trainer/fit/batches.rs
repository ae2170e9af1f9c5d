//! Cuts examples into batches for a trainer.

use std::sync::Arc;
use std::sync::mpsc::IntoIter;

use whaam_data::{BatchOptions, Order, prefetched};
use whaam_ir::{Tensor, ensure};

use crate::data::Wanted;
use crate::data::examples::Examples;
use crate::trainer::labels::Labels;
use crate::trainer::metrics::{Confusion, Tally};
use crate::{Data, Metrics, Result, TensorView, Trainer};

pub(crate) struct Batch(Vec<(String, Tensor)>);

impl Batch {
    pub fn feed(&self) -> Vec<(&str, TensorView<'_>)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), TensorView(tensor.view()))).collect()
    }
}

/// Examples that have been checked against a trainer.
pub(crate) struct Batches {
    pub examples: Examples,
    labels: Option<Arc<Labels>>,
    size: usize,
}

impl Trainer {
    pub(crate) fn examples(&self, data: &Data) -> Result<Examples> {
        let wanted = match &self.labels {
            Some(labels) if labels.are_tokens => Wanted::Tokens(&labels.port.name),
            Some(labels) => Wanted::Labels(&labels.port.name),
            None => Wanted::Nothing,
        };
        data.load(&self.model, &self.inputs, &self.filler, wanted)
    }
}

impl Batches {
    pub fn new(trainer: &Trainer, examples: Examples, size: usize) -> Result<Self> {
        let count = examples.count()?;
        ensure!(size > 0, Options, "the batch size must be at least 1");
        if let Some((name, fixed)) = examples.fixed_batch() {
            let place = &examples.place;
            ensure!(
                size == fixed,
                Options,
                "input '{name}' takes only batches of {fixed}, not {size}"
            );
            ensure!(
                count % size == 0,
                Data,
                "{place}: {count} examples do not make whole batches of {fixed}, which input '{name}' needs"
            );
        }
        let given = trainer.labels.as_ref().zip(examples.labels.clone());
        let labels = given.map(|(input, column)| {
            Labels::new(input, column, &examples, trainer.model.classes()).map(Arc::new)
        });
        Ok(Self { labels: labels.transpose()?, examples, size })
    }

    pub fn count(&self) -> usize {
        self.examples.len().div_ceil(self.size)
    }

    /// One pass from the batch `first` on. Only training has a `seed`, and may keep its order.
    pub fn stream(
        &self,
        first: usize,
        seed: Option<u64>,
        reorders: bool,
    ) -> Result<IntoIter<Result<Batch>>> {
        let (examples, measured, labels) =
            (self.examples.clone(), self.examples.clone(), self.labels.clone());
        let order =
            Order { count: examples.len(), batch_size: self.size, seed: seed.filter(|_| reorders) };
        let batches = order
            .batches(first, move |example| if reorders { measured.length(example) } else { 0 });
        prefetched(batches.map(move |positions| {
            let (rows, cut) =
                (examples.rows(positions), BatchOptions { width: examples.width, seed });
            let mut batch = examples.batch(&rows, cut)?;
            batch.extend(labels.as_ref().map(|labels| labels.take(&rows, cut)).transpose()?);
            Ok(Batch(batch))
        }))
    }

    pub fn evaluate(&self, trainer: &Trainer) -> Result<(Metrics, Confusion)> {
        let (mut tally, mut batches) = (Tally::default(), 0);
        for batch in self.stream(0, None, true)? {
            trainer.tally(&batch?.feed(), &mut tally)?;
            batches += 1;
        }
        ensure!(batches == self.count(), Internal, "the reader of the data stopped");
        Ok((tally.metrics(&trainer.kind), tally.confusion))
    }
}
