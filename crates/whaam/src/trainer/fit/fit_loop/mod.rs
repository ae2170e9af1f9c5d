//! The one loop over epochs, with its validation, patience and checkpoints.
//!
//! Rust's `fit`, Python's `fit` and the command all drive it a step at a time. Each can then show
//! progress and stop in its own way, and no user code runs while the trainer is borrowed.

mod epochs;
mod resume;

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use whaam_data::mix;
use whaam_ir::{bail, ensure, error};
use whaam_runtime::{MemoryNeed, with_working_limit};

use self::resume::run_settings;
pub(crate) use self::resume::{EPOCHS_SETTING, FIRST_WEIGHTS_SETTING, Resumption};
use crate::data::examples::Examples;
use crate::task::judge::Evaluation;
use crate::task::scores::LossSum;
use crate::tensor::as_feed;
#[cfg(feature = "report")]
use crate::trainer::clock::CurvePoint;
use crate::trainer::clock::Position;
use crate::trainer::fit::Validation;
use crate::trainer::fit::batches::{BatchStream, Batches, Pass};
use crate::trainer::steps::StepInRun;
use crate::{Data, EpochScores, Error, ErrorKind, Feed, Fit, Progress, Result, Scores, Trainer};

/// A run of [`Trainer::fit`] that its owner advances a step at a time.
///
/// Every call must be given the trainer that the loop was made for.
#[doc(hidden)]
pub struct FitLoop {
    options: Fit,
    /// None if the owner brings ready batches.
    training: Option<Batches>,
    validation: Option<Batches>,
    /// Unknown only for ready batches that cannot be counted beforehand.
    steps_per_epoch: Option<usize>,
    position: Position,
    /// The step after which the run's checkpoint was last saved.
    saved_step: Option<usize>,
    /// The validation of the epoch whose weights the run would end with, if this loop has seen it.
    kept_evaluation: Option<Evaluation>,
    /// The rest of the current epoch. The mutex is never locked: it only makes the loop `Sync`.
    stream: Mutex<Option<BatchStream>>,
}

impl FitLoop {
    /// Reads and checks all data, and records in the trainer's model how it is fed.
    pub fn new(trainer: &mut Trainer, data: &Data, options: &Fit) -> Result<Self> {
        let model_before = trainer.weights.model.clone();
        let started = Self::read_and_start(trainer, data, options);
        if started.is_err() {
            trainer.weights.model = model_before;
        }
        started
    }

    fn read_and_start(trainer: &mut Trainer, data: &Data, options: &Fit) -> Result<Self> {
        check_patience(options, options.validation.is_some())?;
        let mut training = trainer.read_examples(data)?;
        trainer.keep_messages(&mut training);
        // The validation data is then read with the same columns, tokenizer and classes.
        trainer.record_data(&training)?;
        if let Some(Validation::Share(share)) = options.validation {
            let split = training.hold_out_share(share, trainer.updates.clock.seed)?;
            let validation = Some(split.held_out);
            return Self::start(trainer, split.rest, validation, options, Resumption::IfSameRun);
        }
        let validation = read_validation(trainer, options)?;
        Self::start(trainer, training, validation, options, Resumption::IfSameRun)
    }

    /// A loop over batches that the owner brings to [`step_on`](Self::step_on), ending each epoch
    /// with [`end_epoch`](Self::end_epoch). A schedule that falls over the run needs to know
    /// `batches_per_epoch`. Such a run has no patience, and cannot be resumed.
    pub fn over_batches(
        trainer: &Trainer,
        batches_per_epoch: Option<usize>,
        options: &Fit,
    ) -> Result<Self> {
        ensure!(
            options.patience.is_none(),
            Options,
            "patience needs arrays, a path or a Data, and not ready batches"
        );
        let mut validation = None;
        if let Some(examples) = read_validation(trainer, options)? {
            validation = Some(Batches::new(trainer, examples, options.batch_size)?);
        }
        let total_steps = batches_per_epoch.unwrap_or(0).saturating_mul(options.epochs);
        Ok(Self {
            options: options.clone(),
            training: None,
            validation,
            steps_per_epoch: batches_per_epoch,
            position: Position::start(BTreeMap::new(), trainer.updates.span_of(total_steps)),
            saved_step: None,
            kept_evaluation: None,
            stream: Mutex::default(),
        })
    }

