//! One run over a data set: its epochs, validation, patience and checkpoints.

use std::sync::mpsc::IntoIter;

use whaam_data::mix;
use whaam_distributed::Fact;
use whaam_ir::{ensure, error};
use whaam_train::mean;

use crate::trainer::fit::batches::{Batch, Batches};
use crate::trainer::metrics::Confusion;
use crate::trainer::position::{Position, Validation};
use crate::{Data, Epoch, Fit, Metrics, Progress, Result, Trainer};

/// A run of [`Trainer::fit`] that its owner advances a step at a time.
pub struct Fitting {
    options: Fit,
    training: Batches,
    validation: Option<Batches>,
    position: Position,
    /// The rest of the current epoch.
    stream: Option<IntoIter<Result<Batch>>>,
}

impl Fitting {
    /// Reads and checks all data.
    pub fn new(trainer: &mut Trainer, data: &Data, options: &Fit) -> Result<Self> {
        let before = trainer.model.clone();
        Self::start(trainer, data, options).inspect_err(|_| trainer.model = before)
    }

    fn start(trainer: &mut Trainer, data: &Data, options: &Fit) -> Result<Self> {
        let Fit { epochs, batch_size, shuffle, patience, .. } = *options;
        ensure!(
            patience.is_none_or(|epochs| epochs > 0 && options.validation.is_some()),
            Options,
            "patience must be at least 1, and needs validation data"
        );
        let examples = trainer.examples(data)?;
        examples.describe_in(&mut trainer.model)?;
        let training = Batches::new(trainer, examples, batch_size)?;
        let validation = options
            .validation
            .as_ref()
            .map(|data| Batches::new(trainer, trainer.examples(data)?, batch_size))
            .transpose()?;
        trainer.warnings.extend(
            [&training].into_iter().chain(&validation).flat_map(|own| own.examples.notes.clone()),
        );

        let mut settings = options.insists_on.clone().unwrap_or_default();
        let digests =
            [Some(&training), validation.as_ref()].map(|own| own.map(|own| own.examples.digest()));
        let own = [
            ("data", digests[0].unwrap_or(0)),
            ("validation data", digests[1].unwrap_or(0)),
            ("epochs", epochs as u64),
            ("batch size", batch_size as u64),
            ("shuffling", shuffle.into()),
            ("patience", patience.unwrap_or(0) as u64),
        ];
        settings.extend(own.map(|(name, value)| (name.into(), value.to_string())));
        let position = Position {
            settings,
            updates: trainer.run_of(training.count().saturating_mul(epochs)),
            ..Position::default()
        };
        let mut fitting =
            Self { options: options.clone(), training, validation, position, stream: None };
        fitting.resume(trainer)?;
        let Position { settings, steps, .. } = &fitting.position;
        let mut facts = Vec::new();
        for (name, value) in settings {
            let is_digest = name.ends_with("data");
            facts.push(if is_digest {
                Fact::hidden(name, value)
            } else {
                Fact::shown(name, value)
            });
        }
        facts.push(Fact::shown("the step to start from", steps.to_string()));
        trainer.ranks.agree("starting a run", &facts)?;
        Ok(fitting)
    }

    /// Goes on from a checkpoint that was just loaded, if that is from the middle of this run.
    fn resume(&mut self, trainer: &mut Trainer) -> Result<()> {
        let (insists, settings) = (self.options.insists_on.is_some(), &self.position.settings);
        let saved = trainer.clock.position.clone().filter(|_| trainer.resumes);
        let differs = |name: &&String| {
            saved.as_ref().is_none_or(|saved| saved.settings.get(*name) != settings.get(*name))
        };
        let changed: Vec<_> = settings.keys().filter(differs).map(String::as_str).collect();
        let is_same = changed.is_empty();
        ensure!(
            is_same || !(insists && trainer.resumes),
            Options,
            "the checkpoint is from a run that differs in: {}. Repeat that run's options, or start afresh with another checkpoint",
            changed.join(", ")
        );
        match saved.filter(|saved| is_same && (insists || !self.is_over(saved))) {
            Some(saved) => self.position = saved,
            None => trainer.best.clear(),
        }
        Ok(())
    }

    /// The number of steps of the whole run.
    pub fn total_steps(&self) -> usize {
        self.training.count().saturating_mul(self.options.epochs)
    }

    /// The number of steps that have been taken.
    pub fn steps(&self) -> usize {
        self.position.steps
    }

    /// The loss over the steps.
    pub fn curve(&self) -> Vec<(usize, f64)> {
        self.position.points(self.total_steps())
    }

    /// The epoch whose weights the run ends with, if it has patience.
    pub fn best_epoch(&self) -> Option<usize> {
        self.position.best
    }

