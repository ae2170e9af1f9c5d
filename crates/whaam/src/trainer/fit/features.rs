//! Keeps what the frozen start of a model gives for each example, so that only the first epoch runs it.
//!
//! The last bits of a result may depend on the size of the batch, but not on the other examples in it.
//! So features are always computed in a batch of one size, and a resumed run, which meets the examples
//! in other batches first, gets the same ones.

use std::sync::{Mutex, MutexGuard, PoisonError};

use whaam_compile::{FROZEN_PREFIX, FrozenPrefix, split_frozen_prefix};
use whaam_data::RowCache;
use whaam_ir::{DType, Program, Tensor, TensorType};
use whaam_train::{EntryPoint, LabelKind, LossKind, StepSettings};

use crate::data::examples::Examples;
use crate::tensor::{NamedTensor, as_feed};
use crate::{Options, Result, Trainer};

/// Beyond this size the features of a data set are not kept. The temporary folder may be in memory.
/// WebAssembly has no such folder.
const MAX_BYTES: u64 = if cfg!(target_family = "wasm") { 0 } else { 4 << 30 };

/// Gives the training `program` the entries that a [`FeatureCache`] needs, if that could save much.
pub(crate) fn add_frozen_prefix(
    program: &mut Program,
    settings: &StepSettings,
    options: &Options,
) -> Result<Option<FrozenPrefix>> {
    // The smallest limit that an error names is that of whole steps.
    if !options.passes()?.enabled(FROZEN_PREFIX) || options.memory_limit.is_some() {
        return Ok(None);
    }
    // The cache has one row for each example, and a pair takes two. Targets and weights would be
    // taken for the model's inputs.
    if matches!(settings.loss.kind, LossKind::Dpo | LossKind::Formula(_) | LossKind::Weighted(_)) {
        return Ok(None);
    }
    let mut entries = vec![EntryPoint::Step as usize, EntryPoint::Evaluate as usize];
    if settings.accumulates {
        entries.push(EntryPoint::Accumulate as usize);
    }
    let takes_labels = settings.loss.kind.labels() != LabelKind::None;
    let mut inputs = program.entries[EntryPoint::Evaluate as usize].feeds.clone();
    inputs.retain(|&feed| !takes_labels || program.feeds[feed].name != settings.loss.labels);
    split_frozen_prefix(program, &inputs, &entries)
}

/// The features of the examples of one data set, as far as they have been computed.
pub(super) struct FeatureCache {
    /// The entry that computes them.
    entry: usize,
    features: Vec<Feature>,
    /// The size of the batches in which they are computed.
    batch_size: usize,
    /// Each record holds all features of one example, one after the other.
    rows: Mutex<RowCache>,
}

/// One tensor that the rest of the model takes.
struct Feature {
    name: String,
    dtype: DType,
    /// Without the axis of examples.
    example_shape: Vec<usize>,
}

impl Feature {
    fn example_size(&self) -> usize {
        self.example_shape.iter().product::<usize>() * self.dtype.size()
    }
}

impl FeatureCache {
    /// An empty cache, if the trainer has a frozen prefix and `examples` are the same in every epoch.
    /// Random flips and crops are the caller's to rule out.
    pub fn new(trainer: &Trainer, examples: &Examples, batch_size: usize) -> Option<Self> {
        let prefix = trainer.feeds.frozen_prefix.as_ref()?;
        // A sequence is padded anew for each batch, and not every model ignores its padding.
        let has_fixed_shapes = examples.fixed_length > 0 || !examples.holds_sequences();
        // Labels that the data lacks are made from the inputs, which later epochs do not read.
        let has_labels = examples.labels.is_some() || trainer.feeds.labels.is_none();
        if !has_fixed_shapes || !has_labels || !examples.targets.is_empty() {
            return None;
        }

        let ports = &trainer.engine.program().feeds;
        let mut features = Vec::new();
        for port in ports.iter().filter(|port| prefix.features.contains(&port.name)) {
            let example = TensorType::new(port.ty.dtype, port.ty.shape[1..].to_vec());
            let example_shape = example.sizes().ok()?;
            features.push(Feature { name: port.name.clone(), dtype: example.dtype, example_shape });
        }
        let record_size = features.iter().map(Feature::example_size).sum::<usize>();
        if record_size.saturating_mul(examples.len()) as u64 > MAX_BYTES {
            return None;
        }
        Some(Self {
            entry: prefix.entry,
            features,
            batch_size: batch_size.min(examples.len()),
            rows: Mutex::new(RowCache::new(record_size)),
        })
    }

    /// The features of these `rows`, if all have been kept.
    pub fn get(&self, rows: &[usize]) -> Result<Option<Vec<NamedTensor>>> {
        let mut records = Vec::new();
        for &row in rows {
            match self.lock().get(row) {
                Ok(record) => records.push(record),
                Err(_) => return Ok(None),
            }
        }
        self.to_tensors(&records).map(Some)
    }

    /// The rows whose inputs [`compute`](Self::compute) takes: `rows`, and then copies of the first.
    pub fn padded(&self, rows: &[usize]) -> Vec<usize> {
        let mut padded = rows.to_vec();
        padded.resize(self.batch_size, rows[0]);
        padded
    }

    /// Computes and keeps the features of these `rows`, from the `inputs` of the padded ones.
    pub fn compute(
        &self,
        trainer: &Trainer,
        rows: &[usize],
        inputs: &[NamedTensor],
    ) -> Result<Vec<NamedTensor>> {
        let program = trainer.engine.program();
        let tensors =
            trainer.feeds.complete(program, self.entry, &as_feed(inputs), None, |feed| {
                trainer.engine.run(self.entry, feed, None)
            })?;

        let mut records = Vec::new();
        for (position, &row) in rows.iter().enumerate() {
            let mut record = Vec::new();
            for (feature, tensor) in self.features.iter().zip(&tensors) {
                let size = feature.example_size();
                record.extend_from_slice(&tensor.bytes()[position * size..][..size]);
            }
            // With a full disk the row is only computed again, which is no reason to end the run.
            _ = self.lock().insert(row, &record);
            records.push(record);
        }
        self.to_tensors(&records)
    }

    fn to_tensors(&self, records: &[Vec<u8>]) -> Result<Vec<NamedTensor>> {
        let mut tensors = Vec::new();
        let mut start = 0;
        for feature in &self.features {
            let end = start + feature.example_size();
            let mut bytes = Vec::new();
            for record in records {
                bytes.extend_from_slice(&record[start..end]);
            }
            let shape = [&[records.len()], &feature.example_shape[..]].concat();
            let tensor = Tensor::from_bytes(feature.dtype, &shape, &bytes)?;
            tensors.push(NamedTensor::new(&feature.name, tensor));
            start = end;
        }
        Ok(tensors)
    }

    fn lock(&self) -> MutexGuard<'_, RowCache> {
        // A row counts as stored only when it is whole, so a panic leaves nothing broken.
        self.rows.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
