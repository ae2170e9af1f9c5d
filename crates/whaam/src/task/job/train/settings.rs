//! The settings of a run: what the options say, and the task's defaults for the rest.

use std::collections::BTreeMap;
use std::fmt::Debug;

use whaam_train::Rule;

use crate::task::job::setup::Setup;
use crate::task::job::train::checkpoints::EarlierStart;
use crate::task::job::train::with_commas;
use crate::task::{Defaults, RunSize};
use crate::trainer::optim::schedule::RunSchedule;
use crate::{Augment, Error, JobOptions, Optimizer, Options, Result};

const DEFAULT_SCHEDULE: &str = "linear";
/// The warm-up takes one of this many parts of the run.
const WARMUP_PARTS: u64 = 20;

pub(super) struct RunSettings {
    pub example_count: usize,
    pub epochs: usize,
    pub batch_size: usize,
    pub optimizer: Optimizer,
    /// The trainer's options, with the schedule.
    pub options: Options,
    /// All else that decides the result.
    pub listed: Vec<Setting>,
    /// The main ones, as the end of the sentence "Training N parameters on ...".
    pub summary: String,
}

/// One thing that decides a run's result, in words.
///
/// A checkpoint stores these, and a run goes on from it only if its own are the same. So for a run
/// that was stored to resume, no name or wording may ever change. One that is not used is empty.
#[derive(Clone)]
pub(super) struct Setting {
    pub name: &'static str,
    pub value: String,
}

impl Setting {
    pub fn new(name: &'static str, value: impl ToString) -> Self {
        Self { name, value: value.to_string() }
    }

    fn optional(name: &'static str, value: Option<impl ToString>) -> Self {
        Self { name, value: value.map(|value| value.to_string()).unwrap_or_default() }
    }
}

/// An optimiser with its peak rates.
struct Rates {
    optimizer: Optimizer,
    /// The rates in words.
    peak: String,
}

impl RunSettings {
    /// For training on `example_count` of the examples of `setup`.
    pub fn new(
        setup: &Setup,
        example_count: usize,
        augment: &[Augment],
        earlier: &EarlierStart,
        job: &JobOptions,
    ) -> Result<Self> {
        let batch_size = setup.batch_size(job);
        let batches_per_epoch = example_count.div_ceil(batch_size);
        let defaults = setup.task.defaults(&RunSize {
            parameter_count: setup.import.weight_count(!earlier.is_first_release),
            batches_per_epoch,
            uses_lora: setup.options.lora.is_some(),
        });

        let mut epochs = job.epochs.or(earlier.epochs).unwrap_or(defaults.epochs);
        if let Some(steps) = job.max_steps {
            epochs = steps.div_ceil(batches_per_epoch).min(job.epochs.unwrap_or(usize::MAX));
        }
        let steps =
            batches_per_epoch.saturating_mul(epochs).min(job.max_steps.unwrap_or(usize::MAX));
        let steps_per_update = setup.options.accumulate.unwrap_or(1);
        let updates = steps.div_ceil(steps_per_update) as u64;
        let warmup = job.warmup.unwrap_or(updates.div_ceil(WARMUP_PARTS));
        let schedule_name = job.schedule.as_deref().unwrap_or(DEFAULT_SCHEDULE);
        let RunSchedule { schedule, decay } = RunSchedule::new(schedule_name, warmup, updates)
            .map_err(|error| error.within(format_args!("schedule '{schedule_name}'")))?;
        let Rates { mut optimizer, peak } = Rates::new(setup, &defaults, job)?;
        if let Some(strength) = job.weight_decay {
            optimizer = optimizer.argument("weight_decay", strength);
        }

        let options = setup.options.clone().schedule(schedule);
        let mut loss = setup.describe_loss()?;
        let summary = format!(
            "{} with {loss}\n\
             {} in batches of {batch_size} ({}), seed {}\n\
             {} at a rate that warms up to {peak} over {} and {decay}",
            counted(example_count, "example"),
            counted(epochs, "epoch"),
            counted(steps, "step"),
            options.seed,
            optimizer.name(),
            counted(warmup as usize, "update"),
        );

        if let Some(hash) = &setup.teacher {
            loss += &format!(", with the teacher whose weights hash to {hash}");
        }
        let mut listed = vec![
            Setting::new("loss", loss),
            Setting::new("optimiser", optimizer.name()),
            Setting::new("peak rate", peak),
            Setting::new("schedule", format!("warms up over {warmup} updates and {decay}")),
            Setting::new("batches to an update", steps_per_update),
        ];
        listed.extend(settings_as_given(job, &options, augment));
        Ok(Self { example_count, epochs, batch_size, optimizer, options, listed, summary })
    }

