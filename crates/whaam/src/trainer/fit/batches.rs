//! Cuts a data set into batches, which another thread reads while the trainer computes.

use std::sync::Arc;

use whaam_data::{BatchOptions, Order, prefetched};
use whaam_distributed::BatchNeeds;
use whaam_ir::{DType, Tensor, bail, ensure, error};
use whaam_runtime::{MemoryNeed, with_working_limit};
use whaam_train::{EntryPoint, LabelKind, REFERENCE_INPUT};

use crate::data::examples::{Examples, Target};
use crate::data::labels::CheckedLabels;
use crate::task::Task;
use crate::task::classes::{Exclusivity, output_names};
use crate::task::figures::class_scores;
use crate::task::judge::{Evaluation, JudgedBatch, Trial};
use crate::task::scores::{LossSum, Tally};
use crate::tensor::{NamedTensor, as_feed};
use crate::trainer::fit::features::FeatureCache;
use crate::trainer::fit::partial::PartialReading;
use crate::trainer::fit::weighting::{AnswerCounts, Weighting};
use crate::{Result, Trainer};

/// Where values decide a model's sizes, this many real batches are tried to find its need of memory.
const MEASURED_BATCHES: usize = 64;

/// Examples that have been checked against a trainer.
#[derive(Clone)]
pub(crate) struct Batches {
    pub examples: Examples,
    labels: Option<Arc<CheckedLabels>>,
    /// The targets that the loss has an input for.
    targets: Vec<FedTarget>,
    weighting: Option<Weighting>,
    task: &'static dyn Task,
    size: usize,
    features: Option<Arc<FeatureCache>>,
    /// The type in which the loss takes the reference model's log-probabilities, if it does.
    reference_type: Option<DType>,
    /// Whether every rank decodes all inputs, and not only those that it computes on.
    decodes_all: bool,
}

#[derive(Clone)]
struct FedTarget {
    target: Target,
    /// The type of the loss's input.
    dtype: DType,
}

/// How one pass over the examples takes them.
#[derive(Clone, Copy)]
pub(crate) enum Pass {
    /// With random flips and crops, and in a random order if it `shuffles`.
    Training { seed: u64, shuffles: bool },
    /// With nothing left to chance.
    Evaluation,
}

/// The batches that remain of one pass.
pub(crate) struct BatchStream(Box<dyn Iterator<Item = Result<ReadBatch>> + Send>);

/// What the reading thread makes of one batch.
struct ReadBatch {
    rows: Vec<usize>,
    /// The labels, and the inputs or their features unless those are `missing`.
    ready: Vec<NamedTensor>,
    missing: Option<MissingFeatures>,
}

/// Features that the trainer has yet to compute.
struct MissingFeatures {
    cache: Arc<FeatureCache>,
    inputs: Vec<NamedTensor>,
}

impl Batches {
    pub fn new(trainer: &Trainer, examples: Examples, size: usize) -> Result<Self> {
        let count = examples.count()?;
        ensure!(size > 0, Options, "the batch size must be at least 1");
        if let Some(fixed) = examples.fixed_batch() {
            let input = fixed.input;
            ensure!(
                size == fixed.size,
                Options,
                "input '{input}' takes only batches of {}, not {size}",
                fixed.size
            );
            ensure!(
                count % size == 0,
                Data,
                "{}: {count} examples do not make whole batches of {size}, which input '{input}' needs",
                examples.name
            );
        }

        let mut labels = None;
        if let Some(input) = &trainer.feeds.labels
            && let Some(array) = &examples.labels
        {
            let classes = examples.known_classes(trainer.model())?;
            labels = Some(Arc::new(CheckedLabels::new(input, array.clone(), &examples, &classes)?));
        }
        let type_of = |input: &str| {
            let ports = &trainer.engine.program().feeds;
            ports.iter().find(|port| port.name == input).map(|port| port.ty.dtype)
        };
        let mut targets = Vec::new();
        for target in &examples.targets {
            if let Some(dtype) = type_of(&target.name) {
                targets.push(FedTarget { target: target.clone(), dtype });
            }
        }
        let reference_type =
            if trainer.needs_reference() { type_of(REFERENCE_INPUT) } else { None };
        let weighting = Weighting::new(trainer, &examples);
        let task = trainer.task();
        Ok(Self {
            examples,
            labels,
            targets,
            weighting,
            task,
            size,
            features: None,
            reference_type,
            decodes_all: false,
        })
    }

