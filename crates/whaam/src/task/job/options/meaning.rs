//! Checks a job's options, and gives the jobs what they stand for: a task, a loss, a head or adapters.

use whaam_ir::{bail, ensure};
use whaam_train::LossKind;

use crate::task::{self, Task, choice};
use crate::trainer::fit::Validation;
use crate::{Error, Head, JobOptions, LoRA, Options, Pool, Result};

impl JobOptions {
    /// Refuses values and combinations that make no sense, and passes on the options' warnings.
    pub(crate) fn check(&self) -> Result<()> {
        let counts = [
            ("batch_size", self.batch_size),
            ("epochs", self.epochs),
            ("max_steps", self.max_steps),
            ("patience", self.patience),
            ("checkpoint_every", self.checkpoint_every),
            ("length", self.length),
            ("accumulate", self.options.accumulate),
        ];
        for (name, count) in counts {
            ensure!(count != Some(0), Options, "{name} must be at least 1");
        }
        if let Some(Validation::Share(share)) = self.validation {
            ensure!(
                share > 0.0 && share < 1.0,
                Options,
                "a validation share must be above 0 and below 1"
            );
        }
        if self.patience.is_some() && self.validation.is_none() {
            bail!(Options, "patience needs validation");
        }
        if self.best.is_some() && self.validation.is_none() {
            bail!(Options, "best needs validation");
        }
        if let Some(name) = &self.class_weight {
            ensure!(
                name == "balanced",
                Options,
                "class_weight cannot be '{name}'; expected balanced"
            );
        }
        self.by_output.check()?;
        if !self.lora_targets.is_empty() && self.lora.is_none() {
            bail!(Options, "lora_targets needs lora");
        }
        if self.lora_alpha.is_some() && self.lora.is_none() {
            bail!(Options, "lora_alpha needs lora");
        }
        if self.adapter_out.is_some() && self.lora.is_none() && self.options.lora.is_none() {
            bail!(Options, "adapter_out needs lora");
        }
        if self.head.is_some() && (self.output.is_some() || !self.by_output.is_empty()) {
            bail!(Options, "a new head gives the output, so head and output cannot both be set");
        }
        if let Some(task) = self.named_task()? {
            if let Some(name) = self.loss_name()
                && !choice::takes_loss(task, name)
            {
                if !choice::prepared_loss_names().any(|known| known == name) {
                    self.loss_kind()?;
                }
                bail!(Options, "{name} is no loss of the task {}", task.name());
            }
            ensure!(
                self.head.is_none() || task.takes_head(),
                Options,
                "the task {} takes no new head",
                task.name()
            );
        }
        if self.options.outputs.is_some() || self.options.schedule.is_some() {
            bail!(Options, "a job sets the outputs and the schedule; choose them with JobOptions");
        }
        self.listener.warn(self.options.warnings());
        Ok(())
    }

    pub(crate) fn named_task(&self) -> Result<Option<&'static dyn Task>> {
        self.task.as_deref().map(task::named).transpose()
    }

    /// The loss that the user names. A built-in one has its usual spelling.
    pub(crate) fn loss_name(&self) -> Option<&str> {
        let name = self.loss.as_deref()?;
        Some(name.parse::<LossKind>().map_or(name, |kind| kind.name()))
    }

    pub(crate) fn loss_kind(&self) -> Result<Option<LossKind>> {
        let Some(name) = &self.loss else { return Ok(None) };
        name.parse().map(Some).map_err(|error: Error| error.within(format_args!("loss '{name}'")))
    }

    /// Fails if a pooling was chosen, and neither a new head nor `task` would use it.
    pub(crate) fn check_pool(&self, task: Option<&dyn Task>) -> Result<()> {
        let is_used = self.head.is_some() || task.is_some_and(Task::takes_pool);
        ensure!(self.pool.is_none() || is_used, Options, "pool needs head, or the task embedding");
        Ok(())
    }

    pub(crate) fn balances_classes(&self) -> bool {
        self.class_weight.is_some()
    }

    pub(crate) fn pooling(&self) -> Pool {
        self.pool.unwrap_or(Pool::Mean)
    }

    pub(crate) fn new_head(&self) -> Option<Head> {
        self.head.as_ref().map(|tensor| Head::new(tensor).pool(self.pooling()))
    }

    /// The trainer's options, with the adapters that these ask for.
    pub(crate) fn options_with_lora(&self) -> Options {
        let Some(rank) = self.lora else { return self.options.clone() };
        let mut lora = LoRA::new(rank);
        lora.alpha = self.lora_alpha;
        for pattern in &self.lora_targets {
            lora = lora.target(pattern);
        }
        self.options.clone().lora(lora)
    }
}