    pub fn steps_per_epoch(&self) -> usize {
        self.example_count.div_ceil(self.batch_size)
    }

    pub fn to_map(&self) -> BTreeMap<String, String> {
        self.listed.iter().map(|setting| (setting.name.into(), setting.value.clone())).collect()
    }
}

impl Rates {
    fn new(setup: &Setup, defaults: &Defaults, job: &JobOptions) -> Result<Self> {
        let rule = match &job.optimizer {
            Some(name) => name
                .parse()
                .map_err(|error: Error| error.within(format_args!("optimizer '{name}'")))?,
            None => Rule::AdamW,
        };
        let at_rate = |lr| Optimizer::new(rule).argument("lr", lr);
        let single = |lr: f64| Self { optimizer: at_rate(lr), peak: format!("{lr:e}") };
        if let Some(lr) = job.lr {
            return Ok(single(lr));
        }
        // Adadelta's rate only scales steps whose size it finds itself.
        if rule.finds_step_size() {
            return Ok(single(1.0));
        }

        let mut rates = single(defaults.lr);
        let Some(head_lr) = defaults.new_head_lr else { return Ok(rates) };
        let head_weights = setup.model().untrained()?;
        if !head_weights.is_empty() {
            rates.peak += &format!(" ({head_lr:e} for the new head)");
        }
        for name in head_weights {
            rates.optimizer = rates.optimizer.group(name, at_rate(head_lr));
        }
        Ok(rates)
    }
}

/// The settings that are the user's options as they are.
fn settings_as_given(job: &JobOptions, options: &Options, augment: &[Augment]) -> Vec<Setting> {
    let head = job
        .head
        .as_ref()
        .map(|tensor| format!("on {tensor}, {} pooling", lower_case(&job.pooling())));
    let lora = options.lora.as_ref();
    let augment: Vec<_> = augment.iter().map(Augment::to_string).collect();
    let mut fixed = Vec::new();
    for input in &options.fixed {
        fixed.push(format!("{}={:?}", input.name, input.tensor.floats()));
    }
    vec![
        Setting::optional("clipping norm", options.clip_norm),
        Setting::optional("patience", job.patience),
        Setting::new("seed", options.seed),
        Setting::optional("head", head),
        Setting::new("train", options.train.join(" ")),
        Setting::new("freeze", options.freeze.join(" ")),
        Setting::optional("LoRA rank", lora.map(|lora| lora.rank)),
        Setting::optional("LoRA targets", lora.map(|lora| lora.targets.join(" "))),
        Setting::new("repair", lower_case(&options.repair)),
        Setting::new("BatchNorm", lower_case(&options.batch_norm)),
        Setting::new("augmentation", augment.join(", ")),
        Setting::new("fixed inputs", fixed.join(" ")),
        Setting::optional("most steps", job.max_steps),
        Setting::optional("weight decay", job.weight_decay),
        Setting::optional("class weights", job.balances_classes().then_some("balanced")),
        Setting::optional("sample weights", job.sample_weight.as_ref()),
        Setting::optional("best by", job.best.as_ref()),
    ]
}

/// The name of an enum's variant, as the user types it.
pub(super) fn lower_case(variant: &dyn Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

/// As in "1 epoch" or "1,035 steps".
fn counted(count: usize, noun: &str) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{} {noun}{ending}", with_commas(count))
}