    /// Makes the trainer's current weights the reference for the pairs of `examples`.
    pub fn add_reference(trainer: &Trainer, examples: &mut Examples, size: usize) -> Result<()> {
        let batches = Self::new(trainer, examples.clone(), size)?;
        let mut reference = vec![[0.0; 2]; examples.row_count()];
        let order = Order { count: examples.len(), batch_size: size, seed: None };
        for positions in order.batches(0, |example| examples.sequence_length(example)) {
            let batch = batches.read(positions.clone(), None, None)?.completed(trainer)?;
            let results = trainer.call(EntryPoint::Evaluate, &as_feed(&batch))?;
            let Some(scores) = results.last() else {
                bail!(Internal, "an evaluation gave nothing")
            };
            for (row, pair) in examples.rows(positions).into_iter().zip(scores.floats().chunks(2)) {
                reference[row] = [pair[0] as f32, pair[1] as f32];
            }
        }
        examples.reference = Some(reference.into());
        Ok(())
    }

    /// Weights the labels so that each class counts the same in training. The loss must take weights.
    pub fn balance_classes(&mut self) -> Result<()> {
        let Some(mut weighting) = self.weighting.clone() else { return Ok(()) };
        let mut counts = AnswerCounts::default();
        let order = Order { count: self.examples.len(), batch_size: self.size, seed: None };
        for positions in order.batches(0, |_| 0) {
            let rows = self.examples.rows(positions);
            let targets =
                self.read_targets(&rows, self.examples.least_padding(), &BatchNeeds::default())?;
            weighting.count(&targets, &mut counts)?;
        }
        weighting.balance(&counts);
        self.weighting = Some(weighting);
        Ok(())
    }

    /// Keeps what the model's frozen start gives for each example, if it can, for the passes to come.
    pub fn keep_features(&mut self, trainer: &Trainer) {
        self.features = FeatureCache::new(trainer, &self.examples, self.size).map(Arc::new);
    }

    /// The number of batches in one pass.
    pub fn count(&self) -> usize {
        self.examples.len().div_ceil(self.size)
    }

    /// Starts reading one pass, from the batch `first` on.
    pub fn stream(&self, trainer: &Trainer, first: usize, pass: Pass) -> Result<BatchStream> {
        let augment_seed = match pass {
            Pass::Training { seed, .. } => Some(seed),
            Pass::Evaluation => None,
        };
        // Texts of like length share a batch, to save padding, unless their order must be kept.
        let may_reorder = !matches!(pass, Pass::Training { shuffles: false, .. });
        let order = Order {
            count: self.examples.len(),
            batch_size: self.size,
            seed: if may_reorder { augment_seed } else { None },
        };
        let measured = self.examples.clone();
        let length_of =
            move |example| if may_reorder { measured.sequence_length(example) } else { 0 };
        let order = match self.task.batch_order(&self.examples, order, first)? {
            Some(chosen) => chosen,
            None => Box::new(order.batches(first, length_of)),
        };

        let batches = self.clone();
        let partial =
            if self.decodes_all { None } else { PartialReading::new(trainer, &self.examples) };
        let read_batch = move |positions| batches.read(positions, augment_seed, partial.as_ref());
        prefetched(order.map(read_batch)).map(BatchStream)
    }