    /// A loop over examples that have been read. The validation data in `options` is not looked at.
    pub(crate) fn start(
        trainer: &mut Trainer,
        training: Examples,
        validation: Option<Examples>,
        options: &Fit,
        resumption: Resumption,
    ) -> Result<Self> {
        check_patience(options, validation.is_some())?;
        let in_batches = |examples| Batches::new(trainer, examples, options.batch_size);
        let mut training = in_batches(training)?;
        let mut validation = validation.map(in_batches).transpose()?;
        if options.balances_classes {
            training.balance_classes()?;
        }
        if options.epochs > 1 {
            if !training.examples.is_augmented() {
                training.keep_features(trainer);
            }
            if let Some(validation) = &mut validation {
                validation.keep_features(trainer);
            }
        }
        trainer.warnings.extend(training.examples.warnings.clone());
        if let Some(validation) = &validation {
            trainer.warnings.extend(validation.examples.warnings.clone());
        }

        let mut settings = match &resumption {
            Resumption::IfSameRun => BTreeMap::new(),
            Resumption::Required(settings) => settings.clone(),
        };
        // These come last, since checkpoints store their spelling of a setting that both have.
        settings.extend(run_settings(&training, validation.as_ref(), options));
        let span = trainer.updates.span_of(total_steps(training.count(), options));
        let mut fit_loop = Self {
            options: options.clone(),
            steps_per_epoch: Some(training.count()),
            training: Some(training),
            validation,
            position: Position::start(settings, span),
            saved_step: None,
            kept_evaluation: None,
            stream: Mutex::default(),
        };
        fit_loop.resume(trainer, &resumption)?;
        fit_loop.check_ranks_agree(trainer)?;
        Ok(fit_loop)
    }

    /// Takes the next step on the data set, unless the run is over. After the last step of an epoch
    /// it also validates. If it fails, the next call tries the same batch again.
    ///
    /// If the weights have turned NaN or infinite, a run with patience gets its best ones back.
    pub fn step(&mut self, trainer: &mut Trainer) -> Result<Option<Progress>> {
        self.advance(trainer).map_err(|error| self.fall_back_to_best(trainer, error))
    }

    /// Like [`step`](Self::step), for an owner that drops the trainer after a failure.
    pub(crate) fn advance(&mut self, trainer: &mut Trainer) -> Result<Option<Progress>> {
        self.step_on_data(trainer).map_err(|error| {
            let error = with_working_limit(error, trainer.engine.memory_limit(), &mut |need| {
                self.raise_need(trainer, need)
            });
            self.with_kept_checkpoint(error)
        })
    }

    fn step_on_data(&mut self, trainer: &mut Trainer) -> Result<Option<Progress>> {
        // The epoch is still open here if its validation failed in the call before.
        self.end_epoch_if_complete(trainer)?;
        let Some(training) = &self.training else {
            bail!(Options, "a loop over ready batches takes them through step_on");
        };
        if self.is_over(&self.position) {
            return Ok(None);
        }

        // The stream is put back only after a success, so a failure reads its batch anew.
        let open_stream = self.stream.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        let mut stream = match open_stream {
            Some(stream) => stream,
            None => {
                let pass = self.pass(trainer, self.current_epoch());
                training.stream(trainer, self.position.steps % training.count(), pass)?
            }
        };
        let step = self.position.steps + 1;
        let total_steps = self.total_steps();
        let place = StepInRun { span: Some(self.position.span()), is_last: step == total_steps };
        let loss = stream
            .next_batch(trainer)
            .and_then(|batch| trainer.take_step(&as_feed(&batch), place))
            .map_err(|error| error.within(format_args!("step {step}")))?;
        self.stream = Mutex::new(Some(stream));

        self.position.add_to_curve(loss.mean(), total_steps);
        let progress = self.count_step(loss);
        trainer.updates.clock.position = Some(self.position.clone());
        self.end_epoch_if_complete(trainer)?;
        self.save_checkpoint_if_due(trainer)?;
        Ok(Some(progress))
    }