    /// The epoch of this number, if it has ended.
    pub fn epoch(&self, epoch: usize) -> Option<Epoch> {
        let (loss, validation) = self.position.history.get(epoch.checked_sub(1)?)?;
        Some(Epoch { epoch, loss: *loss, validation: validation.as_ref().map(|own| own.0) })
    }

    fn is_over(&self, position: &Position) -> bool {
        let (ended, waited) = (position.history.len(), position.best.zip(self.options.patience));
        ended >= self.options.epochs
            || waited.is_some_and(|(best, patience)| ended >= best.saturating_add(patience))
    }

    /// Validates and ends the current epoch, if it has taken all its steps.
    fn end_epoch(&mut self, trainer: &mut Trainer) -> Result<()> {
        let (position, epoch) = (&self.position, self.position.history.len() + 1);
        if position.steps / self.training.count() < epoch {
            return Ok(());
        }
        let validation = self
            .validation
            .as_ref()
            .map(|batches| batches.evaluate(trainer))
            .transpose()?
            .map(|own| own.0);
        if let Some(Metrics { loss, .. }) = validation {
            ensure!(
                loss.is_finite(),
                Diverged,
                "the validation loss of epoch {epoch} is NaN or infinite. Try a lower learning rate"
            );
            let lowest = position.best.and_then(|best| self.epoch(best)?.validation);
            if self.options.patience.is_some() && lowest.is_none_or(|lowest| loss < lowest.loss) {
                trainer.best = trainer
                    .weights
                    .iter()
                    .map(|own| trainer.engine.read_state(own.1))
                    .collect::<Result<_>>()?;
                self.position.best = Some(epoch);
            }
        }
        let [sum, count] = std::mem::take(&mut self.position.open);
        self.position.history.push((mean(sum, count), validation.map(Validation)));
        (trainer.clock.position, self.stream) = (Some(self.position.clone()), None);
        Ok(())
    }

    /// Takes the next step, unless the run is over.
    pub fn advance(&mut self, trainer: &mut Trainer) -> Result<Option<Progress>> {
        self.end_epoch(trainer)?;
        if self.is_over(&self.position) {
            return Ok(None);
        }
        let (epoch, step, total_steps) =
            (self.position.history.len() + 1, self.position.steps + 1, self.total_steps());
        let seed = mix(mix(trainer.clock.seed, self.position.updates.0), epoch as u64);
        // After a failure there is no stream, so the same batch comes again.
        let fresh = || {
            self.training.stream(
                self.position.steps % self.training.count(),
                Some(seed),
                self.options.shuffle,
            )
        };
        let mut stream = self.stream.take().map_or_else(fresh, Ok)?;
        let batch = stream
            .next()
            .unwrap_or_else(|| Err(error!(Internal, "the reader of the data stopped")));
        let tally = batch.and_then(|batch| {
            trainer.advance(&batch.feed(), Some(self.position.updates), step == total_steps)
        });
        let tally = tally.map_err(|error| error.within(format_args!("step {step}")))?;

        let (loss, [sum, count]) = (mean(tally.loss_sum, tally.loss_count), self.position.open);
        self.position.open = [sum + tally.loss_sum, count + tally.loss_count];
        self.position.record(loss, total_steps);
        (trainer.clock.position, self.stream) = (Some(self.position.clone()), Some(stream));
        self.end_epoch(trainer)?;
        if let Some((path, every)) = &self.options.checkpoint
            && (step.is_multiple_of(*every) || self.is_over(&self.position))
        {
            trainer.save_checkpoint(path)?;
        }
        Ok(Some(Progress { epoch, step, total_steps, loss }))
    }

    /// The history, with an epoch that was cut short. A run that is over gets its best weights back.
    pub fn finish(&mut self, trainer: &mut Trainer) -> Result<Vec<Epoch>> {
        let mut history: Vec<_> = (1..).map_while(|epoch| self.epoch(epoch)).collect();
        if self.is_over(&self.position) {
            let slots = trainer.weights.iter().map(|own| own.1);
            trainer.engine.write_state(slots.zip(std::mem::take(&mut trainer.best)).collect())?;
        } else if self.position.steps > history.len() * self.training.count() {
            let validation =
                self.validation.as_ref().map(|batches| batches.evaluate(trainer)).transpose()?;
            let [sum, count] = self.position.open;
            history.push(Epoch {
                epoch: history.len() + 1,
                loss: mean(sum, count),
                validation: validation.map(|own| own.0),
            });
        }
        Ok(history)
    }

    /// Evaluates on the validation data, or without any on the training data.
    pub fn evaluate(&self, trainer: &Trainer) -> Result<(Metrics, Confusion)> {
        self.validation.as_ref().unwrap_or(&self.training).evaluate(trainer)
    }
}