    /// The batch of the examples at these positions.
    fn read(
        &self,
        positions: Vec<usize>,
        augment_seed: Option<u64>,
        partial: Option<&PartialReading>,
    ) -> Result<ReadBatch> {
        let everything = BatchNeeds::default();
        let needs = partial.map_or(&everything, |partial| &partial.needs);
        let options = BatchOptions { seed: augment_seed, ..self.examples.least_padding() };
        let rows = self.examples.rows(positions);
        let mut batch = ReadBatch { rows: rows.clone(), ready: Vec::new(), missing: None };
        if let Some(cache) = &self.features {
            if let Some(features) = cache.get(&rows)? {
                batch.ready = features;
            } else {
                let inputs = self.examples.batch(&cache.padded(&rows), options)?;
                batch.missing = Some(MissingFeatures { cache: cache.clone(), inputs });
            }
        } else {
            batch.ready = self.examples.partial_batch(&rows, options, needs)?;
        }
        if let Some(partial) = partial {
            batch.ready.push(partial.fingerprints(&rows, augment_seed)?);
        }
        let trains = augment_seed.is_some();
        // In an evaluation, every rank's judge reads all targets.
        let targets =
            self.read_targets(&rows, options, if trains { needs } else { &everything })?;
        let weighting = self.weighting.as_ref();
        let weights =
            weighting.map(|weighting| weighting.batch(&rows, &targets, trains)).transpose()?;
        batch.ready.extend(targets.into_iter().chain(weights));
        if let Some(dtype) = self.reference_type {
            // Without a reference, the loss compares the answers' own log-probabilities.
            let reference = self.examples.reference.as_deref();
            let values =
                rows.iter().flat_map(|&row| reference.map_or([0.0; 2], |pairs| pairs[row]));
            let tensor = Tensor::from_floats(dtype, &[2 * rows.len()], values.map(f64::from))?;
            batch.ready.push(NamedTensor::new(REFERENCE_INPUT, tensor));
        }
        Ok(batch)
    }

    /// The labels in these `rows`, and the other targets that the loss takes.
    fn read_targets(
        &self,
        rows: &[usize],
        options: BatchOptions,
        needs: &BatchNeeds,
    ) -> Result<Vec<NamedTensor>> {
        let mut targets = Vec::new();
        if let Some(labels) = &self.labels {
            targets.push(labels.batch(rows, options)?);
        }
        for FedTarget { target, dtype } in &self.targets {
            let options = options.needing(needs.rows(&target.name, rows.len()));
            let values = target.array.take(rows, options);
            let mut values = values.map_err(|error| error.within(&self.examples.name))?;
            if values.dtype() != *dtype {
                values = values.view().cast(*dtype)?;
            }
            targets.push(NamedTensor::new(&target.name, values));
        }
        Ok(targets)
    }

    /// Raises `need` to a memory limit under which each of `entries` takes the batches of `passes`.
    pub fn raise_need(
        &self,
        trainer: &Trainer,
        entries: &[EntryPoint],
        passes: &mut dyn Iterator<Item = Pass>,
        need: &mut MemoryNeed,
    ) -> Result<()> {
        // The longest example may come in a whole batch or in the last, smaller one. That one can need
        // more, since it splits into other micro-batches.
        let count = self.examples.len();
        let longest = (0..count).max_by_key(|&example| self.examples.sequence_length(example));
        for size in [self.size.min(count), count % self.size] {
            if let Some(longest) = longest
                && size > 0
            {
                let batch = self.read(vec![longest; size], None, None)?.completed(trainer)?;
                trainer.raise_need(entries, &as_feed(&batch), need)?;
            }
        }
        if !need.depends_on_data {
            return Ok(());
        }

        for pass in passes.take(MEASURED_BATCHES.div_ceil(self.count())) {
            let mut stream = self.stream(trainer, 0, pass)?;
            for _ in 0..self.count().min(MEASURED_BATCHES) {
                trainer.raise_need(entries, &as_feed(&stream.next_batch(trainer)?), need)?;
            }
        }
        Ok(())
    }

    /// Raises `need` to a memory limit under which [`evaluate`](Self::evaluate) succeeds.
    pub fn raise_need_to_evaluate(&self, trainer: &Trainer, need: &mut MemoryNeed) -> Result<()> {
        let mut passes = std::iter::once(Pass::Evaluation);
        self.raise_need(trainer, &[EntryPoint::Evaluate], &mut passes, need)
    }

    pub fn evaluate(&self, trainer: &Trainer) -> Result<Evaluation> {
        self.judge(&Trial { trainer, examples: &self.examples, is_for_report: false })
    }

    /// Like [`evaluate`](Self::evaluate), with the task's sections of the report.
    #[cfg(feature = "report")]
    pub fn evaluate_for_report(&self, trainer: &Trainer) -> Result<Evaluation> {
        self.judge(&Trial { trainer, examples: &self.examples, is_for_report: true })
    }