    /// Takes a step on a ready `batch`, in a loop from [`over_batches`](Self::over_batches).
    pub fn step_on(&mut self, trainer: &mut Trainer, batch: &Feed<'_>) -> Result<Progress> {
        self.check_takes_ready_batches()?;
        let span = self.steps_per_epoch.map(|_| self.position.span());
        let loss =
            trainer.take_step(batch, StepInRun { span, is_last: false }).map_err(|error| {
                let error = with_working_limit(error, trainer.engine.memory_limit(), &mut |need| {
                    trainer.raise_need(trainer.step_entries(), batch, need)?;
                    self.raise_need(trainer, need)
                });
                self.with_kept_checkpoint(error)
            })?;
        // Each ready batch counts the same in its epoch's mean, however many labels it has.
        let progress = self.count_step(LossSum { sum: loss.mean(), count: 1.0 });
        self.save_checkpoint_if_due(trainer).map_err(|error| self.with_kept_checkpoint(error))?;
        Ok(progress)
    }

    /// Validates and ends an epoch of a loop from [`over_batches`](Self::over_batches).
    pub fn end_epoch(&mut self, trainer: &Trainer) -> Result<()> {
        self.check_takes_ready_batches()?;
        ensure!(
            self.position.epoch_loss.count > 0.0,
            Data,
            "epoch {} got no batches; a generator gives only one epoch",
            self.current_epoch()
        );
        let validation = self.validate(trainer)?;
        self.add_to_history(validation);
        Ok(())
    }

    /// The history, with an epoch that was cut short. A run that is over gets its best weights back.
    /// It fails if the weights have turned NaN or infinite.
    pub fn finish(&mut self, trainer: &mut Trainer) -> Result<Vec<EpochScores>> {
        let mut history: Vec<_> = (1..).map_while(|epoch| self.epoch(epoch)).collect();
        let has_open_epoch = match &self.training {
            Some(training) => self.position.steps > history.len() * training.count(),
            None => self.position.epoch_loss.count > 0.0,
        };
        let is_over = self.is_over(&self.position);
        if is_over && self.training.is_some() {
            trainer.weights.restore_best(trainer.engine.as_mut())?;
            trainer.weights.best.clear();
        }
        // A step sees the loss from before its update, so nothing has checked the last update.
        if let Err(error) = trainer.weights.check(trainer.engine.as_ref()) {
            return Err(self.fall_back_to_best(trainer, self.with_kept_checkpoint(error)));
        }
        if !is_over && has_open_epoch {
            history.push(EpochScores {
                epoch: self.current_epoch(),
                loss: self.position.epoch_loss.mean(),
                validation: self.validate(trainer)?,
            });
        }
        Ok(history)
    }

    /// The number of steps that have been taken.
    pub(crate) fn steps(&self) -> usize {
        self.position.steps
    }

    pub(crate) fn total_steps(&self) -> usize {
        total_steps(self.steps_per_epoch.unwrap_or(0), &self.options)
    }

    /// The epoch of this number, from 1, if it has ended.
    pub(crate) fn epoch(&self, epoch: usize) -> Option<EpochScores> {
        let record = self.position.history.get(epoch.checked_sub(1)?)?;
        Some(EpochScores { epoch, loss: record.loss, validation: record.validation.clone() })
    }

    /// The epoch whose weights the run ends with, if it keeps the best.
    pub(crate) fn best_epoch(&self) -> Option<usize> {
        self.position.best_epoch
    }

    /// Keeps `scores` as those from before training, unless a checkpoint has brought its own, and
    /// returns the kept ones.
    pub(crate) fn keep_first_scores(&mut self, scores: &Scores) -> Scores {
        self.position.before.get_or_insert_with(|| scores.without_classes()).clone()
    }

    /// The learning rate of the next step.
    pub(crate) fn next_lr(&self, trainer: &Trainer) -> Result<f64> {
        Ok(trainer.lr() * trainer.updates.lr_factor(Some(self.position.span()))?)
    }

    /// How the weights of a run that has finished do on the [`judged_batches`](Self::judged_batches).
    pub(crate) fn final_evaluation(&mut self, trainer: &Trainer) -> Result<Evaluation> {
        match self.kept_evaluation.take() {
            Some(evaluation) => Ok(evaluation),
            None => self.judged_batches()?.evaluate(trainer),
        }
    }

    #[cfg(feature = "report")]
    pub(crate) fn loss_curve(&self) -> Vec<CurvePoint> {
        self.position.curve(self.total_steps())
    }

    /// The validation data, or without any the training data.
    pub(crate) fn judged_batches(&self) -> Result<&Batches> {
        let batches = self.validation.as_ref().or(self.training.as_ref());
        batches.ok_or_else(|| error!(Internal, "there is no data to evaluate on"))
    }

    /// Raises `need` to a memory limit for the rest of the run, and for an evaluation after it.
    fn raise_need(&self, trainer: &Trainer, need: &mut MemoryNeed) -> Result<()> {
        if let Some(training) = &self.training {
            let epochs = self.current_epoch()..=self.options.epochs;
            let mut passes = epochs.map(|epoch| self.pass(trainer, epoch));
            training.raise_need(trainer, trainer.step_entries(), &mut passes, need)?;
        }
        match self.validation.as_ref().or(self.training.as_ref()) {
            Some(batches) => batches.raise_need_to_evaluate(trainer, need),
            None => Ok(()),
        }
    }

    /// Tells a user whose run has diverged how far its checkpoint goes.
    pub(crate) fn with_kept_checkpoint(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::Diverged
            && let Some(checkpoints) = &self.options.checkpoints
            && let Some(step) = self.saved_step
        {
            let path = checkpoints.path.display();
            return error!(Diverged, "{error}. The checkpoint of step {step} is kept in '{path}'");
        }
        error
    }

    fn check_takes_ready_batches(&self) -> Result<()> {
        ensure!(self.training.is_none(), Options, "a loop over a data set is advanced by step");
        Ok(())
    }

    fn current_epoch(&self) -> usize {
        self.position.history.len() + 1
    }

    /// How this epoch takes its examples. The seed depends on the run's first update too, so
    /// that a second `fit` does not repeat the first one's order.
    fn pass(&self, trainer: &Trainer, epoch: usize) -> Pass {
        let run_seed = mix(trainer.updates.clock.seed, self.position.span().first);
        let seed = mix(run_seed, epoch as u64);
        Pass::Training { seed, shuffles: self.options.shuffle }
    }

    /// Whether a run at `position` has had all its epochs, or has run out of patience.
    fn is_over(&self, position: &Position) -> bool {
        let ended = position.history.len();
        let has_given_up = match (position.best_epoch, self.options.patience) {
            (Some(best), Some(patience)) => ended >= best.saturating_add(patience),
            _ => false,
        };
        ended >= self.options.epochs || has_given_up
    }

    fn count_step(&mut self, loss: LossSum) -> Progress {
        self.position.steps += 1;
        self.position.epoch_loss.add(loss);
        Progress {
            epoch: self.current_epoch(),
            step: self.position.steps,
            total_steps: self.total_steps(),
            loss: loss.mean(),
        }
    }

    fn save_checkpoint_if_due(&mut self, trainer: &Trainer) -> Result<()> {
        let Some(checkpoints) = &self.options.checkpoints else { return Ok(()) };
        let steps = self.position.steps;
        let is_at_end = steps == self.total_steps() || self.is_over(&self.position);
        if steps.is_multiple_of(checkpoints.interval) || is_at_end {
            trainer.save_checkpoint(&checkpoints.path)?;
            self.saved_step = Some(steps);
        }
        Ok(())
    }
}

fn total_steps(steps_per_epoch: usize, options: &Fit) -> usize {
    steps_per_epoch.saturating_mul(options.epochs).min(options.max_steps.unwrap_or(usize::MAX))
}

fn check_patience(options: &Fit, has_validation: bool) -> Result<()> {
    ensure!(
        options.patience.is_none_or(|epochs| epochs > 0 && has_validation),
        Options,
        "patience must be at least 1, and needs validation data"
    );
    Ok(())
}

fn read_validation(trainer: &Trainer, options: &Fit) -> Result<Option<Examples>> {
    let data = match &options.validation {
        Some(Validation::Data(data)) => data,
        Some(Validation::Share(_)) => {
            bail!(Options, "a share of ready batches cannot be held out; give validation data")
        }
        None => return Ok(None),
    };
    let mut examples = trainer.read_examples(data)?;
    trainer.keep_messages(&mut examples);
    Ok(Some(examples))
}

impl std::fmt::Debug for FitLoop {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FitLoop").field("steps", &self.position.steps).finish_non_exhaustive()
    }
}