    fn judge(&self, trial: &Trial<'_>) -> Result<Evaluation> {
        let trainer = trial.trainer;
        self.judge_each(trial).map_err(|error| {
            with_working_limit(error, trainer.engine.memory_limit(), &mut |need| {
                self.raise_need_to_evaluate(trainer, need)
            })
        })
    }

    fn judge_each(&self, trial: &Trial<'_>) -> Result<Evaluation> {
        let trainer = trial.trainer;
        let Some(mut judge) = self.task.judge(trial)? else { return self.tally_each(trainer) };
        let loss = self.for_each_judged(trainer, &mut |batch| judge.add(batch))?;
        judge.finish(loss)
    }

    /// The same batches, which hold all of the model's inputs, and never kept features in their place.
    #[cfg(feature = "report")]
    pub fn with_inputs(&self) -> Self {
        Self { features: None, decodes_all: true, ..self.clone() }
    }

    /// Evaluates each batch and gives it to `take`. Returns the mean loss.
    pub fn for_each_judged(
        &self,
        trainer: &Trainer,
        take: &mut dyn FnMut(&JudgedBatch<'_>) -> Result<()>,
    ) -> Result<f64> {
        let mut loss = LossSum::default();
        let mut stream = self.stream(trainer, 0, Pass::Evaluation)?;
        for _ in 0..self.count() {
            let batch = stream.next_read(trainer)?;
            let rows = batch.rows.clone();
            let tensors = batch.completed(trainer)?;
            let results = trainer.call(EntryPoint::Evaluate, &as_feed(&tensors))?;
            loss.add(LossSum::of_batch(&results));
            take(&JudgedBatch { rows: &rows, tensors: &tensors, judged: &results[2..] })?;
        }
        Ok(loss.mean())
    }

    /// For a task whose metrics follow from a confusion matrix.
    fn tally_each(&self, trainer: &Trainer) -> Result<Evaluation> {
        let mut tally = Tally::default();
        let mut stream = self.stream(trainer, 0, Pass::Evaluation)?;
        for _ in 0..self.count() {
            trainer.add_to_tally(&as_feed(&stream.next_batch(trainer)?), &mut tally)?;
        }
        let classes = class_scores(&self.task.classes(&tally), &self.class_names(trainer)?);
        let mut evaluation = Evaluation::new(self.task.scores(&tally).with_classes(classes));
        if trainer.classifies() {
            evaluation.confusion = Some(tally.confusion);
        }
        Ok(evaluation)
    }

    /// What the classes that the loss tells apart are called, as far as they have names.
    pub fn class_names(&self, trainer: &Trainer) -> Result<Vec<String>> {
        let Some(labels) = &trainer.feeds.labels else { return Ok(Vec::new()) };
        let model = trainer.model();
        match labels.kind {
            LabelKind::Classes { .. } => {
                let width = labels.class_count.unwrap_or(0);
                output_names(model, &self.examples, width, Exclusivity::OneClass)
            }
            LabelKind::Probabilities => {
                let width = labels.multi_label_width().unwrap_or(0);
                output_names(model, &self.examples, width, Exclusivity::AnyNumber)
            }
            _ => Ok(Vec::new()),
        }
    }
}

impl ReadBatch {
    fn completed(mut self, trainer: &Trainer) -> Result<Vec<NamedTensor>> {
        if let Some(MissingFeatures { cache, inputs }) = self.missing {
            self.ready.extend(cache.compute(trainer, &self.rows, &inputs)?);
        }
        Ok(self.ready)
    }
}

impl BatchStream {
    pub fn next_batch(&mut self, trainer: &Trainer) -> Result<Vec<NamedTensor>> {
        self.next_read(trainer)?.completed(trainer)
    }

    /// Callers count the batches, so an early end means that the reading thread has died.
    fn next_read(&mut self, trainer: &Trainer) -> Result<ReadBatch> {
        let batch = self
            .0
            .next()
            .unwrap_or_else(|| Err(error!(Internal, "the reader of the data stopped")));
        // A file that has gone is missed by only the rank that decodes it.
        trainer.ranks.all_or_none("reading a batch", batch)
    }
}
